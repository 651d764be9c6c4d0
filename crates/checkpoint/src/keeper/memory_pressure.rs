//! Gives memory back before training, as it grows, runs into the pod's limit.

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
/// Memory is looked at so often that workers which grow by this many bytes a second are not too fast.
const MAX_GROWTH_RATE: f64 = 16e9;

/// What goes first is what costs least: mirrors, spare slots, replicas, and then the pod's own snapshots.
pub async fn watch(keeper: Arc<Shared>) {
    let mut pause = LONGEST_PAUSE;
    loop {
        sleep(pause).await;
        if keeper.memory.is_short() {
            keeper.release_mirrors().await;
        }
        // A mirror that is being read is about to go, and is no reason to do without replicas for a round.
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

/// Returns whether there was one. Storage is too slow to take it first, and a kill for want of memory may take the
/// keeper too, which loses the same snapshot and the workers' state as well.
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

/// One that storage has, or one whose workers still hold the state and that nobody has asked to have stored.
fn oldest_dispensable(state: &State) -> Option<Stamp> {
    let is_of_live_workers = |stamp| stamp >= state.session.epoch && state.writers.values().any(|it| it.begun >= stamp);
    let is_awaited = |stamp| state.pins.contains(&stamp) || state.awaited.contains(&stamp);
    let mut stamps = state.parts.keys().map(|(stamp, _)| *stamp);
    stamps.find(|&stamp| stamp <= state.stored.0 || (is_of_live_workers(stamp) && !is_awaited(stamp)))
}
