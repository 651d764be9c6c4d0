//! What the leader runs: the watches, the reconciliation of jobs, the brain, and periodic housekeeping.

use std::{collections::HashSet, fmt::Display, net::SocketAddr, sync::Arc};

use flexor_api::labels;
use futures::{StreamExt, channel::mpsc};
use k8s_openapi::NamespaceResourceScope;
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::{
        Controller, WatchStreamExt,
        controller::{self, Action},
        reflector::Store,
        watcher,
    },
};
use tokio::{
    task::JoinSet,
    time::{interval, sleep},
};

use crate::{
    bad_nodes,
    config::Config,
    job::REFRESH,
    job_ref::WatchedJob,
    metrics,
    reconcile::{CONCURRENCY, Context, reconcile},
    registry::JobRegistry,
};

/// Runs until it is dropped, or until one of its parts stops. Agents call `service_address`.
pub async fn run(client: Client, jobs: Arc<JobRegistry>, config: &Config, service_address: SocketAddr) {
    let (wake, woken) = mpsc::unbounded();
    let controller = Controller::<WatchedJob>::new(watched(&client, config), watcher::Config::default())
        .with_config(controller::Config::default().concurrency(CONCURRENCY))
        .reconcile_on(woken);
    let existing = controller.store();
    let context = Arc::new(Context::new(client, jobs, config.clone(), service_address, wake));

    // The brain has its own task, so that no reconciliation waits while it allocates among a thousand jobs.
    let mut brain = JoinSet::new();
    brain.spawn(run_brain(context.clone()));
    tokio::select! {
        () = reconcile_jobs(controller, &context) => {}
        () = watch_pods(&context) => {}
        () = context.plans.watch(watched(&context.client, config), |job| context.wake(job)) => {}
        () = fail_orphaned_plans(&context, &existing) => {}
        () = poll_bad_nodes(&context) => {}
        () = forget_deleted_jobs(&context, &existing) => {}
        _ = brain.join_next() => {}
    }
}

async fn reconcile_jobs(controller: Controller<WatchedJob>, context: &Arc<Context>) {
    context.pods.listed().await;
    refresh_bad_nodes(context).await;
    let existing = controller.store();
    let results = controller.run(reconcile, |_, _, _| Action::requeue(REFRESH), context.clone());
    let reconciling = results.for_each(async |result| {
        if let Err(controller::Error::QueueError(error)) = result {
            log_watch_error(error);
        }
    });
    let listing = async { metrics::set_watching(existing.wait_until_ready().await.is_ok()) };
    tokio::join!(reconciling, listing);
}

async fn watch_pods(context: &Context) {
    let ours = watcher::Config::default().labels(&format!("{}={}", labels::MANAGED_BY, labels::MANAGER));
    let events = watcher(watched(&context.client, &context.config), ours).default_backoff();
    let apply = async |event| match event {
        Ok(event) => context.pods.apply(event).into_iter().for_each(|job| context.wake(job)),
        Err(error) => log_watch_error(error),
    };
    events.for_each(apply).await;
}

async fn run_brain(context: Arc<Context>) {
    let sees_the_cluster = context.config.namespace.is_none();
    context.brain.run(context.client.clone(), sees_the_cluster, |job| context.wake(job)).await;
}

async fn fail_orphaned_plans(context: &Context, existing: &Store<WatchedJob>) {
    loop {
        if let Err(error) = context.plans.fail_orphans(|job| existing.get(job).is_some()).await {
            tracing::warn!("{error}");
        }
        sleep(REFRESH).await;
    }
}

async fn poll_bad_nodes(context: &Context) {
    loop {
        sleep(bad_nodes::READ_INTERVAL).await;
        refresh_bad_nodes(context).await;
    }
}

async fn refresh_bad_nodes(context: &Context) {
    if let Err(error) = context.bad_nodes.refresh(&context.pods).await {
        tracing::warn!("{error}");
    }
}

/// A deleted job is not reconciled again, so its coordinator is dropped here.
async fn forget_deleted_jobs(context: &Context, existing: &Store<WatchedJob>) {
    let mut ticks = interval(REFRESH);
    loop {
        ticks.tick().await;
        // Lock first, so that a job which is registered meanwhile is not taken for a deleted one.
        let mut jobs = context.jobs.by_uid();
        let uids: HashSet<_> = existing.state().iter().filter_map(|job| job.uid()).collect();
        jobs.retain(|uid, _| uids.contains(uid));
        context.pods.retain(&uids);
        context.brain.retain(&uids);
    }
}

fn log_watch_error(error: impl Display) {
    tracing::warn!("cannot watch: {error}. Are the CRD and the operator's roles installed?");
}

/// The API for the namespaces that the operator is responsible for.
fn watched<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(client: &Client, config: &Config) -> Api<K> {
    config.namespace.as_ref().map_or_else(|| Api::all(client.clone()), |name| Api::namespaced(client.clone(), name))
}
