//! Recovery in place: when workers outlive their round, which of them the next round takes, and why not.
//!
//! A round that stops tells its staying pods to park. Once it has closed, the next round is made of the parked pods,
//! with the joiners that are ready. If they cannot make one, all are stopped, and the job restarts from a snapshot.
//!
//! The state in a parked pod counts only if that pod was in the latest round. One that has missed a round is behind,
//! and may have applied a step that the others went on to do again.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use super::{
    agent::{Agent, Health, LiveWorkers},
    candidates::Candidates,
    job_state::JobState,
    layout,
    membership::{Candidate, choose},
    round::{ActiveRound, Phase, StopReason},
    seat::{Seat, SeatState},
};
use crate::{Assignment, Cause, InPlaceSupport, Outcome, PodName, Rank, RoundLayout};

#[derive(Debug, Default)]
pub struct InPlace {
    /// Whether the pods that are parked, between two rounds, may make the next one.
    is_possible: bool,
    /// The pods that were lost from the last round. One may have parked before it fell silent.
    lost: BTreeSet<PodName>,
    /// Why the job restarts although its script had asked to go on in place.
    why_restarted: Option<String>,
}

impl InPlace {
    /// Decides, once, whether the staying pods of a stopping `round` park.
    pub fn begin_stop(&mut self, candidates: Candidates<'_>, round: &mut ActiveRound, now: Instant) {
        if round.parks.is_some() {
            return;
        }
        let is_asked_for = round.seats.taken().any(|seat| seat.work.in_place.is_some());
        let is_wanted = is_asked_for && !candidates.job.is_halted();
        let obstacle = obstacle_to_parking(candidates, round, now).filter(|_| is_wanted);
        round.parks = Some(is_wanted && obstacle.is_none());
        self.why_restarted = obstacle.or(self.why_restarted.take());
    }

    pub fn close_round(&mut self, round: &ActiveRound) {
        let has_parked = round.parks == Some(true);
        let obstacle = obstacle_after_parking(round).filter(|_| has_parked);
        self.lost = round.seats.taken().filter(|seat| seat.lost.is_some()).map(|seat| seat.pod.clone()).collect();
        self.is_possible = has_parked && obstacle.is_none();
        self.why_restarted = obstacle.or(self.why_restarted.take());
    }

    /// The members of the next round, if it can go on in place. After `None`, the parked pods are stopped.
    pub fn choose_members(&mut self, candidates: Candidates<'_>, now: Instant) -> Option<Vec<Candidate>> {
        if !self.is_possible {
            return None;
        }
        let members = members(candidates, &self.lost, now);
        self.is_possible = members.is_ok();
        self.why_restarted = members.as_ref().err().cloned();
        members.ok()
    }

    pub fn begin_round(&mut self) {
        self.is_possible = false;
    }

    pub fn take_why_restarted(&mut self) -> Option<String> {
        self.why_restarted.take()
    }

    /// Whether a pod with no seat is to keep the workers that it has, or is about to start.
    pub fn keeps_workers(&self, candidates: Candidates<'_>, round: Option<&ActiveRound>, pod: &PodName) -> bool {
        let job = candidates.job;
        let Some(agent) = job.agents.get(pod).filter(|agent| may_train(job, pod, agent)) else { return false };
        match (agent.workers, round) {
            (LiveWorkers::Parked(_), None) => self.is_possible && agent.was_in(job.rounds.latest()),
            (LiveWorkers::Parked(_) | LiveWorkers::Stopping | LiveWorkers::GaveUp, _) => false,
            (_, None) => self.is_possible,
            (_, Some(round)) => round.parks.unwrap_or_else(|| accepts_joiners(candidates, round)),
        }
    }
}

/// Whether new pods are to prepare while `round` trains, and to come in without a restart.
pub fn accepts_joiners(candidates: Candidates<'_>, round: &ActiveRound) -> bool {
    let accepts = |seat: &Seat| seat.work.in_place == Some(InPlaceSupport::Full);
    round.seats.taken().all(accepts) && obstacle_in_the_job(candidates, round).is_none()
}

/// The seat and the layout with which an idle pod is to start its workers as joiners: those of one more pod in `round`.
pub fn preparation(
    candidates: Candidates<'_>,
    round: &ActiveRound,
    pod: &PodName,
) -> Option<(Assignment, Arc<RoundLayout>)> {
    let job = candidates.job;
    let agent = job.agents.get(pod)?;
    let is_idle = agent.workers == LiveWorkers::None && agent.report.offer.is_some();
    let is_wanted = is_idle && may_train(job, pod, agent) && !candidates.awaits_a_health_check(pod, agent);
    let has_begun = || !round.seats.has_vacancies() && round.seats.taken().all(|seat| seat.has_begun);
    if !(is_wanted && !round.is_stopping() && accepts_joiners(candidates, round) && has_begun()) {
        return None;
    }
    let seats = round.seats.count();
    let assignment = Assignment {
        round: job.rounds.next(),
        seat: seats,
        seats: seats + 1,
        first_rank: Rank(round.world_size),
        world_size: round.world_size + agent.identity.processes,
        ..round.seats.first()?.work.assignment
    };
    let pods = round.seats.taken().map(|seat| &seat.pod).chain([pod]);
    let members = Vec::from_iter(pods.filter_map(|pod| Candidate::of(job, pod, &job.agents[pod])));
    Some((assignment, layout::describe(job, None, &members).into()))
}

/// Whether a restart has to wait for some pod's parked or joining workers to be stopped.
pub fn awaits_live_workers(job: &JobState, now: Instant) -> bool {
    let has_workers = |agent: &Agent| !matches!(agent.workers, LiveWorkers::None | LiveWorkers::GaveUp);
    job.agents.values().any(|agent| has_workers(agent) && job.is_responsive(agent, now))
}

fn members(candidates: Candidates<'_>, lost: &BTreeSet<PodName>, now: Instant) -> Result<Vec<Candidate>, String> {
    let job = candidates.job;
    if job.agents.values().any(|agent| agent.health == Health::Suspect && job.is_responsive(agent, now)) {
        return Err("the pods need a health check".into());
    }
    let parked = |candidate: &Candidate| {
        let agent = &job.agents[&candidate.pod];
        match agent.workers {
            LiveWorkers::Parked(parked) if agent.was_in(job.rounds.latest()) => Some(parked),
            _ => None,
        }
    };
    let mut ready = candidates.list(None, now);
    ready.retain(|candidate| !lost.contains(&candidate.pod));
    let steps = Vec::from_iter(ready.iter().filter_map(parked).map(|parked| parked.between_steps));
    let is_between_steps = steps.iter().all(|step| step.is_some() && *step == steps[0]);
    let is_joiner = |candidate: &Candidate| job.agents[&candidate.pod].workers == LiveWorkers::Ready;
    ready.retain(|candidate| parked(candidate).is_some() || (is_between_steps && is_joiner(candidate)));

    match choose(ready, &candidates.bounds()) {
        Ok(members) if members.iter().any(|member| parked(member).is_some()) => Ok(members),
        Err(shortfall) if !steps.is_empty() => {
            Err(format!("the job needs {} pods, and the workers of {} were left", shortfall.needed, steps.len()))
        }
        _ => Err("no pod's workers were left, as when a fault meets a collective outside a step's batches".into()),
    }
}

fn obstacle_to_parking(candidates: Candidates<'_>, round: &ActiveRound, now: Instant) -> Option<String> {
    let support = round.seats.taken().filter_map(|seat| seat.work.in_place.as_ref()).max()?;
    let takes_an_idle_pod = || {
        let members = choose(candidates.list(Some(round), now), &candidates.bounds()).unwrap_or_default();
        let mut agents = members.iter().map(|member| &candidates.job.agents[&member.pod]);
        agents.any(|agent| round.seats.of(agent).is_none() && agent.workers != LiveWorkers::Ready)
    };
    match (support, &round.phase) {
        (InPlaceSupport::Refused(why), _) => Some(why.clone()),
        (_, Phase::Stopping { reason: StopReason::Hung(_), .. }) => Some("the workers hung".into()),
        _ if let Some(why) = obstacle_in_the_job(candidates, round) => Some(why.into()),
        (_, Phase::Stopping { reason: StopReason::Planned(Cause::Resize { .. }), .. }) if takes_an_idle_pod() => {
            Some(match support {
                InPlaceSupport::SurvivorsOnly(why) => why.clone(),
                _ => "a new pod's workers did not get as far as the Loop: its log says why".into(),
            })
        }
        _ => None,
    }
}

fn obstacle_in_the_job(candidates: Candidates<'_>, round: &ActiveRound) -> Option<&'static str> {
    if candidates.strategies.in_force().is_some() {
        Some("the job has a strategy, which is fitted to each size anew")
    } else if round.seats.taken().any(|seat| candidates.job.is_superseded(&seat.pod)) {
        Some("the pods' spec has changed")
    } else {
        None
    }
}

fn obstacle_after_parking(round: &ActiveRound) -> Option<String> {
    let seats = &round.seats;
    let refusal = seats.taken().find_map(|seat| match &seat.work.outcome {
        Some(Outcome::NeedsRestart(why)) => Some(why.clone()),
        _ => None,
    });
    let are_all_parked = !seats.has_vacancies() && seats.taken().all(|seat| seat.state() == SeatState::Parked);
    if refusal.is_some() {
        refusal
    } else if seats.has_any_succeeded() {
        Some("some workers had already finished".into())
    } else if are_all_parked && round.planned_cause().is_none() {
        Some("a collective failed, and no pod was lost".into())
    } else {
        None
    }
}

fn may_train(job: &JobState, pod: &PodName, agent: &Agent) -> bool {
    job.stays(agent) && job.pool_and_index(pod, agent).is_some()
}
