//! Frees the keeper's memory when training grows, before the pod reaches its limit.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    Shared,
    memory_limits::{self, Usage},
    replicate,
    snapshot_store::{MissingPart, State},
};
use crate::Stamp;

const LONGEST_PAUSE: Duration = Duration::from_millis(100);
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
/// In bytes a second. Memory is polled often enough to keep up with workers that grow this fast.
const MAX_GROWTH_RATE: f64 = 16e9;

/// Frees what is cheapest to lose first: mirrors, spare slots, replicas, and then the pod's own snapshots.
pub async fn watch(keeper: Arc<Shared>) {
    let mut pause = LONGEST_PAUSE;
    loop {
        sleep(pause).await;
        if keeper.memory.is_short() {
            keeper.release_mirrors().await;
        }
        // A mirror that is being read will soon be freed, so it is no reason to drop the replicas for a whole round.
        if keeper.memory.is_short() && !keeper.memory.release_spares() && keeper.mirrors.is_empty() {
            replicate::drop_replicas(&keeper);
            keeper.memory.release_spares();
            while memory_limits::cgroup().is_some_and(Usage::is_near_the_limit) && give_up_a_snapshot(&keeper) {
                keeper.memory.release_spares();
            }
        }
        pause = match keeper.memory.is_used().then(memory_limits::cgroup).flatten() {
            Some(usage) => {
                Duration::from_secs_f64(usage.free() as f64 / MAX_GROWTH_RATE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
            }
            None => LONGEST_PAUSE,
        };
    }
}

/// Frees one snapshot, and returns whether there was one to free.
///
/// There is no time to persist it first. And an OOM kill may hit the keeper too, which would lose both this snapshot
/// and the workers' state.
fn give_up_a_snapshot(keeper: &Shared) -> bool {
    let found = keeper.stores().into_iter().find_map(|store| Some((store.read(oldest_dispensable)?, store)));
    let Some((stamp, store)) = found else { return false };
    store.update(|state| {
        state.parts.retain(|(it, _), _| *it != stamp);
        if stamp > state.stored.0 && state.gap.as_ref().is_none_or(|gap| gap.stamp < stamp) {
            let why = "training needed its memory. A save with `persist` is never given up".into();
            state.gap = Some(MissingPart { stamp, why, is_not_finite: false });
        }
    });
    tracing::warn!("training needs the memory of a snapshot, so that is freed. Raise the pod's memory limit");
    true
}

/// The oldest snapshot that may be freed: storage has it, or else its workers are alive and nobody has asked to persist
/// it.
fn oldest_dispensable(state: &State) -> Option<Stamp> {
    let is_of_live_workers = |stamp| stamp >= state.session.epoch && state.writers.values().any(|it| it.begun >= stamp);
    let is_awaited = |stamp| state.pins.contains(&stamp) || state.awaited.contains(&stamp);
    let mut stamps = state.parts.keys().map(|(stamp, _)| *stamp);
    stamps.find(|&stamp| stamp <= state.stored.0 || (is_of_live_workers(stamp) && !is_awaited(stamp)))
}
