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

use self::task::Running;
use crate::{
    Error,
    error::Context,
    heartbeat::{self, Event, Link, Locator},
    init::STOPPED,
    process::{self, Reaper, Signal, Signals},
    scratch::Scratch,
    shards::Shards,
};

/// Runs until the job ends or the pod is told to stop, and returns the pod's exit code: 0 only if the job succeeded.
pub async fn run(command: &[String]) -> Result<u8, Error> {
    let stopping = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT];
    let mut signals = Signals::new(&stopping).context("handle signals")?;
    let mut reaper = Reaper::new().context("adopt orphans")?;
    let (locator, address) = Locator::for_pod()?;
    let mut link = Link::start(locator, identity())?;
    let grace = Duration::from_secs(env::var(GRACE_SECONDS).ok().and_then(|it| it.parse().ok()).unwrap_or(30));
    let mut pod = Pod {
        command,
        address,
        grace,
        token: heartbeat::token()?,
        scratch: Scratch::new()?,
        directive: None,
        is_connected: true,
        leaving_since: None,
        running: None,
        shards: None,
    };
    let result = loop {
        let deadline = pod.advance(Instant::now()).await?;
        link.publish(pod.report());
        if let Some(result) = pod.ending() {
            break result;
        }
        tokio::select! {
            biased;
            signal = signals.next() => {
                tracing::info!("leaving the job, because of {signal}");
                pod.leaving_since.get_or_insert_with(Instant::now);
            }
            (pid, status) = reaper.next() => pod.running.iter_mut().for_each(|it| it.handle_exit(pid, status)),
            event = link.next() => pod.handle_link(event),
            () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
        }
    };
    link.close().await;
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
    running: Option<Running>,
    /// Once it has been the chief.
    shards: Option<Shards>,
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
                None => Running::called_off(task),
            });
        }
        let Some(running) = &mut self.running else { return Ok(None) };

        // A server that leaves waits to be told to stop, since the chief may be saving.
        let waits = self.leaving_since.map(|since| since + self.grace / 2).filter(|it| self.is_connected && now < *it);
        let grace = match order {
            _ if self.leaving_since.is_some() && waits.is_none() => Some(self.grace),
            Order::Task { task, stage: Stage::Run } if task == running.report().task => None,
            Order::Task { stage: Stage::Stop { planned: true }, .. } | Order::Succeed => Some(self.grace),
            _ => Some(fault_grace),
        };
        grace.into_iter().for_each(|grace| running.stop(grace, now));
        let finished = self.shards.as_ref().and_then(|shards| shards.server.finished());
        Ok(running.advance(heartbeat_timeout, finished, now)?.into_iter().chain(waits).min())
    }

    async fn start(&mut self, task: Task, addresses: &Addresses, now: Instant) -> Result<Running, Error> {
        let place = task.place;
        tracing::info!("round {}: starting {place}", task.round);
        let mut shards = addresses.shards;
        if place.role == Role::Chief {
            shards.set_ip(self.address); // Not every network lets a pod reach itself through its Service.
            if self.shards.is_none() {
                self.shards = Some(Shards::start(self.address, addresses.shards.port(), &self.token).await?);
            }
            self.shards.iter().for_each(|shards| shards.server.begin(task.round.0));
        }
        let config = json!({"cluster": addresses.tasks, "task": {"type": place.role, "index": place.index}});
        let mut command = Command::new(self.command.first().map_or("", String::as_str));
        command.args(self.command.iter().skip(1)).env("PYTHONPATH", self.scratch.python_path());
        command.env("TF_CONFIG", config.to_string()).env(SHARDS, shards.to_string());
        command.env(SHARDS_KEY, flexor_shards::key_for(&self.token));
        // Without the first, a call to a task that has gone waits for it, and never fails.
        let defaults = [("GRPC_FAIL_FAST", "use_caller"), ("PYTHONUNBUFFERED", "1")];
        command.envs(defaults.into_iter().filter(|(name, _)| env::var_os(name).is_none()));

        let own = addresses.tasks.get(&place.role).and_then(|all| all.get(place.index as usize));
        Running::start(task, &mut command, (self.address, own.map_or(0, |own| own.port())).into(), now)
    }

    fn handle_link(&mut self, event: Event) {
        match event {
            Event::Directed(directive) => {
                if let (Order::Leave(why), None) = (&directive.order, self.leaving_since) {
                    tracing::error!("leaving the job, because {why}");
                    self.leaving_since = Some(Instant::now());
                }
                (self.directive, self.is_connected) = (Some(*directive), true);
            }
            Event::Down(why) if self.is_connected => {
                tracing::info!("waiting for the coordinator: {why}");
                self.is_connected = false;
            }
            Event::Down(_) => {}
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
    let (pod, instance) = (env::var(POD_NAME).unwrap_or_default(), RandomState::new().hash_one(()) as u32);
    let (flags, notes) = (Flags::default(), Vec::new());
    Identity { pod: pod.as_str().into(), instance, launch: 0, processes: 1, flags, notes, hardware: None }
}
