//! The condition PodsReady: tells the user why pods are missing.

use flexor_api::ConditionType;
use flexor_rendezvous::{Activity, Settings, View};

use super::{pass::Pass, pod_set::PodSet, status::StatusRecorder};
use crate::pod::{PodProblem, PodState, PodView, ProblemKind};

/// Why the job is not ready, or `None` if it is.
///
/// `latest` is the latest failure to create or keep a pod. `yield_reason` is set while the job yields to another.
pub fn problem(
    pass: &Pass<'_>,
    pod_set: &PodSet<'_>,
    view: &View,
    latest: Option<&PodProblem>,
    yield_reason: Option<&str>,
) -> Option<PodProblem> {
    if let Some(why) = yield_reason {
        let message = format!("the job leaves the room to one that can start. It {why}");
        return Some(PodProblem::new(ProblemKind::Queued, message));
    }
    let wanted = pass.job.spec.replica_specs.values().map(|pool| pool.pods() as usize).sum();
    let absent = Vec::from_iter(pod_set.active.iter().filter(|pod| !view.pods.contains_key(&pod.name)));
    let joined = pod_set.active.len() - absent.len();
    if joined >= wanted {
        return latest.filter(|problem| problem.kind == ProblemKind::ServiceRefused).cloned();
    }
    let cause = absent.iter().find_map(|pod| why_not_joined(pod, pass, view)).or(latest.cloned());
    let cause = cause.unwrap_or(PodProblem::new(ProblemKind::Starting, "the others are starting"));
    Some(PodProblem { message: format!("{joined} of {wanted} pods have joined: {}", cause.message), ..cause })
}

pub fn record(recorder: &mut StatusRecorder, problem: Option<PodProblem>) {
    let Some(PodProblem { kind, message, .. }) = problem else {
        recorder.set(ConditionType::PodsReady, Some(true), "AllJoined", "every pod has joined");
        return;
    };
    let has_changed = recorder.set(ConditionType::PodsReady, Some(false), kind.reason(), &message);
    if has_changed && kind != ProblemKind::Starting {
        recorder.event(kind != ProblemKind::Queued, kind.reason(), message);
    }
}

/// `None` if the pod may only need more time.
fn why_not_joined(pod: &PodView, pass: &Pass<'_>, view: &View) -> Option<PodProblem> {
    let spec = &pass.job.spec;
    match &pod.state {
        PodState::Stuck(problem) => {
            Some(PodProblem { message: format!("pod {} {}", pod.name, problem.message), ..*problem })
        }
        PodState::Running(since)
            if view.activity != Activity::Reconnecting
                && since.duration_until(pass.now.wall).unsigned_abs() > Settings::from(spec).start_wait =>
        {
            let launcher_hint = "A launcher must call torchrun, dlrover-run or flexor run, and keep PYTHONPATH. If the \
                                 command is the worker itself, set `launch: worker`. ";
            let launcher_hint = if spec.is_parameter_server_job() { "" } else { launcher_hint };
            let message = format!(
                "pod {} is running, but its command has not joined. {launcher_hint}\
                 If its log shows it waiting for the coordinator, let it reach the operator's Service",
                pod.name
            );
            Some(PodProblem::new(ProblemKind::NotJoined, message))
        }
        _ => None,
    }
}
