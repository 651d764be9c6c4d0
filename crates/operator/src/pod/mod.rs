//! A job's pods: how one is built from the template, and how its status is read.

mod build;
mod cache;
mod gang_scheduling;
mod new_pod;
mod observe;
mod ownership;
mod problem;
mod revision;
mod scheduling;
mod view;
mod worker_env;

pub(crate) use self::{
    build::build,
    cache::PodCache,
    gang_scheduling::{enqueue, pod_group},
    ownership::{object_name, owner_reference},
    revision::fingerprint,
    scheduling::{NodeConstraints, NodeView, ResourceList},
};
pub use self::{
    build::{AgentImage, launch_flag},
    new_pod::NewPod,
    problem::{PodProblem, ProblemKind, Shortage},
    revision::revision,
    view::{Disruption, PodDetails, PodState, PodView},
    worker_env::variables,
};
