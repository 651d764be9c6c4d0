//! Saves one rank's part: finds memory for it, and then checks and replicates it.

use std::{io, sync::Arc};

use futures::{StreamExt, stream};
use serde::Deserialize;
use tokio::{io::AsyncReadExt, net::UnixStream};

use super::{
    Problem, Shared,
    memory::{Lease, SlotUser},
    ownership,
    peer_protocol::PersistTarget,
    persist, replicate, retry,
    snapshot_store::{Body, MissingPart, Part, PartLabel, Session, SnapshotStore, Unfinished},
};
use crate::{
    Error, Snapshot, Stamp, part,
    storage::{BLOCK, PartRecord},
};

/// What the ranks have agreed on for a save, and what this one needs.
#[derive(Debug, Deserialize)]
pub struct Reservation {
    pub stamp: Stamp,
    step: u64,
    pub persist: bool,
    /// The last snapshot, if every rank's part of it is kept.
    whole: Option<Stamp>,
    /// The snapshots that wait for storage.
    pins: Vec<Stamp>,
    bytes: u64,
    is_common: bool,
    strategy: Option<Arc<serde_json::Value>>,
}

/// A part that a worker is writing.
#[derive(Debug)]
pub struct PendingPart {
    keeper: Arc<Shared>,
    store: Arc<SnapshotStore>,
    label: PartLabel,
    lease: Option<Lease>,
    _unfinished: Unfinished,
}

impl PendingPart {
    /// Finds room for a part. That is a slot, for which replicas are dropped if need be, or else storage. `None` means
    /// that the snapshot is skipped.
    pub async fn begin(
        keeper: &Arc<Shared>,
        store: &Arc<SnapshotStore>,
        user: SlotUser,
        rank: u32,
        it: Reservation,
    ) -> Option<Self> {
        let Reservation { stamp, step, persist, whole, pins, bytes, is_common, strategy } = it;
        let session = store.session();
        let unfinished = store.begin(user, stamp, whole, &pins);
        store.update(|state| state.awaited = Vec::from_iter(pins.iter().copied().chain(persist.then_some(stamp))));
        if let Some(step) = whole.and_then(|whole| store.part(whole, rank)).map(|part| part.label.snapshot.step) {
            keeper.status.note_snapshot(step);
        }
        keeper.release_mirrors().await;
        let mut lease = keeper.memory.lease(user, bytes, 0).await;
        if lease.is_none() {
            replicate::drop_replicas(keeper);
            lease = keeper.memory.lease(user, bytes, 0).await;
        }

        let run = Some(session.run.id.clone());
        let snapshot =
            Snapshot { stamp, step, parts: session.parts, run, rewind: session.settings.rewind.clone(), strategy };
        let label = PartLabel { snapshot, rank, bytes, is_common };
        let pending_part = Self { keeper: keeper.clone(), store: store.clone(), label, lease, _unfinished: unfinished };
        if pending_part.lease.is_none() && !session.storage.is_durable() {
            let why =
                "it does not fit in memory, and there is no storage. Raise the memory limit, or set checkpoint.path";
            keeper.status.set_problem(Problem::Memory, Some(format!("no snapshot is kept: {why}")));
            pending_part.note_gap(why.into(), false);
            return None;
        }
        // A slot will be free once storage has caught up. Streaming to storage that is already behind would only slow
        // it further.
        let waits_for_storage = store.read(|state| pins.iter().any(|pin| *pin < state.whole));
        if pending_part.lease.is_none() && waits_for_storage && !persist {
            let why = "no memory is free until storage has caught up. A save with `persist` is never skipped";
            keeper.status.set_problem(Problem::Memory, Some(format!("some snapshots are skipped: {why}")));
            pending_part.note_gap(why.into(), false);
            return None;
        }
        Some(pending_part)
    }

    pub fn lease(&self) -> Option<&Lease> {
        self.lease.as_ref()
    }

    /// Checks and replicates the slot that the worker has filled, and returns whether the part is kept.
    pub async fn seal(mut self) -> bool {
        let Some(lease) = self.lease.take() else { return false };
        let Ok((found, lease)) = tokio::task::spawn_blocking(|| (part::first_non_finite(&lease), lease)).await else {
            return false;
        };
        match found {
            Ok(None) => {}
            Ok(Some(key)) => return self.reject(&key),
            Err(error) => return self.note_gap(error.to_string(), false),
        }
        let keeper = self.keeper.clone();
        let store = self.store.clone();
        let part = self.keep(Body::Memory(lease));
        replicate::replicate(&keeper, &store, &part).await;
        true
    }

    /// Writes the part that follows on `socket` to storage.
    pub async fn stream(&self, socket: &mut UnixStream) -> io::Result<Result<PartRecord, Error>> {
        let PartLabel { snapshot, rank, bytes, .. } = &self.label;
        let message = format!(
            "a part of {} MiB does not fit in memory, so training waits while it goes straight to storage. \
             Raise the pod's memory limit",
            bytes.div_ceil(1 << 20)
        );
        self.keeper.status.set_problem(Problem::Memory, Some(message));

        let session = self.store.session();
        let Session { storage, epoch, .. } = &*session;
        let mut incoming = socket.take(*bytes);
        let folder = snapshot.folder(*epoch);
        let blocks = stream::unfold(&mut incoming, |incoming| async {
            let mut block = vec![0; incoming.limit().min(BLOCK) as usize];
            let read = incoming.read_exact(&mut block).await.map_err(|_| Error::Incomplete("a worker has gone".into()));
            (!block.is_empty()).then(|| (read.map(|_| block.into()), incoming))
        });
        let write = async {
            ownership::secure(&self.keeper, &self.store, &session).await?;
            session.writer().begin(snapshot).await?;
            storage.write_part(&folder, *rank, *bytes, blocks.boxed()).await
        };
        let written = write.await;
        tokio::io::copy(&mut incoming, &mut tokio::io::sink()).await?;
        Ok(written.inspect_err(|error| retry::note_failure(&self.keeper, &self.store, error)))
    }

    /// Keeps a part that was streamed. The future commits the snapshot, and returns whether that worked.
    pub fn commit(self, record: PartRecord) -> impl Future<Output = bool> + use<> {
        let keeper = self.keeper.clone();
        let store = self.store.clone();
        let stamp = self.label.snapshot.stamp;
        let folder = self.label.snapshot.folder(store.session().epoch);
        self.keep(Body::Written(folder, record));
        async move {
            let result = persist::ask(&keeper, &store, PersistTarget::Exactly(stamp)).await;
            result.inspect(|_| retry::note_success(&keeper, &store)).is_ok()
        }
    }

    /// Drops this part because `key` is not finite, so that the snapshot replaces no earlier one. Returns false: the
    /// part is not kept.
    pub fn reject(self, key: &str) -> bool {
        let why = format!("at step {}, {key} is not finite", self.label.snapshot.step);
        self.keeper
            .status
            .set_problem(Problem::NotFinite, Some(format!("{why}, so the last snapshot before that is kept")));
        self.note_gap(why, true)
    }

    /// Records that the snapshot lacks this part, and why. Returns false: the part is not kept.
    pub fn note_gap(self, why: String, is_not_finite: bool) -> bool {
        self.store
            .update(|state| state.gap = Some(MissingPart { stamp: self.label.snapshot.stamp, why, is_not_finite }));
        false
    }

    fn keep(self, body: Body) -> Arc<Part> {
        let stamp = self.label.snapshot.stamp;
        if self.store.read(|state| state.gap.as_ref().is_none_or(|gap| gap.stamp < stamp)) {
            self.keeper.status.set_problem(Problem::NotFinite, None);
        }
        self.store.insert(Part { label: self.label, body, is_replica: false })
    }
}
