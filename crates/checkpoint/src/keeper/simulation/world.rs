//! Pods with real keepers, on virtual time.
//!
//! Each pod has a runtime whose clock is paused. They all move on by one tick at a time, in an order that the seed
//! decides, and talk over real sockets. A pod dies by the drop of its runtime.

use std::{
    collections::BTreeMap,
    net::Ipv4Addr,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener},
    },
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
    },
    time::Duration,
};

use fastrand::Rng;
use futures::FutureExt;
use tokio::{
    runtime::{Builder, Runtime},
    task::{JoinHandle, yield_now},
    time::{sleep, timeout},
};

use crate::{
    Config, Keeper,
    keeper::{Shared, worker_server},
    storage::faulty::{Faulty, Health, PATH},
};

/// A message takes about a tick. Ticks grow while a wait goes on, so that long ones cost little.
const SHORTEST_TICK: Duration = Duration::from_millis(2);
const LONGEST_TICK: Duration = Duration::from_millis(100);
/// Work that takes longer than this is stuck.
const FOREVER: Duration = Duration::from_secs(1200);

pub const NO_STORAGE: &str = "memory://loop";

pub type PodId = u8;

pub struct World {
    pub random: Rng,
    pub now: Duration,
    pub pods: BTreeMap<PodId, Pod>,
    pub storage: Faulty,
    /// The checkpoint path of new pods and their scripts.
    pub path: &'static str,
    /// When storage was last, or will last be, frozen or read-only.
    pub outage_ends: Option<Duration>,
    /// The latest step that any keeper has reported as stored.
    pub reported_stored: Option<u64>,
    seed: u64,
    /// Distinguishes it from the other worlds of this process, some of which have the same seed.
    number: u16,
    made: PodId,
    recovers_at: Duration,
    /// Where the scripts run.
    driver: Runtime,
    log: Vec<String>,
}

pub struct Pod {
    pub keeper: Keeper,
    pub socket: SocketAddr,
    /// Whether its time stands still, as on a machine that is paused.
    pub is_paused: bool,
    runtime: Runtime,
    /// The pod ends when this does.
    last_task: Option<JoinHandle<()>>,
}

impl World {
    pub fn new(seed: u64) -> Self {
        static WORLDS: AtomicU16 = AtomicU16::new(0);
        Self {
            random: Rng::with_seed(seed),
            now: Duration::ZERO,
            pods: BTreeMap::new(),
            storage: Faulty::new(),
            path: PATH,
            outage_ends: None,
            reported_stored: None,
            seed,
            number: WORLDS.fetch_add(1, Ordering::Relaxed),
            made: 0,
            recovers_at: Duration::ZERO,
            driver: paused_runtime(),
            log: Vec::new(),
        }
    }

    /// Starts a pod of `job`, on a node of its own.
    pub fn add_pod(&mut self, job: &str) -> PodId {
        self.made += 1;
        let id = self.made;
        // Addresses differ between worlds, since closed connections keep their ports for a minute.
        let [high, low] = self.number.to_be_bytes();
        let config = Config {
            socket: Default::default(),
            address: Ipv4Addr::new(127, high, low, id).into(),
            node: format!("node {id}"),
            secret: Some(job.into()),
            job: Some(job.into()),
            path: (self.path != NO_STORAGE).then(|| self.path.into()),
            replicates: true,
        };
        let name = format!("flexor-simulation-{}-{}-{id}", std::process::id(), self.number);
        let socket = SocketAddr::from_abstract_name(name).unwrap();
        let listener = UnixListener::bind_addr(&socket).unwrap();
        listener.set_nonblocking(true).unwrap();

        let shared = Arc::new(Shared::new(config).unwrap());
        shared.watching.call_once(|| {}); // This machine's memory is not the pod's.
        let runtime = paused_runtime();
        runtime.spawn(worker_server::serve(shared.clone(), listener));
        let keeper = Keeper { shared, runtime: runtime.handle().clone() };
        self.pods.insert(id, Pod { keeper, socket, is_paused: false, runtime, last_task: None });
        id
    }

    pub fn remove_pod(&mut self, id: PodId) {
        self.pods.remove(&id);
    }

    pub fn remove_pod_after(&mut self, id: PodId, work: impl Future + Send + 'static) {
        let pod = self.pods.get_mut(&id).unwrap();
        pod.last_task = Some(pod.runtime.spawn(work.map(drop)));
    }

    /// Puts storage into `health` for `span`.
    pub fn inject_storage_fault(&mut self, health: Health, span: Duration) {
        self.note(format!("storage is {health:?} for {span:?}"));
        self.storage.set(health);
        self.recovers_at = self.now + span;
        let ends = match health {
            Health::Frozen(wait) => Some(self.recovers_at + wait),
            Health::ReadOnly => Some(self.recovers_at),
            Health::Sound | Health::Slow(_) => None,
        };
        self.outage_ends = self.outage_ends.max(ends);
    }

    /// Whether storage has been frozen or read-only at any time from `since` on.
    pub fn has_had_an_outage(&self, since: Duration) -> bool {
        self.outage_ends >= Some(since)
    }

    /// Lets time pass until `work` ends.
    pub fn run<T>(&mut self, what: &str, work: impl Future<Output = T>) -> T {
        self.run_for(FOREVER, pin!(work)).unwrap_or_else(|| panic!("{what} never ends"))
    }

    pub fn pass(&mut self, span: Duration) {
        self.run_for(span, pin!(std::future::pending::<()>()));
    }

    /// Lets time pass until `work` ends, or for `limit`.
    pub fn run_for<T>(&mut self, limit: Duration, mut work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let began = self.now;
        while self.now < began + limit {
            let tick = Duration::from_millis((self.now - began).as_millis() as u64 / 32);
            let tick = tick.clamp(SHORTEST_TICK, LONGEST_TICK);
            if let Ok(result) = self.driver.block_on(async { timeout(tick, &mut work).await }) {
                return Some(result);
            }
            self.tick(tick);
        }
        None
    }

    /// Adds to the log that is printed if the seed fails.
    pub fn note(&mut self, event: impl AsRef<str>) {
        self.log.push(format!("{:8.3} {}", self.now.as_secs_f64(), event.as_ref()));
    }

    fn tick(&mut self, tick: Duration) {
        self.now += tick;
        if self.now >= self.recovers_at {
            self.storage.set(Health::Sound);
        }
        self.pods.retain(|_, pod| pod.last_task.as_ref().is_none_or(|task| !task.is_finished()));
        let mut pods = Vec::from_iter(self.pods.values().filter(|pod| !pod.is_paused));
        self.random.shuffle(&mut pods);
        for pod in pods {
            pod.runtime.block_on(async {
                // A paused clock does not wait for the tasks that a socket has just woken.
                yield_now().await;
                sleep(tick).await;
            });
            self.reported_stored = self.reported_stored.max(pod.keeper.watch_status().borrow().stored_step);
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("seed {}:\n{}", self.seed, self.log.join("\n"));
        }
    }
}

fn paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_all().start_paused(true).build().unwrap()
}
