//! Retries storage that fails, and reports the failure in status meanwhile.

use crate::Error;
use std::time::Duration;
use tokio::time::sleep;

use super::{Problem, Shared, snapshot_store::SnapshotStore};

/// The pause before the first retry. It doubles each time, up to [`MAX_RETRY_DELAY`].
pub const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
pub const MAX_RETRY_DELAY: Duration = Duration::from_secs(8);

/// Repeats `attempt` for as long as it fails with [`Error::Storage`]. Status shows the failures meanwhile.
pub async fn retrying<T, F>(keeper: &Shared, store: &SnapshotStore, attempt: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let mut pause = FIRST_RETRY_DELAY;
    loop {
        match attempt().await {
            Err(error @ Error::Storage { .. }) => note_failure(keeper, store, &error),
            result => {
                match &result {
                    Ok(_) if pause > FIRST_RETRY_DELAY => note_success(keeper, store),
                    Ok(_) => {}
                    Err(error) => note_failure(keeper, store, error),
                }
                return result;
            }
        }
        sleep(pause).await;
        pause = MAX_RETRY_DELAY.min(2 * pause);
    }
}

/// Shows `error` in status, if it is one that keeps snapshots from reaching storage.
pub fn note_failure(keeper: &Shared, store: &SnapshotStore, error: &Error) {
    if !matches!(error, Error::Incomplete(_) | Error::Peer(..) | Error::Superseded) {
        store.update(|state| state.storage_error = Some(error.clone()));
        keeper.status.set_problem(Problem::Storage, Some(format!("snapshots are not reaching storage: {error}")));
    }
}

pub fn note_success(keeper: &Shared, store: &SnapshotStore) {
    store.update(|state| state.storage_error = None);
    keeper.status.set_problem(Problem::Storage, None);
}
