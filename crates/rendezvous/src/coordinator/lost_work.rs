//! Works out which steps a restart has lost, and which pods took snapshots with them.

use std::time::Instant;

use super::{job_state::JobState, round::ActiveRound};
use crate::{Cause, Outcome, PodName, Restart, Step};

/// The most pods that a notice names as having lost snapshots.
const MAX_LOST_PODS: usize = 16;

#[derive(Debug, Default)]
pub struct LostWork {
    /// The pods of the last closed round that took steps or snapshots.
    last_members: Vec<PodName>,
}

impl LostWork {
    /// Enters a round that was cut short in the account.
    pub fn close_round(&mut self, job: &mut JobState, round: &ActiveRound, cause: &Cause) {
        let progress = &round.progress;
        if may_have_loaded_unreported(round) {
            job.account.interrupt_unreported(round.number(), progress);
        } else {
            job.account.interrupt(round.number(), progress);
        }
        if progress.steps > Step(0) || progress.snapshot_step.is_some() {
            job.account.was_stop_planned = !cause.is_incident();
            self.last_members = round.seats.taken().map(|seat| seat.pod.clone()).collect();
        }
    }

    /// Corrects the account, once the pod with rank 0 has said what its round loaded and will load no more.
    pub fn count(&self, job: &mut JobState, round: &mut ActiveRound, now: Instant) -> Option<Restart> {
        let work = &round.seats.first().filter(|_| !round.is_accounted_for)?.work;
        let restored = work.restored?;
        // A round that is cut short before this may not have come to its last load. The next one counts the loss.
        let has_moved_on = work.progress.steps > Step(0)
            || work.progress.snapshot_step > restored.step
            || work.outcome == Some(Outcome::Succeeded);
        if !has_moved_on {
            return None;
        }

        let restart = job.account.restart(round.number(), restored, work.progress.resumed_at);
        round.progress.resumed_at = Some(restart.step);
        round.is_accounted_for = true;

        let is_gone = |pod: &&PodName| {
            job.agents.get(pod).is_none_or(|agent| agent.report.leaving || !job.is_responsive(agent, now))
        };
        let gone = self.last_members.iter().filter(|_| restart.has_lost_saves).filter(is_gone);
        let lost_pods = gone.take(MAX_LOST_PODS).cloned().collect();
        Some(Restart { lost_pods, ..restart })
    }
}

/// Whether `round` may have loaded a snapshot that the account does not know of. Only the pod with rank 0 can tell.
fn may_have_loaded_unreported(round: &ActiveRound) -> bool {
    !round.is_accounted_for
        && round.seats.first().is_none_or(|seat| seat.lost.is_some() || seat.work.restored.is_some())
}
