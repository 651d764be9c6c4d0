//! One pool of a job's request, translated for [`flexor_brain::allocate`].

use std::{sync::LazyLock, time::Duration};

use flexor_api::{
    quantity::{self, Amount, Amounts},
    strategy::Shape,
};
use flexor_brain::{History, Job, Resources};

use super::cluster_state::{Capacity, ClusterState};
use crate::job::{AllocationRequest, Elasticity, Mode, PoolRequest};

/// A resource request that the brain fills in is this many times the peak usage.
const HEADROOM: f64 = 1.25;
/// It is at most this much of a pod's share of a node, since daemons need some.
const MAX_NODE_SHARE: f64 = 0.8;

static NO_HISTORY: LazyLock<History> = LazyLock::new(History::default);

#[derive(Clone, Debug)]
pub struct Candidate<'a> {
    /// The position of `request` among all requests.
    pub request_index: usize,
    pub request: &'a AllocationRequest,
    pub pool: &'a PoolRequest,
    /// Present if its size is the allocator's to choose.
    pub elasticity: Option<&'a Elasticity>,
    pub history: &'a History,
    pub pod: Resources,
    /// The resource requests in `pod` that the brain has filled in.
    pub requests: Amounts,
    /// The nodes that its pods may go to, by position.
    pub nodes: Vec<usize>,
    pub quota: Option<usize>,
    pub sizes: Vec<u32>,
    /// The first of `sizes`, before any was ruled out.
    pub smallest: u32,
    /// The node of each pod that it has.
    pub held: Vec<usize>,
}

impl<'a> Candidate<'a> {
    /// With `as_if_following_advice`, a job in the mode `advise` is treated as if the brain sized it.
    pub fn new(
        request_index: usize,
        request: &'a AllocationRequest,
        pool: &'a PoolRequest,
        history: Option<&'a History>,
        cluster: &ClusterState<'_>,
        capacity: &Capacity<'_>,
        as_if_following_advice: bool,
    ) -> Self {
        let accelerator = pool.accelerator.as_deref();
        let may_go_to = |&node: &usize| {
            pool.node_constraints.includes(cluster.nodes[node])
                && accelerator.is_none_or(|it| cluster.nodes[node].allocatable.of(it) > 0)
        };
        let mut candidate = Self {
            request_index,
            request,
            pool,
            elasticity: request
                .elasticity
                .as_ref()
                .filter(|elasticity| as_if_following_advice || elasticity.mode == Mode::Size),
            history: history.unwrap_or(&NO_HISTORY),
            pod: pool.demand.resources(capacity.accelerators.iter().copied()),
            requests: Amounts::new(),
            nodes: (0..cluster.nodes.len()).filter(may_go_to).collect(),
            quota: capacity.quotas.get(&(request.namespace.as_str(), accelerator)).copied(),
            sizes: Vec::new(),
            smallest: 0,
            held: pool.placed.iter().filter_map(|(_, node)| capacity.nodes.get(node.as_str()).copied()).collect(),
        };
        candidate.sizes = match candidate.elasticity {
            Some(elasticity) => allowed_sizes(pool.min_pods, elasticity),
            None if request.has_minimum() && request.elasticity.is_none() => vec![pool.replicas],
            None => vec![pool.min_pods.max(candidate.held.len() as u32)],
        };
        candidate.smallest = candidate.sizes[0];
        candidate.fill_in_requests(cluster);
        candidate
    }

    /// The size that it has been given already.
    pub fn current_size(&self) -> u32 {
        if self.elasticity.is_some() { self.pool.replicas } else { self.smallest }
    }

    pub fn job(&self) -> Job<'_> {
        let steps_left = self.elasticity.and_then(|elasticity| {
            let left = elasticity.total_steps.or(self.history.steps)?.checked_sub(elasticity.step)?;
            Some(left as f64 * self.history.work_of_a_step(elasticity.batch))
        });
        Job {
            priority: self.request.priority,
            pod: self.pod,
            nodes: &self.nodes,
            quota: self.quota,
            sizes: &self.sizes,
            initial_size: self.elasticity.map_or(0, |elasticity| elasticity.spec_replicas),
            held: &self.held,
            may_move: self.elasticity.is_some_and(|elasticity| elasticity.may_move),
            profile: &self.history.profile,
            steps_left,
            service: self.elasticity.map_or(Duration::ZERO, |elasticity| elasticity.service),
            resize_cost: self.history.resize_cost(),
            time_at_size: self.request.time_at_size,
        }
    }

    /// Requests what earlier runs have used, for the resources that the template leaves out.
    fn fill_in_requests(&mut self, cluster: &ClusterState<'_>) {
        for &resource in self.elasticity.iter().flat_map(|elasticity| &elasticity.left_out) {
            let share = |&node: &usize| {
                let allocatable = &cluster.nodes[node].allocatable;
                let pods = self
                    .pool
                    .accelerator
                    .as_deref()
                    .and_then(|it| allocatable.of(it).checked_div(self.pool.demand.of(it)));
                allocatable.of(resource) / pods.unwrap_or(1).max(1)
            };
            let maximum = (self.nodes.iter().map(share).max().unwrap_or(0) as f64 * MAX_NODE_SHARE) as u64;
            let (peak, granularity, total) = match resource {
                "cpu" => (self.history.peak_millicores.into(), 10, &mut self.pod.millicores),
                _ => (self.history.peak_memory_bytes, 1 << 20, &mut self.pod.memory_bytes),
            };
            let amount = ((peak as f64 * HEADROOM) as u64).min(maximum).next_multiple_of(granularity);
            if amount > 0 {
                *total = total.saturating_add(amount);
                let written = if resource == "cpu" { format!("{amount}m").into() } else { quantity::of_bytes(amount) };
                self.requests.insert(resource.into(), Amount(written));
            }
        }
    }
}

/// The sizes that the size unit and the strategy allow. If there is none, the job keeps the size in its spec, and its
/// own status says what is wrong.
fn allowed_sizes(
    min_pods: u32,
    Elasticity { pool, size_constraints, maximum, spec_replicas, .. }: &Elasticity,
) -> Vec<u32> {
    let fits = |pods: &u32| {
        size_constraints.strategy.as_ref().zip(size_constraints.processes).is_none_or(|(strategy, per_pod)| {
            strategy.fit(&[Shape { pool: pool.clone(), ranks: pods * per_pod, per_pod }]).is_ok()
        })
    };
    let sizes =
        Vec::from_iter((min_pods..=*maximum).filter(|pods| pods.is_multiple_of(size_constraints.unit)).filter(fits));
    if sizes.is_empty() { vec![*spec_replicas] } else { sizes }
}
