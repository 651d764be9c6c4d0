//! Keeps a job's status, and gathers an event for each transition in it.

use std::time::Instant;

use flexor_api::{ConditionType, ElasticJobStatus, Incident, MAX_INCIDENTS, Phase, Resume, ResumeSource};
use flexor_rendezvous::{Activity, Cause, Checkpoints, JobProgress, Notice, Restart, View};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::{Event, Now};
use crate::pod::Trouble;

/// The most that the API server takes in a condition is 32,768 bytes.
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Debug)]
pub struct Recorder<'a> {
    pub status: &'a mut ElasticJobStatus,
    pub events: Vec<Event>,
    pub now: Now,
}

impl Recorder<'_> {
    /// Sets a condition, and returns whether its truth or its reason changed.
    pub fn set(&mut self, kind: ConditionType, truth: Option<bool>, reason: &str, message: &str) -> bool {
        let mut new = Condition {
            type_: format!("{kind:?}"),
            status: truth.map_or("Unknown", |truth| if truth { "True" } else { "False" }).into(),
            reason: reason.into(),
            message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].into(),
            observed_generation: self.status.observed_generation,
            last_transition_time: Time(self.now.wall),
        };
        let Some(old) = self.status.conditions.iter_mut().find(|old| old.type_ == new.type_) else {
            self.status.conditions.push(new);
            return true;
        };
        let changed = (&old.status, &old.reason) != (&new.status, &new.reason);
        if old.status == new.status {
            new.last_transition_time = old.last_transition_time.clone();
        }
        *old = new;
        changed
    }

    /// Sets a condition that exists only while it is true, and returns whether it has just become so.
    pub fn set_while(&mut self, kind: ConditionType, reason: &str, message: Option<&str>) -> bool {
        if message.is_none() {
            self.status.conditions.retain(|condition| condition.type_ != format!("{kind:?}"));
        }
        message.is_some_and(|message| self.set(kind, Some(true), reason, message))
    }

    pub fn event(&mut self, warning: bool, reason: &'static str, message: impl Into<String>) {
        self.events.push(Event { warning, reason, message: message.into(), downtime: None });
    }

    /// Ends the job.
    pub fn finish(&mut self, result: Result<(), (&'static str, String)>) {
        let (phase, kind, (reason, message)) = match result {
            Ok(()) => (Phase::Succeeded, ConditionType::Succeeded, ("Succeeded", "training has succeeded".into())),
            Err(why) => (Phase::Failed, ConditionType::Failed, why),
        };
        (self.status.phase, self.status.completion_time) = (phase, Some(Time(self.now.wall)));
        self.set(kind, Some(true), reason, &message);
        self.set(ConditionType::Running, Some(false), &format!("{phase:?}"), "the job has ended");
        self.set_while(ConditionType::Resizing, "", None);
        self.set_while(ConditionType::Stalled, "", None);
        self.set_while(ConditionType::Straggling, "", None);
        self.event(phase == Phase::Failed, reason, message);
    }

    pub fn record_notice(&mut self, notice: Notice, node: Option<String>) {
        let message = notice.to_string();
        match notice {
            Notice::Started { world_size, .. } => {
                self.status.world_size = world_size;
                self.event(false, "RoundStarted", message);
            }
            Notice::Warning(reason, _) => self.event(true, reason, message),
            Notice::Interrupted { round, ref cause, remedy, .. } | Notice::Happened { round, ref cause, remedy } => {
                let lost_steps = if let Notice::Interrupted { lost_steps, .. } = notice { lost_steps.0 } else { 0 };
                self.event(cause.is_incident(), cause.reason(), message);
                if cause.is_incident() {
                    self.record_incident(cause, remedy.is_charged(), node, round.0, lost_steps);
                }
            }
            Notice::Restarted(restart) => self.record_restart(&restart, message),
            Notice::Resumed { after, downtime } => {
                let open =
                    self.status.incidents.iter_mut().filter(|it| it.round >= after.0 && it.downtime_seconds.is_none());
                open.for_each(|incident| incident.downtime_seconds = Some(rounded(downtime.as_secs_f64())));
                self.events.push(Event {
                    warning: false,
                    reason: "TrainingResumed",
                    message,
                    downtime: Some(downtime),
                });
            }
        }
    }

    pub fn record_progress(&mut self, view: &View, job_progress: &JobProgress) {
        (self.status.round, self.status.restarts, self.status.ledger) =
            (view.round.0, view.restarts, view.ledger.clone());
        self.set_while(ConditionType::Stalled, "NothingMoves", view.stall.as_deref());
        self.set_while(ConditionType::Straggling, "SlowRank", view.straggler.as_deref());
        self.status.step = job_progress.shards.unwrap_or(self.status.step);
        let (Some(first), Some(last)) = (job_progress.first_step, job_progress.last_step) else { return };
        let (first, last) = (self.wall(first), self.wall(last));
        let first = self.status.first_step_time.get_or_insert(Time(first)).0;
        let goodput = job_progress.kept.as_secs_f64() / last.duration_since(first).as_secs_f64();
        // Reading the two clocks anew shifts the ratio a little, which is no news while no step has been taken.
        if std::mem::replace(&mut self.status.step, job_progress.steps.0) != job_progress.steps.0 && goodput.is_finite()
        {
            self.status.goodput = Some(rounded(goodput.clamp(0.0, 1.0)));
        }
    }

    pub fn record_suspension(&mut self, suspended: bool) {
        if suspended {
            (self.status.phase, self.status.start_time) = (Phase::Suspended, None);
            let message = "spec.suspend holds the pods back";
            self.set(ConditionType::Running, Some(false), "Suspended", message);
            self.set(ConditionType::PodsReady, Some(false), "Suspended", message);
            self.set_while(ConditionType::Resizing, "", None);
            if self.set(ConditionType::Suspended, Some(true), "Suspended", message) {
                self.event(false, "Suspended", message);
            }
            return;
        }
        self.status.start_time.get_or_insert(Time(self.now.wall));
        if self.status.phase == Phase::Suspended {
            self.set(ConditionType::Suspended, Some(false), "Resumed", "the job was resumed");
            self.event(false, "Resumed", "the job was resumed");
        }
    }

    /// Says why pods are missing, or that none is.
    pub fn record_lack(&mut self, lack: Option<Trouble>) {
        let Some(Trouble { reason, message }) = lack else {
            self.set(ConditionType::PodsReady, Some(true), "AllJoined", "every pod has joined");
            return;
        };
        if self.set(ConditionType::PodsReady, Some(false), reason, &message) && reason != "Starting" {
            self.event(reason != "Queued", reason, message);
        }
    }

    pub fn record_ignored(&mut self, notes: &[String]) {
        let notes = Some(notes.join(". ")).filter(|notes| !notes.is_empty());
        if self.set_while(ConditionType::SettingsIgnored, "NoEffect", notes.as_deref()) {
            self.event(true, "SettingsIgnored", notes.unwrap_or_default());
        }
    }

    pub fn record_strategy_refusal(&mut self, why: Option<&str>) {
        // A job that has had no round is about to fail for it, with an event of its own.
        if self.set_while(ConditionType::StrategyRefused, "StrategyRefused", why) && self.status.round > 0 {
            self.event(true, "StrategyRefused", why.unwrap_or_default());
        }
    }

    /// Sets the phase, and the conditions Running and Resizing, of a job that is neither suspended nor finished.
    pub fn record_activity(&mut self, view: &View, lacks_an_successor: bool) {
        let round = view.round;
        let (running, reason, message) = match &view.activity {
            // Status still says what the last coordinator knew, which stands until this one knows better.
            Activity::Reconnecting if self.status.phase == Phase::Running && self.was_running() => return,
            Activity::Reconnecting => (None, "Reconnecting", "waiting for running pods to find the operator".into()),
            Activity::Waiting(shortfall) => (Some(false), "WaitingForPods", shortfall.to_string()),
            Activity::Gathering => {
                (Some(false), "WaitingForPods", "waiting briefly for pods that are on their way".into())
            }
            Activity::StrategyRefused => {
                (Some(false), "StrategyRefused", "waiting for the strategy to be mended".into())
            }
            Activity::Checking => (Some(false), "Checking", "the pods are taking a health check".into()),
            Activity::BackingOff => (Some(false), "BackingOff", "rounds keep failing with no step saved".into()),
            Activity::Training { pods, world_size, .. } => {
                self.status.world_size = *world_size;
                (Some(true), "Training", format!("round {round} is running (pods: {pods}, workers: {world_size})"))
            }
            Activity::Unheard => {
                let advice = "It may be training behind a partition, and is replaced once its pods are deleted";
                (None, "Unheard", format!("no pod of round {round} can be heard. {advice}"))
            }
            Activity::Stopping { planned: true } => (Some(true), "Resizing", format!("round {round} is stopping")),
            Activity::Stopping { planned: false } => (Some(false), "Recovering", format!("round {round} is stopping")),
            Activity::Trained | Activity::Failed(..) => (Some(true), "Finishing", "the workers have finished".into()),
        };
        self.status.phase = match (running, self.status.phase) {
            (Some(true), _) => Phase::Running,
            (_, Phase::Pending | Phase::Suspended) if !matches!(view.activity, Activity::Stopping { .. }) => {
                Phase::Pending
            }
            _ => Phase::Recovering,
        };
        if self.set(ConditionType::Running, running, reason, &message) && view.activity == Activity::Unheard {
            self.event(true, reason, message);
        }

        if lacks_an_successor {
            let why = "the edit waits, and the old pods stay: the job has no checkpoint.path, so only they have its \
                       state, and no new pod runs beside them to take it. Make room for one new pod, or undo the \
                       edit. To start again from step 0, delete the old pods";
            if self.set_while(ConditionType::Resizing, "WaitingForRoom", Some(why)) {
                self.event(true, "WaitingForRoom", why);
            }
            return;
        }
        let resize = match view.activity {
            Activity::Training { pods, resize_to: Some(to), .. } => {
                Some(format!("{} after the script's next save, or at resizeDeadline", Cause::Resize { from: pods, to }))
            }
            _ => None,
        };
        self.set_while(ConditionType::Resizing, "WaitingForSave", resize.as_deref());
    }

    /// With a `path_problem`, what is in storage goes with the pods.
    pub fn record_checkpoints(&mut self, checkpoints: &Checkpoints, path_problem: Option<&str>) {
        // The API server keeps whole seconds.
        let time = |milliseconds: i64| Timestamp::from_second(milliseconds / 1000).ok().map(Time);
        self.status.stored_step = checkpoints.stored_step.or(self.status.stored_step);
        self.status.stored_time = checkpoints.stored_at_ms.and_then(time).or(self.status.stored_time.take());
        self.status.unstored_since = checkpoints.unstored_since_ms.and_then(time);

        let mut troubles = checkpoints.troubles.clone();
        troubles.extend(path_problem.map(|why| ("NotDurable".into(), why.into())));
        let kind = troubles.keys().next().map(String::as_str);
        let message = kind.map(|_| Vec::from_iter(troubles.values().map(String::as_str)).join(". "));
        // The API server refuses a whole status for a reason that is no single word.
        let reason =
            kind.filter(|kind| (1..64).contains(&kind.len()) && kind.bytes().all(|it| it.is_ascii_alphabetic()));
        if self.set_while(ConditionType::CheckpointsDegraded, reason.unwrap_or("Unknown"), message.as_deref()) {
            self.event(true, "CheckpointsDegraded", message.unwrap_or_default());
        }
    }

    /// Puts the true loss in the first incident since the job last resumed, or in one of its own.
    fn record_restart(&mut self, restart: &Restart, message: String) {
        let round = restart.round.0;
        let lost_steps = restart.lost_steps.0;
        let resumes = &mut self.status.resumes;
        let since = resumes.last().map_or(round.saturating_sub(1), |last| last.round);
        // A new coordinator hears of the running round again.
        if since >= round {
            return;
        }
        let source = match restart.restored.step {
            None => ResumeSource::Nothing,
            Some(_) if restart.restored.from_storage => ResumeSource::Storage,
            Some(_) => ResumeSource::Memory,
        };
        resumes.push(Resume { round, step: restart.step.0, source, lost_steps });
        resumes.drain(..resumes.len().saturating_sub(MAX_INCIDENTS));

        let lost_pods = Vec::from_iter(restart.lost_pods.iter().map(ToString::to_string));
        let mut incidents =
            Vec::from_iter(self.status.incidents.iter_mut().filter(|it| (since..round).contains(&it.round)));
        // A pod may have been blamed while the round went on.
        let first = incidents.iter().position(|it| it.lost_steps > 0).unwrap_or(0);
        incidents.iter_mut().for_each(|incident| incident.lost_steps = 0);
        // A planned stop cuts the step that is under way, and that is no step backwards.
        let is_unexplained = incidents.is_empty() && (lost_steps > 1 || restart.has_lost_saves);
        if let Some(incident) = incidents.get_mut(first) {
            incident.lost_steps = lost_steps;
            if !lost_pods.is_empty() {
                incident.message = format!("{}, and {message}", incident.message);
            }
            incident.lost_pods = lost_pods;
        } else if is_unexplained {
            self.add_incident(Incident {
                time: Time(self.now.wall),
                round: round - 1,
                reason: "RolledBack".into(),
                pod: None,
                node: None,
                message: message.clone(),
                charged: false,
                lost_steps,
                lost_pods,
                downtime_seconds: None,
            });
        }
        if is_unexplained || restart.has_lost_saves {
            self.event(true, "RolledBack", message);
        } else if source != ResumeSource::Nothing {
            self.event(false, "Restored", message);
        }
    }

    fn was_running(&self) -> bool {
        self.status.condition(ConditionType::Running).is_some_and(|condition| condition.status == "True")
    }

    fn record_incident(&mut self, cause: &Cause, charged: bool, node: Option<String>, round: u64, lost_steps: u64) {
        let (incidents, pod) = (&mut self.status.incidents, cause.pod().map(ToString::to_string));
        // A container that fails is seen twice, in either order: its agent vanishes, and the kubelet says why.
        let twin = incidents.iter_mut().find(|known| {
            pod.is_some()
                && known.pod == pod
                && match cause {
                    Cause::PodFailed(..) => known.reason == "PodLost",
                    Cause::PodLost(..) => matches!(&*known.reason, "PodFailed" | "OutOfMemory"),
                    _ => false,
                }
        });
        let (reason, mut message) = (cause.reason().into(), cause.to_string());
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        match twin {
            Some(twin) if twin.reason == "PodLost" => {
                (twin.reason, twin.message, twin.charged) = (reason, message, charged)
            }
            Some(twin) => twin.lost_steps = lost_steps,
            None => self.add_incident(Incident {
                time: Time(self.now.wall),
                round,
                reason,
                pod,
                node,
                message,
                charged,
                lost_steps,
                lost_pods: Vec::new(),
                downtime_seconds: None,
            }),
        }
    }

    fn add_incident(&mut self, incident: Incident) {
        let incidents = &mut self.status.incidents;
        incidents.push(incident);
        incidents.drain(..incidents.len().saturating_sub(MAX_INCIDENTS));
    }

    fn wall(&self, past: Instant) -> Timestamp {
        self.now.wall.checked_sub(self.now.instant.saturating_duration_since(past)).unwrap_or(self.now.wall)
    }
}

fn rounded(number: f64) -> f64 {
    (number * 1000.0).round() / 1000.0
}
