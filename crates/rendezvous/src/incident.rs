//! The kinds of incident, and the other causes that end a round.
//!
//! To add a kind, add a variant to [`Cause`] and follow the compiler's errors: they lead to its reason, its pod and its
//! message here, and to its default remedy in `remedy.rs`. Then return it from the code that detects it. For a round
//! that has already stopped, that is `coordinator/diagnosis.rs`.

use std::{fmt, time::Duration};

use crate::{Failure, FailureKind, PodName};

/// Why a round ended, or a pod was found at fault.
#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// A worker failed.
    WorkerFailed(PodName, Failure),
    /// Workers hung, as described. The pod is known if one rank can be blamed.
    WorkerHung(Option<PodName>, String),
    /// A pod's container failed.
    PodFailed(PodName, ContainerFailure),
    /// A pod failed its health check, as described.
    CheckFailed(PodName, String),
    /// A pod is slow, as described.
    Straggler(PodName, String),
    /// A pod vanished. Its name is not known if it never reached this coordinator.
    PodLost(Option<PodName>, LossReason),
    /// A pod was deleted, evicted or signalled.
    PodLeft(PodName),
    /// A pod reached neither the coordinator nor its neighbour.
    Partitioned(PodName),
    /// A worker has to start again without what its standby imported, for this reason.
    ColdStart(PodName, String),
    /// Workers found that they cannot go on in place, for this reason.
    InPlaceFailed(String),
    /// The job changes size, or swaps pods.
    Resize {
        /// The pods before.
        from: u32,
        /// The pods after.
        to: u32,
    },
    /// The job is being suspended or ended.
    Halted,
}

/// How a pod's container failed: its launcher did, or it ran out of memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ContainerFailure {
    /// The end of a sentence about the pod.
    pub how: String,
    /// Absent if its command never ran.
    pub exit_code: Option<u8>,
    /// Whether the kernel killed it for using up its memory.
    pub is_out_of_memory: bool,
}

/// How a pod was found to be lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LossReason {
    /// Its connection closed, and its peers' collectives failed or its owner gave it up.
    Closed,
    /// Nothing came from it for this long.
    Silent(Duration),
}

impl Cause {
    /// Its name in status and in events.
    pub fn reason(&self) -> &'static str {
        match self {
            _ if self.is_out_of_memory() => "OutOfMemory",
            Self::WorkerFailed(_, failure) => match failure.kind {
                FailureKind::Hardware => "HardwareFault",
                FailureKind::DeviceMemory => "DeviceOutOfMemory",
                FailureKind::DeviceMissing => "DeviceMissing",
                FailureKind::Network => "NetworkFault",
                _ => "WorkerFailed",
            },
            Self::WorkerHung(..) => "WorkerHung",
            Self::PodFailed(..) => "PodFailed",
            Self::CheckFailed(..) => "CheckFailed",
            Self::Straggler(..) => "Straggler",
            Self::PodLost(..) => "PodLost",
            Self::PodLeft(_) => "PodLeft",
            Self::Partitioned(_) => "Partitioned",
            Self::ColdStart(..) => "ColdStart",
            Self::InPlaceFailed(_) => "InPlaceFailed",
            Self::Resize { .. } => "Resized",
            Self::Halted => "Halted",
        }
    }

    /// The pod where it began.
    pub fn pod(&self) -> Option<&PodName> {
        match self {
            Self::WorkerFailed(pod, _)
            | Self::PodFailed(pod, _)
            | Self::CheckFailed(pod, _)
            | Self::Straggler(pod, _)
            | Self::PodLeft(pod)
            | Self::Partitioned(pod)
            | Self::ColdStart(pod, _) => Some(pod),
            Self::PodLost(pod, _) | Self::WorkerHung(pod, _) => pod.as_ref(),
            Self::InPlaceFailed(_) | Self::Resize { .. } | Self::Halted => None,
        }
    }

    /// Whether it is a fault, and not something that Flexor chose to do.
    pub fn is_incident(&self) -> bool {
        !matches!(self, Self::Resize { .. } | Self::Halted | Self::ColdStart(..) | Self::InPlaceFailed(_))
    }

    /// The cause for a failure that the agent of `pod` has reported.
    pub(crate) fn of_worker(pod: PodName, failure: Failure) -> Self {
        if failure.is_hang {
            let message = format!("in pod {pod}, {failure}");
            Self::WorkerHung(Some(pod), message)
        } else {
            Self::WorkerFailed(pod, failure)
        }
    }

    pub(crate) fn failure(&self) -> Option<&Failure> {
        if let Self::WorkerFailed(_, failure) = self { Some(failure) } else { None }
    }

    pub(crate) fn is_out_of_memory(&self) -> bool {
        matches!(
            self,
            Self::WorkerFailed(_, Failure { kind: FailureKind::HostMemory, .. })
                | Self::PodFailed(_, ContainerFailure { is_out_of_memory: true, .. })
        )
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WorkerFailed(pod, failure) => match failure.kind {
                FailureKind::Hardware => write!(f, "the hardware of pod {pod} failed: {failure}"),
                FailureKind::HostMemory => write!(f, "pod {pod} ran out of memory, and {failure}"),
                FailureKind::DeviceMissing => write!(f, "pod {pod} could not open its accelerator: {failure}"),
                FailureKind::Network => write!(f, "the network failed in pod {pod}: {failure}"),
                _ => write!(f, "in pod {pod}, {failure}"),
            },
            Self::WorkerHung(_, how) => f.write_str(how),
            Self::PodFailed(pod, failure) => write!(f, "pod {pod} {}", failure.how),
            Self::CheckFailed(pod, why) => write!(f, "pod {pod} failed its health check twice: {why}"),
            Self::Straggler(pod, why) => write!(f, "pod {pod} is slow: {why}"),
            Self::PodLost(None, _) => f.write_str("a pod of the running round did not reconnect"),
            Self::PodLost(Some(pod), LossReason::Closed) => write!(f, "pod {pod} died"),
            Self::PodLost(Some(pod), LossReason::Silent(time)) => write!(f, "pod {pod} was silent for {time:.1?}"),
            Self::PodLeft(pod) => write!(f, "pod {pod} was told to stop"),
            Self::Partitioned(pod) => write!(f, "pod {pod} lost both the coordinator and a peer"),
            Self::ColdStart(pod, why) => write!(f, "pod {pod} needs a colder start: {why}"),
            Self::InPlaceFailed(why) => write!(f, "training cannot go on in place: {why}"),
            Self::Resize { from, to } if from == to => f.write_str("new pods, or a new strategy, take over"),
            Self::Resize { from, to } => write!(f, "the job goes from {from} to {to} pods"),
            Self::Halted => f.write_str("the job was stopped"),
        }
    }
}
