//! The result of a pass over a job: what its owner must do.

use std::time::Duration;

use flexor_api::AvoidedNode;
use flexor_brain::Measurement;
use flexor_rendezvous::{PodName, TaskId};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{allocation::AllocationRequest, pass::Now};
use crate::pod::NewPod;

/// What the job's owner must do.
#[derive(Debug, Default)]
pub struct Actions {
    /// Pods to create, from the job with the sizes and resources in its status applied.
    /// Report each with `LiveJob::handle_created` or `LiveJob::handle_refusal`.
    pub create: Vec<NewPod>,
    /// Pods to delete.
    pub delete: Vec<PodName>,
    /// Pods to stop without deleting them, so that their logs stay.
    pub stop: Vec<PodName>,
    /// Tasks of a parameter-server job that need a stable address, each with the pod that it must lead to.
    /// Report each with `LiveJob::handle_routed`.
    pub route: Vec<(TaskId, Option<PodName>)>,
    /// Nodes that every job must avoid.
    pub ban: Vec<AvoidedNode>,
    /// Whether the job's time to live is over.
    pub delete_job: bool,
    /// What to tell the user.
    pub events: Vec<Event>,
    /// When to make another pass, if nothing happens before.
    pub wake: Option<Duration>,
    /// What the job has measured, for the brain.
    pub(crate) measurements: Vec<Measurement>,
    /// What the job asks of the brain.
    pub(crate) request: Option<AllocationRequest>,
}

/// Something that happened to a job. The operator publishes it as a Kubernetes event.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// Whether its type is Warning, and not Normal.
    pub warning: bool,
    /// Its kind, as one word.
    pub reason: &'static str,
    /// Its description.
    pub message: String,
    /// If training has resumed: how long no step was taken.
    pub downtime: Option<Duration>,
}

impl Actions {
    /// Whether `wait` has passed since `since`. If not, this asks for a pass when it has.
    pub(super) fn is_due(&mut self, since: Option<&Time>, wait: Duration, now: Now) -> bool {
        let Some(since) = since else { return false };
        let left = wait.saturating_sub(Duration::try_from(now.wall.duration_since(since.0)).unwrap_or_default());
        self.wake_in(left);
        left.is_zero()
    }

    /// Asks for a pass after `wait` at the latest. A `wait` of zero is ignored.
    pub(super) fn wake_in(&mut self, wait: Duration) {
        self.wake = self.wake.into_iter().chain(Some(wait).filter(|wait| !wait.is_zero())).min();
    }
}
