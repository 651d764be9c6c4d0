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
    /// Whether lists cover all namespaces.
    pub all_namespaces: bool,
}

/// What a watch reports.
#[derive(Clone, Debug)]
pub enum JobEvent {
    /// The job as it is now.
    Changed(ElasticJob),
    /// The job as it was last seen.
    Deleted(ElasticJob),
}

impl Cluster {
    /// Reads the kubeconfig. It sends no request yet.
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
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.read_timeout = None; // A log may be quiet for hours.
        let namespace = namespace.unwrap_or_else(|| config.default_namespace.clone());
        check_name("namespace", &namespace)?;
        Ok(Self { client: Client::try_from(config).map_err(|error| failed(&error))?, namespace, all_namespaces })
    }

    /// All jobs that can be parsed, sorted by namespace and name.
    pub async fn jobs(&self) -> Result<Vec<ElasticJob>, Error> {
        let list = self.jobs_api().list(&ListParams::default()).await.map_err(Error::api("list ElasticJobs"))?;
        Ok(list.items.into_iter().filter_map(parsed).collect())
    }

    /// The job of this name, which may be written as for kubectl: `elasticjob/NAME`.
    pub async fn job(&self, name: &str) -> Result<ElasticJob, Error> {
        let name = name.rsplit('/').next().unwrap_or(name);
        check_name("job", name)?;
        match self.api().get(name).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => {
                let others = Vec::from_iter(self.jobs().await?.iter().take(10).map(ResourceExt::name_any)).join(", ");
                let advice =
                    if others.is_empty() { "`flexor list -A` shows all".into() } else { format!("it has {others}") };
                Err(Error::Refused(format!("the namespace {} has no job {name}: {advice}", self.namespace)))
            }
            result => result.map(without_managed_fields).map_err(Error::api(format!("read the job {name}"))),
        }
    }

    /// Each job, or the one with this name, as it is now and whenever it changes or is deleted.
    ///
    /// `seen` are the jobs that the caller already has. Kubernetes sends no event for a deletion before the watch
    /// begins or while it is broken, so those are found by comparing each new list with the known jobs.
    pub fn watch(&self, name: Option<&str>, seen: Vec<ElasticJob>) -> impl Stream<Item = JobEvent> + use<> {
        let config =
            watcher::Config { field_selector: name.map(|it| format!("metadata.name={it}")), ..Default::default() };
        let key = |job: &ElasticJob| (job.namespace(), job.name_any());
        let mut known = BTreeMap::from_iter(seen.into_iter().map(|job| (key(&job), job)));
        let mut unlisted = BTreeMap::new();
        watcher(self.jobs_api(), config).default_backoff().flat_map(move |event| {
            let mut changes = Vec::new();
            match event {
                Ok(watcher::Event::Init) => unlisted.append(&mut known),
                Ok(watcher::Event::Apply(job) | watcher::Event::InitApply(job)) => {
                    unlisted.remove(&(job.namespace(), job.name_any()));
                    changes.extend(parsed(job).map(JobEvent::Changed));
                }
                Ok(watcher::Event::Delete(job)) => changes.extend(parsed(job).map(JobEvent::Deleted)),
                Ok(watcher::Event::InitDone) => {
                    changes.extend(mem::take(&mut unlisted).into_values().map(JobEvent::Deleted))
                }
                Err(error) => tracing::warn!("cannot watch, and will try again: {error}"),
            }
            for change in &changes {
                match change {
                    JobEvent::Changed(job) => known.insert(key(job), job.clone()),
                    JobEvent::Deleted(job) => known.remove(&key(job)),
                };
            }
            stream::iter(changes)
        })
    }

    /// The job's pods, sorted by pool and then by index.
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

    pub(crate) fn in_namespace(&self, namespace: &str) -> Result<Self, Error> {
        check_name("namespace", namespace)?;
        Ok(Self { client: self.client.clone(), namespace: namespace.into(), all_namespaces: false })
    }

    fn jobs_api(&self) -> Api<DeserializeGuard<ElasticJob>> {
        if self.all_namespaces { Api::all(self.client.clone()) } else { self.api() }
    }
}

/// The container that trains.
pub(crate) fn main_container(pod: &Pod) -> Option<String> {
    let containers = &pod.spec.as_ref()?.containers;
    Some(containers.iter().find(|container| container.name == "main").or(containers.first())?.name.clone())
}

fn parsed(job: DeserializeGuard<ElasticJob>) -> Option<ElasticJob> {
    let name = job.name_any();
    job.0.inspect_err(|error| tracing::warn!("the job {name} cannot be read: {error}")).ok().map(without_managed_fields)
}

/// Removes `managedFields`, which kubectl hides too.
fn without_managed_fields(mut job: ElasticJob) -> ElasticJob {
    job.metadata.managed_fields = None;
    job
}

/// A name becomes a part of a URL, so it must be checked first.
fn check_name(kind: &str, name: &str) -> Result<(), Error> {
    let is_allowed = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || matches!(it, '-' | '.');
    match name.starts_with(|it: char| it.is_ascii_alphanumeric()) && name.chars().all(is_allowed) {
        true => Ok(()),
        false => {
            Err(Error::Refused(format!("{name:?} names no {kind}: names have lower-case letters, digits, - and .")))
        }
    }
}
