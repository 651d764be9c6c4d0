//! What all reconciliations share, for as long as this replica leads.

use std::{net::SocketAddr, sync::Arc};

use flexor_api::{ElasticJob, ElasticJobStatus};
use futures::channel::mpsc::UnboundedSender;
use k8s_openapi::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::{Mutex, Semaphore};

use crate::{
    bad_nodes::BadNodes,
    brain::Brain,
    config::Config,
    job_ref::JobRef,
    metrics::JobMetrics,
    node_labels::NodeLabels,
    pod::{PodCache, PodView},
    registry::{Entry, JobRegistry},
    scale_plans::ScalePlans,
    tracked_job::TrackedJob,
};

/// How many jobs are reconciled at once, and how many pods are created at once. Each request takes a connection.
pub const CONCURRENCY: u16 = 64;
/// How many of one job's requests are in flight at once.
pub const PARALLEL_REQUESTS: usize = 16;

pub struct Context {
    pub client: Client,
    pub config: Config,
    /// The address of the operator's Service, which agents call.
    pub service_address: SocketAddr,
    pub jobs: Arc<JobRegistry>,
    pub pods: PodCache,
    pub plans: ScalePlans,
    pub bad_nodes: BadNodes,
    pub node_labels: NodeLabels,
    pub brain: Brain,
    /// Limits the requests to create a pod, over all jobs.
    pub pod_creations: Semaphore,
    wake: UnboundedSender<JobRef>,
}

impl Context {
    /// The controller must reconcile each job that is sent through `wake`.
    pub fn new(
        client: Client,
        jobs: Arc<JobRegistry>,
        config: Config,
        service_address: SocketAddr,
        wake: UnboundedSender<JobRef>,
    ) -> Self {
        Self {
            pods: PodCache::default(),
            plans: ScalePlans::new(client.clone()),
            bad_nodes: BadNodes::new(client.clone(), config.nodes),
            node_labels: NodeLabels::new(client.clone()),
            brain: Brain::default(),
            pod_creations: Semaphore::new(CONCURRENCY.into()),
            client,
            config,
            service_address,
            jobs,
            wake,
        }
    }

    /// Asks for a reconciliation of `job`.
    pub fn wake(&self, job: JobRef) {
        _ = self.wake.unbounded_send(job);
    }

    /// The state of `job`. On the first call for a job, this starts its coordinator.
    pub fn track(&self, job: &ElasticJob, pods: &[PodView]) -> Arc<Mutex<TrackedJob>> {
        let new_entry = || {
            let tracked = TrackedJob::new(job, pods, self.wake.clone());
            Entry {
                host: tracked.live.host().clone(),
                metrics: JobMetrics::of(job, tracked.live.status()),
                tracked: Arc::new(tracked.into()),
            }
        };
        self.jobs.by_uid().entry(job.uid().unwrap_or_default()).or_insert_with(new_entry).tracked.clone()
    }

    pub fn update_metrics(&self, job: &ElasticJob, status: &ElasticJobStatus) {
        if let Some(entry) = self.jobs.by_uid().get_mut(&job.uid().unwrap_or_default()) {
            entry.metrics = JobMetrics::of(job, status);
        }
    }

    /// The API for objects in the namespace of `job`.
    pub fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self, job: &ElasticJob) -> Api<K> {
        Api::namespaced(self.client.clone(), job.metadata.namespace.as_deref().unwrap_or_default())
    }
}
