//! What is done about tasks that end, and which failures are charged.

use std::time::{Duration, Instant};

use flexor_api::Role;

use super::ParameterServerCoordinator;
use crate::{
    Activity, Cause, Failure, LossReason, Notice, Outcome, PodName, Remedy, TaskId,
    remedy::{Circumstances, FreeRestarts},
    restart_budget::RestartBudget,
};

/// How long a task that keeps failing waits for its next start.
const BACKOFF: Duration = Duration::from_secs(1);
/// The same for an evaluator, which is never charged and so may fail for ever.
const EVALUATOR_BACKOFF: Duration = Duration::from_secs(60);
/// A job that has been quiet for this long is not training.
const MAX_QUIET_TIME: Duration = Duration::from_secs(60);

impl ParameterServerCoordinator {
    /// The servers come first, since the chief's failure may be only an effect of one of theirs.
    pub(super) fn handle_ended_tasks(&mut self, now: Instant) {
        for (id, pod) in self.tasks.seats.clone() {
            if !self.has_ended() {
                self.handle_outcome(id, &pod, now);
            }
        }
        // This frees the pods that have lost their seat. The chief's outcome may still be waiting for the servers.
        let chief = self.tasks.seats.get(&TaskId::CHIEF);
        for (pod, agent) in &mut self.tasks.agents {
            if Some(pod) != chief && agent.outcome().is_some() {
                agent.given = None;
            }
        }
    }

    pub(super) fn reset_restarts_if_earned(&mut self, now: Instant) {
        if self.tasks.is_chief_running() && self.tasks.quiet_time() < Some(MAX_QUIET_TIME) {
            self.history.record_training(now);
        } else {
            self.history.record_interruption();
        }
        if self.history.has_earned_a_reset(self.shards, now) {
            self.restarts.reset();
        }
    }

    /// A failure that `is_free` is never charged, though a rule may still end the job for it.
    pub(super) fn choose_remedy(&self, cause: &Cause, may_grow: bool, is_free: bool) -> Remedy {
        let max_restarts = self.max_restarts();
        let given = Circumstances {
            rules: &self.settings.rules,
            has_stepped: false,
            may_grow,
            has_restarts_left: self.restarts.has_restarts_left(max_restarts),
            max_restarts,
            repeats: 0,
            max_repeats: None,
            free_restarts: FreeRestarts::default(),
        };
        match Remedy::choose(cause, given) {
            Remedy::Restart | Remedy::FailExhausted if is_free => Remedy::Resume,
            remedy => remedy,
        }
    }

    /// Charges the restart, fails the job or dismisses the pod, as `remedy` says, and tells the owner.
    pub(super) fn apply(&mut self, cause: Cause, remedy: Remedy) {
        if self.restarts.charge(remedy) {
            self.history.record_interruption();
        }
        if let Some(failed) = remedy.job_failure(&cause, self.max_restarts()) {
            self.activity = failed;
        }
        if let Some(agent) = remedy.replaced_pod(&cause).and_then(|pod| self.tasks.agents.get_mut(pod)) {
            agent.dismissal = Some(cause.to_string());
            agent.is_departure_reported = true;
        }
        self.notices.push_back(Notice::TaskIncident { round: self.rounds.latest(), cause, remedy });
    }

    fn handle_outcome(&mut self, id: TaskId, pod: &PodName, now: Instant) {
        let Some(agent) = self.tasks.agents.get(pod) else { return };
        let Some(outcome) = agent.outcome().cloned() else { return };
        let has_succeeded = outcome == Outcome::Succeeded;
        match outcome {
            Outcome::Succeeded if id == TaskId::CHIEF => self.activity = Activity::Trained,
            Outcome::Failed(failure) if agent.is_told_to_run() => {
                if id == TaskId::CHIEF && self.may_have_lost_a_server_by(agent.task_ended_at) {
                    return;
                }
                self.handle_failure(id, pod, failure, now);
            }
            _ => {}
        }
        if id.role == Role::Ps && !has_succeeded {
            self.tasks.stop_dependents(Role::Ps, LossReason::Closed);
        }
        if let Some(agent) = self.tasks.agents.get_mut(pod) {
            agent.given = None;
            agent.has_succeeded = has_succeeded;
        }
    }

    /// A worker's failure is charged only if it is a repeat, and an evaluator's never.
    fn handle_failure(&mut self, id: TaskId, pod: &PodName, failure: Failure, now: Instant) {
        let is_repeat = self.history.record_failure(id, self.shards, now);
        let started = self.tasks.given(id).map(|given| given.since);
        let is_free = self.history.shares_the_last_cause(started, now)
            || id.role == Role::Evaluator
            || (id.role == Role::Worker && !is_repeat);
        let cause = Cause::of_worker(pod.clone(), failure);
        let remedy = self.choose_remedy(&cause, self.roster.may_grow(pod), is_free);
        if remedy.is_charged() {
            self.history.record_charge(self.shards, now);
        }
        if let Some(agent) = self.tasks.agents.get_mut(pod) {
            let backoff = if id.role == Role::Evaluator { EVALUATOR_BACKOFF } else { BACKOFF };
            agent.backs_off_until = is_repeat.then(|| now + backoff);
        }
        self.apply(cause, remedy);
    }

    /// Whether some server has sent no heartbeat since `time`.
    fn may_have_lost_a_server_by(&self, time: Option<Instant>) -> bool {
        let mut servers =
            self.tasks.seats.keys().filter(|id| id.role == Role::Ps).filter_map(|&id| self.tasks.agent(id));
        servers.any(|server| Some(server.liveness.last_heartbeat()) <= time)
    }

    /// The agents of such a job have no launcher, and so no flags.
    fn max_restarts(&self) -> u32 {
        RestartBudget::limit(&self.settings, [])
    }
}
