//! Tells a shard that keeps failing from one that was only in hand when something else did.

use std::{collections::HashMap, sync::Arc};

use crate::position::Shard;

/// Once this many have failed with none finished between, no other is tried first: the whole data set may be bad.
const MOST_IN_A_ROW: u32 = 8;

/// How often each range has failed in a row. It holds across epochs and restarts.
#[derive(Debug, Default)]
pub struct Strikes {
    by_range: HashMap<(u64, u64), Strike>,
    successes: u64,
    failures_in_a_row: u32,
}

#[derive(Debug)]
pub struct Strike {
    pub count: u32,
    pub why: Arc<str>,
    /// The successes before it.
    after: u64,
}

impl Strikes {
    /// Holds one failure against `shards`. Of several, none gets the last of its `attempts`.
    pub fn record(&mut self, shards: &[Shard], why: &str, attempts: u32) {
        let (why, after): (Arc<str>, _) = (format!("{why:.1000}").into(), self.successes);
        let most = attempts - u32::from(shards.len() > 1);
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(u32::from(!shards.is_empty()));
        for &shard in shards {
            let count = self.of(shard).map_or(1, |strike| strike.count.saturating_add(1)).min(most);
            self.by_range.insert((shard.start, shard.stop), Strike { count, why: why.clone(), after });
        }
    }

    /// It has been read to its end.
    pub fn clear(&mut self, shard: Shard) {
        self.by_range.remove(&(shard.start, shard.stop));
        (self.successes, self.failures_in_a_row) = (self.successes + 1, 0);
    }

    pub fn of(&self, shard: Shard) -> Option<&Strike> {
        self.by_range.get(&(shard.start, shard.stop))
    }

    /// Whether its next attempt should wait until another shard has shown that the job works at all.
    pub fn defers(&self, shard: Shard, attempts: u32) -> bool {
        let waits = |strike: &Strike| strike.after == self.successes && strike.count < attempts;
        self.failures_in_a_row < MOST_IN_A_ROW && self.of(shard).is_some_and(waits)
    }

    /// The size of each range that has used up its `attempts`.
    pub fn poisoned(&self, attempts: u32) -> impl Iterator<Item = u64> {
        let used_up = self.by_range.iter().filter(move |(_, strike)| strike.count >= attempts);
        used_up.map(|((start, stop), _)| stop - start)
    }
}
