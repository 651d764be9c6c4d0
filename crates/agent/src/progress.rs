//! Follows the steps and saves of one pod's workers, and keeps a stop from cutting a save.
//!
//! A save is more than its calls: a script writes several files and then renames them. So it counts as under way
//! from its first call until the next step begins, or until it has been quiet for a while. It also begins a moment
//! before that call, since the script may open its file first. So a worker is signalled while it is paused at the step
//! that follows a save. If it has gone into that step, or into its first, it gets a moment after it to begin a save.
//!
//! A Loop needs no such guess. It is asked to pause, and until it has, a planned stop waits for it as for a save.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use flexor_rendezvous::{Progress, Stage, Step};

use crate::worker_channel::Responder;

/// How long a worker is paused for a stop to arrive. It then goes on, in case the others wait for it in a save.
const PAUSE: Duration = Duration::from_secs(1);

const MOMENT: Duration = Duration::from_millis(100);

/// How long after its last call a save is taken to be whole, when no step has followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Patience {
    /// For a resize that can wait.
    Long,
    /// For a planned stop that cannot.
    Short,
    /// After a fault. A collective save is not waited for at all, since it cannot finish.
    Least,
}

#[derive(Debug, Default)]
pub struct Tracker {
    steps: Step,
    /// When the first and the last step ended.
    span: Option<(Instant, Instant)>,
    saved_steps: Option<Step>,
    saves: HashMap<u64, Save>,
    paused: Vec<Paused>,
    /// The processes that have taken a step.
    trainers: HashSet<u64>,
    /// The processes that have gone from a save into a step, which has not yet ended.
    stepping: HashSet<u64>,
    /// Until when each process may well be about to save.
    expected_saves: HashMap<u64, Instant>,
    /// A script's last act is often a save. Its exit status comes a moment after its line closes, and must come first.
    saver_exits_until: Option<Instant>,
    loops: HashMap<u64, Loop>,
    resumed_at: Option<Step>,
}

#[derive(Debug)]
struct Loop {
    responder: Responder,
    /// The round's steps before it began.
    earlier_steps: Step,
    pace: Pace,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pace {
    Running,
    AskedToPause,
    /// It is never let go sooner: another pod's agent may have heard of the stop before this one.
    PausedUntil(Instant),
}

/// The save that one process has under way.
#[derive(Debug)]
struct Save {
    steps: Step,
    local_calls: u32,
    collective_calls: u32,
    last_call: Instant,
}

#[derive(Debug)]
struct Paused {
    responder: Responder,
    until: Instant,
    process: u64,
    before: Act,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Act {
    Step,
    Save { collective: bool },
}

impl Tracker {
    pub fn progress(&self, now: Instant) -> Progress {
        let (first, last) = self.span.unwrap_or((now, now));
        // The first step's start is not seen, so it is taken to be as long as the others.
        let trained = (last - first).mul_f64(self.steps.0 as f64 / self.steps.0.saturating_sub(1).max(1) as f64);
        Progress {
            steps: self.steps,
            trained,
            idle: now - last,
            saved_steps: self.saved_steps,
            paused: self.paused.iter().any(|paused| paused.before == Act::Step)
                || self.next_end_of_a_loops_pause().is_some(),
            may_save: false,
            resumed_at: self.resumed_at,
            snapshot_step: None,
        }
    }

    /// The script has gone on to something else, so its save is over, unless that goes on in the background.
    pub fn moves_on(&mut self, process: u64) {
        self.saves.retain(|&saver, save| saver != process || save.is_in_a_call());
        self.expected_saves.remove(&process);
    }

    pub fn step_begins(&mut self, process: u64, responder: Responder, stage: Option<Stage>, now: Instant) {
        self.moves_on(process);
        if stage.is_some_and(|stage| stage != Stage::Run) && !self.saves.contains_key(&process) && self.loops.is_empty()
        {
            self.paused.push(Paused { responder, until: now + PAUSE, process, before: Act::Step });
        } else {
            self.let_go(process, Act::Step, responder, now);
        }
    }

    pub fn step_ends(&mut self, process: u64, steps: Step, now: Instant) {
        self.trainers.insert(process);
        if self.stepping.remove(&process) || steps == Step(1) {
            self.expected_saves.insert(process, now + MOMENT);
        }
        if steps > self.steps {
            (self.steps, self.span) = (steps, Some((self.span.map_or(now, |(first, _)| first), now)));
        }
    }

    /// `stage` is `None` once the workers have been signalled: a save in a handler is never delayed.
    ///
    /// Nor is a save to a local file, since the script may have truncated the file already: the stop waits for it
    /// instead. Only a script that takes no steps has no better place to be paused.
    pub fn save_begins(
        &mut self,
        process: u64,
        collective: bool,
        responder: Responder,
        stage: Option<Stage>,
        now: Instant,
    ) {
        let may_delay = match self.saves.get(&process) {
            Some(save) => self.steps == Step(0) && !save.is_in_a_call(),
            None => self.steps == Step(0) || collective,
        };
        if may_delay && self.loops.is_empty() && matches!(stage, Some(Stage::Hold { .. } | Stage::Stop { .. })) {
            self.paused.push(Paused { responder, until: now + PAUSE, process, before: Act::Save { collective } });
        } else {
            self.let_go(process, Act::Save { collective }, responder, now);
        }
    }

    pub fn save_ends(&mut self, process: u64, collective: bool, ok: bool, now: Instant) {
        let Some(save) = self.saves.get_mut(&process) else { return };
        let calls = save.calls(collective);
        (*calls, save.last_call) = (calls.saturating_sub(1), now);
        // A Loop resumes from its own snapshots, whatever else the script saves.
        if ok && !save.is_in_a_call() && self.loops.is_empty() {
            self.saved_steps = self.saved_steps.max(Some(save.steps));
        }
    }

    pub fn loop_begins(&mut self, process: u64, first_step: Step, responder: Responder) {
        if self.steps == Step(0) {
            self.resumed_at = Some(first_step);
        }
        self.loops.insert(process, Loop { responder, earlier_steps: self.steps, pace: Pace::Running });
    }

    pub fn loop_saves(&mut self, process: u64, steps: Step) {
        let saved = self.loops.get(&process).map(|it| Step(it.earlier_steps.0.saturating_add(steps.0)));
        self.saved_steps = self.saved_steps.max(saved);
    }

    pub fn ask_loops_to_pause(&mut self) {
        for running in self.loops.values_mut().filter(|it| it.pace == Pace::Running) {
            running.pace = Pace::AskedToPause;
            running.responder.prompt();
        }
    }

    pub fn loop_pauses(&mut self, process: u64, now: Instant) {
        self.loops.entry(process).and_modify(|it| it.pace = Pace::PausedUntil(now + PAUSE));
    }

    pub fn next_end_of_a_loops_pause(&self) -> Option<Instant> {
        self.loops.values().filter_map(Loop::paused_until).min()
    }

    pub fn process_ends(&mut self, process: u64, now: Instant) {
        self.loops.remove(&process);
        if self.saves.remove(&process).is_some() {
            self.saver_exits_until = Some(now + MOMENT);
        }
        self.expected_saves.remove(&process);
        self.paused.retain(|paused| paused.process != process || paused.before == Act::Step);
    }

    /// Lets the paused workers go on: all of them, or those whose pause is over.
    pub fn resume(&mut self, all: bool, now: Instant) {
        for paused in self.paused.extract_if(.., |paused| all || paused.until <= now).collect::<Vec<_>>() {
            self.let_go(paused.process, paused.before, paused.responder, now);
        }
        for rested in self.loops.values_mut().filter(|it| it.paused_until().is_some_and(|until| until <= now)) {
            rested.pace = Pace::Running;
            rested.responder.answer();
        }
    }

    pub fn is_saving(&self, patience: Patience, now: Instant) -> bool {
        if patience != Patience::Least && !self.loops.is_empty() {
            return self.loops.values().any(|it| it.paused_until().is_none())
                || self.saves.values().any(Save::is_in_a_call);
        }
        (patience != Patience::Least && self.moments().any(|until| now < until))
            || self.saves.iter().any(|(&process, save)| match patience {
                Patience::Least if save.collective_calls > 0 => false,
                _ => save.is_in_a_call() || now < save.last_call + self.quiet_time(process, patience),
            })
    }

    /// The next time at which [`Self::resume`] or [`Self::is_saving`] may do otherwise.
    pub fn next_change(&self, patience: Patience, now: Instant) -> Option<Instant> {
        let quiet_ends = self.saves.iter().map(|(&process, save)| save.last_call + self.quiet_time(process, patience));
        quiet_ends
            .chain(self.moments())
            .filter(|&end| end > now)
            .chain(self.paused.iter().map(|paused| paused.until))
            .min()
    }

    /// The ends of the moments in which no save is seen, and a planned stop waits all the same.
    fn moments(&self) -> impl Iterator<Item = Instant> {
        self.expected_saves.values().copied().chain(self.saver_exits_until)
    }

    fn let_go(&mut self, process: u64, into: Act, responder: Responder, now: Instant) {
        match into {
            Act::Step => {
                self.stepping.insert(process);
                self.expected_saves.insert(process, now + MOMENT);
            }
            Act::Save { collective } => self.begin_call(process, collective, now),
        }
        responder.answer();
    }

    fn quiet_time(&self, process: u64, patience: Patience) -> Duration {
        match patience {
            Patience::Long if self.steps > Step(0) => Duration::from_secs(60),
            // One that only saves, for another, may never be quiet for longer.
            Patience::Short if self.trainers.contains(&process) => Duration::from_secs(2),
            _ => MOMENT,
        }
    }

    fn begin_call(&mut self, process: u64, collective: bool, now: Instant) {
        let new = Save { steps: self.steps, local_calls: 0, collective_calls: 0, last_call: now };
        let save = self.saves.entry(process).or_insert(new);
        if !save.is_in_a_call() {
            save.steps = self.steps;
        }
        *save.calls(collective) += 1;
    }
}

impl Loop {
    fn paused_until(&self) -> Option<Instant> {
        if let Pace::PausedUntil(until) = self.pace { Some(until) } else { None }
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

    fn after_ten_steps(now: Instant) -> Tracker {
        let mut tracker = Tracker::default();
        tracker.step_ends(0, Step(10), now);
        tracker
    }

    #[test]
    fn a_save_of_two_files_is_under_way_until_the_next_step_begins() {
        let now = Instant::now();
        let mut tracker = after_ten_steps(now);
        tracker.save_begins(0, false, Responder::default(), Some(Stage::Run), now);
        tracker.save_ends(0, false, true, now);
        tracker.save_begins(0, false, Responder::default(), HOLD, now + SECOND);
        assert!(tracker.paused.is_empty(), "the second file is not delayed");
        tracker.save_ends(0, false, true, now + SECOND);
        assert!(tracker.is_saving(Patience::Long, now + 30 * SECOND));

        tracker.step_begins(0, Responder::default(), HOLD, now + 30 * SECOND);
        assert!(!tracker.is_saving(Patience::Long, now + 30 * SECOND));
        assert_eq!(tracker.progress(now + 30 * SECOND).saved_steps, Some(Step(10)));
    }

    #[test]
    fn a_script_that_saves_after_every_step_is_stopped_only_while_it_is_paused() {
        let (now, stop) = (Instant::now(), Some(Stage::Stop { planned: true }));
        let mut tracker = after_ten_steps(now);
        tracker.step_begins(0, Responder::default(), Some(Stage::Run), now);
        assert!(tracker.is_saving(Patience::Short, now), "it may have opened its file already");
        assert!(!tracker.is_saving(Patience::Least, now), "a fault does not wait for a guess");
        assert_eq!(tracker.next_change(Patience::Short, now), Some(now + MOMENT));
        assert!(!tracker.is_saving(Patience::Short, now + MOMENT));
        for (step, is_expected) in [(11, true), (12, false)] {
            let end = now + step * SECOND;
            tracker.step_ends(0, Step(step.into()), end);
            assert_eq!(tracker.is_saving(Patience::Short, end), is_expected, "after step {step}");
        }

        tracker.save_begins(0, false, Responder::default(), stop, now);
        tracker.save_ends(0, false, true, now);
        tracker.step_begins(0, Responder::default(), stop, now);
        assert!(tracker.progress(now).paused, "or it would race the signal to its next save");
        assert!(!tracker.is_saving(Patience::Short, now));
    }

    #[test]
    fn a_process_that_only_saves_is_not_waited_for_between_its_calls_once_a_stop_is_urgent() {
        let now = Instant::now();
        let mut tracker = after_ten_steps(now);
        tracker.save_begins(7, false, Responder::default(), HOLD, now);
        assert!(tracker.is_saving(Patience::Short, now + SECOND));
        tracker.save_ends(7, false, true, now + SECOND);
        let later = now + SECOND + MOMENT;
        assert!(tracker.is_saving(Patience::Long, later) && !tracker.is_saving(Patience::Short, later));
    }

    #[test]
    fn a_new_collective_save_waits_for_the_stop_but_not_for_ever() {
        let now = Instant::now();
        let mut tracker = after_ten_steps(now);
        tracker.save_begins(0, true, Responder::default(), HOLD, now);
        tracker.resume(false, now + PAUSE / 2);
        assert!(!tracker.is_saving(Patience::Long, now + PAUSE / 2));

        assert_eq!(tracker.next_change(Patience::Long, now), Some(now + PAUSE));
        tracker.resume(false, now + PAUSE);
        assert!(tracker.is_saving(Patience::Long, now + PAUSE));
        assert!(!tracker.is_saving(Patience::Least, now + PAUSE), "after a fault a collective save cannot finish");
    }

    #[test]
    fn a_planned_stop_waits_until_every_loop_has_paused_and_a_pause_ends_only_with_time() {
        let (now, mut tracker) = (Instant::now(), Tracker::default());
        for process in [0, 1] {
            tracker.loop_begins(process, Step(100), Responder::default());
        }
        tracker.loop_pauses(0, now);
        assert!(tracker.is_saving(Patience::Short, now) && !tracker.is_saving(Patience::Least, now));

        tracker.loop_pauses(1, now);
        tracker.resume(true, now);
        assert!(!tracker.is_saving(Patience::Short, now) && tracker.progress(now).paused);
        tracker.resume(false, now + PAUSE);
        assert!(tracker.is_saving(Patience::Short, now + PAUSE));
    }

    #[test]
    fn a_background_save_holds_the_step_at_which_it_began_and_a_failed_one_holds_none() {
        let now = Instant::now();
        let mut tracker = after_ten_steps(now);
        tracker.save_begins(0, true, Responder::default(), Some(Stage::Run), now);
        tracker.step_ends(0, Step(15), now);
        tracker.save_ends(0, true, true, now);
        tracker.save_begins(0, true, Responder::default(), Some(Stage::Run), now);
        tracker.save_ends(0, true, false, now);
        assert_eq!(tracker.progress(now).saved_steps, Some(Step(10)));
    }
}
