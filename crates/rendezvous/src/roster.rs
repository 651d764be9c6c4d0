//! The pods that a job has and should have, as its owner tells the coordinator.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use crate::{PodName, TaskId};

/// What the one pool of a job with no roster is called.
pub const DEFAULT_POOL: &str = "worker";

/// The pods that a job has and should have. A coordinator with no roster accepts any agent.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    /// The pools, in rank order.
    pub pools: Vec<PoolSize>,
    /// Every pod that has not ended. One that is not here counts as [`PodPhase::Leaving`].
    pub pods: BTreeMap<PodName, RosterEntry>,
    /// Whether the owner is taking all pods away. That is no incident: the round stops, and no other starts.
    pub halted: bool,
    /// In a parameter-server job: the addresses that the owner has set up for [`View::wanted_routes`](crate::View::places).
    pub routes: BTreeMap<TaskId, Route>,
}

/// The bounds of one pool.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolSize {
    /// Its name.
    pub name: String,
    /// The most pods that a round takes from it.
    pub replicas: u32,
    /// The fewest. `None` leaves it to the agents' flags.
    pub min_replicas: Option<u32>,
    /// The spec's own number, from which the owner may have moved `replicas`. A round needs no more than this by
    /// default, and a strategy that fits this many is waited for, not refused.
    pub spec_replicas: u32,
}

/// One pod on the roster.
#[derive(Clone, Debug, PartialEq)]
pub struct RosterEntry {
    /// Its pool's position in [`Roster::pools`].
    pub pool: usize,
    /// Its index in that pool, which orders pods that join together.
    pub index: u32,
    /// What the owner knows of it.
    pub phase: PodPhase,
    /// Whether its replacement would get more memory, should it run out.
    pub may_grow: bool,
    /// Its node's value for the job's `topologyKey`.
    pub topology: Option<Arc<str>>,
}

/// What a pod's owner knows of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodPhase {
    /// It is being scheduled or started.
    Pending,
    /// It cannot start, and is not worth waiting for.
    Stuck,
    /// Its command runs.
    Started,
    /// The job has shrunk, and it will be deleted once no round needs it.
    Retiring,
    /// It comes from a newer spec than the pods that train, and waits until all the newer pods can take over.
    Held,
    /// Like `Retiring`, but its round ends even if the next cannot start yet: the newer pods may need its room.
    Superseded,
    /// It is being deleted.
    Leaving,
}

/// What the owner has set up for a [`TaskId`].
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    /// The pod that it leads to.
    pub pod: Option<PodName>,
    /// Where others reach the task, which listens on the same port.
    pub address: SocketAddr,
    /// Likewise for the queue of shards, if it is the chief's.
    pub shards_port: u16,
}

impl Roster {
    /// The pods that may be running workers.
    pub(crate) fn running(&self) -> Vec<PodName> {
        let runs = |it: &RosterEntry| matches!(it.phase, PodPhase::Started | PodPhase::Retiring | PodPhase::Superseded);
        self.pods.iter().filter(|(_, entry)| runs(entry)).map(|(pod, _)| pod.clone()).collect()
    }

    pub(crate) fn phase(&self, pod: &PodName) -> PodPhase {
        self.pods.get(pod).map_or(PodPhase::Leaving, |entry| entry.phase)
    }

    /// Whether the owner will delete `pod` as soon as the coordinator no longer needs it.
    pub(crate) fn is_retiring(&self, pod: &PodName) -> bool {
        matches!(self.phase(pod), PodPhase::Retiring | PodPhase::Superseded)
    }

    /// Whether the replacement of `pod` would get more memory.
    pub(crate) fn may_grow(&self, pod: &PodName) -> bool {
        self.pods.get(pod).is_some_and(|entry| entry.may_grow)
    }
}
