//! Sizes jobs from what they measure. It has no cluster and no clock.
//!
//! A [`Profile`] learns how long a workload's steps take. [`allocate`] divides a [`Cluster`] among [`Job`]s by their
//! profiles, and [`simulate`] replays a workload through it. Parameter-server jobs have the rules in [`servers`].

mod allocate;
mod cluster;
mod history;
mod job;
mod place;
mod profile;
mod prospect;
mod reason;
pub mod servers;
pub mod simulate;

pub use allocate::{Decision, allocate};
pub use cluster::{Cluster, Resources};
pub use history::{History, Lesson};
pub use job::Job;
pub use profile::{Estimate, Profile, Size};
pub use reason::Reason;
