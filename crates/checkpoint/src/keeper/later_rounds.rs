//! Records the requests that a keeper gets from later rounds. It *sits out* a round if its pod is alive and is not in
//! that round.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use super::lock;
use crate::Stamp;

/// The requests that one store has had from such rounds.
#[derive(Debug, Default)]
pub struct LaterRounds {
    requests: AtomicU64,
    /// Each request that is still being answered holds a clone of this.
    open: Arc<()>,
    /// The epochs of the last two rounds that have asked while this keeper sat them out, the later one last.
    missed: Mutex<[Stamp; 2]>,
    has_storage_failed: AtomicBool,
}

impl LaterRounds {
    /// Counts a request that belongs to a persist. The request is open until the result is dropped.
    pub fn note_request(&self) -> Arc<()> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        self.open.clone()
    }

    pub fn note_round(&self, epoch: Stamp) {
        let mut missed = lock(&self.missed);
        if epoch > missed[1] {
            *missed = [missed[1], epoch];
        }
    }

    /// The epochs of the last two rounds that this keeper sat out, the later one last. Two are kept, because the later
    /// may be the very round that is asking.
    pub fn missed_rounds(&self) -> [Stamp; 2] {
        *lock(&self.missed)
    }

    /// Whether a round has begun without this keeper since `own_epoch`, which is that of its own last round.
    pub fn is_sitting_out(&self, own_epoch: Stamp) -> bool {
        self.missed_rounds()[1] > own_epoch
    }

    pub fn note_storage(&self, has_failed: bool) {
        self.has_storage_failed.store(has_failed, Ordering::Relaxed);
    }

    /// Whether storage had failed for the keeper that asked last. A keeper that sits out a round does not know who
    /// drives that round's persists, and so cannot ask.
    pub fn has_storage_failed(&self) -> bool {
        self.has_storage_failed.load(Ordering::Relaxed)
    }

    /// Whether a request is open, or has come since the count was `seen`. It updates `seen`.
    pub fn has_had_requests_since(&self, seen: &mut u64) -> bool {
        let requests = self.requests.load(Ordering::Relaxed);
        std::mem::replace(seen, requests) != requests || Arc::strong_count(&self.open) > 1
    }
}
