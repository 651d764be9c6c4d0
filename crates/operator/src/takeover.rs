//! What becomes of the jobs that DLRover's operator has left behind.

use flexor_api::{ElasticJob, Phase, labels};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch},
};
use serde_json::json;

use crate::reconcile::stop_pod;

/// Whether another operator has begun `job`, and not finished it. Flexor's first status reserves rounds.
pub fn is_inherited(job: &ElasticJob) -> bool {
    job.status.as_ref().is_some_and(|status| status.reserved_rounds == 0 && !status.phase.is_finished())
}

/// Returns whether an inherited job is Flexor's to run, which it is once none of DLRover's pods lives or has an outcome.
///
/// A master needs no operator while it runs, but nobody is left to record its end and to stop its workers.
pub async fn settle(client: &Client, job: &mut ElasticJob) -> kube::Result<bool> {
    let namespace = job.namespace().unwrap_or_default();
    let api = Api::<Pod>::namespaced(client.clone(), &namespace);
    let theirs = format!("{}={},{}!={}", labels::JOB, job.name_any(), labels::MANAGED_BY, labels::MANAGER);
    let pods = api.list(&ListParams::default().labels(&theirs)).await?.items;
    let living = Vec::from_iter(pods.iter().filter(|pod| end(pod).is_none()));
    let Some(phase) = outcome(&pods) else {
        job.status.get_or_insert_default().phase = Phase::Pending;
        return Ok(living.is_empty());
    };

    for pod in living {
        stop_pod(&api, &pod.name_any(), pod.uid()).await?;
    }
    let status = json!({"phase": phase, "completionTime": Time(Timestamp::now())});
    let patch = Patch::Merge(json!({"metadata": {"uid": job.uid()}, "status": status}));
    let jobs = Api::<ElasticJob>::namespaced(client.clone(), &namespace);
    jobs.patch_status(&job.name_any(), &Default::default(), &patch).await.map(|_| false)
}

/// That of the latest master. With none, the workers may still have succeeded.
fn outcome(pods: &[Pod]) -> Option<Phase> {
    let is_master = |pod: &&Pod| pod.labels().get(labels::POOL).is_some_and(|pool| pool == labels::DLROVER_MASTER);
    match pods.iter().filter(is_master).max_by_key(|pod| pod.creation_timestamp()) {
        Some(master) => end(master),
        None => end(pods.first()?).filter(|_| pods.iter().all(|pod| end(pod) == Some(Phase::Succeeded))),
    }
}

fn end(pod: &Pod) -> Option<Phase> {
    match pod.status.as_ref()?.phase.as_deref()? {
        "Succeeded" => Some(Phase::Succeeded),
        "Failed" => Some(Phase::Failed),
        _ => None,
    }
}
