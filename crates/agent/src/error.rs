//! The errors that end an agent.

use std::{io, time::Duration};

/// Why an agent gave up.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The job has failed, or refuses this agent.
    #[error("{0}")]
    Job(String),
    /// A command could not be started.
    #[error("cannot run `{program}`: {cause}. Check the command, and that it is installed and on PATH")]
    Spawn {
        /// The program.
        program: String,
        /// What the system said.
        cause: io::Error,
    },
    /// One worker for each device was asked for, and there is no such device.
    #[error("PyTorch finds no `{0}` device here: give --nproc-per-node a number, or auto, cpu, gpu or xpu")]
    NoDevices(String),
    /// A strategy cannot be read, or is invalid.
    #[error("cannot use {0}")]
    Strategy(String),
    /// No round started in time.
    #[error(
        "no round started within {0:?}: {1}. Check that every node runs with the same --rdzv-endpoint and --rdzv-id, \
         or allow more time with --rdzv-conf join_timeout=SECONDS"
    )]
    JoinTimeout(Duration, String),
    /// Processes of the last round outlived SIGKILL.
    #[error("processes {0:?} have outlived SIGKILL, so a driver or a file system on this node is stuck")]
    Unkillable(Vec<i32>),
    /// What the script saved last exists only in memory, which ends with the agent.
    #[error("the last snapshot is lost: {0}")]
    LastSnapshot(String),
    /// A call to the system failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was being done.
        action: String,
        /// What the system said.
        cause: io::Error,
    },
}

/// Turns an I/O error into [`Error::System`], with the action that failed.
pub(crate) trait Context<T> {
    fn context(self, action: impl Into<String>) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Into<String>) -> Result<T, Error> {
        self.map_err(|cause| Error::System { action: action.into(), cause: cause.into() })
    }
}
