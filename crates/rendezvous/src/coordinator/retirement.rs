//! Which pods the job goes on without. Each must first hand its snapshots over.

use std::{collections::BTreeSet, time::Instant};

use super::{
    candidates::Candidates,
    job_state::JobState,
    membership::choose,
    round::{self, ActiveRound},
};
use crate::{PodName, PodPhase};

/// Chooses the seats that retire when a planned stop begins, and follows the owner's changes of mind afterwards.
pub fn update(candidates: Candidates<'_>, round: &mut ActiveRound, now: Instant) {
    let job = candidates.job;
    if round.planned_cause().is_some() && !round.has_chosen_retirements {
        let all = candidates.list(Some(round), now);
        let staying = choose(all.clone(), &candidates.bounds()).unwrap_or(all);
        let staying = BTreeSet::from_iter(staying.into_iter().map(|candidate| candidate.pod));
        for seat in round.seats.taken_mut() {
            seat.retires = !staying.contains(&seat.pod);
            seat.is_retired_by_owner = job.is_retiring(&seat.pod);
        }
        round.has_chosen_retirements = true;
    }

    // A round stays open while its pods hand over. That may last until the edit that retired them is undone.
    let Some(roster) = &job.roster else { return };
    for seat in round.seats.taken_mut().filter(|seat| seat.is_retired_by_owner) {
        seat.retires = roster.phase(&seat.pod) != PodPhase::Started;
    }
}

/// Whether `pod` must hand its snapshots over, because the job goes on without it.
pub fn retires(job: &JobState, round: Option<&ActiveRound>, pod: &PodName) -> bool {
    match job.agents.get(pod).and_then(|agent| round::seat_of(round, agent)) {
        _ if job.is_halted() => false,
        Some(seat) => seat.retires,
        None => job.is_retiring(pod),
    }
}

/// Whether a pod that has just trained, or its successor, is still handing over. A new round would then shut it out of
/// storage, or miss its parts.
pub fn is_handing_over(job: &JobState, round: Option<&ActiveRound>, now: Instant) -> bool {
    let successors = job.agents.iter().filter(|(_, agent)| agent.last_seat.is_none() && agent.keeper().is_some());
    let mut holders = job.latest_keepers().chain(successors);
    holders.any(|(pod, agent)| agent.release().is_none() && job.is_responsive(agent, now) && retires(job, round, pod))
}
