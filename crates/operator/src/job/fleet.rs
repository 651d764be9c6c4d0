//! Which pods a job should gain and lose.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use flexor_api::{ElasticJob, ElasticJobStatus, quantity::Amounts};
use flexor_rendezvous::{Activity, AgentState, PodName, PodPhase, PoolSize, Roster, RosterEntry, View};

use super::placement::{Topology, is_oversized, more_memory, raised_memory};
use crate::pod::{NewPod, PodState, PodView, Trouble, revision};

/// A pod that was left out of a round may rejoin for this long. Its replacement does not wait.
pub const LOST_POD_GRACE: Duration = Duration::from_secs(60);

/// A job's pods, sorted by what is to become of them.
#[derive(Debug, Default)]
pub struct Fleet<'a> {
    /// Those that count toward their pool's size.
    pub active: Vec<&'a PodView>,
    /// Those that go once no round needs them: surplus, or built from an older spec and yet to join.
    pub retiring: Vec<&'a PodView>,
    /// Those that are out of reach, and since when.
    pub lost: Vec<(&'a PodView, Instant)>,
    /// Those that were found at fault, and leave by themselves.
    dismissed: Vec<&'a PodView>,
    /// Those that have joined with an older spec. They train until the active ones of their pool take over.
    outgoing: Vec<&'a PodView>,
    is_handing_over: bool,
    /// Whether they would hand over, if any pod that stays were there to take their snapshots.
    pub lacks_an_successor: bool,
    /// Those that are to leave, and train on while their pool has too few others that are warm.
    stand_ins: Vec<&'a PodView>,
    /// What the replacements of those ask for, by pool and index.
    bequests: BTreeMap<(&'a str, u32), Amounts>,
}

/// What bears on a job's pods, apart from its spec and its coordinator.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits<'a> {
    /// The nodes that new pods avoid.
    pub avoided: &'a [String],
    /// Whether a quota refuses more pods.
    pub is_at_quota: bool,
    /// Whether the spec's strategy cannot be used.
    pub is_refused: bool,
}

impl<'a> Fleet<'a> {
    pub fn sort(
        job: &ElasticJob,
        status: &ElasticJobStatus,
        pods: &'a [PodView],
        view: &View,
        limits: Limits<'_>,
    ) -> Self {
        let mut fleet = Self::default();
        let (mut living, mut leaving) = (Vec::new(), Vec::new());
        let departures = BTreeMap::from_iter(status.leaving_pods.iter().map(|it| (it.name.as_str(), it)));
        for pod in pods.iter().filter(|pod| !pod.deleting && !pod.state.has_ended()) {
            match view.pods.get(&pod.name) {
                Some(&AgentState::Lost(since)) => fleet.lost.push((pod, since)),
                Some(AgentState::Dismissed) => fleet.dismissed.push(pod),
                _ if !job.spec.replica_specs.contains_key(&pod.pool) => fleet.retiring.push(pod),
                _ if departures.contains_key(pod.name.as_str()) => {
                    fleet.bequests.insert((&pod.pool, pod.index), departures[pod.name.as_str()].resources.clone());
                    leaving.push(pod);
                }
                _ if unschedulable(pod).is_some() && is_oversized(job, status, pod) => fleet.retiring.push(pod),
                // It may be waiting for a node that has been forgiven.
                _ if unschedulable(pod).is_some()
                    && pod.details.avoids.iter().any(|it| !limits.avoided.contains(it)) =>
                {
                    fleet.retiring.push(pod);
                }
                _ => living.push(pod),
            }
        }

        // The most useful first. Among equals the oldest, who also hold the lowest ranks.
        living.sort_by_key(|pod| {
            let presence = view.pods.get(&pod.name);
            let is_running = matches!(pod.state, PodState::Running(_));
            (
                presence != Some(&AgentState::Seated),
                presence.is_none(),
                !is_running,
                pod.state != PodState::Coming,
                pod.id,
            )
        });
        for (name, pool) in &job.spec.replica_specs {
            let (revision, mut room) = (revision(job, pool), pool.pods());
            for &pod in living.iter().filter(|pod| pod.pool == *name) {
                let may_train = view.pods.contains_key(&pod.name) || !is_known(view);
                if pod.revision != revision && may_train {
                    fleet.outgoing.push(pod);
                } else if pod.revision == revision && room > 0 {
                    room -= 1;
                    fleet.active.push(pod);
                } else {
                    fleet.retiring.push(pod);
                }
            }
            fleet.see_off(leaving.iter().copied().filter(|pod| pod.pool == *name), name, pool.replicas, view);
        }
        let is_due = fleet.may_hand_over(job, view, limits);
        let has_an_successor = fleet.active.iter().any(|pod| view.pods.contains_key(&pod.name));
        fleet.lacks_an_successor = is_due && fleet.is_being_renewed() && view.needs_successors && !has_an_successor;
        fleet.is_handing_over = is_due && !fleet.lacks_an_successor;
        fleet
    }

    pub fn roster(&self, job: &ElasticJob, status: &ElasticJobStatus, topology: &Topology, halted: bool) -> Roster {
        let (pools, renewed) = (&job.spec.replica_specs, self.renewed_pools());
        let active = self.active.iter().map(|&pod| match pod.state {
            _ if !self.is_handing_over && renewed.contains(&pod.pool) => (pod, PodPhase::Held),
            PodState::Coming => (pod, PodPhase::Coming),
            PodState::Running(_) => (pod, PodPhase::Started),
            _ => (pod, PodPhase::Stuck),
        });
        let others = self.lost.iter().map(|(pod, _)| pod).chain(&self.dismissed).chain(&self.stand_ins);
        let others = others.map(|&pod| (pod, PodPhase::Started));
        let standing = if self.is_handing_over { PodPhase::Superseded } else { PodPhase::Started };
        let outgoing = self.outgoing.iter().map(|&pod| (pod, standing));
        let retiring = self.retiring.iter().map(|&pod| (pod, PodPhase::Retiring));
        let listing = |(pod, standing): (&PodView, PodPhase)| {
            let pool = pools.keys().position(|name| *name == pod.pool).unwrap_or(pools.len());
            let may_grow = more_memory(job, status, pod).is_some();
            let topology = job.spec.topology_key.as_ref().and_then(|_| topology.of(pod));
            (pod.name.clone(), RosterEntry { pool, index: pod.index, standing, may_grow, topology })
        };
        Roster {
            pools: pools
                .iter()
                .map(|(name, pool)| PoolSize {
                    name: name.clone(),
                    replicas: pool.replicas,
                    min_replicas: pool.min_replicas,
                    asked: status.sizing.get(name).map_or(pool.replicas, |sizing| sizing.seen.replicas),
                })
                .collect(),
            pods: active.chain(others).chain(outgoing).chain(retiring).map(listing).collect(),
            halted,
            routes: BTreeMap::new(),
        }
    }

    /// The pods to make, given those that were made but are not yet seen. Each takes one of the `preferred` nodes.
    pub fn missing(
        &self,
        job: &ElasticJob,
        status: &ElasticJobStatus,
        unseen: &[&NewPod],
        avoided: &[String],
        preferred: &mut Vec<String>,
    ) -> Vec<NewPod> {
        let job_name = job.metadata.name.as_deref().unwrap_or_default();
        let places = job.spec.replica_specs.iter().flat_map(|(pool, spec)| {
            let held = self
                .active
                .iter()
                .map(|pod| (&pod.pool, pod.index))
                .chain(unseen.iter().map(|pod| (&pod.pool, pod.index)));
            let held: Vec<_> = held.filter(|(name, _)| *name == pool).map(|(_, index)| index).collect();
            let (wanted, held) = ((spec.pods() as usize).saturating_sub(held.len()), BTreeSet::from_iter(held));
            (0..).filter(move |index| !held.contains(index)).take(wanted).map(move |index| (pool, index))
        });
        let new = |((pool, index), id): ((&String, u32), u64)| NewPod {
            name: format!("{job_name}-edljob-{pool}-{id}").as_str().into(),
            pool: pool.clone(),
            id,
            index,
            avoids: avoided.to_vec(),
            memory: raised_memory(job, status, pool),
            millicores: status.sizing.get(pool).and_then(|it| it.enlarged_millicores.get(&index.to_string()).copied()),
            prefers: preferred.pop(),
            resources: self.bequests.get(&(pool, index)).cloned().unwrap_or_default(),
        };
        places.zip(status.next_pod_id..).map(new).collect()
    }

    /// The pods to delete. `view` must be from after the coordinator was given [`Self::roster`].
    pub fn unwanted(&self, view: &View, now: Instant) -> Vec<PodName> {
        let is_free = |pod: &PodView| {
            let may_train = matches!(pod.state, PodState::Running(_)) && !is_known(view);
            !may_train
                && !view.storing.contains(&pod.name)
                && !matches!(
                    view.pods.get(&pod.name),
                    Some(AgentState::Seated | AgentState::Dismissed | AgentState::Finished { .. })
                )
        };
        let overdue = self.lost.iter().filter(|(_, since)| now >= *since + LOST_POD_GRACE).map(|(pod, _)| pod);
        let superseded = self.outgoing.iter().filter(|_| self.is_handing_over);
        let unwanted = self.retiring.iter().chain(overdue).chain(superseded);
        unwanted.filter(|pod| is_free(pod)).map(|pod| pod.name.clone()).collect()
    }

    /// Whether each new pod is warm or lacks only the room that the old ones take, or the old ones cannot train anyway.
    /// A new pod that is stuck for another reason, such as a wrong image or strategy, leaves the old ones at work.
    fn may_hand_over(&self, job: &ElasticJob, view: &View, limits: Limits<'_>) -> bool {
        let renewed = self.renewed_pools();
        let new = || self.active.iter().filter(|pod| renewed.contains(&pod.pool));
        let wanted: u32 = renewed.iter().map(|pool| job.spec.replica_specs[*pool].pods()).sum();
        let is_settled = |pod: &&PodView| view.pods.get(&pod.name) == Some(&AgentState::Idle) || lacks_room(pod);
        let are_settled = (new().count() == wanted as usize || limits.is_at_quota) && new().all(is_settled);
        let has_begun = new().any(|pod| view.pods.get(&pod.name) == Some(&AgentState::Seated));
        let can_train = !limits.is_refused && !view.refuses_newer_pods;
        is_known(view) && (has_begun || (can_train && (are_settled || matches!(view.activity, Activity::Waiting(_)))))
    }

    /// Whether a pod finds no node with the memory that it asks for.
    pub fn lacks_memory(&self) -> bool {
        self.active.iter().any(|pod| unschedulable(pod).is_some_and(|why| why.contains("Insufficient memory")))
    }

    /// Whether a pod finds no node.
    pub fn is_unschedulable(&self) -> bool {
        self.active.iter().any(|pod| unschedulable(pod).is_some())
    }

    /// Whether that is for the room that other pods take.
    pub fn lacks_room(&self) -> bool {
        self.active.iter().any(|pod| lacks_room(pod))
    }

    /// Whether pods of an older spec are still there.
    pub fn is_being_renewed(&self) -> bool {
        !self.outgoing.is_empty()
    }

    /// The pods of `pool` that have a node, and that node. While it is being renewed, they are its old ones.
    pub fn placed(&self, pool: &str) -> impl Iterator<Item = (&PodName, &String)> {
        let is_renewed = !self.is_handing_over && self.outgoing.iter().any(|pod| pod.pool == pool);
        let pods = if is_renewed { &self.outgoing } else { &self.active };
        pods.iter().filter(move |pod| pod.pool == pool).filter_map(|pod| Some((&pod.name, pod.details.node.as_ref()?)))
    }

    /// Whether the pod of this name would have left, if its pool had enough others.
    pub fn stands_in(&self, name: &str) -> bool {
        self.stand_ins.iter().any(|pod| pod.name.as_str() == name)
    }

    /// Whether no pod is on its way out.
    pub fn is_at_rest(&self) -> bool {
        self.retiring.is_empty() && self.outgoing.is_empty() && self.stand_ins.is_empty()
    }

    /// Keeps as many of the `leaving` pods of a pool as it needs in order to have `replicas` that can train.
    fn see_off(&mut self, leaving: impl Iterator<Item = &'a PodView>, pool: &str, replicas: u32, view: &View) {
        let is_warm = |pod: &PodView| matches!(view.pods.get(&pod.name), Some(AgentState::Idle | AgentState::Seated));
        let warm = self.active.iter().filter(|pod| pod.pool == pool && is_warm(pod)).count();
        let mut lacking = (replicas as usize).saturating_sub(warm);
        for pod in leaving {
            if !is_known(view) || (lacking > 0 && view.pods.contains_key(&pod.name)) {
                lacking = lacking.saturating_sub(1);
                self.stand_ins.push(pod);
            } else {
                self.retiring.push(pod);
            }
        }
    }

    fn renewed_pools(&self) -> BTreeSet<&'a String> {
        self.outgoing.iter().map(|pod| &pod.pool).collect()
    }
}

fn unschedulable(pod: &PodView) -> Option<&str> {
    if let PodState::Stuck(Trouble { reason: "Unschedulable", message }) = &pod.state { Some(message) } else { None }
}

/// The scheduler gives its reasons only in words.
fn lacks_room(pod: &PodView) -> bool {
    let words = ["Insufficient", "Too many pods", "anti-affinity", "free ports"];
    unschedulable(pod).is_some_and(|why| words.iter().any(|it| why.contains(it)))
}

/// Whether the coordinator knows which pods train.
fn is_known(view: &View) -> bool {
    !matches!(view.activity, Activity::Reconnecting | Activity::Unheard)
}
