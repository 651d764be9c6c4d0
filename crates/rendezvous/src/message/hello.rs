//! The first message that an agent sends on a connection.

use serde::{Deserialize, Serialize};

use crate::{PodName, Report};

/// The first message on a connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// Which agent this is.
    pub identity: Identity,
    /// Its state.
    pub report: Report,
}

/// What does not change while an agent lives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// Its pod.
    pub pod: PodName,
    /// Distinguishes it from an earlier agent in the same pod.
    pub instance: u32,
    /// How many earlier calls of torchrun in this pod have finished.
    pub launch: u32,
    /// How many workers it runs.
    pub processes: u32,
    /// What its launcher asked for.
    pub flags: Flags,
    /// A sentence for each flag that has no effect.
    pub notes: Vec<String>,
    /// Its pod's hardware. `None` off Kubernetes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<Hardware>,
}

/// The launcher's flags that concern the whole job. The spec overrides each of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flags {
    /// The minimum of `--nnodes`.
    pub min_pods: Option<u32>,
    /// The maximum of `--nnodes`.
    pub max_pods: Option<u32>,
    /// `--node-unit`.
    pub size_unit: Option<u32>,
    /// `--max-restarts`.
    pub max_restarts: Option<u32>,
    /// `--node-rank`, in a static rendezvous.
    pub fixed_seat: Option<u32>,
    /// `--network-check`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub network_check: bool,
    /// `--exclude-straggler`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exclude_straggler: bool,
}

/// What a pod trains on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    /// Its pool's `deviceType`.
    pub device_type: String,
    /// The vendor of the accelerators that it requests, if any.
    pub vendor: Option<String>,
}
