//! The decisions for one job: which pods to create and end, what to tell its coordinator, and what its status says.
//!
//! Nothing here does I/O. Start at [`LiveJob::decide`], which calls the policies in the other files in order.

mod actions;
mod allocation;
mod annotations;
mod autoscaler;
mod backoff;
mod checkpoints;
mod cleanup;
mod completion;
mod coordinator;
mod incidents;
mod live_job;
mod node_avoidance;
mod optimize_mode;
mod out_of_memory;
mod parameter_server;
mod pass;
mod pod_failures;
mod pod_set;
mod pod_tracker;
mod progress;
mod readiness;
mod remediation;
mod resource_limits;
mod retry;
mod safe_stop;
mod scale_plan;
mod scaling;
mod sizing;
mod spec_checks;
mod status;
mod step_timer;
mod suspension;
#[cfg(test)]
mod tests;
mod timeline;
mod topology;

pub use self::{
    actions::{Actions, Event},
    allocation::Allocation,
    live_job::{LiveJob, REFRESH},
    node_avoidance::NodeAvoidance,
    optimize_mode::has_server_autoscaling,
    pass::Now,
    topology::Topology,
};
pub(crate) use self::{
    allocation::{AllocationRequest, Elasticity, PoolRequest, workload},
    optimize_mode::Mode,
    status::is_true,
};
