//! The jobs that this replica runs, and where agents are sent for the others.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use flexor_rendezvous::{
    Host,
    server::{Directory, Whereabouts},
};

use crate::{
    authority::Authority,
    leader::{Mandate, Signpost},
    metrics::Sample,
    reconcile::Tracked,
};

#[derive(Debug)]
pub struct Jobs {
    pub authority: Authority,
    pub mandate: Mandate,
    signpost: Signpost,
    own_address: SocketAddr,
    by_uid: Mutex<HashMap<String, Entry>>,
}

/// Agents and metrics read the first two fields while a reconciliation holds the third.
#[derive(Clone, Debug)]
pub struct Entry {
    pub host: Host,
    pub sample: Sample,
    pub tracked: Arc<tokio::sync::Mutex<Tracked>>,
}

impl Jobs {
    pub fn new(authority: Authority, signpost: Signpost, own_address: SocketAddr) -> Self {
        Self { authority, mandate: Mandate::default(), signpost, own_address, by_uid: Mutex::default() }
    }

    pub fn by_uid(&self) -> MutexGuard<'_, HashMap<String, Entry>> {
        self.by_uid.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Directory for Jobs {
    async fn find(&self, job: &str) -> Whereabouts {
        let host = self.by_uid().get(job).map(|entry| entry.host.clone());
        if let Some(host) = host.filter(|_| self.mandate.is_valid()) {
            return Whereabouts::Here { host, token: self.authority.token(job) };
        }
        let leader = self.signpost.leader().await.filter(|&leader| leader != self.own_address);
        leader.map_or(Whereabouts::Unknown, Whereabouts::Elsewhere)
    }
}
