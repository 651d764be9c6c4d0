//! Remembers recent failures, to tell a bug from bad luck and to back off from a crash loop.

use std::time::{Duration, Instant};

use crate::{Cause, FailureKind, Remedy, Rule, Step, remedy::FreeRestarts};

/// The delay after the second failure of a crash loop.
const FIRST_DELAY: Duration = Duration::from_millis(100);
/// The delay before the second free restart without progress. It doubles, so that they outlast a brief outage.
const FIRST_FREE_DELAY: Duration = Duration::from_secs(1);
const MAX_DELAY: Duration = Duration::from_secs(60);
/// Failures that are further apart are no crash loop.
const CRASH_LOOP_WINDOW: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct FailureHistory {
    /// The last error, and how often in a row it has come.
    last_error: Option<(Fingerprint, u32)>,
    crash_loop: Option<CrashLoop>,
    free_restarts: FreeRestarts,
    free_restart_at: Option<Instant>,
}

/// What is the same when a bug strikes again.
#[derive(Debug, PartialEq)]
struct Fingerprint {
    step: Step,
    last_line: String,
}

/// Rounds in a row that have failed with no step saved.
#[derive(Clone, Copy, Debug)]
struct CrashLoop {
    failures: u32,
    last_failure: Instant,
}

impl FailureHistory {
    /// Notes that a round has ended for `cause`, at the job's `step`.
    pub fn record(&mut self, cause: &Cause, step: Step, has_saved: bool, now: Instant) {
        if has_saved {
            self.crash_loop = None;
        }
        if cause.failure().is_none() {
            return;
        }
        self.last_error = fingerprint(cause, step).map(|error| (error, self.repeats(cause, step) + 1));
        if !has_saved {
            let earlier = self.crash_loop.filter(|earlier| now < earlier.last_failure + CRASH_LOOP_WINDOW);
            let failures = earlier.map_or(1, |earlier| earlier.failures + 1);
            self.crash_loop = Some(CrashLoop { failures, last_failure: now });
        }
    }

    /// How often in a row this error has already come at this step.
    pub fn repeats(&self, cause: &Cause, step: Step) -> u32 {
        let same = self.last_error.as_ref().filter(|(error, _)| Some(error) == fingerprint(cause, step).as_ref());
        same.map_or(0, |(_, count)| *count)
    }

    /// One failure is no loop, and each further one waits a quarter longer.
    pub fn crash_loop_resumes_at(&self) -> Option<Instant> {
        let CrashLoop { failures, last_failure } = self.crash_loop?;
        let factor = 1.25f64.powi(failures.checked_sub(2)?.min(50) as i32);
        Some(last_failure + FIRST_DELAY.mul_f64(factor).min(MAX_DELAY))
    }

    pub fn free_restarts(&self) -> FreeRestarts {
        self.free_restarts
    }

    /// When the next free restart may begin.
    pub fn free_restart_at(&self) -> Option<Instant> {
        self.free_restart_at
    }

    /// Counts `remedy` if it is a free restart, and returns whether it is.
    pub fn count_free_restart(&mut self, cause: &Cause, remedy: Remedy, rules: &[Rule]) -> bool {
        self.free_restarts.count(cause, remedy, rules)
    }

    /// Makes the restart that was just counted wait for longer than the one before.
    pub fn delay_free_restart(&mut self, now: Instant) {
        let doublings = self.free_restarts.by_default.checked_sub(2).map(|count| count.min(16));
        self.free_restart_at = doublings.map(|count| now + (FIRST_FREE_DELAY * (1 << count)).min(MAX_DELAY));
    }

    /// Call this when the job has made progress.
    pub fn forget_free_restarts(&mut self) {
        self.free_restarts = FreeRestarts::default();
        self.free_restart_at = None;
    }
}

/// `None` for a worker that was killed or cut off, whose last line says nothing about a bug.
fn fingerprint(cause: &Cause, step: Step) -> Option<Fingerprint> {
    let failure = cause.failure().filter(|it| {
        !matches!(it.kind, FailureKind::Hardware | FailureKind::HostMemory | FailureKind::Network)
            && it.exit_code != Some(137)
    })?;
    Some(Fingerprint { step, last_line: failure.last_lines.lines().last()?.into() })
}

#[cfg(test)]
mod tests {
    use super::{FailureKind::*, *};
    use crate::{Failure, remedy::Circumstances};

    fn failed(kind: FailureKind, code: u8, last_lines: &str) -> Cause {
        let failure = Failure { kind, exit_code: Some(code), last_lines: last_lines.into(), ..Failure::default() };
        Cause::WorkerFailed("a".into(), failure)
    }

    fn remedy(history: &FailureHistory, cause: &Cause, step: u64) -> Remedy {
        let given = Circumstances {
            rules: &[],
            has_stepped: true,
            may_grow: false,
            has_restarts_left: true,
            max_restarts: 3,
            repeats: history.repeats(cause, Step(step)),
            max_repeats: Some(2),
            free_restarts: history.free_restarts(),
        };
        Remedy::choose(cause, given)
    }

    #[test]
    fn only_the_same_error_at_the_same_step_is_a_repeat() {
        let mut history = FailureHistory::default();
        let bug = failed(Script, 1, "KeyError");
        for step in [6, 7, 7] {
            assert_eq!(remedy(&history, &bug, 7), Remedy::Restart);
            history.record(&bug, Step(step), true, Instant::now());
        }
        assert_eq!(remedy(&history, &bug, 7), Remedy::FailRepeated);
        assert_eq!(remedy(&history, &bug, 8), Remedy::Restart);
        assert_eq!(remedy(&history, &failed(Script, 1, "OSError"), 7), Remedy::Restart);
        assert_eq!(remedy(&history, &failed(Script, 137, "KeyError"), 7), Remedy::Restart);
    }

    #[test]
    fn a_device_that_stays_missing_costs_the_pod_its_place() {
        let mut history = FailureHistory::default();
        let missing = failed(DeviceMissing, 1, "No CUDA GPUs are available");
        history.record(&missing, Step(7), false, Instant::now());
        assert_eq!(remedy(&history, &missing, 7), Remedy::AvoidNode);
    }

    #[test]
    fn a_crash_loop_backs_off_until_a_round_saves_a_step() {
        let mut history = FailureHistory::default();
        let now = Instant::now();
        let mut delay = |has_saved| {
            history.record(&failed(Script, 1, ""), Step(0), has_saved, now);
            history.crash_loop_resumes_at().map_or(0, |at| (at - now).as_millis())
        };
        assert_eq!([false; 3].map(&mut delay), [0, 100, 125]);
        assert_eq!([false; 100].map(&mut delay)[99], 60_000);
        assert_eq!([true, false].map(delay), [0, 0]);
    }
}
