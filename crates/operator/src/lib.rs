//! The Kubernetes controller of ElasticJobs.
//!
//! [`job`] decides, from a job's spec and what is seen of its pods, and does no I/O. [`pod`] builds pods and
//! reads them. The rest is the shell that watches and writes. `flexor local` is another shell around [`job`].

mod authority;
mod brain;
mod directory;
pub mod job;
mod leader;
mod metrics;
mod mirror;
mod nodes;
mod plans;
pub mod pod;
mod reconcile;
mod run;
mod services;
mod takeover;
mod topology;

pub use nodes::NodePolicy;
pub use run::{Config, Error, run};
