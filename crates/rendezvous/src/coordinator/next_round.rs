//! When the next round starts, and when it should replace a round that is still healthy.

use std::time::Instant;

use super::{
    agent::{Agent, Health},
    candidates::Candidates,
    in_place,
    job_state::JobState,
    layout,
    membership::{Bounds, Candidate, assign_seats, choose},
    planned_stop::Resize,
    retirement,
    round::ActiveRound,
    seat::{Seat, Seats},
};
use crate::{Activity, Round, SourcedStrategy, clock::Clock};

#[derive(Debug, Default)]
pub struct NextRound {
    /// Since when there have been enough pods for a new round, while others are awaited.
    gathering_since: Option<Instant>,
}

impl NextRound {
    /// The members of a round that can start new workers now, or why none can. `resume_at` is the end of any back-off.
    pub fn choose_members(
        &mut self,
        candidates: Candidates<'_>,
        resume_at: Option<Instant>,
        clock: &mut Clock,
    ) -> Result<Vec<Candidate>, Activity> {
        let job = candidates.job;
        if may_have_an_unseen_round(job, clock) {
            return Err(Activity::Reconnecting);
        }
        if job.account.ledger.finished_launches > 0 && job.agents.values().all(|agent| job.has_finished(agent)) {
            return Err(Activity::Trained);
        }
        if awaits_a_pod_at_fault(job, clock.now) || retirement::is_handing_over(job, None, clock.now) {
            return Err(Activity::Gathering);
        }
        if in_place::awaits_live_workers(job, clock.now) {
            return Err(Activity::Gathering);
        }
        if resume_at.is_some_and(|at| !clock.reached(at)) {
            return Err(Activity::BackingOff);
        }

        let bounds = candidates.bounds();
        let members = if candidates.strategies.blocks_new_rounds() {
            Err(Activity::StrategyRefused)
        } else {
            choose(candidates.list(None, clock.now), &bounds).map_err(Activity::Waiting)
        };
        let members = members.map_err(|obstacle| {
            self.gathering_since = None;
            refusal_of_a_new_job(candidates, &bounds).unwrap_or(obstacle)
        })?;

        // Survivors never wait for a replacement that they can do without.
        let is_recovery = members.iter().any(|member| job.agents[&member.pod].last_seat.is_some());
        let awaits_more_pods = !is_recovery && self.awaits_more_pods(candidates, &members, &bounds, None, clock);
        if awaits_more_pods || !job.rounds.is_next_reserved() {
            return Err(Activity::Gathering);
        }
        Ok(members)
    }

    /// Seats `members` in a new round.
    pub fn start(
        &mut self,
        job: &mut JobState,
        strategy: Option<&SourcedStrategy>,
        members: Vec<Candidate>,
        is_in_place: bool,
        now: Instant,
    ) -> ActiveRound {
        let number = job.rounds.next();
        let layout = layout::describe(job, strategy, &members);
        let pods = Vec::from_iter(members.into_iter().map(|member| member.pod));
        let assignments = assign_seats(job, number, &pods, is_in_place);
        let world_size = assignments[0].world_size;

        for (pod, assignment) in pods.iter().zip(&assignments) {
            let Some(agent) = job.agents.get_mut(pod) else { continue };
            agent.take_seat(assignment);
            // The new round will take snapshots that this release does not cover.
            if let Some(checkpoints) = &mut agent.report.checkpoints {
                checkpoints.release = None;
            }
        }
        job.rounds.record_start(number);
        job.takeover.finish();
        self.gathering_since = None;

        let seats = pods.into_iter().zip(assignments).map(|(pod, assignment)| Seat::new(pod, assignment));
        let mut round = ActiveRound::new(Seats::new(number, seats), world_size, now);
        round.layout = Some(layout.into());
        round
    }

    /// The round that should replace a healthy `round`, if there is one.
    pub fn resize(&mut self, candidates: Candidates<'_>, round: &ActiveRound, clock: &mut Clock) -> Option<Resize> {
        let Candidates { job, strategies, .. } = candidates;
        let seats = &round.seats;
        if round.planned_stop.forced_cause(seats).is_some() {
            return None;
        }
        if seats.has_vacancies() || seats.has_any_succeeded() {
            self.gathering_since = None;
            return None;
        }

        let bounds = candidates.bounds();
        let is_unchanged = |members: &[Candidate]| {
            members.len() as u32 == seats.count()
                && members.iter().all(|member| job.agents[&member.pod].was_in(round.number()))
                && !strategies.is_outdated(job, round)
        };
        let members = choose(candidates.list(Some(round), clock.now), &bounds).ok();
        let is_urgent = strategies.needs_another_size(job, round);
        let to = match members.filter(|members| !is_unchanged(members) && !strategies.blocks_new_rounds()) {
            Some(members) => {
                let to = members.len() as u32;
                let awaits_more_pods =
                    to > seats.count() && self.awaits_more_pods(candidates, &members, &bounds, Some(round), clock);
                // A resize that has begun is not called off for a pod that appears later.
                if awaits_more_pods && round.planned_stop.resize_to().is_none() {
                    return None;
                }
                to
            }
            // The round must end although no other can start yet. Newer pods may need its room.
            None if is_urgent || seats.taken().any(|seat| job.is_superseded(&seat.pod)) => seats.count(),
            None => {
                self.gathering_since = None;
                return None;
            }
        };
        Some(Resize { to, is_urgent })
    }

    /// Whether a round of `members` should wait a little longer for more. `round` is the one that it would replace.
    fn awaits_more_pods(
        &mut self,
        candidates: Candidates<'_>,
        members: &[Candidate],
        bounds: &Bounds,
        round: Option<&ActiveRound>,
        clock: &mut Clock,
    ) -> bool {
        let settings = &candidates.job.settings;
        let since = *self.gathering_since.get_or_insert(clock.now);
        let has_room = (members.len() as u32) < bounds.largest(members);
        has_room
            && ((candidates.are_more_coming(round, clock.now) && !clock.reached(since + settings.start_wait))
                || (round.is_none() && !clock.reached(since + settings.last_call)))
    }
}

/// Whether pods that have not yet reconnected to this new coordinator may be training.
fn may_have_an_unseen_round(job: &JobState, clock: &mut Clock) -> bool {
    let Some(since) = job.takeover.waiting_since() else { return false };
    let was_left_running = job.rounds.latest().0 > job.account.ledger.round;
    job.expects_more_pods() && (was_left_running || !clock.reached(since + job.settings.reconnect_wait))
}

/// Whether a suspect has yet to take its health check, or a dismissed pod has yet to leave. Until it has, it may hold
/// the only copy of its part of a snapshot.
fn awaits_a_pod_at_fault(job: &JobState, now: Instant) -> bool {
    let is_awaited = |agent: &Agent| match agent.health {
        Health::Suspect => true,
        Health::Dismissed(_) => agent.report.checkpoints.is_some(),
        Health::Untested | Health::Cleared => false,
    };
    job.agents.iter().any(|(pod, agent)| {
        is_awaited(agent) && job.is_responsive(agent, now) && job.pool_and_index(pod, agent).is_some()
    })
}

/// A job that has never trained fails if its strategy is refused. One that has trained waits for its user to fix it.
fn refusal_of_a_new_job(candidates: Candidates<'_>, bounds: &Bounds) -> Option<Activity> {
    let job = candidates.job;
    let min_pods: u32 = bounds.pools.iter().map(|(_, sizes)| sizes.start()).sum();
    let is_final = job.rounds.latest() == Round(0) && job.agents.len() as u32 >= min_pods;
    candidates.strategies.refusal().filter(|_| is_final).map(|why| Activity::Failed("StrategyRefused", why))
}
