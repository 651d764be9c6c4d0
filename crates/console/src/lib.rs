//! The client side of jobs on a cluster: the command line's verbs and the dashboard. It uses the user's credentials.
//!
//! A [`Summary`] is computed from a job's status alone. The terminal and the dashboard both show it.

mod actions;
mod cluster;
pub mod dashboard;
mod logs;
mod stacks;
mod submit;
mod summary;
pub mod text;

pub use cluster::{Cluster, JobEvent, Target};
pub use logs::{LogFilter, LogLine};
pub use stacks::Stack;
pub use submit::{Replicas, Submission};
pub use summary::Summary;

/// Why a verb failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no cluster to talk to.
    #[error("cannot find a cluster: {0}. Flexor takes the same kubeconfig as kubectl, and --context")]
    Config(String),
    /// A request failed.
    #[error("cannot {0}: {1}")]
    Api(String, String),
    /// What was asked for does not exist, or is not possible.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    fn api(action: impl Into<String>) -> impl FnOnce(kube::Error) -> Self {
        let why = |error| match error {
            kube::Error::Api(status)
                if status.code == 404 && status.details.as_ref().is_none_or(|it| it.name.is_empty()) =>
            {
                "this cluster has no such resource: install Flexor's chart, or choose another --context".into()
            }
            kube::Error::Api(status) => status.message,
            error => format!("{error}: see whether kubectl reaches the cluster"),
        };
        move |error| Self::Api(action.into(), why(error))
    }
}
