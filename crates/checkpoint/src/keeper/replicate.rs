//! Copies parts to other keepers, and chooses the keeper that has the replica of each.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc};

use super::{
    Problem, Shared,
    memory::{Lease, SlotUser},
    mirror,
    peer_protocol::Request,
    snapshot_store::{Body, Member, Part, PartLabel, SnapshotStore},
};
use crate::{Error, thread_pool};

/// Copies a worker's part to this keeper's partner. If that fails, training goes on with one copy.
pub async fn replicate(keeper: &Shared, store: &SnapshotStore, part: &Part) {
    let session = store.session();
    let own = session.members.iter().position(|member| keeper.peers.is_own(member));
    let Some(partner) = own.and_then(|own| partner(&session.members, own)).filter(|_| keeper.config.replicates) else {
        return;
    };
    if let Some(result) = store.during(&session, give(keeper, store, part, partner.address, true)).await {
        let advice = "If this pod is lost, the job goes back to its last checkpoint in storage";
        keeper.status.set_problem(
            Problem::Replica,
            result.err().map(|why| format!("snapshots have no replica: {why}. {advice}")),
        );
    }
}

/// Fetches and keeps a part from the keeper at `from`, which has it under `path`.
pub async fn accept(
    keeper: &Arc<Shared>,
    store: &SnapshotStore,
    label: PartLabel,
    is_replica: bool,
    from: SocketAddr,
    path: &str,
) -> Result<(), Error> {
    let leaving = || Error::Refused("the pod that was to keep it is leaving".into());
    if keeper.is_leaving() {
        return Err(leaving());
    }
    // Until this round has a whole snapshot, a replica must leave room for this pod's own next one, which is about as
    // large.
    let to_spare = if is_replica && store.read(|state| state.whole < state.session.epoch) { label.bytes } else { 0 };
    let lease = match is_replica && store.read(|state| state.is_short_of_memory) {
        true => None,
        false => keeper.memory.lease(SlotUser::Peers, label.bytes, to_spare).await,
    };
    let Some(lease) = lease else {
        return Err(Error::Refused("the pod that was to keep it is short of memory; raise its limit".into()));
    };
    let lease = pull(keeper, from, path, &label, lease).await?;
    // This keeper may have begun its own hand-over meanwhile, which would not include this part.
    if keeper.is_leaving() {
        return Err(leaving());
    }
    store.insert(Part { label, body: Body::Memory(lease), is_replica });
    Ok(())
}

/// Drops the replicas of the running round, and accepts no more in it. Replicas from an earlier round are kept, since
/// they may be the only copies.
pub fn drop_replicas(keeper: &Shared) {
    for store in keeper.stores() {
        store.update(|state| {
            state.is_short_of_memory = true;
            state.parts.retain(|(stamp, _), part| !part.is_replica || *stamp < state.session.epoch);
        });
    }
}

pub async fn give(
    keeper: &Shared,
    store: &SnapshotStore,
    part: &Part,
    to: SocketAddr,
    is_replica: bool,
) -> Result<(), Error> {
    let from = keeper.peers.address().ok_or_else(|| Error::keeper("it does not listen"))?;
    keeper.peers.call(to, &store.path, Request::Keep { label: part.label.clone(), is_replica, from }).await.map(drop)
}

/// Fills `lease` with a part, over several connections.
async fn pull(
    keeper: &Arc<Shared>,
    from: SocketAddr,
    path: &str,
    label: &PartLabel,
    lease: Lease,
) -> Result<Lease, Error> {
    let lease = Arc::new(lease);
    let jobs = mirror::spans(label.bytes).map(|range| {
        let keeper = keeper.clone();
        let lease = lease.clone();
        let path = path.to_owned();
        let within = range.start as usize..range.end as usize;
        let request = Request::Fetch { stamp: label.snapshot.stamp, rank: label.rank, range, unless: None };
        async move {
            // SAFETY: the jobs' ranges do not overlap, and the lease is neither read nor returned until all have ended.
            let target = unsafe { lease.pages().bytes_mut(within) };
            keeper.peers.fetch(from, &path, request, target).await.map(drop)
        }
    });
    thread_pool::run_all(jobs.collect()).await?;
    Arc::into_inner(lease).ok_or_else(|| Error::keeper("a transfer has outlived its end"))
}

/// The keeper that gets the replicas of `members[own]`. It is on another node if there is one, and the replicas are
/// spread as evenly as possible.
fn partner(members: &[Member], own: usize) -> Option<&Member> {
    let mut nodes: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (index, member) in members.iter().enumerate() {
        nodes.entry(&member.node).or_default().push(index);
    }
    let max_per_node = nodes.values().map(Vec::len).max()?;
    let ring: Vec<usize> = nodes.into_values().flatten().collect();
    let position = ring.iter().position(|&index| index == own)?;

    // The ring is sorted by node. So moving on by the largest number of members on one node reaches another node,
    // unless this node has more than half of all members.
    let across = &members[ring[(position + if max_per_node == ring.len() { 1 } else { max_per_node }) % ring.len()]];
    let elsewhere: Vec<_> = members.iter().filter(|member| member.node != members[own].node).collect();
    match elsewhere.len() {
        count @ 1.. if across.node == members[own].node => Some(elsewhere[position % count]),
        _ => Some(across).filter(|_| members.len() > 1),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The partner of each member, for members on the nodes that the letters name.
    fn partners(nodes: &str) -> Vec<usize> {
        let member = |(port, node): (u16, char)| Member {
            address: ([127, 0, 0, 1], port).into(),
            node: node.into(),
            run: Default::default(),
        };
        let members: Vec<_> = (0..).zip(nodes.chars()).map(member).collect();
        (0..members.len()).filter_map(|own| Some(partner(&members, own)?.address.port().into())).collect()
    }

    #[test]
    fn a_replica_goes_to_another_node_and_the_load_is_even_where_it_can_be() {
        for (nodes, is_even) in [("ab", true), ("aabb", true), ("abcabca", true), ("aaab", false), ("baaaac", false)] {
            let mut found = partners(nodes);
            let node = |index: usize| nodes.as_bytes()[index];
            assert!(found.iter().enumerate().all(|(own, &partner)| node(own) != node(partner)), "{nodes}");
            found.sort();
            assert_eq!(found.into_iter().eq(0..nodes.len()), is_even, "{nodes}");
        }
        assert_eq!(partners("aaa"), [1, 2, 0]);
        assert!(partners("a").is_empty());
    }
}
