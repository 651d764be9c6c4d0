//! When a pod whose heartbeats have stopped, or whose connection has closed, is given up for lost.
//!
//! Two signs that agree act at once, such as a closed connection and a failed collective. Silence alone must last for
//! the heartbeat timeout, and does not count while steps advance or while no other pod responds either.
//!
//! Where the others can go on in place, leaving a pod out costs little and can be undone, so [`QUICK_TIMEOUT`] is enough.
//! Heartbeats come from a thread of the agent's, so no slow step or evaluation delays them.

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use super::{
    job_state::JobState,
    membership::{Bounds, Candidate, choose},
    seat::{Seat, Seats},
};
use crate::{HEARTBEATS_PER_TIMEOUT, LossReason, PodName, PodPhase, Settings, clock::Clock, liveness::FORGET_AFTER};

/// How long the pods of a healthy round get to find a new operator. They may first try to connect to the dead one.
pub const FAILOVER_WAIT: Duration = Duration::from_secs(30);

/// The silence after which a pod is left out, if the others can go on in place.
pub const QUICK_TIMEOUT: Duration = Duration::from_secs(1);
/// A longer gap between the heartbeats of all pods shows that the coordinator, or their machine, was held up.
const MAX_STEADY_GAP: Duration = Duration::from_millis(500);

/// Finds the lost seats of one round.
#[derive(Debug)]
pub struct LossDetector {
    /// Silence counts from here at the earliest. While no pod responded, the fault may have been the coordinator's.
    listening_since: Instant,
    /// The latest span in which heartbeats from the round's pods have come steadily.
    steady: RangeInclusive<Instant>,
}

/// Whether a round's steps say anything about its pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    /// Each step shows that all its pods are alive.
    Training { last_step: Option<Instant>, step_time: Duration },
    /// The round is broken or stopping. That is a second sign against any pod whose connection has closed.
    Interrupted,
}

impl LossDetector {
    pub fn new(now: Instant) -> Self {
        Self { listening_since: now, steady: now..=now }
    }

    /// Restarts the timeout of all pods if this heartbeat ends a total silence. Call it before the agent records it.
    pub fn record_heartbeat(&mut self, job: &JobState, seats: &Seats, pod: &PodName, now: Instant) {
        let is_seated = job.agents.get(pod).is_some_and(|agent| seats.of(agent).is_some());
        if (is_seated || !job.has_a_responsive_agent(now)) && !has_a_responsive_seat(job, seats, now) {
            self.listening_since = now;
        }
        if is_seated {
            let is_steady = now <= *self.steady.end() + MAX_STEADY_GAP;
            self.steady = if is_steady { *self.steady.start() } else { now }..=now;
        }
    }

    /// Marks the seats whose pods are lost, and notes those whose pods are leaving.
    pub fn find_lost_seats(&self, job: &JobState, seats: &mut Seats, pace: Pace, clock: &mut Clock) {
        let settings = &job.settings;
        let timeout = settings.heartbeat_timeout;
        let is_interrupted = pace == Pace::Interrupted;
        // A round that is wholly silent may be training behind a partition. Only the roster can give its pods up.
        // With no roster, the agent that hosts the coordinator responds unless the whole job has been stopped.
        let can_judge = match job.roster {
            Some(_) => has_a_responsive_seat(job, seats, clock.now),
            None => job.has_a_responsive_agent(clock.now),
        };

        for seat in seats.taken_mut().filter(|seat| seat.lost.is_none()) {
            let agent = &job.agents[&seat.pod];
            let last_heartbeat = agent.liveness.last_heartbeat();
            let is_deleted = job.roster.as_ref().is_some_and(|roster| roster.phase(&seat.pod) == PodPhase::Leaving);
            seat.is_agent_leaving |= agent.report.leaving;
            seat.is_being_deleted = is_deleted && job.is_responsive(agent, clock.now);

            let is_silent = if is_deleted {
                agent.liveness.is_silent_for(timeout, clock)
            } else {
                can_judge && clock.reached(pace.extend(last_heartbeat.max(self.listening_since) + timeout, settings))
            };
            let has_a_second_sign = is_deleted || seat.is_agent_leaving || (is_interrupted && can_judge);
            if !agent.liveness.is_connected() && has_a_second_sign {
                seat.lost = Some(LossReason::Closed);
            } else if is_silent {
                seat.lost = Some(LossReason::Silent(clock.now - last_heartbeat));
            }
        }

        self.find_dispensable_silent_seats(job, seats, pace, clock.now);

        if seats.has_vacancies() {
            let may_reconnect = job.expects_more_pods();
            let are_gone = job.roster.is_some() && !may_reconnect;
            let wait = match pace {
                Pace::Interrupted => settings.reconnect_wait,
                Pace::Training { .. } if may_reconnect => timeout.max(FAILOVER_WAIT),
                Pace::Training { .. } => timeout,
            };
            let deadline = pace.extend(self.listening_since + wait, settings);
            seats.are_vacancies_lost |= (can_judge || are_gone) && clock.reached(deadline);
        }
    }

    /// Silence is measured by the other pods' heartbeats, and not by the clock, so it needs no timer.
    fn find_dispensable_silent_seats(&self, job: &JobState, seats: &mut Seats, pace: Pace, now: Instant) {
        let last_step = match pace {
            Pace::Training { last_step, .. } => last_step,
            Pace::Interrupted => None,
        };
        let since = last_step.map_or(*self.steady.start(), |step| step.max(*self.steady.start()));
        let last_heartbeat = |seat: &Seat| job.agents[&seat.pod].liveness.last_heartbeat();
        let is_quick = |seat: &Seat| seat.lost.is_none() && seat.work.has_quick_heartbeats();
        let is_silent =
            |seat: &Seat| is_quick(seat) && last_heartbeat(seat).max(since) + QUICK_TIMEOUT <= *self.steady.end();
        if !seats.taken().any(is_silent) {
            return;
        }
        // Where a restart would follow, or the last snapshot is due, the pod is worth the usual wait.
        let left = seats.taken().filter(|seat| is_quick(seat) && !is_silent(seat));
        let left = Vec::from_iter(left.filter_map(|seat| Candidate::of(job, &seat.pod, &job.agents[&seat.pod])));
        if choose(left, &Bounds::of(job, None)).is_err() || seats.taken().any(|seat| job.is_superseded(&seat.pod)) {
            return;
        }
        for seat in seats.taken_mut().filter(|seat| is_silent(seat)) {
            seat.lost = Some(match job.agents[&seat.pod].liveness.is_connected() {
                true => LossReason::Silent(now - last_heartbeat(seat)),
                false => LossReason::Closed,
            });
        }
    }
}

/// Tells the owner, through the view, of the pods that have lost their seats and still do not respond.
pub fn mark_agents_of_lost_seats(job: &mut JobState, seats: &Seats, now: Instant) {
    for seat in seats.taken().filter(|seat| seat.lost.is_some()) {
        if let Some(agent) = job.agents.get_mut(&seat.pod)
            && !agent.liveness.is_responsive(&job.settings, now)
        {
            agent.liveness.mark_lost(now);
        }
    }
}

/// Of the agents that are not in the round, marks the silent ones as lost, and forgets those that are long gone.
pub fn review_idle_agents(job: &mut JobState, seats: Option<&Seats>, clock: &mut Clock) {
    job.agents.retain(|pod, agent| {
        if seats.is_some_and(|seats| agent.was_in(seats.round())) {
            return true;
        }
        if agent.liveness.is_silent_for(job.settings.heartbeat_timeout, clock) {
            agent.liveness.mark_lost(clock.now);
        }
        agent.liveness.is_connected()
            || job.roster.as_ref().is_some_and(|roster| roster.pods.contains_key(pod))
            // A seat looks its pod up, even if a new agent has since replaced the one that held it.
            || seats.is_some_and(|seats| seats.taken().any(|seat| seat.pod == *pod))
            || !agent.liveness.is_silent_for(FORGET_AFTER, clock)
    });
}

impl Pace {
    /// Puts `deadline` off for as long as steps advance, however slow they are.
    fn extend(self, deadline: Instant, settings: &Settings) -> Instant {
        let Self::Training { last_step: Some(last_step), step_time } = self else { return deadline };
        let timeout = settings.heartbeat_timeout;
        // A step is reported only with the next heartbeat.
        let next_step_is_overdue = last_step + timeout.max(step_time * 2 + timeout / HEARTBEATS_PER_TIMEOUT);
        deadline.max(next_step_is_overdue)
    }
}

fn has_a_responsive_seat(job: &JobState, seats: &Seats, now: Instant) -> bool {
    seats.taken().any(|seat| seat.lost.is_none() && job.is_responsive(&job.agents[&seat.pod], now))
}
