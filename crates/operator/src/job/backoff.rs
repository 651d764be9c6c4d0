//! The growing delay before a job creates pods again, after some have failed or been refused.

use std::time::{Duration, Instant};

const MAX_DELAY: Duration = Duration::from_secs(60);
/// The delay is reset after this long without a lost pod.
const RESET_AFTER: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct Backoff {
    last: Option<Failure>,
    until: Option<Instant>,
}

#[derive(Clone, Copy, Debug)]
struct Failure {
    /// How many failures came directly before it.
    earlier: u32,
    time: Instant,
    step: u64,
}

impl Backoff {
    /// Counts one failure, of however many pods, at the job's `step`.
    ///
    /// A pod that `was_disrupted` from outside resets the delay if the job has made progress: that is no crash loop.
    pub fn record(&mut self, step: u64, was_disrupted: bool, now: Instant) {
        let recent = self.last.filter(|last| now < last.time + RESET_AFTER && !(was_disrupted && step > last.step));
        let earlier = recent.map_or(0, |last| last.earlier + 1);
        self.last = Some(Failure { earlier, time: now, step });
        self.wait(Duration::from_secs((1 << earlier.min(16)) - 1).min(MAX_DELAY), now);
    }

    pub fn wait(&mut self, time: Duration, now: Instant) {
        self.until = Some(now + time);
    }

    pub fn left(&self, now: Instant) -> Duration {
        self.until.map(|until| until.saturating_duration_since(now)).unwrap_or_default()
    }
}
