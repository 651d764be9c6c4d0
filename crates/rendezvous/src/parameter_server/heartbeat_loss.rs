//! When a pod whose heartbeats have stopped, or whose connection has closed, is given up for lost.

use std::time::Instant;

use flexor_api::Role;

use super::{agent::Agent, job_state::JobState};
use crate::{Cause, LossReason, PodName, PodPhase, Remedy, TaskId, clock::Clock, liveness::FORGET_AFTER};

#[derive(Debug, Default)]
pub struct LossDetector {
    /// Since when some seated pod has responded without a break. While none does, the fault may be the coordinator's.
    listening_since: Option<Instant>,
}

impl LossDetector {
    /// Counts silence from `now`, unless it is counted already. Returns the time from which it is counted.
    pub fn start_listening(&mut self, now: Instant) -> Instant {
        *self.listening_since.get_or_insert(now)
    }

    /// Whether the job has seated pods, and none of them responds.
    pub fn is_unreachable(&self, job: &JobState) -> bool {
        self.listening_since.is_none() && !job.tasks.seats.is_empty()
    }

    /// Gives up the pods that are lost, and forgets those that are long gone.
    pub fn find_lost_pods(&mut self, job: &mut JobState, clock: &mut Clock) {
        let now = clock.now;
        for agent in job.tasks.agents.values_mut() {
            agent.liveness.check_overdue(&job.settings, clock);
        }
        // In a partition, pods time out one after another. So only a recent heartbeat shows that the network works.
        let is_responsive =
            |pod| job.tasks.agents.get(pod).is_some_and(|agent| agent.liveness.is_responsive(&job.settings, now));
        let is_listening = job.tasks.seats.values().any(is_responsive) || job.tasks.seats.is_empty();
        self.listening_since = is_listening.then(|| self.listening_since.unwrap_or(now));

        let lost = job.tasks.agents.iter().filter(|(pod, agent)| self.is_newly_lost(job, pod, agent, clock));
        for pod in Vec::from_iter(lost.map(|(pod, _)| pod.clone())) {
            give_up(job, &pod, now);
        }
        job.tasks.agents.retain(|pod, agent| {
            job.roster.pods.contains_key(pod)
                || agent.liveness.lost_since().is_none_or(|since| !clock.reached(since + FORGET_AFTER))
        });
    }

    fn is_newly_lost(&self, job: &JobState, pod: &PodName, agent: &Agent, clock: &mut Clock) -> bool {
        let liveness = &agent.liveness;
        if liveness.is_lost() || (liveness.is_connected() && !liveness.is_overdue()) {
            return false;
        }
        if job.roster.phase(pod) == PodPhase::Leaving {
            return true;
        }
        let Some(listening_since) = self.listening_since else { return false };
        let mut silent_since = liveness.last_heartbeat().max(listening_since);
        // No shard is finished without the servers, so each one shows that they were alive.
        if let Some(last_shard) = job.last_shard_at
            && job.tasks.seat_of(pod).is_some_and(|id| id.role == Role::Ps)
        {
            silent_since = silent_since.max(last_shard);
        }
        clock.reached(silent_since + job.settings.heartbeat_timeout)
    }
}

fn give_up(job: &mut JobState, pod: &PodName, now: Instant) {
    let seat = job.tasks.seat_of(pod);
    job.tasks.stop(|id| Some(id) == seat, false); // In case it comes back.
    let Some(agent) = job.tasks.agents.get_mut(pod) else { return };
    agent.liveness.mark_lost(now);
    let Some(id) = seat else { return };

    // A chief that has only lost its connection to the coordinator would train on.
    let may_be_alive = id == TaskId::CHIEF && job.roster.phase(pod) != PodPhase::Leaving;
    let reason = if agent.liveness.is_overdue() || may_be_alive {
        LossReason::Silent(now - agent.liveness.last_heartbeat())
    } else {
        LossReason::Closed
    };
    // A pod that stops quickly says that it leaves and closes its connection between two decisions.
    let cause = if agent.is_leaving { Cause::PodLeft(pod.clone()) } else { Cause::PodLost(Some(pod.clone()), reason) };
    let is_planned = agent.is_leaving && job.roster.is_retiring(pod);
    if !agent.is_departure_reported && !is_planned && !job.roster.halted {
        job.notify(cause, Remedy::Resume);
    }
    job.tasks.seats.remove(&id);
    job.tasks.stop_dependents(id.role, reason);
}
