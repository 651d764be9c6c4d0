//! The agent's side of the keeper: when snapshots are handed over and persisted, and what is reported of them.

use std::{
    env, fs, io,
    net::{IpAddr, SocketAddr},
    path::Path,
    pin::pin,
    time::Duration,
};

use flexor_api::env::{CHECKPOINT_PATH, JOB_UID, NODE_NAME};
use flexor_checkpoint::{Config, Keeper, KeeperStatus, Resumed};
use flexor_rendezvous::{Checkpoints, Destination, Directive, Donor, Order, Persisted, Release, Restored, Round, Work};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    sync::watch,
    task::JoinSet,
    time::timeout,
};

use crate::{
    checkpoint_volume,
    error::{Context, Error},
    network,
};

/// How long a new pod may delay its offer in order to prefetch a snapshot. The others train meanwhile.
const PREFETCH_TIMEOUT: Duration = Duration::from_secs(30);
/// A wait for storage that lasts longer is explained in the log.
const QUIET_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Snapshots {
    keeper: Keeper,
    keeper_status: watch::Receiver<KeeperStatus>,
    prefetch: JoinSet<()>,
    has_had_directive: bool,
    peers: Vec<SocketAddr>,
    round: RoundSnapshots,
    evacuation: Option<Evacuation>,
    /// Whether it has been told, since its last round began, that new pods replace it. That may be cancelled.
    has_had_successors: bool,
    /// The round after which the last hand-over succeeded.
    handed_over: Option<Round>,
    /// The last request to persist, and its answer.
    request: Option<String>,
    persist: JoinSet<Persisted>,
    persisted: Option<Persisted>,
    /// The last checkpoint path that was looked at, and why it would be lost with the pod.
    path: Option<String>,
    path_check: JoinSet<Option<String>>,
    path_problem: Option<String>,
}

impl Snapshots {
    /// Off Kubernetes there is no `secret`, and the keeper belongs to no job.
    pub async fn start(socket: &Path, address: IpAddr, secret: Option<String>) -> Result<Self, Error> {
        let node = env::var(NODE_NAME).unwrap_or_else(|_| network::host_name());
        let job = secret.as_ref().and_then(|_| env::var(JOB_UID).ok());
        let is_pod = secret.is_some();
        let path = env::var(CHECKPOINT_PATH).ok().filter(|path| !path.is_empty());
        let config = Config { socket: socket.into(), address, node, secret, replicates: true, job, path };
        let keeper = Keeper::start(config).context("listen for snapshots")?;
        if is_pod {
            keeper.listen().await.map_err(io::Error::other).context(format!("listen on {address}"))?;
        }
        Ok(Self {
            keeper_status: keeper.watch_status(),
            keeper,
            prefetch: JoinSet::new(),
            has_had_directive: false,
            peers: Vec::new(),
            round: RoundSnapshots::default(),
            evacuation: None,
            has_had_successors: false,
            handed_over: None,
            request: None,
            persist: JoinSet::new(),
            persisted: None,
            path: None,
            path_check: JoinSet::new(),
            path_problem: None,
        })
    }

    /// A new pod prefetches if its first order names a donor, and stops at the first order that names none.
    pub fn handle_directive(&mut self, directive: &Directive) {
        let is_first = !std::mem::replace(&mut self.has_had_directive, true);
        match &directive.order {
            Order::Wait { donor: Some(donor), .. } if is_first => {
                self.prefetch.spawn(prefetch(self.keeper.clone(), donor.clone()));
            }
            Order::Wait { donor: Some(_), .. } => {}
            _ => self.prefetch = JoinSet::new(),
        }
        if matches!(directive.order, Order::Round { .. }) && self.peers != directive.peers {
            self.peers.clone_from(&directive.peers);
            self.keeper.set_peers(directive.peers.clone());
        }
        self.has_had_successors |= directive.successors.is_some();
        self.keeper.set_successors(directive.successors.as_deref().map(Vec::from));
        if let Some(request) = directive.persist.clone().filter(|request| self.request.as_ref() != Some(request)) {
            self.request = Some(request.clone());
            self.persist = JoinSet::new();
            self.persist.spawn(persist(self.keeper.clone(), request));
        }
    }

    /// Call it before the workers start in a round, or join it.
    pub fn handle_round(&mut self, number: Round, is_in_place: bool) {
        let status = self.keeper_status.borrow();
        let earlier_loads = status.resumed.as_ref().map_or(0, |resumed| resumed.count);
        self.round = RoundSnapshots {
            number,
            earlier_loads,
            loads_at_start: earlier_loads,
            earlier_snapshot: status.snapshot_step,
            restored: is_in_place.then_some(Restored { is_live: true, ..Restored::default() }),
            ..RoundSnapshots::default()
        };
        self.evacuation = None;
        self.has_had_successors = false;
    }

    /// Notes what the round has loaded, until it `has_stepped`. A later load, such as of the best step, is no restart.
    pub fn track_restores(&mut self, has_stepped: bool) {
        let status = self.keeper_status.borrow();
        if !std::mem::replace(&mut self.round.has_stepped, has_stepped)
            && let Some(resumed) = status.resumed.as_ref().filter(|resumed| resumed.count > self.round.earlier_loads)
        {
            self.round.loads_at_start = resumed.count;
            self.round.has_found |= resumed.step.is_some();
            let is_one_of_several = self.round.has_found && resumed.count > self.round.earlier_loads + 1;
            let from_storage = resumed.from_storage;
            self.round.restored =
                Some(Restored { step: resumed.step, from_storage, is_one_of_several, is_live: false });
        }
    }

    /// Tells the keeper that this pod's job may be over.
    pub fn announce_end(&self) {
        self.keeper.announce_end();
    }

    pub fn is_prefetching(&self) -> bool {
        !self.prefetch.is_empty()
    }

    /// Sends the snapshots to `destination`, unless that has begun. `None` calls it off. The workers must be gone.
    pub fn send_to(&mut self, destination: Option<Destination>) {
        let destination = destination.filter(|_| self.keeper.is_used());
        if destination == self.evacuation.as_ref().map(|evacuation| evacuation.destination) {
            return;
        }
        // The replacement was cancelled. The successors now leave, and give back what they have received.
        if destination.is_none() && self.has_had_successors {
            self.handed_over = None;
            self.keeper.stay();
        }
        self.evacuation = destination.map(|destination| {
            let mut task = JoinSet::new();
            let is_done = destination == Destination::Peers && self.handed_over == Some(self.round.number);
            if !is_done {
                task.spawn(send(self.keeper.clone(), destination));
            }
            Evacuation { destination, task, release: is_done.then_some(Release::HandedOver) }
        });
    }

    /// Whether snapshots are on their way out.
    pub fn is_sending(&self) -> bool {
        self.evacuation.as_ref().is_some_and(|evacuation| evacuation.release.is_none())
    }

    pub fn is_handing_over(&self) -> bool {
        self.is_sending() && self.evacuation.as_ref().is_some_and(|it| it.destination == Destination::Peers)
    }

    /// The result of their transfer, once it has one.
    pub fn release(&self) -> Option<&Release> {
        self.evacuation.as_ref()?.release.as_ref()
    }

    /// Ends the wait for snapshots that are on their way out, because of `cause`.
    pub fn give_up(&mut self, cause: &str) {
        let Some(evacuation) = self.evacuation.as_mut().filter(|evacuation| evacuation.release.is_none()) else {
            return;
        };
        let status = self.keeper_status.borrow();
        let snapshot = status.snapshot_step.map_or("it".into(), |step| format!("step {step} or a later one"));
        let stored = status.stored_step.map(|step| format!(", which has step {step}")).unwrap_or_default();
        evacuation.task = JoinSet::new();
        evacuation.release = Some(Release::Lost(format!("{cause} before {snapshot} was in storage{stored}")));
    }

    /// Waits for a change in the keeper, or for the end of a transfer. It is safe to cancel.
    pub async fn changed(&mut self) {
        let released = async { self.evacuation.as_mut()?.task.join_next().await };
        tokio::select! {
            Ok(()) = self.keeper_status.changed() => self.check_path(),
            Some(problem) = self.path_check.join_next() => self.path_problem = problem.ok().flatten(),
            Some(release) = released => {
                let release = release.unwrap_or_else(|error| Release::Lost(error.to_string()));
                if release == Release::HandedOver {
                    self.handed_over = Some(self.round.number);
                }
                if let Some(evacuation) = &mut self.evacuation {
                    evacuation.release = Some(release);
                }
            }
            Some(answer) = self.persist.join_next() => self.persisted = answer.ok(),
            Some(_) = self.prefetch.join_next() => {}
            else => std::future::pending().await,
        }
    }

    /// Adds what the keeper knows of the round.
    pub fn add_to(&self, work: &mut Work) {
        work.progress.snapshot_step = self.round.snapshot_step(&self.keeper_status.borrow());
        work.restored = self.round.restored;
    }

    /// Where the pods that this one replaces reach its keeper.
    pub fn address(&self) -> Option<SocketAddr> {
        self.keeper.address()
    }

    pub fn report(&self) -> Option<Checkpoints> {
        let KeeperStatus { stored_step, mut problems, stored_at, unstored_since, .. } =
            self.keeper_status.borrow().clone();
        problems.extend(self.path_problem.clone().map(|why| ("NotDurable", why)));
        self.keeper.is_used().then(|| Checkpoints {
            stored_step,
            problems: problems.into_iter().map(|(kind, message)| (kind.into(), message)).collect(),
            donor: self.keeper.donor().map(|(keeper, path)| Donor { keeper, path }),
            keeper: self.keeper.address(),
            has_no_storage: self.keeper.has_no_storage(),
            stored_at_ms: stored_at.map(|time| time.as_millisecond()),
            unstored_since_ms: unstored_since.map(|time| time.as_millisecond()),
            release: self.release().cloned(),
            persisted: self.persisted.clone(),
        })
    }

    fn check_path(&mut self) {
        let Some((_, path)) = self.keeper.donor().filter(|_| self.path_check.is_empty()) else { return };
        if self.path.replace(path.clone()).as_ref() != Some(&path) {
            self.path_check.spawn_blocking(move || checkpoint_volume::why_not_durable(&path));
        }
    }
}

/// Keeps snapshots for one process that no agent supervises, until `owner` closes.
///
/// One byte to `owner` says that the keeper is listening.
pub async fn run_standalone_keeper(mut owner: UnixStream, socket: &Path, peer: &str) -> Result<(), Error> {
    let address = network::own_address(peer).await?;
    let node = network::host_name();
    let config =
        Config { socket: socket.into(), address, node, secret: None, replicates: false, job: None, path: None };
    let keeper = Keeper::start(config).context(format!("listen on {}", socket.display()))?;
    if owner.write_all(b"!").await.is_ok() {
        _ = owner.read_u8().await;
    }
    _ = fs::remove_file(socket).and_then(|()| fs::remove_dir(socket.parent().unwrap_or(socket)));
    match send(keeper, Destination::Storage).await {
        Release::Lost(why) => Err(Error::LastSnapshot(why)),
        Release::HandedOver | Release::Stored => Ok(()),
    }
}

/// What the current round has loaded and saved. The keeper's counts span rounds, so it notes where they began.
#[derive(Debug, Default)]
struct RoundSnapshots {
    number: Round,
    earlier_loads: u64,
    earlier_snapshot: Option<u64>,
    restored: Option<Restored>,
    /// Whether any of its loads has found a snapshot.
    has_found: bool,
    has_stepped: bool,
    /// The keeper's count of loads when it took its first step.
    loads_at_start: u64,
}

impl RoundSnapshots {
    /// The number of the latest whole snapshot that the round has taken, on the path that it now saves to.
    fn snapshot_step(&self, status: &KeeperStatus) -> Option<u64> {
        let is_later_run = |resumed: Resumed| self.has_stepped && resumed.count > self.loads_at_start;
        let loaded = self.restored.and_then(|restored| restored.step);
        match status.snapshot_step {
            // A later Loop has found its path empty. The earlier Loop's snapshots say nothing about this one.
            None => status.resumed.is_some_and(is_later_run).then_some(0),
            step => step.filter(|_| step != self.earlier_snapshot && step != loaded),
        }
    }
}

/// The transfer of the snapshots out of a pod that is to go.
#[derive(Debug)]
struct Evacuation {
    destination: Destination,
    task: JoinSet<Release>,
    release: Option<Release>,
}

async fn send(keeper: Keeper, destination: Destination) -> Release {
    let mut work = pin!(async {
        match destination {
            Destination::Peers => keeper.hand_over().await.map(|()| Release::HandedOver),
            Destination::Storage => keeper.finish().await.map(|()| Release::Stored),
        }
    });
    let result = match timeout(QUIET_WAIT, &mut work).await {
        Ok(result) => result,
        Err(_) => {
            tracing::warn!(
                "waiting until the latest snapshot is safe, however long storage takes. \
                 To give it up, delete the pod, or off Kubernetes send SIGTERM or press Ctrl-C"
            );
            work.await
        }
    };
    result.unwrap_or_else(|error| Release::Lost(error.to_string()))
}

async fn persist(keeper: Keeper, request: String) -> Persisted {
    let step = keeper.persist().await.map_err(|error| error.to_string());
    Persisted { request, result: step.and_then(|step| step.ok_or_else(|| "the script has taken no snapshot".into())) }
}

async fn prefetch(keeper: Keeper, donor: Donor) {
    match timeout(PREFETCH_TIMEOUT, keeper.prefetch(donor.keeper, donor.path)).await {
        Ok(Ok(0)) => {}
        Ok(Ok(bytes)) if bytes < 1 << 20 => {
            tracing::info!("fetched under 1 MiB of the latest snapshot ahead of joining")
        }
        Ok(Ok(bytes)) => tracing::info!("fetched {} MiB of the latest snapshot ahead of joining", bytes >> 20),
        Ok(Err(error)) => tracing::info!("joining without all of the latest snapshot: {error}"),
        Err(_) => tracing::info!("joining without all of the latest snapshot, after {PREFETCH_TIMEOUT:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_reports_no_snapshot_that_it_only_loaded_and_none_of_an_earlier_loop() {
        let restored = Some(Restored { step: Some(100), ..Restored::default() });
        let round = RoundSnapshots { restored, has_stepped: true, loads_at_start: 1, ..RoundSnapshots::default() };
        let cases = [(1, Some(100), None), (1, Some(101), Some(101)), (1, None, None), (2, None, Some(0))];
        for (count, snapshot_step, expected) in cases {
            let resumed = Some(Resumed { step: None, from_storage: false, count });
            assert_eq!(
                round.snapshot_step(&KeeperStatus { snapshot_step, resumed, ..KeeperStatus::default() }),
                expected
            );
        }
    }
}
