//! The nodes that every job keeps away from, because they failed a health check.
//!
//! They are in a ConfigMap with one key for each, so they outlast the operator, and removing a key forgives a node.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use flexor_api::{AvoidedNode, labels};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use kube::{
    Api, Client,
    api::{ListParams, Patch},
};
use serde_json::{Map, Value, json};

use crate::{error::Error, job::NodeAvoidance, pod::PodCache};

const NAME: &str = "flexor-bad-nodes";
pub const READ_INTERVAL: Duration = Duration::from_secs(15);

/// How bad nodes are treated.
#[derive(Clone, Copy, Debug)]
pub struct NodePolicy {
    /// The most nodes that a pod avoids, in percent of the cluster. Unless it is zero, a pod may avoid at least one
    /// node. It never avoids all.
    pub max_percent: u8,
    /// How long a node is avoided.
    pub forgive_after: Duration,
}

pub struct BadNodes {
    client: Client,
    policy: NodePolicy,
    known: Mutex<NodeAvoidance>,
}

impl BadNodes {
    pub fn new(client: Client, policy: NodePolicy) -> Self {
        let known = NodeAvoidance { forgive_after: policy.forgive_after, ..NodeAvoidance::default() };
        Self { client, policy, known: known.into() }
    }

    pub fn avoidance(&self) -> NodeAvoidance {
        self.lock().clone()
    }

    pub async fn ban(&self, node: &AvoidedNode) -> Result<(), Error> {
        self.lock().banned.push(node.clone());
        self.write(Map::from_iter([(node.name.clone(), json!(node).to_string().into())])).await
    }

    /// Counts the nodes, reads the list, and removes the entries that have expired.
    pub async fn refresh(&self, pods: &PodCache) -> Result<(), Error> {
        let count = match Api::<Node>::all(self.client.clone()).list_metadata(&ListParams::default().limit(1)).await {
            Ok(page) => page.items.len() + page.metadata.remaining_item_count.unwrap_or(0) as usize,
            // With watchNamespace, nodes cannot be listed. Count those with pods, and assume at least two.
            Err(kube::Error::Api(status)) if status.code == 403 => pods.count_nodes().max(2),
            Err(error) => return Err(Error::api("count the nodes")(error)),
        };
        self.lock().max_avoided = self.policy.max_avoided(count);

        let stored = self.api().get_opt(NAME).await.map_err(Error::api("read the list of bad nodes"))?;
        let entries = stored.and_then(|it| it.data).unwrap_or_default().into_values();
        let nodes = entries.filter_map(|entry| serde_json::from_str::<AvoidedNode>(&entry).ok());
        let (banned, forgiven): (Vec<_>, Vec<_>) = nodes.partition(|node| node.until.0 > Timestamp::now());
        self.lock().banned = banned;
        if forgiven.is_empty() {
            return Ok(());
        }
        self.write(forgiven.into_iter().map(|node| (node.name, Value::Null)).collect()).await
    }

    async fn write(&self, changes: Map<String, Value>) -> Result<(), Error> {
        let object = json!({"metadata": {"name": NAME, "annotations": {labels::FORMAT: "1"}}, "data": changes});
        let result = match self.api().patch(NAME, &Default::default(), &Patch::Merge(&object)).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => match serde_json::from_value(object) {
                Ok(new) => self.api().create(&Default::default(), &new).await,
                Err(_) => return Ok(()), // There were only keys to remove.
            },
            result => result,
        };
        result.map(drop).map_err(Error::api("write the list of bad nodes"))
    }

    fn api(&self) -> Api<ConfigMap> {
        Api::default_namespaced(self.client.clone())
    }

    fn lock(&self) -> MutexGuard<'_, NodeAvoidance> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl NodePolicy {
    fn max_avoided(self, nodes: usize) -> usize {
        (nodes * usize::from(self.max_percent) / 100).max(self.max_percent.min(1).into()).min(nodes.saturating_sub(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_of_the_nodes_may_be_avoided_and_never_all() {
        let maximum =
            |(max_percent, nodes)| NodePolicy { max_percent, forgive_after: Duration::ZERO }.max_avoided(nodes);
        assert_eq!([(10, 1), (10, 3), (10, 200), (100, 3), (0, 200)].map(maximum), [0, 1, 20, 2, 0]);
    }
}
