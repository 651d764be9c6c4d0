//! The Kubernetes controller of ElasticJobs.
//!
//! [`job`] makes the decisions, from a job's spec and its pods, and does no I/O. [`pod`] builds pods and reads their
//! status. The rest watches Kubernetes and writes to it. `flexor local` uses the same [`job`], with processes for pods.

mod authority;
mod bad_nodes;
mod brain;
mod config;
mod controller;
mod endpoints;
mod error;
pub mod job;
mod job_ref;
mod leader;
mod metrics;
mod node_labels;
pub mod pod;
mod reconcile;
mod registry;
mod run;
mod scale_plans;
mod sized_job;
mod tracked_job;
mod watch_cache;

pub use bad_nodes::NodePolicy;
pub use config::Config;
pub use error::Error;
pub use run::run;
