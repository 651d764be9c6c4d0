//! The messages between keepers.
//!
//! Parts are always pulled, a block to a request, so that one part can use several connections and cores.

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
    /// What do you hold, once your workers of a world of this size are through with this snapshot?
    Holdings(Stamp, u32),
    /// What do you hold? You are not in the round of `epoch`. If it `will_retry`, it asks until its persist has ended.
    OutsiderHoldings { epoch: Stamp, will_retry: bool, has_storage_failed: bool },
    /// Fetch this part from the caller, and keep it.
    Keep { label: PartLabel, is_replica: bool, from: SocketAddr },
    /// Become a successor of the caller, and open a store like its own.
    Introduce(Box<StoreSummary>),
    /// As its successor, fetch this part from the caller, which has it under `old_path`.
    TakeOver { label: PartLabel, from: SocketAddr, old_path: String },
    /// Send these bytes, unless they are the ones that the caller has.
    Fetch { stamp: Stamp, rank: u32, range: Range<u64>, unless: Option<Fingerprint> },
    /// What could a pod that is about to join fetch ahead?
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
    Working,
    Holdings(Holdings),
    Latest {
        held: Option<HeldSnapshot>,
        max_memory: Option<u64>,
    },
    /// The successor's path for the store.
    Introduced(String),
    /// The successor's path has a later step of the job's own.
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

/// What to persist. A later snapshot will do in place of either.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PersistTarget {
    /// It stays in memory, and is tried again, for as long as storage fails.
    Exactly(Stamp),
    /// This one or, if it never became whole, the last that did. It is tried once, since a later one may be better.
    Latest(Stamp),
}

/// What a successor must know of a store, apart from its parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoreSummary {
    /// The rest of the store's path, if that begins with the job's. Such a store follows an edit of the job's path.
    pub below_the_jobs_path: Option<String>,
    pub is_durable: bool,
    pub successors: Vec<SocketAddr>,
    pub run: Run,
    pub epoch: Stamp,
    pub parts: u32,
    pub settings: Settings,
    pub latest: Stamp,
    pub whole: Stamp,
    /// That of the latest part.
    pub step: u64,
    /// What says that storage may have a later snapshot than memory.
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
