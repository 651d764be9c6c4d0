//! What runs in each pod.
//!
//! [`init`] is PID 1. It runs the pod's command, which ends up in [`run`]: the supervisor, which joins the rendezvous
//! and runs the pod's workers in one round after another. Off Kubernetes there is only [`run`]. A pod of a
//! parameter-server job runs [`parameter_server`] in place of both.
//!
//! The supervisor owns three things that have different lifetimes:
//!
//! | Module | Holds | Lives |
//! |---|---|---|
//! | `workers` | the workers' processes, their signals, and the sweep | as long as the agent |
//! | `worker_channel` | the messages between the agent and its workers | as long as the agent |
//! | `round` | the assignment, the store, the progress and the outcome | for one round |

mod checkpoint_volume;
mod config;
mod discovery;
mod error;
mod failure;
mod health_check;
mod heartbeat;
pub mod init;
mod joining;
mod leftovers;
mod network;
pub mod parameter_server;
mod parking;
pub mod process;
mod progress;
mod python;
mod round;
mod scratch;
mod shards;
mod snapshots;
mod spawner;
mod stacks;
mod standby;
mod straggler;
mod strategy;
mod supervisor;
mod usage;
mod watchdog;
mod worker_channel;
mod worker_env;
mod worker_logs;
mod workers;
mod xid;

pub use config::{Config, Logs, PeerRendezvous, Rendezvous, Streams};
pub use error::Error;
pub use python::{count_devices, interpreter, own_python_environment};
pub use shards::serve_shards;
pub use snapshots::run_standalone_keeper;
pub use stacks::local_stacks;
pub use strategy::stored_strategy;
pub use supervisor::{Ending, run};
