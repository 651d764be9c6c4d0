//! `flexor retry`: runs a failed job again.

use flexor_api::{ConditionType, ElasticJob, Phase};

use super::{annotations, status::StatusRecorder};
use crate::pod::{PodState, PodView};

/// Handles a pending request, and returns whether the job runs again.
///
/// The request waits until the failed job's pods are being deleted. One for a job that has not failed is dropped.
pub fn accept_request(recorder: &mut StatusRecorder, job: &ElasticJob, pods: &[PodView]) -> bool {
    let Some(request) = annotations::pending_retry(job, &recorder.status) else { return false };
    let has_failed = recorder.status.phase == Phase::Failed;
    if has_failed && pods.iter().any(|pod| !pod.deleting || pod.state == PodState::Succeeded) {
        return false;
    }
    recorder.status.last_retry = Some(request);
    if has_failed {
        clear_failure(recorder);
    }
    has_failed
}

/// The job keeps its history. Its restart budget and its deadline start over.
fn clear_failure(recorder: &mut StatusRecorder) {
    let status = &mut recorder.status;
    status.phase = Phase::Pending;
    status.start_time = None;
    status.completion_time = None;
    status.restarts = 0;
    status.ledger.round = status.round;
    status.ledger.calm_milliseconds = 0;
    status.ledger.finished_launches = 0;
    recorder.clear(ConditionType::Failed);
    recorder.inform("Retried", "the job runs again");
}
