//! When a job has succeeded or failed, and for which reason. This includes `activeDeadlineSeconds`.

use std::{collections::BTreeSet, time::Duration};

use flexor_api::{ConditionType, ElasticJobStatus, Phase};
use flexor_rendezvous::{Activity, AgentState, PodName, Round, View};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{actions::Actions, pass::Pass, spec_checks::SpecChecks, status::StatusRecorder};
use crate::pod::{PodState, PodView};

/// Follows the pods' commands after training has succeeded. A launcher may go on, for example with an upload.
#[derive(Debug, Default)]
pub struct Completion {
    /// Launchers that have trained, and were then seen running the rest of their command.
    finishing: BTreeSet<PodName>,
    /// How the command of a pod failed or was cut short after training, as of this pass.
    late_failure: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Succeeded,
    Failed { reason: &'static str, message: String },
}

impl Completion {
    pub fn observe(&mut self, pass: &Pass<'_>, view: &View) {
        if pass.is_suspended {
            *self = Self::default();
            return;
        }
        self.finishing.retain(|pod| has_finished_training(pod, view));
        self.late_failure = pass.pods.iter().filter(|pod| has_finished_training(&pod.name, view)).find_map(|pod| {
            let how = match &pod.state {
                PodState::Succeeded => return None,
                PodState::Failed(failure) if !pod.deleting => &failure.how,
                PodState::Running(_) if !pod.deleting => {
                    if pass.job.spec.replica_specs.get(&pod.pool).is_some_and(|pool| !pool.command_is_worker()) {
                        self.finishing.insert(pod.name.clone());
                    }
                    return None;
                }
                _ if self.finishing.contains(&pod.name) => "was stopped before its command had ended",
                _ => return None,
            };
            Some(format!("after training had succeeded, pod {} {how}", pod.name))
        });
    }

    /// Whether a launcher has gone past its training. A pod that fails from then on costs no restart.
    pub fn is_past_training(&self) -> bool {
        self.late_failure.is_some() || !self.finishing.is_empty()
    }

    /// How the job has ended, or `None` if it goes on. In that case, `actions` gets a wake-up for its deadline.
    pub fn outcome(
        &self,
        pass: &Pass<'_>,
        view: &View,
        status: &ElasticJobStatus,
        spec_checks: &SpecChecks,
        actions: &mut Actions,
    ) -> Option<Outcome> {
        let failed = |reason, message: &str| Some(Outcome::Failed { reason, message: message.into() });
        if let Activity::Failed(reason, why) = &view.activity {
            return failed(reason, why);
        }
        // A bad edit does not fail a job that has trained, since the user can still correct it.
        if view.round == Round(0) && !pass.is_suspended {
            if let Some(why) = spec_checks.strategy_refusal() {
                return failed("StrategyRefused", why);
            }
            if let Some(why) = &spec_checks.path_problem {
                return failed("CheckpointPathRefused", why);
            }
        }
        if let Some(why) = &self.late_failure {
            return failed("CommandFailed", why);
        }
        if has_lost_last_snapshot(pass.pods, view) {
            let why = "training succeeded, but its pods were stopped before the last snapshot was in storage";
            return failed("SnapshotLost", why);
        }
        if pass.has_succeeded && !is_any_pod_finishing(pass.pods, view) {
            return Some(Outcome::Succeeded);
        }
        let seconds = pass.job.spec.active_deadline_seconds?;
        if actions.is_due(status.start_time.as_ref(), Duration::from_secs(seconds.into()), pass.now) {
            let why = format!("the job ran for longer than its activeDeadlineSeconds of {seconds}");
            return failed("DeadlineExceeded", &why);
        }
        None
    }
}

/// Ends the job in its status.
pub fn record(recorder: &mut StatusRecorder, outcome: Outcome) {
    let (phase, kind, reason, message) = match outcome {
        Outcome::Succeeded => {
            (Phase::Succeeded, ConditionType::Succeeded, "Succeeded", "training has succeeded".into())
        }
        Outcome::Failed { reason, message } => (Phase::Failed, ConditionType::Failed, reason, message),
    };
    recorder.status.phase = phase;
    recorder.status.completion_time = Some(Time(recorder.now.wall));
    recorder.set(kind, Some(true), reason, &message);
    recorder.set(ConditionType::Running, Some(false), &format!("{phase:?}"), "the job has ended");
    recorder.clear(ConditionType::Resizing);
    recorder.clear(ConditionType::Stalled);
    recorder.clear(ConditionType::Straggling);
    recorder.event(phase == Phase::Failed, reason, message);
}

/// Whether training is over, so that no pod needs to be replaced.
pub fn has_trained(pass: &Pass<'_>, view: &View) -> bool {
    pass.has_succeeded || (view.activity == Activity::Trained && is_any_pod_finishing(pass.pods, view))
}

fn has_finished_training(pod: &PodName, view: &View) -> bool {
    view.pods.get(pod) == Some(&AgentState::Finished { trained: true })
}

/// Whether all the pods that finished training have gone without storing its result.
fn has_lost_last_snapshot(pods: &[PodView], view: &View) -> bool {
    let has_stored = |pod: &PodView| pod.state == PodState::Succeeded && has_finished_training(&pod.name, view);
    view.is_end_unstored && !is_any_pod_finishing(pods, view) && !pods.iter().any(has_stored)
}

/// Whether a pod that took part in training is still storing its result, or running the rest of its command.
fn is_any_pod_finishing(pods: &[PodView], view: &View) -> bool {
    if view.is_end_unstored && pods.iter().any(|pod| !pod.state.has_ended() && view.storing.contains(&pod.name)) {
        return true;
    }
    // A coordinator that started after training ended does not know which pods took part. Then any running pod counts.
    let is_finished = |agent: &AgentState| matches!(agent, AgentState::Finished { .. });
    let knows_which = view.pods.values().any(is_finished);
    pods.iter().filter(|pod| pod.is_alive()).any(|pod| {
        view.pods.get(&pod.name).map_or(!knows_which && matches!(pod.state, PodState::Running(_)), is_finished)
    })
}
