//! The hand-over of a pod that leaves: its parts go to keepers that stay, else to storage, else to its successors.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Problem, Shared, last_persist, lock,
    peer_client::FAN_OUT,
    peer_protocol::{Reply, Request, StoreSummary},
    persist, replicate,
    snapshot_store::{Part, PartLabel, SnapshotStore},
    successor::{STORAGE_HANG_TIMEOUT, jobs_path},
    survey,
};
use crate::{Error, Journal, Stamp};

/// The first live keeper of a round drives its persists, so asking this many is very likely to include it.
const LIKELY_DRIVERS: usize = 3;
const POLL: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(2);

/// Makes sure that each part that a later round could resume from is in a keeper that stays, in storage, or in a
/// successor.
pub async fn hand_over(keeper: Arc<Shared>, store: Arc<SnapshotStore>) -> Result<(), Error> {
    store.until(|state| state.unfinished.is_empty()).await;
    let parts = store.read(|state| {
        let recent = state.parts.range((state.whole.max(state.stored.0.next()), 0)..).map(|(_, part)| part);
        Vec::from_iter(recent.filter(|part| part.lease().is_some()).cloned())
    });
    if parts.is_empty() {
        tokio::select! {
            biased;
            () = last_persist::finish_driving(&store) => {}
            () = until_storage_is_given_up(&keeper, &store) => {}
        }
        return Ok(());
    }

    let survey = survey::of_members(&keeper.peers, &store.path, &store.session().members, Stamp::default(), 0).await;
    let give_to_a_staying_keeper = async |part: &Part| {
        let PartLabel { snapshot, rank, .. } = &part.label;
        let held = survey.snapshots.get(&snapshot.stamp).and_then(|held| held.parts.get(*rank as usize));
        if held.is_some_and(|(_, holders)| holders.iter().any(|holder| survey.staying_keepers.contains(holder))) {
            return true;
        }
        for &staying_keeper in
            survey.staying_keepers.iter().cycle().skip(*rank as usize).take(survey.staying_keepers.len())
        {
            if replicate::give(&keeper, &store, part, staying_keeper, false).await.is_ok() {
                return true;
            }
        }
        false
    };
    if join_all(parts.iter().map(|part| give_to_a_staying_keeper(part))).await.contains(&false) {
        persist_or_give_to_successors(&keeper, &store, &parts).await?;
    }
    Ok(())
}

/// Persists the latest snapshot. If storage fails or hangs, or if there is none, the successors get `parts` instead.
async fn persist_or_give_to_successors(
    keeper: &Arc<Shared>,
    store: &Arc<SnapshotStore>,
    parts: &[Arc<Part>],
) -> Result<(), Error> {
    let result = if store.session().storage.is_durable() {
        tokio::select! {
            biased;
            result = last_persist::persist_before_leaving(keeper, store) => result,
            () = give_to_successors_once_storage_fails(keeper, store, parts) => return Ok(()),
        }
    } else if give_to_successors_with_retries(keeper, store, parts).await {
        return Ok(());
    } else if keeper.is_signalled() {
        // The job has no storage and was stopped on purpose, by a signal. So losing the snapshot is not an error.
        Ok(())
    } else {
        let why = "no pod that stays could take its snapshot, and the job has no storage. Set checkpoint.path";
        Err(Error::Refused(why.into()))
    };
    match (result, successors(keeper)) {
        (Err(error), Some(successors)) => give_to_successors(keeper, store, parts, successors).await.or(Err(error)),
        (result, _) => result,
    }
}

/// Returns once this pod has successors, and its storage has failed, hangs, or has taken longer than
/// [`persist::late_after`]. Until then storage is preferred, even if it is slow.
async fn until_storage_is_given_up(keeper: &Shared, store: &SnapshotStore) {
    let late = Instant::now() + persist::late_after(&store.session());
    while successors(keeper).is_none() || (Instant::now() < late && is_storage_healthy(keeper, store).await) {
        sleep(RETRY).await;
    }
}

async fn give_to_successors_once_storage_fails(keeper: &Shared, store: &SnapshotStore, parts: &[Arc<Part>]) {
    loop {
        until_storage_is_given_up(keeper, store).await;
        if give_to_successors_with_retries(keeper, store, parts).await {
            return;
        }
    }
}

async fn is_storage_healthy(keeper: &Shared, store: &SnapshotStore) -> bool {
    let session = store.session();
    let sits_out = store.later_rounds.is_sitting_out(session.epoch);
    if store.read(|state| state.storage_error.is_some()) || (sits_out && store.later_rounds.has_storage_failed()) {
        return false;
    }
    // While an earlier persist is being retried, only the keeper that drives it sees the errors. So ask that one.
    let drivers = &session.members[..session.members.len().min(LIKELY_DRIVERS)];
    let survey = survey::of_members(&keeper.peers, &store.path, drivers, Stamp::default(), 0);
    let (survey, journal) = tokio::join!(survey, timeout(STORAGE_HANG_TIMEOUT, Journal::read(&session.storage)));
    !survey.has_storage_failed && matches!(journal, Ok(Ok(_)))
}

/// Retries for as long as this pod is being replaced. Returns whether the successors have the parts.
async fn give_to_successors_with_retries(keeper: &Shared, store: &SnapshotStore, parts: &[Arc<Part>]) -> bool {
    while let Some(named) = successors(keeper) {
        let pause = if named.is_empty() { POLL } else { RETRY };
        let result = give_to_successors(keeper, store, parts, named).await;
        let message = result.as_ref().err().map(|why| {
            format!("the new pods have not taken the latest snapshot: {why}. To train on as before, undo the edit")
        });
        keeper.status.replace_problem(Problem::HandOver, message);
        if result.is_ok() {
            return true;
        }
        sleep(pause).await;
    }
    false
}

async fn give_to_successors(
    keeper: &Shared,
    store: &SnapshotStore,
    parts: &[Arc<Part>],
    successors: Vec<SocketAddr>,
) -> Result<(), Error> {
    let from = keeper.peers.address().ok_or_else(|| Error::keeper("it does not listen"))?;
    let Some(successors) = introduce(keeper, store, successors).await? else { return Ok(()) };
    for Part { label, .. } in parts.iter().map(Arc::as_ref) {
        let mut result = Err(Error::Refused("none of them is running. Make room for one".into()));
        // Parts are spread over the successors in rank order, so that most ranks find their part in their own pod.
        let first = label.rank as usize * successors.len() / label.snapshot.parts.max(1) as usize;
        for (successor, path) in successors.iter().cycle().skip(first).take(successors.len()) {
            let request = Request::TakeOver { label: label.clone(), from, old_path: store.path.clone() };
            result = keeper.peers.call(*successor, path, request).await;
            if result.is_ok() {
                break;
            }
        }
        result?;
    }
    Ok(())
}

/// Describes the store to all successors, since any of them may have to persist it. Returns those that answered, each
/// with its own path for the store. Returns `None` if their path already has a later step.
async fn introduce(
    keeper: &Shared,
    store: &SnapshotStore,
    successors: Vec<SocketAddr>,
) -> Result<Option<Vec<(SocketAddr, String)>>, Error> {
    let summary = &describe(keeper, store, successors.clone());
    let tell = |successor| async move {
        (successor, keeper.peers.call(successor, &store.path, Request::Introduce(summary.clone().into())).await)
    };
    let mut replies = stream::iter(successors).map(tell).buffered(FAN_OUT);
    let mut willing = Vec::new();
    let mut peer_error = None;
    while let Some((successor, reply)) = replies.next().await {
        match reply {
            Ok(Reply::Introduced(path)) => willing.push((successor, path)),
            Ok(Reply::Outdated) => return Ok(None),
            Ok(_) => {}
            Err(error @ Error::Peer(..)) => peer_error = Some(error),
            Err(error) => return Err(error),
        }
    }
    peer_error.filter(|_| willing.is_empty()).map_or(Ok(Some(willing)), Err)
}

fn successors(keeper: &Shared) -> Option<Vec<SocketAddr>> {
    lock(&keeper.successors).clone()
}

fn describe(keeper: &Shared, store: &SnapshotStore, successors: Vec<SocketAddr>) -> StoreSummary {
    let rest = store.path.strip_prefix(&jobs_path(keeper)).filter(|rest| rest.is_empty() || rest.starts_with('/'));
    store.read(|state| StoreSummary {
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
        missed: store.later_rounds.missed_rounds(),
        seen: state.ownership.seen,
        training_bytes: keeper.memory.training_bytes(),
    })
}
