//! Finds the cluster as kubectl does, and reads its jobs.

use std::{collections::BTreeMap, mem, path::PathBuf, time::Duration};

use flexor_api::{ElasticJob, labels};
use futures::{Stream, StreamExt, stream};
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Pod};
use kube::{
    Api, Client, Config, Resource, ResourceExt,
    api::ListParams,
    config::{KubeConfigOptions, Kubeconfig},
    core::DeserializeGuard,
    runtime::{WatchStreamExt, watcher},
};

use crate::Error;

/// How many of a job's pods are asked at once.
pub(crate) const PARALLEL_REQUESTS: usize = 64;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// kubectl's flags for where to look.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "they are kubectl's")]
pub struct Target {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub all_namespaces: bool,
}

/// A cluster, and the namespace to work in.
#[derive(Clone)]
pub struct Cluster {
    client: Client,
    /// The namespace.
    pub namespace: String,
    /// Whether lists are of all.
    pub all_namespaces: bool,
}

impl Cluster {
    /// It asks the cluster nothing yet.
    pub async fn open(Target { kubeconfig, context, namespace, all_namespaces }: Target) -> Result<Self, Error> {
        _ = flexor_rendezvous::crypto_provider().install_default();
        let failed = |error: &dyn std::error::Error| Error::Config(error.to_string());
        let options = KubeConfigOptions { context, ..Default::default() };
        let mut config = match (kubeconfig, &options.context) {
            (None, None) => Config::infer().await.map_err(|error| failed(&error))?,
            (file, _) => {
                let file = file.map_or_else(Kubeconfig::read, Kubeconfig::read_from).map_err(|error| failed(&error))?;
                Config::from_custom_kubeconfig(file, &options).await.map_err(|error| failed(&error))?
            }
        };
        // A log may be quiet for hours.
        (config.connect_timeout, config.read_timeout) = (Some(CONNECT_TIMEOUT), None);
        let namespace = namespace.unwrap_or_else(|| config.default_namespace.clone());
        check_name("namespace", &namespace)?;
        Ok(Self { client: Client::try_from(config).map_err(|error| failed(&error))?, namespace, all_namespaces })
    }

    /// Those that can be read, by namespace and name.
    pub async fn jobs(&self) -> Result<Vec<ElasticJob>, Error> {
        let list = self.listed().list(&ListParams::default()).await.map_err(Error::api("list ElasticJobs"))?;
        Ok(list.items.into_iter().filter_map(readable).collect())
    }

    /// The job of this name, which may be written as for kubectl: `elasticjob/NAME`.
    pub async fn job(&self, name: &str) -> Result<ElasticJob, Error> {
        let name = name.rsplit('/').next().unwrap_or(name);
        check_name("job", name)?;
        match self.api().get(name).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => {
                let others = Vec::from_iter(self.jobs().await?.iter().take(10).map(ResourceExt::name_any)).join(", ");
                let cure =
                    if others.is_empty() { "`flexor list -A` shows all".into() } else { format!("it has {others}") };
                Err(Error::Refused(format!("the namespace {} has no job {name}: {cure}", self.namespace)))
            }
            result => result.map(tidy).map_err(Error::api(format!("read the job {name}"))),
        }
    }

    /// Each job, or the one of this name, as it is now and whenever it changes. With it, whether it has been deleted.
    ///
    /// The caller has `seen` some already. A deletion before the watch begins, or while it is broken, has no event.
    pub fn watch(&self, name: Option<&str>, seen: Vec<ElasticJob>) -> impl Stream<Item = (ElasticJob, bool)> + use<> {
        let config =
            watcher::Config { field_selector: name.map(|it| format!("metadata.name={it}")), ..Default::default() };
        let key = |job: &ElasticJob| (job.namespace(), job.name_any());
        let mut known = BTreeMap::from_iter(seen.into_iter().map(|job| (key(&job), job)));
        let mut unlisted = BTreeMap::new();
        watcher(self.listed(), config).default_backoff().flat_map(move |event| {
            let mut changes = Vec::new();
            match event {
                Ok(watcher::Event::Init) => unlisted.append(&mut known),
                Ok(watcher::Event::Apply(job) | watcher::Event::InitApply(job)) => {
                    unlisted.remove(&(job.namespace(), job.name_any()));
                    changes.extend(readable(job).map(|job| (job, false)));
                }
                Ok(watcher::Event::Delete(job)) => changes.extend(readable(job).map(|job| (job, true))),
                Ok(watcher::Event::InitDone) => {
                    changes.extend(mem::take(&mut unlisted).into_values().map(|job| (job, true)))
                }
                Err(error) => tracing::warn!("cannot watch, and will try again: {error}"),
            }
            for (job, is_deleted) in &changes {
                _ = if *is_deleted { known.remove(&key(job)) } else { known.insert(key(job), job.clone()) };
            }
            stream::iter(changes)
        })
    }

    /// In the order of their pools, and of their places in those.
    pub(crate) async fn pods(&self, job: &ElasticJob) -> Result<Vec<Pod>, Error> {
        let own = ListParams::default().labels(&format!("{}={}", labels::JOB, job.name_any()));
        let mut pods = self.api::<Pod>().list(&own).await.map_err(Error::api("list the job's pods"))?.items;
        let number = |pod: &Pod, label| pod.labels().get(label).and_then(|it| it.parse::<u64>().ok());
        pods.sort_by_key(|pod| {
            (pod.labels().get(labels::POOL).cloned(), number(pod, labels::INDEX), number(pod, labels::ID))
        });
        Ok(pods)
    }

    pub(crate) fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub(crate) fn within(&self, namespace: &str) -> Result<Self, Error> {
        check_name("namespace", namespace)?;
        Ok(Self { client: self.client.clone(), namespace: namespace.into(), all_namespaces: false })
    }

    fn listed(&self) -> Api<DeserializeGuard<ElasticJob>> {
        if self.all_namespaces { Api::all(self.client.clone()) } else { self.api() }
    }
}

/// The container that trains.
pub(crate) fn main_container(pod: &Pod) -> Option<String> {
    let containers = &pod.spec.as_ref()?.containers;
    Some(containers.iter().find(|container| container.name == "main").or(containers.first())?.name.clone())
}

fn readable(job: DeserializeGuard<ElasticJob>) -> Option<ElasticJob> {
    let name = job.name_any();
    job.0.inspect_err(|error| tracing::warn!("the job {name} cannot be read: {error}")).ok().map(tidy)
}

/// kubectl hides who last wrote each field too.
fn tidy(mut job: ElasticJob) -> ElasticJob {
    job.metadata.managed_fields = None;
    job
}

/// A name becomes a part of a URL.
fn check_name(kind: &str, name: &str) -> Result<(), Error> {
    let is_allowed = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || matches!(it, '-' | '.');
    match name.starts_with(|it: char| it.is_ascii_alphanumeric()) && name.chars().all(is_allowed) {
        true => Ok(()),
        false => {
            Err(Error::Refused(format!("{name:?} names no {kind}: names have lower-case letters, digits, - and .")))
        }
    }
}
