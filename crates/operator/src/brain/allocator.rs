//! Turns the jobs' requests into allocations, with [`flexor_brain::allocate`]. It does no I/O.
//!
//! Pods start and stop slowly, but each job is treated as having the size that it was last given. So pods that are
//! pending count as placed, and pods that are leaving count as gone.

use std::{
    collections::{BTreeSet, HashMap},
    time::{Duration, Instant},
};

use flexor_api::quantity::Amounts;
use flexor_brain::{Cluster, Decision, History, allocate};

use super::{
    candidate::Candidate,
    cluster_state::{Capacity, ClusterState},
};
use crate::job::{Allocation, AllocationRequest, Mode};

/// How long the scheduler may refuse a pod that should fit. After that, the cause is assumed to be something that is
/// not modelled here, such as inter-pod affinity.
const SCHEDULER_WAIT: Duration = Duration::from_secs(30);
/// How long the job is then capped at the pods that it has. Each new attempt makes other jobs shrink, so this doubles
/// up to five times.
const CAP_TIME: Duration = Duration::from_secs(300);

/// Keeps each request's state between allocations, by its job's UID.
#[derive(Debug, Default)]
pub struct Allocator(HashMap<String, RequestState>);

#[derive(Debug, Default)]
struct RequestState {
    is_admitted: bool,
    stuck_since: Option<Instant>,
    /// Until when it gets no more pods than it has.
    capped_until: Option<Instant>,
    /// How many times in a row it has been capped.
    times_capped: u32,
    /// How many pods it had when it was last capped.
    pods_when_capped: usize,
}

/// The nodes that one pool gets, and why.
struct PoolDecision<'a> {
    candidate: Candidate<'a>,
    nodes: Vec<usize>,
    reason: String,
}

/// The inputs of one allocation.
struct AllocationPass<'a> {
    requests: &'a [(&'a str, &'a AllocationRequest)],
    cluster: &'a ClusterState<'a>,
    capacity: Capacity<'a>,
    history: &'a dyn Fn(&str) -> Option<&'a History>,
}

impl Allocator {
    /// An allocation for each of `requests`, which come with their jobs' UIDs and in the order of arrival.
    pub fn allocate<'a>(
        &mut self,
        requests: &'a [(&'a str, &'a AllocationRequest)],
        cluster: &'a ClusterState<'a>,
        history: &'a dyn Fn(&str) -> Option<&'a History>,
        now: Instant,
    ) -> Vec<Allocation> {
        let mut states = Vec::from_iter(requests.iter().map(|(uid, _)| self.0.remove(*uid).unwrap_or_default()));
        self.0.clear();
        for (state, (_, request)) in states.iter_mut().zip(requests) {
            if request.placed() > state.pods_when_capped {
                state.capped_until = None;
                state.times_capped = 0;
            }
            state.capped_until.take_if(|until| *until <= now);
        }
        let pass = AllocationPass { requests, cluster, capacity: cluster.capacity(requests), history };
        let decisions = pass.decide(&states, false);
        let by_request = Vec::from_iter(
            decisions.chunk_by(|one, other| one.candidate.request_index == other.candidate.request_index),
        );
        let mut allocations = pass.allocations(&by_request);

        // Advice is computed separately, so that no other job shrinks for a growth that will not happen.
        let takes_advice =
            |request: &AllocationRequest| request.elasticity.as_ref().is_some_and(|it| it.mode == Mode::Advise);
        if requests.iter().any(|(_, request)| takes_advice(request)) {
            for advice in pass.decide(&states, true).into_iter().filter(|it| takes_advice(it.candidate.request)) {
                let allocation = &mut allocations[advice.candidate.request_index];
                allocation.replicas = Some(advice.replicas());
                allocation.reason = advice.reason;
            }
        }

        let emptying = pass.emptying_nodes(&decisions);
        for ((uid, request), (mut state, decisions)) in requests.iter().zip(states.into_iter().zip(by_request)) {
            state.is_admitted = decisions.iter().all(|decision| !decision.nodes.is_empty());
            let has_to_wait =
                decisions.iter().flat_map(|decision| &decision.candidate.nodes).any(|node| emptying.contains(node));
            let is_stuck = request.is_stuck && !has_to_wait && decisions.iter().any(PoolDecision::lacks_pods);
            state.stuck_since = state.stuck_since.or(Some(now)).filter(|_| is_stuck);
            if state.stuck_since.take_if(|since| *since + SCHEDULER_WAIT <= now).is_some() {
                state.capped_until = Some(now + CAP_TIME * (1 << state.times_capped.min(5)));
                state.times_capped += 1;
                state.pods_when_capped = request.placed();
            }
            self.0.insert((*uid).into(), state);
        }
        allocations
    }
}

impl<'a> AllocationPass<'a> {
    /// A decision for each pool of each request, in their order.
    fn decide(&self, states: &[RequestState], as_if_following_advice: bool) -> Vec<PoolDecision<'a>> {
        let pools = self
            .requests
            .iter()
            .enumerate()
            .flat_map(|(index, &(_, request))| request.pools.iter().map(move |it| (index, request, it)));
        let mut candidates = Vec::from_iter(pools.map(|(request_index, request, pool)| {
            let history = request.elasticity.as_ref().and_then(|elasticity| (self.history)(&elasticity.workload));
            Candidate::new(request_index, request, pool, history, self.cluster, &self.capacity, as_if_following_advice)
        }));

        let mut current_sizes = Vec::new();
        let mut reasons = vec![None; candidates.len()];
        for (candidate, reason) in candidates.iter_mut().zip(&mut reasons) {
            let state = &states[candidate.request_index];
            let placed = candidate.held.len() as u32;
            let is_admitted = candidate.request.keeps_its_pods() || state.is_admitted;
            // It may replace the pods that it had when it was capped.
            let had = if candidate.request.pools.len() == 1 { state.pods_when_capped as u32 } else { 0 };
            let maximum = state.capped_until.map_or(u32::MAX, |_| placed.max(had));
            let size = if is_admitted { candidate.current_size().min(maximum) } else { 0 };
            current_sizes.push(size);
            candidate.held.truncate(size as usize);
            if candidate.sizes.last() > Some(&maximum) {
                candidate.sizes.retain(|&size| size <= maximum);
                *reason = Some(format!("has {maximum} for now: the scheduler has found no place for more"));
            }
        }
        let expected =
            self.capacity.cluster.anticipate(&Vec::from_iter(candidates.iter().map(Candidate::job)), &current_sizes);
        for (candidate, held) in candidates.iter_mut().zip(expected) {
            if candidate.sizes.first().is_some_and(|&min_pods| held.len() >= min_pods as usize) {
                candidate.held = held;
            } else if !candidate.request.keeps_its_pods() {
                candidate.held.clear();
            }
        }

        let decisions = allocate_all_or_nothing(&self.capacity.cluster, &mut candidates, &mut reasons);
        let combine = |((candidate, decision), reason): ((Candidate<'a>, Decision), Option<String>)| {
            let is_at_the_top = candidate.sizes.last().is_none_or(|&maximum| decision.nodes.len() >= maximum as usize);
            let reason = reason.filter(|_| is_at_the_top).unwrap_or_else(|| decision.reason.to_string());
            PoolDecision { candidate, nodes: decision.nodes, reason }
        };
        candidates.into_iter().zip(decisions).zip(reasons).map(combine).collect()
    }

    /// Turns the decisions into an answer for each job. One that cannot start yields if it blocks one that can.
    fn allocations(&self, by_request: &[&[PoolDecision<'_>]]) -> Vec<Allocation> {
        let is_held_up = |decision: &&PoolDecision<'_>| {
            decision.lacks_pods() && (decision.candidate.request.is_stuck || !decision.candidate.request.has_started)
        };
        let held_up = Vec::from_iter(by_request.iter().copied().flatten().filter(is_held_up));
        let nodes = BTreeSet::from_iter(held_up.iter().flat_map(|decision| &decision.candidate.nodes));
        let quotas = BTreeSet::from_iter(held_up.iter().filter_map(|decision| decision.candidate.quota));
        let is_in_the_way = |PoolDecision { candidate, nodes: assigned, .. }: &PoolDecision<'_>| {
            let competes = candidate.nodes.iter().any(|node| nodes.contains(node))
                || candidate.quota.is_some_and(|it| quotas.contains(&it));
            assigned.is_empty() && !candidate.request.keeps_its_pods() && competes
        };
        let allocation = |decisions: &&[PoolDecision<'_>]| {
            let first = &decisions[0];
            let must_yield = decisions.iter().any(is_in_the_way);
            let allocation = Allocation { reason: first.reason.clone(), must_yield, ..Allocation::default() };
            if first.candidate.elasticity.is_none() {
                return allocation;
            }
            let mut nodes = Vec::from_iter(first.nodes.iter().map(|&it| self.cluster.nodes[it].name.clone()));
            let mut leaving = Vec::new();
            let pool = &first.candidate.pool;
            for (pod, node) in pool.placed.iter().filter(|_| first.nodes.len() >= pool.min_pods as usize) {
                match nodes.iter().position(|assigned| assigned == node) {
                    Some(position) => _ = nodes.remove(position),
                    None => leaving.push(pod.clone()),
                }
            }
            // If the job does not fit with the filled-in resource requests, it may fit without them.
            let requests = if first.nodes.is_empty() { Amounts::new() } else { first.candidate.requests.clone() };
            Allocation { replicas: Some(first.replicas()), leaving, nodes, requests, ..allocation }
        };
        by_request.iter().map(allocation).collect()
    }

    /// The nodes on which a requesting job has pods that must go. Other jobs may be waiting for their resources.
    fn emptying_nodes(&self, decisions: &[PoolDecision<'_>]) -> BTreeSet<usize> {
        let mut staying = HashMap::<_, BTreeSet<_>>::new();
        for PoolDecision { candidate, nodes, .. } in decisions {
            let placed = candidate.pool.placed.iter().map(|(pod, _)| pod).take(nodes.len());
            staying
                .entry(self.requests[candidate.request_index].0)
                .or_default()
                .extend(placed.chain(&candidate.pool.spares).map(|it| it.as_str()));
        }
        let leaving = self.cluster.pods.iter().filter(|pod| {
            pod.job.as_deref().and_then(|uid| staying.get(uid)).is_some_and(|pods| !pods.contains(pod.name.as_str()))
        });
        leaving.filter_map(|pod| self.capacity.nodes.get(pod.node.as_deref()?).copied()).collect()
    }
}

impl PoolDecision<'_> {
    /// A job that waits keeps pods for its smallest size pending, which is what a cluster autoscaler looks for.
    fn replicas(&self) -> u32 {
        (self.nodes.len() as u32).max(self.candidate.smallest)
    }

    fn lacks_pods(&self) -> bool {
        self.nodes.len() > self.candidate.pool.placed.len()
    }
}

/// Repeats the allocation until no job gets only some of its pools, and none loses pods that it must keep.
/// A candidate that is restricted for this gets an entry in `reasons`.
fn allocate_all_or_nothing(
    cluster: &Cluster,
    candidates: &mut [Candidate<'_>],
    reasons: &mut [Option<String>],
) -> Vec<Decision> {
    loop {
        let decisions = allocate(cluster, &Vec::from_iter(candidates.iter().map(Candidate::job)));
        let refused = candidates.iter().zip(&decisions).filter(|(_, decision)| decision.nodes.is_empty());
        let refused: HashMap<_, _> =
            refused.map(|(candidate, decision)| (candidate.request_index, decision.reason)).collect();
        let mut is_final = true;
        for ((candidate, decision), reason) in candidates.iter_mut().zip(&decisions).zip(&mut *reasons) {
            let Some(why) = refused.get(&candidate.request_index) else { continue };
            if !candidate.request.keeps_its_pods() {
                candidate.held.clear();
            }
            let kept = Vec::from_iter(Some(candidate.held.len() as u32).filter(|&pods| pods > 0));
            if decision.nodes.len() != candidate.held.len() && candidate.sizes != kept {
                candidate.sizes = kept;
                is_final = false;
                reason.get_or_insert_with(|| why.to_string());
            }
        }
        if is_final {
            return decisions;
        }
    }
}
