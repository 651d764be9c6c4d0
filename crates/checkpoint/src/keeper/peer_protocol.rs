//! The messages between keepers.
//!
//! The receiver always pulls a part, one block for each request, so that one part can use several connections and
//! cores.

use crate::{Error, Snapshot, Stamp, storage::PartRecord};
use serde::{Deserialize, Serialize};
use std::{net::SocketAddr, ops::Range};

use super::{
    mirror::Fingerprint,
    run::Run,
    snapshot_store::{MissingPart, PartLabel, Settings},
};

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// List your parts. First wait until your workers, of a world of this size, have finished with this snapshot.
    Holdings(Stamp, u32),
    /// List your parts. The caller is in the round of `epoch`, and you are not. With `will_retry`, it keeps asking
    /// until its persist has ended.
    OutsiderHoldings { epoch: Stamp, will_retry: bool, has_storage_failed: bool },
    /// Fetch this part from the caller, and keep it.
    Keep { label: PartLabel, is_replica: bool, from: SocketAddr },
    /// Become a successor of the caller, and open a store like its own.
    Introduce(Box<StoreSummary>),
    /// As its successor, fetch this part from the caller, which has it under `old_path`.
    TakeOver { label: PartLabel, from: SocketAddr, old_path: String },
    /// Send these bytes, unless they match the fingerprint of what the caller has.
    Fetch { stamp: Stamp, rank: u32, range: Range<u64>, unless: Option<Fingerprint> },
    /// Describe the snapshot that a joining pod could prefetch.
    Latest,
    /// Send these bytes of whichever snapshot is the latest.
    FetchLatest { rank: u32, range: Range<u64> },
    /// Write this part to storage.
    Write { stamp: Stamp, rank: u32, folder: String },
    /// Drive a persist.
    Persist(PersistTarget),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// A keepalive: the real reply is still to come.
    Working,
    Holdings(Holdings),
    Latest {
        held: Option<HeldSnapshot>,
        max_memory: Option<u64>,
    },
    /// The successor's path for the store.
    Introduced(String),
    /// The job has already stored a later step at the successor's path.
    Outdated,
    Unchanged,
    /// This many bytes follow.
    Data(u64),
    Written(PartRecord),
    /// What storage has after a persist.
    Stored(Option<Stored>),
    Done,
    Failed(Error),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Holdings {
    /// Each part, and whether it is in memory.
    pub parts: Vec<(PartLabel, bool)>,
    pub stored: Stamp,
    pub missed: [Stamp; 2],
    pub gap: Option<MissingPart>,
    pub is_leaving: bool,
    pub has_storage_failed: bool,
}

/// One snapshot, and for each of its parts the size and the keepers that hold it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldSnapshot {
    pub snapshot: Snapshot,
    pub parts: Vec<(u64, Vec<SocketAddr>)>,
    pub is_in_memory: bool,
    /// Whether every rank loads most of every part.
    pub is_common: bool,
}

/// The latest checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stored {
    pub stamp: Stamp,
    pub step: u64,
}

/// What to persist. In both cases a later snapshot may be stored instead.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PersistTarget {
    /// This snapshot. It stays in memory and is retried for as long as storage fails.
    Exactly(Stamp),
    /// This snapshot or, if it never became whole, the last that did. It is tried only once, since a retry should take
    /// whichever is then the latest.
    Latest(Stamp),
}

/// What a successor must know of a store, apart from its parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoreSummary {
    /// If the store's path begins with the job's `checkpoint.path`, the rest of it. Such a store moves when the job's
    /// path is edited.
    pub below_the_jobs_path: Option<String>,
    pub is_durable: bool,
    pub successors: Vec<SocketAddr>,
    pub run: Run,
    pub epoch: Stamp,
    pub parts: u32,
    pub settings: Settings,
    pub latest: Stamp,
    pub whole: Stamp,
    /// The step of the latest part.
    pub step: u64,
    /// This and `missed` tell a later round whether storage may have a later snapshot than memory.
    pub stored: Stamp,
    pub missed: [Stamp; 2],
    pub seen: Option<Stamp>,
    /// The memory that training has needed, which a successor must leave for its own workers.
    pub training_bytes: u64,
}

impl HeldSnapshot {
    pub fn is_whole(&self) -> bool {
        self.parts.iter().all(|(_, holders)| !holders.is_empty())
    }
}

impl PersistTarget {
    pub fn stamp(self) -> Stamp {
        let (Self::Exactly(stamp) | Self::Latest(stamp)) = self;
        stamp
    }
}
