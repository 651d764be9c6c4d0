//! Which pods could be in the next round, and which are still on their way.

use std::time::Instant;

use super::{
    agent::{Agent, LiveWorkers},
    health_check::HealthChecks,
    in_place,
    job_state::JobState,
    membership::{Bounds, Candidate},
    round::ActiveRound,
    strategy::Strategies,
};
use crate::{PodName, PodPhase};

/// The parts of the coordinator that decide who may be in a round, borrowed together.
#[derive(Clone, Copy, Debug)]
pub struct Candidates<'a> {
    pub job: &'a JobState,
    pub strategies: &'a Strategies,
    health_checks: &'a HealthChecks,
}

impl<'a> Candidates<'a> {
    pub fn new(job: &'a JobState, strategies: &'a Strategies, health_checks: &'a HealthChecks) -> Self {
        Self { job, strategies, health_checks }
    }

    pub fn bounds(self) -> Bounds {
        Bounds::of(self.job, self.strategies.in_force())
    }

    /// The pods that are ready, and those of `round` that stay.
    pub fn list(self, round: Option<&ActiveRound>, now: Instant) -> Vec<Candidate> {
        let job = self.job;
        let needs_joiners = round.is_some_and(|round| in_place::accepts_joiners(self, round));
        // A pod that comes too late for the Loop must not restart the code after it, such as an export.
        let is_closed = round.is_some_and(|round| round.seats.taken().any(|seat| seat.has_left_resizable_loop));
        let is_eligible = |pod, agent: &Agent| {
            let is_prepared = !needs_joiners || matches!(agent.workers, LiveWorkers::Ready | LiveWorkers::GaveUp);
            let is_ready =
                is_prepared && !is_closed && job.is_ready(agent, now) && !self.awaits_a_health_check(pod, agent);
            is_ready || (is_in(round, agent) && job.stays(agent))
        };
        let eligible = job.agents.iter().filter(|(pod, agent)| is_eligible(pod, agent));
        eligible.filter_map(|(pod, agent)| Candidate::of(job, pod, agent)).collect()
    }

    /// Whether some pod is not a candidate yet, but is expected to become one.
    pub fn are_more_coming(self, round: Option<&ActiveRound>, now: Instant) -> bool {
        let job = self.job;
        let is_warming = |pod: &PodName, agent: &Agent| {
            let is_unready = agent.report.offer.is_none() || self.awaits_a_health_check(pod, agent);
            let is_joining = !agent.report.leaving && !is_in(round, agent) && job.is_responsive(agent, now);
            // The pod of an agent that has finished may call torchrun again.
            job.has_finished(agent) || (is_unready && is_joining)
        };
        match &job.roster {
            Some(roster) => roster.pods.iter().any(|(pod, entry)| {
                matches!(entry.phase, PodPhase::Pending | PodPhase::Started)
                    && job.agents.get(pod).is_none_or(|agent| is_warming(pod, agent))
            }),
            None => job.agents.iter().any(|(pod, agent)| is_warming(pod, agent)),
        }
    }

    pub fn awaits_a_health_check(self, pod: &PodName, agent: &Agent) -> bool {
        agent.needs_a_health_check(&self.job.settings) || self.health_checks.is_checking(pod)
    }
}

fn is_in(round: Option<&ActiveRound>, agent: &Agent) -> bool {
    round.is_some_and(|round| agent.was_in(round.number()))
}
