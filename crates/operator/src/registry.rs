//! The jobs that this replica runs. An agent of any other job is redirected to the leader.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use flexor_rendezvous::{
    Host,
    server::{CoordinatorLocation, Directory},
};

use crate::{
    authority::Authority,
    leader::{LeaderLocator, Leadership},
    metrics::JobMetrics,
    tracked_job::TrackedJob,
};

#[derive(Debug)]
pub struct JobRegistry {
    pub authority: Authority,
    pub leadership: Leadership,
    locator: LeaderLocator,
    own_address: SocketAddr,
    by_uid: Mutex<HashMap<String, Entry>>,
}

/// Agents and scrapes use `host` and `metrics` while a reconciliation holds the lock on `tracked`.
#[derive(Clone, Debug)]
pub struct Entry {
    pub host: Host,
    pub metrics: JobMetrics,
    pub tracked: Arc<tokio::sync::Mutex<TrackedJob>>,
}

impl JobRegistry {
    pub fn new(authority: Authority, locator: LeaderLocator, own_address: SocketAddr) -> Self {
        Self { authority, leadership: Leadership::default(), locator, own_address, by_uid: Mutex::default() }
    }

    pub fn by_uid(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        self.by_uid.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Directory for JobRegistry {
    async fn find(&self, job: &str) -> CoordinatorLocation {
        let host = self.by_uid().get(job).map(|entry| entry.host.clone());
        if let Some(host) = host.filter(|_| self.leadership.is_valid()) {
            return CoordinatorLocation::Here { host, token: self.authority.token(job) };
        }
        let leader = self.locator.leader().await.filter(|&leader| leader != self.own_address);
        leader.map_or(CoordinatorLocation::Unknown, CoordinatorLocation::Elsewhere)
    }
}
