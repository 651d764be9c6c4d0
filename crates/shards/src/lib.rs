//! The queue from which workers pull ranges of a data set. The other end is `python/flexor/shards`.
//!
//! It runs in the agent of the process that saves the checkpoints, and restarts whenever that process does. So the
//! queue rolls back exactly when the model does, to the position that the script has saved with it.

mod broker;
mod failures;
mod position;
mod queue;
mod server;
mod shuffle;
#[cfg(test)]
mod tests;
mod wire;

pub use server::{Server, key_for, report_worker_failure};

/// Why a request is refused.
#[derive(Debug, PartialEq, thiserror::Error)]
enum Error {
    #[error("{0}")]
    Refused(String),
    /// A shard keeps failing, so a restart will not help.
    #[error("{0}")]
    Poisoned(String),
}

impl Error {
    fn unless(holds: bool, why: impl FnOnce() -> String) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::Refused(why())) }
    }
}
