//! The brain's task. Jobs submit requests and measurements to it, and collect their allocations.
//!
//! It reads and watches nothing until a job first needs it.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use flexor_api::ElasticJob;
use flexor_brain::Measurement;
use kube::{Api, Client, ResourceExt};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{allocator::Allocator, cluster_state::ClusterWatches, profiles::Profiles};
use crate::{
    job::{Allocation, AllocationRequest, workload},
    job_ref::{JobRef, job_ref},
};

/// The longest and the shortest time between two allocations. A new request waits only for the shortest.
const MAX_INTERVAL: Duration = Duration::from_secs(2);
const MIN_INTERVAL: Duration = Duration::from_millis(200);
/// How long storing the profiles may delay the next allocation.
const STORE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Brain {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct State {
    /// By the job's UID.
    entries: HashMap<String, Entry>,
    /// Each with its workload and its job's name.
    measurements: Vec<(String, String, Measurement)>,
}

#[derive(Debug)]
struct Entry {
    job: JobRef,
    request: Arc<AllocationRequest>,
    allocation: Option<Result<Allocation, String>>,
    is_unread: bool,
}

impl Brain {
    /// Replaces the job's previous request, and queues its measurements. `job` has the resources that are in force.
    pub fn submit(&self, job: &ElasticJob, request: Option<AllocationRequest>, measurements: Vec<Measurement>) {
        let uid = job.uid().unwrap_or_default();
        let namespace = job.namespace().unwrap_or_default();
        let workload = measurements.first().and_then(|_| workload(job));
        let mut state = self.lock();
        let has_measurements = workload.is_some();
        if let Some(workload) = workload {
            let name = format!("{namespace}/{}", job.name_any());
            state.measurements.extend(measurements.into_iter().map(|it| (workload.clone(), name.clone(), it)));
        }
        match (request.map(Arc::new), state.entries.get_mut(&uid)) {
            (Some(request), Some(entry)) => entry.request = request,
            (None, None) if !has_measurements => {}
            (request, _) => {
                let job = job_ref(job);
                state.entries.remove(&uid);
                state
                    .entries
                    .extend(request.map(|request| (uid, Entry { job, request, allocation: None, is_unread: false })));
                self.changed.notify_one();
            }
        }
    }

    /// The latest answer for the job with this UID, unless that has been taken already.
    pub fn take_allocation(&self, uid: &str) -> Option<Result<Allocation, String>> {
        let mut state = self.lock();
        let entry = state.entries.get_mut(uid)?;
        std::mem::take(&mut entry.is_unread).then(|| entry.allocation.clone())?
    }

    /// Forgets the jobs that are not among these.
    pub fn retain(&self, uids: &HashSet<String>) {
        self.lock().entries.retain(|uid, _| uids.contains(uid));
    }

    /// Runs for ever, and calls `wake` with each job whose allocation has changed.
    pub async fn run(&self, client: Client, sees_the_cluster: bool, wake: impl Fn(JobRef)) {
        self.changed.notified().await;
        if !sees_the_cluster {
            loop {
                self.lock().measurements.clear();
                self.refuse_all("an operator with watchNamespace cannot see what is free", &wake);
                _ = timeout(MAX_INTERVAL, self.changed.notified()).await;
            }
        }
        let watches = ClusterWatches::default();
        tokio::join!(watches.watch(&client), self.allocate_for_ever(&client, &watches, wake));
    }

    async fn allocate_for_ever(&self, client: &Client, watches: &ClusterWatches, wake: impl Fn(JobRef)) {
        let api = Api::default_namespaced(client.clone());
        let mut allocator = Allocator::default();
        let mut profiles = loop {
            match Profiles::load(&api).await {
                Ok(profiles) => break profiles,
                Err(error) => self.refuse_all(&format!("it {error}"), &wake),
            }
            self.lock().measurements.clear();
            sleep(MAX_INTERVAL).await;
        };
        loop {
            let now = Instant::now();
            let (measurements, mut requests) = {
                let mut state = self.lock();
                let requests =
                    Vec::from_iter(state.entries.iter().map(|(uid, entry)| (uid.clone(), entry.request.clone())));
                (std::mem::take(&mut state.measurements), requests)
            };
            for (workload, job, measurement) in measurements {
                profiles.record(workload, job, measurement, now);
            }
            requests.sort_by_key(|(uid, request)| (request.created, uid.clone()));
            let requests = Vec::from_iter(requests.iter().map(|(uid, request)| (uid.as_str(), &**request)));

            let allocations =
                watches.read(|cluster| allocator.allocate(&requests, cluster, &|workload| profiles.get(workload), now));
            let has_decided = !matches!(allocations, Ok(None));
            match allocations {
                Ok(None) => {}
                Ok(Some(allocations)) => {
                    let uids = requests.iter().map(|(uid, _)| *uid);
                    self.answer(uids.zip(allocations.into_iter().map(Ok)), &wake);
                }
                Err(why) => self.refuse_all(&why, &wake),
            }

            let in_use = BTreeSet::from_iter(
                requests.iter().filter_map(|(_, it)| Some(it.elasticity.as_ref()?.workload.clone())),
            );
            if let Ok(Err(error)) = timeout(STORE_TIMEOUT, profiles.store(&api, &in_use, now)).await {
                tracing::warn!("{error}");
            }
            sleep(MIN_INTERVAL).await;
            if has_decided {
                _ = timeout(MAX_INTERVAL - MIN_INTERVAL, self.changed.notified()).await;
            }
        }
    }

    fn refuse_all(&self, why: &str, wake: &impl Fn(JobRef)) {
        let uids = Vec::from_iter(self.lock().entries.keys().cloned());
        self.answer(uids.iter().map(|uid| (uid.as_str(), Err(why.into()))), wake);
    }

    /// A job is not woken if only the reason has changed. It reads that at its next periodic pass.
    fn answer<'a>(
        &self,
        allocations: impl Iterator<Item = (&'a str, Result<Allocation, String>)>,
        wake: &impl Fn(JobRef),
    ) {
        let effect = |allocation: &Result<Allocation, String>| {
            allocation.as_ref().ok().map(|it| (it.replicas, it.must_yield, it.leaving.clone()))
        };
        let mut state = self.lock();
        for (uid, allocation) in allocations {
            let Some(entry) = state.entries.get_mut(uid) else { continue };
            if entry.allocation.as_ref().map(effect) != Some(effect(&allocation)) {
                wake(entry.job.clone());
            }
            entry.allocation = Some(allocation);
            entry.is_unread = true;
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
