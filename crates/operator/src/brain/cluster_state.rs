//! Watches the cluster's nodes, pods and quotas, and works out what is free for the jobs that ask.

use std::collections::{BTreeSet, HashMap};

use flexor_brain::{Cluster, Resources};
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject},
    runtime::watcher,
};

use crate::{
    job::AllocationRequest,
    pod::{NodeView, ResourceList},
    watch_cache::WatchCache,
};

#[derive(Debug, Default)]
pub struct ClusterWatches {
    nodes: WatchCache<NodeView>,
    pods: WatchCache<ClusterPod>,
    quotas: WatchCache<Quota>,
}

/// The cluster at one moment.
#[derive(Debug, Default)]
pub struct ClusterState<'a> {
    /// In the order of their names.
    pub nodes: Vec<&'a NodeView>,
    pub pods: Vec<&'a ClusterPod>,
    pub quotas: Vec<&'a Quota>,
}

/// Any pod that has not ended.
#[derive(Clone, Debug)]
pub struct ClusterPod {
    pub name: String,
    pub namespace: String,
    /// The UID of its ElasticJob.
    pub job: Option<String>,
    pub node: Option<String>,
    pub demand: ResourceList,
}

/// A ResourceQuota on all pods of its namespace.
#[derive(Clone, Debug)]
pub struct Quota {
    pub namespace: String,
    pub hard: ResourceList,
}

/// What the requesting jobs may share.
pub struct Capacity<'a> {
    pub cluster: Cluster,
    /// The resources that count as accelerators.
    pub accelerators: BTreeSet<&'a str>,
    /// The position of each node, by its name.
    pub nodes: HashMap<&'a str, usize>,
    /// The position of each quota, by namespace and accelerator.
    pub quotas: HashMap<(&'a str, Option<&'a str>), usize>,
}

impl ClusterWatches {
    /// Runs for ever.
    pub async fn watch(&self, client: &Client) {
        // Untyped, so that the same code reads the requests of a pod and of a template.
        let pods = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::erase::<Pod>(&()));
        let all = watcher::Config::default;
        let not_ended = "status.phase!=Succeeded,status.phase!=Failed";
        tokio::join!(
            self.nodes.watch(Api::<Node>::all(client.clone()), all(), |node| Some(node.into()), |_| {}),
            self.pods.watch(pods, all().fields(not_ended), |pod| Some(pod.into()), |_| {}),
            self.quotas.watch(Api::all(client.clone()), all(), Quota::of, |_| {}),
        );
    }

    /// Calls `read`, or returns `None` while the first lists are incomplete. Fails if a list has failed.
    pub fn read<T>(&self, read: impl FnOnce(&ClusterState<'_>) -> T) -> Result<Option<T>, String> {
        let nodes = self.nodes.lock();
        let pods = self.pods.lock();
        let quotas = self.quotas.lock();
        if let Some(why) = [&nodes.failure, &pods.failure, &quotas.failure].into_iter().flatten().next() {
            return Err(format!("it cannot see the whole cluster: {why}"));
        }
        let mut cluster = ClusterState {
            nodes: nodes.views.values().collect(),
            pods: pods.views.values().collect(),
            quotas: quotas.views.values().collect(),
        };
        cluster.nodes.sort_by_key(|node| &node.name);
        Ok((nodes.is_listed && pods.is_listed && quotas.is_listed).then(|| read(&cluster)))
    }
}

impl<'a> ClusterState<'a> {
    /// What is left after the pods of all other workloads. `requests` come with their jobs' UIDs.
    ///
    /// The requesting jobs' spare pods count as other workloads.
    pub fn capacity(&self, requests: &[(&'a str, &'a AllocationRequest)]) -> Capacity<'a> {
        let pools = || requests.iter().flat_map(|(_, request)| request.pools.iter().map(move |pool| (*request, pool)));
        let accelerators = BTreeSet::from_iter(pools().filter_map(|(_, pool)| pool.accelerator.as_deref()));
        let by_uid: HashMap<_, _> = requests.iter().copied().collect();
        let is_other = |pod: &&&ClusterPod| {
            let request = pod.job.as_deref().and_then(|uid| by_uid.get(uid));
            request
                .is_none_or(|it| it.pools.iter().flat_map(|pool| &pool.spares).any(|spare| spare.as_str() == pod.name))
        };

        let nodes: HashMap<_, _> = self.nodes.iter().map(|node| node.name.as_str()).zip(0..).collect();
        let count = |demand: &ResourceList| demand.resources(accelerators.iter().copied());
        let mut cluster =
            Cluster { nodes: self.nodes.iter().map(|it| count(&it.allocatable)).collect(), quotas: Vec::new() };
        let mut by_namespace = HashMap::<_, Vec<_>>::new();
        for pod in self.pods.iter().filter(is_other) {
            by_namespace.entry(&pod.namespace).or_default().push(&pod.demand);
            if let Some(&node) = pod.node.as_deref().and_then(|name| nodes.get(name)) {
                cluster.nodes[node] = cluster.nodes[node].less(count(&pod.demand));
            }
        }

        let mut quotas = HashMap::new();
        for (request, pool) in
            pools().filter(|(request, _)| self.quotas.iter().any(|it| it.namespace == request.namespace))
        {
            let accelerator = pool.accelerator.as_deref();
            quotas.entry((request.namespace.as_str(), accelerator)).or_insert_with(|| {
                let taken = by_namespace.get(&request.namespace).into_iter().flatten();
                let hard = self.quota(&request.namespace, accelerator);
                cluster.quotas.push(taken.fold(hard, |left, demand| left.less(demand.resources(accelerator))));
                cluster.quotas.len() - 1
            });
        }
        Capacity { cluster, accelerators, nodes, quotas }
    }

    /// The tightest of a namespace's quotas on requests.
    fn quota(&self, namespace: &str, accelerator: Option<&str>) -> Resources {
        let tightest = |names: &[&str]| {
            let quotas = self.quotas.iter().filter(|quota| quota.namespace == namespace);
            quotas
                .flat_map(|quota| names.iter().filter_map(|&name| quota.hard.0.get(name)))
                .fold(u64::MAX, |a, &b| a.min(b))
        };
        Resources {
            accelerators: tightest(&[&format!("requests.{}", accelerator.unwrap_or_default())]),
            millicores: tightest(&["cpu", "requests.cpu"]),
            memory_bytes: tightest(&["memory", "requests.memory"]),
            pods: tightest(&["pods", "count/pods"]),
        }
    }
}

impl From<DynamicObject> for ClusterPod {
    fn from(pod: DynamicObject) -> Self {
        let owner = pod.owner_references().iter().find(|owner| owner.kind == "ElasticJob");
        Self {
            name: pod.name_any(),
            namespace: pod.namespace().unwrap_or_default(),
            job: owner.map(|owner| owner.uid.clone()),
            node: pod.data["spec"]["nodeName"].as_str().map(String::from),
            demand: ResourceList::of_pod(&pod.data["spec"]),
        }
    }
}

impl Quota {
    fn of(quota: ResourceQuota) -> Option<Self> {
        let spec =
            quota.spec.filter(|it| it.scopes.as_ref().is_none_or(Vec::is_empty) && it.scope_selector.is_none())?;
        Some(Self { namespace: quota.metadata.namespace?, hard: ResourceList::of_list(&serde_json::json!(spec.hard)) })
    }
}
