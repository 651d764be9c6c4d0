//! Takes over the jobs that DLRover's operator has left behind.

use flexor_api::{ElasticJob, Phase, labels};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::{
    Api, ResourceExt,
    api::{ListParams, Patch},
};
use serde_json::json;

use super::{context::Context, deletion::stop_pod};

/// Returns whether Flexor may run `job`.
///
/// A job that DLRover has begun is left alone while any of its pods lives. DLRover's master needs no operator while it
/// runs. When it ends, this records the outcome and stops its workers, which DLRover's operator would have done.
pub async fn take_over(context: &Context, job: &mut ElasticJob) -> kube::Result<bool> {
    if !is_inherited(job) {
        return Ok(true);
    }
    let api: Api<Pod> = context.api(job);
    let theirs = format!("{}={},{}!={}", labels::JOB, job.name_any(), labels::MANAGED_BY, labels::MANAGER);
    let pods = api.list(&ListParams::default().labels(&theirs)).await?.items;
    let living = Vec::from_iter(pods.iter().filter(|pod| final_phase(pod).is_none()));
    let Some(phase) = outcome(&pods) else {
        job.status.get_or_insert_default().phase = Phase::Pending;
        return Ok(living.is_empty());
    };

    for pod in living {
        stop_pod(&api, &pod.name_any(), pod.uid()).await?;
    }
    let status = json!({"phase": phase, "completionTime": Time(Timestamp::now())});
    let patch = Patch::Merge(json!({"metadata": {"uid": job.uid()}, "status": status}));
    let jobs: Api<ElasticJob> = context.api(job);
    jobs.patch_status(&job.name_any(), &Default::default(), &patch).await.map(|_| false)
}

/// Whether another operator has begun `job` and not finished it. Every status that Flexor writes reserves rounds.
fn is_inherited(job: &ElasticJob) -> bool {
    job.status.as_ref().is_some_and(|status| status.reserved_rounds == 0 && !status.phase.is_finished())
}

/// The outcome of the latest master. If there is no master, the workers may still have succeeded.
fn outcome(pods: &[Pod]) -> Option<Phase> {
    let is_master = |pod: &&Pod| pod.labels().get(labels::POOL).is_some_and(|pool| pool == labels::DLROVER_MASTER);
    match pods.iter().filter(is_master).max_by_key(|pod| pod.creation_timestamp()) {
        Some(master) => final_phase(master),
        None => {
            final_phase(pods.first()?).filter(|_| pods.iter().all(|pod| final_phase(pod) == Some(Phase::Succeeded)))
        }
    }
}

fn final_phase(pod: &Pod) -> Option<Phase> {
    match pod.status.as_ref()?.phase.as_deref()? {
        "Succeeded" => Some(Phase::Succeeded),
        "Failed" => Some(Phase::Failed),
        _ => None,
    }
}
