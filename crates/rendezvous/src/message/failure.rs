//! How workers end, and how they fail.

use std::fmt;

use flexor_api::Role;
use serde::{Deserialize, Serialize};

use crate::Rank;

/// How a pod's part in a round ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// Every worker exited with 0, without being told to stop.
    Succeeded,
    /// A worker failed.
    Failed(Failure),
    /// The agent stopped the workers, because it was told to or is leaving.
    Stopped,
    /// The agent stopped the workers, because it reached neither the coordinator nor its neighbour.
    Fenced,
    /// A worker found too late that its warm start differs from a cold one, for this reason.
    NeedsColdStart(String),
    /// A worker found that training cannot go on in place, for this reason.
    NeedsRestart(String),
}

/// A worker's failure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// The worker, or the index of a task.
    pub rank: Rank,
    /// That task's role.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<Role>,
    /// What kind of failure its last output suggests.
    pub kind: FailureKind,
    /// How it ended, such as "exited with code 1".
    pub ending: String,
    /// The last lines of its traceback, or else of its standard error.
    pub last_lines: String,
    /// Whether it hung instead of exiting.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_hang: bool,
    /// As a shell would report it, if it exited by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<u8>,
    /// The end of its standard error, for the user's rules.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub log: String,
    /// Whether one shard of the data keeps failing, which no restart fixes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_poison: bool,
}

/// The kinds of failure. The order matters: when several workers fail, the first kind here is taken as the root cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FailureKind {
    /// The accelerator is broken.
    Hardware,
    /// The kernel killed a process of the pod, which had used up its memory.
    HostMemory,
    /// The accelerator's memory ran out.
    DeviceMemory,
    /// The accelerator was not there, or would not open.
    DeviceMissing,
    /// Anything else.
    #[default]
    Script,
    /// A link between pods or GPUs failed.
    Network,
    /// A collective waited for as long as its process group allows.
    Timeout,
    /// A collective failed because some other worker is gone.
    PeerFailed,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.role.map_or("rank", Role::pool), self.rank, self.ending)?;
        if self.last_lines.is_empty() { Ok(()) } else { write!(f, ":\n{}", self.last_lines) }
    }
}
