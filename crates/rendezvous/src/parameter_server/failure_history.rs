//! Remembers recent failures of tasks, to tell which repeat, which share a cause, and when they may be forgotten.
//!
//! The steps of such a job are not seen. So its progress is the count of finished shards, where it has one.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use flexor_api::Role;

use crate::{TaskId, restart_budget::RESET_AFTER};

/// A failure that comes this long after its task's last is no repeat.
const REPEAT_WINDOW: Duration = Duration::from_secs(600);
/// Tasks that were running when one was charged, and fail within this time, have failed of the same cause.
const SAME_CAUSE_WINDOW: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct FailureHistory {
    last_failures: BTreeMap<TaskId, FailureTime>,
    last_charge: Option<FailureTime>,
    /// Since when the job has trained with no pause and no restart charged.
    training_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct FailureTime {
    time: Instant,
    shards: Option<u64>,
}

impl FailureHistory {
    /// Returns whether this is a repeat: the task has failed lately and, unless it is an evaluator, no shard has been
    /// finished since.
    pub fn record_failure(&mut self, id: TaskId, shards: Option<u64>, now: Instant) -> bool {
        let last = self.last_failures.insert(id, FailureTime { time: now, shards });
        last.is_some_and(|last| {
            now < last.time + REPEAT_WINDOW && (shards == last.shards || id.role == Role::Evaluator)
        })
    }

    pub fn record_charge(&mut self, shards: Option<u64>, now: Instant) {
        self.last_charge = Some(FailureTime { time: now, shards });
    }

    /// Whether a task that `started` then, and fails `now`, does so of the cause that was last charged.
    pub fn shares_the_last_cause(&self, started: Option<Instant>, now: Instant) -> bool {
        self.last_charge.is_some_and(|charge| started < Some(charge.time) && now < charge.time + SAME_CAUSE_WINDOW)
    }

    pub fn record_training(&mut self, now: Instant) {
        self.training_since.get_or_insert(now);
    }

    pub fn record_interruption(&mut self) {
        self.training_since = None;
    }

    /// Whether the job has trained for long enough, and come further since its last charge, to have its budget reset.
    pub fn has_earned_a_reset(&self, shards: Option<u64>, now: Instant) -> bool {
        let has_come_further = shards.is_none() || self.last_charge.is_none_or(|charge| shards > charge.shards);
        has_come_further && self.training_since.is_some_and(|since| now >= since + RESET_AFTER)
    }
}
