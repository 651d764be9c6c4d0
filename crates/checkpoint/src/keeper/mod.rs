//! The keeper holds the snapshots of a pod's workers. Each pod has one, and it outlives the workers.
//!
//! Workers introduce the keepers of a round to each other, and agree among themselves which snapshots to keep. So no
//! coordinator is needed, and none of this stops while the operator is away.

mod hand_over;
mod last_persist;
mod later_rounds;
mod memory;
pub(crate) mod memory_limits;
mod memory_pressure;
mod mirror;
mod other_runs;
mod ownership;
mod pages;
mod peer_client;
mod peer_protocol;
mod peer_server;
mod persist;
mod prefetch;
mod replicate;
mod restore;
mod retry;
mod run;
mod save;
#[cfg(test)]
mod simulation;
mod snapshot_store;
mod status;
mod successor;
mod survey;
mod tls;
mod wire;
mod worker_protocol;
mod worker_server;

use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    os::unix::net::UnixListener,
    path::PathBuf,
    pin::pin,
    sync::{
        Arc, Mutex, MutexGuard, Once, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tokio::{
    runtime::Handle,
    sync::watch,
    task::JoinSet,
    time::{Instant, timeout},
};

pub use self::status::{KeeperStatus, Resumed};
use self::{
    memory::Memory,
    mirror::Mirrors,
    other_runs::OtherRuns,
    peer_client::Peers,
    run::Ownership,
    snapshot_store::SnapshotStore,
    status::{Problem, StatusReporter},
};
use crate::{Error, Storage, thread_pool};

/// A keeper's configuration.
#[derive(Clone, Debug)]
pub struct Config {
    /// The Unix socket to serve workers on.
    pub socket: PathBuf,
    /// The address at which other keepers reach it. It listens once a worker has called, or when it is told to.
    pub address: IpAddr,
    /// The name of its node. Replicas go to another node.
    pub node: String,
    /// The secret with which the job's keepers authenticate each other. With `None`, the workers pass a random one
    /// among their keepers.
    pub secret: Option<String>,
    /// The job's UID, which names its run. With `None`, the keepers of a round agree on a name.
    pub job: Option<String>,
    /// The job's `checkpoint.path`, as it was when this pod was created.
    pub path: Option<String>,
    /// Whether it makes replicas. They are useful only if the keeper outlives its workers, as it does in an agent.
    pub replicates: bool,
}

/// A handle on a keeper, which has a thread of its own.
#[derive(Clone, Debug)]
pub struct Keeper {
    shared: Arc<Shared>,
    runtime: Handle,
}

#[derive(Debug)]
struct Shared {
    config: Config,
    memory: Arc<Memory>,
    mirrors: Mirrors,
    /// Held while mirrors are freed.
    releasing: tokio::sync::Mutex<()>,
    watching: Once,
    peers: Peers,
    /// One for each checkpoint path.
    stores: Mutex<HashMap<String, Arc<SnapshotStore>>>,
    /// While it is set, this keeper accepts no parts, and other keepers do not count on its copies.
    leaving: AtomicBool,
    /// Whether its pod has had a signal to end. Unlike `leaving`, this cannot be undone.
    is_signalled: AtomicBool,
    /// The keepers of the job's pods that are not in the round.
    outsiders: Mutex<Vec<SocketAddr>>,
    /// While its pod is being replaced: the keepers of the new pods.
    successors: Mutex<Option<Vec<SocketAddr>>>,
    /// The runs that have heartbeats at the paths to which a hand-over would move snapshots.
    other_runs: Mutex<OtherRuns>,
    status: StatusReporter,
}

impl Keeper {
    /// Starts to serve workers.
    pub fn start(config: Config) -> io::Result<Self> {
        let listener = UnixListener::bind(&config.socket)?;
        listener.set_nonblocking(true)?;
        let shared = Arc::new(Shared::new(config)?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let keeper = Self { shared: shared.clone(), runtime: runtime.handle().clone() };
        std::thread::Builder::new().name("keeper".into()).spawn(move || {
            if let Err(error) = runtime.block_on(worker_server::serve(shared, listener)) {
                tracing::error!("snapshots can no longer be kept: {error}");
            }
        })?;
        Ok(keeper)
    }

    /// A channel that changes whenever a checkpoint is committed, or a problem begins or ends.
    pub fn watch_status(&self) -> watch::Receiver<KeeperStatus> {
        self.shared.status.subscribe()
    }

    /// Listens before any worker has called, so that the pods that this one replaces can give it their snapshots.
    pub fn listen(&self) -> impl Future<Output = Result<SocketAddr, Error>> + use<> {
        let Self { shared, runtime } = self.clone();
        async move {
            thread_pool::run_on(&runtime, async move { peer_server::listen(&shared).await.map_err(Error::keeper) })
                .await
        }
    }

    /// Whether any worker has used it, or it has been given snapshots.
    pub fn is_used(&self) -> bool {
        !self.shared.stores().is_empty()
    }

    /// Whether it holds snapshots of a path with no storage behind it.
    pub fn has_no_storage(&self) -> bool {
        let stores = self.shared.stores();
        stores.iter().any(|store| store.read(|state| !state.parts.is_empty() && !state.session.storage.is_durable()))
    }

    /// Where other keepers reach it, once it listens.
    pub fn address(&self) -> Option<SocketAddr> {
        self.shared.peers.address()
    }

    /// Sets the keepers of live pods that are not in the round. Their snapshots count like those of the round's
    /// members.
    pub fn set_peers(&self, outsiders: Vec<SocketAddr>) {
        *lock(&self.shared.outsiders) = outsiders;
    }

    /// Sets the keepers of the pods that replace this one. The list is empty if none is running yet, and `None` if this
    /// pod is not being replaced.
    pub fn set_successors(&self, successors: Option<Vec<SocketAddr>>) {
        *lock(&self.shared.successors) = successors;
    }

    /// Cancels a hand-over because the pod stays after all, and accepts parts again.
    pub fn stay(&self) {
        self.shared.stay();
        self.shared.status.set_problem(Problem::HandOver, None);
    }

    /// The address and the path from which a joining pod can prefetch snapshots. `None` if there are none, or if the
    /// job has no secret with which that pod could connect.
    pub fn donor(&self) -> Option<(SocketAddr, String)> {
        self.shared.config.secret.as_ref()?;
        let stores = self.shared.stores().into_iter().filter(|store| store.read(|state| !state.parts.is_empty()));
        let latest = stores.max_by_key(|store| store.read(|state| state.latest))?;
        Some((self.shared.peers.address()?, latest.path.clone()))
    }

    /// Prefetches from `donor` for a later load, and returns how many bytes. What has been fetched is kept if the
    /// future is dropped.
    pub fn prefetch(&self, donor: SocketAddr, path: String) -> impl Future<Output = Result<u64, Error>> + use<> {
        let Self { shared, runtime } = self.clone();
        async move { thread_pool::run_on(&runtime, prefetch::prefetch(shared, donor, path)).await }
    }

    /// Marks this pod's heartbeats as ending, so that a new run on the same path waits for the last checkpoint.
    pub fn announce_end(&self) {
        self.shared.is_signalled.store(true, Ordering::SeqCst);
        self.shared.set_ending(true);
    }

    /// Persists the latest snapshot, and returns the step that storage then has. Workers may be running.
    ///
    /// Like [`Self::hand_over`] and [`Self::finish`], it retries for as long as storage fails. Dropping the future ends
    /// that.
    pub fn persist(&self) -> impl Future<Output = Result<Option<u64>, Error>> + use<> {
        let results = self.for_each_store(persist::now);
        async { Ok(results.await?.into_iter().flatten().max().map(|stored| stored.step)) }
    }

    /// Gives what only this keeper holds to keepers that stay, else to storage, else to its successors.
    /// The workers must be gone.
    pub fn hand_over(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        self.shared.leaving.store(true, Ordering::SeqCst);
        let results = self.for_each_store(hand_over::hand_over);
        async { results.await.map(drop) }
    }

    /// Persists the latest snapshot, and gives up the path. The workers must be gone.
    pub fn finish(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        self.shared.leaving.store(true, Ordering::SeqCst);
        self.shared.set_ending(true);
        let results = self.for_each_store(last_persist::finish);
        async { results.await.map(drop) }
    }

    /// The work begins at once, and dropping the future cancels it.
    fn for_each_store<W, F, T>(&self, work: W) -> impl Future<Output = Result<Vec<T>, Error>> + use<W, F, T>
    where
        W: Fn(Arc<Shared>, Arc<SnapshotStore>) -> F,
        F: Future<Output = Result<T, Error>> + Send + 'static,
        T: Send + 'static,
    {
        let mut tasks = JoinSet::new();
        for store in self.shared.stores() {
            tasks.spawn_on(work(self.shared.clone(), store), &self.runtime);
        }
        async { tasks.join_all().await.into_iter().collect() }
    }
}

impl Shared {
    fn new(config: Config) -> io::Result<Self> {
        Ok(Self {
            peers: Peers::new(config.secret.clone())?,
            config,
            memory: Arc::default(),
            mirrors: Mirrors::default(),
            releasing: Default::default(),
            watching: Once::new(),
            stores: Mutex::default(),
            leaving: AtomicBool::new(false),
            is_signalled: AtomicBool::new(false),
            outsiders: Mutex::default(),
            successors: Mutex::default(),
            other_runs: OtherRuns::new(Instant::now()).into(),
            status: StatusReporter::default(),
        })
    }

    fn stores(&self) -> Vec<Arc<SnapshotStore>> {
        lock(&self.stores).values().cloned().collect()
    }

    fn store(&self, path: &str) -> Result<Arc<SnapshotStore>, Error> {
        lock(&self.stores).get(path).cloned().ok_or_else(|| Error::Incomplete(format!("no worker here uses {path}")))
    }

    /// The store for `path`, which is made if need be.
    fn open_store(self: &Arc<Self>, path: &str, storage: &Storage) -> Arc<SnapshotStore> {
        self.watch_memory();
        let mut stores = lock(&self.stores);
        let is_first_path = stores.is_empty();
        let new = || {
            let store = Arc::new(SnapshotStore::new(path, storage.clone(), Ownership::new(self.job())));
            if storage.is_durable() {
                tokio::spawn(persist::periodically(self.clone(), store.clone()));
                tokio::spawn(persist::between_rounds(self.clone(), store.clone()));
                tokio::spawn(ownership::keep_alive(self.clone(), store.clone(), is_first_path));
            }
            store
        };
        stores.entry(path.into()).or_insert_with(new).clone()
    }

    /// Cancels a hand-over or an end.
    fn stay(&self) {
        self.leaving.store(false, Ordering::SeqCst);
        self.set_ending(false);
    }

    fn set_ending(&self, is_ending: bool) {
        for store in self.stores() {
            store.update(|state| state.ownership.is_ending = is_ending || self.is_signalled());
        }
    }

    fn is_signalled(&self) -> bool {
        self.is_signalled.load(Ordering::SeqCst)
    }

    fn is_leaving(&self) -> bool {
        self.leaving.load(Ordering::SeqCst)
    }

    fn job(&self) -> Option<&str> {
        self.config.job.as_deref()
    }

    /// Runs `work`, and reports `problem` if it takes longer than `limit`.
    async fn warn_if_slow<T>(
        &self,
        problem: Problem,
        message: String,
        limit: Duration,
        work: impl Future<Output = T>,
    ) -> T {
        let mut work = pin!(work);
        loop {
            match timeout(limit, &mut work).await {
                Ok(result) => return result,
                // This is repeated after each `limit`, because a new round clears the problems of the last.
                Err(_) => self.status.set_problem(problem, Some(message.clone())),
            }
        }
    }

    /// Frees the mirrors that are not in use, and waits until their memory is back.
    async fn release_mirrors(self: &Arc<Self>) {
        let _guard = self.releasing.lock().await;
        if !self.mirrors.is_empty() {
            let keeper = self.clone();
            _ = tokio::task::spawn_blocking(move || keeper.mirrors.release()).await;
        }
    }

    /// Starts the task that frees memory when training needs it, unless that task is running.
    fn watch_memory(self: &Arc<Self>) {
        self.watching.call_once(|| _ = tokio::spawn(memory_pressure::watch(self.clone())));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn joined<T>(task: Result<Result<T, Error>, tokio::task::JoinError>) -> Result<T, Error> {
    task.map_err(Error::keeper)?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_new_round_calls_off_an_end_unless_the_pod_was_signalled() {
        let socket = std::env::temp_dir().join(format!("flexor-keeper-{}.sock", std::process::id()));
        let address = [127, 0, 0, 1].into();
        let config = Config {
            socket: socket.clone(),
            address,
            node: "a".into(),
            secret: None,
            replicates: true,
            job: None,
            path: None,
        };
        let keeper = Keeper::start(config).unwrap();
        std::fs::remove_file(socket).unwrap();
        let store = keeper.shared.open_store("memory://", &Storage::open("memory://", []).unwrap());
        let is_ending = || store.read(|state| state.ownership.is_ending);

        keeper.finish().await.unwrap();
        assert!(is_ending());
        keeper.shared.stay();
        assert!(!is_ending());
        keeper.announce_end();
        keeper.shared.stay();
        assert!(is_ending());
    }
}
