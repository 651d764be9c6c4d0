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
    /// Since when a snapshot has been in memory alone. Only the keeper that drives the persists says.
    pub unstored_since: Option<Timestamp>,
    /// The step of the latest snapshot that is known to be whole. A change of this alone wakes nobody.
    pub snapshot_step: Option<u64>,
    /// What the latest round began from. Only the keeper of its rank 0 says.
    pub resumed: Option<Resumed>,
    /// What is wrong, by a word for its kind.
    pub problems: BTreeMap<&'static str, String>,
}

/// What a round's workers have loaded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resumed {
    /// `None` if they looked, and there was nothing.
    pub step: Option<u64>,
    /// Whether no keeper had it.
    pub from_storage: bool,
    /// It rises with each.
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

    /// Logs a problem when it begins, and has status show it until it ends.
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
        // Of two problems of one kind, the first is shown.
        self.update(|status| {
            status.problems = problems.iter().rev().map(|(it, why)| (it.reason(), why.clone())).collect()
        });
    }

    /// [`Self::set_problem`], for one whose latest cause is the one that matters.
    pub fn replace_problem(&self, problem: Problem, message: Option<String>) {
        lock(&self.problems).retain(|it, shown| *it != problem || message.as_ref().is_none_or(|new| new == shown));
        self.set_problem(problem, message);
    }

    /// Forgets what was wrong in the last round.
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
