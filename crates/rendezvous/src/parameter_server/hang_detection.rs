//! Detects a job in which no task has done anything for the hang timeout.

use flexor_api::Role;

use super::job_state::JobState;
use crate::Cause;

/// The cause to report, if the job hangs.
pub fn find_hang(job: &JobState) -> Option<Cause> {
    let timeout = job.settings.hang_timeout;
    // A chief with no workers is only waiting for one.
    let has_workers = job.tasks.seats.keys().any(|id| id.role == Role::Worker);
    let should_be_busy = job.tasks.is_chief_running() && has_workers;
    if timeout.is_zero() || !should_be_busy || job.tasks.quiet_time() < Some(timeout) {
        return None;
    }
    Some(Cause::WorkerHung(None, format!("no task has done anything for {timeout:.0?} (see hangTimeout)")))
}
