//! Follows the steps and saves of one pod's workers, and keeps a stop from cutting a save short.
//!
//! A save is more than its calls of `torch.save`: a script writes several files and then renames them. So a save counts
//! as under way from its first call until the next step begins, or until no call has come for a while. It may also
//! begin shortly before that call, since the script may open its file first. So the safe time to signal a worker is
//! while it is held at the start of the step that follows a save. If it has already gone into that step, or into its
//! first, it gets a short margin afterwards in which to begin another save.
//!
//! A Loop needs no such guesses. It is asked to pause, and until it has, a planned stop waits for it as for a save.
//!
//! Each process that steps or saves, and each Loop, is known by its connection.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use flexor_rendezvous::{Progress, Stage, Step};

use crate::worker_channel::{AgentMessage, ConnectionId, Responder};

/// How long a worker is held for a stop to arrive. It then goes on, in case the others wait for it in a save.
const HOLD_TIME: Duration = Duration::from_secs(1);
/// How long a script may take to get from one of its calls to the next.
const MARGIN: Duration = Duration::from_millis(100);

/// What is waiting for a save. That decides how long after its last call the save counts as finished.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SaveWait {
    /// A resize, which can wait long.
    Resize,
    /// A planned stop, which cannot.
    PlannedStop,
    /// The stop after a fault. It does not wait for a collective save at all, since that cannot finish.
    Fault,
}

#[derive(Debug, Default)]
pub struct ProgressTracker {
    steps: Step,
    /// When the first and the last step ended.
    span: Option<(Instant, Instant)>,
    saved_steps: Option<Step>,
    resumed_at: Option<Step>,
    saves: HashMap<ConnectionId, Save>,
    loops: HashMap<ConnectionId, Loop>,
    held: Vec<HeldWorker>,
    /// The processes that have taken a step.
    trainers: HashSet<ConnectionId>,
    /// The processes that have gone from a save into a step, which has not yet ended.
    stepping_after_save: HashSet<ConnectionId>,
    /// Until when each process may be about to save.
    save_expected_until: HashMap<ConnectionId, Instant>,
    /// A script's last act is often a save. Its exit status comes just after its connection closes, and a stop must not
    /// come between the two.
    exit_expected_until: Option<Instant>,
}

impl ProgressTracker {
    pub fn steps(&self) -> Step {
        self.steps
    }

    pub fn report(&self, now: Instant) -> Progress {
        let (first, last) = self.span.unwrap_or((now, now));
        // The first step's start is not seen, so it is taken to be as long as the others.
        let trained = (last - first).mul_f64(self.steps.0 as f64 / self.steps.0.saturating_sub(1).max(1) as f64);
        Progress {
            steps: self.steps,
            trained,
            idle: now - last,
            saved_steps: self.saved_steps,
            paused: self.held.iter().any(|held| held.next == Action::Step) || self.next_loop_release().is_some(),
            may_save: false,
            resumed_at: self.resumed_at,
            snapshot_step: None,
        }
    }

    /// `stage` is `None` once the workers have been signalled.
    pub fn step_begins(&mut self, responder: Responder, stage: Option<Stage>, now: Instant) {
        self.end_save(responder.connection);
        let is_stop_near = stage.is_some_and(|stage| stage != Stage::Run);
        if is_stop_near && !self.saves.contains_key(&responder.connection) && self.loops.is_empty() {
            self.held.push(HeldWorker { responder, until: now + HOLD_TIME, next: Action::Step });
        } else {
            self.release(&responder, Action::Step, now);
        }
    }

    pub fn step_ends(&mut self, connection: ConnectionId, steps: Step, now: Instant) {
        self.trainers.insert(connection);
        if self.stepping_after_save.remove(&connection) || steps == Step(1) {
            self.save_expected_until.insert(connection, now + MARGIN);
        }
        if steps > self.steps {
            self.steps = steps;
            self.span = Some((self.span.map_or(now, |(first, _)| first), now));
        }
    }

    /// `stage` is `None` once the workers have been signalled: a save in a signal handler is never delayed.
    ///
    /// Nor is a save to a local file, since the script may have truncated the file already. The stop waits for it
    /// instead. The exception is a script that takes no steps, which has no better place to be held.
    pub fn save_begins(&mut self, responder: Responder, collective: bool, stage: Option<Stage>, now: Instant) {
        let may_delay = match self.saves.get(&responder.connection) {
            Some(save) => self.steps == Step(0) && !save.is_in_a_call(),
            None => self.steps == Step(0) || collective,
        };
        let next = Action::Save { collective };
        if may_delay && self.loops.is_empty() && matches!(stage, Some(Stage::Hold { .. } | Stage::Stop { .. })) {
            self.held.push(HeldWorker { responder, until: now + HOLD_TIME, next });
        } else {
            self.release(&responder, next, now);
        }
    }

    /// One call has returned. The save as a whole lasts until [`Self::end_save`].
    pub fn save_ends(&mut self, connection: ConnectionId, collective: bool, ok: bool, now: Instant) {
        let Some(save) = self.saves.get_mut(&connection) else { return };
        let calls = save.calls(collective);
        *calls = calls.saturating_sub(1);
        save.last_call = now;
        // A Loop resumes from its own snapshots, whatever else the script saves.
        if ok && !save.is_in_a_call() && self.loops.is_empty() {
            self.saved_steps = self.saved_steps.max(Some(save.steps));
        }
    }

    /// The script has gone on to something else, so its save is over, unless that goes on in the background.
    pub fn end_save(&mut self, connection: ConnectionId) {
        self.saves.retain(|&saver, save| saver != connection || save.is_in_a_call());
        self.save_expected_until.remove(&connection);
    }

    pub fn loop_begins(&mut self, responder: Responder, first_step: Step) {
        if self.steps == Step(0) {
            self.resumed_at = Some(first_step);
        }
        self.add_loop(responder);
    }

    /// A planned stop waits for this Loop from now on. One that has outlived its round has steps that are not saved.
    pub fn add_loop(&mut self, responder: Responder) {
        self.loops
            .insert(responder.connection, Loop { responder, earlier_steps: self.steps, state: LoopState::Running });
    }

    /// A parked Loop cannot pause or save, so nothing waits for it.
    pub fn loop_parks(&mut self, connection: ConnectionId) {
        self.loops.remove(&connection);
    }

    pub fn loop_saves(&mut self, connection: ConnectionId, steps: Step) {
        let saved = self.loops.get(&connection).map(|it| Step(it.earlier_steps.0.saturating_add(steps.0)));
        self.saved_steps = self.saved_steps.max(saved);
    }

    pub fn ask_loops_to_pause(&mut self) {
        for running in self.loops.values_mut().filter(|it| it.state == LoopState::Running) {
            running.state = LoopState::AskedToPause;
            running.responder.send(AgentMessage::Pause);
        }
    }

    pub fn loop_pauses(&mut self, connection: ConnectionId, now: Instant) {
        self.loops.entry(connection).and_modify(|it| it.state = LoopState::PausedUntil(now + HOLD_TIME));
    }

    /// When the first of the paused Loops is to go on.
    pub fn next_loop_release(&self) -> Option<Instant> {
        self.loops.values().filter_map(Loop::paused_until).min()
    }

    pub fn disconnected(&mut self, connection: ConnectionId, now: Instant) {
        self.loops.remove(&connection);
        if self.saves.remove(&connection).is_some() {
            self.exit_expected_until = Some(now + MARGIN);
        }
        self.save_expected_until.remove(&connection);
        self.held.retain(|held| held.responder.connection != connection || held.next == Action::Step);
    }

    /// Lets all held workers go on. A paused Loop still stays until its time is up.
    pub fn release_all(&mut self, now: Instant) {
        for held in &mut self.held {
            held.until = now;
        }
        self.release_expired(now);
    }

    /// Lets the held workers and the paused Loops whose time is up go on.
    pub fn release_expired(&mut self, now: Instant) {
        for held in Vec::from_iter(self.held.extract_if(.., |held| held.until <= now)) {
            self.release(&held.responder, held.next, now);
        }
        for paused in self.loops.values_mut().filter(|it| it.paused_until().is_some_and(|until| until <= now)) {
            paused.state = LoopState::Running;
            paused.responder.send(AgentMessage::Proceed);
        }
    }

    pub fn is_saving(&self, wait: SaveWait, now: Instant) -> bool {
        if wait != SaveWait::Fault && !self.loops.is_empty() {
            return self.loops.values().any(|it| it.paused_until().is_none())
                || self.saves.values().any(Save::is_in_a_call);
        }
        (wait != SaveWait::Fault && self.margins().any(|until| now < until))
            || self.saves.iter().any(|(&connection, save)| match wait {
                SaveWait::Fault if save.collective_calls > 0 => false,
                _ => save.is_in_a_call() || now < save.last_call + self.quiet_time(connection, wait),
            })
    }

    /// The next time at which a held worker is released, or [`Self::is_saving`] may change its answer.
    pub fn next_change(&self, wait: SaveWait, now: Instant) -> Option<Instant> {
        let save_ends = self.saves.iter().map(|(&connection, save)| save.last_call + self.quiet_time(connection, wait));
        let releases = self.held.iter().map(|held| held.until);
        save_ends.chain(self.margins()).filter(|&end| end > now).chain(releases).min()
    }

    /// The ends of the margins in which no save is seen, and a planned stop waits all the same.
    fn margins(&self) -> impl Iterator<Item = Instant> {
        self.save_expected_until.values().copied().chain(self.exit_expected_until)
    }

    fn release(&mut self, responder: &Responder, next: Action, now: Instant) {
        match next {
            Action::Step => {
                self.stepping_after_save.insert(responder.connection);
                self.save_expected_until.insert(responder.connection, now + MARGIN);
            }
            Action::Save { collective } => self.begin_call(responder.connection, collective, now),
        }
        responder.send(AgentMessage::Proceed);
    }

    /// How long after its last call a save counts as finished, if no step follows.
    fn quiet_time(&self, connection: ConnectionId, wait: SaveWait) -> Duration {
        match wait {
            SaveWait::Resize if self.steps > Step(0) => Duration::from_secs(60),
            // A process that only saves for another may never be quiet for this long.
            SaveWait::PlannedStop if self.trainers.contains(&connection) => Duration::from_secs(2),
            _ => MARGIN,
        }
    }

    fn begin_call(&mut self, connection: ConnectionId, collective: bool, now: Instant) {
        let new = Save { steps: self.steps, local_calls: 0, collective_calls: 0, last_call: now };
        let save = self.saves.entry(connection).or_insert(new);
        if !save.is_in_a_call() {
            save.steps = self.steps;
        }
        *save.calls(collective) += 1;
    }
}

#[derive(Debug)]
struct Loop {
    responder: Responder,
    /// The round's steps before it began.
    earlier_steps: Step,
    state: LoopState,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum LoopState {
    Running,
    AskedToPause,
    /// It is never released sooner: another pod's agent may have heard of the stop before this one.
    PausedUntil(Instant),
}

/// The save that one process has under way.
#[derive(Debug)]
struct Save {
    steps: Step,
    /// The calls that have not yet returned.
    local_calls: u32,
    collective_calls: u32,
    last_call: Instant,
}

/// A process that waits for [`AgentMessage::Proceed`].
#[derive(Debug)]
struct HeldWorker {
    responder: Responder,
    until: Instant,
    next: Action,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Step,
    Save { collective: bool },
}

impl Loop {
    fn paused_until(&self) -> Option<Instant> {
        if let LoopState::PausedUntil(until) = self.state { Some(until) } else { None }
    }
}

impl Save {
    fn is_in_a_call(&self) -> bool {
        self.local_calls + self.collective_calls > 0
    }

    fn calls(&mut self, collective: bool) -> &mut u32 {
        if collective { &mut self.collective_calls } else { &mut self.local_calls }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOLD: Option<Stage> = Some(Stage::Hold { urgent: false });
    const SECOND: Duration = Duration::from_secs(1);

    fn responder(connection: u64) -> Responder {
        Responder::closed(ConnectionId(connection))
    }

    fn after_ten_steps(now: Instant) -> ProgressTracker {
        let mut tracker = ProgressTracker::default();
        tracker.step_ends(ConnectionId(0), Step(10), now);
        tracker
    }

    #[test]
    fn a_save_of_two_files_is_under_way_until_the_next_step_begins() {
        let now = Instant::now();
        let mut tracker = after_ten_steps(now);
        tracker.save_begins(responder(0), false, Some(Stage::Run), now);
        tracker.save_ends(ConnectionId(0), false, true, now);
        tracker.save_begins(responder(0), false, HOLD, now + SECOND);
        assert!(tracker.held.is_empty(), "the second file is not delayed");
        tracker.save_ends(ConnectionId(0), false, true, now + SECOND);
        assert!(tracker.is_saving(SaveWait::Resize, now + 30 * SECOND));

        tracker.step_begins(responder(0), HOLD, now + 30 * SECOND);
        assert!(!tracker.is_saving(SaveWait::Resize, now + 30 * SECOND));
        assert_eq!(tracker.report(now + 30 * SECOND).saved_steps, Some(Step(10)));
    }

    #[test]
    fn a_script_that_saves_after_every_step_is_stopped_only_while_it_is_paused() {
        let now = Instant::now();
        let stop = Some(Stage::Stop { planned: true });
        let mut tracker = after_ten_steps(now);
        tracker.step_begins(responder(0), Some(Stage::Run), now);
        assert!(tracker.is_saving(SaveWait::PlannedStop, now), "it may have opened its file already");
        assert!(!tracker.is_saving(SaveWait::Fault, now), "a fault does not wait for a guess");
        assert_eq!(tracker.next_change(SaveWait::PlannedStop, now), Some(now + MARGIN));
        assert!(!tracker.is_saving(SaveWait::PlannedStop, now + MARGIN));
        for (step, is_expected) in [(11, true), (12, false)] {
            let end = now + step * SECOND;
            tracker.step_ends(ConnectionId(0), Step(step.into()), end);
            assert_eq!(tracker.is_saving(SaveWait::PlannedStop, end), is_expected, "after step {step}");
        }

        tracker.save_begins(responder(0), false, stop, now);
        tracker.save_ends(ConnectionId(0), false, true, now);
        tracker.step_begins(responder(0), stop, now);
        assert!(tracker.report(now).paused, "or it would race the signal to its next save");
        assert!(!tracker.is_saving(SaveWait::PlannedStop, now));
    }

    #[test]
    fn a_process_that_only_saves_is_not_waited_for_between_its_calls_once_a_stop_is_urgent() {
        let now = Instant::now();
        let mut tracker = after_ten_steps(now);
        tracker.save_begins(responder(7), false, HOLD, now);
        assert!(tracker.is_saving(SaveWait::PlannedStop, now + SECOND));
        tracker.save_ends(ConnectionId(7), false, true, now + SECOND);
        let later = now + SECOND + MARGIN;
        assert!(tracker.is_saving(SaveWait::Resize, later) && !tracker.is_saving(SaveWait::PlannedStop, later));
    }

    #[test]
    fn a_new_collective_save_waits_for_the_stop_but_not_for_ever() {
        let now = Instant::now();
        let mut tracker = after_ten_steps(now);
        tracker.save_begins(responder(0), true, HOLD, now);
        tracker.release_expired(now + HOLD_TIME / 2);
        assert!(!tracker.is_saving(SaveWait::Resize, now + HOLD_TIME / 2));

        assert_eq!(tracker.next_change(SaveWait::Resize, now), Some(now + HOLD_TIME));
        tracker.release_expired(now + HOLD_TIME);
        assert!(tracker.is_saving(SaveWait::Resize, now + HOLD_TIME));
        assert!(!tracker.is_saving(SaveWait::Fault, now + HOLD_TIME), "after a fault a collective save cannot finish");
    }

    #[test]
    fn a_planned_stop_waits_until_every_loop_has_paused_and_a_pause_ends_only_with_time() {
        let now = Instant::now();
        let mut tracker = ProgressTracker::default();
        for connection in [0, 1] {
            tracker.loop_begins(responder(connection), Step(100));
        }
        tracker.loop_pauses(ConnectionId(0), now);
        assert!(tracker.is_saving(SaveWait::PlannedStop, now) && !tracker.is_saving(SaveWait::Fault, now));

        tracker.loop_pauses(ConnectionId(1), now);
        tracker.release_all(now);
        assert!(!tracker.is_saving(SaveWait::PlannedStop, now) && tracker.report(now).paused);
        tracker.release_expired(now + HOLD_TIME);
        assert!(tracker.is_saving(SaveWait::PlannedStop, now + HOLD_TIME));
    }

    #[test]
    fn a_background_save_holds_the_step_at_which_it_began_and_a_failed_one_holds_none() {
        let now = Instant::now();
        let mut tracker = after_ten_steps(now);
        tracker.save_begins(responder(0), true, Some(Stage::Run), now);
        tracker.step_ends(ConnectionId(0), Step(15), now);
        tracker.save_ends(ConnectionId(0), true, true, now);
        tracker.save_begins(responder(0), true, Some(Stage::Run), now);
        tracker.save_ends(ConnectionId(0), true, false, now);
        assert_eq!(tracker.report(now).saved_steps, Some(Step(10)));
    }
}
