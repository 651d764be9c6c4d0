//! Records the state of a job's checkpoints, and the answer to `flexor persist`.

use flexor_api::{ConditionType, PersistRecord};
use flexor_rendezvous::{Checkpoints, Persisted};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::status::StatusRecorder;

/// `path_problem` is the reason why stored checkpoints would be lost with the pods.
pub fn record_state(recorder: &mut StatusRecorder, checkpoints: &Checkpoints, path_problem: Option<&str>) {
    // The API server keeps only whole seconds.
    let time = |milliseconds: i64| Timestamp::from_second(milliseconds / 1000).ok().map(Time);
    let status = &mut recorder.status;
    status.stored_step = checkpoints.stored_step.or(status.stored_step);
    status.stored_time = checkpoints.stored_at_ms.and_then(time).or(status.stored_time.take());
    status.unstored_since = checkpoints.unstored_since_ms.and_then(time);

    let mut problems = checkpoints.problems.clone();
    problems.extend(path_problem.map(|why| ("NotDurable".into(), why.into())));
    let kind = problems.keys().next().map(String::as_str);
    let message = kind.map(|_| Vec::from_iter(problems.values().map(String::as_str)).join(". "));
    // The kind comes from a pod, and the API server refuses the whole status if a reason is not a single word.
    let reason = kind.filter(|kind| (1..64).contains(&kind.len()) && kind.bytes().all(|it| it.is_ascii_alphabetic()));
    if recorder.set_while(ConditionType::CheckpointsDegraded, reason.unwrap_or("Unknown"), message.as_deref()) {
        recorder.warn("CheckpointsDegraded", message.unwrap_or_default());
    }
}

pub fn record_persist_result(recorder: &mut StatusRecorder, checkpoints: &Checkpoints) {
    let Some(Persisted { request, result }) = checkpoints.persisted.clone() else { return };
    match &result {
        Ok(step) => recorder.inform("Persisted", format!("step {step} is in storage, as was asked")),
        Err(why) => recorder.warn("NotPersisted", format!("nothing was stored on request: {why}")),
    }
    recorder.status.last_persist = Some(PersistRecord { request, step: result.clone().ok(), error: result.err() });
}
