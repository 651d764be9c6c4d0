//! The pod's worker processes: how each has ended, the signals that stop them, and the sweep of what they leave.
//!
//! Nothing here knows of rounds, so workers can outlive one. They are addressed by local rank, which never changes.

use std::{
    os::unix::process::ExitStatusExt,
    process::ExitStatus,
    time::{Duration, Instant},
};

use flexor_checkpoint::memory_kills;
use flexor_rendezvous::{Failure, Rank};

use crate::{
    error::Error,
    failure,
    leftovers::Leftovers,
    process::{self, Pid, Signal},
    worker_channel::{AgentMessage, Responder, WorkerEvent, WorkerId, WorkerMessage},
    worker_logs::DRAIN_TIMEOUT,
};

/// How long a worker whose script has failed may spend on its threads and exit handlers.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub struct Workers {
    /// By local rank. A worker stays here after it has exited, until [`Self::reset`].
    workers: Vec<Worker>,
    state: State,
    last_id: WorkerId,
    /// How many of their connections and standard errors are still open. Those may yet explain a failure.
    open_streams: usize,
    /// The cgroup's count of OOM kills before they started.
    earlier_oom_kills: u64,
}

#[derive(Debug)]
pub struct Worker {
    id: WorkerId,
    /// It leads a session and a process group of its own.
    pub pid: Pid,
    watchdog: Option<WatchdogThread>,
    exit: Option<ExitStatus>,
    /// When it failed, unless the agent had already signalled it.
    failed_at: Option<Instant>,
    /// Whether it had begun to exit by the time that the agent signalled it.
    exited_before_signal: bool,
    /// The code that it has said that it will exit with, and when it said so.
    announced_exit: Option<(u8, Instant)>,
    traceback: Option<String>,
    stderr_tail: String,
}

/// The limits of a stop. They may change while it is under way.
#[derive(Clone, Copy, Debug)]
pub struct StopLimits<'a> {
    /// The time from the signal until SIGKILL.
    pub grace: Duration,
    /// Whether the pod is leaving the job, so that its grace period bounds every wait.
    pub is_leaving: bool,
    /// Whether a worker may be a wrapper that exits first, so that its whole process group gets the grace period.
    pub is_wrapped: bool,
    /// The children of the agent that are neither waited for nor killed.
    pub spared: &'a [Pid],
    /// A child that never exits by itself. It is not waited for, and is killed with the rest.
    pub helper: Option<Pid>,
}

impl Workers {
    /// Forgets the workers that have gone, to make room for new ones. Their late events are ignored.
    pub fn reset(&mut self) {
        debug_assert!(self.are_gone());
        *self =
            Self { state: State::Running, last_id: self.last_id, earlier_oom_kills: memory_kills(), ..Self::default() };
    }

    /// The id for a worker that is about to be started.
    pub fn new_id(&mut self) -> WorkerId {
        self.last_id.0 += 1;
        self.last_id
    }

    /// Adds the worker with the next local rank.
    pub fn add(&mut self, id: WorkerId, pid: Pid) {
        self.workers.push(Worker {
            id,
            pid,
            watchdog: None,
            exit: None,
            failed_at: None,
            exited_before_signal: false,
            announced_exit: None,
            traceback: None,
            stderr_tail: String::new(),
        });
        self.open_streams += 1;
    }

    /// In the order of their local ranks.
    pub fn iter(&self) -> impl Iterator<Item = &Worker> {
        self.workers.iter()
    }

    pub fn pids(&self) -> Vec<Pid> {
        self.iter().map(|worker| worker.pid).collect()
    }

    /// `None` for a worker that has been replaced.
    pub fn local_rank(&self, id: WorkerId) -> Option<u32> {
        self.iter().position(|worker| worker.id == id).map(|index| index as u32)
    }

    pub fn have_all_exited(&self) -> bool {
        self.iter().all(|worker| worker.exit.is_some())
    }

    pub fn has_any_exited(&self) -> bool {
        self.iter().any(|worker| worker.exit.is_some())
    }

    /// Whether they have been signalled, and their grace period is running.
    pub fn are_terminating(&self) -> bool {
        matches!(self.state, State::Terminating { .. })
    }

    /// Whether the sweep has begun, or is over.
    pub fn are_killed(&self) -> bool {
        matches!(self.state, State::Sweeping { .. } | State::Gone)
    }

    /// Whether the sweep is over: no process of theirs is left.
    pub fn are_gone(&self) -> bool {
        self.state == State::Gone
    }

    /// When to stop waiting for a worker that has announced a failure and has not exited.
    pub fn exit_deadline(&self) -> Option<Instant> {
        self.iter().filter_map(|worker| worker.announced_exit).map(|(_, at)| at + EXIT_TIMEOUT).min()
    }

    /// The failures that the agent's own signals did not cause, each with its time. Local rank 0 has `first_rank`.
    pub fn failures(&self, first_rank: Rank) -> impl Iterator<Item = (Failure, Instant)> {
        self.iter().zip(first_rank.0..).filter_map(|(worker, rank)| {
            let at = worker.failed_at?;
            Some((worker.failure(Rank(rank), memory_kills() > self.earlier_oom_kills)?, at))
        })
    }

    /// Returns whether `pid` was a worker.
    pub fn handle_exit(&mut self, pid: Pid, status: ExitStatus, now: Instant) -> bool {
        let Some(worker) = self.workers.iter_mut().find(|worker| worker.pid == pid && worker.exit.is_none()) else {
            return false;
        };
        worker.exit = Some(status);
        if !status.success() && (self.state == State::Running || worker.exited_before_signal) {
            worker.failed_at.get_or_insert(now);
        }
        true
    }

    /// Notes what an event says about the process itself.
    pub fn handle_event(&mut self, local_rank: u32, event: &WorkerEvent, now: Instant) {
        let is_running = self.state == State::Running;
        let worker = &mut self.workers[local_rank as usize];
        match event {
            WorkerEvent::Connected => self.open_streams += 1,
            WorkerEvent::Disconnected(_) => self.open_streams = self.open_streams.saturating_sub(1),
            WorkerEvent::StderrClosed(tail) => {
                worker.stderr_tail.clone_from(tail);
                self.open_streams = self.open_streams.saturating_sub(1);
            }
            WorkerEvent::Message(WorkerMessage::WatchdogReady { pid }, responder) => {
                worker.watchdog =
                    Some(WatchdogThread { interpreter: Pid::from_raw(*pid), responder: responder.clone() });
            }
            // A worker that has raised may take longer to exit than its peers take to fail, and we then stop it.
            WorkerEvent::Message(WorkerMessage::Raised { traceback }, _) => {
                worker.traceback = Some(traceback.clone());
                if is_running {
                    worker.failed_at.get_or_insert(now);
                }
            }
            WorkerEvent::Message(WorkerMessage::Exiting { code }, _) if is_running => {
                worker.announced_exit = Some((*code, now));
                worker.failed_at.get_or_insert(now);
            }
            WorkerEvent::Message(..) => {}
        }
    }

    /// Passes on a signal that the agent got.
    ///
    /// SIGTSTP stops the workers along with the agent, since a shell does not know of their sessions.
    pub fn forward(&self, signal: Signal) {
        let live = Vec::from_iter(self.iter().filter(|worker| worker.exit.is_none()).map(|worker| worker.pid));
        if signal == Signal::SIGTSTP {
            return process::suspend_with(&live);
        }
        for pid in live {
            _ = nix::sys::signal::kill(pid, signal);
        }
    }

    /// Continues any worker that a signal has stopped.
    pub fn wake(&self) {
        self.signal_groups(Signal::SIGCONT);
    }

    /// Sends `signal`, and begins the grace period. The sweep follows.
    pub fn terminate(&mut self, signal: Signal, now: Instant) {
        // All are looked at before any is signalled, since one's exit makes the others fail.
        for worker in &mut self.workers {
            worker.exited_before_signal = process::is_exiting(worker.pid);
        }
        self.signal_groups(signal);
        self.state = State::Terminating { since: now };
    }

    /// For workers that have succeeded: waits for the processes that they have left running. The sweep follows.
    pub fn await_leftovers(&mut self, now: Instant) {
        self.state = State::AwaitingLeftovers(Leftovers::new(now));
    }

    /// Begins the sweep, with no grace period.
    pub fn kill(&mut self, now: Instant) {
        if !self.are_killed() {
            self.state = State::Sweeping { since: now };
        }
    }

    /// Moves a stop along, and returns when to be called again if nothing happens before.
    pub fn advance(&mut self, limits: StopLimits<'_>, now: Instant) -> Result<Option<Instant>, Error> {
        let wait_until = match &mut self.state {
            State::Running | State::Gone => return Ok(None),
            &mut State::Sweeping { since } => return self.sweep(limits.spared, since, now),
            State::AwaitingLeftovers(leftovers) => {
                let left = process::descendants(&[limits.spared, limits.helper.as_slice()].concat());
                leftovers.wait(&left, limits.grace, limits.is_leaving, now)
            }
            State::Terminating { since } => {
                let deadline = *since + limits.grace;
                (now < deadline && self.iter().any(|worker| worker.is_alive(limits.is_wrapped))).then_some(deadline)
            }
        };
        if wait_until.is_some() {
            return Ok(wait_until);
        }
        self.state = State::Sweeping { since: now };
        self.sweep(limits.spared, now, now)
    }

    /// Kills every process that is left, and then waits briefly for their last output and messages.
    fn sweep(&mut self, spared: &[Pid], since: Instant, now: Instant) -> Result<Option<Instant>, Error> {
        if let Some(deadline) = process::sweep(spared, since, now)? {
            return Ok(Some(deadline));
        }
        if self.open_streams > 0 && now < since + DRAIN_TIMEOUT {
            return Ok(Some(since + DRAIN_TIMEOUT));
        }
        self.state = State::Gone;
        Ok(None)
    }

    fn signal_groups(&self, signal: Signal) {
        for worker in &self.workers {
            process::signal_group(worker.pid, signal);
        }
    }
}

impl Worker {
    /// Whether a signal has stopped it, or the interpreter below it.
    pub fn is_stopped(&self) -> bool {
        let interpreter = self.watchdog.as_ref().map(|thread| thread.interpreter).filter(|&pid| pid != self.pid);
        process::is_stopped(self.pid) || interpreter.is_some_and(process::is_stopped)
    }

    /// Asks for a stack sample. A worker that is not Python, or that holds the GIL, never answers.
    pub fn request_stack_sample(&self) {
        if let Some(thread) = &self.watchdog {
            thread.responder.send(AgentMessage::SampleStack);
        }
    }

    fn is_alive(&self, is_wrapped: bool) -> bool {
        self.exit.is_none() || (is_wrapped && process::signal_group(self.pid, Signal::SIGCONT))
    }

    fn failure(&self, rank: Rank, has_oom_kills: bool) -> Option<Failure> {
        let (mut failure, exit_code) = match &self.traceback {
            // It exits with 1, unless it is stopped first.
            Some(traceback) => (failure::classify(rank, "raised an exception".into(), traceback), 1),
            None => {
                let announced = self.announced_exit.map(|(code, _)| ExitStatus::from_raw(i32::from(code) << 8));
                let status = announced.or(self.exit)?;
                (failure::classify(rank, process::describe(status), &self.stderr_tail), process::exit_code(status))
            }
        };
        failure::add_exit(&mut failure, exit_code, &self.stderr_tail, has_oom_kills);
        Some(failure)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum State {
    /// The agent has done nothing to stop them, though some may have exited.
    Running,
    /// They have been signalled, and have their grace period.
    Terminating { since: Instant },
    /// They have succeeded, and have left other processes running.
    AwaitingLeftovers(Leftovers),
    /// All that is left of them is being killed.
    Sweeping { since: Instant },
    #[default]
    Gone,
}

/// The thread of `flexor_shim/watchdog.py`.
#[derive(Debug)]
struct WatchdogThread {
    /// The process that it runs in, which may be below a wrapper.
    interpreter: Pid,
    responder: Responder,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Above the kernel's limit, so that no process has it.
    const NO_PROCESS: Pid = Pid::from_raw(i32::MAX);

    fn one_worker(workers: &mut Workers) -> WorkerId {
        workers.reset();
        let id = workers.new_id();
        workers.add(id, NO_PROCESS);
        id
    }

    #[test]
    fn a_replaced_worker_is_not_taken_for_the_one_that_has_its_local_rank() {
        let mut workers = Workers::default();
        let first = one_worker(&mut workers);
        workers.state = State::Gone;
        let second = one_worker(&mut workers);
        assert_eq!([workers.local_rank(first), workers.local_rank(second)], [None, Some(0)]);
    }

    #[test]
    fn an_exit_is_a_failure_only_if_the_agent_did_not_cause_it() {
        let now = Instant::now();
        for (state, expected) in [(State::Running, vec![Rank(4)]), (State::Terminating { since: now }, vec![])] {
            let mut workers = Workers::default();
            one_worker(&mut workers);
            workers.state = state;
            assert!(workers.handle_exit(NO_PROCESS, ExitStatus::from_raw(3 << 8), now));
            assert_eq!(Vec::from_iter(workers.failures(Rank(4)).map(|(failure, _)| failure.rank)), expected);
        }
    }
}
