//! One reconciliation of one job: gathers the inputs, lets [`LiveJob`] decide, and writes the result to Kubernetes.

mod context;
mod deletion;
mod dlrover_takeover;
mod events;
mod pods;
mod prerequisites;
mod services;
mod status;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_api::ElasticJob;
use kube::{Api, Resource, ResourceExt, runtime::controller::Action};

pub use self::context::{CONCURRENCY, Context};
use crate::{
    error::Error,
    job::{Event, LiveJob, Now, REFRESH},
    job_ref::WatchedJob,
    metrics,
    pod::PodView,
    sized_job::sized,
    tracked_job::TrackedJob,
};

pub async fn reconcile(watched: Arc<WatchedJob>, context: Arc<Context>) -> Result<Action, Error> {
    let (mut job, ignored_settings) = match read(&watched) {
        Ok(read) => read,
        Err(why) => {
            let message = format!("the operator cannot run this job, and leaves it alone: {why}");
            let event = Event { warning: true, reason: "Unreadable", message, downtime: None };
            events::publish(&context, &watched.object_ref(&()), &event).await;
            return Ok(Action::await_change());
        }
    };
    let may_run = dlrover_takeover::take_over(&context, &mut job).await;
    if !may_run.map_err(Error::api("take a job over from DLRover"))? {
        return Ok(Action::requeue(REFRESH));
    }

    let (pods, departed) = context.pods.take(&job.uid().unwrap_or_default());
    let tracked = context.track(&job, &pods);
    let mut tracked = tracked.lock().await;
    tracked.live.handle_departed(departed);
    tracked.live.set_ignored_settings(ignored_settings);
    update_inputs(&context, &job, &mut tracked.live, &pods).await;

    let began = Instant::now();
    let result = decide_and_apply(&context, &job, &mut tracked, &pods).await;
    metrics::record_reconcile(result.is_ok(), began.elapsed());
    tracked.failures = if result.is_ok() { 0 } else { tracked.failures + 1 };
    let wake = result.unwrap_or_else(|error| {
        tracing::warn!(job = job.name_any(), namespace = job.namespace(), "{error}");
        Some(tracked.retry_delay())
    });
    Ok(wake.map_or_else(Action::await_change, Action::requeue))
}

/// The job with DLRover's fields translated, and a sentence for each of those that has no effect.
fn read(watched: &WatchedJob) -> Result<(ElasticJob, Vec<String>), String> {
    let mut job = watched.0.clone().map_err(|error| error.to_string())?;
    let ignored_settings = job.spec.translate();
    job.spec.contradiction().map_or(Ok((job, ignored_settings)), Err)
}

/// Gives the job what its decisions need, beyond its spec and its pods.
async fn update_inputs(context: &Context, job: &ElasticJob, live: &mut LiveJob, pods: &[PodView]) {
    live.set_path_problem(job.spec.checkpoint_path_problem().map(|problem| problem.to_string()));
    live.set_node_avoidance(context.bad_nodes.avoidance());
    if let Some(key) = job.spec.topology_key.as_deref().filter(|_| !live.status().phase.is_finished())
        && let Some(topology) = context.node_labels.topology(key, pods).await
    {
        live.set_topology(topology);
    }
    if let Some(allocation) = context.brain.take_allocation(&job.uid().unwrap_or_default()) {
        live.handle_allocation(allocation);
    }
    if let Some(plan) = context.plans.next(job, live.status().scale_plan.as_ref()) {
        live.handle_plan(plan);
    }
}

/// Returns when to reconcile again, if nothing happens before.
async fn decide_and_apply(
    context: &Context,
    job: &ElasticJob,
    tracked: &mut TrackedJob,
    pods: &[PodView],
) -> Result<Option<Duration>, Error> {
    let actions = tracked.live.decide(job, pods, Now::read());
    tracked.pending_events.extend(actions.events);
    tracked.pending_bans.extend(actions.ban);
    context.update_metrics(job, tracked.live.status());
    let sized = sized(job, tracked.live.status());
    context.brain.submit(&sized, actions.request, actions.measurements);

    let retry_pods = pods::create(context, job, &sized, tracked, actions.create).await;
    let retry_services = services::route(context, job, &mut tracked.live, actions.route, pods).await;

    // Store status before any pod is deleted. Until then, a failed pod is the only record of its failure.
    status::store(context, job, tracked).await?;
    for event in std::mem::take(&mut tracked.pending_events) {
        events::publish(context, &job.object_ref(&()), &event).await;
    }

    pods::end(context, job, pods, &actions.delete, &actions.stop).await?;
    if actions.delete_job {
        let jobs: Api<ElasticJob> = context.api(job);
        deletion::delete(&jobs, &job.name_any(), job.uid()).await.map_err(Error::api("delete the job"))?;
    }
    services::delete_if_finished(context, job, tracked).await?;
    while let Some(node) = tracked.pending_bans.last() {
        context.bad_nodes.ban(node).await?;
        tracked.pending_bans.pop();
    }
    context.plans.report(job, tracked.live.status().scale_plan.as_ref()).await?;
    Ok([actions.wake, retry_pods, retry_services].into_iter().flatten().min())
}
