//! The receiving side of a hand-over. A *successor* is a new pod that replaces an old one. It may have run no worker.
//!
//! It joins the old round as a keeper, with the storage settings of its own environment. So it can store what it is
//! given, or hand it over again, even if its script never starts.

use crate::{
    Error, Journal, Storage,
    storage::{Heartbeat, Phase},
};
use std::{
    cmp::Ordering,
    collections::BTreeSet,
    net::SocketAddr,
    path::{Component, Path, PathBuf},
    sync::{Arc, Mutex},
    time::Duration,
};
use tokio::time::{Instant, timeout};

use super::{
    Shared, lock,
    other_runs::OtherRuns,
    peer_protocol::StoreSummary,
    replicate,
    snapshot_store::{Member, PartLabel, Session, SnapshotStore, State},
};

/// Where a loop keeps its snapshots in a job with no path. `python/flexor/runtime/runs/run.py` has the same name.
const NO_PATH: &str = "memory://loop";
/// Storage that takes longer than this to read its journal counts as hung.
pub const STORAGE_HANG_TIMEOUT: Duration = Duration::from_secs(10);
/// The index of a heartbeat file that only tests whether storage is writable. No keeper of a round uses it.
const TRIAL_HEARTBEAT: usize = 99;

/// Makes this keeper a successor for the caller's store at `old_path`, and returns its own store for that.
///
/// It returns `None` if the job is going back to a path where it has stored a later step.
pub async fn open_store(
    keeper: &Arc<Shared>,
    old_path: &str,
    summary: &StoreSummary,
) -> Result<Option<Arc<SnapshotStore>>, Error> {
    let path = summary.below_the_jobs_path.as_ref().map_or(old_path.into(), |rest| jobs_path(keeper) + rest);
    let storage = Storage::from_environment(&path)?;
    let has_moved = path != old_path;
    let is_new = keeper.store(&path).is_err();
    if is_new && has_moved {
        let journal = with_timeout(&storage, check_the_move(keeper, summary, &storage)).await?;
        if journal.checkpoints.last().is_some_and(|last| last.snapshot.step > summary.step) {
            return Ok(None);
        }
    } else if is_new && summary.is_durable && summary.below_the_jobs_path.is_none() {
        // Test the storage now. The edited script may never open this path, and the job cannot end until the snapshot
        // is written there.
        with_timeout(&storage, try_to_write(keeper, summary, &storage)).await.map_err(|why| {
            Error::Refused(format!("the script names its path, and they cannot write there either ({why})"))
        })?;
    }

    let store = keeper.open_store(&path, &storage);
    if store.session().epoch < summary.epoch {
        keeper.memory.begin_round(summary.settings.max_memory);
        keeper.memory.leave_room_for(summary.training_bytes);
    }
    store.update(|state| {
        join_the_round(state, summary, storage);
        if !has_moved {
            state.stored.0 = state.stored.0.max(summary.stored);
            state.ownership.seen = state.ownership.seen.or(summary.seen);
        }
    });
    summary.missed.into_iter().filter(|_| !has_moved).for_each(|epoch| store.later_rounds.note_round(epoch));
    // The agent must report that this keeper is now in use.
    keeper.status.update(|_| {});
    Ok(Some(store))
}

/// Takes a part from the store at `old_path` of the keeper at `from`.
pub async fn receive(
    keeper: &Arc<Shared>,
    store: &SnapshotStore,
    label: PartLabel,
    from: SocketAddr,
    old_path: &str,
) -> Result<(), Error> {
    // A part and its replica are offered at the same time, and there may be no room for both.
    let _guard = store.receiving.lock().await;
    let stamp = label.snapshot.stamp;
    // A pod that has sat out a round may offer a part that a later snapshot has replaced.
    if stamp < store.read(|state| state.whole) {
        return Ok(());
    }
    if keeper.is_leaving() || store.part(stamp, label.rank).is_none() {
        // Prefetched data only saves time, so it makes room for the part.
        keeper.release_mirrors().await;
        replicate::accept(keeper, store, label, false, from, old_path).await?;
    }
    Ok(())
}

/// The job's path, normalized as `resolved_path` in `python/flexor/checkpoint/paths.py` does.
pub fn jobs_path(keeper: &Shared) -> String {
    let path = keeper.config.path.as_deref().unwrap_or(NO_PATH);
    if path.contains("://") {
        return path.trim_end_matches('/').into();
    }
    let home = Path::new(path).strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    let folder = home.unwrap_or_else(|| path.into());
    let mut plain = PathBuf::new();
    for component in std::path::absolute(&folder).unwrap_or(folder).components() {
        match component {
            Component::ParentDir => _ = plain.pop(),
            component => plain.push(component),
        }
    }
    plain.to_string_lossy().into()
}

/// Checks that moving the snapshot to `storage` would displace no other run's work. Returns the journal that is there.
async fn check_the_move(keeper: &Shared, summary: &StoreSummary, storage: &Storage) -> Result<Journal, Error> {
    if summary.is_durable && !storage.is_durable() {
        return Err(Error::Refused("they have no checkpoint.path. Give the job one that works".into()));
    }
    // A script's later Loops or Trainers save below the job's path. The first will open that path itself, so it must be
    // free too.
    if summary.below_the_jobs_path.as_ref().is_some_and(|rest| !rest.is_empty()) {
        journal_if_free(&keeper.other_runs, &summary.run.id, &Storage::from_environment(&jobs_path(keeper))?).await?;
    }
    journal_if_free(&keeper.other_runs, &summary.run.id, storage).await
}

/// The journal, unless the path belongs to another run. A run that has stored nothing yet is seen only by its
/// heartbeats. `other_runs` remembers those between calls, so that a dead run's can time out.
async fn journal_if_free(other_runs: &Mutex<OtherRuns>, run: &str, storage: &Storage) -> Result<Journal, Error> {
    let journal = Journal::read_with_imports(storage).await?;
    let heartbeats = storage.heartbeats().await?.into_iter();
    let others = heartbeats.filter(|(_, it)| it.run != run && !journal.has_replaced(&it.run));
    let others = others.map(|(file, heartbeat)| (format!("{storage}/{file}"), heartbeat));
    let has_other_run = !lock(other_runs).review(others, Instant::now()).live.is_empty();
    if has_other_run || journal.has_replaced(run) || !(journal.checkpoints.is_empty() || journal.is_owned_by(run)) {
        return Err(Error::Refused(format!("{storage} belongs to another run. Give the job an empty path")));
    }
    Ok(journal)
}

async fn try_to_write(keeper: &Shared, summary: &StoreSummary, storage: &Storage) -> Result<(), Error> {
    let run = &summary.run.id;
    storage.write_heartbeat(TRIAL_HEARTBEAT, &Heartbeat::new(run, Phase::Asking, &keeper.config.node)).await?;
    storage.remove_heartbeat(run, TRIAL_HEARTBEAT).await
}

async fn with_timeout<T>(storage: &Storage, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let timed_out = |_| Err(Error::storage(format!("reach {storage}"), "it has not answered in time"));
    timeout(STORAGE_HANG_TIMEOUT, work).await.unwrap_or_else(timed_out)
}

/// Makes the store a member of the round in `summary`, unless it is already in a later round.
fn join_the_round(state: &mut State, summary: &StoreSummary, storage: Storage) {
    let session = &state.session;
    let (storage, mut members) = match session.epoch.cmp(&summary.epoch) {
        Ordering::Less => (storage, Vec::new()),
        Ordering::Equal => (session.storage.clone(), session.members.clone()),
        Ordering::Greater => return,
    };
    state.latest = if members.is_empty() { summary.latest } else { state.latest.max(summary.latest) };
    state.whole = if members.is_empty() { summary.whole } else { state.whole.max(summary.whole) };
    let known = BTreeSet::from_iter(members.iter().map(|member| member.address));
    let others = summary.successors.iter().filter(|successor| !known.contains(successor));
    members.extend(others.map(|&address| Member { address, node: String::new(), run: summary.run.clone() }));

    let StoreSummary { run, epoch, parts, settings, .. } = summary.clone();
    state.ownership.run = run.clone();
    state.session = Session { storage, run, epoch, members, parts, settings }.into();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_path_is_free_once_the_heartbeat_of_a_run_that_stored_nothing_has_stopped() {
        let storage = Storage::open("memory://", []).unwrap();
        let other_runs = Mutex::new(OtherRuns::new(Instant::now()));
        let mut heartbeat = Heartbeat::new("other", Phase::Running, "node");
        for _ in 0..10 {
            heartbeat.time += Duration::from_secs(3);
            storage.write_heartbeat(0, &heartbeat).await.unwrap();
            tokio::time::sleep(Duration::from_secs(3)).await;
            assert!(journal_if_free(&other_runs, "ours", &storage).await.is_err());
        }
        tokio::time::sleep(Duration::from_secs(15)).await;
        journal_if_free(&other_runs, "ours", &storage).await.unwrap();
    }
}
