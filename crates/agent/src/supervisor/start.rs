//! How the supervisor starts: first itself, and then each round with its workers.

use std::{
    env,
    hash::{BuildHasher, RandomState},
    sync::Arc,
    time::Instant,
};

use flexor_api::env::{DEVICE_TYPE, JOINING, POD_NAME, VENDOR, WORKER_CHANNEL};
use flexor_rendezvous::{Assignment, Hardware, Identity, Joiner, Member, RoundLayout};
use tokio::task::JoinSet;

use super::{Supervisor, shutdown::Shutdown};
use crate::{
    config::{Config, Rendezvous},
    discovery::{self, Discovery},
    error::{Context, Error},
    heartbeat::CoordinatorLink,
    network,
    process::{self, Reaper, Signal, Signals},
    round::RoundState,
    scratch::Scratch,
    shards::ShardQueue,
    snapshots::Snapshots,
    spawner::Spawner,
    stacks,
    strategy::KnownStrategy,
    worker_channel::{AgentMessage, WorkerChannel},
    worker_env,
    worker_logs::WorkerLogs,
    workers::Workers,
};

/// Passed on to the workers, unless `--signals-to-handle` names them.
const FORWARDED_SIGNALS: [Signal; 3] = [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGTSTP];

impl Supervisor {
    pub(super) async fn new(config: Config, launch: u32) -> Result<Self, Error> {
        let (discovery, address) = match &config.rendezvous {
            Rendezvous::Pod => Discovery::for_pod()?,
            Rendezvous::Peers(peers) => Discovery::for_peers(peers, &config.run_id).await?,
        };
        for note in &config.notes {
            tracing::warn!("{note}");
        }
        let stop_signals = Signals::new(&config.signals).context("handle the signals of --signals-to-handle")?;
        let forwarded = Vec::from_iter(FORWARDED_SIGNALS.into_iter().filter(|it| !config.signals.contains(it)));
        let forwarded_signals = Signals::new(&forwarded).context("handle signals")?;
        let reaper = Reaper::new().context("adopt orphans")?;
        let inherited = process::descendants(&[]);

        let scratch = Scratch::new()?;
        let channel = WorkerChannel::listen(&scratch.path().join("workers.sock")).context("listen for workers")?;
        let stack_requests = stacks::listen(scratch.path()).context("listen for requests for stacks")?;
        let keeper_socket = scratch.path().join("keeper.sock");
        let token = matches!(config.rendezvous, Rendezvous::Pod).then(discovery::job_token).transpose()?;
        let shards = ShardQueue::start(address, 0, token.as_ref().unwrap_or(&config.run_id)).await?;
        let gloo_interface = network::interface_for_gloo(address).await;
        let pod_env = worker_env::for_pod(&config, launch, gloo_interface, &keeper_socket, &shards.key);

        Ok(Self {
            logs: WorkerLogs::new(&config, scratch.path()).context("make the log folder")?,
            spawner: Spawner::new(&config, pod_env, scratch.python_path())?,
            snapshots: Snapshots::start(&keeper_socket, address, token).await?,
            strategy: KnownStrategy::load(&config).await?,
            coordinator: CoordinatorLink::start(discovery, identity(&config, launch))?,
            member: Member::new(config.grace),
            config,
            address,
            stop_signals,
            forwarded_signals,
            reaper,
            inherited,
            stack_requests,
            shutdown: Shutdown::default(),
            neighbour_watch: JoinSet::new(),
            idle_since: Instant::now(),
            next_ports: None,
            round: None,
            health_check: None,
            workers: Workers::default(),
            channel,
            shards,
            scratch,
        })
    }

    /// Takes a seat in a new round. Unless that is in place, the last round's workers are gone by now.
    pub(super) fn begin_round(&mut self, assignment: Assignment, now: Instant) -> Result<(), Error> {
        let layout = self.round_layout(&assignment)?;
        self.strategy.handle_round(&layout);
        self.snapshots.handle_round(assignment.round, assignment.is_in_place);
        let mut round = RoundState::new(assignment, layout, self.next_ports.take(), self.config.processes, now);
        if !assignment.is_in_place {
            self.spawner.resume_learning();
            self.workers.reset();
        } else if let Some(earlier) = self.round.take_if(|earlier| earlier.is_waiting()) {
            round.take_over(earlier, now);
        } else {
            // Its workers have died since the coordinator last heard of them.
            round.kill(&mut self.workers, now);
        }
        self.round = Some(round);
        Ok(())
    }

    /// Begins a provisional round for joiners, unless they have failed too often. The offered ports stay open.
    pub(super) fn begin_preparation(&mut self, assignment: Assignment, now: Instant) -> Result<(), Error> {
        if self.round.as_ref().and_then(RoundState::joiner) == Some(Joiner::GaveUp) {
            return Ok(());
        }
        let round = RoundState::new(assignment, self.round_layout(&assignment)?, None, self.config.processes, now);
        self.round = Some(round.for_joiners(self.round.as_ref(), now));
        self.spawner.resume_learning();
        self.workers.reset();
        Ok(())
    }

    /// Starts the store of a round that has just begun, and starts its workers or has them join it.
    pub(super) async fn start_round(&mut self) -> Result<(), Error> {
        let Some(round) = self.round.as_mut().filter(|round| round.is_starting()) else { return Ok(()) };
        let Assignment { round: number, first_rank, world_size, is_in_place, .. } = round.assignment;
        let last_rank = round.rank_of(self.config.processes - 1);
        let is_in_place = is_in_place && !round.is_provisional();
        if round.is_provisional() {
            tracing::info!("starting workers, which join the running job once they have come to their Loop");
        } else if is_in_place {
            tracing::info!("round {number}: going on as ranks {first_rank} to {last_rank} of {world_size}");
        } else {
            tracing::info!("round {number}: starting ranks {first_rank} to {last_rank} of {world_size}");
        }
        round.start(&mut self.spawner).await;
        if !round.is_training() {
            return Ok(());
        }

        let round_env = worker_env::for_round(&round.layout, first_rank, self.scratch.path())
            .context("tell the workers of their round")?;
        if is_in_place {
            for (responder, local_rank) in round.loops().zip(0..) {
                let mut env = worker_env::for_seat(&round.assignment, local_rank);
                env.extend(round_env.clone());
                responder.send(AgentMessage::Join { env });
            }
            return Ok(());
        }
        self.logs.begin_attempt();
        for local_rank in 0..self.config.processes {
            let id = self.workers.new_id();
            let output = self
                .logs
                .open(&self.config, round.rank_of(local_rank), local_rank, self.channel.on_stderr_closed(id))
                .context("open a worker's logs")?;
            let mut env = worker_env::for_worker(&self.config, &round.assignment, local_rank, &output.error_file);
            env.extend(round_env.clone());
            env.insert(WORKER_CHANNEL, self.channel.address_for(id));
            env.extend(round.is_provisional().then(|| (JOINING, "1".into())));
            let pid = self.spawner.start_worker(&env, local_rank, output.streams).await?;
            self.workers.add(id, pid);
        }
        Ok(())
    }

    fn round_layout(&self, assignment: &Assignment) -> Result<Arc<RoundLayout>, Error> {
        let layout = self.member.directive().and_then(|directive| directive.round_layout.clone());
        layout.ok_or_else(|| Error::Job(format!("the coordinator began round {} without its layout", assignment.round)))
    }
}

fn identity(config: &Config, launch: u32) -> Identity {
    let instance = RandomState::new().hash_one(()) as u32;
    let pod = match config.rendezvous {
        Rendezvous::Pod => env::var(POD_NAME).unwrap_or_default(),
        Rendezvous::Peers(_) => format!("{}-{}-{:04x}", network::host_name(), std::process::id(), instance as u16),
    };
    Identity {
        pod: pod.as_str().into(),
        instance,
        launch,
        processes: config.processes,
        flags: config.flags,
        notes: config.notes.clone(),
        hardware: env::var(DEVICE_TYPE).ok().map(|device_type| Hardware { device_type, vendor: env::var(VENDOR).ok() }),
    }
}
