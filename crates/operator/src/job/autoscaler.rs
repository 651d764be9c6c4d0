//! A job's side of the brain: builds its request for resources, and applies the allocation that comes back.

use std::time::{Duration, Instant};

use flexor_api::{ElasticJob, ElasticJobStatus, LeavingPod, Phase, SizeSource, quantity::Amounts};
use flexor_rendezvous::{PodName, SizeConstraints};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    allocation::{Allocation, AllocationRequest, Elasticity, PoolRequest, workload},
    optimize_mode::{Mode, autoscaled_pool},
    out_of_memory::raised_memory,
    pass::Pass,
    pod_set::PodSet,
    resource_limits::{pod_cost, resource_limits},
    sizing::{self, clamp_for_brain},
    status::StatusRecorder,
    step_timer::StepTimer,
};
use crate::{
    pod::{NodeConstraints, ProblemKind, ResourceList},
    sized_job::min_pods,
};

/// The least time between two moves of a job's pods. The scheduler may not put them where the brain wants them.
const MOVE_COOLDOWN: Duration = Duration::from_secs(300);

#[derive(Debug, Default)]
pub struct Autoscaler {
    /// The nodes that the brain has chosen for the next new pods.
    pub preferred_nodes: Vec<String>,
    why_no_brain: Option<String>,
    yield_reason: Option<String>,
    /// The latest allocation, until a pass has applied it.
    pending: Option<Allocation>,
    /// Whether the job is below its minimum, and has found no room for a pod since it fell below.
    is_starved: bool,
    /// Whether pods were refused with the resource requests that the brain had filled in.
    were_requests_refused: bool,
    last_move: Option<Instant>,
}

/// What a request is built from.
#[derive(Clone, Copy)]
pub struct RequestInputs<'a> {
    pub pass: &'a Pass<'a>,
    pub status: &'a ElasticJobStatus,
    pub pod_set: &'a PodSet<'a>,
    pub step_timer: &'a StepTimer,
    pub avoided: &'a [String],
    pub size_constraints: &'a SizeConstraints,
    pub has_started: bool,
    /// The latest failure to create or keep a pod.
    pub problem: Option<ProblemKind>,
}

impl Autoscaler {
    pub fn handle_allocation(&mut self, allocation: Result<Allocation, String>) {
        self.why_no_brain = allocation.as_ref().err().cloned();
        self.pending = Some(allocation.unwrap_or_default());
    }

    /// Why the brain is unavailable, if it is.
    pub fn why_no_brain(&self) -> Option<&str> {
        self.why_no_brain.as_deref()
    }

    /// Why the job must have no pods, while it leaves their resources to another job.
    pub fn yield_reason(&self) -> Option<&str> {
        self.yield_reason.as_deref()
    }

    /// The job's pods may have been scheduled, and begun to train, since the brain told it to yield.
    pub fn stop_yielding_if(&mut self, has_started: bool) {
        self.yield_reason.take_if(|_| has_started);
    }

    /// Applies the latest allocation as far as the job allows. Its spec may have changed since it asked.
    pub fn apply_allocation(&mut self, recorder: &mut StatusRecorder, job: &ElasticJob) {
        let Some(allocation) = self.pending.take() else { return };
        self.yield_reason = (allocation.must_yield && job.spec.queue.is_none()).then(|| allocation.reason.clone());
        let Some(((name, pool, mode), replicas)) = autoscaled_pool(&job.spec).zip(allocation.replicas) else { return };
        let replicas = clamp_for_brain(pool, replicas);
        let has_had_pods = recorder.status.next_pod_id > 0;
        let is_planned = recorder.status.is_following_a_plan();
        let sizing = sizing::entry(recorder, job, name);
        if is_planned || matches!(sizing.chosen_by, SizeSource::Scale | SizeSource::ScalePlan) {
            return;
        }
        if mode == Mode::Advise {
            sizing.advised_replicas = Some(replicas);
            sizing.reason = format!("advice: it {}", allocation.reason);
            return;
        }

        if !has_had_pods && !self.were_requests_refused {
            sizing.filled_requests.extend(allocation.requests);
        }
        if allocation.leaving.len() as u32 > sizing.replicas.saturating_sub(replicas) {
            self.last_move = Some(recorder.now.instant);
        }
        // Kueue counts pods that prefer different nodes as different kinds, and allows only eight kinds in a group.
        self.preferred_nodes = if job.spec.queue.is_none() { allocation.nodes } else { Vec::new() };
        sizing::set_size(recorder, job, name, replicas, SizeSource::Brain, allocation.reason);
        for name in allocation.leaving.iter().map(PodName::to_string) {
            let leaving_pods = &mut recorder.status.leaving_pods;
            if leaving_pods.iter().all(|leaving| leaving.name != name) {
                let since = Time(recorder.now.wall);
                leaving_pods.push(LeavingPod { name, since, needs_another_node: false, resources: Amounts::new() });
            }
        }
    }

    /// Removes the resource requests that the brain filled in. They may exceed a default limit from a LimitRange.
    pub fn handle_pod_refused(&mut self, status: &mut ElasticJobStatus) {
        for sizing in status.sizing.values_mut().filter(|it| !it.filled_requests.is_empty() && status.round == 0) {
            sizing.filled_requests.clear();
            self.were_requests_refused = true;
        }
    }

    /// Forgets the brain's choices, so that the job is sized again when it is resumed.
    pub fn suspend(&mut self, status: &mut ElasticJobStatus) {
        *self = Self { why_no_brain: self.why_no_brain.take(), ..Self::default() };
        for sizing in status.sizing.values_mut().filter(|sizing| sizing.chosen_by == SizeSource::Brain) {
            sizing.replicas = sizing.seen.replicas;
            sizing.chosen_by = SizeSource::Spec;
        }
    }

    /// Whether the brain has yet to choose the job's first size.
    pub fn awaits_first_size(&self, job: &ElasticJob, status: &ElasticJobStatus) -> bool {
        let is_unsized = |name| status.sizing.get(name).is_some_and(|sizing| sizing.chosen_by == SizeSource::Spec);
        self.why_no_brain.is_none()
            && !status.is_following_a_plan()
            && autoscaled_pool(&job.spec).is_some_and(|(name, _, mode)| mode == Mode::Size && is_unsized(name))
    }

    /// The job's request, or `None` if it needs nothing from the brain.
    pub fn request(&mut self, inputs: RequestInputs<'_>) -> Option<AllocationRequest> {
        let RequestInputs { pass, status, pod_set, has_started, problem, .. } = inputs;
        let &Pass { original: job, now, .. } = pass;
        let lacks_room = problem == Some(ProblemKind::QuotaExceeded) || pod_set.lacks_room();
        let is_short = |name: &String| pod_set.placed(name).count() < inputs.min_pods(name) as usize;
        let lacks_pods = status.phase != Phase::Running && job.spec.replica_specs.keys().any(is_short);
        self.is_starved = (self.is_starved || lacks_room) && lacks_pods && job.spec.queue.is_none();
        let autoscaled = autoscaled_pool(&job.spec);
        if autoscaled.is_none() && !self.is_starved {
            self.yield_reason = None;
            return None;
        }

        let pools = Vec::from_iter(job.spec.replica_specs.keys().map(|name| inputs.pool(name)));
        let waited = status.start_time.as_ref().and_then(|it| now.wall.duration_since(it.0).try_into().ok());
        let is_left_to_the_brain = |name| {
            status.sizing.get(name).is_some_and(|it| matches!(it.chosen_by, SizeSource::Spec | SizeSource::Brain))
        };
        let may_move = has_started
            && status.leaving_pods.is_empty()
            && self.last_move.is_none_or(|last| last + MOVE_COOLDOWN <= now.instant);
        Some(AllocationRequest {
            namespace: job.metadata.namespace.clone().unwrap_or_default(),
            priority: job.spec.priority.unwrap_or(0),
            created: job.metadata.creation_timestamp.as_ref().map_or(now.wall, |time| time.0),
            has_started,
            is_stuck: lacks_room || pod_set.is_unschedulable() || problem == Some(ProblemKind::PodRefused),
            time_at_size: match has_started {
                true => inputs.step_timer.time_at_size(pools[0].replicas, now.instant),
                false => waited.unwrap_or_default(),
            },
            pools,
            elasticity: autoscaled
                .filter(|(name, ..)| is_left_to_the_brain(*name) && !status.is_following_a_plan())
                .and_then(|(name, _, mode)| inputs.elasticity(name, mode, may_move)),
        })
    }
}

impl RequestInputs<'_> {
    /// The pods that a pool needs in order to train. Unless the brain sizes it, a launcher's --nnodes may lower that.
    fn min_pods(&self, name: &str) -> u32 {
        let pool = &self.pass.original.spec.replica_specs[name];
        let by_the_spec = min_pods(self.pass.original, self.pass.job, name);
        let is_sized = autoscaled_pool(&self.pass.original.spec).is_some_and(|(.., mode)| mode == Mode::Size);
        if is_sized || pool.min_replicas.is_some() || pool.command_is_worker() {
            return by_the_spec;
        }
        // Once a pod is scheduled, its launcher will soon report its --nnodes. Until then, assume that one is enough.
        let for_now = || if self.pod_set.placed(name).next().is_some() { 1 } else { by_the_spec };
        self.size_constraints.min_pods.get(name).copied().unwrap_or_else(for_now)
    }

    fn pool(&self, name: &str) -> PoolRequest {
        let pool = &self.pass.job.spec.replica_specs[name];
        let accelerator = self.pass.original.spec.accelerator(pool).map(|(kind, _)| kind.resource.to_string());
        let mut demand = ResourceList::of_pod(&pool.template.0["spec"]);
        if let Some((raised, limit)) = raised_memory(self.pass.job, self.status, name).zip(pool.template.memory()) {
            demand.0.insert("memory".into(), demand.of("memory").saturating_add(raised - limit));
        }
        let mut placed = Vec::from_iter(self.pod_set.placed(name).map(|(pod, node)| (pod.clone(), node.clone())));
        // Kubernetes shows a dead node as ready for most of a minute, so also avoid the nodes of lost pods.
        let silent = self.pod_set.lost.iter().filter_map(|(pod, _)| pod.details.node.clone());
        let avoided = Vec::from_iter(silent.chain(self.avoided.iter().cloned()));
        let spares = placed.split_off(placed.len().min(pool.replicas as usize));
        PoolRequest {
            demand,
            node_constraints: NodeConstraints::of_pod(&pool.template.0["spec"], accelerator.as_deref(), &avoided),
            accelerator,
            min_pods: self.min_pods(name),
            replicas: pool.replicas,
            placed,
            spares: spares.into_iter().map(|(pod, _)| pod).collect(),
        }
    }

    fn elasticity(&self, name: &str, mode: Mode, may_move: bool) -> Option<Elasticity> {
        let spec = &self.pass.job.spec;
        let own = &self.pass.original.spec.replica_specs[name];
        let usage = self.status.usage.as_ref();
        let pool = &spec.replica_specs[name];
        let mut cost = pod_cost(spec, pool);
        cost.memory_bytes = raised_memory(self.pass.job, self.status, name).unwrap_or(cost.memory_bytes);
        let allowed = resource_limits(spec).holds(cost).saturating_sub(pool.spares.unwrap_or(0));
        let may_fill =
            |resource: &&str| self.status.next_pod_id == 0 && mode == Mode::Size && pool.template.leaves_out(resource);
        Some(Elasticity {
            mode,
            pool: name.into(),
            spec_replicas: own.replicas,
            maximum: clamp_for_brain(own, allowed),
            size_constraints: SizeConstraints {
                processes: self.size_constraints.processes.or(spec.processes(pool)),
                ..self.size_constraints.clone()
            },
            may_move,
            workload: workload(self.pass.job)?,
            left_out: ["cpu", "memory"].into_iter().filter(may_fill).collect(),
            step: self.status.step,
            total_steps: spec.total_steps.or(self.step_timer.total_steps()),
            batch: usage.and_then(|usage| usage.global_batch),
            service: Duration::from_secs(usage.map_or(0, |usage| usage.pod_seconds)),
        })
    }
}
