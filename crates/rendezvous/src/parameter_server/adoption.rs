//! How a new coordinator takes on the tasks that an earlier one left running.

use std::time::Instant;

use super::{ParameterServerCoordinator, agent::GivenTask};
use crate::{Activity, LossReason, Outcome, PodName, Stage, TaskId, TaskReport, clock::Clock};

impl ParameterServerCoordinator {
    /// Lets `pod` go on with the task that an earlier coordinator gave it, unless another has had its seat since.
    pub(super) fn adopt(&mut self, pod: &PodName, TaskReport { task, outcome, .. }: &TaskReport, now: Instant) {
        let id = task.place;
        self.rounds.skip_past(task.round);
        let is_newest_in_seat = self.tasks.given(id).is_none_or(|other| other.task.round < task.round);
        let goes_on =
            self.takeover.waiting_since().is_some() && is_newest_in_seat && *outcome != Some(Outcome::Stopped);
        if goes_on {
            self.tasks.stop(|other| other == id, false);
            self.tasks.seats.insert(id, pod.clone());
            let mut others = self.tasks.seats.keys().filter_map(|&other| self.tasks.given(other));
            if others.all(|other| other.task.round <= task.round) {
                self.sizes = task.sizes;
            }
            if id == TaskId::CHIEF {
                self.rounds.record_start(task.round);
            }
        }
        let stage = if goes_on { Stage::Run } else { Stage::Stop { planned: false } };
        if let Some(agent) = self.tasks.agents.get_mut(pod) {
            agent.given = Some(GivenTask { task: *task, since: now, stage, addresses: None });
        }
    }

    /// Returns the job's activity while it waits for the pods of a round that may be running. Those that have not
    /// reconnected by the end of the wait count as silent.
    pub(super) fn continue_takeover(&mut self, clock: &mut Clock) -> Option<Activity> {
        let since = self.takeover.waiting_since()?;
        let wait = self.settings.reconnect_wait;
        let expects_more_pods = self.takeover.expects_more_pods(&self.roster, &self.tasks.agents);
        if expects_more_pods && self.tasks.agents.is_empty() {
            return Some(if clock.reached(since + wait) { Activity::Unreachable } else { Activity::Reconnecting });
        }
        let first_hello = *self.listening_since.get_or_insert(clock.now);
        if expects_more_pods && !clock.reached(first_hello + wait) {
            return Some(Activity::Reconnecting);
        }

        self.takeover.finish();
        let reason = if expects_more_pods { LossReason::Silent(wait) } else { LossReason::Closed };
        for id in self.vacant_seats() {
            self.tasks.stop_dependents(id.role, reason);
        }
        None
    }
}
