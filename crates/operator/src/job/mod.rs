//! The decisions for one job: which pods to make and end, what to tell its coordinator, and what its status says.

mod advice;
mod aftermath;
mod backoff;
mod claim;
mod fleet;
mod gauge;
mod placement;
mod plan;
mod requests;
mod servers;
mod size;
mod status;
mod steer;
mod storing;
#[cfg(test)]
mod tests;
mod timeline;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use flexor_api::{AvoidedNode, ConditionType, ElasticJob, ElasticJobStatus, Phase, Pool, ScalePlan, labels};
use flexor_brain::Lesson;
use flexor_rendezvous::{
    Activity, Coordinate, Coordinator, Host, Notice, ParameterServerCoordinator, PodName, Roster, Round, Route,
    Settings, TaskId, View,
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use self::{
    advice::Verdict,
    aftermath::Squeeze,
    backoff::Backoff,
    claim::Claimant,
    fleet::{Fleet, Limits},
    gauge::Gauge,
    servers::ServerSizer,
    status::Recorder,
};
pub use self::{
    claim::Grant,
    placement::{Surroundings, Topology},
    servers::is_for_the_brain,
    size::sized,
};
pub(crate) use self::{
    claim::{Claim, Latitude, PoolClaim, workload},
    size::{Mode, least_of},
};
use crate::pod::{NewPod, PodState, PodView, Trouble};

/// How often a job that has not ended is looked at, for its step count.
pub const REFRESH: Duration = Duration::from_secs(5);
/// A pod that was made and never seen is taken to have been deleted at once.
const UNSEEN_TIMEOUT: Duration = Duration::from_secs(30);
/// How many pods that are gone are remembered, for the incidents that name them.
const MOST_DEPARTED: usize = 32;
const REFUSAL_RETRY: Duration = Duration::from_secs(2);
/// How long the commands of a job that has ended get to exit by themselves.
const EXIT_WAIT: Duration = Duration::from_secs(5);

/// A job, with what its owner remembers of it. A new owner needs only its status.
#[derive(Debug)]
pub struct LiveJob {
    host: Host,
    status: ElasticJobStatus,
    surroundings: Surroundings,
    topology: Topology,
    departed: Vec<PodView>,
    /// Pods that were made, and that the cache does not show yet.
    unseen: Vec<(NewPod, Instant)>,
    /// Pods whose end has been dealt with.
    mourned: BTreeSet<PodName>,
    /// Launchers that were seen running the rest of their command, after the training that they took part in.
    finishing: BTreeSet<PodName>,
    /// Pods with a lower id were made before the last failure, and failing alike is no new failure.
    wave: u64,
    backoff: Backoff,
    squeeze: Squeeze,
    verdict: Verdict,
    trouble: Option<Trouble>,
    gauge: Gauge,
    claimant: Claimant,
    plan: Option<ScalePlan>,
    idle_settings: Vec<String>,
    /// Why checkpoints would be lost with the pods.
    path_problem: Option<String>,
    routes: BTreeMap<TaskId, Route>,
    sizer: ServerSizer,
}

/// The time, on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For status.
    pub wall: Timestamp,
    /// For all else.
    pub instant: Instant,
}

/// What the owner is to do.
#[derive(Debug, Default)]
pub struct Actions {
    /// Pods to make, from the job as [`sized`] has it.
    /// Report each with [`LiveJob::handle_created`] or [`LiveJob::handle_refusal`].
    pub create: Vec<NewPod>,
    /// Pods to delete.
    pub delete: Vec<PodName>,
    /// Pods to stop, keeping them for their logs.
    pub stop: Vec<PodName>,
    /// Places of a parameter-server job to give an address that lasts, and the pod that it is to lead to.
    /// Report each with [`LiveJob::handle_routed`].
    pub route: Vec<(TaskId, Option<PodName>)>,
    /// Nodes that every job is to avoid.
    pub ban: Vec<AvoidedNode>,
    /// Whether the job's time to live is over.
    pub delete_job: bool,
    /// What to tell the user.
    pub events: Vec<Event>,
    /// When to decide again, if nothing happens before.
    pub wake: Option<Duration>,
    /// What the job has found out, for the brain.
    pub(crate) lessons: Vec<Lesson>,
    /// What it wants of the brain.
    pub(crate) claim: Option<Claim>,
}

/// A transition.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// Whether it is bad news.
    pub warning: bool,
    /// Its kind.
    pub reason: &'static str,
    /// Its description.
    pub message: String,
    /// For a resumption: how long no step was taken.
    pub downtime: Option<Duration>,
}

impl Now {
    /// Reads the clocks.
    pub fn read() -> Self {
        Self { wall: Timestamp::now(), instant: Instant::now() }
    }
}

impl Actions {
    /// Whether `deadline` has come. If it has not, the owner is woken for it.
    fn is_due(&mut self, since: Option<&Time>, wait: Duration, now: Now) -> bool {
        let Some(since) = since else { return false };
        let left = wait.saturating_sub(Duration::try_from(now.wall.duration_since(since.0)).unwrap_or_default());
        self.wake_in(left);
        left.is_zero()
    }

    fn wake_in(&mut self, wait: Duration) {
        self.wake = self.wake.into_iter().chain(Some(wait).filter(|wait| !wait.is_zero())).min();
    }
}

impl LiveJob {
    /// Takes a job over, starting its coordinator on the current Tokio runtime.
    pub fn new(job: &ElasticJob, pods: &[PodView], now: Now) -> Self {
        let status = job.status.clone().unwrap_or_default();
        Self {
            host: Host::spawn_boxed(coordinator(job, &status, pods, now)),
            status,
            surroundings: Surroundings::default(),
            topology: Topology::default(),
            departed: Vec::new(),
            unseen: Vec::new(),
            mourned: BTreeSet::new(),
            finishing: BTreeSet::new(),
            wave: 0,
            backoff: Backoff::default(),
            squeeze: Squeeze::default(),
            verdict: Verdict::default(),
            trouble: None,
            gauge: Gauge::default(),
            claimant: Claimant::default(),
            plan: None,
            idle_settings: Vec::new(),
            path_problem: None,
            routes: BTreeMap::new(),
            sizer: ServerSizer::default(),
        }
    }

    /// Its coordinator.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Its status, as of the last decision.
    pub fn status(&self) -> &ElasticJobStatus {
        &self.status
    }

    /// Decides what to do about `job`, whose pods are `pods`.
    pub fn decide(&mut self, job: &ElasticJob, pods: &[PodView], now: Now) -> Actions {
        self.status.observed_generation = job.metadata.generation;
        let mut actions = Actions { events: self.retry(job, pods, now), ..Actions::default() };
        actions.events.extend(self.settle_sizes(job, pods, now));
        let sized = &sized(job, &self.status);
        self.take_stock(sized, pods, now);
        if !self.status.phase.is_finished() {
            self.steer(job, sized, pods, now, &mut actions);
            self.status.total_steps = job.spec.total_steps.or(self.gauge.total_steps()).or(self.status.total_steps);
            timeline::extend(&mut self.status, now.wall);
        }
        if self.status.phase.is_finished() {
            actions =
                Actions { events: actions.events, ban: actions.ban, lessons: actions.lessons, ..Actions::default() };
            self.wind_up(job, pods, now, &mut actions);
        }
        actions
    }

    /// Takes the brain's answer to the job's claim, or why there will be none.
    pub fn handle_grant(&mut self, grant: Result<Grant, String>) {
        self.claimant.handle_grant(grant);
    }

    /// Takes a plan that is not yet applied. The next decision applies or refuses it.
    pub fn handle_plan(&mut self, plan: ScalePlan) {
        self.plan = Some(plan);
    }

    /// Takes a sentence for each setting that the owner knows to have no effect.
    pub fn set_idle_settings(&mut self, notes: Vec<String>) {
        self.idle_settings = notes;
    }

    /// Takes the reason why checkpoints would be lost with the pods. A job that has had no round fails for it.
    pub fn set_path_problem(&mut self, problem: Option<String>) {
        self.path_problem = problem;
    }

    /// Follows a change of the cluster's nodes.
    pub fn set_surroundings(&mut self, surroundings: Surroundings) {
        self.surroundings = surroundings;
    }

    /// Follows a change of the label that `topologyKey` names.
    pub fn set_topology(&mut self, topology: Topology) {
        self.topology = topology;
    }

    /// Notes the last that was seen of pods that are gone.
    pub fn handle_departed(&mut self, pods: Vec<PodView>) {
        self.unseen.retain(|(new, _)| pods.iter().all(|pod| pod.name != new.name));
        self.departed.drain(..self.departed.len().saturating_sub(MOST_DEPARTED));
        self.departed.extend(pods);
    }

    /// Notes that a pod now exists.
    pub fn handle_created(&mut self, pod: NewPod, now: Now) {
        self.pass_over(&pod);
        self.unseen.push((pod, now.instant));
        self.trouble.take_if(|trouble| trouble.reason != "PodsFailing");
    }

    /// Notes that `place` has its address. Decide again soon, since its task waits for that.
    pub fn handle_routed(&mut self, place: TaskId, route: Route) {
        self.routes.insert(place, route);
        self.trouble.take_if(|trouble| trouble.reason == "ServiceRefused");
    }

    /// Notes that the name of `pod` is used up.
    pub fn pass_over(&mut self, pod: &NewPod) {
        self.status.next_pod_id = self.status.next_pod_id.max(pod.id + 1);
    }

    /// Notes that a pod or an address could not be made, and returns when to try again.
    pub fn handle_refusal(&mut self, trouble: Trouble, now: Now) -> Duration {
        if self.trouble.insert(trouble).reason != "ServiceRefused" {
            self.claimant.handle_refusal(&mut self.status);
        }
        self.backoff.wait(REFUSAL_RETRY, now.instant);
        REFUSAL_RETRY
    }

    /// Notes that [`Self::status`] is stored, and with it the rounds that it reserves.
    pub fn handle_stored(&self) {
        self.host.update(|coordinator| coordinator.set_reserved_rounds(Round(self.status.reserved_rounds)));
    }

    fn take_stock(&mut self, job: &ElasticJob, pods: &[PodView], now: Now) {
        let names: BTreeSet<_> = pods.iter().map(|pod| &pod.name).collect();
        self.unseen.retain(|(pod, made)| !names.contains(&pod.name) && now.instant < *made + UNSEEN_TIMEOUT);
        self.mourned.retain(|pod| names.contains(pod));

        let status = &mut self.status;
        status.next_pod_id = pods.iter().map(|pod| pod.id.saturating_add(1)).fold(status.next_pod_id, u64::max);
        let count =
            pods.iter().filter(|pod| pod.pool == "worker" && !pod.deleting && !pod.state.has_ended()).count() as u32;
        let spares = |pool: &Pool| count.clamp(pool.replicas, pool.pods()) - pool.replicas;
        status.replicas = count - job.spec.replica_specs.get("worker").map_or(0, spares);
        let name = job.metadata.name.as_deref().unwrap_or_default();
        status.selector = format!("{}={name},{}=worker", labels::JOB, labels::POOL);
    }

    /// Puts in force what the spec, a plan and the brain have last said, in that order of rank.
    fn settle_sizes(&mut self, job: &ElasticJob, pods: &[PodView], now: Now) -> Vec<Event> {
        let mut recorder = Recorder { status: &mut self.status, events: Vec::new(), now };
        let is_live = !recorder.status.phase.is_finished();
        if is_live {
            recorder.follow_the_spec(job, self.claimant.absence.is_none());
        }
        if is_live && job.spec.has_servers() {
            ServerSizer::start(&mut recorder, job);
        }
        if let Some(plan) = self.plan.take() {
            let size_constraints = self.host.update(|coordinator| {
                coordinator.set_settings(Settings::from(&job.spec));
                coordinator.size_constraints()
            });
            recorder.take_up(&plan, job, pods, &size_constraints);
        }
        if is_live && is_suspended(job) && !job.spec.has_servers() {
            self.claimant.suspend(recorder.status);
        } else if is_live {
            self.claimant.follow(&mut recorder, job);
        }
        recorder.events
    }

    /// Runs a failed job again if that is asked for, once its pods are going. A request at any other time is void.
    fn retry(&mut self, job: &ElasticJob, pods: &[PodView], now: Now) -> Vec<Event> {
        let Some(request) = requests::open_retry(job, &self.status) else { return Vec::new() };
        let has_failed = self.status.phase == Phase::Failed;
        if has_failed && pods.iter().any(|pod| !pod.deleting || pod.state == PodState::Succeeded) {
            return Vec::new();
        }
        self.status.last_retry = Some(request);
        if !has_failed {
            return Vec::new();
        }
        let mut recorder = Recorder { status: &mut self.status, events: Vec::new(), now };
        recorder.record_retry();
        self.host.replace(coordinator(job, recorder.status, pods, now));
        self.finishing.clear();
        self.routes.clear();
        self.backoff = Backoff::default();
        self.trouble = None;
        recorder.events
    }

    /// Frees what a job that has ended still holds, once its snapshots are stored.
    fn wind_up(&mut self, job: &ElasticJob, pods: &[PodView], now: Now, actions: &mut Actions) {
        self.host.update(|coordinator| coordinator.set_roster(Roster { halted: true, ..Roster::default() }));
        let (view, _, notices) = self.host.observe();
        let storing = storing::storing(job, pods, &view);
        let mut recorder = Recorder { status: &mut self.status, events: Vec::new(), now };
        if !storing.is_empty() || recorder.status.condition(ConditionType::Storing).is_some() {
            recorder.record_checkpoints(&view.checkpoints, None);
            for warning in notices.into_iter().filter(|notice| matches!(notice, Notice::Warning(..))) {
                recorder.record_notice(warning, None);
            }
        }
        recorder.record_storing(job, &storing, &view);
        actions.events.append(&mut recorder.events);

        let may_go = pods.iter().filter(|pod| !pod.deleting && (storing.is_empty() || !storing::is_needed(pod, &view)));
        if requests::open_retry(job, &self.status).is_some() {
            return actions.delete.extend(may_go.map(|pod| pod.name.clone()));
        }
        let ended = self.status.completion_time.as_ref();
        let is_exiting = matches!(view.activity, Activity::Failed(..));
        for pod in may_go.filter(|pod| pod.lingers) {
            match pod.state {
                // A pod may have called, and even trained, before its kubelet has said that it runs.
                PodState::Coming | PodState::Stuck(_) if !view.pods.contains_key(&pod.name) => {
                    actions.delete.push(pod.name.clone())
                }
                PodState::Coming | PodState::Running(_) if is_exiting && !actions.is_due(ended, EXIT_WAIT, now) => {}
                _ => actions.stop.push(pod.name.clone()),
            }
        }
        let time_to_live = job.spec.ttl_seconds_after_finished.map(|seconds| Duration::from_secs(seconds.into()));
        actions.delete_job = storing.is_empty() && time_to_live.is_some_and(|wait| actions.is_due(ended, wait, now));
    }
}

/// A coordinator that carries on from `status`.
fn coordinator(job: &ElasticJob, status: &ElasticJobStatus, pods: &[PodView], now: Now) -> Box<dyn Coordinate> {
    let job = &sized(job, status);
    let fleet = Fleet::sort(job, status, pods, &View::default(), Limits::default());
    let roster = fleet.roster(job, status, &Topology::default(), false);
    let settings = Settings::from(&job.spec);
    match job.spec.has_servers() {
        true => Box::new(ParameterServerCoordinator::new(settings, roster, status.into(), now.instant)),
        false => Box::new(Coordinator::with_roster(settings, roster, status.into(), now.instant)),
    }
}

fn is_suspended(job: &ElasticJob) -> bool {
    job.spec.suspend == Some(true) || job.metadata.deletion_timestamp.is_some()
}
