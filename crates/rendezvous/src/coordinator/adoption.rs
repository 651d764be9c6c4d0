//! How a new coordinator rebuilds the round that an earlier one left running, from the hellos of its pods.

use std::time::Instant;

use super::{
    job_state::JobState,
    round::ActiveRound,
    seat::{Seat, Seats},
};
use crate::{MAX_PODS, PodName, Work};

/// Seats `pod` in the round that its `work` belongs to, if that round may still be running.
pub fn adopt(job: &mut JobState, round: &mut Option<ActiveRound>, pod: &PodName, work: &Work, now: Instant) {
    let given = work.assignment;
    job.rounds.skip_past(given.round);
    let has_finished = job.agents.get(pod).is_some_and(|agent| job.has_finished(agent));
    let Some(agent) = job.agents.get_mut(pod) else { return };

    let has_closed = given.round.0 <= job.account.ledger.round;
    if has_closed {
        // The pod may still hold that round's snapshots.
        agent.last_seat.get_or_insert((&given).into());
    }
    let is_valid = given.seat < given.seats && given.seats <= MAX_PODS;
    if has_closed || has_finished || job.takeover.is_finished() || !is_valid {
        return;
    }

    if round.as_ref().is_none_or(|round| round.number() < given.round) {
        let started = now.checked_sub(work.progress.trained + work.progress.idle).unwrap_or(now);
        let mut adopted = ActiveRound::new(Seats::vacant(given.round, given.seats), given.world_size, now);
        adopted.started = started;
        *round = Some(adopted);
        job.rounds.record_start(given.round);
        job.restarts.raise_to(given.restarts);
    }
    if let Some(round) = round
        && round.seats.fill_vacancy(Seat::new(pod.clone(), given))
    {
        agent.take_seat(&given);
    }
}
