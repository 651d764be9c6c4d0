//! `spec.suspend`: the phase, the conditions and the start time of a job that is suspended or resumed.

use flexor_api::{ConditionType, Phase};
use flexor_rendezvous::View;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{pass::Pass, safe_stop, status::StatusRecorder};

pub fn record(recorder: &mut StatusRecorder, pass: &Pass<'_>, view: &View) {
    let was_suspended = recorder.status.phase == Phase::Suspended;
    if !pass.is_suspended {
        recorder.status.start_time.get_or_insert(Time(recorder.now.wall));
        if was_suspended {
            recorder.set(ConditionType::Suspended, Some(false), "Resumed", "the job was resumed");
            recorder.inform("Resumed", "the job was resumed");
        }
        return;
    }
    // The clock of `activeDeadlineSeconds` stops at once, even if the pods must first store a snapshot.
    recorder.status.start_time = None;
    if !was_suspended && safe_stop::is_storing(pass, view) {
        recorder.set(ConditionType::Running, Some(false), "Suspending", "the latest snapshot is being stored");
        return;
    }
    recorder.status.phase = Phase::Suspended;
    let message = "the job is suspended, so its pods stop";
    recorder.set(ConditionType::Running, Some(false), "Suspended", message);
    recorder.set(ConditionType::PodsReady, Some(false), "Suspended", message);
    recorder.clear(ConditionType::Resizing);
    if recorder.set(ConditionType::Suspended, Some(true), "Suspended", message) {
        recorder.inform("Suspended", message);
    }
}
