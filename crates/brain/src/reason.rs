//! Why the allocator chose a size, as a type and as a sentence for the job's status.

use std::fmt;

/// Why a job has the size that it has. Each `speed` is that of the other size, as a multiple of the present one's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(missing_docs, reason = "each variant's sentence is in `Display`")]
pub enum Reason {
    Waits { needs: u32, fit: u32 },
    Queues { needs: u32 },
    Starts { pods: u32, measured: Option<u32> },
    Conforms { from: u32, to: u32 },
    Grows { from: u32, to: u32, speed: f64, uncertainty: f64 },
    MakesRoom { from: u32, to: u32, speed: f64 },
    Sheds { from: u32, to: u32, speed: f64 },
    Packs { from: u32, to: u32, speed: f64 },
    NoRoom { pods: u32, next: u32, speed: f64 },
    DoesNotPay { pods: u32, next: u32, speed: f64 },
    Measuring { pods: u32 },
    AtMost { pods: u32 },
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Waits { needs, fit } => write!(f, "waits: it needs {needs} pods at once, and {fit} would fit"),
            Self::Queues { needs } => write!(f, "waits with its {needs} pods behind a job that has waited long"),
            Self::Starts { pods, measured: None } => write!(f, "starts at {pods}, with no size measured yet"),
            Self::Starts { pods, measured: Some(maximum) } => {
                write!(f, "starts at {pods}, by a profile of sizes up to {maximum}")
            }
            Self::Conforms { from, to } => {
                write!(f, "goes from {from} to {to}, since {from} is no size that it may have")
            }
            Self::Grows { from, to, speed, uncertainty } => {
                write!(
                    f,
                    "grows from {from} to {to}, for {speed:.2}x the speed, give or take {:.0}%",
                    uncertainty * 100.0
                )
            }
            Self::MakesRoom { from, to, speed } => {
                write!(f, "shrinks from {from} to {to}, at {speed:.2}x the speed, for jobs that need the room more")
            }
            Self::Sheds { from, to, speed } => {
                write!(f, "shrinks from {from} to {to}, which still has {speed:.2}x the speed")
            }
            Self::Packs { from, to, speed } => {
                write!(f, "moves from {from} nodes to {to}, for up to {speed:.2}x the speed")
            }
            Self::NoRoom { pods, next, speed } => {
                write!(f, "stays at {pods}: {next} would have {speed:.2}x the speed, but the room is taken")
            }
            Self::DoesNotPay { pods, next, speed } => {
                write!(f, "stays at {pods}: {next} would have only {speed:.2}x the speed")
            }
            Self::Measuring { pods } => write!(f, "stays at {pods} until its steps have been timed there"),
            Self::AtMost { pods } => write!(f, "stays at {pods}, the most that it may have"),
        }
    }
}
