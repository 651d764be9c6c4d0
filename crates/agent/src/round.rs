//! One pod's part in one round: its workers, from their start until the last of their processes is gone.

use std::{
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_checkpoint::memory_kills;
use flexor_rendezvous::{Assignment, Failure, FailureKind, Outcome, Rank, RoundLayout, Stage, Work};

use crate::{
    Error, failure,
    leftovers::Leftovers,
    network::Ports,
    process::{self, Pid, Signal},
    progress::{Patience, Tracker},
    straggler::Loads,
    usage::Meter,
    watchdog::Vigil,
    worker_channel::{Event, WorkerEvent},
};

/// How long the workers' last words are waited for, in case the console is blocked.
pub const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a pod that stays waits for a file that a worker is writing. Cutting it may destroy the only checkpoint.
const WRITE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a worker whose script has failed may take over its threads and exit handlers.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a process may take to die of SIGKILL before the pod is given up.
pub const KILL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Attempt {
    pub assignment: Assignment,
    /// A coordinator of an earlier release gives none.
    pub round_layout: Option<Arc<RoundLayout>>,
    /// The latest that the coordinator has said.
    pub stage: Stage,
    /// Kept until the attempt stops, so that its beacon says whether the pod is still at work.
    pub ports: Option<Ports>,
    phase: Phase,
    workers: Vec<Worker>,
    tracker: Tracker,
    pub vigil: Vigil,
    loads: Loads,
    meter: Meter,
    /// The cgroup's count when the attempt began.
    memory_kills: u64,
    outcome: Option<Outcome>,
    /// The probes and standard errors that have not yet closed.
    open_lines: usize,
}

/// What an attempt needs to know to stop.
#[derive(Clone, Copy, Debug)]
pub struct Terms<'a> {
    pub planned_grace: Duration,
    pub fault_grace: Duration,
    /// Whether the pod is going, so that its grace period bounds everything.
    pub leaving: bool,
    /// Whether a worker may be a wrapper, so that its whole process group is owed the grace period.
    pub wrapped: bool,
    /// The children of the agent that are not the round's.
    pub spared: &'a [Pid],
    /// The round's store, which never ends by itself.
    pub store: Option<Pid>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// Its workers are about to be started.
    Unstarted,
    Running,
    /// It waits for a save to finish before it sends `signal`.
    Deferring {
        since: Instant,
        planned: bool,
        signal: Signal,
    },
    /// The workers have succeeded, and it waits for the processes that they have left running.
    Finishing(Leftovers),
    /// The workers have their grace period.
    Stopping {
        since: Instant,
        planned: bool,
    },
    /// What is left is being killed.
    Sweeping {
        since: Instant,
    },
    Ended,
}

#[derive(Debug)]
struct Worker {
    pid: Pid,
    exit: Option<ExitStatus>,
    /// When it failed, if it did so unasked.
    failed: Option<Instant>,
    /// Whether it had begun to exit by the time that it was signalled.
    went_first: bool,
    /// The code that it has said that it will exit with, and when it said so.
    exiting: Option<(u8, Instant)>,
    traceback: Option<String>,
    stderr: String,
}

impl Attempt {
    pub fn new(
        assignment: Assignment,
        round_layout: Option<Arc<RoundLayout>>,
        ports: Option<Ports>,
        now: Instant,
    ) -> Self {
        let (workers, tracker) = (Vec::new(), Tracker::default());
        Self {
            assignment,
            round_layout,
            stage: Stage::Run,
            ports,
            phase: Phase::Unstarted,
            workers,
            tracker,
            vigil: Vigil::new(now),
            loads: Loads::default(),
            meter: Meter::new(),
            memory_kills: memory_kills(),
            outcome: None,
            open_lines: 0,
        }
    }

    pub fn is_unstarted(&self) -> bool {
        self.phase == Phase::Unstarted
    }

    pub fn is_training(&self) -> bool {
        matches!(self.phase, Phase::Unstarted | Phase::Running) && self.outcome.is_none()
    }

    pub fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    pub fn live_workers(&self) -> Vec<Pid> {
        self.workers.iter().filter(|worker| worker.exit.is_none()).map(|worker| worker.pid).collect()
    }

    pub fn add_worker(&mut self, pid: Pid) {
        self.vigil.add_worker(Rank(self.assignment.first_rank.0 + self.workers.len() as u32), pid);
        self.workers.push(Worker {
            pid,
            exit: None,
            failed: None,
            went_first: false,
            exiting: None,
            traceback: None,
            stderr: String::new(),
        });
        (self.phase, self.open_lines) = (Phase::Running, self.open_lines + 1);
    }

    /// Begins to stop the workers. The first outcome stands, and a stop that was ever planned stays so.
    pub fn stop(&mut self, outcome: Outcome, is_planned: bool, signal: Signal, now: Instant) {
        match &mut self.phase {
            Phase::Unstarted | Phase::Running => {
                self.phase = Phase::Deferring { since: now, planned: is_planned, signal }
            }
            Phase::Deferring { planned, .. } | Phase::Stopping { planned, .. } => *planned |= is_planned,
            Phase::Finishing(_) | Phase::Sweeping { .. } | Phase::Ended => {}
        }
        self.outcome.get_or_insert(outcome);
    }

    /// Stops the workers with no grace period.
    pub fn kill(&mut self, now: Instant) {
        self.outcome.get_or_insert(Outcome::Stopped);
        if !matches!(self.phase, Phase::Sweeping { .. } | Phase::Ended) {
            self.phase = Phase::Sweeping { since: now };
        }
    }

    pub fn handle_exit(&mut self, pid: Pid, status: ExitStatus, now: Instant) {
        let unasked = matches!(self.phase, Phase::Running | Phase::Deferring { .. });
        let Some(worker) = self.workers.iter_mut().find(|worker| worker.pid == pid && worker.exit.is_none()) else {
            return;
        };
        worker.exit = Some(status);
        if (unasked || worker.went_first) && !status.success() {
            worker.failed.get_or_insert(now);
        }
        if let Some(failure) = self.first_failure().filter(|_| self.phase == Phase::Running && !status.success()) {
            self.stop(Outcome::Failed(failure), false, Signal::SIGTERM, now);
        } else if self.is_training() && self.workers.iter().all(|worker| worker.exit.is_some()) {
            self.outcome = Some(Outcome::Succeeded);
        }
    }

    pub fn handle_sighting(
        &mut self,
        WorkerEvent { local_rank, process, event, responder, .. }: WorkerEvent,
        now: Instant,
    ) {
        let stage = match self.phase {
            Phase::Running => Some(self.stage),
            Phase::Deferring { planned, .. } => Some(Stage::Stop { planned }),
            _ => None,
        };
        let Some(worker) = self.workers.get_mut(local_rank as usize) else { return responder.answer() };
        match event {
            Event::Hello { .. } => self.open_lines += 1,
            Event::StepBegin => self.tracker.step_begins(process, responder, stage, now),
            Event::StepEnd { steps } => {
                self.tracker.step_ends(process, steps, now);
                self.meter.step_ends(self.workers.iter().map(|worker| worker.pid), now);
            }
            Event::SaveBegin { collective } => self.tracker.save_begins(process, collective, responder, stage, now),
            Event::SaveEnd { collective, ok } => self.tracker.save_ends(process, collective, ok, now),
            Event::LoopBegin { first_step, total_steps } => {
                self.tracker.loop_begins(process, first_step, responder);
                self.meter.loop_begins(total_steps);
            }
            Event::Batch { samples } => self.meter.record_batch(samples),
            Event::Accelerators { percent } => self.meter.record_accelerators(percent),
            Event::LoopSnapshot { steps } => self.tracker.loop_saves(process, steps),
            Event::Witness { pid } => self.vigil.add_witness(local_rank, Pid::from_raw(pid), responder),
            Event::Glimpse(glimpse) => self.vigil.handle_glimpse(local_rank, glimpse),
            Event::Xid(xid) => self.vigil.xids.record(Rank(self.assignment.first_rank.0 + local_rank), xid, now),
            Event::Load { percent } => self.loads.record(Rank(self.assignment.first_rank.0 + local_rank), percent),
            Event::LoopPause => self.tracker.loop_pauses(process, now),
            // A worker that has raised may take longer to exit than its peers take to fail, and is then stopped by us.
            Event::Raised { traceback } => {
                self.tracker.moves_on(process);
                worker.traceback = Some(traceback);
                worker.failed = worker.failed.or(stage.map(|_| now));
                // Its exit, up to a second away, is worth waiting for only if it has a fault of its own to clean up after.
                if let Some(echo) =
                    self.first_failure().filter(|it| it.kind >= FailureKind::Network && self.is_training())
                {
                    self.stop(Outcome::Failed(echo), false, Signal::SIGTERM, now);
                }
            }
            Event::Exiting { code } if stage.is_some() => {
                worker.exiting = Some((code, now));
                worker.failed.get_or_insert(now);
            }
            Event::Gone => {
                self.tracker.process_ends(process, now);
                self.open_lines = self.open_lines.saturating_sub(1);
            }
            Event::Drained(stderr) => {
                worker.stderr = stderr;
                self.open_lines = self.open_lines.saturating_sub(1);
            }
            Event::Import(_) | Event::Differs(_) | Event::Exiting { .. } | Event::Strategy { .. } => {}
        }
    }

    /// Does what is due, and returns when to be called again if nothing happens before.
    pub fn advance(&mut self, terms: Terms<'_>, now: Instant) -> Result<Option<Instant>, Error> {
        self.tracker.resume(self.phase == Phase::Running && self.stage == Stage::Run, now);
        let next_look = (self.phase == Phase::Running && self.is_training()).then(|| self.keep_vigil(now));
        let exit_deadline = self.await_exits(now);
        let deadline = loop {
            let (next, deadline) = self.next_phase(terms, now)?;
            if std::mem::replace(&mut self.phase, next) == next {
                break deadline;
            }
        };
        if self.patience().is_some_and(|patience| patience != Patience::Least) {
            self.tracker.ask_loops_to_pause();
        }
        let change = self.tracker.next_end_of_a_loops_pause().into_iter();
        let change = change.chain(self.patience().and_then(|patience| self.tracker.next_change(patience, now)));
        Ok(deadline.into_iter().chain(change).chain(next_look).chain(exit_deadline).min())
    }

    pub fn work(&self, now: Instant) -> Work {
        // Once a worker has exited the script is finishing, and a resize would only make it run again.
        let holding = match self.stage {
            Stage::Hold { urgent } => urgent || self.workers.iter().all(|worker| worker.exit.is_none()),
            _ => false,
        };
        Work {
            assignment: self.assignment,
            progress: self.tracker.progress(now),
            held: holding && !self.is_saving(now),
            outcome: self.outcome.clone(),
            ended: self.has_ended(),
            stall: self.vigil.stall().filter(|_| self.is_training()),
            load: self.loads.report(),
            usage: self.meter.report(),
            restored: None,
        }
    }

    fn keep_vigil(&mut self, now: Instant) -> Instant {
        let next = self.vigil.advance(&self.tracker.progress(now), self.tracker.is_saving(Patience::Least, now), now);
        if let Some(failure) = self.vigil.xids.broken_gpu().or(self.vigil.stopped_worker().map(failure::stopped)) {
            self.stop(Outcome::Failed(failure), false, Signal::SIGTERM, now);
        }
        next
    }

    /// Fails the round for a worker that has failed and does not exit, or returns when it will.
    fn await_exits(&mut self, now: Instant) -> Option<Instant> {
        let since = self.workers.iter().filter_map(|worker| Some(worker.exiting?.1)).min();
        let deadline = since.filter(|_| self.is_training())? + EXIT_TIMEOUT;
        if now < deadline {
            return Some(deadline);
        }
        self.stop(Outcome::Failed(self.first_failure()?), false, Signal::SIGTERM, now);
        None
    }

    fn next_phase(&mut self, terms: Terms<'_>, now: Instant) -> Result<(Phase, Option<Instant>), Error> {
        let stay_until = |phase, deadline| Ok((phase, Some(deadline)));
        let next = match self.phase {
            Phase::Deferring { .. } if self.outcome == Some(Outcome::Succeeded) => {
                Phase::Finishing(Leftovers::new(now))
            }
            Phase::Finishing(mut leftovers) => {
                let left = process::descendants(&[terms.spared, terms.store.as_slice()].concat());
                match leftovers.wait(&left, terms.planned_grace, terms.leaving, now) {
                    Some(deadline) => return stay_until(Phase::Finishing(leftovers), deadline),
                    None => Phase::Sweeping { since: now },
                }
            }
            Phase::Deferring { since, planned, signal } => {
                // So that one that has been stopped can finish a file that it was writing, and take the signal.
                for worker in &self.workers {
                    process::signal_group(worker.pid, Signal::SIGCONT);
                }
                let may_finish_writing = !terms.leaving && self.tracker.is_saving(Patience::Least, now);
                let latest = since + if may_finish_writing { WRITE_TIMEOUT } else { terms.planned_grace / 2 };
                if now < latest && self.is_saving(now) {
                    return stay_until(self.phase, latest);
                }
                for worker in &mut self.workers {
                    worker.went_first = process::is_exiting(worker.pid);
                }
                for worker in &self.workers {
                    process::signal_group(worker.pid, signal);
                }
                self.tracker.resume(true, now);
                Phase::Stopping { since: now, planned }
            }
            Phase::Stopping { since, planned } => {
                let saving = self.tracker.is_saving(Patience::Least, now);
                let latest = since + if planned || saving { terms.planned_grace } else { terms.fault_grace };
                let lives = |worker: &Worker| {
                    worker.exit.is_none() || (terms.wrapped && process::signal_group(worker.pid, Signal::SIGCONT))
                };
                if now < latest && self.workers.iter().any(lives) {
                    return stay_until(self.phase, latest);
                }
                Phase::Sweeping { since: now }
            }
            Phase::Sweeping { since } => {
                self.ports = None;
                let left = process::kill_descendants(terms.spared);
                if !left.is_empty() && now >= since + KILL_TIMEOUT {
                    return Err(Error::Unkillable(left.into_iter().map(Pid::as_raw).collect()));
                } else if !left.is_empty() {
                    return stay_until(self.phase, since + KILL_TIMEOUT);
                } else if self.open_lines > 0 && now < since + DRAIN_TIMEOUT {
                    return stay_until(self.phase, since + DRAIN_TIMEOUT);
                }
                let explains = |failure: &Failure| match &self.outcome {
                    Some(Outcome::Failed(Failure { is_hang: false, .. }) | Outcome::Stopped) => true,
                    // The neighbour may have gone quiet only because of this failure.
                    Some(Outcome::Fenced) => failure.kind < FailureKind::Network,
                    _ => false,
                };
                if let Some(failure) = self.first_failure().filter(explains) {
                    self.outcome = Some(Outcome::Failed(failure));
                }
                Phase::Ended
            }
            Phase::Unstarted | Phase::Running | Phase::Ended => self.phase,
        };
        Ok((next, None))
    }

    /// How long a quiet save is waited for, if anything waits for saves.
    fn patience(&self) -> Option<Patience> {
        match (self.phase, self.stage) {
            (Phase::Running, Stage::AwaitSave | Stage::Hold { urgent: false }) => Some(Patience::Long),
            (Phase::Running, Stage::Hold { urgent: true }) | (Phase::Deferring { planned: true, .. }, _) => {
                Some(Patience::Short)
            }
            (Phase::Deferring { .. } | Phase::Stopping { .. }, _) => Some(Patience::Least),
            _ => None,
        }
    }

    fn is_saving(&self, now: Instant) -> bool {
        self.patience().is_some_and(|patience| self.tracker.is_saving(patience, now))
    }

    /// The likeliest first cause among the workers that failed unasked.
    fn first_failure(&self) -> Option<Failure> {
        let failures = self.workers.iter().zip(self.assignment.first_rank.0..).filter_map(|(worker, rank)| {
            let at = worker.failed?;
            // One that has raised exits with 1, unless it is stopped first.
            let (mut failure, code) = match (&worker.traceback, worker.exit) {
                (Some(traceback), _) => (failure::of(Rank(rank), "raised an exception".into(), traceback), 1),
                (None, exit) => {
                    let announced = worker.exiting.map(|(code, _)| ExitStatus::from_raw(i32::from(code) << 8));
                    let exit = announced.or(exit)?;
                    (failure::of(Rank(rank), process::describe(exit), &worker.stderr), process::exit_code(exit))
                }
            };
            failure::complete(&mut failure, code, &worker.stderr, memory_kills() > self.memory_kills);
            self.vigil.xids.explain(&mut failure);
            Some((failure, at))
        });
        failures.min_by_key(|(failure, at)| (failure.kind, *at)).map(|(failure, _)| failure)
    }
}
