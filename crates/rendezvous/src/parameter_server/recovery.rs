//! What is done about tasks that end, and which failures are charged.

use std::time::{Duration, Instant};

use flexor_api::Role;

use super::{failure_history::FailureHistory, job_state::JobState};
use crate::{
    Activity, Cause, ContainerFailure, Failure, LossReason, Outcome, PodName, Remedy, TaskId, remedy::Circumstances,
};

/// How long a task that keeps failing waits for its next start.
const BACKOFF: Duration = Duration::from_secs(1);
/// The same for an evaluator, which is never charged and so may fail for ever.
const EVALUATOR_BACKOFF: Duration = Duration::from_secs(60);
/// A job that has been quiet for this long is not training.
const MAX_QUIET_TIME: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Recovery {
    history: FailureHistory,
}

impl Recovery {
    /// The servers come first, since the chief's failure may be only an effect of one of theirs.
    pub fn handle_ended_tasks(&mut self, job: &mut JobState, now: Instant) {
        for (id, pod) in job.tasks.seats.clone() {
            if !job.has_ended() {
                self.handle_outcome(job, id, &pod, now);
            }
        }
        // This frees the pods that have lost their seat. The chief's outcome may still be waiting for the servers.
        let chief = job.tasks.seats.get(&TaskId::CHIEF);
        for (pod, agent) in &mut job.tasks.agents {
            if Some(pod) != chief && agent.outcome().is_some() {
                agent.given = None;
            }
        }
    }

    /// A failure that would be charged is ignored unless it `is_new_fault`.
    pub fn handle_pod_failure(
        &mut self,
        job: &mut JobState,
        pod: &PodName,
        failure: ContainerFailure,
        may_grow: bool,
        is_new_fault: bool,
    ) {
        let cause = Cause::PodFailed(pod.clone(), failure);
        let report = job.tasks.agents.get(pod).and_then(|agent| agent.report.as_ref());
        let is_evaluator = report.is_some_and(|report| report.task.id.role == Role::Evaluator);
        let remedy = choose_remedy(job, &cause, may_grow, is_evaluator);
        if (is_new_fault || !remedy.is_charged()) && !job.has_ended() {
            self.apply(job, cause, remedy);
        }
    }

    /// Charges the hang, and restarts all tasks but the evaluators.
    pub fn handle_hang(&mut self, job: &mut JobState, cause: Cause, now: Instant) {
        let remedy = choose_remedy(job, &cause, false, false);
        self.history.record_charge(job.finished_shards, now);
        self.apply(job, cause, remedy);
        job.tasks.stop(|id| id.role != Role::Evaluator, false);
    }

    pub fn reset_restarts_if_earned(&mut self, job: &mut JobState, now: Instant) {
        if job.tasks.is_chief_running() && job.tasks.quiet_time() < Some(MAX_QUIET_TIME) {
            self.history.record_training(now);
        } else {
            self.history.record_interruption();
        }
        if self.history.has_earned_a_reset(job.finished_shards, now) {
            job.restarts.reset();
        }
    }

    fn handle_outcome(&mut self, job: &mut JobState, id: TaskId, pod: &PodName, now: Instant) {
        let Some(agent) = job.tasks.agents.get(pod) else { return };
        let Some(outcome) = agent.outcome().cloned() else { return };
        let has_succeeded = outcome == Outcome::Succeeded;
        match outcome {
            Outcome::Succeeded if id == TaskId::CHIEF => job.activity = Activity::Trained,
            Outcome::Failed(failure) if agent.is_told_to_run() => {
                if id == TaskId::CHIEF && may_have_lost_a_server_by(job, agent.task_ended_at) {
                    return;
                }
                self.handle_failure(job, id, pod, failure, now);
            }
            _ => {}
        }
        if id.role == Role::Ps && !has_succeeded {
            job.tasks.stop_dependents(Role::Ps, LossReason::Closed);
        }
        if let Some(agent) = job.tasks.agents.get_mut(pod) {
            agent.given = None;
            agent.has_succeeded = has_succeeded;
        }
    }

    /// A worker's failure is charged only if it is a repeat, and an evaluator's never.
    fn handle_failure(&mut self, job: &mut JobState, id: TaskId, pod: &PodName, failure: Failure, now: Instant) {
        let is_repeat = self.history.record_failure(id, job.finished_shards, now);
        let started = job.tasks.given(id).map(|given| given.since);
        let is_free = self.history.shares_the_last_cause(started, now)
            || id.role == Role::Evaluator
            || (id.role == Role::Worker && !is_repeat);
        let cause = Cause::of_worker(pod.clone(), failure);
        let remedy = choose_remedy(job, &cause, job.roster.may_grow(pod), is_free);
        if remedy.is_charged() {
            self.history.record_charge(job.finished_shards, now);
        }
        if let Some(agent) = job.tasks.agents.get_mut(pod) {
            let backoff = if id.role == Role::Evaluator { EVALUATOR_BACKOFF } else { BACKOFF };
            agent.backs_off_until = is_repeat.then(|| now + backoff);
        }
        self.apply(job, cause, remedy);
    }

    /// Charges the restart, fails the job or dismisses the pod, as `remedy` says, and tells the owner.
    fn apply(&mut self, job: &mut JobState, cause: Cause, remedy: Remedy) {
        if job.restarts.charge(remedy) {
            self.history.record_interruption();
        }
        if let Some(failed) = remedy.job_failure(&cause, job.max_restarts()) {
            job.activity = failed;
        }
        if let Some(agent) = remedy.replaced_pod(&cause).and_then(|pod| job.tasks.agents.get_mut(pod)) {
            agent.dismissal = Some(cause.to_string());
            agent.is_departure_reported = true;
        }
        job.notify(cause, remedy);
    }
}

/// A failure that `is_free` is never charged, though a rule may still end the job for it.
fn choose_remedy(job: &JobState, cause: &Cause, may_grow: bool, is_free: bool) -> Remedy {
    let given = Circumstances { may_grow, ..Circumstances::new(&job.settings, &job.restarts, job.max_restarts()) };
    match Remedy::choose(cause, given) {
        Remedy::Restart | Remedy::FailExhausted if is_free => Remedy::Resume,
        remedy => remedy,
    }
}

/// Whether some server has sent no heartbeat since `time`.
fn may_have_lost_a_server_by(job: &JobState, time: Option<Instant>) -> bool {
    let mut servers = job.tasks.seats.keys().filter(|id| id.role == Role::Ps).filter_map(|&id| job.tasks.agent(id));
    servers.any(|server| Some(server.liveness.last_heartbeat()) <= time)
}
