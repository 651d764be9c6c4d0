//! A pod's attempts to join a running job in place. After a few that fail, it joins by a restart of all workers.

use std::time::{Duration, Instant};

use flexor_rendezvous::{FailureKind, Outcome};

/// How long joiners may take to come to their Loop.
const PREPARATION_TIMEOUT: Duration = Duration::from_secs(900);
const MAX_FAILURES: u32 = 3;
/// As a shell reports SIGKILL.
const KILLED: u8 = 137;

/// How far the current workers have come in joining.
#[derive(Clone, Copy, Debug, Default)]
pub enum Joining {
    /// They started with their round, or have joined.
    #[default]
    Done,
    /// They run under a provisional round.
    Preparing { earlier_failures: u32, deadline: Instant },
    /// They have a seat, and are yet to take the state in.
    Seated { earlier_failures: u32 },
}

impl Joining {
    pub fn prepare(earlier_failures: u32, now: Instant) -> Self {
        Self::Preparing { earlier_failures, deadline: now + PREPARATION_TIMEOUT }
    }

    /// What it becomes when the workers are given a round.
    pub fn seated(self) -> Self {
        match self {
            Self::Preparing { earlier_failures, .. } => Self::Seated { earlier_failures },
            other => other,
        }
    }

    /// Present while they prepare.
    pub fn deadline(self) -> Option<Instant> {
        if let Self::Preparing { deadline, .. } = self { Some(deadline) } else { None }
    }

    pub fn has_given_up(self, outcome: Option<&Outcome>) -> bool {
        self.failures(outcome) >= MAX_FAILURES
    }

    /// The failed attempts in a row, including this one if it has ended in `outcome`.
    pub fn failures(self, outcome: Option<&Outcome>) -> u32 {
        let (Self::Preparing { earlier_failures, .. } | Self::Seated { earlier_failures }) = self else { return 0 };
        match (self, outcome) {
            (_, None | Some(Outcome::Stopped | Outcome::Fenced)) => earlier_failures,
            (_, Some(Outcome::NeedsRestart(_))) => MAX_FAILURES,
            // A failure in a seat is charged to the job, so one that is likely to come again is not tried twice.
            (Self::Seated { .. }, Some(Outcome::Failed(failure)))
                if failure.exit_code != Some(KILLED) || failure.kind == FailureKind::HostMemory =>
            {
                MAX_FAILURES
            }
            _ => earlier_failures + 1,
        }
    }
}
