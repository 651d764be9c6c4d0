//! The last persist of a keeper that is about to end.
//!
//! A pod that is not in the current round stays for as long as that round is persisting a snapshot from its memory.

use crate::{Error, Journal, Stamp};
use std::{sync::Arc, time::Duration};
use tokio::time::{sleep, timeout};

use super::{
    Shared, ownership, persist,
    retry::{self, MAX_RETRY_DELAY},
    snapshot_store::SnapshotStore,
};

const POLL: Duration = Duration::from_millis(500);
/// The keeper stops waiting after this many polls with no request from the later round. That is longer than the pause
/// between two tries of a persist, and each try asks this keeper what it holds.
const QUIET_POLLS: u32 = 24;

/// Persists the latest snapshot and gives up the path, before the keeper ends.
pub async fn finish(keeper: Arc<Shared>, store: Arc<SnapshotStore>) -> Result<(), Error> {
    store.until(|state| state.unfinished.is_empty()).await;
    let result = persist_last_snapshot(&keeper, &store).await;
    ownership::release(&keeper, &store).await;
    result
}

/// Persists the latest snapshot. If a later round has begun, this waits for that round's persist instead: only its
/// keepers know where all parts are, and only they may write.
pub async fn persist_before_leaving(keeper: &Arc<Shared>, store: &Arc<SnapshotStore>) -> Result<(), Error> {
    let result = persist::now(keeper.clone(), store.clone()).await.map(drop);
    let session = store.session();
    let sits_out = store.later_rounds.is_sitting_out(session.epoch);
    if !sits_out && !matches!(result, Err(Error::Superseded)) {
        return result;
    }
    let held = store.read(|state| state.parts.last_key_value().map(|((stamp, _), _)| *stamp));
    let mut seen = 0;
    let mut quiet_polls = 0;
    while quiet_polls < QUIET_POLLS {
        let journal = retry::retrying(keeper, store, || Journal::read(&session.storage)).await?;
        if Some(journal.latest()) >= held {
            return Ok(());
        }
        quiet_polls = if store.later_rounds.has_had_requests_since(&mut seen) { 0 } else { quiet_polls + 1 };
        sleep(POLL).await;
    }
    result
}

/// Waits for the persist that this keeper drives. It may hold no part itself, and still drive one for the others.
pub async fn finish_driving(store: &SnapshotStore) {
    drop(store.persist_lock.lock().await);
}

async fn persist_last_snapshot(keeper: &Arc<Shared>, store: &Arc<SnapshotStore>) -> Result<(), Error> {
    let session = store.session();
    if !session.storage.is_durable() || store.read(|state| state.parts.is_empty() && state.gap.is_none()) {
        if keeper.config.replicates {
            finish_driving(store).await;
        }
        return Ok(());
    }
    // A keeper in an agent can wait for ever, because the agent is stopped from outside. A keeper that its script waits
    // for needs a timeout.
    let is_failure_reported = store.read(|state| state.failure_reported_for >= Some(state.latest));
    let max_wait = match (keeper.config.replicates, is_failure_reported) {
        (true, _) => Duration::MAX,
        (false, true) => MAX_RETRY_DELAY,
        (false, false) => Duration::from_millis(session.settings.timeout_ms),
    };
    let late = |_| Err(store.read(|state| state.why_unstored()));
    match timeout(max_wait, persist_before_leaving(keeper, store)).await.unwrap_or_else(late) {
        _ if is_failure_reported => return Ok(()),
        result => result?,
    };
    // If the last snapshot is incomplete, having stored an earlier one is a success only if the last was not finite.
    store.read(|state| match &state.gap {
        Some(gap) if gap.is_not_finite && state.whole > Stamp::default() => Ok(()),
        Some(gap) if gap.stamp >= state.latest && gap.stamp > state.stored.0 => Err(Error::Incomplete(gap.why.clone())),
        _ => Ok(()),
    })
}
