//! Remembers the pods that the watch does not show: those that were just created, and those that are gone.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use flexor_api::{ElasticJobStatus, Pool, labels};

use super::pass::Pass;
use crate::pod::{NewPod, PodView};

/// If a new pod has not appeared after this long, it is assumed to have been deleted.
const EXPECTATION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_DEPARTED: usize = 32;

#[derive(Debug, Default)]
pub struct PodTracker {
    /// Pods that were created and have not appeared yet. Without this, a stale cache would have them created twice.
    expected: Vec<(NewPod, Instant)>,
    /// Pods that are gone, for the incidents that name them.
    departed: Vec<PodView>,
}

impl PodTracker {
    pub fn handle_created(&mut self, pod: NewPod, now: Instant) {
        self.expected.push((pod, now));
    }

    pub fn handle_departed(&mut self, pods: Vec<PodView>) {
        self.expected.retain(|(new, _)| pods.iter().all(|pod| pod.name != new.name));
        self.departed.drain(..self.departed.len().saturating_sub(MAX_DEPARTED));
        self.departed.extend(pods);
    }

    /// Stops expecting the pods that have appeared or are overdue.
    pub fn observe(&mut self, pass: &Pass<'_>) {
        let present = BTreeSet::from_iter(pass.pods.iter().map(|pod| &pod.name));
        self.expected
            .retain(|(pod, created)| !present.contains(&pod.name) && pass.now.instant < *created + EXPECTATION_TIMEOUT);
    }

    pub fn expected(&self) -> Vec<&NewPod> {
        self.expected.iter().map(|(pod, _)| pod).collect()
    }

    /// `pods`, followed by those that are gone.
    pub fn with_departed<'a>(&'a self, pods: &'a [PodView]) -> Vec<&'a PodView> {
        pods.iter().chain(&self.departed).collect()
    }
}

/// Updates the next free pod id, and the two fields that `kubectl scale` reads.
pub fn record_counts(status: &mut ElasticJobStatus, &Pass { job, pods, .. }: &Pass<'_>) {
    status.next_pod_id = pods.iter().map(|pod| pod.id.saturating_add(1)).fold(status.next_pod_id, u64::max);
    let count = pods.iter().filter(|pod| pod.pool == "worker" && pod.is_alive()).count() as u32;
    let spares = |pool: &Pool| count.clamp(pool.replicas, pool.pods()) - pool.replicas;
    status.replicas = count - job.spec.replica_specs.get("worker").map_or(0, spares);
    let name = job.metadata.name.as_deref().unwrap_or_default();
    status.selector = format!("{}={name},{}=worker", labels::JOB, labels::POOL);
}
