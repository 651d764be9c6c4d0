//! Creates, deletes and stops a job's pods.

use std::{collections::HashMap, time::Duration};

use flexor_api::{ElasticJob, ElasticJobStatus};
use flexor_rendezvous::PodName;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Resource, ResourceExt};
use serde_json::Value;

use super::{
    context::{Context, PARALLEL_REQUESTS},
    deletion, prerequisites,
};
use crate::{
    error::Error,
    job::Now,
    pod::{self, NewPod, PodProblem, PodView},
    tracked_job::TrackedJob,
};

/// The most pods that one reconciliation creates, so that a large job's status does not wait for all of them.
const BATCH: usize = 256;
const NEXT_BATCH_DELAY: Duration = Duration::from_millis(50);

/// Creates a batch of `pods`, and first the objects that they need. Returns when to come back, if some are left.
pub async fn create(
    context: &Context,
    job: &ElasticJob,
    sized: &ElasticJob,
    tracked: &mut TrackedJob,
    mut pods: Vec<NewPod>,
) -> Option<Duration> {
    let is_live = !tracked.live.status().phase.is_finished();
    let mut refusal = None;
    if !pods.is_empty() || (is_live && !tracked.has_prerequisites) {
        refusal = prerequisites::create(context, job, sized).await.err();
        tracked.has_prerequisites = refusal.is_none();
    }

    let wanted = pods.len();
    // After a refusal, try a single pod: a quota that refuses one will refuse all.
    let batch = if tracked.was_refused { 1 } else { BATCH };
    pods.truncate(if refusal.is_some() { 0 } else { batch });
    let mut are_some_left = pods.len() < wanted;
    let status = &tracked.live.status().clone();
    let mut creations = stream::iter(pods)
        .map(|pod| async move {
            let result = create_one(context, job, sized, status, &pod).await;
            (pod, result)
        })
        .buffer_unordered(PARALLEL_REQUESTS);
    while let Some((pod, result)) = creations.next().await {
        match result {
            Ok(()) => tracked.live.handle_created(pod, Now::read()),
            // It belongs to an earlier job of the same name, or was created by a request that seemed to fail.
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                tracked.live.handle_name_taken(&pod);
                are_some_left = true;
            }
            Err(error) => refusal = Some(error),
        }
    }
    if wanted > 0 {
        tracked.was_refused = refusal.is_some();
    }
    match refusal {
        Some(error) => Some(tracked.live.handle_refusal(PodProblem::refused(error), Now::read())),
        None => are_some_left.then_some(NEXT_BATCH_DELAY),
    }
}

/// Deletes some of `pods`, and stops others.
pub async fn end(
    context: &Context,
    job: &ElasticJob,
    pods: &[PodView],
    to_delete: &[PodName],
    to_stop: &[PodName],
) -> Result<(), Error> {
    let api: Api<Pod> = context.api(job);
    let by_name = HashMap::<_, _>::from_iter(pods.iter().map(|pod| (&pod.name, pod)));
    let names = to_delete.iter().map(|name| (name, false)).chain(to_stop.iter().map(|name| (name, true)));
    let requests = Vec::from_iter(names.map(|(name, keeps_logs)| end_one(&api, by_name[name], keeps_logs)));
    stream::iter(requests).buffer_unordered(PARALLEL_REQUESTS).try_collect().await.map_err(Error::api("end a pod"))
}

async fn create_one(
    context: &Context,
    job: &ElasticJob,
    sized: &ElasticJob,
    status: &ElasticJobStatus,
    new: &NewPod,
) -> kube::Result<()> {
    let _permit = context.pod_creations.acquire().await;
    let mut pod = pod::build(sized, &sized.spec.replica_specs[&new.pool], new, &context.config.agent);
    pod::enqueue(&mut pod, job, sized, status, new);
    // With strict validation, a field that is too new for this cluster is refused and not silently dropped.
    let url = format!("{}?fieldValidation=Strict", Pod::url_path(&(), job.namespace().as_deref()));
    let request = http::Request::post(url).header(http::header::CONTENT_TYPE, "application/json");
    let request = request.body(pod.to_string().into_bytes()).map_err(kube::Error::HttpError)?;
    context.client.request::<Value>(request).await.map(drop)
}

async fn end_one(api: &Api<Pod>, pod: &PodView, keeps_logs: bool) -> kube::Result<()> {
    let uid = pod.details.uid.clone();
    match keeps_logs {
        true => deletion::stop_pod(api, pod.name.as_str(), uid).await,
        false => deletion::delete(api, pod.name.as_str(), uid).await,
    }
}
