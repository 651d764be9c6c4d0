//! What the operator keeps of one job between reconciliations.

use std::time::{Duration, Instant};

use flexor_api::{AvoidedNode, ElasticJob, ElasticJobStatus};
use futures::channel::mpsc::UnboundedSender;
use tokio::task::JoinSet;

use crate::{
    job::{Event, LiveJob, Now, REFRESH},
    job_ref::{JobRef, job_ref},
    pod::PodView,
};

/// A job's decisions, and how far they have been written to the API server.
#[derive(Debug)]
pub struct TrackedJob {
    pub live: LiveJob,
    pub stored: StoredStatus,
    /// Events that wait until the status which they describe is stored.
    pub pending_events: Vec<Event>,
    /// Nodes that are not yet in the stored list of bad nodes.
    pub pending_bans: Vec<AvoidedNode>,
    /// Whether the objects that its pods need have been created.
    pub has_prerequisites: bool,
    pub are_services_deleted: bool,
    /// Whether the API server refused a pod the last time that any were created.
    pub was_refused: bool,
    /// How many reconciliations in a row have failed.
    pub failures: u32,
    /// Asks for a reconciliation whenever the coordinator has a new notice or view. It stops when this is dropped.
    _waker: JoinSet<()>,
}

/// The status that the API server has.
#[derive(Debug)]
pub struct StoredStatus {
    status: Option<ElasticJobStatus>,
    written: Instant,
}

impl TrackedJob {
    pub fn new(job: &ElasticJob, pods: &[PodView], wake: UnboundedSender<JobRef>) -> Self {
        let live = LiveJob::new(job, pods, Now::read());
        let mut changes = live.host().subscribe();
        let reference = job_ref(job);
        let mut waker = JoinSet::new();
        waker.spawn(async move {
            while changes.changed().await.is_ok() && wake.unbounded_send(reference.clone()).is_ok() {}
        });
        Self {
            live,
            stored: StoredStatus::new(job.status.clone()),
            pending_events: Vec::new(),
            pending_bans: Vec::new(),
            has_prerequisites: false,
            are_services_deleted: false,
            was_refused: false,
            failures: 0,
            _waker: waker,
        }
    }

    /// When to try again after a failed reconciliation: from a quarter of a second up to 16 seconds.
    pub fn retry_delay(&self) -> Duration {
        Duration::from_millis(125 << self.failures.min(7))
    }
}

impl StoredStatus {
    pub fn new(status: Option<ElasticJobStatus>) -> Self {
        Self { status, written: Instant::now() }
    }

    /// Whether `status` must be written. If only the step and the goodput have changed, writes are rate-limited.
    pub fn needs_update(&self, status: &ElasticJobStatus) -> bool {
        let Some(stored) = &self.status else { return true };
        let without_new_steps = ElasticJobStatus { step: stored.step, goodput: stored.goodput, ..status.clone() };
        stored != status && (*stored != without_new_steps || self.written.elapsed() >= REFRESH / 2)
    }
}
