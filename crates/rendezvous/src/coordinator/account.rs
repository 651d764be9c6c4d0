//! The job's account: the steps and the time that were kept, and those that restarts have lost.

use std::time::{Duration, Instant};

use flexor_api::RoundTotals;

use crate::{JobProgress, Notice, Progress, Restart, Restored, Round, Step, restart_budget::RESET_AFTER};

#[derive(Debug, Default)]
pub struct Account {
    pub ledger: RoundTotals,
    /// Whether the last round that took steps was stopped by plan, which lets its last save finish.
    pub was_stop_planned: bool,
    first_step: Option<Instant>,
    last_step: Option<Instant>,
    /// The first round that was interrupted since the last step.
    interrupted: Option<Round>,
}

impl Account {
    pub fn new(ledger: RoundTotals) -> Self {
        Self { ledger, ..Self::default() }
    }

    pub fn has_saved(&self) -> bool {
        self.ledger.kept_steps > 0
    }

    pub fn has_stepped(&self) -> bool {
        self.has_saved() || self.last_step.is_some()
    }

    /// Whether a round got the job any further. A job that has never saved may keep its work in a way that is not
    /// seen, so a long round counts there.
    pub fn is_progress(&self, progress: &Progress) -> bool {
        progress.saved_steps > Some(Step(0)) || (!self.has_saved() && progress.trained >= RESET_AFTER)
    }

    /// Whether the job has trained for long enough since its last charged failure, with a save in that time, to have
    /// its restart budget reset.
    pub fn has_earned_a_reset(&self, running: &Progress) -> bool {
        let saved_time = Duration::from_millis(self.ledger.calm_milliseconds);
        saved_time + running.trained >= RESET_AFTER && (!saved_time.is_zero() || running.saved_steps.is_some())
    }

    /// An agent that belongs to a later call of torchrun shows that the calls before it have finished.
    pub fn record_finished_launches(&mut self, launches: u32) {
        self.ledger.finished_launches = self.ledger.finished_launches.max(launches);
    }

    /// Notes that the running round has come as far as `progress`, and that its last step ended `at`.
    pub fn record_steps(&mut self, progress: &Progress, at: Instant) -> Option<Notice> {
        self.first_step = self.first_step.or(at.checked_sub(progress.trained));
        let interrupted = self.interrupted.take();
        let step_before = self.last_step.replace(at);
        Some(Notice::Resumed { after: interrupted?, downtime: at.saturating_duration_since(step_before?) })
    }

    /// Closes a round that was cut short: the next one goes back to its last save.
    pub fn interrupt(&mut self, round: Round, progress: &Progress) {
        self.keep(round, progress, progress.saved_steps.unwrap_or_default());
        self.interrupted.get_or_insert(round);
    }

    /// Closes a round that was cut short before it said what it had loaded. It may have gone back, so the furthest
    /// step and snapshot stay in the account, for the next restart to count from.
    pub fn interrupt_unreported(&mut self, round: Round, progress: &Progress) {
        let before = self.ledger.clone();
        if progress.steps > Step(0) {
            let undone = before.kept_steps.saturating_sub(self.steps_before(progress));
            let lost_time = undone.saturating_mul(before.step_microseconds) / 1000;
            self.ledger.kept_milliseconds = before.kept_milliseconds.saturating_sub(lost_time);
        }
        self.interrupt(round, progress);
        self.ledger.reached_step = self.ledger.reached_step.max(before.reached_step);
        self.ledger.snapshot_step = self.ledger.snapshot_step.max(before.snapshot_step);
    }

    /// Closes a round whose workers all succeeded.
    pub fn finish(&mut self, round: Round, progress: &Progress) {
        self.keep(round, progress, progress.steps);
        self.ledger.reached_step = 0;
        self.ledger.finished_launches = self.ledger.finished_launches.saturating_add(1);
    }

    /// Moves the account to the step that `round` has resumed from. A Loop reports that step as `first_step`. For any
    /// other script it is worked out from the number of the snapshot that was `restored`.
    pub fn restart(&mut self, round: Round, restored: Restored, first_step: Option<Step>) -> Restart {
        let ledger = &mut self.ledger;
        let restored =
            Restored { step: if restored.is_live { ledger.snapshot_step } else { restored.step }, ..restored };
        let number = restored.step.unwrap_or(0);
        let last_snapshot = ledger.snapshot_step.unwrap_or(0);
        if ledger.finished_launches > 0 && ledger.reached_step == 0 && ledger.kept_steps > 0 {
            return self.begin_launch(round, restored, first_step.unwrap_or(Step(number)));
        }
        let is_last_save = self.was_stop_planned && restored.step >= Some(last_snapshot) && !restored.is_one_of_several;
        // The script counts its steps from 0. From here on, so does the account.
        if is_last_save && first_step.is_none() && number.checked_add(1) == Some(ledger.kept_steps) {
            ledger.kept_steps = number;
            ledger.reached_step = ledger.reached_step.saturating_sub(1);
        }
        let kept = ledger.kept_steps;
        let mut reached = ledger.reached_step.max(kept);
        let step = match (restored.step, first_step) {
            _ if restored.is_one_of_several => {
                kept.saturating_sub(last_snapshot.saturating_sub(restored.step.unwrap_or(last_snapshot)))
            }
            // Going on in place loses one step at most, so this is a later Loop, which counts from 0 again.
            (_, Some(first_step)) if restored.is_live && first_step.0.saturating_add(1) < reached => reached,
            (_, Some(first_step)) => first_step.0,
            // The script numbers its snapshots by something longer than a step, such as an epoch.
            (Some(_), None) if number.max(last_snapshot) < kept / 2 => match number < last_snapshot {
                true => (u128::from(kept) * u128::from(number) / u128::from(last_snapshot)) as u64,
                false => kept,
            },
            // A script whose steps are not seen has come at least as far as its snapshots.
            (_, None) => {
                reached = reached.max(last_snapshot);
                number
            }
        };

        let milliseconds = |steps: u64| steps.saturating_mul(ledger.step_microseconds) / 1000;
        let lost_time = milliseconds(kept.saturating_sub(step));
        let found_time = milliseconds(step.min(reached).saturating_sub(kept));
        ledger.kept_milliseconds = ledger.kept_milliseconds.saturating_sub(lost_time).saturating_add(found_time);
        ledger.kept_steps = step;
        ledger.reached_step = step;
        ledger.snapshot_step = restored.step;
        Restart {
            round,
            restored,
            step: Step(step),
            lost_steps: Step(reached.saturating_sub(step)),
            has_lost_saves: step < reached && (number < last_snapshot || step.saturating_add(1) < kept),
            lost_pods: Vec::new(),
            why_restarted: None,
        }
    }

    /// A failure has been charged, so the time toward a reset of the restart budget starts again.
    pub fn record_charge(&mut self) {
        self.ledger.calm_milliseconds = 0;
    }

    /// The job's step, in a round that has come as far as `progress`.
    pub fn step(&self, progress: &Progress) -> Step {
        Step(self.steps_before(progress).saturating_add(progress.steps.0))
    }

    pub fn job_progress(&self, running: &Progress) -> JobProgress {
        JobProgress {
            shards: None,
            steps: self.step(running),
            kept: Duration::from_millis(self.ledger.kept_milliseconds) + running.trained,
            first_step: self.first_step,
            last_step: self.last_step,
        }
    }

    /// The launcher's next call of torchrun counts steps of its own, and takes nothing from the one before.
    fn begin_launch(&mut self, round: Round, restored: Restored, step: Step) -> Restart {
        self.ledger.kept_steps = step.0;
        self.ledger.reached_step = step.0;
        self.ledger.snapshot_step = restored.step;
        Restart {
            round,
            restored,
            step,
            lost_steps: Step(0),
            has_lost_saves: false,
            lost_pods: Vec::new(),
            why_restarted: None,
        }
    }

    /// The steps that a round began with. Where it has not said, they are counted from the saves.
    fn steps_before(&self, progress: &Progress) -> u64 {
        progress.resumed_at.map_or(self.ledger.kept_steps, |step| step.0)
    }

    fn keep(&mut self, round: Round, progress: &Progress, steps: Step) {
        let milliseconds = progress.time_of(steps).as_millis() as u64;
        self.ledger.round = round.0;
        self.ledger.snapshot_step = progress.snapshot_step.or(self.ledger.snapshot_step);
        // A round that took no step leaves the loss before it for the next one to count.
        if progress.steps == Step(0) {
            return;
        }
        let first = self.steps_before(progress);
        self.ledger.kept_steps = first.saturating_add(steps.0);
        self.ledger.reached_step = first.saturating_add(progress.steps.0);
        self.ledger.step_microseconds = progress.time_of(Step(1)).as_micros() as u64;
        self.ledger.kept_milliseconds += milliseconds;
        self.ledger.calm_milliseconds += milliseconds;
    }
}
