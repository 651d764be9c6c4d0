//! A job's pods: how one is built, and what is made of its status.

mod build;
mod index;
mod needs;
mod observe;
mod queue;

pub use build::{AgentImage, NewPod, launch_flag, revision, variables};
pub(crate) use build::{build, fingerprint, owner_reference, secret_name};
use flexor_rendezvous::{ContainerFailure, PodName};
pub(crate) use index::Index;
use jiff::Timestamp;
pub(crate) use needs::{Demand, NodeView, Reach};
pub(crate) use queue::{enqueue, pod_group};

/// What is known of one pod.
#[derive(Clone, Debug, PartialEq)]
pub struct PodView {
    /// Its name.
    pub name: PodName,
    /// The name of its pool.
    pub pool: String,
    /// Its id within the job.
    pub id: u64,
    /// Its place within the pool.
    pub index: u32,
    /// The [`revision`] that it was built from.
    pub revision: String,
    /// Whether its deletion has begun.
    pub deleting: bool,
    /// Whether it holds, or waits for, a node's resources, with nothing under way that would free them.
    pub lingers: bool,
    /// Its main container.
    pub state: PodState,
    /// The rest.
    pub details: Details,
}

/// What only Kubernetes knows of a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Details {
    /// Its UID.
    pub uid: Option<String>,
    /// The node that it is on.
    pub node: Option<String>,
    /// The nodes that it was made to avoid.
    pub avoids: Vec<String>,
    /// Its main container's limit, in bytes.
    pub memory: Option<u64>,
    /// The processors that its main container asks for, in thousandths.
    pub millicores: Option<u64>,
    /// Why it is being evicted or preempted.
    pub disruption: Option<Trouble>,
    /// When its main container failed or was stopped, and the end of its log.
    pub last_words: Option<(Timestamp, String)>,
}

/// The state of a pod's main container.
#[derive(Clone, Debug, PartialEq)]
pub enum PodState {
    /// It is being scheduled or started.
    Coming,
    /// It cannot start.
    Stuck(Trouble),
    /// It has run since then.
    Running(Timestamp),
    /// Its command, and the training in it, succeeded.
    Succeeded,
    /// Its command failed.
    Failed(ContainerFailure),
    /// Something other than its command ended it, as described.
    Disrupted(String),
}

/// Why a job lacks a pod, in the user's terms.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    /// The condition's reason.
    pub reason: &'static str,
    /// What happened, and the cure.
    pub message: String,
}

impl PodState {
    /// The state of a container that exited with `code`, having said `last_words`.
    pub fn exited(code: i32, last_words: &str) -> Self {
        let lines: Vec<_> = last_words.trim_end().lines().collect();
        let said: String = lines[lines.len().saturating_sub(12)..].iter().map(|line| format!("\n{line}")).collect();
        match code {
            0 => Self::Succeeded,
            // The agent's PID 1 exits so when it was told to stop, or was killed from outside.
            137 | 143 => Self::Disrupted(format!("was stopped (exit code {code})")),
            _ => {
                let how = format!("exited with code {code}{}{said}", if said.is_empty() { "" } else { ":" });
                Self::Failed(ContainerFailure { how, exit_code: code.try_into().ok(), is_out_of_memory: false })
            }
        }
    }

    /// The state of a pod whose command never ran, as the end of a sentence about the pod describes.
    pub fn unstarted(how: String) -> Self {
        Self::Failed(ContainerFailure { how, ..ContainerFailure::default() })
    }

    /// Whether the container has ended.
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed(_) | Self::Disrupted(_))
    }
}
