//! The agent's one loop. It waits for signals, exits, directives and sightings, and reports the state that results.

use std::{
    env,
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use flexor_api::env::{DEVICE_TYPE, POD_NAME, VENDOR};
use flexor_rendezvous::{
    AgentAction, Assignment, Destination, Directive, Hardware, Identity, Member, Order, Outcome, Rank, Release, Report,
    Settings, Step, Work,
};
use tokio::{
    sync::mpsc::{self, UnboundedSender},
    task::JoinSet,
};

use crate::{
    Config, Error, Rendezvous,
    error::Context,
    health_check::Checkup,
    heartbeat::{self, Link, Locator},
    init::{CheckIn, LastWord},
    network::{self, Ports},
    process::{self, Pid, Reaper, Signal, Signals},
    round::{Attempt, Terms},
    round_layout,
    scratch::Scratch,
    shards::Shards,
    snapshots::Snapshots,
    spawner::Spawner,
    stacks,
    strategy::Knowledge,
    worker_channel::{self, Event, Responder, WorkerEvent},
    worker_env,
    worker_logs::Output,
};

const PROBE_SOCKET: &str = "probe.sock";
/// The end of the grace period is kept for saying what is lost.
const LAST_WORDS: Duration = Duration::from_millis(500);
const INTERRUPTED: &str = "Ctrl-C was pressed";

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
    let check_in = matches!(config.rendezvous, Rendezvous::Pod).then(CheckIn::new).transpose()?;
    let result = join(config, check_in.as_ref().map_or(0, |check_in| check_in.launch)).await;
    if let Some(check_in) = check_in {
        check_in.say(match result {
            Ok(Ending::Succeeded) => LastWord::Finished,
            Ok(Ending::Left(_)) => LastWord::Left,
            Err(_) => LastWord::Failed,
        });
    }
    result
}

struct Supervisor {
    config: Config,
    address: IpAddr,
    link: Link,
    spawner: Spawner,
    snapshots: Snapshots,
    shards: Shards,
    strategy: Knowledge,
    output: Output,
    sightings: UnboundedSender<WorkerEvent>,
    scratch: PathBuf,
    /// Children that the launcher started before it became this process.
    inherited: Vec<Pid>,

    member: Member,
    /// While there is no connection: ends when the round's next pod is out of reach too.
    neighbour: JoinSet<()>,
    next_ports: Option<Ports>,
    attempt: Option<Attempt>,
    checkup: Option<Checkup>,
    store: Option<Pid>,
    /// Whether a worker of this round has found an import to differ. The others will find the same.
    has_differed: bool,
    idle_since: Instant,
    /// What stops workers: SIGTERM, or the signal that has told this agent to leave.
    signal: Signal,
    is_signalled: bool,
    /// When to stop waiting for snapshots. A stop that Flexor has chosen waits for ever.
    give_up_at: Option<Instant>,
}

async fn join(config: Config, launch: u32) -> Result<Ending, Error> {
    let (locator, address) = match &config.rendezvous {
        Rendezvous::Pod => Locator::for_pod()?,
        Rendezvous::Peers(meeting) => Locator::for_meeting(meeting, &config.run_id).await?,
    };
    for note in &config.notes {
        tracing::warn!("{note}");
    }
    let mut signals = Signals::new(&config.signals).context("handle the signals of --signals-to-handle")?;
    let others = [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGTSTP].into_iter();
    let others = Vec::from_iter(others.filter(|signal| !config.signals.contains(signal)));
    let mut for_workers = Signals::new(&others).context("handle signals")?;
    let mut reaper = Reaper::new().context("adopt orphans")?;
    let inherited = process::descendants(&[]);

    let scratch = Scratch::new()?;
    let (sightings, mut sighted) = mpsc::unbounded_channel();
    worker_channel::listen(&scratch.path().join(PROBE_SOCKET), sightings.clone()).context("listen for workers")?;
    let mut inquiries = stacks::listen(scratch.path()).context("listen for inquiries")?;
    let keeper_socket = scratch.path().join("keeper.sock");
    let token = matches!(config.rendezvous, Rendezvous::Pod).then(heartbeat::token).transpose()?;
    let shards = Shards::start(address, 0, token.as_ref().unwrap_or(&config.run_id)).await?;
    let gloo_interface = network::interface_for_gloo(address).await;
    let mut constant = worker_env::constant(&config, gloo_interface, &keeper_socket, &shards.key);
    constant.insert(flexor_api::env::LAUNCH, launch.to_string());

    let mut supervisor = Supervisor {
        output: Output::new(&config, scratch.path()).context("make the log folder")?,
        spawner: Spawner::new(&config, constant, scratch.python_path())?,
        snapshots: Snapshots::start(&keeper_socket, address, token).await?,
        shards,
        strategy: Knowledge::gather(&config).await?,
        link: Link::start(locator, identity(&config, launch))?,
        member: Member::new(config.grace),
        config,
        address,
        sightings,
        scratch: scratch.path().into(),
        inherited,
        neighbour: JoinSet::new(),
        next_ports: None,
        attempt: None,
        checkup: None,
        store: None,
        has_differed: false,
        idle_since: Instant::now(),
        signal: Signal::SIGTERM,
        is_signalled: false,
        give_up_at: None,
    };
    let result = loop {
        let deadline = match supervisor.advance().await {
            Ok(deadline) => deadline,
            Err(error) => break Err(error),
        };
        if let Some(result) = supervisor.ending() {
            break result;
        }
        tokio::select! {
            biased;
            signal = signals.next() => supervisor.handle_signal(signal),
            signal = for_workers.next() => supervisor.pass_on(signal),
            Some(sighting) = sighted.recv() => supervisor.handle_sighting(sighting),
            (pid, status) = reaper.next() => supervisor.handle_exit(pid, status),
            event = supervisor.link.next() => supervisor.handle_link(event),
            Some(inquiry) = inquiries.recv() => {
                if let Some(attempt) = supervisor.attempt.as_mut().filter(|attempt| !attempt.has_ended()) {
                    attempt.vigil.handle_inquiry(inquiry);
                }
            }
            () = supervisor.spawner.next_import() => {}
            () = supervisor.snapshots.changed() => {}
            Some(Ok(())) = supervisor.neighbour.join_next() => supervisor.fence(),
            () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
        }
    };
    process::kill_descendants(&supervisor.inherited);
    supervisor.wind_up(result, signals).await
}

impl Supervisor {
    /// Stores the last snapshot, and hangs up. With no verdict it hangs up first, since others go on without it.
    async fn wind_up(mut self, result: Result<Ending, Error>, mut signals: Signals) -> Result<Ending, Error> {
        let is_handed_over = self.snapshots.release() == Some(&Release::HandedOver);
        let report = Report { offer: None, ..self.report(Instant::now()) };
        if !self.has_verdict() {
            self.link.close().await;
        }
        if is_handed_over && matches!(result, Ok(Ending::Left(_))) {
            self.start_the_grace_period();
        }
        self.snapshots.send_to(Some(Destination::Storage));
        loop {
            let deadline = self.enforce_the_grace_period(Instant::now());
            self.link.publish(Report { checkpoints: self.snapshots.report(), ..report.clone() });
            if !self.snapshots.is_sending() {
                break;
            }
            tokio::select! {
                () = self.snapshots.changed() => {}
                signal = signals.next() => match signal {
                    Signal::SIGINT => self.snapshots.give_up(INTERRUPTED),
                    _ => self.handle_signal(signal),
                },
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
            }
        }
        self.link.close().await;

        let Some(Release::Lost(why)) = self.snapshots.release() else { return result };
        let error = Error::LastSnapshot(why.clone());
        let saw_the_end = matches!(self.attempt.as_ref().and_then(Attempt::outcome), Some(Outcome::Succeeded));
        match result {
            Ok(Ending::Succeeded) if saw_the_end => return Err(error),
            // It sat out, and the pods that trained answer for the result.
            Ok(Ending::Succeeded) => {}
            _ if is_handed_over => tracing::warn!("the latest snapshot is lost unless other pods stay: {why}"),
            _ => tracing::error!("{error}"),
        }
        result
    }

    /// From now on, snapshots are waited for only as long as the grace period lasts.
    fn start_the_grace_period(&mut self) {
        self.give_up_at.get_or_insert(Instant::now() + self.config.grace.saturating_sub(LAST_WORDS));
    }

    /// Gives up on snapshots that the grace period has no more time for, or returns when it will.
    fn enforce_the_grace_period(&mut self, now: Instant) -> Option<Instant> {
        // A pod's began with the signal. Elsewhere nothing is about to kill this process, and it begins anew here.
        if self.is_signalled && self.snapshots.is_sending() {
            self.start_the_grace_period();
        }
        let deadline = self.give_up_at.filter(|_| self.snapshots.is_sending())?;
        if now < deadline {
            return Some(deadline);
        }
        self.snapshots.give_up(match self.config.rendezvous {
            Rendezvous::Pod => "terminationGracePeriodSeconds ran out",
            Rendezvous::Peers(_) => "--shutdown-timeout ran out",
        });
        None
    }

    /// Brings the workers in line with the directive, reports, and returns when to do so again at the latest.
    async fn advance(&mut self) -> Result<Option<Instant>, Error> {
        let (duties, deadline) = self.member.advance(Instant::now());
        self.carry_out(duties, Instant::now());
        let mut deadlines = vec![deadline, self.strategy.advance(Instant::now())];
        if self.attempt.as_ref().is_some_and(Attempt::is_unstarted) {
            self.start_workers().await?;
        }

        if self.checkup.as_ref().is_some_and(Checkup::is_unstarted) {
            self.start_checkup().await;
        }

        let now = Instant::now();
        let spared = [self.inherited.clone(), self.spawner.standby_pids()].concat();
        if let Some(checkup) = self.checkup.as_mut().filter(|checkup| !checkup.has_ended()) {
            deadlines.push(checkup.advance(&spared, now));
        }
        if let Some(attempt) = self.attempt.as_mut().filter(|attempt| !attempt.has_ended()) {
            let fault_grace = self.member.directive().map_or(Settings::default().fault_grace, |it| it.fault_grace);
            let (wrapped, leaving) = (!self.spawner.runs_python(), self.member.is_leaving());
            let planned_grace = self.config.grace;
            let terms = Terms { planned_grace, fault_grace, leaving, wrapped, spared: &spared, store: self.store };
            deadlines.push(attempt.advance(terms, now)?);
            if let Some(Outcome::Failed(failure)) = attempt.outcome() {
                self.shards.blame(&attempt.assignment, failure);
            }
            self.idle_since = now;
        }
        self.snapshots.follow_loads(self.attempt.as_ref().is_some_and(|it| it.work(now).progress.steps > Step(0)));
        let has_no_workers = self.attempt.as_ref().is_none_or(Attempt::has_ended);
        self.snapshots.send_to(self.member.destination().filter(|_| has_no_workers));
        deadlines.push(self.enforce_the_grace_period(now));
        // Do not preload during a restart: it would delay the fork.
        if self.attempt.as_ref().is_none_or(Attempt::is_training) {
            deadlines.push(self.spawner.advance(now).await?);
        }
        if self.is_idle() {
            deadlines.push(self.await_round(now)?);
        }
        self.link.publish(self.report(now));
        Ok(deadlines.into_iter().flatten().min())
    }

    fn ending(&self) -> Option<Result<Ending, Error>> {
        match self.member.directive().map(|directive| &directive.order) {
            _ if !self.is_idle() => None,
            Some(Order::Succeed) => Some(Ok(Ending::Succeeded)),
            Some(Order::Fail(why)) => Some(Err(Error::Job(why.clone()))),
            _ if self.snapshots.is_sending() => None,
            _ => self.member.is_leaving().then_some(Ok(Ending::Left(self.signal))),
        }
    }

    fn report(&self, now: Instant) -> Report {
        // A new pod offers itself only when it is warm, with what its peers import. A survivor need not wait to.
        let warm = self.attempt.is_some() || (self.member.directive().is_some() && self.spawner.is_warm());
        let mut work = self.attempt.as_ref().map(|attempt| Work { ended: self.is_idle(), ..attempt.work(now) });
        work.iter_mut().for_each(|work| self.snapshots.complete(work));
        let mut imports = Vec::new();
        if let (Some(work), Some(warmth)) = (&mut work, self.spawner.warmth()) {
            work.progress.may_save = warmth.may_save;
            if work.assignment.seat == 0 {
                imports.clone_from(&warmth.imports);
            }
        }
        let ports =
            self.next_ports.as_ref().filter(|_| warm && !self.strategy.is_flawed() && !self.snapshots.is_prefetching());
        let offer = ports.map(|ports| ports.offer(self.spawner.serves_store(), self.shards.server.port()));
        let strategy = self.strategy.report();
        let (checkpoints, checked) = (self.snapshots.report(), self.checkup.as_ref().and_then(Checkup::report));
        let leaving = self.member.is_leaving();
        let cold_import = self.spawner.cold_import().cloned();
        let successor = self.snapshots.address();
        Report { offer, leaving, work, imports, cold_import, checkpoints, successor, checked, strategy, task: None }
    }

    fn handle_signal(&mut self, signal: Signal) {
        let now = Instant::now();
        self.is_signalled = true;
        self.snapshots.announce_end();
        if matches!(self.config.rendezvous, Rendezvous::Pod) {
            self.start_the_grace_period();
        }
        if !self.member.is_leaving() {
            tracing::info!("leaving the job, because of {signal}");
            self.signal = signal;
            self.member.leave(now);
        } else if let (Signal::SIGINT, Some(attempt)) = (signal, &mut self.attempt) {
            attempt.kill(now);
            if self.snapshots.is_sending() {
                self.give_up_at = Some(now);
                self.snapshots.give_up(INTERRUPTED);
            }
        }
    }

    /// SIGTSTP stops the workers along with this process, since a shell does not know of their sessions.
    fn pass_on(&self, signal: Signal) {
        let workers = self.attempt.as_ref().map(Attempt::live_workers).unwrap_or_default();
        if signal == Signal::SIGTSTP {
            process::suspend_with(&workers);
        } else {
            workers.into_iter().for_each(|worker| _ = nix::sys::signal::kill(worker, signal));
        }
    }

    fn handle_exit(&mut self, pid: Pid, status: std::process::ExitStatus) {
        self.inherited.retain(|&child| child != pid);
        if let Some(attempt) = &mut self.attempt {
            attempt.handle_exit(pid, status, Instant::now());
        }
        if let Some(checkup) = &mut self.checkup {
            checkup.handle_exit(pid, status);
        }
        if self.store.take_if(|store| *store == pid).is_some()
            && self.attempt.as_ref().is_some_and(Attempt::is_training)
        {
            tracing::warn!("the round's store {}", process::describe(status));
        }
        self.spawner.handle_exit(pid, &process::describe(status));
    }

    fn handle_sighting(&mut self, sighting: WorkerEvent) {
        let now = Instant::now();
        let Some(attempt) = self.attempt.as_mut().filter(|attempt| attempt.assignment.round == sighting.round) else {
            return sighting.responder.answer();
        };
        match sighting.event {
            Event::Import(import) if sighting.local_rank == 0 && !self.has_differed => self.spawner.note_import(import),
            Event::Strategy { document } => self.strategy.handle_script(document),
            Event::Differs(difference) => {
                let why = format!("{} {}", difference.target, difference.rejection.why);
                attempt.stop(Outcome::NeedsColdStart(why), false, Signal::SIGTERM, now);
                sighting.responder.answer();
                if !std::mem::replace(&mut self.has_differed, true) {
                    self.spawner.discard(difference);
                }
            }
            _ => attempt.handle_sighting(sighting, now),
        }
    }

    fn handle_link(&mut self, event: heartbeat::Event) {
        let (was_down, now) = (self.member.down().is_some(), Instant::now());
        match event {
            heartbeat::Event::Directed(directive) => {
                if was_down && self.member.directive().is_some() {
                    tracing::info!("connected to the coordinator again");
                }
                self.snapshots.handle_directive(&directive);
                self.has_differed |= self.spawner.discard_as_peers_have(&directive.cold_imports);
                match &directive.order {
                    Order::Wait { imports, .. } if self.attempt.is_none() => self.spawner.learn_from_peers(imports),
                    Order::Leave(why) if !self.member.is_leaving() => tracing::error!("leaving the job, because {why}"),
                    _ => {}
                }
                (self.neighbour, self.idle_since) = (JoinSet::new(), now);
                let duties = self.member.handle_directive(*directive, self.has_no_processes(), now);
                self.carry_out(duties, now);
            }
            heartbeat::Event::Down(why) => {
                if !was_down && !self.has_verdict() {
                    tracing::info!("waiting for the coordinator: {why}");
                }
                if !was_down {
                    self.idle_since = now;
                }
                if let Some((beacon, patience)) = self.member.handle_down(why) {
                    self.neighbour.spawn(network::until_lost(beacon, patience));
                }
            }
        }
    }

    fn carry_out(&mut self, duties: Vec<AgentAction>, now: Instant) {
        for duty in duties {
            match (duty, &mut self.attempt, &mut self.checkup) {
                (AgentAction::Begin(given), attempt, _) => {
                    let round_layout = self.member.directive().and_then(|directive| directive.round_layout.clone());
                    self.strategy.handle_round(round_layout.as_deref());
                    self.snapshots.handle_round(given.round);
                    *attempt = Some(Attempt::new(given, round_layout, self.next_ports.take(), now));
                    self.has_differed = false;
                }
                (AgentAction::Enter(stage), Some(attempt), _) => attempt.stage = stage,
                (AgentAction::Stop { outcome, planned }, Some(attempt), _) => {
                    attempt.stop(outcome, planned, self.signal, now)
                }
                (AgentAction::Check(given), _, checkup) => {
                    *checkup = Some(Checkup::new(given, self.next_ports.take(), self.scratch.clone(), now));
                }
                (AgentAction::CallOffCheck, _, Some(checkup)) => checkup.fail("it was called off"),
                _ => {}
            }
        }
    }

    fn fence(&mut self) {
        if self.attempt.as_ref().is_some_and(Attempt::is_training) {
            tracing::warn!("stopping the workers, because both the coordinator and the next pod are out of reach");
            self.carry_out(vec![self.member.handle_isolation()], Instant::now());
        }
    }

    /// Opens the next round's ports, and off Kubernetes gives up once the wait has been too long.
    fn await_round(&mut self, now: Instant) -> Result<Option<Instant>, Error> {
        let meeting = match &self.config.rendezvous {
            Rendezvous::Peers(meeting) => Some(meeting),
            Rendezvous::Pod => None,
        };
        if self.next_ports.is_none() {
            let port = meeting.and_then(|meeting| meeting.first_store_port).filter(|_| self.attempt.is_none());
            self.next_ports = Some(Ports::open(self.address, port).context(format!("listen on {}", self.address))?);
        }
        let is_spare = |it: &Directive| matches!(it.order, Order::Wait { spare: true, .. });
        if self.member.down().is_none() && self.member.directive().is_some_and(is_spare) {
            return Ok(None);
        }
        let Some(meeting) = meeting else { return Ok(None) };
        if now < self.idle_since + meeting.join_timeout {
            return Ok(Some(self.idle_since + meeting.join_timeout));
        }
        Err(Error::JoinTimeout(meeting.join_timeout, self.member.down().unwrap_or("too few nodes have joined").into()))
    }

    async fn start_workers(&mut self) -> Result<(), Error> {
        let Some(attempt) = &mut self.attempt else { return Ok(()) };
        let given @ Assignment { round, first_rank, world_size, .. } = attempt.assignment;
        let last_rank = first_rank.0 + self.config.processes - 1;
        tracing::info!("round {round}: starting ranks {first_rank} to {last_rank} of {world_size}");

        // Unless it is to be served here, the port is freed for the worker with rank 0.
        let listener = attempt.ports.as_mut().and_then(|ports| ports.store.take());
        if let Some(listener) = listener.filter(|_| given.seat == 0 && given.store.served) {
            self.store = self.spawner.start_store(listener).await;
            if self.store.is_none() {
                let outcome = Outcome::NeedsColdStart("the standby that was to serve the store has gone".into());
                attempt.stop(outcome, false, Signal::SIGTERM, Instant::now());
                return Ok(());
            }
        }

        let of_round = attempt
            .round_layout
            .take()
            .map(|round_layout| round_layout::publish(&round_layout, first_rank, &self.scratch));
        let of_round = of_round.transpose().context("tell the workers of their round")?.unwrap_or_default();
        self.output.begin_attempt();
        for local_rank in 0..self.config.processes {
            let sightings = self.sightings.clone();
            let drained = move |stderr| {
                let (event, responder) = (Event::Drained(stderr), Responder::default());
                _ = sightings.send(WorkerEvent { round, local_rank, process: 0, event, responder });
            };
            let sinks = self.output.open(&self.config, Rank(first_rank.0 + local_rank), local_rank, drained);
            let sinks = sinks.context("open a worker's logs")?;
            let socket = self.scratch.join(PROBE_SOCKET);
            let mut env = worker_env::for_worker(&self.config, &given, local_rank, &sinks.error_file, &socket);
            env.extend(of_round.clone());
            attempt.add_worker(self.spawner.start_worker(&env, local_rank, sinks.streams).await?);
        }
        Ok(())
    }

    /// What keeps a health check from starting is a way to fail it.
    async fn start_checkup(&mut self) {
        let Some(checkup) = &mut self.checkup else { return };
        let (given, nowhere) = (checkup.assignment, Path::new("/dev/null"));
        let listener = checkup.ports.take().and_then(|mut ports| ports.store.take());
        if let Some(listener) = listener.filter(|_| given.seat == 0 && given.store.served)
            && self.spawner.start_store(listener).await.is_none()
        {
            return checkup.fail("the standby that was to serve the store has gone");
        }
        for local_rank in 0..self.config.processes {
            let env = worker_env::for_worker(&self.config, &given, local_rank, nowhere, nowhere);
            let started = async { self.spawner.start_check(&env, checkup.streams().context("open a file")?).await };
            match started.await {
                Ok(pid) => checkup.add_worker(pid),
                Err(error) => return checkup.fail(&error.to_string()),
            }
        }
    }

    fn is_idle(&self) -> bool {
        self.has_no_processes() && !self.snapshots.is_handing_over()
    }

    fn has_no_processes(&self) -> bool {
        self.attempt.as_ref().is_none_or(Attempt::has_ended) && self.checkup.as_ref().is_none_or(Checkup::has_ended)
    }

    fn has_verdict(&self) -> bool {
        self.member.directive().is_some_and(|directive| matches!(directive.order, Order::Succeed | Order::Fail(_)))
    }
}

fn identity(config: &Config, launch: u32) -> Identity {
    let instance = RandomState::new().hash_one(()) as u32;
    let pod = match config.rendezvous {
        Rendezvous::Pod => env::var(POD_NAME).unwrap_or_default(),
        Rendezvous::Peers(_) => format!("{}-{}-{:04x}", network::host_name(), std::process::id(), instance as u16),
    };
    let (processes, flags, notes) = (config.processes, config.flags, config.notes.clone());
    let hardware =
        env::var(DEVICE_TYPE).ok().map(|device_type| Hardware { device_type, vendor: env::var(VENDOR).ok() });
    Identity { pod: pod.as_str().into(), instance, launch, processes, flags, notes, hardware }
}
