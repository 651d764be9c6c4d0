//! The part of a pod's state that decisions need. The operator fills it from Kubernetes, `flexor local` from processes.

use std::fmt;

use flexor_rendezvous::{ContainerFailure, PodName};
use jiff::Timestamp;

use super::problem::PodProblem;

/// What is known of one pod.
#[derive(Clone, Debug, PartialEq)]
pub struct PodView {
    /// Its name.
    pub name: PodName,
    /// The name of its pool.
    pub pool: String,
    /// Its id within the job. A replacement gets a new one.
    pub id: u64,
    /// Its index within the pool. A replacement takes it over.
    pub index: u32,
    /// The revision of the spec that it was built from.
    pub revision: String,
    /// Whether its deletion has begun.
    pub deleting: bool,
    /// Whether it holds or waits for a node's resources, and nothing is under way that would free them.
    pub holds_resources: bool,
    /// The state of its main container.
    pub state: PodState,
    /// What only Kubernetes knows of it.
    pub details: PodDetails,
}

/// What only Kubernetes knows of a pod.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodDetails {
    /// Its UID.
    pub uid: Option<String>,
    /// The node that it is on.
    pub node: Option<String>,
    /// The nodes that it was built to avoid.
    pub avoided_nodes: Vec<String>,
    /// Its main container's memory limit, in bytes.
    pub memory: Option<u64>,
    /// Its main container's CPU request.
    pub millicores: Option<u64>,
    /// Why it is being evicted or preempted.
    pub disruption: Option<Disruption>,
    /// When its main container failed or was stopped, and the end of its log.
    pub last_output: Option<(Timestamp, String)>,
}

/// The state of a pod's main container.
#[derive(Clone, Debug, PartialEq)]
pub enum PodState {
    /// It is being scheduled or started.
    Starting,
    /// It cannot start.
    Stuck(PodProblem),
    /// It has run since this time.
    Running(Timestamp),
    /// Its command, and the training in it, succeeded.
    Succeeded,
    /// Its command failed.
    Failed(ContainerFailure),
    /// Something other than its command ended it. The text completes a sentence that begins with the pod.
    Disrupted(String),
}

/// Why Kubernetes ends a pod, with its message. `Display` completes a sentence that begins with the pod.
#[derive(Clone, Debug, PartialEq)]
pub enum Disruption {
    /// The scheduler needs its resources for a pod of higher priority.
    Preempted(String),
    /// Any other cause, such as a drain or pressure on the node.
    Evicted(String),
}

impl PodView {
    /// Whether it has not ended and is not being deleted.
    pub fn is_alive(&self) -> bool {
        !self.deleting && !self.state.has_ended()
    }
}

impl PodState {
    /// The state of a container that exited with `code`, and whose log ends with `last_output`.
    pub fn exited(code: i32, last_output: &str) -> Self {
        let lines: Vec<_> = last_output.trim_end().lines().collect();
        let tail: String = lines[lines.len().saturating_sub(12)..].iter().map(|line| format!("\n{line}")).collect();
        match code {
            0 => Self::Succeeded,
            // SIGKILL or SIGTERM. PID 1 gives these codes only if it was stopped from outside.
            137 | 143 => Self::Disrupted(format!("was stopped (exit code {code})")),
            _ => {
                let how = format!("exited with code {code}{}{tail}", if tail.is_empty() { "" } else { ":" });
                Self::Failed(ContainerFailure { how, exit_code: code.try_into().ok(), is_out_of_memory: false })
            }
        }
    }

    /// The state of a pod whose command never ran. `how` completes a sentence that begins with the pod.
    pub fn unstarted(how: String) -> Self {
        Self::Failed(ContainerFailure { how, ..ContainerFailure::default() })
    }

    /// Whether the container has ended.
    pub fn has_ended(&self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed(_) | Self::Disrupted(_))
    }
}

impl Disruption {
    /// The reason of its incident and its event.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Preempted(_) => "Preempted",
            Self::Evicted(_) => "Evicted",
        }
    }
}

impl fmt::Display for Disruption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Preempted(message) => write!(f, "was preempted: {message}"),
            Self::Evicted(message) => write!(f, "was evicted: {message}"),
        }
    }
}
