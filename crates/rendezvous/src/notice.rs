//! The events that a coordinator reports to its owner. One typed reason feeds the condition, the event and the log.

use std::{fmt, time::Duration};

use crate::{Cause, PodName, Remedy, Restored, Round, Step};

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
    /// A problem that changes nothing yet: the event's reason, and its message.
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
    /// An incident or a resize in a parameter-server job. Training may go on through it.
    TaskIncident {
        /// The latest round.
        round: Round,
        /// What it was.
        cause: Cause,
        /// What is done about it.
        remedy: Remedy,
    },
    /// A round has reported the step that it resumed from.
    Restarted(Restart),
    /// The first step after an interruption has ended.
    Resumed {
        /// The first round that was interrupted since the step before.
        after: Round,
        /// The time between the two steps.
        downtime: Duration,
    },
}

/// The step that a round resumed from, and the work that was lost.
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
    /// Why the workers were started again, if their script had asked to go on in place.
    pub why_restarted: Option<String>,
}

impl fmt::Display for Restart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { round, restored, step, lost_steps, .. } = self;
        match restored.step {
            _ if restored.is_live => write!(f, "round {round} goes on in place at step {step}")?,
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
        if let Some(why) = &self.why_restarted {
            write!(f, ". It is a restart, because {why}")?;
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
            Self::Warning(_, message) => f.write_str(message),
            Self::Interrupted {
                cause: cause @ (Cause::PodFailed(..) | Cause::CheckFailed(..) | Cause::Straggler(..)),
                ..
            }
            | Self::TaskIncident { cause, .. } => cause.fmt(f),
            Self::Interrupted { round, cause, lost_steps, .. } => {
                write!(f, "round {round} ended (unsaved steps: {lost_steps}): {cause}")
            }
            Self::Restarted(restart) => restart.fmt(f),
            Self::Resumed { downtime, .. } => write!(f, "training resumed after {:.2} s", downtime.as_secs_f64()),
        }
    }
}
