//! What the coordinator knows of one agent, and of the task that it was given.

use std::{sync::Arc, time::Instant};

use crate::{Addresses, Outcome, Report, Stage, Task, TaskReport, liveness::Liveness};

#[derive(Debug)]
pub struct Agent {
    pub instance: u32,
    pub liveness: Liveness,
    /// What it last said of a task. That may be an earlier one than `given`.
    pub report: Option<TaskReport>,
    pub is_leaving: bool,
    /// From when it is given a task until that is known to have ended.
    pub given: Option<GivenTask>,
    /// Whether its task has succeeded in this round.
    pub has_succeeded: bool,
    /// When it first reported that its task had ended.
    pub task_ended_at: Option<Instant>,
    /// A task that keeps failing is not started again before this.
    pub backs_off_until: Option<Instant>,
    /// Why it is to leave, if it has been found at fault.
    pub dismissal: Option<String>,
    /// Whether the owner already knows that the pod is going, so that no further incident is reported for that.
    pub is_departure_reported: bool,
}

#[derive(Debug)]
pub struct GivenTask {
    pub task: Task,
    pub since: Instant,
    /// [`Stage::Run`] or [`Stage::Stop`].
    pub stage: Stage,
    /// `None` if the task was adopted from an earlier coordinator.
    pub addresses: Option<Arc<Addresses>>,
}

impl Agent {
    pub fn new(instance: u32, now: Instant) -> Self {
        Self {
            instance,
            liveness: Liveness::new(now),
            report: None,
            is_leaving: false,
            given: None,
            has_succeeded: false,
            task_ended_at: None,
            backs_off_until: None,
            dismissal: None,
            is_departure_reported: false,
        }
    }

    pub fn record(&mut self, report: Report, now: Instant) {
        self.liveness.record_heartbeat(now);
        self.report = report.task;
        self.is_leaving = report.leaving;
        self.task_ended_at = self.outcome().map(|_| self.task_ended_at.unwrap_or(now));
    }

    /// Its report, if that is about the task that it has now.
    pub fn task_report(&self) -> Option<&TaskReport> {
        self.report.as_ref().filter(|report| self.given.as_ref().is_some_and(|given| given.task == report.task))
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.task_report()?.outcome.as_ref()
    }

    /// Whether it has a task, and has not been told to stop it.
    pub fn is_told_to_run(&self) -> bool {
        self.given.as_ref().is_some_and(|given| given.stage == Stage::Run)
    }
}
