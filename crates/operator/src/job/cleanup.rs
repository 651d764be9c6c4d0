//! After a job has ended: stops its pods once their snapshots are stored, and applies `ttlSecondsAfterFinished`.

use std::time::Duration;

use flexor_api::ConditionType;
use flexor_rendezvous::{Activity, Notice};

use super::{
    actions::Actions, annotations, checkpoints, coordinator::JobCoordinator, incidents, pass::Pass, safe_stop,
    status::StatusRecorder,
};
use crate::pod::PodState;

/// How long the commands of a failed job get to exit by themselves.
const EXIT_WAIT: Duration = Duration::from_secs(5);

pub fn clean_up(recorder: &mut StatusRecorder, pass: &Pass<'_>, coordinator: &JobCoordinator, actions: &mut Actions) {
    coordinator.halt();
    let (view, _, notices) = coordinator.host().observe();
    let is_storing = safe_stop::is_storing(pass, &view);
    if is_storing || recorder.status.condition(ConditionType::Storing).is_some() {
        checkpoints::record_state(recorder, &view.checkpoints, None);
        for warning in notices.into_iter().filter(|notice| matches!(notice, Notice::Warning(..))) {
            incidents::record_notice(recorder, warning, None);
        }
    }
    safe_stop::record(recorder, pass, &view);

    let may_stop = safe_stop::may_stop(pass, &view);
    let stoppable = pass.pods.iter().filter(|pod| !pod.deleting && may_stop(pod));
    if annotations::pending_retry(pass.job, &recorder.status).is_some() {
        actions.delete.extend(stoppable.map(|pod| pod.name.clone()));
        return;
    }
    let ended = recorder.status.completion_time.as_ref();
    let is_exiting = matches!(view.activity, Activity::Failed(..));
    for pod in stoppable.filter(|pod| pod.holds_resources) {
        match pod.state {
            // A pod may have connected, and even trained, before its kubelet reports it as running.
            PodState::Starting | PodState::Stuck(_) if !view.pods.contains_key(&pod.name) => {
                actions.delete.push(pod.name.clone())
            }
            PodState::Starting | PodState::Running(_) if is_exiting && !actions.is_due(ended, EXIT_WAIT, pass.now) => {}
            _ => actions.stop.push(pod.name.clone()),
        }
    }
    let time_to_live = pass.job.spec.ttl_seconds_after_finished.map(|seconds| Duration::from_secs(seconds.into()));
    actions.delete_job = !is_storing && time_to_live.is_some_and(|wait| actions.is_due(ended, wait, pass.now));
}
