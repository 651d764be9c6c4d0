//! A coordinator's state, as its owner sees it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_api::{RoundTotals, Strategy};

use crate::{Checkpoints, PodName, Round, Step, TaskId, Usage};

/// The state that changes only on an event, and not with every step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    /// What the job is doing.
    pub activity: Activity,
    /// The latest round.
    pub round: Round,
    /// The failures charged so far.
    pub restarts: u32,
    /// The account of the rounds that have ended.
    pub ledger: RoundTotals,
    /// The pods that have connected.
    pub pods: BTreeMap<PodName, AgentState>,
    /// What they say of flags that have no effect.
    pub notes: BTreeSet<String>,
    /// What they say of their snapshots.
    pub checkpoints: Checkpoints,
    /// The pods that are to go, and must stay until their snapshots are safe.
    pub storing: BTreeSet<PodName>,
    /// Whether pods hold snapshots that have no storage, so that they can go only if another pod runs beside them.
    pub needs_successors: bool,
    /// Whether training has succeeded, and no pod has yet said that its last snapshot is in storage.
    pub is_end_unstored: bool,
    /// While nothing moves in the running round: who waits for whom, and where.
    pub stall: Option<String>,
    /// While the others keep waiting for one rank: which, and how much.
    pub straggler: Option<String>,
    /// Why the strategy that the job asks for cannot be used.
    pub strategy_refusal: Option<String>,
    /// Whether that is so for pods of a newer spec, which should then not take over.
    pub refuses_newer_pods: bool,
    /// In a parameter-server job: the tasks that need an address, and the pod that each is to lead to.
    pub wanted_routes: BTreeMap<TaskId, Option<PodName>>,
}

/// What a job is doing.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Activity {
    /// The coordinator is new, and the pods of a round that may be running have not all reconnected.
    #[default]
    Reconnecting,
    /// No round can start.
    Waiting(Shortfall),
    /// No round can start until the strategy is fixed.
    StrategyRefused,
    /// Enough pods are ready, and others are about to be.
    Gathering,
    /// The pods are taking a health check.
    Checking,
    /// Rounds keep failing with no step saved, and the next one is delayed.
    BackingOff,
    /// A round is running.
    Training {
        /// Its pods.
        pods: u32,
        /// Its workers.
        world_size: u32,
        /// The pods that the next round will have, once the script has saved.
        resize_to: Option<u32>,
    },
    /// No pod of the round is responding. It may be training behind a partition.
    Unreachable,
    /// The round's workers are being stopped.
    Stopping {
        /// Whether that was planned, and is no recovery from a fault.
        planned: bool,
    },
    /// Training has succeeded, and no pod has started another.
    Trained,
    /// The job has failed: the condition's reason, and its message.
    Failed(&'static str, String),
}

/// Why no round can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortfall {
    /// The pods that are ready.
    pub ready: u32,
    /// The fewest that make a round.
    pub needed: u32,
}

/// What a pod that has connected is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AgentState {
    /// It is warming up.
    Warming,
    /// It is waiting for a round.
    Idle,
    /// It has been found at fault, and leaves by itself once no round needs it.
    Dismissed,
    /// The current round needs it.
    Seated,
    /// It has been told that training succeeded, and may be running the rest of its command.
    Finished {
        /// Whether it took part in the last round.
        trained: bool,
    },
    /// It has been out of reach since then.
    Lost(Instant),
}

/// What changes with every step.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct JobProgress {
    /// The steps that were kept, with those of the running round.
    pub steps: Step,
    /// The time that they took.
    pub kept: Duration,
    /// When the first step that this coordinator saw began.
    pub first_step: Option<Instant>,
    /// When the last one ended.
    pub last_step: Option<Instant>,
    /// In a parameter-server job, whose steps are not seen: the shards that have been finished, if it has any.
    pub shards: Option<u64>,
}

/// The load on the servers of a running round.
#[derive(Clone, Debug, PartialEq)]
pub struct ServerLoad {
    /// Its number.
    pub round: Round,
    /// Its workers.
    pub workers: u32,
    /// Each server's time on a processor so far.
    pub servers: Vec<(PodName, Duration)>,
}

/// Measurements of the running round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoundMetrics {
    /// Its number.
    pub round: Round,
    /// Its pods.
    pub pods: u32,
    /// Its workers.
    pub world_size: u32,
    /// Its steps so far.
    pub steps: Step,
    /// The time that they took.
    pub trained: Duration,
    /// Of each resource, the most that a pod uses.
    pub usage: Option<Usage>,
}

/// What decides which numbers of pods make a round.
#[derive(Clone, Debug, PartialEq)]
pub struct SizeConstraints {
    /// Each is a multiple of this.
    pub unit: u32,
    /// Each must fit this.
    pub strategy: Option<Arc<Strategy>>,
    /// The workers in a pod, once one has connected.
    pub processes: Option<u32>,
    /// The fewest pods of each pool, by its name, once one of its pods has connected.
    pub min_pods: BTreeMap<String, u32>,
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "waiting for pods: {} ready, {} needed", self.ready, self.needed)
    }
}
