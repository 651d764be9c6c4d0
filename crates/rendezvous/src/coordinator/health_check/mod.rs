//! When pods get a health check, and what becomes of those that fail it.
//!
//! The agents run the check itself. [`trials`] decides who runs it with whom, and whose fault a failure is.

mod trials;

use std::{collections::BTreeSet, time::Instant};

use self::trials::{HealthCheck, Verdict};
use super::{
    agent::{Agent, Health},
    job_state::JobState,
    membership::assign_seats,
    recovery::Finding,
    round::{self, ActiveRound},
    straggler,
};
use crate::{Cause, FailureKind, HealthCheckResult, Order, PodName};

/// Runs one health check at a time, on the idle pods of one pool.
#[derive(Debug, Default)]
pub struct HealthChecks {
    running: Option<HealthCheck>,
    /// The pools in which a check has been passed and none failed since. A newcomer that fails alone there is at fault.
    passing_pools: BTreeSet<usize>,
}

impl HealthChecks {
    /// If an idle pod needs a check, begins one of all idle pods of its pool. The others are there for comparison.
    pub fn begin_if_needed(&mut self, job: &mut JobState, round: Option<&ActiveRound>, now: Instant) -> Vec<Finding> {
        if self.is_running() {
            return Vec::new();
        }
        let is_idle = |agent| job.is_ready(agent, now) && round::seat_of(round, agent).is_none();
        let idle = job.agents.iter().filter(|(_, agent)| is_idle(agent));
        let idle =
            Vec::from_iter(idle.filter_map(|(pod, agent)| Some((pod, agent, job.pool_and_index(pod, agent)?.0))));
        let Some(&(.., pool)) = idle.iter().find(|(_, agent, _)| agent.needs_a_health_check(&job.settings)) else {
            return Vec::new();
        };
        let pods = idle.into_iter().filter(|(.., theirs)| *theirs == pool).map(|(pod, ..)| pod.clone());
        self.running = Some(HealthCheck::new(pool, pods, self.passing_pools.contains(&pool)));
        self.advance(job, now)
    }

    /// Begins the next pass once the last is over. If no more are needed, ends the check and returns what it found.
    pub fn advance(&mut self, job: &mut JobState, now: Instant) -> Vec<Finding> {
        let Some(mut check) = self.running.take() else { return Vec::new() };
        let takes_part =
            |agent: &Agent| job.is_responsive(agent, now) && !agent.report.leaving && !job.has_finished(agent);
        check.retain(|pod| job.agents.get(pod).is_some_and(takes_part));
        let is_due = check.is_between_passes() && check.pods().all(|pod| job.agents[pod].report.offer.is_some());
        if !is_due || check.next_pass(|group| assign_seats(job, job.rounds.latest(), group, false)) {
            self.running = Some(check);
            return Vec::new();
        }
        self.conclude(job, &check)
    }

    pub fn record(&mut self, pod: &PodName, result: &HealthCheckResult) {
        if let Some(check) = &mut self.running {
            check.record(pod, result);
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn is_checking(&self, pod: &PodName) -> bool {
        self.running.as_ref().is_some_and(|check| check.has(pod))
    }

    /// `None` unless `pod` has a trial in the present pass.
    pub fn order_for(&self, pod: &PodName) -> Option<Order> {
        let (assignment, abandon) = self.running.as_ref()?.trial(pod)?;
        Some(Order::HealthCheck { assignment, abandon })
    }

    fn conclude(&mut self, job: &mut JobState, check: &HealthCheck) -> Vec<Finding> {
        if check.can_be_passed {
            self.passing_pools.insert(check.pool);
        }
        let mut findings = Vec::new();
        let mut unexplained = None;
        for (pod, verdict) in check.verdicts() {
            let Some(agent) = job.agents.get_mut(&pod) else { continue };
            agent.health = Health::Cleared;
            match verdict {
                Verdict::Good => {}
                Verdict::Faulty(why) => {
                    // The fault may be the job's own, such as a new image. Then the replacement must not be blamed too.
                    self.passing_pools.remove(&check.pool);
                    findings.push(Finding::Incident(Cause::CheckFailed(pod, why)));
                }
                Verdict::Slow(why) => {
                    let is_replaced = agent.excludes_stragglers(&job.settings);
                    findings.push(straggler::finding(Cause::Straggler(pod, why), is_replaced));
                }
                Verdict::Unclear(why) => unexplained = Some(why),
            }
        }
        if let Some(why) = unexplained {
            let message = format!("the health check failed, but no pod can be singled out, so all go on: {why}");
            findings.push(Finding::Warning("CheckInconclusive", message));
        }
        findings
    }
}

/// Has the pods of a round that ended for `cause` checked before the next, if a bad device or link could be behind it.
pub fn mark_suspects(job: &mut JobState, round: &ActiveRound, cause: &Cause) {
    let kind = cause.failure().map(|failure| failure.kind);
    let is_likely = matches!(kind, Some(FailureKind::Network | FailureKind::DeviceMissing));
    let is_possible =
        matches!(kind, Some(FailureKind::Timeout | FailureKind::PeerFailed)) || matches!(cause, Cause::WorkerHung(..));
    for seat in round.seats.taken() {
        if let Some(agent) = job.agents.get_mut(&seat.pod)
            && agent.health == Health::Cleared
            && (is_likely || (is_possible && agent.asks_for_health_checks(&job.settings)))
        {
            agent.health = Health::Suspect;
        }
    }
}
