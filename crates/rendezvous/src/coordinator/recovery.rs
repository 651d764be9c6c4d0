//! Chooses the remedy for each incident, and carries out the coordinator's part of it.
//!
//! The owner has the pods and nodes, and does its part when it gets the notice.

use std::time::{Duration, Instant};

use super::{
    agent::Health,
    failure_history::FailureHistory,
    job_state::JobState,
    round::{ActiveRound, Phase},
};
use crate::{
    Cause, ContainerFailure, Notice, PodName, Progress, Remedy, Round, Step, clock::Clock, remedy::Circumstances,
};

/// Before a failure ends the job, a lost pod that would explain the failure gets this long to be noticed.
const FATAL_FAILURE_DELAY: Duration = Duration::from_millis(500);

#[derive(Debug, Default)]
pub struct Recovery {
    history: FailureHistory,
    /// The latest round in which a failure was charged. One fault may end many pods, and is charged only once.
    charged_round: Option<Round>,
    /// The latest round in which a free restart was counted, for the same reason.
    free_round: Option<Round>,
}

/// What a health check or the watch for stragglers has found. Neither ends a round.
#[derive(Debug)]
pub enum Finding {
    /// A pod is at fault, and is to be replaced.
    Incident(Cause),
    /// An event's reason and its message.
    Warning(&'static str, String),
}

impl Recovery {
    /// Chooses the remedy for a round that has ended, and remembers the failure. `None` means: ask again later.
    pub fn decide(&mut self, job: &JobState, round: &ActiveRound, cause: &Cause, clock: &mut Clock) -> Option<Remedy> {
        let Phase::Stopping { since, .. } = round.phase else { return None };
        let progress = &round.progress;
        if job.account.is_progress(progress) {
            self.history.forget_free_restarts();
        }
        let may_grow = job.roster.as_ref().zip(cause.pod()).is_some_and(|(roster, pod)| roster.may_grow(pod));
        let remedy = self.choose_remedy(job, cause, progress, may_grow);
        let is_fatal = remedy.is_charged() && remedy != Remedy::Restart;
        if is_fatal && !clock.reached(since + FATAL_FAILURE_DELAY) {
            return None;
        }

        let has_saved = progress.saved_steps > Some(Step(0));
        self.history.record(cause, job.account.step(progress), has_saved, clock.now);
        if self.history.count_free_restart(cause, remedy, &job.settings.rules) {
            self.free_round = Some(round.number());
            self.history.delay_free_restart(clock.now);
        }
        Some(remedy)
    }

    /// Charges the restart, fails the job or dismisses the pod, as `remedy` says. Returns the notice for the owner.
    pub fn apply(
        &mut self,
        job: &mut JobState,
        round: Round,
        cause: Cause,
        remedy: Remedy,
        progress: &Progress,
    ) -> Notice {
        if job.restarts.charge(remedy) {
            job.account.record_charge();
            self.charged_round = self.charged_round.max(Some(round));
        }
        if let Some(failed) = remedy.job_failure(&cause, job.max_restarts()) {
            job.activity = failed;
        }
        if let Some(agent) = remedy.replaced_pod(&cause).and_then(|pod| job.agents.get_mut(pod)) {
            agent.health = Health::Dismissed(cause.to_string());
        }
        Notice::Interrupted { round, cause, remedy, lost_steps: progress.unsaved_steps() }
    }

    /// Applies the remedy if `finding` is an incident. Returns the notice for the owner.
    pub fn report(&mut self, job: &mut JobState, finding: Finding) -> Notice {
        match finding {
            Finding::Warning(reason, message) => Notice::Warning(reason, message),
            Finding::Incident(cause) => {
                let progress = Progress::default();
                let remedy = self.choose_remedy(job, &cause, &progress, false);
                self.apply(job, job.rounds.latest(), cause, remedy, &progress)
            }
        }
    }

    /// A job is charged once for each round in which pods fail. A pod that fails before it has had a seat is charged
    /// only if that `is_new_fault`, and no round is running without it.
    pub fn handle_pod_failure(
        &mut self,
        job: &mut JobState,
        running: Option<&ActiveRound>,
        pod: &PodName,
        failure: ContainerFailure,
        may_grow: bool,
        is_new_fault: bool,
    ) -> Option<Notice> {
        let seat = job.agents.get(pod).and_then(|agent| agent.last_seat);
        let round = seat.map_or(job.rounds.latest(), |seat| seat.round);
        let is_charged = match seat {
            Some(_) => self.charged_round < Some(round),
            None => is_new_fault && running.is_none(),
        };
        if running.is_some_and(|running| job.account.is_progress(&running.progress)) {
            self.history.forget_free_restarts();
        }

        let cause = Cause::PodFailed(pod.clone(), failure);
        let progress = Progress::default();
        let remedy = self.choose_remedy(job, &cause, &progress, may_grow);
        let is_counted = is_charged && (seat.is_none() || self.free_round < Some(round));
        if is_counted && self.history.count_free_restart(&cause, remedy, &job.settings.rules) {
            self.free_round = Some(round);
        }
        // These remedies only count the fault. The others concern this pod, or come from a rule, and always apply.
        let only_counts = matches!(remedy, Remedy::Restart | Remedy::FailExhausted | Remedy::FailNoProgress);
        let applies = (is_charged || !only_counts) && !job.has_failed();
        applies.then(|| self.apply(job, round, cause, remedy, &progress))
    }

    /// The earliest time for the next round, if failures have made the job back off.
    pub fn resume_at(&self, job: &JobState) -> Option<Instant> {
        let after_crash_loop = self.history.crash_loop_resumes_at().filter(|_| job.settings.max_repeats.is_some());
        after_crash_loop.max(self.history.free_restart_at())
    }

    fn choose_remedy(&self, job: &JobState, cause: &Cause, progress: &Progress, may_grow: bool) -> Remedy {
        let given = Circumstances {
            has_stepped: job.account.has_stepped(),
            may_grow,
            repeats: self.history.repeats(cause, job.account.step(progress)),
            max_repeats: job.settings.max_repeats,
            free_restarts: self.history.free_restarts(),
            ..Circumstances::new(&job.settings, &job.restarts, job.max_restarts())
        };
        Remedy::choose(cause, given)
    }
}
