//! One task, from its start until the last of its processes is gone.

use std::{
    net::SocketAddr,
    process::{Command, ExitStatus},
    sync::mpsc,
    time::{Duration, Instant},
};

use flexor_checkpoint::memory_kills;
use flexor_rendezvous::{Failure, Outcome, Rank, Task, TaskReport};

use super::liveness::Liveness;
use crate::{
    error::{Context, Error},
    failure,
    process::{self, Pid, Signal},
    worker_logs::{self, DRAIN_TIMEOUT},
};

/// What a shell gives for a command that it cannot run.
const CANNOT_RUN: u8 = 127;

#[derive(Debug)]
pub struct TaskRun {
    report: TaskReport,
    processes: Option<Processes>,
}

impl TaskRun {
    /// `address` is where the task will listen, if it does.
    pub fn start(task: Task, command: &mut Command, address: SocketAddr, now: Instant) -> Result<Self, Error> {
        let (sender, stderr) = mpsc::channel();
        command.stderr(worker_logs::watched_stderr(move |tail| _ = sender.send(tail)).context("open a pipe")?);
        let mut running = Self { report: TaskReport::new(task), processes: None };
        match process::spawn(command) {
            Ok(leader) => {
                running.processes = Some(Processes {
                    leader,
                    phase: Phase::Running,
                    liveness: Liveness::new(address, now),
                    stderr,
                    earlier_oom_kills: memory_kills(),
                });
            }
            Err(error) => {
                let failure = Failure { exit_code: Some(CANNOT_RUN), ..failure_of(task, error.to_string(), "") };
                running.report.outcome = Some(Outcome::Failed(failure));
            }
        }
        Ok(running)
    }

    /// A task that was stopped before it began.
    pub fn cancelled(task: Task) -> Self {
        Self { report: TaskReport { outcome: Some(Outcome::Stopped), ..TaskReport::new(task) }, processes: None }
    }

    pub fn report(&self) -> &TaskReport {
        &self.report
    }

    pub fn has_ended(&self) -> bool {
        self.processes.is_none()
    }

    /// Sends SIGTERM, unless that has been done.
    pub fn stop(&mut self, grace: Duration, now: Instant) {
        if let Some(processes) = self.processes.as_mut().filter(|it| matches!(it.phase, Phase::Running)) {
            process::signal_group(processes.leader, Signal::SIGTERM);
            processes.phase = Phase::Stopping { until: now + grace };
        }
    }

    pub fn handle_exit(&mut self, pid: Pid, status: ExitStatus) {
        if let Some(it) = self.processes.as_mut().filter(|it| it.leader == pid && matches!(it.phase, Phase::Running)) {
            it.phase = Phase::Sweeping { since: Instant::now(), end: End::Exited(status) };
        }
    }

    /// Does what is due, and returns when to be called again if nothing happens before.
    pub fn advance(
        &mut self,
        freeze_timeout: Duration,
        finished_shards: Option<u64>,
        now: Instant,
    ) -> Result<Option<Instant>, Error> {
        let Some(processes) = &mut self.processes else { return Ok(None) };
        let has_progressed = std::mem::replace(&mut self.report.shards, finished_shards) != finished_shards;
        let (since, end) = match processes.phase {
            Phase::Running => {
                let next_check = processes.liveness.advance(has_progressed, now);
                self.report.processor = processes.liveness.cpu_time();
                self.report.quiet = processes.liveness.idle_for(now);
                match processes.liveness.frozen_for(now).filter(|time| *time >= freeze_timeout) {
                    Some(time) => (now, End::Frozen(time)),
                    None => return Ok(Some(next_check)),
                }
            }
            // A shell dies of SIGTERM at once, and what it has started still needs the time.
            Phase::Stopping { until } if now < until && process::signal_group(processes.leader, Signal::SIGCONT) => {
                return Ok(Some(until));
            }
            Phase::Stopping { .. } => (now, End::Stopped),
            Phase::Sweeping { since, end } => (since, end),
        };
        processes.phase = Phase::Sweeping { since, end };
        if let Some(deadline) = process::sweep(&[], since, now)? {
            return Ok(Some(deadline));
        }
        self.report.outcome = self.processes.take().map(|processes| processes.outcome(self.report.task, end));
        Ok(None)
    }
}

#[derive(Debug)]
struct Processes {
    leader: Pid,
    phase: Phase,
    liveness: Liveness,
    stderr: mpsc::Receiver<String>,
    /// The cgroup's count of OOM kills before they started.
    earlier_oom_kills: u64,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Running,
    Stopping {
        until: Instant,
    },
    /// What is left is being killed.
    Sweeping {
        since: Instant,
        end: End,
    },
}

#[derive(Clone, Copy, Debug)]
enum End {
    Exited(ExitStatus),
    Frozen(Duration),
    Stopped,
}

impl Processes {
    fn outcome(self, task: Task, end: End) -> Outcome {
        let stderr = self.stderr.recv_timeout(DRAIN_TIMEOUT).unwrap_or_default();
        match end {
            End::Stopped => Outcome::Stopped,
            End::Exited(status) if status.success() => Outcome::Succeeded,
            End::Exited(status) => {
                let mut failure = failure_of(task, process::describe(status), &stderr);
                failure::add_exit(
                    &mut failure,
                    process::exit_code(status),
                    &stderr,
                    memory_kills() > self.earlier_oom_kills,
                );
                Outcome::Failed(failure)
            }
            End::Frozen(time) => {
                let ending = format!("was frozen for {time:.0?}, and was killed so that it stalls no others");
                Outcome::Failed(Failure { is_hang: true, ..failure_of(task, ending, "") })
            }
        }
    }
}

fn failure_of(task: Task, ending: String, stderr: &str) -> Failure {
    Failure { role: Some(task.id.role), ..failure::classify(Rank(task.id.index), ending, stderr) }
}
