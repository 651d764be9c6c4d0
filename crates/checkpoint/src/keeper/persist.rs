//! Writes snapshots from memory to storage. One keeper *drives* a persist: it asks a holder of each part to write that
//! part, and then commits the checkpoint.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::ErrorKind,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::{
    net::TcpStream,
    task::JoinHandle,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    Problem, Shared, joined, ownership,
    peer_client::FAN_OUT,
    peer_protocol::{HeldSnapshot, PersistTarget, Reply, Request, Stored},
    retry::{FIRST_RETRY_DELAY, note_failure, note_success, retrying},
    snapshot_store::{Body, Part, Session, SnapshotStore, State},
    survey,
};
use crate::{
    Entry, Error, Journal, Snapshot, Stamp,
    storage::{BLOCK, PartRecord},
    thread_pool,
};

/// A persist is reported as late when it has taken the job's interval, and at least this long.
const MIN_LATE_AFTER: Duration = Duration::from_secs(4);
/// How long a job must be between rounds before its snapshot is persisted for that reason.
const IDLE: Duration = Duration::from_secs(5);
/// How long unreachable keepers are retried. The coordinator remembers a silent pod for the same time.
const PARTITION_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a keeper's machine has to accept or refuse a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Drives a persist from this keeper. The snapshot is pinned before this returns.
pub fn start(
    keeper: &Arc<Shared>,
    store: &Arc<SnapshotStore>,
    mut wanted: PersistTarget,
) -> JoinHandle<Result<(), Error>> {
    store.update(|state| {
        if let PersistTarget::Latest(stamp) = &mut wanted {
            *stamp = state.latest.max(*stamp);
            state.pin(state.whole);
        }
        state.pin(wanted.stamp());
    });
    tokio::spawn(drive(keeper.clone(), store.clone(), wanted))
}

/// Asks the round's first reachable keeper to drive a persist.
pub async fn ask(keeper: &Shared, store: &SnapshotStore, wanted: PersistTarget) -> Result<Option<Stored>, Error> {
    let mut result = Ok(Reply::Done);
    for member in &store.session().members {
        result = keeper.peers.call(member.address, &store.path, Request::Persist(wanted)).await;
        if !matches!(result, Err(Error::Peer(address, _)) if address == member.address) {
            break;
        }
    }
    result.map(|reply| if let Reply::Stored(stored) = reply { stored } else { None })
}

/// Persists the latest snapshot, and retries for as long as storage fails.
pub async fn now(keeper: Arc<Shared>, store: Arc<SnapshotStore>) -> Result<Option<Stored>, Error> {
    // Without an agent, keepers end with their workers. So an unreachable one has probably ended, and is not waited
    // for.
    let max_wait = if keeper.config.replicates { PARTITION_TIMEOUT } else { Duration::ZERO };
    let members = Vec::from_iter(store.session().members.iter().map(|member| member.address));
    let attempt = || retry_through_partition(&members, max_wait, || ask_for_latest(&keeper, &store));
    let stored = retrying(&keeper, &store, attempt).await?;
    note_success(&keeper, &store);
    if let Some(Stored { stamp, step }) = stored {
        store.update(|state| state.note_stored(&Snapshot { stamp, step, ..Snapshot::default() }));
    }
    Ok(stored)
}

/// Persists and frees what is held for paths that no worker has open, as when a script saves each step to a new one.
pub fn retire_unused(keeper: &Arc<Shared>) {
    for store in keeper.stores() {
        if store.read(|state| state.writers.is_empty() && !state.is_retired && state.session.storage.is_durable()) {
            store.update(|state| state.is_retired = true);
            let persist = now(keeper.clone(), store.clone());
            tokio::spawn(async move {
                if persist.await.is_ok() {
                    store.update(|state| state.parts.retain(|_, _| !state.is_retired));
                }
            });
        }
    }
}

/// While this keeper is its round's first, persists the latest snapshot at the interval that the job has set.
pub async fn periodically(keeper: Arc<Shared>, store: Arc<SnapshotStore>) {
    let is_first = |session: &Session| session.members.first().is_some_and(|first| keeper.peers.is_own(first));
    let mut tried = Instant::now();
    loop {
        store.until(|state| is_first(&state.session) && state.latest > state.stored.0).await;
        keeper.status.update(|status| _ = status.unstored_since.get_or_insert_with(Timestamp::now));
        let session = store.session();
        let stored_at = store.read(|state| state.stored.1);
        let interval = Duration::from_millis(session.settings.persist_every_ms);
        let is_overtaken = |state: &State| state.session.epoch != session.epoch || state.stored.1 != stored_at;
        tokio::select! {
            biased;
            () = store.until(is_overtaken) => continue,
            () = sleep_until(stored_at.max(tried) + interval) => {}
        }
        let persist = || async { joined(start(&keeper, &store, PersistTarget::Latest(Stamp::default())).await) };
        store.during(&session, retrying(&keeper, &store, persist)).await;
        tried = Instant::now();
    }
}

/// Persists the latest snapshot when the job is between rounds, as when it waits for a pod. [`periodically`] is not
/// enough then, because the round's first keeper may be the one that is gone.
pub async fn between_rounds(keeper: Arc<Shared>, store: Arc<SnapshotStore>) {
    let mut asked = Stamp::default();
    loop {
        let is_idle = |state: &State| state.writers.is_empty() && !state.parts.is_empty() && state.latest > asked;
        store.until(is_idle).await;
        if timeout(IDLE, store.until(|state| !is_idle(state))).await.is_ok() {
            continue;
        }
        asked = store.read(|state| state.latest);
        let session = store.session();
        // It is enough that a few keepers ask. One that is leaving has already handed its parts over.
        if keeper.config.replicates && ownership::writes_heartbeats(&keeper, &session) && !keeper.is_leaving() {
            store.during(&session, now(keeper.clone(), store.clone())).await;
        }
    }
}

/// How long a persist may take before it is late.
pub fn late_after(session: &Session) -> Duration {
    MIN_LATE_AFTER.max(Duration::from_millis(session.settings.persist_every_ms))
}

/// Writes one part from this keeper's memory.
pub async fn write(session: &Session, part: &Arc<Part>, folder: &str) -> Result<PartRecord, Error> {
    let rank = part.label.rank;
    let size = part.label.bytes;
    match &part.body {
        Body::Written(there, record) if there == folder => Ok(record.clone()),
        Body::Written(..) => Err(Error::Incomplete(format!("part {rank} was never in memory"))),
        Body::Memory(_) => {
            let storage = session.storage.clone();
            let folder = folder.to_owned();
            let part = part.clone();
            let blocks = (0..size).step_by(BLOCK as usize).filter_map(move |at| part.bytes(at..size.min(at + BLOCK)));
            thread_pool::run(async move { storage.write_part(&folder, rank, size, stream::iter(blocks.map(Ok))).await })
                .await
        }
    }
}

/// Retries `attempt` while it fails because of a keeper that is unreachable but may be alive. It gives up only after
/// `max_wait`.
async fn retry_through_partition<T, F>(
    members: &[SocketAddr],
    max_wait: Duration,
    attempt: impl Fn() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let mut first_failure = None;
    let mut is_last = max_wait.is_zero();
    loop {
        match attempt().await {
            Err(Error::Peer(address, _)) if !is_last => {
                let since = *first_failure.get_or_insert_with(Instant::now);
                is_last = since.elapsed() >= max_wait || has_died(address, members).await;
            }
            result => return result,
        }
        if !is_last {
            sleep(FIRST_RETRY_DELAY).await;
        }
    }
}

/// Whether the keeper at `address` is certainly dead, and the nodes of all `members` can be reached. One that is cut
/// off might hold the dead keeper's replicas.
async fn has_died(address: SocketAddr, members: &[SocketAddr]) -> bool {
    let mut answers = stream::iter(members.to_vec()).map(is_listening).buffer_unordered(FAN_OUT);
    while let Some(answer) = answers.next().await {
        if answer.is_none() {
            return false;
        }
    }
    is_listening(address).await == Some(false)
}

/// `None` if the machine is out of reach.
async fn is_listening(address: SocketAddr) -> Option<bool> {
    match timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await.ok()? {
        Ok(_) => Some(true),
        Err(error) => (error.kind() == ErrorKind::ConnectionRefused).then_some(false),
    }
}

async fn ask_for_latest(keeper: &Shared, store: &SnapshotStore) -> Result<Option<Stored>, Error> {
    ask(keeper, store, PersistTarget::Latest(store.read(|state| state.latest))).await
}

async fn drive(keeper: Arc<Shared>, store: Arc<SnapshotStore>, wanted: PersistTarget) -> Result<(), Error> {
    let _guard = store.persist_lock.lock().await;
    let stamp = wanted.stamp();
    let Some(target) = store.read(|state| {
        let next_pinned = state.pins.range(stamp..).next().copied();
        (state.session.storage.is_durable() && state.stored.0 < stamp).then_some(next_pinned.unwrap_or(stamp))
    }) else {
        return Ok(());
    };
    if target > stamp && matches!(wanted, PersistTarget::Exactly(_)) {
        tracing::warn!("storage is slower than the saves to persist, so a later one takes the place of some");
    }

    // If a new round begins meanwhile, the attempt starts again with that round's epoch and keepers.
    let once = || async {
        loop {
            let session = store.session();
            let limit = late_after(&session);
            let late = format!(
                "snapshots are not reaching storage: a write to {} has not ended in {limit:?}. \
                 Check the storage, or if it is only slow raise persistEvery",
                session.storage
            );
            let work =
                keeper.warn_if_slow(Problem::Storage, late, limit, attempt(&keeper, &store, &session, wanted, target));
            if let Some(result) = store.during(&session, work).await {
                break result;
            }
        }
    };
    let result = match wanted {
        PersistTarget::Exactly(_) => retrying(&keeper, &store, once).await,
        PersistTarget::Latest(_) => once().await,
    };
    store.update(|state| state.pins.retain(|&pin| pin > target));
    match &result {
        Ok(()) => note_success(&keeper, &store),
        Err(error) => note_failure(&keeper, &store, error),
    }
    if let Err(Error::TakenOver(_)) = result {
        ownership::release(&keeper, &store).await;
    }
    result
}

async fn attempt(
    keeper: &Shared,
    store: &SnapshotStore,
    session: &Session,
    wanted: PersistTarget,
    target: Stamp,
) -> Result<(), Error> {
    let Session { storage, epoch, settings, .. } = session;
    let (minimum, whole) = match wanted {
        PersistTarget::Exactly(_) => (target, target),
        PersistTarget::Latest(_) => (Stamp::default(), store.read(|state| state.whole.min(target))),
    };
    let will_retry = matches!(wanted, PersistTarget::Exactly(_));
    let survey = survey::of_all(keeper, store, session, target, session.parts, will_retry).await;
    let found = survey.snapshots.range(minimum..=target).map(|(_, held)| held).rfind(|held| held.is_whole());

    let journal = Journal::read(storage).await?;
    let is_wanted = |entry: &Entry| entry.is_readable() && (whole..=target).contains(&entry.snapshot.stamp);
    if !journal.checkpoints.iter().any(is_wanted) {
        session.writer().check(&journal)?;
    }
    // A checkpoint that another run has stored does not count in place of this run's snapshot.
    let is_ours = |entry: &&Entry| {
        is_wanted(entry) || (entry.is_readable() && !entry.imported && journal.is_owned_by(&session.run.id))
    };
    let latest = journal.checkpoints.iter().rfind(is_ours).map(|entry| &entry.snapshot);
    let in_storage = latest.map(|snapshot| snapshot.stamp).unwrap_or_default();
    let Some(HeldSnapshot { snapshot, parts, .. }) = found.filter(|held| held.snapshot.stamp > in_storage) else {
        store.update(|state| latest.into_iter().for_each(|snapshot| state.note_stored(snapshot)));
        if in_storage >= target {
            keeper.status.update(|status| status.unstored_since = None);
        }
        return match (survey.gaps.range(target..).next(), survey.peer_error) {
            _ if in_storage >= whole => Ok(()),
            (Some((_, why)), _) => Err(Error::Incomplete(why.clone())),
            (None, Some(peer_error)) => Err(peer_error),
            (None, None) => Err(Error::Incomplete("a worker ended before it had written its part".into())),
        };
    };
    store.update(|state| state.pins.retain(|&pin| pin >= snapshot.stamp));
    ownership::secure(keeper, store, session).await?;

    let folder = snapshot.folder(*epoch);
    let write_all = async {
        let write = |rank: u32| {
            let holders = parts[rank as usize].1.clone();
            ask_holders_to_write(keeper, store, snapshot.stamp, rank, holders, &folder)
                .map_ok(move |record| (rank, record))
        };
        let writes = Vec::from_iter(round_robin(parts).into_iter().map(write));
        let records: BTreeMap<_, _> = stream::iter(writes).buffer_unordered(4 * FAN_OUT).try_collect().await?;
        storage.write_manifest(&folder, snapshot.clone(), records.into_values().collect()).await
    };
    session.writer().commit(snapshot, settings.keep, write_all).await?;

    tracing::info!("step {} is stored in {storage}", snapshot.step);
    store.update(|state| {
        state.note_stored(snapshot);
        state.stored.1 = Instant::now();
    });
    keeper.status.update(|status| {
        status.stored_step = Some(snapshot.step);
        status.stored_at = Some(Timestamp::now());
        status.unstored_since = None;
    });
    keeper.status.set_problem(Problem::Damage, None);
    Ok(())
}

/// Orders the ranks so that every keeper's first part comes before any keeper's second. Then all pods write at once,
/// and not a few at a time.
fn round_robin(parts: &[(u64, Vec<SocketAddr>)]) -> Vec<u32> {
    let mut counts = BTreeMap::new();
    let turn = |(rank, (_, holders)): (u32, &(u64, Vec<SocketAddr>))| {
        let count = counts.entry(holders.first().copied()).or_insert(0);
        *count += 1;
        (*count, rank)
    };
    BTreeSet::from_iter((0..).zip(parts).map(turn)).into_iter().map(|(_, rank)| rank).collect()
}

async fn ask_holders_to_write(
    keeper: &Shared,
    store: &SnapshotStore,
    stamp: Stamp,
    rank: u32,
    holders: Vec<SocketAddr>,
    folder: &str,
) -> Result<PartRecord, Error> {
    let mut failure = Error::Incomplete(format!("no keeper has part {rank}"));
    for holder in holders {
        match keeper.peers.call(holder, &store.path, Request::Write { stamp, rank, folder: folder.into() }).await {
            Ok(Reply::Written(record)) => return Ok(record),
            Err(error @ Error::Storage { .. }) => return Err(error),
            other => failure = other.err().unwrap_or(failure),
        }
    }
    Err(failure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_keeper_that_is_silent_is_waited_for_and_one_that_is_dead_is_not() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let succeeds_at_third_try = async |max_wait| {
            let tries = std::cell::Cell::new(0);
            let attempt = || async {
                tries.set(tries.get() + 1);
                if tries.get() < 3 { Err(Error::Peer(address, "timed out".into())) } else { Ok(()) }
            };
            retry_through_partition(&[address], max_wait, attempt).await.is_ok()
        };
        assert!(succeeds_at_third_try(PARTITION_TIMEOUT).await);
        assert!(!succeeds_at_third_try(Duration::ZERO).await);
        drop(listener);
        assert!(!succeeds_at_third_try(PARTITION_TIMEOUT).await);
    }

    #[test]
    fn keepers_take_turns_to_write_their_parts() {
        let parts = [1, 1, 1, 2, 2, 3].map(|port| (0, vec![SocketAddr::from(([127, 0, 0, 1], port))]));
        assert_eq!(round_robin(&parts), [0, 3, 5, 1, 4, 2]);
    }
}
