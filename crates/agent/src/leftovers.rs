//! The processes that a script leaves running when it succeeds, such as an upload of its last checkpoint.

use std::time::{Duration, Instant};

use crate::process::{self, Pid};

/// Helpers that end with their parent, such as PyTorch's compile workers, are gone by then and are not mentioned.
const QUIET_WAIT: Duration = Duration::from_secs(2);
/// Past the grace period, they are waited for while they read or write at least this fast.
const MIN_BYTES_PER_SECOND: f64 = 100e3;
const MAX_WAIT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leftovers {
    since: Instant,
    /// When they were last checked, and what they had read and written by then.
    last_check: Option<(Instant, u64)>,
    /// The wait ends here at the latest.
    deadline: Instant,
}

impl Leftovers {
    pub fn new(now: Instant) -> Self {
        Self { since: now, last_check: None, deadline: now + MAX_WAIT }
    }

    /// When next to check on the processes that are `left`, or None if the wait is over.
    pub fn wait(&mut self, left: &[Pid], grace: Duration, is_leaving: bool, now: Instant) -> Option<Instant> {
        if left.is_empty() {
            return None;
        }
        if is_leaving {
            // The other half is for the last snapshot.
            self.deadline = self.deadline.min(now + grace / 2);
        }
        let due = self.last_check.map_or(self.since + QUIET_WAIT.min(grace), |(at, _)| at + grace).min(self.deadline);
        if now < due {
            return Some(due);
        }
        let names =
            Vec::from_iter(left.iter().take(5).map(|&pid| format!("{} ({pid})", process::name_of(pid)))).join(", ");
        let bytes = process::activity_of(left).io_bytes;
        match self.last_check.replace((now, bytes)) {
            None => tracing::info!("the script has ended; waiting for what it has left running: {names}"),
            Some((at, before)) => {
                let is_busy = bytes.abs_diff(before) as f64 > MIN_BYTES_PER_SECOND * (now - at).as_secs_f64();
                if !is_busy || now >= self.deadline {
                    tracing::warn!("killing what the script has left running for {:.0?}: {names}", now - self.since);
                    return None;
                }
            }
        }
        Some(self.deadline.min(now + grace))
    }
}
