//! ElasticJobs, ScalePlans and strategies: their types, the CRDs generated from them, and validation with no cluster.

mod accelerator;
mod command;
mod dlrover;
mod duration;
pub mod env;
mod job;
pub mod labels;
pub mod manifest;
mod plan;
mod problem;
pub mod quantity;
mod role;
mod rule;
mod sizing;
mod status;
pub mod strategy;
mod template;
pub mod text;
mod validate;
mod volume;

pub use accelerator::Accelerator;
pub use command::{PythonCommand, PythonTarget};
pub use duration::Span;
pub use job::{
    Checkpoint, DistributionStrategy, ElasticJob, ElasticJobSpec, Launch, Pool, Queue, ResourceLimits, Scheduler, crd,
    defaults,
};
pub use plan::{PlanPhase, PlannedPod, PoolChange, ScalePlan, ScalePlanSpec, ScalePlanStatus, scale_plan_crd};
pub use problem::Problem;
pub use role::Role;
pub use rule::{Cure, FailureRule};
pub use sizing::{Chooser, Decision, FixedBatch, LeavingPod, MAX_DECISIONS, PlanRecord, Seen, Sizing, Usage};
pub use status::{
    AvoidedNode, ConditionType, ElasticJobStatus, FormerPod, Incident, Ledger, MAX_FORMER_PODS, MAX_INCIDENTS, Moment,
    PersistRecord, Phase, RaisedMemory, Resume, ResumeSource,
};
pub use strategy::{Strategy, StrategySource};
pub use template::PodTemplate;

/// The folder of a job's main container that holds the executable, and whatever the agent writes.
pub const AGENT_DIR: &str = "/.flexor";
