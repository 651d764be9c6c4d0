//! How a data set is cut and ordered, and how far it has been dealt. None of it grows with the data set.

use serde::{Deserialize, Serialize};

use crate::{Error, order::shuffled};

/// The version of [`Position`], which scripts store.
const VERSION: u32 = 1;
/// The most records, which JSON's readers all hold exactly.
const MOST_RECORDS: u64 = 1 << 53;

/// What a script asks of a queue.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Plan {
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

/// The dealing of the records `start..stop` of an epoch. Those that come meanwhile get a pass of their own.
///
/// It keeps its own shard size and seed, so a script may resume with others.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    #[serde(flatten)]
    records: Shard,
    shard_size: u64,
    seed: Option<u64>,
    dealt: u64,
}

/// All that is left to do: the `unfinished` shards, and those that `pass` has not come to.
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

impl Plan {
    pub fn check(&self) -> Result<(), Error> {
        Error::unless(self.size <= MOST_RECORDS, || "a data set has at most 2**53 records".into())?;
        let least = self.shard_size.min(self.epochs).min(self.attempts.into());
        Error::unless(least > 0, || "shard_size, epochs and attempts must each be 1 or more".into())
    }
}

impl Pass {
    /// The next shard, if `plan` has one left.
    pub fn deal(&mut self, plan: &Plan) -> Option<Shard> {
        let Shard { epoch, stop, .. } = self.records;
        if self.dealt == self.count() && stop < plan.size {
            *self = Self::over(epoch, stop, plan);
        } else if self.dealt == self.count() && epoch + 1 < plan.epochs && plan.size > 0 {
            *self = Self::over(epoch + 1, 0, plan);
        }
        let (Shard { epoch, start, stop }, count) = (self.records, self.count());
        if self.dealt == count || epoch >= plan.epochs {
            return None;
        }
        let place = self.seed.map_or(self.dealt, |seed| shuffled(self.dealt, count, [seed, epoch, start]));
        self.dealt += 1;
        let start = start + place * self.shard_size;
        Some(Shard { epoch, start, stop: stop.min(start.saturating_add(self.shard_size)) })
    }

    fn over(epoch: u64, start: u64, plan: &Plan) -> Self {
        let records = Shard { epoch, start, stop: plan.size };
        Self { records, shard_size: plan.shard_size, seed: plan.seed, dealt: 0 }
    }

    fn count(&self) -> u64 {
        (self.records.stop - self.records.start).div_ceil(self.shard_size)
    }
}

impl Position {
    pub fn at_the_start(plan: &Plan) -> Self {
        let pass = Pass::over(0, 0, plan);
        Self { version: VERSION, size: plan.size, pass, unfinished: Vec::new(), finished: 0, skipped: 0 }
    }

    pub fn read(stored: serde_json::Value) -> Result<Self, Error> {
        let damaged = |why: &str| format!("this is no position of a queue ({why}): pass what state_dict() returned");
        let version = stored["version"].as_u64().ok_or_else(|| Error::Refused(damaged("it has no version")))?;
        Error::unless(version == u64::from(VERSION), || {
            format!("the position has version {version}, and this release reads {VERSION}: upgrade Flexor")
        })?;
        let position = Self::deserialize(stored).map_err(|error| Error::Refused(damaged(&error.to_string())))?;
        let Self { size, pass, unfinished, .. } = &position;
        let fits = |it: &Shard| it.start <= it.stop && it.stop <= *size && it.epoch < MOST_RECORDS;
        let is_sound = *size <= MOST_RECORDS && fits(&pass.records) && unfinished.iter().all(fits);
        Error::unless(is_sound && pass.shard_size > 0 && pass.dealt <= pass.count(), || {
            damaged("its numbers contradict each other")
        })?;
        Ok(position)
    }
}
