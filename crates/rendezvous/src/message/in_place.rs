//! What agents report about workers that outlive a round, or that prepare to join one.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Step;

/// How often a pod reports while the others could go on without it, so that its silence is noticed early.
pub const QUICK_HEARTBEAT: Duration = Duration::from_millis(200);
/// A round with more pods keeps the usual heartbeat, which bounds the coordinator's work.
pub const MAX_QUICK_PODS: u32 = 256;

/// What a running Loop can do in place, in a script that has asked for that.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InPlaceSupport {
    /// It can go on without a pod, and take a new one in.
    Full,
    /// It can go on without a pod, but a new one needs a restart, for this reason.
    SurvivorsOnly(String),
    /// It needs a restart, for this reason.
    Refused(String),
}

/// Workers that have left their round's process group, hold the state of training, and wait for the next round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parked {
    /// The job's finished steps, if all of them stand between two steps. Only then can a new pod come in.
    pub between_steps: Option<Step>,
}

/// The workers of a pod with no seat, which run the script up to its Loop while the others train.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Joiner {
    /// They are on their way to the Loop, or are being stopped.
    Preparing,
    /// They wait for a round, in which a peer will send them the state.
    Ready,
    /// They have failed too often, so the pod can join only by a restart of all.
    GaveUp,
}

impl InPlaceSupport {
    /// Whether the workers can outlive their round.
    pub fn can_park(&self) -> bool {
        !matches!(self, Self::Refused(_))
    }
}
