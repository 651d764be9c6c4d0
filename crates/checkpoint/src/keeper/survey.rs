//! Asks keepers what they hold, to find the snapshots that are whole.

use crate::{Error, Stamp};
use futures::{StreamExt, stream};
use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};
use tokio::time::timeout;

use super::{
    Shared, lock,
    peer_client::{FAN_OUT, Peers},
    peer_protocol::{HeldSnapshot, Holdings, Reply, Request},
    snapshot_store::{Member, PartLabel, Session, SnapshotStore},
};

/// How long a keeper that is not in the round is waited for. Its pod may have gone.
const OUTSIDER_TIMEOUT: Duration = Duration::from_secs(2);
/// What the keepers of a round hold.
#[derive(Debug, Default)]
pub struct Survey {
    pub snapshots: BTreeMap<Stamp, HeldSnapshot>,
    /// The latest checkpoint that any of them knows to be in storage.
    pub stored: Stamp,
    /// The epochs of rounds that some of them sat out.
    pub missed: BTreeSet<Stamp>,
    /// Why snapshots lack a part. Each keeper reports only its latest case.
    pub gaps: BTreeMap<Stamp, String>,
    /// The keepers that answered, and are not leaving.
    pub staying_keepers: Vec<SocketAddr>,
    /// Whether the last attempt at storage has failed for any of them.
    pub has_storage_failed: bool,
    /// The error of the first member that did not answer.
    pub peer_error: Option<Error>,
}

/// Asks `members` what they hold. Each answers once its workers, of a world size of `parts`, have finished with the
/// snapshot `after`.
pub async fn of_members(peers: &Peers, path: &str, members: &[Member], after: Stamp, parts: u32) -> Survey {
    let addresses: Vec<_> = members.iter().map(|member| member.address).collect();
    let ask = |to| async move { (to, peers.call(to, path, Request::Holdings(after, parts)).await) };
    let mut answers = stream::iter(addresses).map(ask).buffered(FAN_OUT);
    let mut survey = Survey::default();
    while let Some((address, answer)) = answers.next().await {
        match answer {
            Ok(Reply::Holdings(holdings)) => survey.add(address, holdings),
            answer => survey.peer_error = survey.peer_error.take().or(answer.err()),
        }
    }
    survey
}

/// Asks the keepers of a round, and also those of the pods that sit it out.
pub async fn of_all(
    keeper: &Shared,
    store: &SnapshotStore,
    session: &Session,
    after: Stamp,
    parts: u32,
    will_retry: bool,
) -> Survey {
    let path = &store.path;
    let members = &session.members;
    let mut outsiders = lock(&keeper.outsiders).clone();
    outsiders.retain(|outsider| members.iter().all(|member| member.address != *outsider));
    let mut survey = of_members(&keeper.peers, path, members, after, parts).await;
    let has_storage_failed = store.read(|state| state.storage_error.is_some());
    let ask = |to| async move {
        let request = Request::OutsiderHoldings { epoch: session.epoch, will_retry, has_storage_failed };
        (to, timeout(OUTSIDER_TIMEOUT, keeper.peers.call(to, path, request)).await)
    };
    let mut answers = stream::iter(outsiders).map(ask).buffer_unordered(FAN_OUT);
    while let Some((address, answer)) = answers.next().await {
        if let Ok(Ok(Reply::Holdings(holdings))) = answer {
            survey.add(address, holdings);
        }
    }
    survey
}

impl Survey {
    fn add(&mut self, address: SocketAddr, holdings: Holdings) {
        self.stored = self.stored.max(holdings.stored);
        self.missed.extend(holdings.missed);
        self.has_storage_failed |= holdings.has_storage_failed;
        self.gaps.extend(holdings.gap.map(|gap| (gap.stamp, gap.why)));
        self.staying_keepers.extend((!holdings.is_leaving).then_some(address));
        for (PartLabel { snapshot, rank, bytes, is_common }, is_in_memory) in holdings.parts {
            let new = || {
                let parts = vec![Default::default(); snapshot.parts as usize];
                HeldSnapshot { snapshot: snapshot.clone(), parts, is_in_memory, is_common }
            };
            let held = self.snapshots.entry(snapshot.stamp).or_insert_with(new);
            held.is_in_memory &= is_in_memory;
            held.is_common &= is_common;
            if let Some((size, holders)) = held.parts.get_mut(rank as usize) {
                *size = bytes;
                holders.push(address);
            }
            if rank == 0 {
                held.snapshot = snapshot; // Rank 0's settings count for the whole job.
            }
        }
    }
}
