//! What a worker and its keeper say to each other. The other end is `python/flexor/checkpoint/keeper.py`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    restore::Origin,
    save::Reservation,
    snapshot_store::{Member, Settings},
};
use crate::Stamp;

pub const PROTOCOL: u32 = 2;

#[derive(Debug, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub path: String,
    /// The worker's `AWS_*` variables.
    pub options: BTreeMap<String, String>,
    pub rank: u32,
}

#[derive(Debug, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    Join {
        members: Vec<Member>,
        secret: Option<String>,
        epoch: Stamp,
        parts: u32,
        settings: Settings,
        will_save: bool,
    },
    /// Secures the path. Rank 0 sends it before each save, until the answer is `Done`. It fails if this run is refused
    /// the path.
    Own {
        /// Whether the script has not trained yet, so that a refusal loses no work.
        is_at_start: bool,
    },

    Find {
        step: Option<u64>,
    },
    Select {
        origin: Origin,
    },
    /// Asks for shared memory with these ranges of a part of the selected snapshot. The answer is `Done` if there can
    /// be none. The memory stays valid until the worker asks for another part.
    Map {
        rank: u32,
        ranges: Vec<(u64, u64)>,
        /// Whether a new mirror is worth the cost of allocating its pages.
        wants_mirror: bool,
    },
    Read {
        rank: u32,
        ranges: Vec<(u64, u64)>,
    },
    /// Every rank has loaded the selected snapshot.
    Resumed,

    /// Asks for the slot that the next `Reserve` will get, so that the worker can map it ahead of time.
    Prepare {
        bytes: u64,
    },
    /// Waits up to `max_wait_ms` until the worker's last part is checked and replicated.
    Settle {
        max_wait_ms: u64,
    },
    Reserve(Reservation),
    /// The reserved slot is filled.
    Seal,
    /// After [`Reply::Direct`]: the part's bytes follow.
    Stream {
        /// Whether the worker will send it again if storage fails.
        may_retry: bool,
    },
    /// After [`Reply::Direct`]: the part is not sent, because this tensor is not finite.
    NonFinite {
        key: String,
    },

    /// Waits for the persists that were asked for.
    Wait {
        max_wait_ms: u64,
    },
    /// The script has been told that `Wait` failed, so the keeper need not report that failure again.
    AcknowledgeFailure,
}

#[derive(Debug, Serialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub enum Reply {
    Welcome {
        member: Member,
        secret: Option<String>,
        clock: Stamp,
    },
    Found {
        origins: Vec<Origin>,
    },
    Selected {
        parts: u32,
    },
    /// One byte follows, with the slot's file descriptor.
    Memory {
        id: u64,
        capacity: u64,
        alive: Vec<u64>,
    },
    /// This many bytes follow.
    Data {
        bytes: u64,
    },
    Settled {
        settled: bool,
        ok: bool,
        /// The latest snapshot that was dropped here because it is not finite, and why.
        poison: Option<(Stamp, String)>,
        stamp: Stamp,
        pins: Vec<Stamp>,
        alive: Vec<u64>,
    },
    /// There is no memory: stream the part.
    Direct,
    /// This snapshot is not kept.
    Skip,
    /// Storage has yet to do what was asked, for this reason.
    Pending {
        why: String,
    },
    Done,
    Failed {
        message: String,
        damaged: bool,
    },
}
