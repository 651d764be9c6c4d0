//! ElasticJobs, ScalePlans and strategies: their types, the CRDs generated from them, and validation with no cluster.

mod duration;
pub mod env;
mod job;
pub mod labels;
pub mod manifest;
mod plan;
mod problem;
mod python_command;
pub mod quantity;
pub mod strategy;
pub mod text;
mod validate;

pub use duration::Span;
pub use job::{
    crd,
    spec::{
        DistributionStrategy, ElasticJob, ElasticJobSpec,
        accelerator::Accelerator,
        checkpoint::Checkpoint,
        defaults,
        failure_rule::{FailureAction, FailureRule},
        parameter_server::Role,
        pod_template::PodTemplate,
        queue::{Queue, Scheduler},
        resource_limits::ResourceLimits,
        strategy_source::StrategySource,
        worker_pool::{Launch, Pool},
    },
    status::{
        AvoidedNode, ElasticJobStatus, PersistRecord, RaisedMemory,
        conditions::{ConditionType, Phase},
        history::{
            FormerPod, Incident, MAX_FORMER_PODS, MAX_INCIDENTS, Resume, ResumeSource, RoundTotals, TimelineSample,
        },
        sizing::{
            Decision, FixedBatch, LeavingPod, MAX_DECISIONS, ObservedPoolSpec, PlanRecord, SizeSource, Sizing, Usage,
        },
    },
};
pub use plan::{PlanPhase, PlannedPod, PoolChange, ScalePlan, ScalePlanSpec, ScalePlanStatus, scale_plan_crd};
pub use problem::Problem;
pub use python_command::{PythonCommand, PythonTarget};
pub use strategy::Strategy;

/// The folder of a job's main container that holds the executable, and whatever the agent writes.
pub const AGENT_DIR: &str = "/.flexor";
