//! What a coordinator tells its owner. One typed reason feeds the condition, the event and the log.

use std::{fmt, time::Duration};

use crate::{Activity, Failure, FailureKind, PodName, Restored, Round, Step};

/// Something that has happened to a job.
#[derive(Clone, Debug, PartialEq)]
pub enum Notice {
    /// A round has started.
    Started {
        /// The round.
        round: Round,
        /// Its pods.
        pods: u32,
        /// Its workers.
        world_size: u32,
    },
    /// Something is amiss that changes nothing yet: a word for its kind, and its description.
    Warning(&'static str, String),
    /// A round has ended before training did, or a pod has been found at fault apart from that.
    Interrupted {
        /// The latest round.
        round: Round,
        /// Why.
        cause: Cause,
        /// What is done about it.
        remedy: Remedy,
        /// The steps since the script's last save.
        lost_steps: Step,
    },
    /// Something has befallen a parameter-server job, which may well train on.
    Happened {
        /// The latest round.
        round: Round,
        /// What it was.
        cause: Cause,
        /// What is done about it.
        remedy: Remedy,
    },
    /// It has become known where a round took training up.
    Restarted(Restart),
    /// The first step after an interruption has ended.
    Resumed {
        /// The first round that was interrupted since the step before.
        after: Round,
        /// The time between the two steps.
        downtime: Duration,
    },
}

/// Where a round took training up, and what that cost.
#[derive(Clone, Debug, PartialEq)]
pub struct Restart {
    /// The round.
    pub round: Round,
    /// What it loaded.
    pub restored: Restored,
    /// The job's step at its start.
    pub step: Step,
    /// The steps beyond that which the job had taken.
    pub lost_steps: Step,
    /// Whether some of those had been saved.
    pub has_lost_saves: bool,
    /// If so, some of the pods that had held them and are gone.
    pub lost_pods: Vec<PodName>,
}

/// Why a round ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// A worker failed.
    WorkerFailed(PodName, Failure),
    /// Workers stood still, as described. The pod is known if one rank can be blamed.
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

/// What is done about a cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Training goes on, for free.
    Resume,
    /// Training goes on, and that counts against `maxRestarts`.
    Restart,
    /// The pod is replaced.
    ReplacePod,
    /// The pod is replaced by one with more memory.
    MoreMemory,
    /// The pod is replaced, and the job keeps away from its node.
    AvoidNode,
    /// The pod is replaced, and every job keeps away from its node.
    BanNode,
    /// The job fails, with no restarts left.
    FailExhausted,
    /// The job fails, because this error keeps coming at this step.
    FailRepeated,
    /// The job fails, as one of the user's rules says.
    FailByRule,
    /// The job fails, because one shard of its data keeps failing.
    FailPoisoned,
    /// The job fails, because its free restarts get it no further.
    FailFutile,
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
            Self::Resize { .. } | Self::Halted => None,
        }
    }

    /// Whether it is a fault, and not something that Flexor chose to do.
    pub fn is_incident(&self) -> bool {
        !matches!(self, Self::Resize { .. } | Self::Halted | Self::ColdStart(..))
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

impl Remedy {
    /// Whether the script is held to account.
    pub fn is_charged(self) -> bool {
        matches!(
            self,
            Self::Restart
                | Self::FailExhausted
                | Self::FailRepeated
                | Self::FailByRule
                | Self::FailPoisoned
                | Self::FailFutile
        )
    }

    /// What becomes of a job that it ends, which allows `max_restarts`.
    pub(crate) fn ending(self, cause: &Cause, max_restarts: u32) -> Option<Activity> {
        let (reason, why) = match self {
            Self::FailExhausted => ("RestartsExhausted", format!("no restarts are left (the limit is {max_restarts})")),
            Self::FailRepeated => {
                ("ErrorRepeats", "the same error keeps coming at the same step (see maxRepeats)".into())
            }
            Self::FailByRule => ("FailureRule", "one of the failureRules ends the job".into()),
            Self::FailPoisoned => ("PoisonedShard", "a shard of the data keeps failing".into()),
            Self::FailFutile => (
                "NoProgress",
                "free restarts keep failing with no step saved (a higher maxRestarts allows more)".into(),
            ),
            _ => return None,
        };
        Some(Activity::Failed(reason, format!("{why}: {cause}")))
    }

    pub(crate) fn replaces_the_pod(self) -> bool {
        matches!(self, Self::ReplacePod | Self::MoreMemory | Self::AvoidNode | Self::BanNode)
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
            Self::PodFailed(pod, death) => write!(f, "pod {pod} {}", death.how),
            Self::CheckFailed(pod, why) => write!(f, "pod {pod} failed its health check twice: {why}"),
            Self::Straggler(pod, why) => write!(f, "pod {pod} is slow: {why}"),
            Self::PodLost(None, _) => f.write_str("a pod of the running round did not reconnect"),
            Self::PodLost(Some(pod), LossReason::Closed) => write!(f, "pod {pod} died"),
            Self::PodLost(Some(pod), LossReason::Silent(time)) => write!(f, "pod {pod} was silent for {time:.1?}"),
            Self::PodLeft(pod) => write!(f, "pod {pod} was told to stop"),
            Self::Partitioned(pod) => write!(f, "pod {pod} lost both the coordinator and a peer"),
            Self::ColdStart(pod, why) => write!(f, "pod {pod} needs a colder start: {why}"),
            Self::Resize { from, to } if from == to => f.write_str("new pods, or a new strategy, take over"),
            Self::Resize { from, to } => write!(f, "the job goes from {from} to {to} pods"),
            Self::Halted => f.write_str("the job was stopped"),
        }
    }
}

impl fmt::Display for Restart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { round, restored, step, lost_steps, .. } = self;
        match restored.step {
            None => write!(f, "round {round} found no snapshot, and starts at step {step}")?,
            Some(_) if restored.from_storage => write!(f, "round {round} resumes step {step} from storage")?,
            Some(_) => write!(f, "round {round} resumes step {step} from memory")?,
        }
        if *lost_steps > Step(0) {
            write!(f, ", though the job had reached step {}", step.0.saturating_add(lost_steps.0))?;
        }
        if !self.lost_pods.is_empty() {
            let pods = Vec::from_iter(self.lost_pods.iter().map(PodName::as_str));
            write!(f, ": later snapshots were lost with {}", pods.join(", "))?;
        }
        Ok(())
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Started { round, pods, world_size } => {
                write!(f, "round {round} started (pods: {pods}, workers: {world_size})")
            }
            Self::Warning(_, story) => f.write_str(story),
            Self::Interrupted {
                cause: cause @ (Cause::PodFailed(..) | Cause::CheckFailed(..) | Cause::Straggler(..)),
                ..
            }
            | Self::Happened { cause, .. } => cause.fmt(f),
            Self::Interrupted { round, cause, lost_steps, .. } => {
                write!(f, "round {round} ended (unsaved steps: {lost_steps}): {cause}")
            }
            Self::Restarted(restart) => restart.fmt(f),
            Self::Resumed { downtime, .. } => write!(f, "training resumed after {:.2} s", downtime.as_secs_f64()),
        }
    }
}
