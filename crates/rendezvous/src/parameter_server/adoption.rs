//! How a new coordinator takes on the tasks that an earlier one left running.

use std::time::Instant;

use super::{agent::GivenTask, heartbeat_loss::LossDetector, job_state::JobState};
use crate::{Activity, LossReason, Outcome, PodName, Stage, TaskId, TaskReport, clock::Clock};

/// Lets `pod` go on with the task that an earlier coordinator gave it, unless another has had its seat since.
pub fn adopt(job: &mut JobState, pod: &PodName, TaskReport { task, outcome, .. }: &TaskReport, now: Instant) {
    let id = task.id;
    job.rounds.skip_past(task.round);
    let is_newest_in_seat = job.tasks.given(id).is_none_or(|other| other.task.round < task.round);
    let goes_on = job.takeover.waiting_since().is_some() && is_newest_in_seat && *outcome != Some(Outcome::Stopped);
    if goes_on {
        job.tasks.stop(|other| other == id, false);
        job.tasks.seats.insert(id, pod.clone());
        let mut others = job.tasks.seats.keys().filter_map(|&other| job.tasks.given(other));
        if others.all(|other| other.task.round <= task.round) {
            job.sizes = task.sizes;
        }
        if id == TaskId::CHIEF {
            job.rounds.record_start(task.round);
        }
    }
    let stage = if goes_on { Stage::Run } else { Stage::Stop { planned: false } };
    if let Some(agent) = job.tasks.agents.get_mut(pod) {
        agent.given = Some(GivenTask { task: *task, since: now, stage, addresses: None });
    }
}

/// Returns the job's activity while it waits for the pods of a round that may be running. Those that have not
/// reconnected by the end of the wait count as silent.
pub fn continue_takeover(job: &mut JobState, losses: &mut LossDetector, clock: &mut Clock) -> Option<Activity> {
    let since = job.takeover.waiting_since()?;
    let wait = job.settings.reconnect_wait;
    let expects_more_pods = job.takeover.expects_more_pods(&job.roster, &job.tasks.agents);
    if expects_more_pods && job.tasks.agents.is_empty() {
        return Some(if clock.reached(since + wait) { Activity::Unreachable } else { Activity::Reconnecting });
    }
    let first_hello = losses.start_listening(clock.now);
    if expects_more_pods && !clock.reached(first_hello + wait) {
        return Some(Activity::Reconnecting);
    }

    job.takeover.finish();
    let reason = if expects_more_pods { LossReason::Silent(wait) } else { LossReason::Closed };
    for id in job.vacant_seats() {
        job.tasks.stop_dependents(id.role, reason);
    }
    None
}
