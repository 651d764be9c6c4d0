//! When a pod whose heartbeats have stopped, or whose connection has closed, is given up for lost.

use std::time::Instant;

use flexor_api::Role;

use super::{ParameterServerCoordinator, agent::Agent};
use crate::{Cause, LossReason, PodName, PodPhase, Remedy, TaskId, clock::Clock, liveness::FORGET_AFTER};

impl ParameterServerCoordinator {
    /// Gives up the pods that are lost, and forgets those that are long gone.
    pub(super) fn find_lost_pods(&mut self, clock: &mut Clock) {
        let now = clock.now;
        for agent in self.tasks.agents.values_mut() {
            agent.liveness.check_overdue(&self.settings, clock);
        }
        // In a partition, pods time out one after another. So only a recent heartbeat shows that the network works.
        let is_responsive =
            |pod| self.tasks.agents.get(pod).is_some_and(|agent| agent.liveness.is_responsive(&self.settings, now));
        let is_listening = self.tasks.seats.values().any(is_responsive) || self.tasks.seats.is_empty();
        self.listening_since = is_listening.then(|| self.listening_since.unwrap_or(now));

        let lost = self.tasks.agents.iter().filter(|(pod, agent)| self.is_newly_lost(pod, agent, clock));
        for pod in Vec::from_iter(lost.map(|(pod, _)| pod.clone())) {
            self.give_up(&pod, now);
        }
        self.tasks.agents.retain(|pod, agent| {
            self.roster.pods.contains_key(pod)
                || agent.liveness.lost_since().is_none_or(|since| !clock.reached(since + FORGET_AFTER))
        });
    }

    fn is_newly_lost(&self, pod: &PodName, agent: &Agent, clock: &mut Clock) -> bool {
        let liveness = &agent.liveness;
        if liveness.is_lost() || (liveness.is_connected() && !liveness.is_overdue()) {
            return false;
        }
        if self.roster.phase(pod) == PodPhase::Leaving {
            return true;
        }
        let Some(listening_since) = self.listening_since else { return false };
        let mut silent_since = liveness.last_heartbeat().max(listening_since);
        // No shard is finished without the servers, so each one shows that they were alive.
        if let Some(last_shard) = self.last_shard
            && self.tasks.seat_of(pod).is_some_and(|id| id.role == Role::Ps)
        {
            silent_since = silent_since.max(last_shard);
        }
        clock.reached(silent_since + self.settings.heartbeat_timeout)
    }

    fn give_up(&mut self, pod: &PodName, now: Instant) {
        let seat = self.tasks.seat_of(pod);
        self.tasks.stop(|id| Some(id) == seat, false); // In case it comes back.
        let Some(agent) = self.tasks.agents.get_mut(pod) else { return };
        agent.liveness.mark_lost(now);
        let Some(id) = seat else { return };

        // A chief that has only lost its connection to the coordinator would train on.
        let may_be_alive = id == TaskId::CHIEF && self.roster.phase(pod) != PodPhase::Leaving;
        let reason = if agent.liveness.is_overdue() || may_be_alive {
            LossReason::Silent(now - agent.liveness.last_heartbeat())
        } else {
            LossReason::Closed
        };
        if !agent.is_departure_reported && !self.roster.halted {
            self.apply(Cause::PodLost(Some(pod.clone()), reason), Remedy::Resume);
        }
        self.tasks.seats.remove(&id);
        self.tasks.stop_dependents(id.role, reason);
    }
}
