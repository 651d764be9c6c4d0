//! The inputs that stay the same throughout one pass over a job.

use std::{collections::BTreeSet, time::Instant};

use flexor_api::ElasticJob;
use flexor_rendezvous::{AgentState, View};
use jiff::Timestamp;

use crate::pod::{PodState, PodView};

/// The time, on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For what is stored in status.
    pub wall: Timestamp,
    /// For everything else.
    pub instant: Instant,
}

#[derive(Debug)]
pub struct Pass<'a> {
    /// The job as the user wrote it.
    pub original: &'a ElasticJob,
    /// The job with the sizes and resources that are in force.
    pub job: &'a ElasticJob,
    pub pods: &'a [PodView],
    pub now: Now,
    pub is_suspended: bool,
    /// Whether any pod has succeeded, which means that training is over.
    pub has_succeeded: bool,
}

impl Now {
    /// Reads the clocks.
    pub fn read() -> Self {
        Self { wall: Timestamp::now(), instant: Instant::now() }
    }
}

impl<'a> Pass<'a> {
    pub fn new(original: &'a ElasticJob, job: &'a ElasticJob, pods: &'a [PodView], now: Now) -> Self {
        let has_succeeded = pods.iter().any(|pod| pod.state == PodState::Succeeded);
        Self { original, job, pods, now, is_suspended: is_suspended(job), has_succeeded }
    }

    /// How many nodes have a pod with a seat in the round.
    pub fn count_training_nodes(&self, view: &View) -> u32 {
        let seated = self.pods.iter().filter(|pod| view.pods.get(&pod.name) == Some(&AgentState::Seated));
        BTreeSet::from_iter(seated.map(|pod| &pod.details.node)).len() as u32
    }
}

/// A job that is being deleted counts as suspended.
pub fn is_suspended(job: &ElasticJob) -> bool {
    job.spec.suspend == Some(true) || job.metadata.deletion_timestamp.is_some()
}
