//! Why a healthy round is to stop (a resize, a halt, or a pod that leaves), and how long that may wait for a save.

use std::time::{Duration, Instant};

use super::seat::Seats;
use crate::{Cause, Progress, Settings, Step, clock::Clock};

/// In a job that has never saved, a round that is younger than this has little to lose.
const YOUNG_ROUND: Duration = Duration::from_secs(60);
/// How long a script whose source mentions saving is given to make its first save.
const FIRST_SAVE_WAIT: Duration = Duration::from_secs(30);

/// The stops that one round has been asked for, and since when.
#[derive(Debug, Default)]
pub struct PlannedStop {
    halted_since: Option<Instant>,
    resize: Option<PendingResize>,
}

/// Another round should replace this one.
#[derive(Clone, Copy, Debug)]
pub struct Resize {
    /// The pods in the next round.
    pub to: u32,
    /// Whether the workers cannot train at the present size, so that no save will come.
    pub is_urgent: bool,
}

#[derive(Debug)]
pub struct StopRequest {
    pub cause: Cause,
    /// Whether it goes ahead even if that loses unsaved steps.
    pub is_urgent: bool,
}

#[derive(Clone, Copy, Debug)]
struct PendingResize {
    to: u32,
    since: Instant,
}

impl PlannedStop {
    pub fn record_halt(&mut self, is_halted: bool, now: Instant) {
        self.halted_since = is_halted.then(|| self.halted_since.unwrap_or(now));
    }

    /// The cause of a stop that the coordinator has no say in: a pod is leaving, or the job is halted.
    pub fn forced_cause(&self, seats: &Seats) -> Option<Cause> {
        let pod_left = seats.taken().find(|seat| seat.is_leaving()).map(|seat| Cause::PodLeft(seat.pod.clone()));
        pod_left.or(self.halted_since.map(|_| Cause::Halted))
    }

    /// Whether a halt must stop the workers without a hold. Stalled workers would never complete one.
    pub fn is_halt_overdue(&self, is_stalled: bool, settings: &Settings, clock: &mut Clock) -> bool {
        self.halted_since.is_some_and(|since| is_stalled || clock.reached(since + settings.resize_deadline))
    }

    /// The pods in the next round, while a resize is pending.
    pub fn resize_to(&self) -> Option<u32> {
        self.resize.map(|resize| resize.to)
    }

    /// The stop that is wanted now, if any. A `resize` becomes urgent once it has waited for the resize deadline.
    pub fn request(
        &mut self,
        seats: &Seats,
        resize: Option<Resize>,
        settings: &Settings,
        clock: &mut Clock,
    ) -> Option<StopRequest> {
        let since = self.resize.take().map_or(clock.now, |pending| pending.since);
        if let Some(cause) = self.forced_cause(seats) {
            return Some(StopRequest { cause, is_urgent: true });
        }
        let Resize { to, is_urgent } = resize?;
        self.resize = Some(PendingResize { to, since });
        let is_urgent = is_urgent || clock.reached(since + settings.resize_deadline);
        Some(StopRequest { cause: Cause::Resize { from: seats.count(), to }, is_urgent })
    }
}

/// Whether stopping now loses little, in a round that started `age` ago.
pub fn has_little_to_lose(progress: &Progress, age: Duration, has_saved: bool) -> bool {
    match progress.steps {
        Step(0) => age < YOUNG_ROUND,
        _ if progress.paused || progress.unsaved_steps() == Step(0) => true,
        _ if has_saved => false,
        _ => progress.trained < YOUNG_ROUND && (!progress.may_save || progress.trained >= FIRST_SAVE_WAIT),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resize_waits_whenever_a_save_is_worth_waiting_for() {
        let cases = [
            // steps, saved, seconds, may_save, has_saved, go ahead
            (0, None, 5, true, true, true),
            (0, None, 600, true, true, false),
            (100, Some(100), 600, true, true, true),
            (101, Some(100), 600, true, true, false),
            (40, None, 2, false, true, false),
            (40, None, 2, false, false, true),
            (40, None, 2, true, false, false),
            (800, None, 40, true, false, true),
            (2000, None, 100, false, false, false),
        ];
        for case @ (steps, saved, seconds, may_save, has_saved, expected) in cases {
            let trained = Duration::from_secs(seconds);
            let progress =
                Progress { steps: Step(steps), saved_steps: saved.map(Step), trained, may_save, ..Default::default() };
            assert_eq!(has_little_to_lose(&progress, trained, has_saved), expected, "{case:?}");
        }
    }
}
