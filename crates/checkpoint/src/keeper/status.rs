//! What a keeper tells its agent, for the job's status.

use std::{collections::BTreeMap, sync::Mutex};

use jiff::Timestamp;
use tokio::sync::watch;

use super::lock;

/// What the job's status should say of checkpoints.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KeeperStatus {
    /// The step of the last checkpoint that this keeper committed or loaded.
    pub stored_step: Option<u64>,
    /// When this keeper last committed one.
    pub stored_at: Option<Timestamp>,
    /// Since when a snapshot has been only in memory. Only the keeper that drives the persists sets this.
    pub unstored_since: Option<Timestamp>,
    /// The step of the latest snapshot that is known to be whole. A change of only this field does not wake
    /// subscribers.
    pub snapshot_step: Option<u64>,
    /// What the latest round resumed from. Only the keeper of its rank 0 sets this.
    pub resumed: Option<Resumed>,
    /// A message for each current problem, by the reason that the job's condition gives for it.
    pub problems: BTreeMap<&'static str, String>,
}

/// What a round's workers have loaded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resumed {
    /// `None` if they looked for a snapshot and found none.
    pub step: Option<u64>,
    /// Whether it came from storage, because no keeper had it in memory.
    pub from_storage: bool,
    /// It rises with each resume, so that a new one can be told from the last.
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Problem {
    Storage,
    Heartbeat,
    Memory,
    Replica,
    HandOver,
    NotFinite,
    Damage,
}

#[derive(Debug, Default)]
pub struct StatusReporter {
    sender: watch::Sender<KeeperStatus>,
    problems: Mutex<BTreeMap<Problem, String>>,
}

impl StatusReporter {
    pub fn subscribe(&self) -> watch::Receiver<KeeperStatus> {
        self.sender.subscribe()
    }

    pub fn update(&self, change: impl FnOnce(&mut KeeperStatus)) {
        self.sender.send_modify(change);
    }

    pub fn note_snapshot(&self, step: u64) {
        self.sender.send_if_modified(|status| {
            status.snapshot_step = Some(step);
            false
        });
    }

    pub fn note_resume(&self, step: Option<u64>, from_storage: bool) {
        self.update(|status| {
            let count = status.resumed.map_or(1, |last| last.count + 1);
            status.resumed = Some(Resumed { step, from_storage, count });
            status.snapshot_step = step;
        });
    }

    /// `Some` begins a problem, which is logged once and shown in status. `None` ends it. The first message is kept.
    pub fn set_problem(&self, problem: Problem, message: Option<String>) {
        let mut problems = lock(&self.problems);
        match message {
            Some(message) if !problems.contains_key(&problem) => {
                tracing::warn!("{message}");
                problems.insert(problem, message);
            }
            None if problems.remove(&problem).is_some() => {}
            _ => return,
        }
        // If two problems have the same reason, the one that comes first in [`Problem`] is shown.
        self.update(|status| {
            status.problems = problems.iter().rev().map(|(it, why)| (it.reason(), why.clone())).collect()
        });
    }

    /// Like [`Self::set_problem`], but a new message replaces the earlier one.
    pub fn replace_problem(&self, problem: Problem, message: Option<String>) {
        lock(&self.problems).retain(|it, shown| *it != problem || message.as_ref().is_none_or(|new| new == shown));
        self.set_problem(problem, message);
    }

    /// Clears the problems of the last round.
    pub fn begin_round(&self) {
        lock(&self.problems).clear();
        self.update(|status| {
            status.problems.clear();
            status.unstored_since = None;
        });
    }
}

impl Problem {
    fn reason(self) -> &'static str {
        match self {
            Self::Storage | Self::Heartbeat => "NotPersisted",
            Self::Memory => "OutOfMemory",
            Self::Replica => "NotReplicated",
            Self::HandOver => "NotHandedOver",
            Self::NotFinite => "NotFinite",
            Self::Damage => "Damaged",
        }
    }
}
