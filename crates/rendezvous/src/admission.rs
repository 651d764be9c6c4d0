//! How many agents a coordinator accepts, and how it refuses one.

/// How many more agents a job may have than its roster has pods. New pods may connect before they are listed.
pub const MAX_UNLISTED: usize = 64;

/// Why an agent is not let in.
#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// It cannot be part of this job, for this reason.
    Never(String),
    /// The job is full, or has ended and the agent belongs to the next one at this address. It should connect again.
    NotNow,
}

/// Refuses one more agent if the job already has too many `agents` for the number of `pods` that it should have.
pub fn check_capacity(agents: usize, pods: usize) -> Result<(), Refusal> {
    if agents < pods + MAX_UNLISTED { Ok(()) } else { Err(Refusal::NotNow) }
}
