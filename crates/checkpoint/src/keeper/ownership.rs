//! How a run comes to own its checkpoint path. It never takes the path from a run that is alive, and it writes
//! heartbeats to show that it is alive itself.

use std::{sync::Arc, time::Duration};

use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use super::{
    Problem, Shared,
    other_runs::{HeartbeatReview, OtherRuns},
    retry,
    run::Ownership,
    snapshot_store::{Session, SnapshotStore, State},
};
use crate::{
    Error, Journal, Stamp,
    storage::{Heartbeat, Phase},
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
/// How many of a round's keepers write heartbeats. There are several, so that heartbeats go on if pods are lost.
const HEARTBEAT_FILES: usize = 3;
/// How long heartbeats may fail or hang before status says so.
const HEARTBEAT_WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(250);

/// Begins to secure the path for a run that is about to save. [`is_secured`] then has the answer, if there is one yet.
///
/// It waits for as long as another run takes to end, but only `max_wait` for storage. After that the work goes on in
/// the background. It returns storage's error if that has kept a run that is new to the path from writing there.
pub async fn acquire(keeper: &Arc<Shared>, store: &Arc<SnapshotStore>, max_wait: Duration) -> Option<Error> {
    let mut task = secure_in_background(keeper, store, false);
    while !store.session().run.has_begun && timeout(max_wait, &mut task).await.is_err() {
        if !store.read(|state| state.ownership.is_waiting_for_another_run) {
            return store.read(|state| state.storage_error.clone().filter(|_| !state.ownership.is_returning));
        }
    }
    None
}

/// Whether the current round is known to own the path. The error says why it was refused.
pub fn is_secured(store: &SnapshotStore) -> Result<bool, Error> {
    store.read(|State { ownership, session, .. }| match &ownership.refusal {
        Some((epoch, refusal)) if *epoch == session.epoch => Err(refusal.clone()),
        _ => Ok(ownership.secured_epoch == session.epoch || !session.storage.is_durable()),
    })
}

/// Retries [`secure`] for as long as the round lasts. Then it claims the journal, which shuts out earlier rounds. If
/// the journal is another run's, it does that only with `takes_over`.
pub fn secure_in_background(
    keeper: &Arc<Shared>,
    store: &Arc<SnapshotStore>,
    takes_over: bool,
) -> JoinHandle<Result<(), Error>> {
    let keeper = keeper.clone();
    let store = store.clone();
    let session = store.session();
    tokio::spawn(async move {
        let attempt = || async {
            let guard = store.securing.lock().await;
            // Another such task may have been refused while this one waited for the lock. Then this one must fail too.
            if !is_secured(&store)? {
                secure_with_lock_held(&keeper, &store, &session).await?;
            }
            drop(guard);
            if takes_over || Journal::read(&session.storage).await?.is_owned_by(&session.run.id) {
                session.writer().claim().await?;
            }
            Ok(())
        };
        let result = store.during(&session, retry::retrying(&keeper, &store, attempt)).await;
        result.unwrap_or(Ok(()))
    })
}

/// Whether this keeper is one of those that write the run's heartbeats.
pub fn writes_heartbeats(keeper: &Shared, session: &Session) -> bool {
    heartbeat_index(keeper, session).is_some()
}

/// Makes sure that no other run is using the path. It checks once in a round, and nothing may be written there before.
pub async fn secure(keeper: &Shared, store: &SnapshotStore, session: &Session) -> Result<(), Error> {
    let _guard = store.securing.lock().await;
    secure_with_lock_held(keeper, store, session).await
}

/// The caller holds `store.securing`. It does nothing if this round has already secured the path.
async fn secure_with_lock_held(keeper: &Shared, store: &SnapshotStore, session: &Session) -> Result<(), Error> {
    if !session.storage.is_durable() || store.read(|state| state.ownership.secured_epoch == session.epoch) {
        return Ok(());
    }
    let result = check(keeper, store, session).await;
    let refusal = result.clone().err().filter(|error| !matches!(error, Error::Storage { .. } | Error::Superseded));
    store.update(|state| {
        let ownership = &mut state.ownership;
        ownership.is_waiting_for_another_run = false;
        ownership.refusal = refusal.clone().map(|error| (session.epoch, error));
        if result.is_ok() {
            ownership.is_owner = true;
            ownership.run.has_begun = true;
            ownership.secured_epoch = session.epoch;
        }
    });
    if refusal.is_some() {
        release(keeper, store).await;
    }
    result
}

/// Waits while a run that has ended writes its last checkpoint.
pub async fn wait_for_last_checkpoint(session: &Session) -> Result<(), Error> {
    let mut other_runs = OtherRuns::new(Instant::now());
    let mut has_logged = false;
    while review_heartbeats(&mut other_runs, session, None)
        .await?
        .live
        .iter()
        .any(|other_run| other_run.phase == Phase::Ending)
    {
        if !std::mem::replace(&mut has_logged, true) {
            tracing::info!("waiting for an earlier run to store its last snapshot in {}", session.storage);
        }
        sleep(POLL).await;
    }
    Ok(())
}

/// Writes heartbeats for as long as the run owns the path.
pub async fn keep_alive(keeper: Arc<Shared>, store: Arc<SnapshotStore>, is_first_path: bool) {
    // A path is released once it has no workers and its snapshots are stored. But in an agent, the job keeps its first
    // path between rounds and while it saves elsewhere, and keeps any other path until it has moved on from that.
    let is_done = |state: &State| {
        let is_stored = state.parts.is_empty() || state.stored.0 >= state.latest;
        state.writers.is_empty() && is_stored && (!keeper.config.replicates || (state.is_retired && !is_first_path))
    };
    let mut last_success = Instant::now();
    loop {
        if !store.read(|state| state.ownership.is_owner) {
            store.until(|state| state.ownership.is_owner).await;
            last_success = Instant::now();
        }
        if store.read(is_done) {
            store.update(|state| {
                let is_ending = state.ownership.is_ending;
                state.ownership = Ownership { is_ending, is_owner: true, ..Ownership::new(keeper.job()) };
            });
            release(&keeper, &store).await;
            continue;
        }

        let was_ending = store.read(|state| state.ownership.is_ending);
        let storage = store.session().storage.clone();
        let hangs =
            format!("snapshots are not reaching storage: {storage} has not answered for {HEARTBEAT_WRITE_TIMEOUT:?}");
        match keeper
            .warn_if_slow(Problem::Heartbeat, hangs, HEARTBEAT_WRITE_TIMEOUT, write_heartbeat(&keeper, &store))
            .await
        {
            Ok(()) => {
                last_success = Instant::now();
                keeper.status.set_problem(Problem::Heartbeat, None);
            }
            Err(error) if last_success.elapsed() >= HEARTBEAT_WRITE_TIMEOUT => {
                let message = format!("snapshots are not reaching storage: {error}");
                keeper.status.set_problem(Problem::Heartbeat, Some(message));
            }
            Err(_) => {}
        }
        _ = timeout(HEARTBEAT_INTERVAL, store.until(|state| state.ownership.is_ending != was_ending || is_done(state)))
            .await;
    }
}

/// Stops this keeper's heartbeats and deletes them, so that the next run need not wait for them to time out.
pub async fn release(keeper: &Shared, store: &SnapshotStore) {
    let session = store.session();
    let mut was_owner = false;
    store.update(|state| {
        was_owner = std::mem::take(&mut state.ownership.is_owner);
        state.ownership.secured_epoch = Stamp::default();
    });
    keeper.status.set_problem(Problem::Heartbeat, None);
    let Some(own) = heartbeat_index(keeper, &session) else { return };
    let remove = async {
        // An earlier call may still be deleting them, and the keeper must not end before that is done.
        let _guard = store.heartbeat_lock.lock().await;
        if !was_owner {
            return;
        }
        // The first keeper also deletes the files that the keepers of an earlier, larger round may have left.
        for index in (0..HEARTBEAT_FILES).filter(|&index| index == own || (own == 0 && index >= session.members.len()))
        {
            _ = session.storage.remove_heartbeat(&session.run.id, index).await;
        }
    };
    _ = timeout(HEARTBEAT_WRITE_TIMEOUT, remove).await;
}

async fn check(keeper: &Shared, store: &SnapshotStore, session: &Session) -> Result<(), Error> {
    let Session { storage, run, .. } = session;
    let journal = Journal::read(storage).await?;
    session.writer().check(&journal)?;
    store.update(|state| state.ownership.is_returning = journal.is_owned_by(&run.id));
    if run.has_begun && journal.is_owned_by(&run.id) {
        return Ok(());
    }
    wait_for_other_runs(keeper, store, session, &journal).await?;

    let journal = Journal::read(storage).await?;
    let is_unseen = store.read(|state| state.ownership.seen.is_some_and(|seen| seen < journal.latest()));
    let result = match is_unseen && !journal.is_owned_by(&run.id) {
        true => Err(Error::Refused(format!(
            "another run has stored a later checkpoint in {storage} since this one loaded. \
             Start again to resume from it, or give each job its own checkpoint path"
        ))),
        false => session.writer().check(&journal),
    };
    if result.is_err() {
        remove_own_heartbeat(keeper, session).await?;
    }
    result
}

/// Returns once this run has written a heartbeat, and after that has seen no live heartbeat of another run. If two runs
/// ask at the same time, the one with the lower id gets the path.
async fn wait_for_other_runs(
    keeper: &Shared,
    store: &SnapshotStore,
    session: &Session,
    journal: &Journal,
) -> Result<(), Error> {
    let Session { storage, run, .. } = session;
    let mut other_runs = OtherRuns::new(Instant::now());
    let mut has_asked = false;
    loop {
        let HeartbeatReview { live, training, stale } =
            review_heartbeats(&mut other_runs, session, Some(journal)).await?;
        let Some(other_run) = live.first() else {
            if let Some(index) = heartbeat_index(keeper, session).filter(|_| !std::mem::replace(&mut has_asked, true)) {
                storage.write_heartbeat(index, &Heartbeat::new(&run.id, Phase::Asking, &keeper.config.node)).await?;
                continue;
            }
            for file in stale {
                storage.remove(&file).await?;
            }
            return Ok(());
        };
        if has_asked && live.iter().any(|other_run| other_run.phase != Phase::Asking || other_run.run < run.id) {
            has_asked = false;
            remove_own_heartbeat(keeper, session).await?;
        }
        if let Some(Heartbeat { run, node, .. }) = training {
            return Err(Error::Refused(format!(
                "{storage} is in use by another job, which is running on {node} as {run}. \
                 Give each job its own checkpoint path, or stop that one first"
            )));
        }
        if !store.read(|state| state.ownership.is_waiting_for_another_run) {
            tracing::info!("waiting to see whether the run on {} is through with {storage}", other_run.node);
            store.update(|state| state.ownership.is_waiting_for_another_run = true);
        }
        sleep(POLL).await;
    }
}

/// Reads and reviews the other runs' heartbeats. A run that `journal` has shut out is ignored, though some of its
/// keepers may not know that yet and still write heartbeats.
async fn review_heartbeats(
    other_runs: &mut OtherRuns,
    session: &Session,
    journal: Option<&Journal>,
) -> Result<HeartbeatReview, Error> {
    let is_other_run = |run: &str| run != session.run.id && journal.is_none_or(|journal| !journal.has_replaced(run));
    let heartbeats = session.storage.heartbeats().await?.into_iter();
    Ok(other_runs.review(heartbeats.filter(|(_, heartbeat)| is_other_run(&heartbeat.run)), Instant::now()))
}

async fn remove_own_heartbeat(keeper: &Shared, session: &Session) -> Result<(), Error> {
    match heartbeat_index(keeper, session) {
        Some(index) => session.storage.remove_heartbeat(&session.run.id, index).await,
        None => Ok(()),
    }
}

async fn write_heartbeat(keeper: &Shared, store: &SnapshotStore) -> Result<(), Error> {
    let _guard = store.heartbeat_lock.lock().await;
    let session = store.session();
    let phase = store.read(|state| match state.ownership {
        Ownership { is_owner: false, .. } => None,
        Ownership { is_ending: true, .. } => Some(Phase::Ending),
        _ => Some(Phase::Running),
    });
    let Some((index, phase)) = heartbeat_index(keeper, &session).zip(phase) else { return Ok(()) };
    session.storage.write_heartbeat(index, &Heartbeat::new(&session.run.id, phase, &keeper.config.node)).await
}

/// Which of the run's heartbeat files this keeper writes, if any. One file is enough if the keepers end with their
/// workers.
fn heartbeat_index(keeper: &Shared, session: &Session) -> Option<usize> {
    let files = if keeper.config.replicates { HEARTBEAT_FILES } else { 1 };
    session.members.iter().take(files).position(|member| keeper.peers.is_own(member))
}
