//! What an agent sends to the coordinator after its hello.

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::milliseconds;
use crate::{
    Assignment, Checkpoints, Failure, InPlaceSupport, Joiner, MAX_QUICK_PODS, Outcome, Parked, Rank, SourcedStrategy,
    Step, Store, TaskReport,
};

/// An agent's whole state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Present while it is warm, and idle or waiting with its workers, and so can start a round.
    pub offer: Option<Offer>,
    /// Whether it will exit once its workers have stopped.
    pub leaving: bool,
    /// Its part in the latest round that it was given.
    pub work: Option<Work>,
    /// Present, in place of `work`, once it has started workers to join a running job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joiner: Option<Joiner>,
    /// From the pod with rank 0: the modules that its standby has imported, for joining pods to import too.
    pub imports: Vec<String>,
    /// The latest import that one of its workers has found to differ from a cold start's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cold_import: Option<ColdImport>,
    /// Present once a worker has used Flexor's checkpoints, or its keeper has been given snapshots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoints: Option<Checkpoints>,
    /// Where its keeper takes the snapshots of the pods that it replaces.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub successor: Option<SocketAddr>,
    /// How its latest health check ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_check: Option<HealthCheckResult>,
    /// The strategy that it knows of, or what is wrong with its file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Result<SourcedStrategy, String>>,
    /// In a parameter-server job: the latest task that it was given. Only this and `leaving` are used there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<TaskReport>,
}

/// Ports that an agent has opened for its next round, so that starting one takes a single message.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The round's store, should this pod get rank 0.
    pub store: Store,
    /// Accepts connections for as long as the pod is at work in that round.
    pub beacon: SocketAddr,
}

/// An import that must not be preloaded. All pods are told of it, since each that found out alone would cost a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColdImport {
    /// A module, or `module:a,b` for `from module import a, b`.
    pub target: String,
    /// The rest of a sentence that begins with the module's name.
    pub why: String,
    /// How long the import takes.
    #[serde(rename = "took_ms", with = "milliseconds")]
    pub took: Duration,
}

/// How one pod's part in a health check ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HealthCheckResult {
    /// What it was given.
    pub assignment: Assignment,
    /// The microseconds that its slowest worker took, or why it failed.
    pub result: Result<u32, String>,
}

/// One pod's part in a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Work {
    /// What it was given.
    pub assignment: Assignment,
    /// How far its workers have come.
    pub progress: Progress,
    /// Under [`Stage::Hold`](crate::Stage::Hold): no save is under way here, and no collective save will begin for a
    /// moment.
    pub held: bool,
    /// How its part ended. Set as soon as that is known, while processes may still be exiting.
    pub outcome: Option<Outcome>,
    /// Whether every process of the round is gone.
    pub ended: bool,
    /// Present while its workers have taken no step for unusually long.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stall: Option<Stall>,
    /// Present once each of its workers has been watched for long enough.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub load: Option<Load>,
    /// Present once they have trained for a few seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// From the pod with rank 0, once its workers have looked for a snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored: Option<Restored>,
    /// Present while each of its workers is in a Loop that has asked to recover in place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub in_place: Option<InPlaceSupport>,
    /// Present once all its workers have parked, even if they are stopped afterwards.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parked: Option<Parked>,
    /// The error that made a worker park by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub collective_failure: Option<Box<Failure>>,
}

/// What a pod's workers have done since their round began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The steps that have ended.
    pub steps: Step,
    /// The time that they took.
    #[serde(rename = "trained_ms", with = "milliseconds")]
    pub trained: Duration,
    /// The time since the last of them.
    #[serde(rename = "idle_ms", with = "milliseconds")]
    pub idle: Duration,
    /// The steps that the last save holds.
    pub saved_steps: Option<Step>,
    /// Whether a worker is paused between a save and the next step, because the round is to stop.
    pub paused: bool,
    /// Whether the script's source mentions saving, which is the only hint before the first save.
    pub may_save: bool,
    /// The steps that the job had behind it when the round began, if a Loop has said so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed_at: Option<Step>,
    /// The number that the script gave its latest snapshot that is known to be whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot_step: Option<u64>,
}

/// The last snapshot that a round's workers loaded before their first step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restored {
    /// The number that the script gave it. `None` if they found none.
    pub step: Option<u64>,
    /// Whether it came from storage, and not from memory.
    pub from_storage: bool,
    /// Whether they loaded others before it, so that its number is not the whole job's step.
    pub is_one_of_several: bool,
    /// Whether they loaded none, and went on in place with the state that they had.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_live: bool,
}

/// What a pod has lately used to train, and what it has seen of the script.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    /// Its workers' time on a processor, in thousandths of one.
    pub millicores: u32,
    /// The most that it has had in this round, less the page cache.
    pub memory_bytes: u64,
    /// How much of the time its accelerators have worked.
    pub accelerator_percent: Option<u8>,
    /// The samples that one worker takes from DataLoaders for a step. `None` with a Loop, whose global batch is fixed.
    pub samples: Option<u32>,
    /// The step at which a Loop will end.
    pub total_steps: Option<u64>,
}

/// How much of the time a pod's workers spend on their own work, with no collective pending, in percent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Load {
    /// The busiest worker.
    pub rank: Rank,
    /// The busiest worker's lowest recent share.
    pub busiest: u8,
    /// The median worker's highest recent share.
    pub typical: u8,
}

/// What a pod's workers are doing while they take no steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// For how long none has moved, computed, transferred or saved.
    #[serde(rename = "quiet_ms", with = "milliseconds")]
    pub quiet: Duration,
    /// Their stacks.
    pub stack_groups: Vec<StackGroup>,
}

/// Workers that have the same stack.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StackGroup {
    /// The workers.
    pub ranks: Vec<Rank>,
    /// Their Python stack, the innermost frame last. It is empty if they do not answer.
    pub stack: String,
    /// The oldest unfinished collective in each of their process groups that has one.
    pub waits: Vec<PendingCollective>,
}

/// A collective, a send or a receive that has begun and not finished.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingCollective {
    /// Its process group's name.
    pub group: String,
    /// That group's size.
    pub members: u32,
    /// Its sequence number among the group's collectives.
    pub number: u64,
    /// A description of it, and then of a few before it. Members that made the same call give the same text.
    pub operations: Vec<String>,
    /// Whether it is a send or a receive, on which the group's members need not agree.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_p2p: bool,
}

impl Report {
    /// Becomes `new`, and returns whether the coordinator should act on the change at once. Changes of usage, of
    /// times, and of the step count after the first step can wait.
    pub fn replace(&mut self, new: Self) -> bool {
        if let (Some(old), Some(new)) = (&mut self.work, &new.work) {
            old.usage = new.usage;
            let old = &mut old.progress;
            let new = &new.progress;
            old.idle = new.idle;
            old.snapshot_step = new.snapshot_step;
            if old.steps.min(new.steps) > Step(0) {
                old.steps = new.steps;
                old.trained = new.trained;
                // A Loop may save at every step, and no resize waits to hear of it.
                old.saved_steps = new.resumed_at.map_or(old.saved_steps, |_| new.saved_steps);
            }
        }
        if let (Some(old), Some(new)) = (&mut self.task, &new.task) {
            old.processor = new.processor;
            old.quiet = new.quiet;
            old.shards = new.shards;
        }
        std::mem::replace(self, new) != *self
    }
}

impl Work {
    /// A part that has only just been given. Workers that go on in place are taken to be able to do so again.
    pub fn new(assignment: Assignment) -> Self {
        Self {
            assignment,
            progress: Progress::default(),
            held: false,
            outcome: None,
            ended: false,
            stall: None,
            load: None,
            usage: None,
            restored: None,
            in_place: assignment.is_in_place.then_some(InPlaceSupport::Full),
            parked: None,
            collective_failure: None,
        }
    }

    /// Whether its agent reports at every [`QUICK_HEARTBEAT`](crate::QUICK_HEARTBEAT).
    pub fn has_quick_heartbeats(&self) -> bool {
        let can_park = self.in_place.as_ref().is_some_and(InPlaceSupport::can_park);
        can_park && self.outcome.is_none() && self.assignment.seats <= MAX_QUICK_PODS
    }
}

impl Progress {
    /// The time that `steps` of these steps took, at their mean pace.
    pub fn time_of(&self, steps: Step) -> Duration {
        self.trained.mul_f64(steps.min(self.steps).0 as f64 / self.steps.0.max(1) as f64)
    }

    /// The steps that a restart would lose.
    pub fn unsaved_steps(&self) -> Step {
        Step(self.steps.0.saturating_sub(self.saved_steps.unwrap_or_default().0))
    }
}
