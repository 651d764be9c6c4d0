//! One pod's seat in a round. The coordinator sends it, and the agent repeats it in its reports.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{Rank, Round};

/// What a pod needs to start its workers in a round.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    /// The round.
    pub round: Round,
    /// The pod's index among the pods: `GROUP_RANK`.
    pub seat: u32,
    /// How many pods there are.
    pub seats: u32,
    /// The rank of its first worker.
    pub first_rank: Rank,
    /// How many workers there are.
    pub world_size: u32,
    /// The round's store.
    pub store: Store,
    /// The beacon of the next pod in the ring. If it answers while the coordinator does not, this pod is not cut off.
    pub neighbour: SocketAddr,
    /// The failures charged so far.
    pub restarts: u32,
    /// The most failures that may be charged.
    pub max_restarts: u32,
    /// Whether the workers that the pod has go on, and none is started.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_in_place: bool,
}

/// A round's TCPStore.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Store {
    /// `MASTER_ADDR` and `MASTER_PORT`.
    pub address: SocketAddr,
    /// Whether the agent serves it. If not, the worker with rank 0 does.
    pub served: bool,
    /// The port of the queue of shards, on the same host.
    pub shards_port: u16,
}
