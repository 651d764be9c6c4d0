//! What the cluster has and what is taken: its nodes, all pods and the quotas.

use std::collections::{BTreeSet, HashMap};

use flexor_brain::{Cluster, Resources};
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject},
    runtime::watcher,
};

use crate::{
    job::Claim,
    mirror::Mirror,
    pod::{Demand, NodeView},
};

#[derive(Debug, Default)]
pub struct Watches {
    nodes: Mirror<NodeView>,
    tenants: Mirror<Tenant>,
    quotas: Mirror<Quota>,
}

/// The cluster at one moment.
#[derive(Debug, Default)]
pub struct Stock<'a> {
    /// In the order of their names.
    pub nodes: Vec<&'a NodeView>,
    pub tenants: Vec<&'a Tenant>,
    pub quotas: Vec<&'a Quota>,
}

/// Any pod that has not ended.
#[derive(Clone, Debug)]
pub struct Tenant {
    pub name: String,
    pub namespace: String,
    /// The UID of its ElasticJob.
    pub job: Option<String>,
    pub node: Option<String>,
    pub demand: Demand,
}

/// A ResourceQuota on all pods of its namespace.
#[derive(Clone, Debug)]
pub struct Quota {
    pub namespace: String,
    pub hard: Demand,
}

/// What some claims may share.
pub struct Commons<'a> {
    pub cluster: Cluster,
    /// The resources that count as accelerators.
    pub accelerators: BTreeSet<&'a str>,
    /// The position of each node, by its name.
    pub nodes: HashMap<&'a str, usize>,
    /// The position of each quota, by namespace and accelerator.
    pub quotas: HashMap<(&'a str, Option<&'a str>), usize>,
}

impl Watches {
    /// Runs for ever.
    pub async fn follow(&self, client: &Client) {
        // Untyped, so that a pod's needs are read as a template's are.
        let pods = Api::<DynamicObject>::all_with(client.clone(), &ApiResource::erase::<Pod>(&()));
        let (all, unended) = (watcher::Config::default, "status.phase!=Succeeded,status.phase!=Failed");
        tokio::join!(
            self.nodes.follow(Api::<Node>::all(client.clone()), all(), |node| Some(node.into()), |_| {}),
            self.tenants.follow(pods, all().fields(unended), |pod| Some(pod.into()), |_| {}),
            self.quotas.follow(Api::all(client.clone()), all(), Quota::of, |_| {}),
        );
    }

    /// Calls `read`, unless the first lists are on their way. Fails if one cannot be had.
    pub fn read<T>(&self, read: impl FnOnce(&Stock<'_>) -> T) -> Result<Option<T>, String> {
        let (nodes, tenants, quotas) = (self.nodes.lock(), self.tenants.lock(), self.quotas.lock());
        if let Some(why) = [&nodes.failure, &tenants.failure, &quotas.failure].into_iter().flatten().next() {
            return Err(format!("it cannot see the whole cluster: {why}"));
        }
        let mut stock = Stock {
            nodes: nodes.views.values().collect(),
            tenants: tenants.views.values().collect(),
            quotas: quotas.views.values().collect(),
        };
        stock.nodes.sort_by_key(|node| &node.name);
        Ok((nodes.is_listed && tenants.is_listed && quotas.is_listed).then(|| read(&stock)))
    }
}

impl<'a> Stock<'a> {
    /// All that is not taken by pods other than those of `claims`, by job UID. Tsuccessor spares count as others.
    pub fn commons(&self, claims: &[(&'a str, &'a Claim)]) -> Commons<'a> {
        let pools = || claims.iter().flat_map(|(_, claim)| claim.pools.iter().map(move |pool| (*claim, pool)));
        let accelerators = BTreeSet::from_iter(pools().filter_map(|(_, pool)| pool.accelerator.as_deref()));
        let by_uid: HashMap<_, _> = claims.iter().copied().collect();
        let is_other = |tenant: &&&Tenant| {
            let claim = tenant.job.as_deref().and_then(|uid| by_uid.get(uid));
            claim.is_none_or(|it| it.pools.iter().flat_map(|pool| &pool.spares).any(|pod| pod.as_str() == tenant.name))
        };

        let nodes: HashMap<_, _> = self.nodes.iter().map(|node| node.name.as_str()).zip(0..).collect();
        let count = |demand: &Demand| demand.resources(accelerators.iter().copied());
        let mut cluster =
            Cluster { nodes: self.nodes.iter().map(|it| count(&it.allocatable)).collect(), quotas: Vec::new() };
        let mut by_namespace = HashMap::<_, Vec<_>>::new();
        for tenant in self.tenants.iter().filter(is_other) {
            by_namespace.entry(&tenant.namespace).or_default().push(&tenant.demand);
            if let Some(&node) = tenant.node.as_deref().and_then(|name| nodes.get(name)) {
                cluster.nodes[node] = cluster.nodes[node].less(count(&tenant.demand));
            }
        }

        let mut quotas = HashMap::new();
        for (claim, pool) in pools().filter(|(claim, _)| self.quotas.iter().any(|it| it.namespace == claim.namespace)) {
            let accelerator = pool.accelerator.as_deref();
            quotas.entry((claim.namespace.as_str(), accelerator)).or_insert_with(|| {
                let taken = by_namespace.get(&claim.namespace).into_iter().flatten();
                let hard = self.quota(&claim.namespace, accelerator);
                cluster.quotas.push(taken.fold(hard, |left, demand| left.less(demand.resources(accelerator))));
                cluster.quotas.len() - 1
            });
        }
        Commons { cluster, accelerators, nodes, quotas }
    }

    /// The tightest of a namespace's quotas on requests.
    fn quota(&self, namespace: &str, accelerator: Option<&str>) -> Resources {
        let least = |names: &[&str]| {
            let quotas = self.quotas.iter().filter(|quota| quota.namespace == namespace);
            quotas
                .flat_map(|quota| names.iter().filter_map(|&name| quota.hard.0.get(name)))
                .fold(u64::MAX, |a, &b| a.min(b))
        };
        Resources {
            accelerators: least(&[&format!("requests.{}", accelerator.unwrap_or_default())]),
            millicores: least(&["cpu", "requests.cpu"]),
            memory_bytes: least(&["memory", "requests.memory"]),
            pods: least(&["pods", "count/pods"]),
        }
    }
}

impl From<DynamicObject> for Tenant {
    fn from(pod: DynamicObject) -> Self {
        let owner = pod.owner_references().iter().find(|owner| owner.kind == "ElasticJob");
        Self {
            name: pod.name_any(),
            namespace: pod.namespace().unwrap_or_default(),
            job: owner.map(|owner| owner.uid.clone()),
            node: pod.data["spec"]["nodeName"].as_str().map(String::from),
            demand: Demand::of_pod(&pod.data["spec"]),
        }
    }
}

impl Quota {
    fn of(quota: ResourceQuota) -> Option<Self> {
        let spec =
            quota.spec.filter(|it| it.scopes.as_ref().is_none_or(Vec::is_empty) && it.scope_selector.is_none())?;
        Some(Self { namespace: quota.metadata.namespace?, hard: Demand::of_list(&serde_json::json!(spec.hard)) })
    }
}
