//! Keeps a pod that sits out from leaving while a later round is storing a snapshot from its memory.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use tokio::time::sleep;

use super::{Shared, lock, persist, shelf::Shelf};
use crate::{Error, Journal, Stamp};

const POLL: Duration = Duration::from_millis(500);
/// Together they last longer than a persist's pause between two tries, each of which asks what this keeper holds.
const QUIET_POLLS: u32 = 24;

/// What other keepers ask of one shelf.
#[derive(Debug, Default)]
pub struct Demand {
    requests: AtomicU64,
    open: Arc<()>,
    /// The epochs of the last two rounds that have asked while this keeper sat them out, the later one last.
    missed: Mutex<[Stamp; 2]>,
    has_storage_failed: AtomicBool,
}

impl Demand {
    /// Counts a request of a persist's, which is open for as long as the result lives.
    pub fn note(&self) -> Arc<()> {
        self.requests.fetch_add(1, Ordering::Relaxed);
        self.open.clone()
    }

    pub fn note_round(&self, epoch: Stamp) {
        let mut missed = lock(&self.missed);
        if epoch > missed[1] {
            *missed = [missed[1], epoch];
        }
    }

    /// Two, since the later may be the round that is asking.
    pub fn missed_rounds(&self) -> [Stamp; 2] {
        *lock(&self.missed)
    }

    pub fn note_storage(&self, has_failed: bool) {
        self.has_storage_failed.store(has_failed, Ordering::Relaxed);
    }

    /// Whether storage had failed for the keeper that asked last. This one cannot tell who drives a round it sits out.
    pub fn has_storage_failed(&self) -> bool {
        self.has_storage_failed.load(Ordering::Relaxed)
    }

    fn has_been_since(&self, seen: &mut u64) -> bool {
        let requests = self.requests.load(Ordering::Relaxed);
        std::mem::replace(seen, requests) != requests || Arc::strong_count(&self.open) > 1
    }
}

/// [`persist::now`]. After a later round has begun that is not enough: only its keepers know where all parts are,
/// and only they may write. So this one then waits for their persist.
pub async fn persist_before_leaving(keeper: &Arc<Shared>, shelf: &Arc<Shelf>) -> Result<(), Error> {
    let result = persist::now(keeper.clone(), shelf.clone()).await.map(drop);
    let session = shelf.session();
    let sits_out = shelf.demand.missed_rounds()[1] > session.epoch;
    if !sits_out && !matches!(result, Err(Error::Superseded)) {
        return result;
    }
    let held = shelf.read(|state| state.parts.last_key_value().map(|((stamp, _), _)| *stamp));
    let mut seen = 0;
    let mut quiet_polls = 0;
    while quiet_polls < QUIET_POLLS {
        let journal = persist::retrying(keeper, shelf, || Journal::read(&session.storage)).await?;
        if Some(journal.latest()) >= held {
            return Ok(());
        }
        quiet_polls = if shelf.demand.has_been_since(&mut seen) { 0 } else { quiet_polls + 1 };
        sleep(POLL).await;
    }
    result
}

/// The other end: a keeper that holds nothing itself may be the one that drives that persist.
pub async fn finish_driving(shelf: &Shelf) {
    drop(shelf.turn.lock().await);
}
