//! What runs in each pod.
//!
//! [`init`] is PID 1. It runs the pod's command, which ends up in [`run`]: the agent proper, which joins the
//! rendezvous and supervises one attempt's workers after another. Off Kubernetes there is only [`run`].
//! A pod of a parameter-server job has [`parameter_server`] in place of both.

mod attempt;
mod cold_imports;
mod config;
mod contract;
mod error;
mod failure;
mod health_check;
pub mod init;
mod leftovers;
mod link;
mod load;
mod network;
mod output;
pub mod parameter_server;
mod preloader;
pub mod process;
mod progress;
mod python;
mod round_layout;
mod shards;
mod shim;
mod snapshots;
mod spawner;
mod stacks;
mod standby;
mod strategy;
mod supervisor;
mod usage;
mod volume;
mod watchdog;
mod worker_channel;
mod xid;

pub use config::{Config, Logs, Meeting, Rendezvous, Streams};
pub use error::Error;
pub use python::{count_devices, interpreter, own_environment};
pub use shards::serve_shards;
pub use snapshots::keep_for;
pub use stacks::stacks_here;
pub use strategy::stored_strategy;
pub use supervisor::{Ending, run};
