//! The errors of `flexor local`.

use std::{io, path::PathBuf};

use flexor_agent::process::Signal;

/// Why a local job did not succeed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file holds no job that could run.
    #[error("{path}: {1}", path = .0.display())]
    Manifest(PathBuf, String),
    /// The job has failed, for the reason that its last event gave.
    #[error("the job has failed")]
    Failed,
    /// The user ended it.
    #[error("the job was stopped by {0}")]
    Interrupted(Signal),
    /// A call to the system failed.
    #[error("cannot run the job on this machine: {0}")]
    System(#[from] io::Error),
}
