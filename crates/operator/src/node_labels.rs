//! Looks up and caches the node labels that jobs name in `topologyKey`.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client, ResourceExt, api::ListParams};
use tokio::{sync::Mutex, time::timeout};

use crate::{job::Topology, pod::PodView};

/// After this long, a label is read again.
const LIFETIME: Duration = Duration::from_secs(300);
/// How long a reconciliation waits for a label. A poor order of ranks costs less than a delayed recovery.
const TIMEOUT: Duration = Duration::from_secs(2);

pub struct NodeLabels {
    nodes: Api<Node>,
    by_key: Mutex<HashMap<String, (Topology, Instant)>>,
}

impl NodeLabels {
    pub fn new(client: Client) -> Self {
        Self { nodes: Api::all(client), by_key: Mutex::default() }
    }

    /// What is known of the label `key`, on the nodes of `pods` and others. `None` if the API server does not answer.
    pub async fn topology(&self, key: &str, pods: &[PodView]) -> Option<Topology> {
        timeout(TIMEOUT, self.look_up(key, pods)).await.ok()?
    }

    async fn look_up(&self, key: &str, pods: &[PodView]) -> Option<Topology> {
        let nodes = || pods.iter().filter_map(|pod| pod.details.node.as_ref());
        let mut by_key = self.by_key.lock().await;
        by_key.retain(|_, (_, read)| read.elapsed() < LIFETIME);
        let mut values = match by_key.get(key) {
            Some((Topology::Values(known), _)) if !nodes().all(|node| known.contains_key(node)) => (**known).clone(),
            Some((known, _)) => return Some(known.clone()),
            None => HashMap::new(),
        };
        values.extend(nodes().map(|node| (node.clone(), None)));
        let topology = match self.nodes.list_metadata(&ListParams::default().labels(key)).await {
            Ok(labelled) => {
                values.extend(labelled.iter().map(|node| (node.name_any(), node.labels().get(key).cloned())));
                Topology::Values(Arc::new(values))
            }
            Err(kube::Error::Api(status)) if (400..404).contains(&status.code) => Topology::Refused(status.message),
            Err(error) => {
                tracing::warn!("cannot read the label {key} of nodes: {error}");
                return None;
            }
        };
        by_key.insert(key.into(), (topology.clone(), Instant::now()));
        Some(topology)
    }
}
