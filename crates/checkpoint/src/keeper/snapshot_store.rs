//! What one keeper holds for one checkpoint path, and which of it may be freed.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::Range,
    sync::Arc,
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use super::{
    later_rounds::LaterRounds,
    memory::{Lease, SlotUser},
    run::{Ownership, Run},
};
use crate::{
    Error, Rewind, Snapshot, Stamp, Storage,
    storage::{self, PartRecord},
};

/// The most snapshots that wait in memory for storage. `python/flexor/checkpoint/settling.py` has the same number.
const MAX_PINS: usize = 4;

#[derive(Debug)]
pub struct SnapshotStore {
    pub path: String,
    state: watch::Sender<State>,
    /// Held while this keeper drives a persist. The lock is fair, so persists run in the order of their requests.
    pub persist_lock: tokio::sync::Mutex<()>,
    /// Held while it makes sure that the path is its run's.
    pub securing: tokio::sync::Mutex<()>,
    /// Held while its heartbeat is written or deleted.
    pub heartbeat_lock: tokio::sync::Mutex<()>,
    /// Held while it takes a part as a successor.
    pub receiving: tokio::sync::Mutex<()>,
    pub later_rounds: LaterRounds,
}

#[derive(Debug)]
pub struct State {
    pub session: Arc<Session>,
    pub parts: BTreeMap<(Stamp, u32), Arc<Part>>,
    /// The latest snapshot that was begun or loaded.
    pub latest: Stamp,
    /// The latest snapshot that is known to be whole and replicated. Its slots are not reused.
    pub whole: Stamp,
    /// The latest snapshot that is known to be in storage, and when that became known.
    pub stored: (Stamp, Instant),
    /// The step of `stored`.
    pub stored_step: Option<u64>,
    /// Why the last attempt at storage failed, until one succeeds.
    pub storage_error: Option<Error>,
    pub ownership: Ownership,
    /// The snapshots that this keeper has been asked to persist. They stay in memory until then.
    pub pins: BTreeSet<Stamp>,
    /// The snapshots that were waiting for storage at the last save. Unlike `pins`, all of the round's keepers know
    /// these.
    pub awaited: Vec<Stamp>,
    /// The workers that are connected.
    pub writers: BTreeMap<SlotUser, Writer>,
    /// The parts that are being written or checked.
    pub unfinished: Vec<Stamp>,
    /// The last snapshot for which the part of a worker in this pod was not kept.
    pub gap: Option<MissingPart>,
    /// Whether memory has run short in this session, so that it takes no replicas.
    pub is_short_of_memory: bool,
    /// Which snapshot was the latest when the script was told that a persist had failed. The script must handle that
    /// failure, so the keeper does not report it again when it ends.
    pub failure_reported_for: Option<Stamp>,
    /// Whether its workers have moved on to another path, so that its parts are freed once they are stored.
    pub is_retired: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Writer {
    pub rank: u32,
    /// Its world size. That tells a job's workers from a process that one of them has started for evaluation.
    pub parts: u32,
    /// The last snapshot that it began.
    pub begun: Stamp,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MissingPart {
    pub stamp: Stamp,
    pub why: String,
    /// Whether the part was dropped because it is not finite.
    pub is_not_finite: bool,
}

/// One round's use of the path.
#[derive(Debug)]
pub struct Session {
    pub storage: Storage,
    /// The run, as it was when the round began.
    pub run: Run,
    pub epoch: Stamp,
    /// The round's keepers, in the order of their ranks. The first that can be reached drives the persists.
    pub members: Vec<Member>,
    pub parts: u32,
    pub settings: Settings,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub address: SocketAddr,
    pub node: String,
    /// The run that this keeper belonged to before the round. The round takes the run of one of its members.
    pub run: Run,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    pub keep: usize,
    pub persist_every_ms: u64,
    /// How long a keeper that ends with its worker waits for storage.
    pub timeout_ms: u64,
    pub max_memory: Option<u64>,
    pub rewind: Option<Rewind>,
}

#[derive(Debug)]
pub struct Part {
    pub label: PartLabel,
    pub body: Body,
    /// Whether this is a second copy, of a part that its writer's keeper also has.
    pub is_replica: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PartLabel {
    pub snapshot: Snapshot,
    pub rank: u32,
    pub bytes: u64,
    /// Whether it is mostly state that every rank holds.
    pub is_common: bool,
}

#[derive(Debug)]
pub enum Body {
    Memory(Lease),
    /// There was no memory for it, so it went straight to this folder.
    Written(String, PartRecord),
}

/// Marks a part as unfinished until this is dropped.
#[derive(Debug)]
pub struct Unfinished(Arc<SnapshotStore>, Stamp);

impl SnapshotStore {
    pub fn new(path: &str, storage: Storage, ownership: Ownership) -> Self {
        let epoch = Stamp::default();
        let run = ownership.run.clone();
        let session = Session { storage, run, epoch, members: Vec::new(), parts: 0, settings: Settings::default() };
        let state = State {
            session: Arc::new(session),
            parts: BTreeMap::new(),
            latest: epoch,
            whole: epoch,
            stored: (epoch, Instant::now()),
            stored_step: None,
            storage_error: None,
            ownership,
            pins: BTreeSet::new(),
            awaited: Vec::new(),
            writers: BTreeMap::new(),
            unfinished: Vec::new(),
            gap: None,
            is_short_of_memory: false,
            failure_reported_for: None,
            is_retired: false,
        };
        Self {
            path: path.into(),
            state: watch::Sender::new(state),
            persist_lock: Default::default(),
            securing: Default::default(),
            heartbeat_lock: Default::default(),
            receiving: Default::default(),
            later_rounds: LaterRounds::default(),
        }
    }

    pub fn read<T>(&self, look: impl FnOnce(&State) -> T) -> T {
        look(&self.state.borrow())
    }

    pub fn update(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(change);
    }

    pub async fn until(&self, condition: impl FnMut(&State) -> bool) {
        _ = self.state.subscribe().wait_for(condition).await;
    }

    pub fn session(&self) -> Arc<Session> {
        self.read(|state| state.session.clone())
    }

    /// Runs `work`. Returns `None` if `session` ends first.
    pub async fn during<T>(&self, session: &Session, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.until(|state| state.session.epoch != session.epoch) => None,
            result = work => Some(result),
        }
    }

    pub fn part(&self, stamp: Stamp, rank: u32) -> Option<Arc<Part>> {
        self.read(|state| state.parts.get(&(stamp, rank)).cloned())
    }

    /// The latest part of `rank` that is here.
    pub fn latest_part(&self, rank: u32) -> Option<Arc<Part>> {
        self.read(|state| state.parts.values().rfind(|part| part.label.rank == rank).cloned())
    }

    pub fn insert(&self, part: Part) -> Arc<Part> {
        let part = Arc::new(part);
        self.update(|state| _ = state.parts.insert((part.label.snapshot.stamp, part.label.rank), part.clone()));
        part
    }

    /// Notes that `worker` begins its part of `stamp`, and frees the slots that the ranks have agreed they can spare.
    pub fn begin(self: &Arc<Self>, worker: SlotUser, stamp: Stamp, whole: Option<Stamp>, pins: &[Stamp]) -> Unfinished {
        self.update(|state| {
            state.latest = state.latest.max(stamp);
            state.whole = state.whole.max(whole.unwrap_or_default());
            state.writers.entry(worker).and_modify(|writer| writer.begun = stamp);
            state.unfinished.push(stamp);
            state.ownership.run.has_begun = true;
            // Until a snapshot is known to be whole, any that an earlier round left may be the best there is.
            let floor = if state.whole == Stamp::default() { state.session.epoch } else { Stamp::default() };
            let is_needed = |it: &Stamp| *it >= stamp || *it == state.whole || *it < floor || pins.contains(it);
            state.parts.retain(|(it, _), _| is_needed(it));
        });
        Unfinished(self.clone(), stamp)
    }
}

impl Session {
    pub fn writer(&self) -> storage::Writer<'_> {
        storage::Writer { storage: &self.storage, run: &self.run.id, epoch: self.epoch }
    }
}

impl State {
    /// Why a persist that was asked for has not ended.
    pub fn why_unstored(&self) -> Error {
        let timed_out = || Error::storage(format!("write to {}", self.session.storage), "it has not answered in time");
        self.storage_error.clone().unwrap_or_else(timed_out)
    }

    /// Notes that storage has `snapshot`.
    pub fn note_stored(&mut self, snapshot: &Snapshot) {
        if snapshot.stamp >= self.stored.0 {
            self.stored.0 = snapshot.stamp;
            self.stored_step = Some(snapshot.step);
        }
    }

    /// The latest stamp that this keeper has seen.
    pub fn clock(&self) -> Stamp {
        let held = self.parts.last_key_value().map(|((stamp, _), _)| *stamp);
        self.latest.max(self.session.epoch).max(self.stored.0).max(held.unwrap_or_default())
    }

    /// Whether this pod's workers, of a world size of `parts`, have nothing more to do for the snapshot `stamp`.
    pub fn has_finished(&self, stamp: Stamp, parts: u32) -> bool {
        let writers = || self.writers.values().filter(|writer| writer.parts == parts);
        let has_begun = |rank| writers().any(|writer| writer.rank == rank && writer.begun >= stamp);
        self.unfinished.iter().all(|&it| it > stamp)
            && (stamp < self.session.epoch || writers().all(|writer| has_begun(writer.rank)))
    }

    /// Keeps `stamp` in memory until it is stored. If too many snapshots wait for storage, the second oldest is
    /// unpinned.
    pub fn pin(&mut self, stamp: Stamp) {
        if self.session.storage.is_durable()
            && stamp > self.stored.0
            && self.pins.insert(stamp)
            && self.pins.len() > MAX_PINS
        {
            let superseded = self.pins.iter().nth(1).copied();
            self.pins.retain(|pin| Some(*pin) != superseded);
        }
    }
}

impl Part {
    pub fn lease(&self) -> Option<&Lease> {
        match &self.body {
            Body::Memory(lease) => Some(lease),
            Body::Written(..) => None,
        }
    }

    /// A range of its bytes. The slot is not reused while the result lives.
    pub fn bytes(self: &Arc<Self>, range: Range<u64>) -> Option<Bytes> {
        struct Owner(Arc<Part>);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.lease().map_or(&[], |lease| lease)
            }
        }
        let range = range.start as usize..range.end as usize;
        self.lease()?.get(range.clone()).map(|_| Bytes::from_owner(Owner(self.clone())).slice(range))
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.update(|state| {
            if let Some(index) = state.unfinished.iter().position(|&stamp| stamp == self.1) {
                state.unfinished.swap_remove(index);
            }
        });
    }
}
