//! This pod's part in one round: its assignment, the store, the workers' progress, and the outcome.
//!
//! The round decides when the workers must stop, and [`Workers`] stops them. It only borrows them, and workers that
//! have parked go on to the next round. Joiners run under a provisional round, which is never reported as work.

use std::{
    process::ExitStatus,
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_rendezvous::{Assignment, Failure, FailureKind, Joiner, Outcome, Rank, RoundLayout, Stage, Step, Work};

use crate::{
    error::Error,
    failure,
    joining::Joining,
    network::Ports,
    parking::Parking,
    process::{self, Pid, Signal},
    progress::{ProgressTracker, SaveWait},
    spawner::{STORE_HAS_NO_STANDBY, Spawner},
    stacks::StackRequest,
    straggler::BusyTimes,
    usage::UsageMeter,
    watchdog::Watchdog,
    worker_channel::{AgentMessage, Responder, WorkerEvent, WorkerMessage},
    workers::{StopLimits, Workers},
    xid::XidLog,
};

/// How long a pod that stays waits for a file that a worker is writing. Cutting it may destroy the only checkpoint.
const WRITE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long workers get to park, beyond the time of two steps. One that is busy with something else is then stopped.
const PARKING_TIMEOUT: Duration = Duration::from_secs(5);
/// How long parked workers wait for a round. It outlasts a change of operators.
const PARKED_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct RoundState {
    pub assignment: Assignment,
    pub layout: Arc<RoundLayout>,
    /// The latest that the coordinator has ordered.
    pub stage: Stage,
    phase: Phase,
    /// Kept until the workers are killed, so that the beacon tells other pods whether this one is still at work.
    ports: Option<Ports>,
    /// The process that serves the TCPStore, if this pod has one.
    store: Option<Pid>,
    progress: ProgressTracker,
    watchdog: Watchdog,
    xids: XidLog,
    busy_times: BusyTimes,
    usage: UsageMeter,
    parking: Parking,
    joining: Joining,
    /// The time of a step in the round that the workers have come from.
    earlier_step_time: Duration,
    outcome: Option<Outcome>,
}

/// What a round needs to know of the pod in order to stop its workers.
#[derive(Clone, Copy, Debug)]
pub struct StopPolicy<'a> {
    pub planned_grace: Duration,
    pub fault_grace: Duration,
    /// See [`StopLimits`] for these three.
    pub is_leaving: bool,
    pub is_wrapped: bool,
    pub spared: &'a [Pid],
}

impl RoundState {
    /// A round in which this pod has `worker_count` workers.
    pub fn new(
        assignment: Assignment,
        layout: Arc<RoundLayout>,
        ports: Option<Ports>,
        worker_count: u32,
        now: Instant,
    ) -> Self {
        Self {
            assignment,
            layout,
            stage: Stage::Run,
            phase: Phase::Starting,
            ports,
            store: None,
            progress: ProgressTracker::default(),
            watchdog: Watchdog::new(assignment.first_rank, worker_count, now),
            xids: XidLog::default(),
            busy_times: BusyTimes::default(),
            usage: UsageMeter::new(),
            parking: Parking::new(worker_count),
            joining: Joining::default(),
            earlier_step_time: Duration::ZERO,
            outcome: None,
        }
    }

    /// Makes this a provisional round for joiners. `earlier` is the pod's last round, of either kind.
    pub fn for_joiners(self, earlier: Option<&Self>, now: Instant) -> Self {
        let earlier_failures = earlier.map_or(0, |earlier| earlier.joining.failures(earlier.outcome()));
        Self { joining: Joining::prepare(earlier_failures, now), ..self }
    }

    /// Takes over the waiting workers of the pod's `earlier` round, whose store has then served its purpose.
    pub fn take_over(&mut self, earlier: Self, now: Instant) {
        self.joining = earlier.joining.seated();
        self.earlier_step_time = earlier.step_time(now);
        self.parking = earlier.parking.for_next_round();
        self.parking.responders().for_each(|responder| self.progress.add_loop(responder.clone()));
        if let Some(store) = earlier.store {
            _ = nix::sys::signal::kill(store, Signal::SIGKILL);
        }
    }

    /// The connections of the workers that it has taken over, by local rank.
    pub fn loops(&self) -> impl Iterator<Item = &Responder> {
        self.parking.responders()
    }

    pub fn is_provisional(&self) -> bool {
        self.joining.deadline().is_some()
    }

    /// Whether its workers can join a round in place.
    pub fn is_waiting(&self) -> bool {
        let is_ready = self.is_provisional() && self.is_training() && self.parking.are_all_waiting();
        is_ready || matches!(self.phase, Phase::Parked { .. })
    }

    /// What to tell the coordinator of the pod's attempts to join.
    pub fn joiner(&self) -> Option<Joiner> {
        match self.phase {
            Phase::Ended => self.joining.has_given_up(self.outcome()).then_some(Joiner::GaveUp),
            _ if !self.is_provisional() => None,
            _ if self.is_waiting() => Some(Joiner::Ready),
            _ => Some(Joiner::Preparing),
        }
    }

    /// Whether it waits for [`Self::start`].
    pub fn is_starting(&self) -> bool {
        self.phase == Phase::Starting
    }

    pub fn is_training(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Running) && self.outcome.is_none()
    }

    pub fn has_ended(&self) -> bool {
        self.phase == Phase::Ended
    }

    pub fn has_stepped(&self) -> bool {
        self.progress.steps() > Step(0)
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.outcome.as_ref()
    }

    /// The rank that a worker has in this round.
    pub fn rank_of(&self, local_rank: u32) -> Rank {
        Rank(self.assignment.first_rank.0 + local_rank)
    }

    /// Starts the store, if this pod serves it. If that fails, the round is no longer training, and needs no workers.
    pub async fn start(&mut self, spawner: &mut Spawner) {
        self.phase = Phase::Running;
        if let Some(listener) = self.ports.as_mut().and_then(|ports| ports.take_store_listener(&self.assignment)) {
            self.store = spawner.start_store(listener).await;
            if self.store.is_none() {
                self.stop_after_fault(Outcome::NeedsColdStart(STORE_HAS_NO_STANDBY.into()), Instant::now());
            }
        }
    }

    /// Begins to stop the workers. The first outcome stands, and a stop that was ever planned stays planned.
    pub fn stop(&mut self, outcome: Outcome, is_planned: bool, signal: Signal, now: Instant) {
        match &mut self.phase {
            Phase::Starting | Phase::Running | Phase::Parking { .. } | Phase::Parked { .. } => {
                self.phase = Phase::AwaitingSave { since: now, planned: is_planned, signal };
            }
            Phase::AwaitingSave { planned, .. } | Phase::Stopping { planned } => *planned |= is_planned,
            Phase::Ended => {}
        }
        self.outcome.get_or_insert(outcome);
    }

    /// Stops the workers with no grace period.
    pub fn kill(&mut self, workers: &mut Workers, now: Instant) {
        self.outcome.get_or_insert(Outcome::Stopped);
        if !self.has_ended() {
            workers.kill(now);
            self.phase = Phase::Stopping { planned: false };
        }
    }

    /// Call it after [`Workers::handle_exit`].
    pub fn handle_worker_exit(&mut self, status: ExitStatus, workers: &Workers, now: Instant) {
        if matches!(self.phase, Phase::Running | Phase::Parking { .. } | Phase::Parked { .. })
            && !status.success()
            && let Some(failure) = self.first_failure(workers)
        {
            self.stop_after_fault(Outcome::Failed(failure), now);
        } else if self.is_training() && self.is_provisional() {
            self.stop_after_fault(Outcome::NeedsRestart("one has ended before it came to a Loop".into()), now);
        } else if self.is_training() && workers.have_all_exited() {
            self.outcome = Some(Outcome::Succeeded);
        }
    }

    /// Takes the exit of a process that is no worker.
    pub fn handle_other_exit(&mut self, pid: Pid, status: ExitStatus) {
        if self.store.take_if(|store| *store == pid).is_some() && self.is_training() {
            tracing::warn!("the round's store {}", process::describe(status));
        }
    }

    /// Call it after [`Workers::handle_event`].
    pub fn handle_event(&mut self, local_rank: u32, event: WorkerEvent, workers: &Workers, now: Instant) {
        match event {
            WorkerEvent::Message(message, responder) => {
                self.handle_message(local_rank, message, responder, workers, now)
            }
            WorkerEvent::Disconnected(connection) => {
                self.progress.disconnected(connection, now);
                self.parking.disconnected(connection);
            }
            WorkerEvent::Connected | WorkerEvent::StderrClosed(_) => {}
        }
    }

    /// Ends the round, because a worker cannot use an import of the standby's.
    pub fn handle_import_mismatch(&mut self, why: String, responder: &Responder, now: Instant) {
        self.stop_after_fault(Outcome::NeedsColdStart(why), now);
        responder.send(AgentMessage::Proceed);
    }

    pub fn handle_stack_request(&mut self, request: StackRequest, workers: &Workers) {
        self.watchdog.handle_stack_request(request, workers);
    }

    /// Does what is due, and returns when to be called again if nothing happens before.
    pub fn advance(
        &mut self,
        workers: &mut Workers,
        policy: StopPolicy<'_>,
        now: Instant,
    ) -> Result<Option<Instant>, Error> {
        if self.phase == Phase::Running && self.stage == Stage::Run {
            self.progress.release_all(now);
        } else {
            self.progress.release_expired(now);
        }
        let mut deadlines = vec![
            self.park(now),
            self.await_joiners(now),
            self.watch(workers, now),
            self.await_announced_exit(workers, now),
            self.await_save(workers, policy, now),
            self.await_stop(workers, policy, now)?,
        ];

        if let Some(wait) = self.save_wait(workers) {
            if wait != SaveWait::Fault {
                self.progress.ask_loops_to_pause();
            }
            deadlines.push(self.progress.next_change(wait, now));
        }
        deadlines.push(self.progress.next_loop_release());
        Ok(deadlines.into_iter().flatten().min())
    }

    /// What to tell the coordinator.
    pub fn report(&self, workers: &Workers, now: Instant) -> Work {
        let is_holding = match self.stage {
            // Once a worker has exited the script is finishing, and a resize would only make it run again.
            Stage::Hold { urgent } => urgent || !workers.has_any_exited(),
            _ => false,
        };
        Work {
            assignment: self.assignment,
            progress: self.progress.report(now),
            held: is_holding && !self.is_saving(workers, now),
            outcome: self.outcome.clone(),
            ended: self.has_ended(),
            stall: self.watchdog.stall().filter(|_| self.is_training()),
            load: self.busy_times.report(),
            usage: self.usage.report(),
            restored: None,
            in_place: self.parking.support(),
            parked: self.parking.parked(),
            collective_failure: self.parking.collective_failure().cloned().map(Box::new),
        }
    }

    fn handle_message(
        &mut self,
        local_rank: u32,
        message: WorkerMessage,
        responder: Responder,
        workers: &Workers,
        now: Instant,
    ) {
        let connection = responder.connection;
        let stage = match self.phase {
            Phase::Running => Some(self.stage),
            Phase::AwaitingSave { planned, .. } => Some(Stage::Stop { planned }),
            Phase::Starting | Phase::Parking { .. } | Phase::Parked { .. } | Phase::Stopping { .. } | Phase::Ended => {
                None
            }
        };
        match message {
            WorkerMessage::StepBegin => self.progress.step_begins(responder, stage, now),
            WorkerMessage::StepEnd { steps } => {
                if steps > self.progress.steps() && self.is_training() {
                    self.xids.step_ends(now);
                }
                self.progress.step_ends(connection, steps, now);
                self.usage.step_ends(&workers.pids(), now);
            }
            WorkerMessage::SaveBegin { collective } => self.progress.save_begins(responder, collective, stage, now),
            WorkerMessage::SaveEnd { collective, ok } => self.progress.save_ends(connection, collective, ok, now),
            WorkerMessage::LoopBegin { first_step, total_steps, in_place } => {
                self.parking.loop_begins(local_rank, responder.clone(), in_place);
                if self.parking.can_park() {
                    self.joining = Joining::default();
                }
                self.progress.loop_begins(responder, first_step);
                self.usage.loop_begins(total_steps);
            }
            WorkerMessage::LoopSnapshot { steps } => self.progress.loop_saves(connection, steps),
            WorkerMessage::LoopPaused => self.progress.loop_pauses(connection, now),
            WorkerMessage::Parked { between_steps, error } => {
                let failure = error.map(|error| failure::of_collective(self.rank_of(local_rank), &error));
                self.parking.loop_parks(local_rank, between_steps, failure);
                self.progress.loop_parks(connection);
            }
            WorkerMessage::JoinerReady => self.parking.joiner_is_ready(local_rank, responder),
            WorkerMessage::NeedsRestart { why } => {
                self.progress.loop_parks(connection);
                self.stop_after_fault(Outcome::NeedsRestart(why), now);
            }
            WorkerMessage::StackSample(sample) => self.watchdog.record_sample(local_rank, sample),
            WorkerMessage::Xid(xid) => self.xids.record(self.rank_of(local_rank), xid, now),
            WorkerMessage::BusyTime { percent } => self.busy_times.record(self.rank_of(local_rank), percent),
            WorkerMessage::BatchSize { samples } => self.usage.record_batch_size(samples),
            WorkerMessage::GpuUtilization { percent } => self.usage.record_gpu_utilization(percent),
            WorkerMessage::Raised { .. } => {
                self.progress.end_save(connection);
                // Its exit may be a second away. That is worth waiting for only if the fault is the worker's own,
                // and it has something to clean up.
                if self.is_training()
                    && let Some(failure) = self.first_failure(workers).filter(|it| it.kind >= FailureKind::Network)
                {
                    self.stop_after_fault(Outcome::Failed(failure), now);
                }
            }
            // These concern the process or the pod, and outlast the round.
            WorkerMessage::WatchdogReady { .. }
            | WorkerMessage::Exiting { .. }
            | WorkerMessage::Import(_)
            | WorkerMessage::ImportMismatch(_)
            | WorkerMessage::Strategy { .. } => {}
        }
    }

    fn stop_after_fault(&mut self, outcome: Outcome, now: Instant) {
        self.stop(outcome, false, Signal::SIGTERM, now);
    }

    /// Has the workers park once the stage says so, or once one has by itself. If they cannot, they are stopped.
    fn park(&mut self, now: Instant) -> Option<Instant> {
        let is_due = self.stage == Stage::Park || self.parking.collective_failure().is_some();
        if is_due && self.phase == Phase::Running && self.is_training() {
            self.parking.abort();
            self.progress.release_all(now);
            self.phase = Phase::Parking { deadline: now + PARKING_TIMEOUT + 2 * self.step_time(now) };
        }
        if matches!(self.phase, Phase::Parking { .. }) && self.parking.parked().is_some() {
            self.phase = Phase::Parked { deadline: now + PARKED_TIMEOUT };
        }
        let (Phase::Parking { deadline } | Phase::Parked { deadline }) = self.phase else { return None };
        if now < deadline && self.parking.can_park() {
            return Some(deadline);
        }
        self.stop_after_fault(Outcome::Stopped, now);
        None
    }

    fn step_time(&self, now: Instant) -> Duration {
        let own = self.progress.report(now).time_of(Step(1));
        if own.is_zero() { self.earlier_step_time } else { own }
    }

    fn await_joiners(&mut self, now: Instant) -> Option<Instant> {
        let deadline = self.joining.deadline().filter(|_| self.is_training() && !self.is_waiting())?;
        if now < deadline {
            return Some(deadline);
        }
        self.stop_after_fault(Outcome::NeedsRestart("they took too long to come to their Loop".into()), now);
        None
    }

    /// Runs the watchdog, and fails the round for a broken GPU or a worker that a signal has stopped.
    fn watch(&mut self, workers: &Workers, now: Instant) -> Option<Instant> {
        if self.phase != Phase::Running || !self.is_training() {
            return None;
        }
        let is_saving = self.progress.is_saving(SaveWait::Fault, now);
        let next_tick = self.watchdog.advance(workers, &self.progress.report(now), is_saving, now);
        if let Some(failure) = self.xids.broken_gpu().or(self.watchdog.stopped_worker().map(failure::stopped)) {
            self.stop_after_fault(Outcome::Failed(failure), now);
        }
        Some(next_tick)
    }

    /// Fails the round for a worker that has announced a failure and takes too long to exit.
    fn await_announced_exit(&mut self, workers: &Workers, now: Instant) -> Option<Instant> {
        let deadline = workers.exit_deadline().filter(|_| self.is_training())?;
        if now < deadline {
            return Some(deadline);
        }
        self.stop_after_fault(Outcome::Failed(self.first_failure(workers)?), now);
        None
    }

    /// The first half of a stop: waits until no save is under way, and then has the workers signalled.
    fn await_save(&mut self, workers: &mut Workers, policy: StopPolicy<'_>, now: Instant) -> Option<Instant> {
        let Phase::AwaitingSave { since, planned, signal } = self.phase else { return None };
        if self.outcome == Some(Outcome::Succeeded) {
            workers.await_leftovers(now);
            self.phase = Phase::Stopping { planned: true };
            return None;
        }

        // A worker that has been stopped must finish the file that it was writing, and take the signal.
        workers.wake();
        let may_finish_writing = !policy.is_leaving && self.progress.is_saving(SaveWait::Fault, now);
        let deadline = since + if may_finish_writing { WRITE_TIMEOUT } else { policy.planned_grace / 2 };
        if now < deadline && self.is_saving(workers, now) {
            return Some(deadline);
        }
        workers.terminate(signal, now);
        self.progress.release_all(now);
        self.phase = Phase::Stopping { planned };
        None
    }

    /// The second half: waits until every process is gone, and then settles the outcome.
    fn await_stop(
        &mut self,
        workers: &mut Workers,
        policy: StopPolicy<'_>,
        now: Instant,
    ) -> Result<Option<Instant>, Error> {
        let Phase::Stopping { planned } = self.phase else { return Ok(None) };
        let StopPolicy { planned_grace, fault_grace, is_leaving, is_wrapped, spared } = policy;
        let grace = if planned || self.progress.is_saving(SaveWait::Fault, now) { planned_grace } else { fault_grace };
        let deadline =
            workers.advance(StopLimits { grace, is_leaving, is_wrapped, spared, helper: self.store }, now)?;
        if workers.are_killed() {
            self.ports = None;
        }
        if workers.are_gone() {
            self.settle_outcome(workers);
            self.phase = Phase::Ended;
        }
        Ok(deadline)
    }

    /// Now that every worker's last output is in, a failure may explain the end better than the first outcome did.
    fn settle_outcome(&mut self, workers: &Workers) {
        let explains_the_end = |failure: &Failure| match &self.outcome {
            Some(Outcome::Failed(Failure { is_hang: false, .. }) | Outcome::Stopped) => true,
            // The neighbour may have gone quiet only because of this failure.
            Some(Outcome::Fenced) => failure.kind < FailureKind::Network,
            _ => false,
        };
        if let Some(failure) = self.first_failure(workers).filter(explains_the_end) {
            self.outcome = Some(Outcome::Failed(failure));
        }
    }

    /// What waits for saves to finish, if anything does.
    fn save_wait(&self, workers: &Workers) -> Option<SaveWait> {
        match (self.phase, self.stage) {
            (Phase::Running, Stage::AwaitSave | Stage::Hold { urgent: false }) => Some(SaveWait::Resize),
            (Phase::Running, Stage::Hold { urgent: true }) => Some(SaveWait::PlannedStop),
            (Phase::AwaitingSave { planned: true, .. }, _) => Some(SaveWait::PlannedStop),
            (Phase::AwaitingSave { planned: false, .. }, _) => Some(SaveWait::Fault),
            (Phase::Stopping { .. }, _) if workers.are_terminating() => Some(SaveWait::Fault),
            _ => None,
        }
    }

    fn is_saving(&self, workers: &Workers, now: Instant) -> bool {
        self.save_wait(workers).is_some_and(|wait| self.progress.is_saving(wait, now))
    }

    /// Of the workers' failures, the one that is likeliest to have caused the others.
    fn first_failure(&self, workers: &Workers) -> Option<Failure> {
        let failures = workers.failures(self.assignment.first_rank).map(|(mut failure, at)| {
            self.xids.explain(&mut failure);
            (failure, at)
        });
        failures.min_by_key(|(failure, at)| (failure.kind, *at)).map(|(failure, _)| failure)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    /// The store and the workers are about to be started.
    Starting,
    Running,
    /// The workers have been told to abort, and some have yet to park.
    Parking {
        deadline: Instant,
    },
    /// They wait for the next round.
    Parked {
        deadline: Instant,
    },
    /// The round is to stop. It waits for a save to finish before the workers get `signal`.
    AwaitingSave {
        since: Instant,
        planned: bool,
        signal: Signal,
    },
    /// It waits until the workers, and all that they started, are gone. A `planned` stop has the long grace period.
    Stopping {
        planned: bool,
    },
    Ended,
}
