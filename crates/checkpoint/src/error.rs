use std::{fmt::Display, net::SocketAddr};

use serde::{Deserialize, Serialize};

/// Why a snapshot cannot be kept, or a checkpoint read. Keepers send these to each other.
#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    /// Storage failed. It may work later.
    #[error("cannot {action}: {cause}. Check that the storage is reachable, writable and not full")]
    Storage {
        /// What was being done.
        action: String,
        /// What the storage said.
        cause: String,
    },
    /// A file is missing, or differs from what was written.
    #[error("{file} {flaw}")]
    Damaged {
        /// Its path within the storage.
        file: String,
        /// What is wrong with it.
        flaw: String,
    },
    /// A later release wrote the file.
    #[error("{0} has format version {1}, which this release cannot read: upgrade Flexor")]
    TooNew(String, u32),
    /// Another run has claimed the storage.
    #[error(
        "another run has taken over {0}, so this one can neither resume nor store there. \
         Give each job its own checkpoint path, or delete this job and apply it again to go on from what is there"
    )]
    TakenOver(String),
    /// A later round of the same run has claimed the storage.
    #[error("a later round of this job has gone on without this one")]
    Superseded,
    /// Some rank's part is in no keeper that can be reached.
    #[error("the snapshot is not whole: {0}")]
    Incomplete(String),
    /// Another keeper cannot be reached.
    #[error("cannot reach the keeper of snapshots at {0}: {1}. Check that the job's pods reach each other on any port")]
    Peer(SocketAddr, String),
    /// The request cannot be met, as this sentence explains.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub(crate) fn damaged(file: impl Display, flaw: impl Display) -> Self {
        Self::Damaged { file: file.to_string(), flaw: flaw.to_string() }
    }

    pub(crate) fn keeper(cause: impl Display) -> Self {
        Self::Refused(format!("the keeper has failed: {cause}"))
    }

    pub(crate) fn storage(action: impl Display, cause: impl Display) -> Self {
        Self::Storage { action: action.to_string(), cause: cause.to_string() }
    }
}
