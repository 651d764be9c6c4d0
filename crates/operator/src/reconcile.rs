//! Carries out a job's decisions against the API server.

use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use flexor_api::{AvoidedNode, ElasticJob, ElasticJobStatus, labels};
use flexor_rendezvous::{PodName, TaskId};
use futures::{StreamExt, TryFutureExt, TryStreamExt, channel::mpsc::UnboundedSender, stream};
use k8s_openapi::{
    api::{
        core::v1::{ObjectReference, Pod, Secret},
        events,
        networking::v1::NetworkPolicy,
    },
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ObjectMeta, Patch, PatchParams, Preconditions},
    core::DeserializeGuard,
    runtime::{controller::Action, reflector::ObjectRef},
};
use serde_json::{Value, json};
use tokio::{sync::Semaphore, task::JoinSet};

use crate::{
    Error, authority,
    brain::Board,
    directory::{Entry, Jobs},
    job::{Event, LiveJob, Now, REFRESH, sized},
    metrics::{self, Sample},
    nodes::BadNodes,
    plans::Plans,
    pod::{self, AgentImage, Index, NewPod, PodView, Trouble},
    services, takeover,
    topology::Labels,
};

/// One job that cannot be read must not fail the watch of all.
pub type Guarded = DeserializeGuard<ElasticJob>;

/// How many of one job's requests are in flight at once.
const PARALLEL_REQUESTS: usize = 16;
/// How many jobs are reconciled at once, and how many pods are being made. Each request takes a connection.
pub const CONCURRENCY: u16 = 64;
/// The most pods that one pass makes, so that a large job's status does not wait for all of them.
const BATCH: usize = 256;
/// The API server's limit on an event's note.
const MAX_NOTE_BYTES: usize = 1024;

pub struct Context {
    pub client: Client,
    pub pods: Index,
    pub nodes: BadNodes,
    pub labels: Labels,
    pub board: Board,
    pub plans: Plans,
    pub creations: Semaphore,
    /// Whether each job gets a NetworkPolicy.
    pub isolates: bool,
    pub jobs: Arc<Jobs>,
    pub agent: AgentImage,
    /// The Service's address, which agents call.
    pub address: SocketAddr,
    pub instance: String,
    /// Asks for a reconciliation.
    pub wake: UnboundedSender<ObjectRef<Guarded>>,
}

/// A job, and what has been written for it.
#[derive(Debug)]
pub struct Tracked {
    live: LiveJob,
    stored: (Option<ElasticJobStatus>, Instant),
    unsent: Vec<Event>,
    unbanned: Vec<AvoidedNode>,
    has_credentials: bool,
    has_no_services: bool,
    was_refused: bool,
    failures: u32,
    _waker: JoinSet<()>,
}

pub async fn reconcile(job: Arc<Guarded>, context: Arc<Context>) -> Result<Action, Error> {
    let readable = job.0.clone().map_err(|error| error.to_string()).and_then(|mut job| {
        let idle_settings = job.spec.translate();
        job.spec.contradiction().map_or(Ok((job, idle_settings)), Err)
    });
    let (ref mut job, idle_settings) = match readable {
        Ok(readable) => readable,
        Err(why) => {
            let message = format!("the operator cannot run this job, and leaves it alone: {why}");
            let event = Event { warning: true, reason: "Unreadable", message, downtime: None };
            context.publish(&job.object_ref(&()), &event).await;
            return Ok(Action::await_change());
        }
    };
    if takeover::is_inherited(job)
        && !takeover::settle(&context.client, job).await.map_err(Error::api("take a job over from DLRover"))?
    {
        return Ok(Action::requeue(REFRESH));
    }
    let (pods, departed) = context.pods.take(&job.uid().unwrap_or_default());
    let tracked = context.track(job, &pods);
    let mut tracked = tracked.lock().await;
    tracked.live.handle_departed(departed);
    tracked.live.set_idle_settings(idle_settings);
    tracked.live.set_path_problem(job.spec.checkpoint_path_problem().map(|problem| problem.to_string()));
    tracked.live.set_surroundings(context.nodes.surroundings());
    if let Some(key) = job.spec.topology_key.as_deref().filter(|_| !tracked.live.status().phase.is_finished())
        && let Some(topology) = context.labels.topology(key, &pods).await
    {
        tracked.live.set_topology(topology);
    }

    if let Some(grant) = context.board.take(&job.uid().unwrap_or_default()) {
        tracked.live.handle_grant(grant);
    }
    if let Some(plan) = context.plans.next(job, tracked.live.status().scale_plan.as_ref()) {
        tracked.live.handle_plan(plan);
    }

    let began = Instant::now();
    let result = context.apply(job, &mut tracked, &pods).await;
    metrics::record_reconcile(result.is_ok(), began.elapsed());
    tracked.failures = if result.is_ok() { 0 } else { tracked.failures + 1 };
    let wake = result.unwrap_or_else(|error| {
        tracing::warn!(job = job.name_any(), namespace = job.namespace(), "{error}");
        Some(Duration::from_millis(125 << tracked.failures.min(7)))
    });
    Ok(wake.map_or_else(Action::await_change, Action::requeue))
}

impl Context {
    async fn apply(
        &self,
        job: &ElasticJob,
        tracked: &mut Tracked,
        pods: &[PodView],
    ) -> Result<Option<Duration>, Error> {
        let mut actions = tracked.live.decide(job, pods, Now::read());
        tracked.unsent.append(&mut actions.events);
        tracked.unbanned.append(&mut actions.ban);
        if let Some(entry) = self.jobs.by_uid().get_mut(&job.uid().unwrap_or_default()) {
            entry.sample = Sample::of(job, tracked.live.status());
        }

        let sized = sized(job, tracked.live.status());
        self.board.post(&sized, actions.claim, actions.lessons);

        let retry = self.create_pods((job, &sized), tracked, actions.create).await;
        let retry = retry.into_iter().chain(self.route(job, tracked, actions.route, pods).await).min();
        // Before any pod goes: a failed pod is the only record of its failure until status has it.
        self.store_status(job, tracked).await?;
        for event in std::mem::take(&mut tracked.unsent) {
            self.publish(&job.object_ref(&()), &event).await;
        }

        let (api, pods): (Api<Pod>, HashMap<_, _>) = (self.api(job), pods.iter().map(|pod| (&pod.name, pod)).collect());
        let ends = actions.delete.iter().map(|name| (name, false)).chain(actions.stop.iter().map(|name| (name, true)));
        let ends: Vec<_> = ends.map(|(name, keep)| end_pod(&api, pods[name], keep)).collect();
        stream::iter(ends).buffer_unordered(PARALLEL_REQUESTS).try_collect::<()>().await?;
        if actions.delete_job {
            let api: Api<ElasticJob> = self.api(job);
            or_gone(api.delete(&job.name_any(), &exactly(job.uid())).await).map_err(Error::api("delete the job"))?;
        }
        tracked.has_no_services &= tracked.live.status().phase.is_finished();
        if job.spec.has_servers() && tracked.live.status().phase.is_finished() && !tracked.has_no_services {
            services::release(&self.api(job), job).await.map_err(Error::api("delete the job's Services"))?;
            tracked.has_no_services = true;
        }
        while let Some(node) = tracked.unbanned.last() {
            self.nodes.ban(node).await?;
            tracked.unbanned.pop();
        }
        self.plans.report(job, tracked.live.status().scale_plan.as_ref()).await?;
        Ok(actions.wake.into_iter().chain(retry).min())
    }

    /// Returns when to come back, if some are left to make.
    async fn create_pods(
        &self,
        (job, sized): (&ElasticJob, &ElasticJob),
        tracked: &mut Tracked,
        mut pods: Vec<NewPod>,
    ) -> Option<Duration> {
        let is_live = !tracked.live.status().phase.is_finished();
        let mut refusal = None;
        if !pods.is_empty() || (is_live && !tracked.has_credentials) {
            let preparations = self.store_credentials(job).and_then(|()| self.isolate(job));
            refusal = preparations.and_then(|()| self.store_pod_group(job, sized)).await.err();
            tracked.has_credentials = refusal.is_none();
        }

        // After a refusal one pod tries first, since a quota that refused one will refuse all.
        let (wanted, batch) = (pods.len(), if tracked.was_refused { 1 } else { BATCH });
        pods.truncate(if refusal.is_some() { 0 } else { batch });
        let mut unfinished = pods.len() < wanted;
        let status = tracked.live.status().clone();
        let mut creations = stream::iter(pods)
            .map(|pod| self.create_pod((job, sized), &status, pod))
            .buffer_unordered(PARALLEL_REQUESTS);
        while let Some((pod, result)) = creations.next().await {
            match result {
                Ok(()) => tracked.live.handle_created(pod, Now::read()),
                // It belongs to an earlier job of the same name, or was made by a request that seemed to fail.
                Err(kube::Error::Api(status)) if status.is_already_exists() => {
                    tracked.live.pass_over(&pod);
                    unfinished = true;
                }
                Err(error) => refusal = Some(error),
            }
        }
        if wanted > 0 {
            tracked.was_refused = refusal.is_some();
        }
        match refusal {
            Some(error) => Some(tracked.live.handle_refusal(explain(error), Now::read())),
            None => unfinished.then_some(Duration::from_millis(50)),
        }
    }

    /// Returns when to come back, if there was anything to do.
    async fn route(
        &self,
        job: &ElasticJob,
        tracked: &mut Tracked,
        places: Vec<(TaskId, Option<PodName>)>,
        pods: &[PodView],
    ) -> Option<Duration> {
        let (api, mut wake) = (&self.api(job), None);
        let route = |(place, name): (TaskId, Option<PodName>)| async move {
            (place, services::route(api, job, place, pods.iter().find(|pod| Some(&pod.name) == name.as_ref())).await)
        };
        let mut routes = stream::iter(places).map(route).buffer_unordered(PARALLEL_REQUESTS);
        while let Some((place, result)) = routes.next().await {
            match result {
                Ok(route) => tracked.live.handle_routed(place, route),
                Err(trouble) => return Some(tracked.live.handle_refusal(trouble, Now::read())),
            }
            wake = Some(Duration::from_millis(10));
        }
        wake
    }

    async fn create_pod(
        &self,
        (job, sized): (&ElasticJob, &ElasticJob),
        status: &ElasticJobStatus,
        new: NewPod,
    ) -> (NewPod, kube::Result<()>) {
        let _turn = self.creations.acquire().await;
        let mut pod = pod::build(sized, &sized.spec.replica_specs[&new.pool], &new, &self.agent);
        pod::enqueue(&mut pod, (job, sized), status, &new);
        // Strict, so that a field that is newer than this cluster is refused and not dropped.
        let url = format!("{}?fieldValidation=Strict", Pod::url_path(&(), job.namespace().as_deref()));
        let request = http::Request::post(url).header(http::header::CONTENT_TYPE, "application/json");
        let result = match request.body(pod.to_string().into_bytes()) {
            Ok(request) => self.client.request::<Value>(request).await.map(drop),
            Err(error) => Err(kube::Error::HttpError(error)),
        };
        (new, result)
    }

    async fn store_credentials(&self, job: &ElasticJob) -> kube::Result<()> {
        let authority = &self.jobs.authority;
        let fields = [
            ("address", self.address.to_string()),
            ("token", authority.token(&job.uid().unwrap_or_default())),
            ("ca.crt", authority.certificate.clone()),
        ];
        let mut secret = authority::secret(pod::secret_name(job), fields);
        secret.owner_references_mut().extend(pod::owner_reference(job));
        let api: Api<Secret> = self.api(job);
        // Replace first: under a quota on Secrets, creating one that exists fails as a breach of the quota.
        match api.replace(&secret.name_any(), &Default::default(), &secret).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => api.create(&Default::default(), &secret).await,
            result => result,
        }
        .map(drop)
    }

    /// Lets only the job's own pods connect to its pods. PyTorch's store and collectives ask for no token.
    async fn isolate(&self, job: &ElasticJob) -> kube::Result<()> {
        if !self.isolates {
            return Ok(());
        }
        let own = json!({"podSelector": {"matchLabels": {labels::JOB: job.name_any()}}});
        let policy = json!({
            "metadata": {"name": pod::secret_name(job), "ownerReferences": [pod::owner_reference(job)]},
            "spec": {"podSelector": own["podSelector"], "policyTypes": ["Ingress"], "ingress": [{"from": [own]}]},
        });
        let policy: NetworkPolicy = serde_json::from_value(policy).map_err(kube::Error::SerdeError)?;
        match self.api(job).create(&Default::default(), &policy).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            result => result.map(drop),
        }
    }

    async fn store_pod_group(&self, job: &ElasticJob, sized: &ElasticJob) -> kube::Result<()> {
        let Some(group) = pod::pod_group(job, sized) else { return Ok(()) };
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("scheduling.volcano.sh", "v1beta1", "PodGroup"));
        let api =
            Api::<DynamicObject>::namespaced_with(self.client.clone(), &job.namespace().unwrap_or_default(), &kind);
        let options = PatchParams::apply(labels::MANAGER).force();
        match api.patch(&pod::secret_name(job), &options, &Patch::Apply(group)).await {
            Err(kube::Error::Api(mut status)) if status.code == 404 => {
                status.message = "the cluster has no PodGroups: install Volcano, or remove spec.queue".into();
                Err(kube::Error::Api(status))
            }
            result => result.map(drop),
        }
    }

    /// Writes status if it has changed, but for nothing more than new steps no more often than [`REFRESH`].
    async fn store_status(&self, job: &ElasticJob, tracked: &mut Tracked) -> Result<(), Error> {
        let (status, (stored, at)) = (tracked.live.status(), &tracked.stored);
        let is_known = stored.as_ref().is_some_and(|stored| {
            let but_for_steps = ElasticJobStatus { step: stored.step, goodput: stored.goodput, ..status.clone() };
            stored == status || (*stored == but_for_steps && at.elapsed() < REFRESH / 2)
        });
        if !is_known {
            let patch = json!([
                {"op": "test", "path": "/metadata/uid", "value": job.uid()},
                {"op": "add", "path": "/status", "value": status},
            ]);
            let patch = Patch::Json::<()>(serde_json::from_value(patch).expect("it is a JSON patch"));
            let api: Api<ElasticJob> = self.api(job);
            api.patch_status(&job.name_any(), &Default::default(), &patch).await.map_err(Error::api("write status"))?;
            tracked.stored = (Some(status.clone()), Instant::now());
            tracked.live.handle_stored();
        }
        Ok(())
    }

    /// An event that cannot be written is not worth a retry: status holds what matters.
    async fn publish(&self, job: &ObjectReference, event: &Event) {
        metrics::record_event(event);
        tracing::info!(job = job.name, namespace = job.namespace, reason = event.reason, "{}", event.message);
        let object = events::v1::Event {
            metadata: ObjectMeta {
                generate_name: job.name.as_ref().map(|name| format!("{name}-")),
                ..Default::default()
            },
            event_time: Some(MicroTime(jiff::Timestamp::now())),
            type_: Some(if event.warning { "Warning" } else { "Normal" }.into()),
            action: Some("Reconcile".into()),
            reason: Some(event.reason.into()),
            note: Some(abridged(&event.message)),
            regarding: Some(job.clone()),
            reporting_controller: Some("elastic.iml.github.io/flexor".into()),
            reporting_instance: Some(self.instance.clone()),
            ..Default::default()
        };
        let api = Api::namespaced(self.client.clone(), job.namespace.as_deref().unwrap_or_default());
        if let Err(error) = api.create(&Default::default(), &object).await {
            tracing::debug!("cannot write an event: {error}");
        }
    }

    fn track(&self, job: &ElasticJob, pods: &[PodView]) -> Arc<tokio::sync::Mutex<Tracked>> {
        let take_over = || {
            let live = LiveJob::new(job, pods, Now::read());
            let (host, mut news, wake) = (live.host().clone(), live.host().news(), self.wake.clone());
            let reference = ObjectRef::new(&job.name_any()).within(&job.namespace().unwrap_or_default());
            let mut waker = JoinSet::new();
            waker.spawn(async move {
                while news.changed().await.is_ok() && wake.unbounded_send(reference.clone()).is_ok() {}
            });

            let (sample, stored, unsent) =
                (Sample::of(job, live.status()), (job.status.clone(), Instant::now()), Vec::new());
            let tracked = Tracked {
                live,
                stored,
                unsent,
                unbanned: Vec::new(),
                has_credentials: false,
                has_no_services: false,
                was_refused: false,
                failures: 0,
                _waker: waker,
            };
            Entry { host, sample, tracked: Arc::new(tracked.into()) }
        };
        self.jobs.by_uid().entry(job.uid().unwrap_or_default()).or_insert_with(take_over).tracked.clone()
    }

    fn api<K: Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>>(
        &self,
        job: &ElasticJob,
    ) -> Api<K> {
        Api::namespaced(self.client.clone(), job.metadata.namespace.as_deref().unwrap_or_default())
    }
}

/// Has the kubelet stop a pod by a deadline that has passed, which keeps its logs.
pub async fn stop_pod(api: &Api<Pod>, name: &str, uid: Option<String>) -> kube::Result<()> {
    let patch = json!({"metadata": {"uid": uid}, "spec": {"activeDeadlineSeconds": 1}});
    or_gone(api.patch(name, &Default::default(), &Patch::Merge(patch)).await)
}

async fn end_pod(api: &Api<Pod>, pod: &PodView, keep: bool) -> Result<(), Error> {
    let (name, uid) = (pod.name.as_str(), pod.details.uid.clone());
    let result = if keep { stop_pod(api, name, uid).await } else { or_gone(api.delete(name, &exactly(uid)).await) };
    result.map_err(Error::api("end a pod"))
}

/// Deletes this very object, and not a newer one of its name.
fn exactly(uid: Option<String>) -> DeleteParams {
    DeleteParams::background().preconditions(Preconditions { uid, resource_version: None })
}

fn or_gone<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
        result => result.map(drop),
    }
}

fn explain(error: kube::Error) -> Trouble {
    match error {
        kube::Error::Api(status) if status.message.contains("quota") => Trouble {
            reason: "QuotaExceeded",
            message: format!("the namespace's ResourceQuota refuses another: {}", status.message),
        },
        kube::Error::Api(status) => {
            Trouble { reason: "PodRefused", message: format!("Kubernetes refuses another: {}", status.message) }
        }
        error => Trouble { reason: "PodRefused", message: format!("the API server cannot be reached: {error}") },
    }
}

/// Keeps both ends of a long message: a traceback's news is in its last line.
fn abridged(message: &str) -> String {
    if message.len() <= MAX_NOTE_BYTES {
        return message.into();
    }
    let (head, tail) = (message.floor_char_boundary(256), message.ceil_char_boundary(message.len() - 760));
    format!("{}\n...\n{}", &message[..head], &message[tail..])
}
