//! One data set's queue. It has no sockets and no clock.

use std::collections::HashMap;

use crate::{
    Error,
    failures::{FailureCounts, ShardFailures},
    position::{Position, QueueConfig, Shard},
};

/// The most shards that may be held at once.
const MAX_HELD_BY_CLIENT: usize = 1024;
const MAX_HELD_BY_JOB: usize = 65_536;
/// The most ranges that may be skipped.
const MAX_POISONED: usize = 1000;

/// Identifies one connection.
pub type ClientId = u64;

#[derive(Debug)]
pub struct Queue {
    config: QueueConfig,
    /// The settings that the first client gave. Every later client must give the same.
    first_config: QueueConfig,
    /// Its `unfinished` are the shards that were put back. Shards that clients hold are in `held`.
    position: Position,
    /// Each client's shards, oldest first. No entry is empty.
    held: HashMap<ClientId, Vec<Held>>,
    held_count: usize,
    /// The last position that was restored, with the number of the client's load that restored it.
    restored: Option<(Position, u32)>,
    pub failures: FailureCounts,
}

#[derive(Clone, Copy, Debug)]
struct Held {
    shard: Shard,
    /// Whether all its records have been used, and only the optimizer's step is awaited.
    is_used: bool,
}

/// The answer to a request for a shard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Taken {
    Shard(Shard),
    /// There is none, unless another client gives one up.
    NoneFree,
    /// There is none until the data set grows, or the client is done with those that it has.
    NoneYet,
    End,
}

impl Queue {
    pub fn new(config: QueueConfig, failures: FailureCounts) -> Self {
        let position = Position::at_the_start(&config);
        Self { config, first_config: config, position, held: HashMap::new(), held_count: 0, restored: None, failures }
    }

    /// Checks the settings of one more client against those of the first.
    pub fn admit(&mut self, config: QueueConfig) -> Result<(), Error> {
        let size = if config.growing { self.first_config.size } else { config.size };
        Error::unless(QueueConfig { size, ..config } == self.first_config, || {
            format!(
                "workers disagree: give all the same arguments, or each queue a name. {config:?}, {:?}",
                self.first_config
            )
        })?;
        self.config.size = self.config.size.max(config.size);
        Ok(())
    }

    /// Gives `client` a shard. If a shard has failed before, a client that `reads_ahead` holds it alone, so that the
    /// next failure shows whether that shard is the cause.
    pub fn take(&mut self, client: ClientId, reads_ahead: bool) -> Result<Taken, Error> {
        let own = self.held.get(&client).map_or(&[][..], Vec::as_slice);
        Error::unless(own.len() < MAX_HELD_BY_CLIENT && self.held_count < MAX_HELD_BY_JOB, || {
            format!(
                "a worker holds at most {MAX_HELD_BY_CLIENT} shards, and a job {MAX_HELD_BY_JOB}: finish some first"
            )
        })?;
        if reads_ahead && own.iter().any(|held| self.failures.of(held.shard).is_some()) {
            return Ok(Taken::NoneYet);
        }
        while let Some(shard) = self.next_shard() {
            match self.failures.of(shard) {
                Some(failed) if failed.count >= self.config.attempts => self.skip(shard)?,
                Some(_) if reads_ahead && self.is_held_by(client) => {
                    self.position.unfinished.push(shard);
                    return Ok(Taken::NoneYet);
                }
                _ => {
                    self.held.entry(client).or_default().push(Held { shard, is_used: false });
                    self.held_count += 1;
                    return Ok(Taken::Shard(shard));
                }
            }
        }
        Ok(match self.held.values().flatten().any(|held| !held.is_used) {
            _ if self.config.growing => Taken::NoneYet,
            true => Taken::NoneFree,
            false => Taken::End,
        })
    }

    /// Ignores a shard that `client` no longer holds, which happens after a restore.
    pub fn finish(&mut self, client: ClientId, shard: Shard) {
        if self.take_back(client, shard) {
            self.failures.clear(shard);
            self.position.finished = self.position.finished.saturating_add(1);
        }
    }

    /// Records that `shard` has been read to its end, so it cannot cause a later failure.
    pub fn mark_used(&mut self, client: ClientId, shard: Shard) {
        for held in self.held.get_mut(&client).into_iter().flatten().filter(|it| it.shard == shard && !it.is_used) {
            held.is_used = true;
            self.failures.clear(shard);
        }
    }

    /// Puts a shard back, and counts a `failure` against it.
    pub fn put_back(&mut self, client: ClientId, shard: Shard, failure: Option<&str>) {
        if self.take_back(client, shard) {
            self.position.unfinished.push(shard);
            failure.into_iter().for_each(|why| self.failures.record(&[shard], why, self.config.attempts));
        }
    }

    /// Puts back all shards of `client`, and counts a `failure` against those that it was reading.
    pub fn release(&mut self, client: ClientId, failure: Option<&str>) {
        let own = self.held.remove(&client).unwrap_or_default();
        self.held_count -= own.len();
        self.position.unfinished.extend(own.iter().rev().map(|held| held.shard));
        let suspects = Vec::from_iter(own.iter().filter(|held| !held.is_used).map(|held| held.shard));
        failure.into_iter().for_each(|why| self.failures.record(&suspects, why, self.config.attempts));
    }

    /// A size below the present one is ignored. With `is_final`, no more records will come.
    pub fn grow(&mut self, size: u64, is_final: bool) -> Result<(), Error> {
        Error::unless(self.config.growing || size <= self.config.size, || {
            "the data set cannot grow: give Shards `growing=True`, and say `final=True` only at the end".into()
        })?;
        let config =
            QueueConfig { size: size.max(self.config.size), growing: self.config.growing && !is_final, ..self.config };
        config.check().map(|()| self.config = config)
    }

    pub fn is_held_by(&self, client: ClientId) -> bool {
        self.held.contains_key(&client)
    }

    /// Whether every shard has been finished or skipped, and no more will come.
    pub fn is_over(&self) -> bool {
        let Position { mut pass, ref unfinished, .. } = self.position;
        !self.config.growing && self.held_count == 0 && unfinished.is_empty() && pass.next_shard(&self.config).is_none()
    }

    pub fn finished(&self) -> u64 {
        self.position.finished
    }

    pub fn position(&self) -> Position {
        let mut position = self.position.clone();
        position.size = self.config.size;
        position.unfinished.extend(self.held.values().flatten().map(|held| held.shard));
        position.unfinished.sort_by(|one, other| other.cmp(one));
        position
    }

    /// Goes back to `position`. Every rank may send the same position with the same `load` number, and only the first
    /// takes effect.
    pub fn restore(&mut self, position: Position, load: u32) -> Result<(), Error> {
        Error::unless(self.first_config.growing || position.size <= self.config.size, || {
            let was = position.size;
            let is = self.config.size;
            format!("the position is in {was} records, and the data set has {is}: use the same data, or start anew")
        })?;
        Error::unless(position.unfinished.len() <= MAX_HELD_BY_JOB, || "the position has too many shards".into())?;
        if self.restored.as_ref().is_none_or(|(last, latest)| *last != position || load > *latest) {
            self.restored = Some((position.clone(), load));
            self.config.size = self.config.size.max(position.size);
            self.position = position;
            self.held.clear();
            self.held_count = 0;
        }
        Ok(())
    }

    /// Shards that were put back go first, unless they are deferred and another shard is available.
    fn next_shard(&mut self) -> Option<Shard> {
        let Position { unfinished, pass, .. } = &mut self.position;
        if let Some(index) = unfinished.iter().rposition(|&shard| !self.failures.defers(shard, self.config.attempts)) {
            return Some(unfinished.remove(index));
        }
        // Look no further than one epoch ahead for a shard that is not deferred.
        while let Some(shard) = pass.next_shard(&self.config) {
            if !self.failures.defers(shard, self.config.attempts) {
                return Some(shard);
            }
            unfinished.insert(0, shard);
            if unfinished.last().is_some_and(|first| shard.epoch > first.epoch) {
                break;
            }
        }
        unfinished.pop()
    }

    fn skip(&mut self, shard: Shard) -> Result<(), Error> {
        let start = shard.start;
        let last = shard.stop.saturating_sub(1);
        let summary = |ShardFailures { count, why, .. }: &ShardFailures| {
            format!("records {start} to {last} have failed {count} times, most recently because {why}")
        };
        let summary = self.failures.of(shard).map(summary).unwrap_or_default();
        let poisoned = || self.failures.poisoned(self.config.attempts);
        let advice = match self.config.skip_poisoned {
            false => "Mend them, or give Shards `skip_poisoned=True` to train without them".into(),
            true if poisoned().fold(0, u64::saturating_add) >= self.config.size && !self.config.growing => {
                "Every other shard is skipped already: mend the data".into()
            }
            true if poisoned().count() > MAX_POISONED => {
                format!("{MAX_POISONED} other shards are skipped already: mend the data")
            }
            true => {
                tracing::warn!("skipping a shard: {summary}");
                self.position.skipped = self.position.skipped.saturating_add(1);
                return Ok(());
            }
        };
        self.position.unfinished.push(shard);
        Err(Error::Poisoned(format!("{summary}. {advice}")))
    }

    fn take_back(&mut self, client: ClientId, shard: Shard) -> bool {
        let Some(own) = self.held.get_mut(&client) else { return false };
        let had_it = own.iter().position(|held| held.shard == shard).map(|index| own.remove(index)).is_some();
        if own.is_empty() {
            self.held.remove(&client);
        }
        self.held_count -= usize::from(had_it);
        had_it
    }
}
