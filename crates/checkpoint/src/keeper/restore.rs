//! Finds what a round can resume from, and reads it: from this keeper's memory, else a peer's, else storage.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::{sync::OnceCell, time::timeout};

use super::{
    Problem, Shared, lock,
    mirror::{self, FETCH_BYTES, Fingerprint, Key, Mirror},
    ownership,
    peer_protocol::{HeldSnapshot, Request},
    snapshot_store::{Session, SnapshotStore},
    survey,
};
use crate::{Error, Journal, Rewind, Snapshot, Stamp, Stored, storage::BLOCK, thread_pool};

/// How long to wait for storage if the round could go on without it.
pub const OPTIONAL_STORAGE_TIMEOUT: Duration = Duration::from_secs(2);

/// A snapshot that can be loaded, and from where.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    #[serde(flatten)]
    pub snapshot: Snapshot,
    pub held: Option<HeldSnapshot>,
    /// Its folder in storage.
    pub folder: Option<String>,
}

/// An origin that is being read.
#[derive(Debug)]
pub struct SnapshotReader {
    keeper: Arc<Shared>,
    store: Arc<SnapshotStore>,
    pub origin: Origin,
    stored: OnceCell<Stored>,
    /// The holders that have failed a fetch. They are asked last, since each try may take seconds.
    failed: Mutex<BTreeSet<SocketAddr>>,
    /// The bytes that had been prefetched, and did not have to be fetched again.
    unchanged: AtomicU64,
}

/// One fetch, and the ranges within it that are wanted.
#[derive(Debug, PartialEq)]
pub struct FetchRange {
    pub span: Range<u64>,
    pub wanted: Vec<Range<u64>>,
}

/// The snapshots that could be loaded, the latest first. With `step`, only those of that step.
pub async fn find(
    keeper: &Shared,
    store: &SnapshotStore,
    session: &Session,
    step: Option<u64>,
) -> Result<Vec<Origin>, Error> {
    let latest = store.read(|state| state.latest);
    let survey = survey::of_all(keeper, store, session, latest, 0, false).await;
    if let Some(peer_error) = survey.peer_error {
        return Err(peer_error);
    }
    // A snapshot that was streamed straight to storage may have been committed without any of these keepers knowing.
    let streamed = survey.snapshots.iter().rfind(|(_, held)| !held.is_in_memory && held.is_whole());
    // The same holds for any snapshot of a round that the holders sat out.
    let missed = survey.missed.range(..session.epoch).next_back();
    let stored = streamed.map(|(stamp, _)| stamp).into_iter().chain(missed).copied().fold(survey.stored, Stamp::max);
    let in_memory = survey.snapshots.into_iter().filter(|(_, held)| held.is_in_memory && held.is_whole());
    let origin = |held: HeldSnapshot| Origin { snapshot: held.snapshot.clone(), held: Some(held), folder: None };
    let mut origins: BTreeMap<Stamp, Origin> = in_memory.map(|(stamp, held)| (stamp, origin(held))).collect();

    let rewind = session.settings.rewind.as_ref();
    let read = Journal::read_with_imports(&session.storage);
    let journal = match origins.range(stored..).any(|(_, origin)| is_eligible(&origin.snapshot, step, rewind)) {
        true => timeout(OPTIONAL_STORAGE_TIMEOUT, read).await.ok().and_then(Result::ok),
        false if session.run.has_begun => Some(read.await?),
        false => {
            ownership::wait_for_last_checkpoint(session).await?;
            Some(read.await?)
        }
    };
    if journal.is_none() {
        tracing::warn!(
            "{} cannot be read, so this resumes from memory though it may hold a later step",
            session.storage
        );
    }
    if let Some(journal) = journal {
        if let Some(damage) = &journal.damage {
            let message = format!("in {}, {damage}, so it has been rebuilt", session.storage);
            keeper.status.set_problem(Problem::Damage, Some(message));
        }
        let run = &session.run.id;
        // If this run has trained without owning the path, what was stored there meanwhile is another run's, and is not
        // resumed.
        let has_trained = origins.values().any(|origin| origin.snapshot.run.as_ref() == Some(run));
        let has_diverged = has_trained && step.is_none() && rewind.is_none() && !journal.is_owned_by(run);
        if !has_diverged {
            store.update(|state| state.ownership.seen = Some(journal.latest()));
        }
        let asked = step.or(rewind.map(|rewind| rewind.step));
        for entry in &journal.checkpoints {
            let is_asked_for = entry.imported && asked == Some(entry.snapshot.step);
            let is_own = entry.snapshot.run.as_ref() == Some(run);
            if is_own || is_asked_for || (!has_diverged && journal.is_resumable(entry, run)) {
                let origin = origins.entry(entry.snapshot.stamp).or_default();
                origin.snapshot = entry.snapshot.clone();
                origin.folder = Some(entry.folder.clone());
            }
        }
        if origins.is_empty() && journal.checkpoints.is_empty() {
            session.storage.refuse_misnamed().await?;
            session.storage.refuse_nested_backup().await?;
        }
        if origins.is_empty() && journal.has_replaced(run) {
            return Err(Error::TakenOver(session.storage.to_string()));
        }
    }

    let steps = Vec::from_iter(origins.values().map(|origin| origin.snapshot.step.to_string())).join(", ");
    let eligible = Vec::from_iter(origins.into_values().rev().filter(|it| is_eligible(&it.snapshot, step, rewind)));
    match step.or(rewind.map(|rewind| rewind.step)) {
        Some(step) if eligible.is_empty() => Err(Error::Refused(format!(
            "{} has no checkpoint of step {step}. Choose among those that it has: {}",
            session.storage,
            if steps.is_empty() { "none" } else { &steps }
        ))),
        _ => Ok(eligible),
    }
}

/// A job obeys `resumeFrom` only once. After that it resumes from the snapshots that it has taken since.
fn is_eligible(snapshot: &Snapshot, step: Option<u64>, rewind: Option<&Rewind>) -> bool {
    match (step, rewind) {
        (Some(step), _) => snapshot.step == step,
        (None, Some(rewind)) => snapshot.step == rewind.step || snapshot.rewind.as_ref() == Some(rewind),
        (None, None) => true,
    }
}

impl SnapshotReader {
    pub async fn open(keeper: &Arc<Shared>, store: &Arc<SnapshotStore>, origin: Origin) -> Result<Self, Error> {
        let mut reader = Self {
            keeper: keeper.clone(),
            store: store.clone(),
            origin,
            stored: OnceCell::new(),
            failed: Mutex::default(),
            unchanged: AtomicU64::new(0),
        };
        if reader.origin.held.is_none() {
            reader.origin.snapshot.parts = reader.stored().await?.parts();
        }
        Ok(reader)
    }

    /// The fetches that cover `ranges` of a part, in their order.
    pub async fn plan_fetches(&self, rank: u32, ranges: Vec<Range<u64>>) -> Result<Vec<FetchRange>, Error> {
        self.checked_size(rank, &ranges).await?;
        Ok(coalesce(ranges))
    }

    pub async fn fetch(self: Arc<Self>, rank: u32, range: Range<u64>) -> Result<Bytes, Error> {
        if let Some(bytes) = self.store.part(self.origin.snapshot.stamp, rank).and_then(|it| it.bytes(range.clone())) {
            return Ok(bytes);
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.fetch_into(rank, range, &mut bytes, None).await?;
        Ok(bytes.into())
    }

    /// This pod's mirror of a part, with `ranges` filled. `None` if they are too scattered, or there is not enough
    /// memory.
    pub async fn mirror(
        self: &Arc<Self>,
        rank: u32,
        ranges: &[Range<u64>],
        may_make: bool,
    ) -> Result<Option<Arc<Mirror>>, Error> {
        let keeper = &self.keeper;
        let size = self.checked_size(rank, ranges).await?;
        let ranges = ranges.iter().filter(|range| !range.is_empty());
        let wanted: u64 = ranges.clone().map(|range| range.end - range.start).sum();
        let blocks =
            BTreeSet::from_iter(ranges.flat_map(|range| range.start / FETCH_BYTES..range.end.div_ceil(FETCH_BYTES)));
        let spans = Vec::from_iter(blocks.iter().map(|&index| mirror::span(index, size)));
        if spans.iter().map(|span| span.end - span.start).sum::<u64>() > 2 * wanted {
            return Ok(None);
        }

        let key = Key { path: self.store.path.clone(), stamp: Some(self.origin.snapshot.stamp), rank };
        if !may_make && !keeper.mirrors.has(&key) {
            return Ok(None);
        }
        let Some(mirror) = keeper.mirrors.open(&keeper.memory, key, size) else { return Ok(None) };
        // The worker may grow by as much as it reads.
        if !mirror.claim(&blocks, wanted) {
            keeper.release_mirrors().await;
            if !mirror.claim(&blocks, wanted) {
                return Ok(None);
            }
        }
        let jobs = spans.into_iter().map(|span| {
            let reader = self.clone();
            let mirror = mirror.clone();
            async move {
                mirror
                    .fill(span.clone(), async |target, known| reader.fetch_into(rank, span, target, known).await)
                    .await
            }
        });
        thread_pool::run_all(jobs.collect()).await?;
        Ok(Some(mirror))
    }

    /// The size of a part. It is an error if any of `ranges` goes beyond that.
    async fn checked_size(&self, rank: u32, ranges: &[Range<u64>]) -> Result<u64, Error> {
        let size = match &self.origin.held {
            Some(held) => held.parts.get(rank as usize).map_or(0, |(size, _)| *size),
            None => self.stored().await?.size(rank),
        };
        match ranges.iter().find(|range| range.end > size) {
            Some(range) => Err(Error::damaged(format!("part {rank}"), format!("has no bytes {range:?}"))),
            None => Ok(size),
        }
    }

    /// Fills `target`, whose present bytes have the fingerprint `known`, from a peer or else from storage.
    async fn fetch_into(
        &self,
        rank: u32,
        range: Range<u64>,
        target: &mut [u8],
        mut known: Option<Fingerprint>,
    ) -> Result<(), Error> {
        let stamp = self.origin.snapshot.stamp;
        for holder in self.holders(rank, range.start / FETCH_BYTES) {
            // Only the first try may trust the fingerprint: one that fails may have written to the target.
            let request = Request::Fetch { stamp, rank, range: range.clone(), unless: known.take() };
            match self.keeper.peers.fetch(holder, &self.store.path, request, target).await {
                Ok(was_sent) => {
                    self.unchanged.fetch_add(if was_sent { 0 } else { range.end - range.start }, Ordering::Relaxed);
                    return Ok(());
                }
                Err(error) if lock(&self.failed).insert(holder) => tracing::warn!("{error}"),
                Err(_) => {}
            }
        }
        target.copy_from_slice(&self.stored().await?.read(rank, range).await?);
        Ok(())
    }

    /// The keepers to ask for a block, in order. Each block begins with another holder, which spreads the load.
    fn holders(&self, rank: u32, block: u64) -> Vec<SocketAddr> {
        let part = self.origin.held.as_ref().and_then(|held| held.parts.get(rank as usize));
        let mut holders = part.map(|(_, holders)| holders.clone()).unwrap_or_default();
        let first = (block as usize).checked_rem(holders.len()).unwrap_or(0);
        holders.rotate_left(first);
        let failed = lock(&self.failed);
        holders.sort_by_key(|holder| failed.contains(holder));
        holders
    }

    async fn stored(&self) -> Result<&Stored, Error> {
        let gone = || Error::Incomplete("the keepers that held it have gone, and it is not in storage".into());
        let folder = self.origin.folder.as_ref().ok_or_else(gone)?;
        let session = self.store.session();
        self.stored.get_or_try_init(|| Stored::open(&session.storage, folder)).await
    }
}

impl Drop for SnapshotReader {
    fn drop(&mut self) {
        if let mebibytes @ 1.. = *self.unchanged.get_mut() >> 20 {
            tracing::info!("{mebibytes} MiB of the snapshot had not changed since they were fetched ahead");
        }
    }
}

/// Joins ranges that lie close together, and cuts long ones.
fn coalesce(ranges: Vec<Range<u64>>) -> Vec<FetchRange> {
    let mut fetches: Vec<FetchRange> = Vec::new();
    let cut = |Range { start, end }: Range<u64>| {
        (start..end).step_by(FETCH_BYTES as usize).map(move |at| at..end.min(at + FETCH_BYTES))
    };
    for range in ranges.into_iter().flat_map(cut) {
        let is_near = |FetchRange { span, .. }: &FetchRange| {
            (span.start..span.end + BLOCK / 4).contains(&range.start) && range.end <= span.start + FETCH_BYTES
        };
        match fetches.last_mut().filter(|fetch| is_near(fetch)) {
            Some(fetch) => {
                fetch.span.end = fetch.span.end.max(range.end);
                fetch.wanted.push(range);
            }
            None => fetches.push(FetchRange { span: range.clone(), wanted: vec![range] }),
        }
    }
    fetches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_ranges_share_a_fetch_and_what_lies_between_far_ones_is_not_fetched() {
        let found = coalesce(vec![0..10, 0..10, 20..30, 30..30, FETCH_BYTES..2 * FETCH_BYTES + 1]);
        let spans: Vec<_> = found.iter().map(|fetch| fetch.span.clone()).collect();
        assert_eq!(spans, [0..30, FETCH_BYTES..2 * FETCH_BYTES, 2 * FETCH_BYTES..2 * FETCH_BYTES + 1]);
        assert_eq!(found[0].wanted, [0..10, 0..10, 20..30]);
    }
}
