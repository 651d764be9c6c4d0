//! Records what a running job is doing: its phase, round, steps and goodput, and whether it stalls or resizes.

use std::time::Instant;

use flexor_api::{ConditionType, ElasticJob, ElasticJobStatus, Phase};
use flexor_rendezvous::{Activity, Cause, JobProgress, View};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    pass::Now,
    status::{StatusRecorder, is_true, rounded},
};

pub fn record_steps(recorder: &mut StatusRecorder, view: &View, progress: &JobProgress) {
    recorder.set_while(ConditionType::Stalled, "NothingMoves", view.stall.as_deref());
    recorder.set_while(ConditionType::Straggling, "SlowRank", view.straggler.as_deref());
    let status = &mut recorder.status;
    status.round = view.round.0;
    status.restarts = view.restarts;
    status.ledger = view.ledger.clone();
    status.step = progress.shards.unwrap_or(status.step);

    let Some((first, last)) = progress.first_step.zip(progress.last_step) else { return };
    let first = status.first_step_time.get_or_insert(Time(wall_time(first, recorder.now))).0;
    let last = wall_time(last, recorder.now);
    let goodput = progress.kept.as_secs_f64() / last.duration_since(first).as_secs_f64();
    // Each reading of the two clocks shifts the ratio a little. Without a new step, that must not rewrite status.
    if status.step != progress.steps.0 && goodput.is_finite() {
        status.goodput = Some(rounded(goodput.clamp(0.0, 1.0)));
    }
    status.step = progress.steps.0;
}

/// The spec's `totalSteps` wins over what the script has `reported`.
pub fn record_total_steps(status: &mut ElasticJobStatus, job: &ElasticJob, reported: Option<u64>) {
    status.total_steps = job.spec.total_steps.or(reported).or(status.total_steps);
}

/// Sets the phase, and the conditions Running and Resizing, of a job that is neither suspended nor finished.
pub fn record_activity(recorder: &mut StatusRecorder, view: &View, lacks_successor: bool) {
    let round = view.round;
    let was_running = recorder.status.condition(ConditionType::Running).is_some_and(is_true);
    let (running, reason, message) = match &view.activity {
        // Keep what the previous coordinator reported, until the pods have reconnected to this one.
        Activity::Reconnecting if recorder.status.phase == Phase::Running && was_running => return,
        Activity::Reconnecting => (None, "Reconnecting", "waiting for running pods to find the operator".into()),
        Activity::Waiting(shortfall) => (Some(false), "WaitingForPods", shortfall.to_string()),
        Activity::Gathering => (Some(false), "WaitingForPods", "waiting briefly for pods that are on their way".into()),
        Activity::StrategyRefused => (Some(false), "StrategyRefused", "waiting for the strategy to be mended".into()),
        Activity::Checking => (Some(false), "Checking", "the pods are taking a health check".into()),
        Activity::BackingOff => (Some(false), "BackingOff", "rounds keep failing with no step saved".into()),
        Activity::Training { pods, world_size, .. } => {
            recorder.status.world_size = *world_size;
            (Some(true), "Training", format!("round {round} is running (pods: {pods}, workers: {world_size})"))
        }
        Activity::Unreachable => {
            let advice = "It may be training behind a partition, and is replaced once its pods are deleted";
            (None, "Unheard", format!("no pod of round {round} can be heard. {advice}"))
        }
        Activity::Stopping { planned: true } => (Some(true), "Resizing", format!("round {round} is stopping")),
        Activity::Stopping { planned: false } => (Some(false), "Recovering", format!("round {round} is stopping")),
        Activity::Trained | Activity::Failed(..) => (Some(true), "Finishing", "the workers have finished".into()),
    };
    recorder.status.phase = match (running, recorder.status.phase) {
        (Some(true), _) => Phase::Running,
        (_, Phase::Pending | Phase::Suspended) if !matches!(view.activity, Activity::Stopping { .. }) => Phase::Pending,
        _ => Phase::Recovering,
    };
    if recorder.set(ConditionType::Running, running, reason, &message) && view.activity == Activity::Unreachable {
        recorder.warn(reason, message);
    }
    record_resize(recorder, view, lacks_successor);
}

fn record_resize(recorder: &mut StatusRecorder, view: &View, lacks_successor: bool) {
    if lacks_successor {
        let why = "the edit waits, and the old pods stay: the job has no checkpoint.path, so only they have its \
                   state, and no new pod runs beside them to take it. Make room for one new pod, or undo the \
                   edit. To start again from step 0, delete the old pods";
        if recorder.set_while(ConditionType::Resizing, "WaitingForRoom", Some(why)) {
            recorder.warn("WaitingForRoom", why);
        }
        return;
    }
    let resize = match view.activity {
        Activity::Training { pods, resize_to: Some(to), .. } => {
            Some(format!("{} after the script's next save, or at resizeDeadline", Cause::Resize { from: pods, to }))
        }
        _ => None,
    };
    recorder.set_while(ConditionType::Resizing, "WaitingForSave", resize.as_deref());
}

fn wall_time(past: Instant, now: Now) -> Timestamp {
    now.wall.checked_sub(now.instant.saturating_duration_since(past)).unwrap_or(now.wall)
}
