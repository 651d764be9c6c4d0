//! What a parameter-server job adds to the protocol. Each of its pods runs one task, which starts and stops alone.

use std::{collections::BTreeMap, fmt, net::SocketAddr, time::Duration};

use flexor_api::Role;
use serde::{Deserialize, Serialize};

use super::milliseconds;
use crate::{Outcome, Round};

/// The most tasks of one role, so that [`Addresses`] fit in a message.
pub const MAX_TASKS: u32 = 1000;

/// A task's name in its job, such as worker 2. Its address stays the same, whichever pod runs it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TaskId {
    /// Its role.
    pub role: Role,
    /// Its number among those of that role.
    pub index: u32,
}

/// One run of a pod's command.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    /// The role and index that it runs as.
    pub id: TaskId,
    /// It rises with each task of one pod.
    pub attempt: u32,
    /// The round that it was started in or for. A round is one run of the chief, and the others may outlast it.
    pub round: Round,
    /// That round's sizes.
    pub sizes: TaskCounts,
}

/// How many tasks of each role a round has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct TaskCounts {
    pub servers: u32,
    pub workers: u32,
}

/// Where a task finds the others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Addresses {
    /// The addresses of each role's tasks, in order.
    pub tasks: BTreeMap<Role, Vec<SocketAddr>>,
    /// The chief's queue of shards.
    pub shards: SocketAddr,
}

/// The state of a task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskReport {
    /// What it was given.
    pub task: Task,
    /// Present once all its processes are gone.
    pub outcome: Option<Outcome>,
    /// Its processes' time on a processor.
    #[serde(rename = "processor_ms", with = "milliseconds")]
    pub processor: Duration,
    /// For how long they have hardly computed or transferred anything.
    #[serde(rename = "quiet_ms", with = "milliseconds")]
    pub quiet: Duration,
    /// From the chief: the shards that have been finished, once the script has opened a queue.
    pub shards: Option<u64>,
}

impl TaskId {
    /// The chief.
    pub const CHIEF: Self = Self { role: Role::Chief, index: 0 };
}

impl TaskReport {
    /// The report of a task that has only just been given.
    pub fn new(task: Task) -> Self {
        Self { task, outcome: None, processor: Duration::ZERO, quiet: Duration::ZERO, shards: None }
    }
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.role, self.index)
    }
}
