//! Counts failures by shard, to tell a poisoned shard from one that a worker merely held when it failed.

use std::{collections::HashMap, sync::Arc};

use crate::position::Shard;

/// After this many failures with no success between them, retries are no longer deferred: all the data may be bad.
const MAX_IN_A_ROW: u32 = 8;

/// How often each range has failed in a row. The counts outlive epochs and restarts.
#[derive(Debug, Default)]
pub struct FailureCounts {
    by_range: HashMap<(u64, u64), ShardFailures>,
    successes: u64,
    failures_in_a_row: u32,
}

#[derive(Debug)]
pub struct ShardFailures {
    pub count: u32,
    pub why: Arc<str>,
    /// How many shards had succeeded when it last failed.
    successes_before: u64,
}

impl FailureCounts {
    /// Counts one failure against each of `shards`. A shard's last attempt is used up only if it fails alone.
    pub fn record(&mut self, shards: &[Shard], why: &str, attempts: u32) {
        let why: Arc<str> = format!("{why:.1000}").into();
        let successes_before = self.successes;
        let max_count = attempts - u32::from(shards.len() > 1);
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(u32::from(!shards.is_empty()));
        for &shard in shards {
            let count = self.of(shard).map_or(1, |failed| failed.count.saturating_add(1)).min(max_count);
            self.by_range
                .insert((shard.start, shard.stop), ShardFailures { count, why: why.clone(), successes_before });
        }
    }

    /// Records that `shard` has been read to its end.
    pub fn clear(&mut self, shard: Shard) {
        self.by_range.remove(&(shard.start, shard.stop));
        self.successes += 1;
        self.failures_in_a_row = 0;
    }

    pub fn of(&self, shard: Shard) -> Option<&ShardFailures> {
        self.by_range.get(&(shard.start, shard.stop))
    }

    /// Whether the next attempt at `shard` should wait until another shard has succeeded, which shows that the job
    /// works at all.
    pub fn defers(&self, shard: Shard, attempts: u32) -> bool {
        let waits = |failed: &ShardFailures| failed.successes_before == self.successes && failed.count < attempts;
        self.failures_in_a_row < MAX_IN_A_ROW && self.of(shard).is_some_and(waits)
    }

    /// The size of each range that has used up its `attempts`.
    pub fn poisoned(&self, attempts: u32) -> impl Iterator<Item = u64> {
        let used_up = self.by_range.iter().filter(move |(_, failed)| failed.count >= attempts);
        used_up.map(|((start, stop), _)| stop - start)
    }
}
