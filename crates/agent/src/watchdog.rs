//! Watches one round's workers for a hang: whether one is stopped, and once steps have ceased, what each is doing.
//!
//! It only gathers evidence of a stall. The coordinator judges that, since it hears from every pod.

use std::time::{Duration, Instant};

use flexor_rendezvous::{Progress, Rank, StackGroup, Stall, Step, Wait};
use serde::Deserialize;

use crate::{
    process::{self, Effort, Pid},
    stacks::Inquiry,
    worker_channel::Responder,
    xid::Xids,
};

const TICK: Duration = Duration::from_millis(500);
/// A worker is stopped for good when this many ticks in a row find it so. Counting ticks, and not time, forgives a
/// scheduler that stops and continues the agent along with its workers.
const STOPPED_TICKS: u32 = 5;
/// Workers are looked at once there has been no step for this long, and for three steps' time on top.
const STALL: Duration = Duration::from_secs(3);
const STALL_BEFORE_THE_FIRST_STEP: Duration = Duration::from_secs(15);
/// Each look costs a worker some tens of milliseconds, so looks grow rarer as a stall goes on.
const LOOKS: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(10);
/// So that a report stays far below the limit on messages.
const MOST_POSES: usize = 16;

/// What a worker's witness thread has seen.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Glimpse {
    stack: String,
    /// It changes when one begins.
    collectives: u64,
    waits: Vec<Wait>,
}

#[derive(Debug)]
pub struct Vigil {
    workers: Vec<Watched>,
    next_tick: Instant,
    /// The steps so far, and when that count was first seen.
    steps: (Step, Instant),
    /// In a stall: when the workers were last looked at, and when one last showed life.
    looks: Option<(Instant, Instant)>,
    stall: Option<Stall>,
    pub xids: Xids,
}

#[derive(Debug)]
struct Watched {
    rank: Rank,
    pid: Pid,
    /// The interpreter, which may be below a wrapper, and the line to its thread.
    witness: Option<(Pid, Responder)>,
    stopped_ticks: u32,
    answer: Option<Glimpse>,
    seen: Option<Glimpse>,
    /// The answer since a person last asked.
    shown: Option<Glimpse>,
    effort: Effort,
}

impl Vigil {
    pub fn new(now: Instant) -> Self {
        Self {
            workers: Vec::new(),
            next_tick: now,
            steps: (Step(0), now),
            looks: None,
            stall: None,
            xids: Xids::default(),
        }
    }

    pub fn add_worker(&mut self, rank: Rank, pid: Pid) {
        let effort = Effort::default();
        self.workers.push(Watched {
            rank,
            pid,
            witness: None,
            stopped_ticks: 0,
            answer: None,
            seen: None,
            shown: None,
            effort,
        });
    }

    pub fn add_witness(&mut self, local_rank: u32, pid: Pid, line: Responder) {
        self.workers[local_rank as usize].witness = Some((pid, line));
    }

    pub fn handle_glimpse(&mut self, local_rank: u32, glimpse: Glimpse) {
        let worker = &mut self.workers[local_rank as usize];
        (worker.answer, worker.shown) = (Some(glimpse.clone()), Some(glimpse));
    }

    pub fn handle_inquiry(&mut self, inquiry: Inquiry) {
        match inquiry {
            Inquiry::Ask => {
                self.workers.iter_mut().for_each(|worker| worker.shown = None);
                self.workers.iter().for_each(Watched::prompt);
            }
            Inquiry::Collect(responder) => _ = responder.send(self.stack_groups(|worker| &worker.shown)),
        }
    }

    /// Does what is due, and returns when to be called again.
    pub fn advance(&mut self, progress: &Progress, is_saving: bool, now: Instant) -> Instant {
        // A tick that is this late means that the agent was itself stopped, and that time is no stall.
        if progress.steps != self.steps.0 || now > self.next_tick + STALL {
            (self.steps, self.looks, self.stall) = ((progress.steps, now), None, None);
            self.xids.step_ends(now);
        }
        if now >= self.next_tick {
            self.next_tick = now + TICK;
            self.workers.iter_mut().for_each(Watched::count_stops);

            let idle = now - self.steps.1;
            let is_due = match self.looks {
                Some((last, _)) => now >= last + (idle / 10).clamp(*LOOKS.start(), *LOOKS.end()),
                None if progress.steps == Step(0) => idle >= STALL_BEFORE_THE_FIRST_STEP,
                None => idle >= STALL + 3 * progress.time_of(Step(1)),
            };
            if is_due {
                self.look(is_saving, now);
            }
        }
        self.next_tick
    }

    /// A worker that a signal has stopped, and nothing has continued.
    pub fn stopped_worker(&self) -> Option<Rank> {
        self.workers.iter().find(|worker| worker.stopped_ticks >= STOPPED_TICKS).map(|worker| worker.rank)
    }

    pub fn stall(&self) -> Option<Stall> {
        self.stall.clone()
    }

    /// Takes in the answers to the last look, and asks again.
    fn look(&mut self, is_saving: bool, now: Instant) {
        let efforts = process::efforts_by_session();
        let since = self.looks.map_or(Duration::ZERO, |(last, _)| now - last);
        let mut is_alive = is_saving;
        for worker in &mut self.workers {
            is_alive |= worker.look(efforts.get(&worker.pid).copied().unwrap_or_default(), since);
        }
        let last_life = self.looks.filter(|_| !is_alive).map_or(now, |(_, life)| life);
        if self.looks.replace((now, last_life)).is_some() {
            let mut stack_groups = self.stack_groups(|worker| &worker.seen);
            stack_groups.truncate(MOST_POSES);
            self.stall = Some(Stall { quiet: now - last_life, stack_groups });
        }
    }

    fn stack_groups(&self, glimpse: impl Fn(&Watched) -> &Option<Glimpse>) -> Vec<StackGroup> {
        let mut stack_groups: Vec<StackGroup> = Vec::new();
        for worker in &self.workers {
            let Glimpse { stack, waits, .. } = glimpse(worker).clone().unwrap_or_default();
            match stack_groups.iter_mut().find(|pose| (&pose.stack, &pose.waits) == (&stack, &waits)) {
                Some(pose) => pose.ranks.push(worker.rank),
                None => stack_groups.push(StackGroup { ranks: vec![worker.rank], stack, waits }),
            }
        }
        stack_groups
    }
}

impl Watched {
    fn count_stops(&mut self) {
        let interpreter = self.witness.as_ref().map(|(pid, _)| *pid).filter(|&pid| pid != self.pid);
        let is_stopped = process::is_stopped(self.pid) || interpreter.is_some_and(process::is_stopped);
        self.stopped_ticks = if is_stopped { self.stopped_ticks + 1 } else { 0 };
    }

    /// Whether it has shown life in the time `since` the last look.
    fn look(&mut self, effort: Effort, since: Duration) -> bool {
        let answer = self.answer.take();
        let has_moved = std::mem::replace(&mut self.seen, answer) != self.seen;
        // A rank that waits for a collective, a send or a receive on a GPU spins.
        let is_waiting = self.seen.as_ref().is_some_and(|glimpse| !glimpse.waits.is_empty());
        let before = std::mem::replace(&mut self.effort, effort);
        let computes = effort.processor.saturating_sub(before.processor) > since / 10 && !is_waiting;
        let transfers = effort.bytes.saturating_sub(before.bytes) as f64 > 100e3 * since.as_secs_f64();
        self.prompt();
        has_moved || computes || transfers
    }

    fn prompt(&self) {
        self.witness.iter().for_each(|(_, line)| line.prompt());
    }
}
