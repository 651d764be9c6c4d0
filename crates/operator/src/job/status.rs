//! Holds a job's status, sets its conditions, and collects the events of a pass.

use flexor_api::{ConditionType, ElasticJob, ElasticJobStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::{actions::Event, pass::Now};

/// Longer messages are cut. The API server's limit for a condition is 32,768 bytes.
pub const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Clone, Debug)]
pub struct StatusRecorder {
    pub status: ElasticJobStatus,
    /// The time of the current pass.
    pub now: Now,
    events: Vec<Event>,
}

impl StatusRecorder {
    pub fn new(status: ElasticJobStatus, now: Now) -> Self {
        Self { status, now, events: Vec::new() }
    }

    pub fn begin_pass(&mut self, job: &ElasticJob, now: Now) {
        self.status.observed_generation = job.metadata.generation;
        self.now = now;
    }

    /// Sets a condition, and returns whether its status or its reason changed. A `truth` of `None` is Unknown.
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

    /// Sets a condition that exists only while it has a `message`, and returns whether it is new or has a new reason.
    pub fn set_while(&mut self, kind: ConditionType, reason: &str, message: Option<&str>) -> bool {
        let Some(message) = message else {
            self.clear(kind);
            return false;
        };
        self.set(kind, Some(true), reason, message)
    }

    /// Removes a condition.
    pub fn clear(&mut self, kind: ConditionType) {
        self.status.conditions.retain(|condition| condition.type_ != format!("{kind:?}"));
    }

    /// Adds an event of the type Normal.
    pub fn inform(&mut self, reason: &'static str, message: impl Into<String>) {
        self.event(false, reason, message);
    }

    /// Adds an event of the type Warning.
    pub fn warn(&mut self, reason: &'static str, message: impl Into<String>) {
        self.event(true, reason, message);
    }

    pub fn event(&mut self, warning: bool, reason: &'static str, message: impl Into<String>) {
        self.push_event(Event { warning, reason, message: message.into(), downtime: None });
    }

    pub fn push_event(&mut self, event: Event) {
        self.events.push(event);
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}

/// Whether a condition's status is True, and neither False nor Unknown.
pub fn is_true(condition: &Condition) -> bool {
    condition.status == "True"
}

/// Rounds to the three decimals that status shows.
pub fn rounded(number: f64) -> f64 {
    (number * 1000.0).round() / 1000.0
}
