//! Which pod has which task, and which tasks must restart when another one ends.

use std::{collections::BTreeMap, time::Duration};

use flexor_api::Role;

use super::agent::{Agent, GivenTask};
use crate::{LossReason, PodName, Stage, TaskId};

#[derive(Debug, Default)]
pub struct Tasks {
    pub agents: BTreeMap<PodName, Agent>,
    /// A pod keeps its seat from one run of its task to the next.
    pub seats: BTreeMap<TaskId, PodName>,
}

impl Tasks {
    pub fn agent(&self, id: TaskId) -> Option<&Agent> {
        self.agents.get(self.seats.get(&id)?)
    }

    pub fn given(&self, id: TaskId) -> Option<&GivenTask> {
        self.agent(id)?.given.as_ref()
    }

    pub fn seat_of(&self, pod: &PodName) -> Option<TaskId> {
        self.seats.iter().find_map(|(id, seated)| (seated == pod).then_some(*id))
    }

    pub fn is_chief(&self, pod: &PodName) -> bool {
        self.seats.get(&TaskId::CHIEF) == Some(pod)
    }

    /// `None` between rounds.
    pub fn chief_stage(&self) -> Option<Stage> {
        self.given(TaskId::CHIEF).map(|given| given.stage)
    }

    pub fn is_chief_running(&self) -> bool {
        self.chief_stage() == Some(Stage::Run)
    }

    /// For how long none of the tasks that train has done anything. `None` if there are none.
    pub fn quiet_time(&self) -> Option<Duration> {
        let training = self.seats.keys().filter(|id| id.role != Role::Evaluator);
        let running = training.filter_map(|&id| self.agent(id).filter(|agent| agent.given.is_some()));
        running.map(|agent| agent.task_report().map_or(Duration::ZERO, |report| report.quiet)).min()
    }

    /// Stops the chosen tasks. One that is already stopping keeps its grace period.
    pub fn stop(&mut self, is_chosen: impl Fn(TaskId) -> bool, planned: bool) {
        for (_, pod) in self.seats.iter().filter(|(id, _)| is_chosen(**id)) {
            if let Some(given) = self.agents.get_mut(pod).and_then(|agent| agent.given.as_mut())
                && given.stage == Stage::Run
            {
                given.stage = Stage::Stop { planned };
            }
        }
    }

    /// Stops the tasks that must restart because one of `role` has ended or is lost.
    ///
    /// gRPC waits for ever on a peer that has gone without closing its connections. And a chief that is only cut off
    /// must lose its variables, or it would go on saving them.
    pub fn stop_dependents(&mut self, role: Role, reason: LossReason) {
        let roles: &[Role] = match (role, reason) {
            (Role::Ps, LossReason::Closed) | (Role::Worker, LossReason::Silent(_)) => &[Role::Chief],
            (Role::Ps, LossReason::Silent(_)) => &[Role::Chief, Role::Worker],
            (Role::Chief, LossReason::Silent(_)) => &[Role::Ps],
            _ => &[],
        };
        self.stop(|id| roles.contains(&id.role), false);
    }
}
