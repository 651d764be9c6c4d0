//! Restarts a job in which no task has done anything for the hang timeout.

use std::time::Instant;

use flexor_api::Role;

use super::ParameterServerCoordinator;
use crate::Cause;

impl ParameterServerCoordinator {
    pub(super) fn restart_if_hung(&mut self, now: Instant) {
        let timeout = self.settings.hang_timeout;
        // A chief with no workers is only waiting for one.
        let has_workers = self.tasks.seats.keys().any(|id| id.role == Role::Worker);
        let should_be_busy = self.tasks.is_chief_running() && has_workers;
        if timeout.is_zero() || !should_be_busy || self.tasks.quiet_time() < Some(timeout) {
            return;
        }
        let cause = Cause::WorkerHung(None, format!("no task has done anything for {timeout:.0?} (see hangTimeout)"));
        let remedy = self.choose_remedy(&cause, false, false);
        self.history.record_charge(self.shards, now);
        self.apply(cause, remedy);
        self.tasks.stop(|id| id.role != Role::Evaluator, false);
    }
}
