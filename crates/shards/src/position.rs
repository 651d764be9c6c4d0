//! How a data set is cut into shards and ordered, and how far the queue has come. This state does not grow with the
//! data.

use serde::{Deserialize, Serialize};

use crate::{Error, shuffle::shuffled};

/// The version of [`Position`], which scripts store.
const VERSION: u32 = 1;
/// The largest integer that every JSON reader holds exactly.
const MAX_RECORDS: u64 = 1 << 53;

/// The settings that a script gives a queue.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct QueueConfig {
    pub size: u64,
    pub shard_size: u64,
    pub epochs: u64,
    /// `None` keeps the records' order.
    pub seed: Option<u64>,
    /// Whether the last epoch waits for more records.
    pub growing: bool,
    /// How often a shard may fail.
    pub attempts: u32,
    pub skip_poisoned: bool,
}

/// The records `start..stop`, in one epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shard {
    pub epoch: u64,
    pub start: u64,
    pub stop: u64,
}

/// One pass over the records `start..stop` of an epoch. Records that are appended meanwhile get a pass of their own.
///
/// It keeps its own shard size and seed, so a script may resume with different ones.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    #[serde(flatten)]
    records: Shard,
    shard_size: u64,
    seed: Option<u64>,
    /// How many of its shards have been handed out.
    dealt: u64,
}

/// All that is left to do: the `unfinished` shards, and those that `pass` has not reached.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    version: u32,
    pub size: u64,
    pub pass: Pass,
    pub unfinished: Vec<Shard>,
    /// How many shards have been finished, and how many skipped.
    pub finished: u64,
    pub skipped: u64,
}

impl QueueConfig {
    pub fn check(&self) -> Result<(), Error> {
        Error::unless(self.size <= MAX_RECORDS, || "a data set has at most 2**53 records".into())?;
        let minimum = self.shard_size.min(self.epochs).min(self.attempts.into());
        Error::unless(minimum > 0, || "shard_size, epochs and attempts must each be 1 or more".into())
    }
}

impl Pass {
    /// The next shard, if `config` has one left.
    pub fn next_shard(&mut self, config: &QueueConfig) -> Option<Shard> {
        let Shard { epoch, stop, .. } = self.records;
        if self.dealt == self.count() && stop < config.size {
            *self = Self::over(epoch, stop, config);
        } else if self.dealt == self.count() && epoch + 1 < config.epochs && config.size > 0 {
            *self = Self::over(epoch + 1, 0, config);
        }
        let Shard { epoch, start, stop } = self.records;
        let count = self.count();
        if self.dealt == count || epoch >= config.epochs {
            return None;
        }
        let index = self.seed.map_or(self.dealt, |seed| shuffled(self.dealt, count, [seed, epoch, start]));
        self.dealt += 1;
        let start = start + index * self.shard_size;
        Some(Shard { epoch, start, stop: stop.min(start.saturating_add(self.shard_size)) })
    }

    fn over(epoch: u64, start: u64, config: &QueueConfig) -> Self {
        let records = Shard { epoch, start, stop: config.size };
        Self { records, shard_size: config.shard_size, seed: config.seed, dealt: 0 }
    }

    fn count(&self) -> u64 {
        (self.records.stop - self.records.start).div_ceil(self.shard_size)
    }
}

impl Position {
    pub fn at_the_start(config: &QueueConfig) -> Self {
        let pass = Pass::over(0, 0, config);
        Self { version: VERSION, size: config.size, pass, unfinished: Vec::new(), finished: 0, skipped: 0 }
    }

    pub fn read(stored: serde_json::Value) -> Result<Self, Error> {
        let damaged = |why: &str| format!("this is no position of a queue ({why}): pass what state_dict() returned");
        let version = stored["version"].as_u64().ok_or_else(|| Error::Refused(damaged("it has no version")))?;
        Error::unless(version == u64::from(VERSION), || {
            format!("the position has version {version}, and this release reads {VERSION}: upgrade Flexor")
        })?;
        let position = Self::deserialize(stored).map_err(|error| Error::Refused(damaged(&error.to_string())))?;
        let Self { size, pass, unfinished, .. } = &position;
        let fits = |it: &Shard| it.start <= it.stop && it.stop <= *size && it.epoch < MAX_RECORDS;
        let is_consistent = *size <= MAX_RECORDS && fits(&pass.records) && unfinished.iter().all(fits);
        Error::unless(is_consistent && pass.shard_size > 0 && pass.dealt <= pass.count(), || {
            damaged("its numbers contradict each other")
        })?;
        Ok(position)
    }
}
