//! What a pod fetches before it joins, while the others still train.
//!
//! The snapshot that it will load does not exist yet, so it mirrors the latest one. Its memory is then already
//! allocated, and the blocks that do not change, such as frozen weights, need not be fetched while the others wait.

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use super::{
    Shared,
    mirror::{self, FETCH_BYTES, Key},
    peer_protocol::{HeldSnapshot, Reply, Request},
    snapshot_store::SnapshotStore,
    survey,
};
use crate::{Error, Stamp, thread_pool};

/// Mirrors as many parts of the snapshots of `path` as the budget allows, and returns their size.
pub async fn prefetch(keeper: Arc<Shared>, donor: SocketAddr, path: String) -> Result<u64, Error> {
    let reply = keeper.peers.call(donor, &path, Request::Latest).await?;
    let Reply::Latest { held: Some(held), max_memory } = reply else { return Ok(0) };
    keeper.watch_memory();
    keeper.memory.begin_round(max_memory);

    // The workers have not started yet, and each will need at least the snapshot's size. That much is left free.
    let total = held.parts.iter().map(|(size, _)| size).sum();
    let mut fetched = 0;
    for (rank, (size, holders)) in (0..).zip(held.parts) {
        let key = Key { path: path.clone(), stamp: None, rank };
        let Some(mirror) = keeper.mirrors.open(&keeper.memory, key, size) else { break };
        if holders.is_empty() || !mirror.claim(&BTreeSet::from_iter(0..size.div_ceil(FETCH_BYTES)), total) {
            break;
        }
        let jobs = mirror::spans(size).zip(holders.into_iter().cycle()).map(|(span, holder)| {
            let keeper = keeper.clone();
            let mirror = mirror.clone();
            let path = path.clone();
            async move {
                let request = Request::FetchLatest { rank, range: span.clone() };
                mirror
                    .fill_ahead(span, async |target| keeper.peers.fetch(holder, &path, request, target).await.map(drop))
                    .await
            }
        });
        thread_pool::run_all(jobs.collect()).await?;
        fetched += size;
    }
    Ok(fetched)
}

/// The donor's answer. It offers nothing if the state is sharded, since a joining pod cannot know yet which shards it
/// will load.
pub async fn latest(keeper: &Shared, store: &SnapshotStore) -> Reply {
    let session = store.session();
    let survey = survey::of_members(&keeper.peers, &store.path, &session.members, Stamp::default(), 0).await;
    let is_loadable = |held: &HeldSnapshot| held.is_in_memory && held.is_whole();
    let held = survey.snapshots.into_values().rfind(is_loadable).filter(|held| held.is_common);
    Reply::Latest { held, max_memory: session.settings.max_memory }
}
