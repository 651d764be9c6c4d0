//! Chooses the sizes of jobs from their measured step times. It reads neither a cluster nor a clock: both are
//! arguments.
//!
//! A [`Profile`] learns how long a workload's steps take. [`allocate`] divides a [`Cluster`] among [`Job`]s by their
//! profiles, and [`simulate`] replays a workload through it.
//! Parameter-server jobs have the rules in [`parameter_server`].

mod allocate;
mod cluster;
mod history;
mod job;
pub mod parameter_server;
mod placement;
mod plan;
mod profile;
mod reason;
mod resources;
mod scaling_curve;
pub mod simulate;

pub use allocate::{Decision, allocate};
pub use cluster::Cluster;
pub use history::{History, Measurement};
pub use job::Job;
pub use profile::{Estimate, Profile, Size};
pub use reason::Reason;
pub use resources::Resources;
