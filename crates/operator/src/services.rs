//! The addresses of a parameter-server job: a Service for each place, which leads to the one pod that is in it.
//!
//! Tasks are given its cluster IP, so they need no DNS, and a new pod is reached as soon as kube-proxy knows of it.

use flexor_api::{ElasticJob, labels};
use flexor_rendezvous::{Route, TaskId};
use k8s_openapi::api::core::v1::Service;
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};

use crate::pod::{PodView, Trouble, owner_reference};

const TASK_PORT: u16 = 2222;
const SHARDS_PORT: u16 = 2223;

/// Makes the Service of `place` if there is none, and has it lead to `pod`.
pub async fn route(
    api: &Api<Service>,
    job: &ElasticJob,
    place: TaskId,
    pod: Option<&PodView>,
) -> Result<Route, Trouble> {
    let refusal = |why: &dyn std::fmt::Display| Trouble {
        reason: "ServiceRefused",
        message: format!("{place} has no address, since its Service cannot be made: {why}"),
    };
    let options = PatchParams::apply(labels::MANAGER).force();
    let patch = Patch::Apply(service(job, place, pod));
    let service = api.patch(&name(job, place), &options, &patch).await.map_err(|error| refusal(&error))?;
    let ip = service.spec.and_then(|spec| spec.cluster_ip?.parse().ok()).ok_or_else(|| refusal(&"it has no IP"))?;
    let address = std::net::SocketAddr::new(ip, TASK_PORT);
    Ok(Route { pod: pod.map(|pod| pod.name.clone()), address, shards_port: SHARDS_PORT })
}

/// Frees the addresses of a job that has ended. A cluster has only so many.
pub async fn release(api: &Api<Service>, job: &ElasticJob) -> kube::Result<()> {
    let own = ListParams::default().labels(&format!("{}={}", labels::JOB_UID, job.uid().unwrap_or_default()));
    api.delete_collection(&Default::default(), &own).await.map(drop)
}

fn service(job: &ElasticJob, place: TaskId, pod: Option<&PodView>) -> Value {
    let ports = [("task", TASK_PORT), ("shards", SHARDS_PORT)].map(|(name, port)| json!({"name": name, "port": port}));
    let id = pod.map_or("none".into(), |pod| pod.id.to_string());
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {
            "name": name(job, place),
            "labels": {labels::JOB: job.name_any(), labels::JOB_UID: job.uid(), labels::MANAGED_BY: labels::MANAGER},
            "ownerReferences": [owner_reference(job)],
        },
        "spec": {
            "selector": {labels::JOB: job.name_any(), labels::POOL: place.role.pool(), labels::ID: id},
            "ports": ports[..if place == TaskId::CHIEF { 2 } else { 1 }],
            // A server that is being deleted must serve until the chief has saved.
            "publishNotReadyAddresses": true,
        },
    })
}

/// Unlike a job's name, it must begin with a letter and have no dots. The UID keeps it apart from any other.
fn name(job: &ElasticJob, place: TaskId) -> String {
    let own = job.name_any().replace('.', "-");
    let own = if own.starts_with(|it: char| it.is_ascii_lowercase()) { own } else { format!("job-{own}") };
    format!("{own:.36}-{:.8}-{}-{}", job.uid().unwrap_or_default(), place.role, place.index)
}
