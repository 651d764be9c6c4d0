//! The wire protocol: JSON in WebSocket text frames.
//!
//! An agent sends one [`Hello`] and then [`Report`]s. The coordinator sends [`Directive`]s.
//! Both ends must speak the same [`VERSION`]. Raise it with any change that the previous release would misread.

use std::{collections::BTreeMap, fmt, net::SocketAddr, sync::Arc, time::Duration};

use flexor_api::Role;
use serde::{Deserialize, Serialize};

use crate::{
    Addresses, Hardware, PodName, Rank, Round, RoundLayout, Settings, SourcedStrategy, Step, Task, TaskReport,
};

/// The version of the protocol, which is the first segment of the path that agents connect to.
pub const VERSION: &str = "v2";
/// The largest message. A larger one closes the connection.
pub const MAX_MESSAGE_BYTES: usize = 256 << 10;
/// The most workers in one pod.
pub const MAX_PROCESSES: u32 = 1024;
/// The most pods in one round.
pub const MAX_PODS: u32 = 100_000;
/// How many heartbeats each side sends in one heartbeat timeout.
pub const BEATS_PER_TIMEOUT: u32 = 5;

/// The first message on a connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// Who is calling.
    pub identity: Identity,
    /// Its state.
    pub report: Report,
}

/// What does not change while an agent lives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    /// Its pod.
    pub pod: PodName,
    /// Tells it from an earlier agent in the same pod.
    pub instance: u32,
    /// How many earlier calls of torchrun in this pod have finished.
    pub launch: u32,
    /// How many workers it runs.
    pub processes: u32,
    /// What its launcher asked for.
    pub flags: Flags,
    /// A sentence for each flag that has no effect.
    pub notes: Vec<String>,
    /// What its pod asks for, if it is in one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hardware: Option<Hardware>,
}

/// The launcher's flags that concern the whole job. The spec wins over each of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flags {
    /// The minimum of `--nnodes`.
    pub min_pods: Option<u32>,
    /// The maximum of `--nnodes`.
    pub max_pods: Option<u32>,
    /// `--node-unit`.
    pub size_unit: Option<u32>,
    /// `--max-restarts`.
    pub max_restarts: Option<u32>,
    /// `--node-rank`, in a static rendezvous.
    pub fixed_seat: Option<u32>,
    /// `--network-check`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub network_check: bool,
    /// `--exclude-straggler`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exclude_straggler: bool,
}

/// An agent's whole state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// Present while it is warm and idle, and so can start a round.
    pub offer: Option<Offer>,
    /// Whether it will exit once its workers have stopped.
    pub leaving: bool,
    /// Its part in the latest round that it was given.
    pub work: Option<Work>,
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
    pub checked: Option<Checked>,
    /// The strategy that it knows of, or what is wrong with its file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Result<SourcedStrategy, String>>,
    /// In a parameter-server job, in place of all that: the latest task that it was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<TaskReport>,
}

/// An import that workers must make themselves. Each pod that had to find that out would cost the job a round.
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
pub struct Checked {
    /// What it was given.
    pub assignment: Assignment,
    /// The microseconds that its slowest worker took, or why it failed.
    pub result: Result<u32, String>,
}

/// How a pod's snapshots fare.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoints {
    /// The step of the last checkpoint that it committed or loaded.
    pub stored_step: Option<u64>,
    /// What is wrong, by a word for its kind.
    pub troubles: BTreeMap<String, String>,
    /// Present once it holds a snapshot that a joining pod could fetch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub donor: Option<Donor>,
    /// Where its keeper listens. An agent that says so also answers with a [`Release`] when its pod is to go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keeper: Option<SocketAddr>,
    /// Whether it holds snapshots that have no storage to go to.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_no_storage: bool,
    /// When it last committed a checkpoint, in milliseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored_at_ms: Option<i64>,
    /// Since when a snapshot has waited for storage, likewise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unstored_since_ms: Option<i64>,
    /// Present once a pod that is to go has done what it can for its snapshots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<Release>,
    /// How the last [`Directive::persist`] ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub persisted: Option<Persisted>,
}

/// What has become of the snapshots of a pod that is to go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Release {
    /// Pods that stay have them, or else storage.
    HandedOver,
    /// Storage has the latest.
    Stored,
    /// Waiting cannot save them, for this reason.
    Lost(String),
}

/// The answer to a user's request to store the latest snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Persisted {
    /// The request.
    pub request: String,
    /// The step that is in storage, or why there is none.
    pub result: Result<u64, String>,
}

/// Where a pod that is about to join can fetch snapshots while the others train.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Donor {
    /// A keeper of the running round.
    pub keeper: SocketAddr,
    /// The snapshots' checkpoint path.
    pub path: String,
}

/// Ports that an agent has opened for its next round, so that starting one takes a single message.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The round's store, should this pod get rank 0.
    pub store: Store,
    /// Accepts connections for as long as the pod is at work in that round.
    pub beacon: SocketAddr,
}

/// A round's TCPStore.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Store {
    /// `MASTER_ADDR` and `MASTER_PORT`.
    pub address: SocketAddr,
    /// Whether the agent serves it. If not, the worker with rank 0 does.
    pub served: bool,
    /// The port of the queue of shards, on the same host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shards_port: Option<u16>,
}

/// One pod's place in a round.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    /// The round.
    pub round: Round,
    /// The pod's place among the pods: `GROUP_RANK`.
    pub seat: u32,
    /// How many pods there are.
    pub seats: u32,
    /// The rank of its first worker.
    pub first_rank: Rank,
    /// How many workers there are.
    pub world_size: u32,
    /// The round's store.
    pub store: Store,
    /// The beacon of the next pod in the ring, for telling a partition from a coordinator's absence.
    pub neighbour: SocketAddr,
    /// The failures charged so far.
    pub restarts: u32,
    /// How many may be.
    pub max_restarts: u32,
}

/// One pod's part in a round.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Work {
    /// What it was given.
    pub assignment: Assignment,
    /// How far its workers have come.
    pub progress: Progress,
    /// Under [`Stage::Hold`]: no save is under way here, and no collective one will begin for a moment.
    pub held: bool,
    /// Set as soon as it is known.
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
    /// The busiest of them.
    pub rank: Rank,
    /// The least that it has spent lately.
    pub busiest: u8,
    /// The most that the middle one has.
    pub typical: u8,
}

impl Report {
    /// Becomes `new`, and returns whether that is news. Usage, more time and more steps after the first are not.
    pub fn replace(&mut self, new: Self) -> bool {
        if let (Some(old), Some(new)) = (&mut self.work, &new.work) {
            old.usage = new.usage;
            let (old, new) = (&mut old.progress, &new.progress);
            old.idle = new.idle;
            old.snapshot_step = new.snapshot_step;
            if old.steps.min(new.steps) > Step(0) {
                (old.steps, old.trained) = (new.steps, new.trained);
                // A Loop may save at every step, and no resize waits to hear of it.
                old.saved_steps = new.resumed_at.map_or(old.saved_steps, |_| new.saved_steps);
            }
        }
        if let (Some(old), Some(new)) = (&mut self.task, &new.task) {
            (old.processor, old.quiet, old.shards) = (new.processor, new.quiet, new.shards);
        }
        std::mem::replace(self, new) != *self
    }
}

impl Work {
    /// A part that has only just been given.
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
        }
    }
}

/// What a pod's workers are doing in place of steps.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    /// For how long none has moved, computed, transferred or saved.
    #[serde(rename = "quiet_ms", with = "milliseconds")]
    pub quiet: Duration,
    /// Where they are.
    pub stack_groups: Vec<StackGroup>,
}

/// Where some workers are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StackGroup {
    /// The workers.
    pub ranks: Vec<Rank>,
    /// Tsuccessor Python stack, the innermost frame last. It is empty if they do not answer.
    pub stack: String,
    /// The oldest unfinished collective in each of their process groups that has one.
    pub waits: Vec<Wait>,
}

/// A collective, a send or a receive that has begun and not finished.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    /// Its process group's name.
    pub group: String,
    /// That group's size.
    pub members: u32,
    /// Its place among the group's collectives.
    pub number: u64,
    /// What it is, and then a few of those before it, in words that are the same on all members when they agree.
    pub operations: Vec<String>,
    /// Whether it is a send or a receive, on which the group's members need not agree.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_p2p: bool,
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
    /// Whether a worker is paused between a save and the next step, under [`Stage::AwaitSave`].
    pub paused: bool,
    /// Whether the script's source speaks of saving, which is all there is to go by before the first save.
    pub may_save: bool,
    /// The steps that the job had behind it when the round began, if a Loop has said so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumed_at: Option<Step>,
    /// The number that the script gave its latest snapshot that is known to be whole.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot_step: Option<u64>,
}

/// How a pod's part in a round ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// Every worker exited with 0, unasked.
    Succeeded,
    /// A worker failed.
    Failed(Failure),
    /// The agent stopped the workers, because it was told to or is leaving.
    Stopped,
    /// The agent stopped the workers, because it reached neither the coordinator nor its neighbour.
    Fenced,
    /// A worker found too late that its warm start differs from a cold one, for this reason.
    NeedsColdStart(String),
}

/// A worker's failure.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// The worker, or the index of a task.
    pub rank: Rank,
    /// That task's role.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<Role>,
    /// What kind of failure its last words suggest.
    pub kind: FailureKind,
    /// How it ended, such as "exited with code 1".
    pub ending: String,
    /// The last lines of its traceback, or else of its standard error.
    pub last_lines: String,
    /// Whether it did not end, but stood still.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_hang: bool,
    /// As a shell would report it, if it exited by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<u8>,
    /// The end of its standard error, for the user's rules.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub log: String,
    /// Whether it has found a shard poisoned, which no restart cures.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_poison: bool,
}

/// The kinds of failure, the likeliest first cause first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FailureKind {
    /// The accelerator is broken.
    Hardware,
    /// The kernel killed a process of the pod, which had used up its memory.
    HostMemory,
    /// The accelerator's memory ran out.
    DeviceMemory,
    /// The accelerator was not there, or would not open.
    DeviceMissing,
    /// Anything else.
    #[default]
    Script,
    /// A link between pods or GPUs failed.
    Network,
    /// A collective waited for as long as its process group allows.
    Timeout,
    /// A collective failed because some other worker is gone.
    Echo,
}

/// The whole of what the coordinator wants from one agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Directive {
    /// What to do.
    pub order: Order,
    /// After this much silence, each side takes the other for gone.
    #[serde(rename = "heartbeat_timeout_ms", with = "milliseconds")]
    pub heartbeat_timeout: Duration,
    /// The time between SIGTERM and SIGKILL after a fault.
    #[serde(rename = "fault_grace_ms", with = "milliseconds")]
    pub fault_grace: Duration,
    /// Whether the next round will do without this pod, which must first hand its snapshots to one that stays.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub retires: bool,
    /// For a pod that retires and is replaced: the [`Report::successor`] of each pod that stays. There may be none yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub successors: Option<Arc<[SocketAddr]>>,
    /// Whether all pods are to go, so that the latest snapshot must reach storage once the workers have stopped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub halted: bool,
    /// For the first pods of a round: the keepers of live pods that are not in it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<SocketAddr>,
    /// What any pod has reported as a [`Report::cold_import`].
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub cold_imports: Arc<[ColdImport]>,
    /// A user's request to store the latest snapshot now.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub persist: Option<String>,
    /// Comes with [`Order::Round`], until the agent has reported work in that round.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub round_layout: Option<Arc<RoundLayout>>,
    /// Comes with [`Order::Task`], until the agent has reported that task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub addresses: Option<Arc<Addresses>>,
}

/// What an agent is to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// Run nothing, and warm up.
    Wait {
        /// The modules that the running workers are known to import.
        imports: Arc<[String]>,
        /// Whether the job trains without this pod, so that the wait is no sign of trouble.
        spare: bool,
        /// Present for as long as the others train, if they take snapshots.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        donor: Option<Donor>,
    },
    /// Take part in a round.
    Round {
        /// The pod's place.
        assignment: Assignment,
        /// Where the round stands.
        stage: Stage,
    },
    /// Run the health check in place of the script, with the pods that have the same store.
    Check {
        /// The pod's place among those. Its round means nothing.
        assignment: Assignment,
        /// Whether to give up, because the other pod has.
        abandon: bool,
    },
    /// Run one task of a parameter-server job. Only the agents of such a job are told this.
    Task {
        /// The task.
        task: Task,
        /// [`Stage::Run`] or [`Stage::Stop`].
        stage: Stage,
    },
    /// Hand the snapshots over and exit: another pod is to take this one's place, for this reason.
    Leave(String),
    /// Exit: training has succeeded.
    Succeed,
    /// Exit: the job has failed, or will not have this agent, for this reason.
    Fail(String),
}

/// Where a round stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Train.
    Run,
    /// A resize waits for a save. After the next one, pause for a moment.
    AwaitSave,
    /// The round is about to stop. Finish a save that has begun, and delay one that would need the other pods.
    Hold {
        /// Whether it cannot wait for the step after a save, which is the only proof that the save is whole.
        urgent: bool,
    },
    /// Stop the workers.
    Stop {
        /// Whether they get the pod's whole grace period, or only the short one for faults.
        planned: bool,
    },
}

impl Directive {
    /// Tells an agent to exit, for this reason.
    pub fn refusal(why: String) -> Self {
        Self::new(Order::Fail(why), &Settings::default())
    }

    pub(crate) fn new(order: Order, &Settings { heartbeat_timeout, fault_grace, .. }: &Settings) -> Self {
        Self {
            order,
            heartbeat_timeout,
            fault_grace,
            retires: false,
            successors: None,
            halted: false,
            peers: Vec::new(),
            cold_imports: Arc::default(),
            persist: None,
            round_layout: None,
            addresses: None,
        }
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

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.role.map_or("rank", Role::pool), self.rank, self.ending)?;
        if self.last_lines.is_empty() { Ok(()) } else { write!(f, ":\n{}", self.last_lines) }
    }
}

pub(crate) mod milliseconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    /// A century. Sums of durations that are no longer cannot overflow.
    const MAX: u64 = 100 * 365 * 86_400_000;

    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(duration.as_millis() as u64)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        u64::deserialize(deserializer).map(|count| Duration::from_millis(count.min(MAX)))
    }
}
