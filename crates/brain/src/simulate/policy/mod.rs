//! The scheduling policies, which decide which job has which GPUs.

mod flexor;
mod rigid;

use std::time::Duration;

use serde::Serialize;

use self::{flexor::Flexor, rigid::Rigid};
use super::{Setup, engine::World};

/// A way to share the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// [`crate::allocate`], on every event, from the step times that it has seen.
    Flexor,
    /// Each job gets what it asks for or nothing, and jobs that have used many GPU-hours yield (Gu et al., NSDI 2019).
    Tiresias,
    /// Each job gets what it asks for, in turn, and keeps it.
    Fifo,
}

pub trait Scheduler {
    /// Whether it acts on what has happened by `now`.
    fn is_due(&self, now: f64) -> bool;
    /// The node of each GPU of each job.
    fn decide(&mut self, world: &World<'_>) -> Vec<Vec<usize>>;
    /// When it next wants to decide, even if nothing else happens.
    fn next_decision(&self, world: &World<'_>) -> Option<f64>;
}

impl Policy {
    /// The default cost of a start or a resize: Flexor's own plus a script's set-up, or else the benchmark's.
    pub fn default_resize(self) -> Duration {
        Duration::from_secs(if self == Self::Flexor { 2 } else { 30 })
    }

    pub(super) fn start(self, setup: &Setup) -> Box<dyn Scheduler> {
        match self {
            Self::Flexor => Box::new(Flexor::new(setup)),
            Self::Tiresias | Self::Fifo => Box::new(Rigid::new(self == Self::Tiresias)),
        }
    }
}
