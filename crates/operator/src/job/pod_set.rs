//! Compares a job's pods with its spec: which to keep, which to create and which to delete.
//!
//! After an edit of the spec, the old pods keep training until the new ones are warm. Then they hand over.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use flexor_api::{ElasticJob, ElasticJobStatus, quantity::Amounts};
use flexor_rendezvous::{Activity, AgentState, PodName, PodPhase, PoolSize, Roster, RosterEntry, View};

use super::{
    out_of_memory::{is_oversized, next_limit, raised_memory},
    topology::Topology,
};
use crate::pod::{NewPod, PodProblem, PodState, PodView, ProblemKind, Shortage, revision};

/// A lost pod may rejoin for this long before it is deleted. Its replacement is created at once.
const LOST_POD_GRACE: Duration = Duration::from_secs(60);

/// A job's live pods, grouped by what will happen to them.
#[derive(Debug, Default)]
pub struct PodSet<'a> {
    /// Pods that count toward their pool's size.
    pub active: Vec<&'a PodView>,
    /// Pods to delete once no round needs them: surplus ones, and those from an older spec that have not joined.
    pub retiring: Vec<&'a PodView>,
    /// Pods that the coordinator cannot reach, and since when.
    pub lost: Vec<(&'a PodView, Instant)>,
    /// Pods that were blamed for a fault. They exit by themselves.
    dismissed: Vec<&'a PodView>,
    /// Pods from an older spec that have joined. They train until the active pods of their pool take over.
    outdated: Vec<&'a PodView>,
    /// Whether the outdated pods are to stop now, in favour of the active ones.
    is_handing_over: bool,
    /// Whether the handover is due, but no active pod has joined that could take the outdated pods' snapshots.
    pub lacks_successor: bool,
    /// Pods that are to leave, but keep training until their pool has enough other warm pods.
    awaiting_replacement: Vec<&'a PodView>,
    /// The resources for the replacements of leaving pods, by pool and index.
    replacement_resources: BTreeMap<(&'a str, u32), Amounts>,
}

/// What affects a job's pods, apart from its spec and its coordinator.
#[derive(Clone, Copy, Debug, Default)]
pub struct Constraints<'a> {
    /// The nodes that new pods avoid.
    pub avoided: &'a [String],
    /// Whether a quota refuses more pods.
    pub is_at_quota: bool,
    /// Whether the spec's strategy cannot be used.
    pub is_strategy_refused: bool,
}

impl<'a> PodSet<'a> {
    pub fn classify(
        job: &ElasticJob,
        status: &ElasticJobStatus,
        pods: &'a [PodView],
        view: &View,
        constraints: Constraints<'_>,
    ) -> Self {
        let mut pod_set = Self::default();
        let mut remaining = Vec::new();
        let mut leaving = Vec::new();
        let departures = BTreeMap::from_iter(status.leaving_pods.iter().map(|it| (it.name.as_str(), it)));
        for pod in pods.iter().filter(|pod| pod.is_alive()) {
            match view.pods.get(&pod.name) {
                Some(&AgentState::Lost(since)) => pod_set.lost.push((pod, since)),
                Some(AgentState::Dismissed) => pod_set.dismissed.push(pod),
                _ if !job.spec.replica_specs.contains_key(&pod.pool) => pod_set.retiring.push(pod),
                _ if departures.contains_key(pod.name.as_str()) => {
                    let resources = departures[pod.name.as_str()].resources.clone();
                    pod_set.replacement_resources.insert((&pod.pool, pod.index), resources);
                    leaving.push(pod);
                }
                _ if unschedulable(pod).is_some() && is_oversized(job, status, pod) => pod_set.retiring.push(pod),
                // It avoids a node that has since been forgiven, and a new pod might fit there.
                _ if unschedulable(pod).is_some()
                    && pod.details.avoided_nodes.iter().any(|it| !constraints.avoided.contains(it)) =>
                {
                    pod_set.retiring.push(pod);
                }
                _ => remaining.push(pod),
            }
        }

        // Keep the most useful pods. Among equals, keep the oldest, which also have the lowest ranks.
        remaining.sort_by_key(|pod| {
            let agent = view.pods.get(&pod.name);
            let is_running = matches!(pod.state, PodState::Running(_));
            (agent != Some(&AgentState::Seated), agent.is_none(), !is_running, pod.state != PodState::Starting, pod.id)
        });
        for (name, pool) in &job.spec.replica_specs {
            let revision = revision(job, pool);
            let mut vacant = pool.pods();
            for &pod in remaining.iter().filter(|pod| pod.pool == *name) {
                let may_train = view.pods.contains_key(&pod.name) || !knows_seats(view);
                if pod.revision != revision && may_train {
                    pod_set.outdated.push(pod);
                } else if pod.revision == revision && vacant > 0 {
                    vacant -= 1;
                    pod_set.active.push(pod);
                } else {
                    pod_set.retiring.push(pod);
                }
            }
            let of_pool = leaving.iter().copied().filter(|pod| pod.pool == *name);
            pod_set.classify_leaving(of_pool, name, pool.replicas, view);
        }
        let is_due = pod_set.may_hand_over(job, view, constraints);
        let has_successor = pod_set.active.iter().any(|pod| view.pods.contains_key(&pod.name));
        pod_set.lacks_successor = is_due && pod_set.has_outdated_pods() && view.needs_successors && !has_successor;
        pod_set.is_handing_over = is_due && !pod_set.lacks_successor;
        pod_set
    }

    /// The pods, as the coordinator sees them.
    pub fn roster(&self, job: &ElasticJob, status: &ElasticJobStatus, topology: &Topology, halted: bool) -> Roster {
        let pools = &job.spec.replica_specs;
        let outdated_pools = self.outdated_pools();
        let active = self.active.iter().map(|&pod| match pod.state {
            _ if !self.is_handing_over && outdated_pools.contains(&pod.pool) => (pod, PodPhase::Held),
            PodState::Starting => (pod, PodPhase::Pending),
            PodState::Running(_) => (pod, PodPhase::Started),
            _ => (pod, PodPhase::Stuck),
        });
        let others = self.lost.iter().map(|(pod, _)| pod).chain(&self.dismissed).chain(&self.awaiting_replacement);
        let others = others.map(|&pod| (pod, PodPhase::Started));
        let phase = if self.is_handing_over { PodPhase::Superseded } else { PodPhase::Started };
        let outdated = self.outdated.iter().map(|&pod| (pod, phase));
        let retiring = self.retiring.iter().map(|&pod| (pod, PodPhase::Retiring));
        let entry = |(pod, phase): (&PodView, PodPhase)| {
            let pool = pools.keys().position(|name| *name == pod.pool).unwrap_or(pools.len());
            let may_grow = next_limit(job, status, pod).is_some();
            let topology = job.spec.topology_key.as_ref().and_then(|_| topology.of(pod));
            (pod.name.clone(), RosterEntry { pool, index: pod.index, phase, may_grow, topology })
        };
        Roster {
            pools: pools
                .iter()
                .map(|(name, pool)| PoolSize {
                    name: name.clone(),
                    replicas: pool.replicas,
                    min_replicas: pool.min_replicas,
                    spec_replicas: status.sizing.get(name).map_or(pool.replicas, |sizing| sizing.seen.replicas),
                })
                .collect(),
            pods: active.chain(others).chain(outdated).chain(retiring).map(entry).collect(),
            halted,
            routes: BTreeMap::new(),
        }
    }

    /// The pods to create, beyond those that are `expected` to appear. Each takes one of the `preferred` nodes.
    pub fn missing(
        &self,
        job: &ElasticJob,
        status: &ElasticJobStatus,
        expected: &[&NewPod],
        avoided: &[String],
        preferred: &mut Vec<String>,
    ) -> Vec<NewPod> {
        let job_name = job.metadata.name.as_deref().unwrap_or_default();
        let vacancies = job.spec.replica_specs.iter().flat_map(|(pool, spec)| {
            let taken = self
                .active
                .iter()
                .map(|pod| (&pod.pool, pod.index))
                .chain(expected.iter().map(|pod| (&pod.pool, pod.index)));
            let taken: Vec<_> = taken.filter(|(name, _)| *name == pool).map(|(_, index)| index).collect();
            let wanted = (spec.pods() as usize).saturating_sub(taken.len());
            let taken = BTreeSet::from_iter(taken);
            (0..).filter(move |index| !taken.contains(index)).take(wanted).map(move |index| (pool, index))
        });
        let new = |((pool, index), id): ((&String, u32), u64)| NewPod {
            name: format!("{job_name}-edljob-{pool}-{id}").as_str().into(),
            pool: pool.clone(),
            id,
            index,
            avoided_nodes: avoided.to_vec(),
            memory: raised_memory(job, status, pool),
            millicores: status.sizing.get(pool).and_then(|it| it.enlarged_millicores.get(&index.to_string()).copied()),
            preferred_node: preferred.pop(),
            resources: self.replacement_resources.get(&(pool, index)).cloned().unwrap_or_default(),
        };
        vacancies.zip(status.next_pod_id..).map(new).collect()
    }

    /// The pods to delete. `view` must be from after the coordinator was given [`Self::roster`].
    pub fn deletable(&self, view: &View, now: Instant) -> Vec<PodName> {
        let is_unneeded = |pod: &PodView| {
            let may_train = matches!(pod.state, PodState::Running(_)) && !knows_seats(view);
            !may_train
                && !view.storing.contains(&pod.name)
                && !matches!(
                    view.pods.get(&pod.name),
                    Some(AgentState::Seated | AgentState::Dismissed | AgentState::Finished { .. })
                )
        };
        let overdue = self.lost.iter().filter(|(_, since)| now >= *since + LOST_POD_GRACE).map(|(pod, _)| pod);
        let superseded = self.outdated.iter().filter(|_| self.is_handing_over);
        let deletable = self.retiring.iter().chain(overdue).chain(superseded);
        deletable.filter(|pod| is_unneeded(pod)).map(|pod| pod.name.clone()).collect()
    }

    /// Whether a pod is unschedulable because no node has enough memory.
    pub fn lacks_memory(&self) -> bool {
        self.active
            .iter()
            .any(|pod| unschedulable(pod).is_some_and(|problem| problem.shortage == Some(Shortage::Memory)))
    }

    /// Whether a pod is unschedulable, for any reason.
    pub fn is_unschedulable(&self) -> bool {
        self.active.iter().any(|pod| unschedulable(pod).is_some())
    }

    /// Whether a pod is unschedulable because other pods are in its way.
    pub fn lacks_room(&self) -> bool {
        self.active.iter().any(|pod| lacks_room(pod))
    }

    /// Whether pods of an older spec are still there.
    pub fn has_outdated_pods(&self) -> bool {
        !self.outdated.is_empty()
    }

    /// The scheduled pods of `pool`, with their nodes. Until the handover, these are its outdated pods if it has any.
    pub fn placed(&self, pool: &str) -> impl Iterator<Item = (&PodName, &String)> {
        let is_outdated = !self.is_handing_over && self.outdated.iter().any(|pod| pod.pool == pool);
        let pods = if is_outdated { &self.outdated } else { &self.active };
        pods.iter().filter(move |pod| pod.pool == pool).filter_map(|pod| Some((&pod.name, pod.details.node.as_ref()?)))
    }

    /// Whether the pod of this name stays only because its pool has too few other warm pods.
    pub fn awaits_replacement(&self, name: &str) -> bool {
        self.awaiting_replacement.iter().any(|pod| pod.name.as_str() == name)
    }

    /// Whether no pod is on its way out.
    pub fn has_no_departures(&self) -> bool {
        self.retiring.is_empty() && self.outdated.is_empty() && self.awaiting_replacement.is_empty()
    }

    /// Whether the outdated pods should stop. They do if each new pod is warm or only waits for their resources, or
    /// if they cannot train anyway. They go on if a new pod is stuck for another reason, such as a wrong image.
    fn may_hand_over(&self, job: &ElasticJob, view: &View, constraints: Constraints<'_>) -> bool {
        let outdated_pools = self.outdated_pools();
        let new = || self.active.iter().filter(|pod| outdated_pools.contains(&pod.pool));
        let wanted: u32 = outdated_pools.iter().map(|pool| job.spec.replica_specs[*pool].pods()).sum();
        let is_ready = |pod: &&PodView| view.pods.get(&pod.name) == Some(&AgentState::Idle) || lacks_room(pod);
        let are_ready = (new().count() == wanted as usize || constraints.is_at_quota) && new().all(is_ready);
        let has_begun = new().any(|pod| view.pods.get(&pod.name) == Some(&AgentState::Seated));
        let can_train = !constraints.is_strategy_refused && !view.refuses_newer_pods;
        knows_seats(view) && (has_begun || (can_train && (are_ready || matches!(view.activity, Activity::Waiting(_)))))
    }

    /// Keeps as many of the `leaving` pods of a pool as it needs in order to have `replicas` that can train.
    fn classify_leaving(&mut self, leaving: impl Iterator<Item = &'a PodView>, pool: &str, replicas: u32, view: &View) {
        let is_warm = |pod: &PodView| matches!(view.pods.get(&pod.name), Some(AgentState::Idle | AgentState::Seated));
        let warm = self.active.iter().filter(|pod| pod.pool == pool && is_warm(pod)).count();
        let mut lacking = (replicas as usize).saturating_sub(warm);
        for pod in leaving {
            if !knows_seats(view) || (lacking > 0 && view.pods.contains_key(&pod.name)) {
                lacking = lacking.saturating_sub(1);
                self.awaiting_replacement.push(pod);
            } else {
                self.retiring.push(pod);
            }
        }
    }

    fn outdated_pools(&self) -> BTreeSet<&'a String> {
        self.outdated.iter().map(|pod| &pod.pool).collect()
    }
}

fn unschedulable(pod: &PodView) -> Option<&PodProblem> {
    match &pod.state {
        PodState::Stuck(problem) if problem.kind == ProblemKind::Unschedulable => Some(problem),
        _ => None,
    }
}

fn lacks_room(pod: &PodView) -> bool {
    unschedulable(pod).is_some_and(|problem| problem.shortage.is_some())
}

/// Whether the coordinator knows which pods train. After a restart of the operator, it does not at first.
fn knows_seats(view: &View) -> bool {
    !matches!(view.activity, Activity::Reconnecting | Activity::Unreachable)
}
