//! The agent's main loop. It waits for signals, exits, directives and workers' messages, and reports what results.

mod shutdown;
mod start;

use std::{net::IpAddr, process::ExitStatus, time::Instant};

use flexor_rendezvous::{AgentAction, Directive, Member, Occupancy, Order, Outcome, Report, Settings, Work};
use tokio::{sync::mpsc, task::JoinSet};

use self::shutdown::Shutdown;
use crate::{
    config::{Config, Rendezvous},
    error::{Context, Error},
    health_check::HealthCheck,
    heartbeat::{CoordinatorEvent, CoordinatorLink},
    init::{AgentExit, InitConnection},
    network::{self, Ports},
    process::{self, Pid, Reaper, Signal, Signals},
    round::{RoundState, StopPolicy},
    scratch::Scratch,
    shards::ShardQueue,
    snapshots::Snapshots,
    spawner::Spawner,
    stacks::StackRequest,
    strategy::KnownStrategy,
    worker_channel::{WorkerChannel, WorkerEvent, WorkerId, WorkerMessage},
    worker_logs::WorkerLogs,
    workers::Workers,
};

/// How an agent ended, other than in an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// Training succeeded.
    Succeeded,
    /// It left the job because of this signal. One that was found at fault leaves as for SIGTERM.
    Left(Signal),
}

/// Joins the job, and runs workers until it ends. Call it on the main thread, whose end takes the workers with it.
pub async fn run(config: Config) -> Result<Ending, Error> {
    let init = matches!(config.rendezvous, Rendezvous::Pod).then(InitConnection::open).transpose()?;
    let result = supervise(config, init.as_ref().map_or(0, |init| init.launch)).await;
    if let Some(init) = init {
        init.report_exit(match result {
            Ok(Ending::Succeeded) => AgentExit::Finished,
            Ok(Ending::Left(_)) => AgentExit::Left,
            Err(_) => AgentExit::Failed,
        });
    }
    result
}

async fn supervise(config: Config, launch: u32) -> Result<Ending, Error> {
    let mut supervisor = Supervisor::new(config, launch).await?;
    let result = supervisor.run().await;
    process::kill_descendants(&supervisor.inherited);
    supervisor.shut_down(result).await
}

struct Supervisor {
    config: Config,
    /// Where other pods reach this one.
    address: IpAddr,
    /// The signals that make the agent leave the job.
    stop_signals: Signals,
    /// The signals that it passes on to its workers.
    forwarded_signals: Signals,
    reaper: Reaper,
    /// Children that the launcher started before it became this process.
    inherited: Vec<Pid>,
    stack_requests: mpsc::Receiver<StackRequest>,
    shutdown: Shutdown,

    coordinator: CoordinatorLink,
    member: Member,
    /// Runs while the coordinator is out of reach, and ends when the round's next pod is too.
    neighbour_watch: JoinSet<()>,
    /// When the wait for a round began.
    idle_since: Instant,
    /// The ports that it offers for the next round or health check.
    next_ports: Option<Ports>,
    /// The latest of each, which may have ended.
    round: Option<RoundState>,
    health_check: Option<HealthCheck>,

    workers: Workers,
    channel: WorkerChannel,
    spawner: Spawner,
    logs: WorkerLogs,
    snapshots: Snapshots,
    shards: ShardQueue,
    strategy: KnownStrategy,
    /// Last, so that it is removed after all that uses it.
    scratch: Scratch,
}

impl Supervisor {
    async fn run(&mut self) -> Result<Ending, Error> {
        loop {
            let deadline = self.advance().await?;
            if let Some(result) = self.ending() {
                return result;
            }
            tokio::select! {
                biased;
                signal = self.stop_signals.next() => self.handle_stop_signal(signal),
                signal = self.forwarded_signals.next() => self.workers.forward(signal),
                (worker, event) = self.channel.next() => self.handle_worker_event(worker, event),
                (pid, status) = self.reaper.next() => self.handle_exit(pid, status),
                event = self.coordinator.next() => match event {
                    CoordinatorEvent::Directive(directive) => self.handle_directive(*directive)?,
                    CoordinatorEvent::Disconnected(why) => self.handle_disconnect(why),
                },
                Some(request) = self.stack_requests.recv() => self.handle_stack_request(request),
                () = self.spawner.next_import() => {}
                () = self.snapshots.changed() => {}
                Some(Ok(())) = self.neighbour_watch.join_next() => self.fence()?,
                () = sleep_until(deadline) => {}
            }
        }
    }

    /// Brings the workers in line with the directive, reports, and returns when to do so again at the latest.
    async fn advance(&mut self) -> Result<Option<Instant>, Error> {
        let occupancy = self.occupancy();
        let actions = self.member.handle_occupancy(occupancy);
        self.apply(actions, Instant::now())?;
        let (actions, deadline) = self.member.advance(Instant::now());
        self.apply(actions, Instant::now())?;
        let mut deadlines = vec![deadline, self.strategy.advance(Instant::now())];
        self.start_round().await?;
        if let Some(check) = self.health_check.as_mut().filter(|check| check.is_starting()) {
            check.start(&self.config, &mut self.spawner).await;
        }

        let now = Instant::now();
        let spared = [self.inherited.clone(), self.spawner.standby_pids()].concat();
        if let Some(check) = self.health_check.as_mut().filter(|check| !check.has_ended()) {
            deadlines.push(check.advance(&spared, now));
        }
        deadlines.push(self.advance_round(&spared, now)?);
        self.snapshots.track_restores(self.round.as_ref().is_some_and(RoundState::has_stepped));
        self.snapshots.send_to(self.member.destination().filter(|_| self.workers.are_gone()));
        deadlines.push(self.enforce_grace_period(now));
        // Do not preload during a restart: it would delay the fork.
        if self.round.as_ref().is_none_or(RoundState::is_training) {
            deadlines.push(self.spawner.advance(now).await?);
        }
        if self.is_idle() || self.occupancy() == Occupancy::Waiting {
            self.open_next_ports()?;
        }
        if self.is_idle() {
            deadlines.push(self.await_round(now)?);
        }
        deadlines.push((self.occupancy() != occupancy).then_some(now));
        self.coordinator.publish(self.report(now));
        Ok(deadlines.into_iter().flatten().min())
    }

    fn advance_round(&mut self, spared: &[Pid], now: Instant) -> Result<Option<Instant>, Error> {
        let Some(round) = self.round.as_mut().filter(|round| !round.has_ended()) else { return Ok(None) };
        let policy = StopPolicy {
            planned_grace: self.config.grace,
            fault_grace: self.member.directive().map_or(Settings::default().fault_grace, |it| it.fault_grace),
            is_leaving: self.member.is_leaving(),
            is_wrapped: !self.spawner.runs_python(),
            spared,
        };
        let deadline = round.advance(&mut self.workers, policy, now)?;
        match round.outcome() {
            Some(Outcome::Failed(failure)) if !round.is_provisional() => {
                self.shards.report_failure(&round.assignment, failure);
            }
            _ if !(round.is_provisional() && round.has_ended()) => {}
            Some(Outcome::Failed(failure)) => tracing::warn!("the workers failed before they could join: {failure}"),
            Some(Outcome::NeedsRestart(why)) => tracing::warn!("the workers cannot join in place: {why}"),
            _ => {}
        }
        self.idle_since = now;
        Ok(deadline)
    }

    fn open_next_ports(&mut self) -> Result<(), Error> {
        if self.next_ports.is_none() {
            let port = match &self.config.rendezvous {
                Rendezvous::Peers(peers) if self.round.is_none() => peers.first_store_port,
                _ => None,
            };
            self.next_ports = Some(Ports::open(self.address, port).context(format!("listen on {}", self.address))?);
        }
        Ok(())
    }

    /// Off Kubernetes, gives up once the wait for a round has been too long.
    fn await_round(&mut self, now: Instant) -> Result<Option<Instant>, Error> {
        let is_spare = |directive: &Directive| matches!(directive.order, Order::Wait { spare: true, .. });
        if self.member.disconnect_reason().is_none() && self.member.directive().is_some_and(is_spare) {
            return Ok(None);
        }
        let Rendezvous::Peers(peers) = &self.config.rendezvous else { return Ok(None) };
        if now < self.idle_since + peers.join_timeout {
            return Ok(Some(self.idle_since + peers.join_timeout));
        }
        Err(Error::JoinTimeout(
            peers.join_timeout,
            self.member.disconnect_reason().unwrap_or("too few nodes have joined").into(),
        ))
    }

    /// The agent's result, once it is time to exit.
    fn ending(&self) -> Option<Result<Ending, Error>> {
        match self.member.directive().map(|directive| &directive.order) {
            _ if !self.is_idle() => None,
            Some(Order::Succeed) => Some(Ok(Ending::Succeeded)),
            Some(Order::Fail(why)) => Some(Err(Error::Job(why.clone()))),
            _ if self.snapshots.is_sending() => None,
            _ => self.member.is_leaving().then_some(Ok(Ending::Left(self.shutdown.signal))),
        }
    }

    fn report(&self, now: Instant) -> Report {
        let work =
            self.round.as_ref().filter(|round| !round.is_provisional()).map(|round| self.report_round(round, now));
        // The pod in seat 0 tells new pods what to import.
        let has_first_seat = work.as_ref().is_some_and(|work| work.assignment.seat == 0);
        let imports = self.spawner.preloaded().filter(|_| has_first_seat).map(|preloaded| preloaded.imports.clone());
        let ports = self.next_ports.as_ref().filter(|_| self.is_ready_for_a_round());
        Report {
            offer: ports.map(|ports| ports.offer(self.spawner.serves_store(), self.shards.server.port())),
            leaving: self.member.is_leaving(),
            work,
            joiner: self.round.as_ref().and_then(RoundState::joiner),
            imports: imports.unwrap_or_default(),
            cold_import: self.spawner.cold_import().cloned(),
            checkpoints: self.snapshots.report(),
            successor: self.snapshots.address(),
            health_check: self.health_check.as_ref().and_then(HealthCheck::report),
            strategy: self.strategy.report(),
            task: None,
        }
    }

    fn report_round(&self, round: &RoundState, now: Instant) -> Work {
        let mut work = Work { ended: self.is_idle(), ..round.report(&self.workers, now) };
        work.progress.may_save = self.spawner.preloaded().is_some_and(|preloaded| preloaded.may_save);
        self.snapshots.add_to(&mut work);
        work
    }

    fn handle_worker_event(&mut self, worker: WorkerId, event: WorkerEvent) {
        let now = Instant::now();
        let Some(local_rank) = self.workers.local_rank(worker) else { return event.ignore() };
        self.workers.handle_event(local_rank, &event, now);
        let Some(round) = &mut self.round else { return event.ignore() };
        match event {
            WorkerEvent::Message(WorkerMessage::Import(import), _) if local_rank == 0 => self.spawner.learn(import),
            WorkerEvent::Message(WorkerMessage::Strategy { document }, _) => self.strategy.handle_script(document),
            WorkerEvent::Message(WorkerMessage::ImportMismatch(mismatch), responder) => {
                round.handle_import_mismatch(
                    format!("{} {}", mismatch.target, mismatch.rejection.why),
                    &responder,
                    now,
                );
                self.spawner.handle_mismatch(mismatch);
            }
            event => round.handle_event(local_rank, event, &self.workers, now),
        }
    }

    fn handle_exit(&mut self, pid: Pid, status: ExitStatus) {
        let now = Instant::now();
        let is_worker = self.workers.handle_exit(pid, status, now);
        match &mut self.round {
            Some(round) if is_worker => round.handle_worker_exit(status, &self.workers, now),
            Some(round) => round.handle_other_exit(pid, status),
            None => {}
        }
        if let Some(check) = &mut self.health_check {
            check.handle_exit(pid, status);
        }
        self.spawner.handle_exit(pid, &process::describe(status));
        self.inherited.retain(|&child| child != pid);
    }

    fn handle_stack_request(&mut self, request: StackRequest) {
        if let Some(round) = self.round.as_mut().filter(|round| !round.has_ended()) {
            round.handle_stack_request(request, &self.workers);
        }
    }

    fn handle_directive(&mut self, directive: Directive) -> Result<(), Error> {
        let now = Instant::now();
        if self.member.disconnect_reason().is_some() && self.member.directive().is_some() {
            tracing::info!("connected to the coordinator again");
        }
        self.snapshots.handle_directive(&directive);
        self.spawner.handle_peers_mismatches(&directive.cold_imports);
        match &directive.order {
            Order::Wait { imports, .. } if self.round.is_none() => self.spawner.learn_from_peers(imports),
            Order::Leave(why) if !self.member.is_leaving() => tracing::error!("leaving the job, because {why}"),
            _ => {}
        }
        self.neighbour_watch = JoinSet::new();
        self.idle_since = now;
        let actions = self.member.handle_directive(directive, self.occupancy(), now);
        self.apply(actions, now)
    }

    fn handle_disconnect(&mut self, why: String) {
        if self.member.disconnect_reason().is_none() {
            self.idle_since = Instant::now();
            if !self.has_job_ended() {
                tracing::info!("waiting for the coordinator: {why}");
            }
        }
        if let Some((beacon, timeout)) = self.member.handle_disconnect(why) {
            self.neighbour_watch.spawn(network::until_lost(beacon, timeout));
        }
    }

    /// Stops the workers of a pod that is cut off, since the others may go on without it.
    fn fence(&mut self) -> Result<(), Error> {
        if self.round.as_ref().is_some_and(RoundState::is_training) {
            tracing::warn!("stopping the workers, because both the coordinator and the next pod are out of reach");
            self.apply(vec![self.member.handle_isolation()], Instant::now())?;
        }
        Ok(())
    }

    fn apply(&mut self, actions: Vec<AgentAction>, now: Instant) -> Result<(), Error> {
        for action in actions {
            match (action, &mut self.round, &mut self.health_check) {
                (AgentAction::Begin(assignment), ..) => self.begin_round(assignment, now)?,
                (AgentAction::Prepare(assignment), ..) => self.begin_preparation(assignment, now)?,
                (AgentAction::Enter(stage), Some(round), _) => round.stage = stage,
                (AgentAction::Stop { outcome, planned }, Some(round), _) => {
                    round.stop(outcome, planned, self.shutdown.signal, now);
                }
                (AgentAction::Check(assignment), _, check) => {
                    *check =
                        Some(HealthCheck::new(assignment, self.next_ports.take(), self.scratch.path().into(), now));
                }
                (AgentAction::CancelHealthCheck, _, Some(check)) => check.fail("it was called off"),
                _ => {}
            }
        }
        Ok(())
    }

    /// A new pod offers itself only when it is warm, with what its peers import. A survivor does not wait for that.
    fn is_ready_for_a_round(&self) -> bool {
        let is_warm = self.round.is_some() || (self.member.directive().is_some() && self.spawner.is_warm());
        is_warm
            && self.occupancy() != Occupancy::Busy
            && !self.strategy.is_invalid()
            && !self.snapshots.is_prefetching()
    }

    fn occupancy(&self) -> Occupancy {
        if self.has_no_processes() {
            Occupancy::Idle
        } else if self.round.as_ref().is_some_and(RoundState::is_waiting) {
            Occupancy::Waiting
        } else {
            Occupancy::Busy
        }
    }

    fn is_idle(&self) -> bool {
        self.has_no_processes() && !self.snapshots.is_handing_over()
    }

    fn has_no_processes(&self) -> bool {
        self.workers.are_gone() && self.health_check.as_ref().is_none_or(HealthCheck::has_ended)
    }

    fn has_job_ended(&self) -> bool {
        self.member.directive().is_some_and(|directive| matches!(directive.order, Order::Succeed | Order::Fail(_)))
    }
}

/// With no deadline it never returns.
async fn sleep_until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
