//! Snapshots pass from pods that are being replaced to their *successors*: new pods, which may not have run a worker yet.
//!
//! Successors become keepers of the old round, with storage as their own variables describe it. So they can store what they
//! are given, or pass it on, even if their script never starts.

use std::{
    cmp::Ordering,
    collections::BTreeSet,
    net::SocketAddr,
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Shared, Trouble, demand, lock,
    ownership::Run,
    peer::{FAN_OUT, Reply, Request},
    persist, replicate,
    shelf::{Label, Member, Part, Session, Settings, Shelf, State},
};
use crate::{
    Error, Journal, Stamp, Storage,
    storage::{Heartbeat, Phase},
};

/// Where a loop keeps its snapshots in a job with no path. `loop/_runs.py` has the same name.
const NO_PATH: &str = "memory://loop";
/// Storage that takes longer to list its journal is taken to hang.
const STORAGE_SILENCE: Duration = Duration::from_secs(10);
/// The first keeper that lives drives the persists.
const LIKELY_DRIVERS: usize = 3;
/// The place of a heartbeat that only tries the storage. No keeper of a round has it.
const TRIAL_PLACE: usize = 99;
const POLL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(2);

/// What a successor must know of a shelf, apart from its parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Estate {
    /// The rest of the shelf's path, if that begins with the job's. Such a shelf follows an edit of the job's path.
    below_the_jobs_path: Option<String>,
    is_durable: bool,
    successors: Vec<SocketAddr>,
    run: Run,
    epoch: Stamp,
    parts: u32,
    settings: Settings,
    latest: Stamp,
    whole: Stamp,
    /// That of the latest part.
    step: u64,
    /// What says that storage may have a later snapshot than memory.
    stored: Stamp,
    missed: [Stamp; 2],
    seen: Option<Stamp>,
    /// The memory that training has needed, which a successor must leave for its own workers.
    training_bytes: u64,
}

/// Has storage take the latest snapshot. If it fails or hangs, or if there is none, the successors get `parts` instead.
pub async fn store_or_bequeath(keeper: &Arc<Shared>, shelf: &Arc<Shelf>, parts: &[Arc<Part>]) -> Result<(), Error> {
    let result = if shelf.session().storage.is_durable() {
        tokio::select! {
            biased;
            result = demand::persist_before_leaving(keeper, shelf) => result,
            () = bequeath_once_storage_fails(keeper, shelf, parts) => return Ok(()),
        }
    } else if insist(keeper, shelf, parts).await {
        return Ok(());
    } else if keeper.is_signalled() {
        // Whoever sends a signal to a job with no storage has given its snapshots up.
        Ok(())
    } else {
        let why = "no pod that stays could take its snapshot, and the job has no storage. Set checkpoint.path";
        Err(Error::Refused(why.into()))
    };
    match (result, successors(keeper)) {
        (Err(error), Some(successors)) => bequeath(keeper, shelf, parts, successors).await.or(Err(error)),
        (result, _) => result,
    }
}

/// Makes this keeper a successor to the caller's shelf at `old_path`, and returns its own shelf for that.
///
/// It returns `None` if the job is going back to a path where it has stored a later step.
pub async fn inherit(keeper: &Arc<Shared>, old_path: &str, estate: &Estate) -> Result<Option<Arc<Shelf>>, Error> {
    let path = estate.below_the_jobs_path.as_ref().map_or(old_path.into(), |rest| jobs_path(keeper) + rest);
    let storage = Storage::from_environment(&path)?;
    let has_moved = path != old_path;
    let is_new = keeper.shelf(&path).is_err();
    if is_new && has_moved {
        let journal = in_time(&storage, check_the_move(keeper, estate, &storage)).await?;
        if journal.checkpoints.last().is_some_and(|last| last.snapshot.step > estate.step) {
            return Ok(None);
        }
    } else if is_new && estate.is_durable && estate.below_the_jobs_path.is_none() {
        // The edited script may never open this path, and the job could not end before it is written.
        in_time(&storage, try_to_write(keeper, estate, &storage)).await.map_err(|why| {
            Error::Refused(format!("the script names its path, and they cannot write there either ({why})"))
        })?;
    }

    let shelf = keeper.open_shelf(&path, &storage);
    if shelf.session().epoch < estate.epoch {
        keeper.memory.start_over(estate.settings.max_memory);
        keeper.memory.leave_room_for(estate.training_bytes);
    }
    shelf.update(|state| {
        join_the_round(state, estate, storage);
        if !has_moved {
            state.stored.0 = state.stored.0.max(estate.stored);
            state.ownership.seen = state.ownership.seen.or(estate.seen);
        }
    });
    estate.missed.into_iter().filter(|_| !has_moved).for_each(|epoch| shelf.demand.note_round(epoch));
    // The agent must report that this keeper is now in use.
    keeper.news.update(|_| {});
    Ok(Some(shelf))
}

/// Takes a part from the shelf at `old_path` of the keeper at `from`.
pub async fn receive(
    keeper: &Arc<Shared>,
    shelf: &Shelf,
    label: Label,
    from: SocketAddr,
    old_path: &str,
) -> Result<(), Error> {
    // A part and its replica are offered at the same time, and there may be no room for both.
    let _alone = shelf.inheriting.lock().await;
    let stamp = label.snapshot.stamp;
    // A pod that has sat out offers what a later snapshot has replaced.
    if stamp < shelf.read(|state| state.whole) {
        return Ok(());
    }
    if keeper.is_leaving() || shelf.part(stamp, label.rank).is_none() {
        // What was fetched ahead only saves time.
        keeper.release_mirrors().await;
        replicate::accept(keeper, shelf, label, false, from, old_path).await?;
    }
    Ok(())
}

/// Returns once this pod is being replaced, and its storage fails or hangs. One that is only slow is the better place.
pub async fn until_storage_is_given_up(keeper: &Shared, shelf: &Shelf) {
    let late = Instant::now() + persist::lateness(&shelf.session());
    while successors(keeper).is_none() || (Instant::now() < late && is_storage_in_order(keeper, shelf).await) {
        sleep(RETRY).await;
    }
}

async fn bequeath_once_storage_fails(keeper: &Shared, shelf: &Shelf, parts: &[Arc<Part>]) {
    loop {
        until_storage_is_given_up(keeper, shelf).await;
        if insist(keeper, shelf, parts).await {
            return;
        }
    }
}

async fn is_storage_in_order(keeper: &Shared, shelf: &Shelf) -> bool {
    let session = shelf.session();
    let sits_out = shelf.demand.missed_rounds()[1] > session.epoch;
    if shelf.read(|state| state.storage_error.is_some()) || (sits_out && shelf.demand.has_storage_failed()) {
        return false;
    }
    // While an earlier persist is tried again and again, only the keeper that drives it sees the errors.
    let drivers = &session.members[..session.members.len().min(LIKELY_DRIVERS)];
    let survey = keeper.peers.survey(&shelf.path, drivers, Stamp::default(), 0);
    let (survey, journal) = tokio::join!(survey, timeout(STORAGE_SILENCE, Journal::read(&session.storage)));
    !survey.has_storage_failed && matches!(journal, Ok(Ok(_)))
}

/// Tries for as long as this pod is to have successors, and returns whether they have the parts.
async fn insist(keeper: &Shared, shelf: &Shelf, parts: &[Arc<Part>]) -> bool {
    while let Some(named) = successors(keeper) {
        let pause = if named.is_empty() { POLL } else { RETRY };
        let result = bequeath(keeper, shelf, parts, named).await;
        let message = result.as_ref().err().map(|why| {
            format!("the new pods have not taken the latest snapshot: {why}. To train on as before, undo the edit")
        });
        keeper.news.replace_trouble(Trouble::HandOver, message);
        if result.is_ok() {
            return true;
        }
        sleep(pause).await;
    }
    false
}

async fn bequeath(
    keeper: &Shared,
    shelf: &Shelf,
    parts: &[Arc<Part>],
    successors: Vec<SocketAddr>,
) -> Result<(), Error> {
    let from = keeper.peers.address().ok_or_else(|| Error::keeper("it does not listen"))?;
    let Some(successors) = introduce(keeper, shelf, successors).await? else { return Ok(()) };
    for Part { label, .. } in parts.iter().map(Arc::as_ref) {
        let mut result = Err(Error::Refused("none of them is running. Make room for one".into()));
        // In the order of the ranks, so that most ranks find their own part in their own pod.
        let first = label.rank as usize * successors.len() / label.snapshot.parts.max(1) as usize;
        for (successor, path) in successors.iter().cycle().skip(first).take(successors.len()) {
            let request = Request::Bequeath { label: label.clone(), from, old_path: shelf.path.clone() };
            result = keeper.peers.call(*successor, path, request).await;
            if result.is_ok() {
                break;
            }
        }
        result?;
    }
    Ok(())
}

/// Tells all successors of the shelf, since any may come to store it. Returns those in reach, each with its path for it,
/// or `None` if they have no use for it.
async fn introduce(
    keeper: &Shared,
    shelf: &Shelf,
    successors: Vec<SocketAddr>,
) -> Result<Option<Vec<(SocketAddr, String)>>, Error> {
    let estate = &Estate::of(keeper, shelf, successors.clone());
    let tell = |successor| async move {
        (successor, keeper.peers.call(successor, &shelf.path, Request::Inherit(estate.clone().into())).await)
    };
    let mut replies = stream::iter(successors).map(tell).buffered(FAN_OUT);
    let mut willing = Vec::new();
    let mut silence = None;
    while let Some((successor, reply)) = replies.next().await {
        match reply {
            Ok(Reply::Inherited(path)) => willing.push((successor, path)),
            Ok(Reply::Outdated) => return Ok(None),
            Ok(_) => {}
            Err(error @ Error::Peer(..)) => silence = Some(error),
            Err(error) => return Err(error),
        }
    }
    silence.filter(|_| willing.is_empty()).map_or(Ok(Some(willing)), Err)
}

/// A snapshot moves only to where it displaces no other run's work. Returns the journal that is there.
async fn check_the_move(keeper: &Shared, estate: &Estate, storage: &Storage) -> Result<Journal, Error> {
    if estate.is_durable && !storage.is_durable() {
        return Err(Error::Refused("they have no checkpoint.path. Give the job one that works".into()));
    }
    // The script's later runs are below the job's path, which its first run will open.
    if estate.below_the_jobs_path.as_ref().is_some_and(|rest| !rest.is_empty()) {
        journal_if_free(&estate.run.id, &Storage::from_environment(&jobs_path(keeper))?).await?;
    }
    journal_if_free(&estate.run.id, storage).await
}

/// A run that has stored nothing yet shows only by its heartbeats.
async fn journal_if_free(run: &str, storage: &Storage) -> Result<Journal, Error> {
    let journal = Journal::read_with_imports(storage).await?;
    let heartbeats = storage.heartbeats().await?;
    let has_rival = heartbeats.iter().any(|(_, it)| it.run != run && !journal.has_replaced(&it.run));
    if has_rival || journal.has_replaced(run) || !(journal.checkpoints.is_empty() || journal.is_owned_by(run)) {
        return Err(Error::Refused(format!("{storage} belongs to another run. Give the job an empty path")));
    }
    Ok(journal)
}

async fn try_to_write(keeper: &Shared, estate: &Estate, storage: &Storage) -> Result<(), Error> {
    let run = &estate.run.id;
    storage.write_heartbeat(TRIAL_PLACE, &Heartbeat::new(run, Phase::Asking, &keeper.config.node)).await?;
    storage.remove_heartbeat(run, TRIAL_PLACE).await
}

async fn in_time<T>(storage: &Storage, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let silence = |_| Err(Error::storage(format!("reach {storage}"), "it has not answered in time"));
    timeout(STORAGE_SILENCE, work).await.unwrap_or_else(silence)
}

/// A keeper that has been in a later round stays in that.
fn join_the_round(state: &mut State, estate: &Estate, storage: Storage) {
    let session = &state.session;
    let (storage, mut members) = match session.epoch.cmp(&estate.epoch) {
        Ordering::Less => (storage, Vec::new()),
        Ordering::Equal => (session.storage.clone(), session.members.clone()),
        Ordering::Greater => return,
    };
    state.latest = if members.is_empty() { estate.latest } else { state.latest.max(estate.latest) };
    state.whole = if members.is_empty() { estate.whole } else { state.whole.max(estate.whole) };
    let known = BTreeSet::from_iter(members.iter().map(|member| member.address));
    let others = estate.successors.iter().filter(|successor| !known.contains(successor));
    members.extend(others.map(|&address| Member { address, node: String::new(), run: estate.run.clone() }));

    let Estate { run, epoch, parts, settings, .. } = estate.clone();
    state.ownership.run = run.clone();
    state.session = Session { storage, run, epoch, members, parts, settings }.into();
}

fn successors(keeper: &Shared) -> Option<Vec<SocketAddr>> {
    lock(&keeper.successors).clone()
}

/// The job's path, as `resolved_path` in `checkpointer.py` gives it to a keeper.
fn jobs_path(keeper: &Shared) -> String {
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

impl Estate {
    fn of(keeper: &Shared, shelf: &Shelf, successors: Vec<SocketAddr>) -> Self {
        let rest = shelf.path.strip_prefix(&jobs_path(keeper)).filter(|rest| rest.is_empty() || rest.starts_with('/'));
        shelf.read(|state| Self {
            below_the_jobs_path: rest.map(String::from),
            is_durable: state.session.storage.is_durable(),
            successors,
            run: state.ownership.run.clone(),
            epoch: state.session.epoch,
            parts: state.session.parts,
            settings: state.session.settings.clone(),
            latest: state.latest,
            whole: state.whole,
            step: state.parts.values().next_back().map_or(0, |part| part.label.snapshot.step),
            stored: state.stored.0,
            missed: shelf.demand.missed_rounds(),
            seen: state.ownership.seen,
            training_bytes: keeper.memory.training_bytes(),
        })
    }
}
