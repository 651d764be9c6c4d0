//! Turns the coordinator's notices into events, and into the incidents, resumes and former pods in status.

use flexor_api::{FormerPod, Incident, MAX_FORMER_PODS, MAX_INCIDENTS, Resume, ResumeSource};
use flexor_rendezvous::{Cause, Notice, Restart};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    actions::Event,
    status::{MAX_MESSAGE_BYTES, StatusRecorder, rounded},
};
use crate::pod::PodView;

/// The kinds of stored incident that a later report about the same pod can add to.
#[derive(Clone, Copy, Debug, PartialEq)]
enum PodEnd {
    /// Its agent vanished.
    Lost,
    /// Its agent was told to stop.
    Left,
    /// Its container failed.
    Failed,
}

/// `node` is that of the pod which the notice blames.
pub fn record_notice(recorder: &mut StatusRecorder, notice: Notice, node: Option<String>) {
    let message = notice.to_string();
    match notice {
        Notice::Started { world_size, .. } => {
            recorder.status.world_size = world_size;
            recorder.inform("RoundStarted", message);
        }
        Notice::Warning(reason, _) => recorder.warn(reason, message),
        Notice::Interrupted { round, ref cause, remedy, .. } | Notice::TaskIncident { round, ref cause, remedy } => {
            let lost_steps = if let Notice::Interrupted { lost_steps, .. } = notice { lost_steps.0 } else { 0 };
            recorder.event(cause.is_incident(), cause.reason(), message);
            if cause.is_incident() {
                record_incident(recorder, cause, remedy.is_charged(), node, round.0, lost_steps);
            }
        }
        Notice::Restarted(restart) => record_restart(recorder, &restart, message),
        Notice::Resumed { after, downtime } => {
            for incident in recorder.status.incidents.iter_mut().filter(|incident| incident.round >= after.0) {
                incident.downtime_seconds.get_or_insert(rounded(downtime.as_secs_f64()));
            }
            recorder.push_event(Event { warning: false, reason: "TrainingResumed", message, downtime: Some(downtime) });
        }
    }
}

/// Records what Kubernetes reports about pods that have ended. That may arrive after their incident.
pub fn record_ended_pods(recorder: &mut StatusRecorder, pods: &[&PodView]) {
    for pod in pods {
        let Some(disruption) = &pod.details.disruption else { continue };
        let has_left = |incident: &&mut Incident| {
            PodEnd::of(incident) == Some(PodEnd::Left) && incident.pod.as_deref() == Some(pod.name.as_str())
        };
        if let Some(incident) = recorder.status.incidents.iter_mut().find(has_left) {
            let message = format!("pod {} {disruption}", pod.name);
            incident.reason = disruption.reason().into();
            incident.message = message.clone();
            recorder.warn(disruption.reason(), message);
        }
    }

    let former = &mut recorder.status.former_pods;
    former.extend(pods.iter().filter_map(|pod| {
        let (time, last_lines) = pod.details.last_output.clone()?;
        Some(FormerPod { name: pod.name.to_string(), node: pod.details.node.clone()?, time: Time(time), last_lines })
    }));
    former.sort_by(|one, other| (one.time.0, &one.name).cmp(&(other.time.0, &other.name)));
    former.dedup_by(|one, other| one.name == other.name);
    former.drain(..former.len().saturating_sub(MAX_FORMER_PODS));
}

impl PodEnd {
    /// Status stores an incident's kind as a string. This is the only place that reads it back.
    fn of(incident: &Incident) -> Option<Self> {
        match incident.reason.as_str() {
            "PodLost" => Some(Self::Lost),
            "PodLeft" => Some(Self::Left),
            "PodFailed" | "OutOfMemory" => Some(Self::Failed),
            _ => None,
        }
    }
}

fn record_incident(
    recorder: &mut StatusRecorder,
    cause: &Cause,
    charged: bool,
    node: Option<String>,
    round: u64,
    lost_steps: u64,
) {
    let pod = cause.pod().map(ToString::to_string);
    let reason = cause.reason().into();
    let mut message = cause.to_string();
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));

    // A failed container is reported twice, in either order: its agent vanishes, and the kubelet says why.
    let counterpart = match cause {
        Cause::PodFailed(..) => Some(PodEnd::Lost),
        Cause::PodLost(Some(_), _) => Some(PodEnd::Failed),
        _ => None,
    };
    let earlier = counterpart
        .and_then(|end| recorder.status.incidents.iter_mut().find(|it| it.pod == pod && PodEnd::of(it) == Some(end)));
    match earlier {
        Some(earlier) if counterpart == Some(PodEnd::Lost) => {
            earlier.reason = reason;
            earlier.message = message;
            earlier.charged = charged;
        }
        Some(earlier) => earlier.lost_steps = lost_steps,
        None => add_incident(
            recorder,
            Incident {
                time: Time(recorder.now.wall),
                round,
                reason,
                pod,
                node,
                message,
                charged,
                lost_steps,
                lost_pods: Vec::new(),
                downtime_seconds: None,
            },
        ),
    }
}

/// Records the step that a round really resumed from.
///
/// The lost steps go to the first incident since the previous resume. If there is none, they get a new incident.
fn record_restart(recorder: &mut StatusRecorder, restart: &Restart, message: String) {
    let round = restart.round.0;
    let lost_steps = restart.lost_steps.0;
    let resumes = &mut recorder.status.resumes;
    let since = resumes.last().map_or(round.saturating_sub(1), |last| last.round);
    // After a restart of the operator, the running round is reported again.
    if since >= round {
        return;
    }
    let in_place = restart.restored.is_live;
    let why_restarted = restart.why_restarted.clone();
    let source = match restart.restored.step {
        _ if in_place => ResumeSource::Memory,
        None => ResumeSource::Nothing,
        Some(_) if restart.restored.from_storage => ResumeSource::Storage,
        Some(_) => ResumeSource::Memory,
    };
    resumes.push(Resume { round, step: restart.step.0, source, lost_steps, in_place, why_restarted });
    resumes.drain(..resumes.len().saturating_sub(MAX_INCIDENTS));

    let lost_pods = Vec::from_iter(restart.lost_pods.iter().map(ToString::to_string));
    let mut incidents =
        Vec::from_iter(recorder.status.incidents.iter_mut().filter(|it| (since..round).contains(&it.round)));
    // Skip incidents that blamed a pod without ending the round.
    let first = incidents.iter().position(|it| it.lost_steps > 0).unwrap_or(0);
    incidents.iter_mut().for_each(|incident| incident.lost_steps = 0);
    // A planned stop interrupts the current step. Losing only that one is not a rollback.
    let is_unexplained = incidents.is_empty() && (lost_steps > 1 || restart.has_lost_saves);
    if let Some(incident) = incidents.get_mut(first) {
        incident.lost_steps = lost_steps;
        if !lost_pods.is_empty() {
            incident.message = format!("{}, and {message}", incident.message);
        }
        incident.lost_pods = lost_pods;
    } else if is_unexplained {
        add_incident(
            recorder,
            Incident {
                time: Time(recorder.now.wall),
                round: round - 1,
                reason: "RolledBack".into(),
                pod: None,
                node: None,
                message: message.clone(),
                charged: false,
                lost_steps,
                lost_pods,
                downtime_seconds: None,
            },
        );
    }
    if is_unexplained || restart.has_lost_saves {
        recorder.warn("RolledBack", message);
    } else if source != ResumeSource::Nothing {
        recorder.inform("Restored", message);
    }
}

fn add_incident(recorder: &mut StatusRecorder, incident: Incident) {
    let incidents = &mut recorder.status.incidents;
    incidents.push(incident);
    incidents.drain(..incidents.len().saturating_sub(MAX_INCIDENTS));
}
