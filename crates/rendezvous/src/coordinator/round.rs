//! The life of one round, from its start until it can be closed.
//!
//! | From | To | When |
//! |---|---|---|
//! | `Running` | `AwaitingSave` | a resize is wanted, and stopping now would lose work |
//! | `Running`, `AwaitingSave` | `Holding` | a planned stop is urgent, or would lose little |
//! | `AwaitingSave`, `Holding` | an earlier phase | the reason for the stop, or the good moment, has passed |
//! | `Holding` | `Stopping` | the hold is complete: no seat is still `Running` |
//! | any | `Stopping` | a seat has failed or is lost, the workers hang, or a halt can wait no longer |
//! | `Stopping` | closed | every seat is `Exited`, `Lost` or, if the round parks, `Parked` |

use std::{sync::Arc, time::Instant};

use super::{
    agent::Agent,
    hang_detection::{self, Verdict},
    heartbeat_loss::{LossDetector, Pace},
    job_state::JobState,
    planned_stop::{PlannedStop, Resize, StopRequest, has_little_to_lose},
    seat::{Seat, SeatState, Seats},
};
use crate::{Activity, Cause, Notice, Progress, Round, RoundLayout, Stage, Step, clock::Clock};

/// A round that has started, and has not been closed.
#[derive(Debug)]
pub struct ActiveRound {
    pub seats: Seats,
    pub world_size: u32,
    /// `None` if the round was adopted. Its pods have had the layout from the earlier coordinator.
    pub layout: Option<Arc<RoundLayout>>,
    pub started: Instant,
    pub phase: Phase,
    /// The furthest that any pod has come.
    pub progress: Progress,
    /// Who waits for whom, while nothing moves.
    pub stall: Option<String>,
    /// Whether the account has been set to the step that the round resumed from.
    pub is_accounted_for: bool,
    /// Whether it has been decided which pods the next round leaves out.
    pub has_chosen_retirements: bool,
    /// Whether the pods that stay keep their workers for the next round. It is decided when the round begins to stop.
    pub parks: Option<bool>,
    pub losses: LossDetector,
    pub planned_stop: PlannedStop,
    /// When the last step ended.
    last_step: Option<Instant>,
}

/// Where a round is in its life. Agents are told a summary of it, as a [`Stage`].
#[derive(Debug)]
pub enum Phase {
    Running,
    AwaitingSave,
    /// The first half of a planned stop. It keeps a save from beginning on one pod while another is being stopped.
    Holding {
        is_urgent: bool,
    },
    Stopping {
        reason: StopReason,
        since: Instant,
    },
}

#[derive(Debug)]
pub enum StopReason {
    /// A resize, a halt, or a pod that leaves in an orderly manner.
    Planned(Cause),
    Hung(Cause),
    /// A seat has failed or is lost. The first cause is worked out once all have ended.
    Broken,
}

/// The seat that `agent` has in `round`, unless it has been lost from it.
pub fn seat_of<'a>(round: Option<&'a ActiveRound>, agent: &Agent) -> Option<&'a Seat> {
    round?.seats.of(agent)
}

impl ActiveRound {
    pub fn new(seats: Seats, world_size: u32, now: Instant) -> Self {
        Self {
            seats,
            world_size,
            layout: None,
            started: now,
            phase: Phase::Running,
            progress: Progress::default(),
            stall: None,
            is_accounted_for: false,
            has_chosen_retirements: false,
            parks: None,
            losses: LossDetector::new(now),
            planned_stop: PlannedStop::default(),
            last_step: None,
        }
    }

    pub fn number(&self) -> Round {
        self.seats.round()
    }

    /// What the agent in `seat` is told.
    pub fn stage(&self, seat: &Seat) -> Stage {
        match self.phase {
            Phase::Stopping { .. } if self.parks_in(seat) => Stage::Park,
            Phase::Running => Stage::Run,
            Phase::AwaitingSave => Stage::AwaitSave,
            Phase::Holding { is_urgent } => Stage::Hold { urgent: is_urgent },
            Phase::Stopping { .. } => Stage::Stop { planned: self.planned_cause().is_some() },
        }
    }

    /// What its owner is told.
    pub fn activity(&self, job: &JobState, clock: &mut Clock) -> Activity {
        let heartbeats = self.seats.taken().map(|seat| job.agents[&seat.pod].liveness.last_heartbeat());
        if clock.reached(heartbeats.max().unwrap_or(clock.now) + job.settings.heartbeat_timeout) {
            Activity::Unreachable
        } else if self.is_stopping() {
            Activity::Stopping { planned: self.planned_cause().is_some_and(|cause| !cause.is_incident()) }
        } else if self.seats.has_vacancies() {
            Activity::Reconnecting
        } else {
            let resize_to = self.planned_stop.resize_to();
            Activity::Training { pods: self.seats.count(), world_size: self.world_size, resize_to }
        }
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.phase, Phase::Stopping { .. })
    }

    /// Why it is stopping, if that was planned.
    pub fn planned_cause(&self) -> Option<&Cause> {
        match &self.phase {
            Phase::Stopping { reason: StopReason::Planned(cause), .. } => Some(cause),
            _ => None,
        }
    }

    /// Takes in one pod's progress. If that has new steps, returns when the last of them ended.
    pub fn record_progress(&mut self, theirs: &Progress, now: Instant) -> Option<Instant> {
        let ours = &mut self.progress;
        ours.saved_steps = ours.saved_steps.max(theirs.saved_steps);
        ours.resumed_at = ours.resumed_at.or(theirs.resumed_at);
        ours.may_save |= theirs.may_save;
        if theirs.steps >= ours.steps {
            ours.snapshot_step = theirs.snapshot_step.or(ours.snapshot_step);
        }
        if theirs.steps <= ours.steps {
            return None;
        }
        ours.steps = theirs.steps;
        ours.trained = theirs.trained;
        self.last_step = self.last_step.max(now.checked_sub(theirs.idle));
        self.last_step
    }

    pub fn find_lost_seats(&mut self, job: &JobState, clock: &mut Clock) {
        let pace = if self.is_stopping() || self.seats.is_broken() {
            Pace::Interrupted
        } else {
            Pace::Training { last_step: self.last_step, step_time: self.progress.time_of(Step(1)) }
        };
        self.losses.find_lost_seats(job, &mut self.seats, pace, clock);
    }

    /// Stops a round that is broken or hung, or whose halt is overdue. Returns a warning when it begins to stall.
    pub fn stop_if_it_cannot_go_on(&mut self, job: &JobState, clock: &mut Clock) -> Option<Notice> {
        self.planned_stop.record_halt(job.is_halted(), clock.now);
        if self.seats.is_broken() {
            // Workers that ended because a pod is leaving, or the job is halted, are no fault. A pod that vanished is.
            let has_lost_a_pod = self.seats.taken().any(|seat| seat.lost.is_some() && !seat.is_agent_leaving);
            let planned = self.planned_stop.forced_cause(&self.seats).filter(|_| !has_lost_a_pod);
            self.stop(planned.map_or(StopReason::Broken, StopReason::Planned), clock.now);
            return None;
        }

        let was_stalled = self.stall.is_some();
        self.stall = match hang_detection::judge(&self.seats, self.progress.steps, job.settings.hang_timeout) {
            Some(Verdict::Hung(cause)) => {
                self.stop(StopReason::Hung(cause), clock.now);
                return None;
            }
            Some(Verdict::Stalled(message)) => Some(message),
            None => None,
        };
        let warning = self.stall.clone().filter(|_| !was_stalled).map(|message| Notice::Warning("Stalled", message));

        if self.planned_stop.is_halt_overdue(self.stall.is_some(), &job.settings, clock) {
            self.stop(StopReason::Planned(Cause::Halted), clock.now);
        }
        warning
    }

    /// Takes a healthy round one phase closer to its planned stop, or lets it run if none is wanted.
    pub fn work_toward_a_planned_stop(&mut self, job: &JobState, resize: Option<Resize>, clock: &mut Clock) {
        match self.planned_stop.request(&self.seats, resize, &job.settings, clock) {
            None => self.phase = Phase::Running,
            Some(StopRequest { is_urgent: false, .. }) if !self.has_little_to_lose(job, clock.now) => {
                self.phase = Phase::AwaitingSave;
            }
            Some(StopRequest { cause, is_urgent }) if self.is_hold_complete(job, is_urgent, clock.now) => {
                self.stop(StopReason::Planned(cause), clock.now);
            }
            Some(StopRequest { is_urgent, .. }) => self.phase = Phase::Holding { is_urgent },
        }
    }

    /// Whether it is stopping, and on each pod that is not lost its workers are gone or parked.
    pub fn can_close(&self) -> bool {
        let is_clear = |seat: &Seat| match seat.state() {
            SeatState::Exited | SeatState::Lost => true,
            SeatState::Running | SeatState::Held | SeatState::Exiting => false,
            SeatState::Parked => self.parks_in(seat),
        };
        let awaits_vacant_seats = || self.seats.has_vacancies() && !self.seats.are_vacancies_lost;
        self.is_stopping() && !awaits_vacant_seats() && self.seats.taken().all(is_clear)
    }

    fn parks_in(&self, seat: &Seat) -> bool {
        self.parks == Some(true) && !seat.retires && !seat.is_leaving()
    }

    /// Whether the round is holding, and a stop would now interrupt no save.
    fn is_hold_complete(&self, job: &JobState, is_urgent: bool, now: Instant) -> bool {
        let may_stop = |seat: &Seat| match seat.state() {
            SeatState::Held | SeatState::Parked => true,
            SeatState::Exiting | SeatState::Exited | SeatState::Lost => true,
            // An urgent stop does not wait for a pod that does not answer.
            SeatState::Running => is_urgent && !job.is_responsive(&job.agents[&seat.pod], now),
        };
        matches!(self.phase, Phase::Holding { .. }) && self.seats.taken().all(may_stop)
    }

    fn has_little_to_lose(&self, job: &JobState, now: Instant) -> bool {
        // One worker that pauses after a save is enough, since the others cannot finish a step without it.
        let is_asked_to_pause = !matches!(self.phase, Phase::Running);
        let paused = is_asked_to_pause && self.seats.taken().any(|seat| seat.work.progress.paused);
        let has_saved = job.account.has_saved() || self.progress.saved_steps.is_some();
        has_little_to_lose(&Progress { paused, ..self.progress }, now - self.started, has_saved)
    }

    fn stop(&mut self, reason: StopReason, now: Instant) {
        self.phase = Phase::Stopping { reason, since: now };
        self.stall = None;
    }
}
