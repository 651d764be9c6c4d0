//! What a job asks of the brain, and what the brain answers.

use std::time::Duration;

use flexor_api::{ElasticJob, quantity::Amounts};
use flexor_rendezvous::{PodName, SizeConstraints};
use jiff::Timestamp;
use serde_json::json;

use super::optimize_mode::{Mode, OptimizeMode, autoscaled_pool};
use crate::pod::{NodeConstraints, ResourceList, fingerprint};

/// What a job needs from the cluster. It asks if it is autoscaled, or if the scheduler leaves it below its minimum.
#[derive(Clone, Debug)]
pub(crate) struct AllocationRequest {
    pub namespace: String,
    pub priority: i32,
    pub created: Timestamp,
    /// Whether its pods may hold training state, so that it must keep them.
    pub has_started: bool,
    /// Whether the scheduler or the API server has refused one of its pods.
    pub is_stuck: bool,
    /// How long it has trained at its current size, or has waited to start.
    pub time_at_size: Duration,
    pub pools: Vec<PoolRequest>,
    /// Present if the brain sizes the job's only pool, or advises on it.
    pub elasticity: Option<Elasticity>,
}

#[derive(Clone, Debug)]
pub(crate) struct PoolRequest {
    /// What each pod takes from its node.
    pub demand: ResourceList,
    /// The resource name of its accelerator.
    pub accelerator: Option<String>,
    pub node_constraints: NodeConstraints,
    /// The fewest pods that it can train with.
    pub min_pods: u32,
    pub replicas: u32,
    /// The pods that count toward `replicas` and are scheduled, with their nodes. The most useful come first.
    pub placed: Vec<(PodName, String)>,
    pub spares: Vec<PodName>,
}

/// What the brain may change about a pool, and what it needs to know in order to choose.
#[derive(Clone, Debug)]
pub(crate) struct Elasticity {
    pub mode: Mode,
    pub pool: String,
    /// The `replicas` in the spec.
    pub spec_replicas: u32,
    /// The most pods that `maxReplicas` and `resourceLimits` allow.
    pub maximum: u32,
    pub size_constraints: SizeConstraints,
    /// Whether its pods may be moved to other nodes.
    pub may_move: bool,
    /// See [`workload`].
    pub workload: String,
    /// The resources that the template requests no amount of. Empty once the job has had a pod.
    pub left_out: Vec<&'static str>,
    pub step: u64,
    pub total_steps: Option<u64>,
    /// The global batch size.
    pub batch: Option<u64>,
    /// The training time of all its pods so far, added up.
    pub service: Duration,
}

/// The brain's answer to a job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Allocation {
    /// The size, for a job that is autoscaled.
    pub replicas: Option<u32>,
    /// Why that size, or why the job waits.
    pub reason: String,
    /// Whether the job must delete its pods for now: it cannot start, and another job can with their resources.
    pub must_yield: bool,
    /// The pods that must go.
    pub leaving: Vec<PodName>,
    /// The nodes for its new pods.
    pub nodes: Vec<String>,
    /// The resource requests for its pods, where the template has none.
    pub requests: Amounts,
}

impl AllocationRequest {
    /// How many of its pods have a node.
    pub fn placed(&self) -> usize {
        self.pools.iter().map(|pool| pool.placed.len()).sum()
    }

    /// Whether it keeps its pods even if another job could use their resources.
    pub fn keeps_its_pods(&self) -> bool {
        self.has_started || self.has_minimum()
    }

    /// Whether each pool has its minimum of pods scheduled.
    pub fn has_minimum(&self) -> bool {
        self.pools.iter().all(|pool| pool.placed.len() >= pool.min_pods as usize)
    }
}

/// The key of the profile that stores the measurements of `job`. `None` if the job is not autoscaled.
///
/// Stored profiles are found by this key, so its formula must not change.
pub(crate) fn workload(job: &ElasticJob) -> Option<String> {
    let (_, pool, _) = autoscaled_pool(&job.spec)?;
    let spec = &job.spec;
    let main = pool.template.main_container();
    let work = spec
        .workload
        .as_ref()
        .map_or_else(|| json!([main["image"], pool.template.command(), main["env"]]), |it| json!(it));
    let hardware = json!([
        spec.accelerator(pool).map(|(kind, count)| (&kind.resource, count)),
        pool.device_type,
        pool.template.0["spec"]["nodeSelector"],
        main["resources"]["limits"]["cpu"],
    ]);
    let own = job.metadata.uid.as_ref().filter(|_| OptimizeMode::of(spec) == OptimizeMode::SingleJob);
    let parts = json!([job.metadata.namespace, own, work, hardware, pool.processes_per_pod, spec.strategy]);
    Some(fingerprint(&parts))
}
