//! Gives each task of a parameter-server job a Service, which leads to the pod that runs the task now.
//!
//! Tasks are given its cluster IP, so they need no DNS, and a new pod is reached as soon as kube-proxy knows of it.

use std::{fmt::Display, net::SocketAddr, time::Duration};

use flexor_api::{ElasticJob, labels};
use flexor_rendezvous::{PodName, Route, TaskId};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde_json::{Value, json};

use super::context::{Context, PARALLEL_REQUESTS};
use crate::{
    error::Error,
    job::{LiveJob, Now},
    pod::{PodProblem, PodView, ProblemKind, owner_reference},
    tracked_job::TrackedJob,
};

const TASK_PORT: u16 = 2222;
const SHARDS_PORT: u16 = 2223;
/// Tasks wait for their addresses until the next reconciliation passes them to the coordinator.
const FOLLOW_UP_DELAY: Duration = Duration::from_millis(10);

/// Has the Service of each of `tasks` lead to its pod. Returns when to come back, if there was anything to do.
pub async fn route(
    context: &Context,
    job: &ElasticJob,
    live: &mut LiveJob,
    tasks: Vec<(TaskId, Option<PodName>)>,
    pods: &[PodView],
) -> Option<Duration> {
    let api = &context.api(job);
    let route = |(task, name): (TaskId, Option<PodName>)| async move {
        (task, apply(api, job, task, pods.iter().find(|pod| Some(&pod.name) == name.as_ref())).await)
    };
    let mut routes = stream::iter(tasks).map(route).buffer_unordered(PARALLEL_REQUESTS);
    let mut wake = None;
    while let Some((task, result)) = routes.next().await {
        match result {
            Ok(route) => live.handle_routed(task, route),
            Err(problem) => return Some(live.handle_refusal(problem, Now::read())),
        }
        wake = Some(FOLLOW_UP_DELAY);
    }
    wake
}

/// Frees the cluster IPs of a job that has ended, since a cluster has a limited number.
pub async fn delete_if_finished(context: &Context, job: &ElasticJob, tracked: &mut TrackedJob) -> Result<(), Error> {
    if !tracked.live.status().phase.is_finished() {
        // A job that is retried gets new Services.
        tracked.are_services_deleted = false;
    } else if job.spec.is_parameter_server_job() && !tracked.are_services_deleted {
        let own = ListParams::default().labels(&format!("{}={}", labels::JOB_UID, job.uid().unwrap_or_default()));
        let api: Api<Service> = context.api(job);
        api.delete_collection(&Default::default(), &own).await.map_err(Error::api("delete the job's Services"))?;
        tracked.are_services_deleted = true;
    }
    Ok(())
}

/// Creates the Service of `task` if there is none, and has it lead to `pod`.
async fn apply(api: &Api<Service>, job: &ElasticJob, task: TaskId, pod: Option<&PodView>) -> Result<Route, PodProblem> {
    let refusal = |why: &dyn Display| {
        let message = format!("{task} has no address, since its Service cannot be made: {why}");
        PodProblem::new(ProblemKind::ServiceRefused, message)
    };
    let options = PatchParams::apply(labels::MANAGER).force();
    let patch = Patch::Apply(service(job, task, pod));
    let service = api.patch(&name(job, task), &options, &patch).await.map_err(|error| refusal(&error))?;
    let ip = service.spec.and_then(|spec| spec.cluster_ip?.parse().ok()).ok_or_else(|| refusal(&"it has no IP"))?;
    let address = SocketAddr::new(ip, TASK_PORT);
    Ok(Route { pod: pod.map(|pod| pod.name.clone()), address, shards_port: SHARDS_PORT })
}

fn service(job: &ElasticJob, task: TaskId, pod: Option<&PodView>) -> Value {
    let ports = [("task", TASK_PORT), ("shards", SHARDS_PORT)].map(|(name, port)| json!({"name": name, "port": port}));
    let id = pod.map_or("none".into(), |pod| pod.id.to_string());
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {
            "name": name(job, task),
            "labels": {labels::JOB: job.name_any(), labels::JOB_UID: job.uid(), labels::MANAGED_BY: labels::MANAGER},
            "ownerReferences": [owner_reference(job)],
        },
        "spec": {
            "selector": {labels::JOB: job.name_any(), labels::POOL: task.role.pool(), labels::ID: id},
            "ports": ports[..if task == TaskId::CHIEF { 2 } else { 1 }],
            // A server that is being deleted must serve until the chief has saved.
            "publishNotReadyAddresses": true,
        },
    })
}

/// Unlike a job's name, a Service's must begin with a letter and have no dots. The UID makes it unique.
fn name(job: &ElasticJob, task: TaskId) -> String {
    let own = job.name_any().replace('.', "-");
    let own = if own.starts_with(|it: char| it.is_ascii_lowercase()) { own } else { format!("job-{own}") };
    format!("{own:.36}-{:.8}-{}-{}", job.uid().unwrap_or_default(), task.role, task.index)
}
