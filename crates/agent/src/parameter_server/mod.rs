//! PID 1 of a pod of a parameter-server job. It runs the pod's command as the task that it is given, again and again.

mod liveness;
mod task;

use std::{
    env,
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    process::Command,
    time::{Duration, Instant},
};

use flexor_api::{
    Role,
    env::{GRACE_SECONDS, POD_NAME, SHARDS, SHARDS_KEY},
};
use flexor_rendezvous::{Addresses, Directive, Flags, Identity, Order, Report, Stage, Task, TaskReport};
use serde_json::json;

use self::task::TaskRun;
use crate::{
    discovery::{self, Discovery},
    error::{Context, Error},
    heartbeat::{CoordinatorEvent, CoordinatorLink},
    process::{self, Reaper, STOPPED, Signal, Signals},
    scratch::Scratch,
    shards::ShardQueue,
};

/// Runs until the job ends or the pod is told to stop, and returns the pod's exit code: 0 only if the job succeeded.
pub async fn run(command: &[String]) -> Result<u8, Error> {
    let stopping = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT];
    let mut signals = Signals::new(&stopping).context("handle signals")?;
    let mut reaper = Reaper::new().context("adopt orphans")?;
    let (discovery, address) = Discovery::for_pod()?;
    let mut coordinator = CoordinatorLink::start(discovery, identity())?;
    let grace = Duration::from_secs(env::var(GRACE_SECONDS).ok().and_then(|it| it.parse().ok()).unwrap_or(30));
    let mut pod = Pod {
        command,
        address,
        grace,
        token: discovery::job_token()?,
        scratch: Scratch::new()?,
        directive: None,
        is_connected: true,
        leaving_since: None,
        running: None,
        shards: None,
    };
    let result = loop {
        let deadline = pod.advance(Instant::now()).await?;
        coordinator.publish(pod.report());
        if let Some(result) = pod.ending() {
            break result;
        }
        tokio::select! {
            biased;
            signal = signals.next() => {
                tracing::info!("leaving the job, because of {signal}");
                pod.leaving_since.get_or_insert_with(Instant::now);
            }
            (pid, status) = reaper.next() => if let Some(running) = &mut pod.running {
                running.handle_exit(pid, status);
            },
            event = coordinator.next() => pod.handle_coordinator(event),
            () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
        }
    };
    coordinator.close().await;
    result
}

struct Pod<'a> {
    command: &'a [String],
    address: IpAddr,
    grace: Duration,
    token: String,
    scratch: Scratch,
    /// It outlasts the connection.
    directive: Option<Directive>,
    is_connected: bool,
    leaving_since: Option<Instant>,
    /// The latest task, which may have ended.
    running: Option<TaskRun>,
    /// Present once this pod has been the chief.
    shards: Option<ShardQueue>,
}

impl Pod<'_> {
    /// Brings the task in line with the directive, and returns when to do so again at the latest.
    async fn advance(&mut self, now: Instant) -> Result<Option<Instant>, Error> {
        let Some(Directive { order, addresses, heartbeat_timeout, fault_grace, .. }) = self.directive.clone() else {
            return Ok(None);
        };
        if let Order::Task { task, stage } = order
            && self.running.as_ref().is_none_or(|it| it.has_ended() && it.report().task != task)
        {
            self.running = Some(match addresses.filter(|_| stage == Stage::Run && self.leaving_since.is_none()) {
                Some(addresses) => self.start(task, &addresses, now).await?,
                None => TaskRun::cancelled(task),
            });
        }
        let Some(running) = &mut self.running else { return Ok(None) };

        // A server that leaves waits to be told to stop, since the chief may be saving.
        let wait_until =
            self.leaving_since.map(|since| since + self.grace / 2).filter(|it| self.is_connected && now < *it);
        let grace = match order {
            _ if self.leaving_since.is_some() && wait_until.is_none() => Some(self.grace),
            Order::Task { task, stage: Stage::Run } if task == running.report().task => None,
            Order::Task { stage: Stage::Stop { planned: true }, .. } | Order::Succeed => Some(self.grace),
            _ => Some(fault_grace),
        };
        if let Some(grace) = grace {
            running.stop(grace, now);
        }
        let finished = self.shards.as_ref().and_then(|shards| shards.server.finished());
        Ok(running.advance(heartbeat_timeout, finished, now)?.into_iter().chain(wait_until).min())
    }

    async fn start(&mut self, task: Task, addresses: &Addresses, now: Instant) -> Result<TaskRun, Error> {
        let id = task.id;
        tracing::info!("round {}: starting {id}", task.round);
        let mut shards = addresses.shards;
        if id.role == Role::Chief {
            shards.set_ip(self.address); // Not every network lets a pod reach itself through its Service.
            if self.shards.is_none() {
                self.shards = Some(ShardQueue::start(self.address, addresses.shards.port(), &self.token).await?);
            }
            self.shards.iter().for_each(|shards| shards.server.begin(task.round.0));
        }
        let config = json!({"cluster": addresses.tasks, "task": {"type": id.role, "index": id.index}});
        let mut command = Command::new(self.command.first().map_or("", String::as_str));
        command.args(self.command.iter().skip(1)).env("PYTHONPATH", self.scratch.python_path());
        command.env("TF_CONFIG", config.to_string()).env(SHARDS, shards.to_string());
        command.env(SHARDS_KEY, flexor_shards::key_for(&self.token));
        // Without GRPC_FAIL_FAST, a call to a task that has gone waits for it, and never fails.
        let defaults = [("GRPC_FAIL_FAST", "use_caller"), ("PYTHONUNBUFFERED", "1")];
        command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));

        let own = addresses.tasks.get(&id.role).and_then(|all| all.get(id.index as usize));
        TaskRun::start(task, &mut command, (self.address, own.map_or(0, |own| own.port())).into(), now)
    }

    fn handle_coordinator(&mut self, event: CoordinatorEvent) {
        match event {
            CoordinatorEvent::Directive(directive) => {
                if let (Order::Leave(why), None) = (&directive.order, self.leaving_since) {
                    tracing::error!("leaving the job, because {why}");
                    self.leaving_since = Some(Instant::now());
                }
                self.directive = Some(*directive);
                self.is_connected = true;
            }
            CoordinatorEvent::Disconnected(why) if self.is_connected => {
                tracing::info!("waiting for the coordinator: {why}");
                self.is_connected = false;
            }
            CoordinatorEvent::Disconnected(_) => {}
        }
    }

    fn report(&self) -> Report {
        let task: Option<TaskReport> = self.running.as_ref().map(|running| running.report().clone());
        Report { leaving: self.leaving_since.is_some(), task, ..Report::default() }
    }

    fn ending(&self) -> Option<Result<u8, Error>> {
        match self.directive.as_ref().map(|directive| &directive.order) {
            _ if self.running.as_ref().is_some_and(|running| !running.has_ended()) => None,
            Some(Order::Succeed) => Some(Ok(0)),
            Some(Order::Fail(why)) => Some(Err(Error::Job(why.clone()))),
            _ => self.leaving_since.map(|_| Ok(STOPPED)),
        }
    }
}

impl Drop for Pod<'_> {
    fn drop(&mut self) {
        process::kill_descendants(&[]);
    }
}

fn identity() -> Identity {
    Identity {
        pod: env::var(POD_NAME).unwrap_or_default().as_str().into(),
        instance: RandomState::new().hash_one(()) as u32,
        launch: 0,
        processes: 1,
        flags: Flags::default(),
        notes: Vec::new(),
        hardware: None,
    }
}
