//! Replays a workload on a cluster of identical nodes, by the rules of the Pollux benchmark (Qiao et al., OSDI 2021).
//!
//! Jobs keep their global batch, never slow each other, and lose no work when they are stopped.

mod application;
mod chart;
mod csv_table;
mod engine;
mod faults;
mod number;
mod policy;
mod report;
mod workload;

use std::{fmt::Display, path::Path, time::Duration};

pub use self::{engine::run, faults::Faults, policy::Policy, report::Report, workload::Workload};

/// The simulated cluster and its scheduling policy.
#[derive(Clone, Debug)]
pub struct Setup {
    /// The scheduling policy.
    pub policy: Policy,
    /// The number of nodes. Each has [`GPUS_PER_NODE`].
    pub nodes: usize,
    /// How long a job stands still, with its GPUs held, after it starts or its GPUs change.
    pub resize: Duration,
    /// Whether jobs say how many steps they will take, as `totalSteps` or a Loop does.
    pub knows_steps: bool,
    /// When nodes are down.
    pub faults: Faults,
}

/// The same as on the nodes where the profiles were measured.
pub const GPUS_PER_NODE: u32 = 4;

/// What is wrong with a simulation's input, and how to fix it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn in_file(path: &Path, what: impl Display) -> Self {
        Self(format!("{}: {what}", path.display()))
    }
}
