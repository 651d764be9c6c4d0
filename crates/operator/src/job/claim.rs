//! A job's dealings with the brain: what it claims, and what it makes of the answer.

use std::time::{Duration, Instant};

use flexor_api::{Chooser, ElasticJob, ElasticJobStatus, LeavingPod, Phase, quantity::Amounts};
use flexor_rendezvous::{PodName, SizeConstraints};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::json;

use super::{
    Now,
    fleet::Fleet,
    gauge::Gauge,
    placement::raised_memory,
    size::{Mode, allowance, charge, for_the_brain, least_of, opted_in},
    status::Recorder,
};
use crate::pod::{Demand, Reach, fingerprint};

/// After pods have been moved, none is for this long: the scheduler need not put them where the brain would.
const MOVE_PAUSE: Duration = Duration::from_secs(300);

/// What a job wants of the cluster. It has one if it has opted in, or if the scheduler leaves it short of its minimum.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    pub namespace: String,
    pub priority: i32,
    pub created: Timestamp,
    /// Whether its pods may hold work, so that it must keep them.
    pub has_started: bool,
    /// Whether the scheduler or the API server has turned one of its pods away.
    pub is_stuck: bool,
    /// How long it has trained at its size, or has been waiting to start.
    pub settled: Duration,
    pub pools: Vec<PoolClaim>,
    /// Present if the brain has a say in the size of its only pool.
    pub latitude: Option<Latitude>,
}

#[derive(Clone, Debug)]
pub(crate) struct PoolClaim {
    pub demand: Demand,
    pub accelerator: Option<String>,
    pub reach: Reach,
    pub least: u32,
    pub replicas: u32,
    /// The pods that count toward `replicas` and have a node, the most useful first.
    pub placed: Vec<(PodName, String)>,
    pub spares: Vec<PodName>,
}

#[derive(Clone, Debug)]
pub(crate) struct Latitude {
    pub mode: Mode,
    pub pool: String,
    pub asked: u32,
    pub most: u32,
    pub size_constraints: SizeConstraints,
    pub may_move: bool,
    pub workload: String,
    /// The resources that its template leaves out, until it has had a pod.
    pub left_out: Vec<&'static str>,
    pub step: u64,
    pub total_steps: Option<u64>,
    pub batch: Option<u64>,
    pub service: Duration,
}

/// The brain's answer to a claim.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Grant {
    /// The size for a job that has opted in.
    pub replicas: Option<u32>,
    /// Why that many, or why the job waits.
    pub reason: String,
    /// Whether it is to have no pods for now, since it cannot start and another job can with the room that they take.
    pub gives_way: bool,
    /// The pods that are not to stay.
    pub leaving: Vec<PodName>,
    /// The nodes for its new pods.
    pub nodes: Vec<String>,
    /// What its pods are to ask for, where the template says nothing.
    pub requests: Amounts,
}

#[derive(Debug, Default)]
pub(super) struct Claimant {
    /// Why there is no brain.
    pub absence: Option<String>,
    /// Why it has no pods, while it gives way.
    pub gives_way: Option<String>,
    pub nodes: Vec<String>,
    unread: Option<Grant>,
    is_stranded: bool,
    /// Whether its pods were refused with the requests that the brain filled in.
    is_overfilled: bool,
    moved: Option<Instant>,
}

/// What a claim is made from.
#[derive(Clone, Copy)]
pub(super) struct Facts<'a> {
    /// As the user wrote it.
    pub job: &'a ElasticJob,
    pub sized: &'a ElasticJob,
    pub status: &'a ElasticJobStatus,
    pub fleet: &'a Fleet<'a>,
    pub gauge: &'a Gauge,
    pub avoided: &'a [String],
    pub size_constraints: &'a SizeConstraints,
    pub has_started: bool,
    /// The latest failure to make or keep a pod.
    pub setback: Option<&'static str>,
    pub now: Now,
}

/// The key under which the brain remembers what it learns from `job`, if that has opted in.
pub(crate) fn workload(job: &ElasticJob) -> Option<String> {
    let ((_, pool, _), spec) = (opted_in(&job.spec)?, &job.spec);
    let main = pool.template.main_container();
    let work = spec
        .workload
        .as_ref()
        .map_or_else(|| json!([main["image"], pool.template.command(), main["env"]]), |it| json!(it));
    let hardware = json!([
        spec.accelerator(pool).map(|(kind, count)| (&kind.resource, count)),
        pool.device_type,
        pool.template.0["spec"]["nodeSelector"],
        main["resources"]["limits"]["cpu"],
    ]);
    let own = job.metadata.uid.as_ref().filter(|_| spec.optimize_mode.as_deref() == Some("single-job"));
    let parts = json!([job.metadata.namespace, own, work, hardware, pool.processes_per_pod, spec.strategy]);
    Some(fingerprint(&parts))
}

impl Claim {
    /// How many of its pods have a node.
    pub fn placed(&self) -> usize {
        self.pools.iter().map(|pool| pool.placed.len()).sum()
    }

    /// Whether its pods are there to stay.
    pub fn keeps_its_pods(&self) -> bool {
        self.has_started || self.is_whole()
    }

    /// Whether each pool has its minimum on nodes.
    pub fn is_whole(&self) -> bool {
        self.pools.iter().all(|pool| pool.placed.len() >= pool.least as usize)
    }
}

impl Claimant {
    pub fn handle_grant(&mut self, grant: Result<Grant, String>) {
        self.absence = grant.as_ref().err().cloned();
        self.unread = Some(grant.unwrap_or_default());
    }

    /// Puts the latest grant in force, as far as the job, which may have changed since its claim, allows.
    pub fn follow(&mut self, recorder: &mut Recorder<'_>, job: &ElasticJob) {
        let Some(grant) = self.unread.take() else { return };
        self.gives_way = (grant.gives_way && job.spec.queue.is_none()).then(|| grant.reason.clone());
        let Some(((name, pool, mode), replicas)) = opted_in(&job.spec).zip(grant.replicas) else { return };
        let (replicas, is_new) = (for_the_brain(pool, replicas), recorder.status.next_pod_id == 0);
        let is_planned = recorder.status.is_following_a_plan();
        let sizing = recorder.sizing(job, name);
        match (mode, sizing.chosen_by) {
            _ if is_planned => {}
            (_, Chooser::Scale | Chooser::ScalePlan) => {}
            (Mode::Advise, _) => {
                (sizing.advised_replicas, sizing.reason) = (Some(replicas), format!("advice: it {}", grant.reason))
            }
            (Mode::Size, _) => {
                if is_new && !self.is_overfilled {
                    sizing.filled_requests.extend(grant.requests);
                }
                if grant.leaving.len() as u32 > sizing.replicas.saturating_sub(replicas) {
                    self.moved = Some(recorder.now.instant);
                }
                // To Kueue, pods that prefer different nodes are of different kinds, and a group may have only eight.
                self.nodes = if job.spec.queue.is_none() { grant.nodes } else { Vec::new() };
                recorder.choose_size(job, name, replicas, Chooser::Brain, grant.reason);
                for name in grant.leaving.iter().map(PodName::to_string) {
                    if recorder.status.leaving_pods.iter().all(|leaving| leaving.name != name) {
                        let (since, resources) = (Time(recorder.now.wall), Amounts::new());
                        recorder.status.leaving_pods.push(LeavingPod { name, since, shuns_its_node: false, resources });
                    }
                }
            }
        }
    }

    /// Takes back the requests that were filled in. They may be above a default limit, which a LimitRange can set.
    pub fn handle_refusal(&mut self, status: &mut ElasticJobStatus) {
        for sizing in status.sizing.values_mut().filter(|it| !it.filled_requests.is_empty() && status.round == 0) {
            (sizing.filled_requests, self.is_overfilled) = (Amounts::new(), true);
        }
    }

    /// A job that is resumed is sized anew.
    pub fn suspend(&mut self, status: &mut ElasticJobStatus) {
        *self = Self { absence: self.absence.take(), ..Self::default() };
        for sizing in status.sizing.values_mut().filter(|sizing| sizing.chosen_by == Chooser::Brain) {
            (sizing.replicas, sizing.chosen_by) = (sizing.seen.replicas, Chooser::Spec);
        }
    }

    /// Whether the brain has yet to choose the job's first size.
    pub fn awaits_a_size(&self, job: &ElasticJob, status: &ElasticJobStatus) -> bool {
        let is_unsized = |name| status.sizing.get(name).is_some_and(|sizing| sizing.chosen_by == Chooser::Spec);
        self.absence.is_none()
            && !status.is_following_a_plan()
            && opted_in(&job.spec).is_some_and(|(name, _, mode)| mode == Mode::Size && is_unsized(name))
    }

    pub fn claim(&mut self, facts: Facts<'_>) -> Option<Claim> {
        let Facts { job, status, fleet, has_started, setback, now, .. } = facts;
        let lacks_room = setback == Some("QuotaExceeded") || fleet.lacks_room();
        let is_short = |name: &String| fleet.placed(name).count() < facts.least(name) as usize;
        let lacks_pods = status.phase != Phase::Running && job.spec.replica_specs.keys().any(is_short);
        self.is_stranded = (self.is_stranded || lacks_room) && lacks_pods && job.spec.queue.is_none();
        let opted_in = opted_in(&job.spec);
        if opted_in.is_none() && !self.is_stranded {
            self.gives_way = None;
            return None;
        }

        let pools = Vec::from_iter(job.spec.replica_specs.keys().map(|name| facts.pool(name)));
        let waited = status.start_time.as_ref().and_then(|it| now.wall.duration_since(it.0).try_into().ok());
        let is_free =
            |name| status.sizing.get(name).is_some_and(|it| matches!(it.chosen_by, Chooser::Spec | Chooser::Brain));
        let may_move =
            has_started && status.leaving_pods.is_empty() && self.moved.is_none_or(|it| it + MOVE_PAUSE <= now.instant);
        Some(Claim {
            namespace: job.metadata.namespace.clone().unwrap_or_default(),
            priority: job.spec.priority.unwrap_or(0),
            created: job.metadata.creation_timestamp.as_ref().map_or(now.wall, |time| time.0),
            has_started,
            is_stuck: lacks_room || fleet.is_unschedulable() || setback == Some("PodRefused"),
            settled: if has_started {
                facts.gauge.settled(pools[0].replicas, now.instant)
            } else {
                waited.unwrap_or_default()
            },
            pools,
            latitude: opted_in
                .filter(|(name, ..)| is_free(*name) && !status.is_following_a_plan())
                .and_then(|(name, _, mode)| facts.latitude(name, mode, may_move)),
        })
    }
}

impl Facts<'_> {
    /// The pods that a pool needs in order to train. Unless the brain sizes it, a launcher's --nnodes may lower that.
    fn least(&self, name: &str) -> u32 {
        let (pool, by_the_spec) = (&self.job.spec.replica_specs[name], least_of(self.job, self.sized, name));
        let is_sized = opted_in(&self.job.spec).is_some_and(|(.., mode)| mode == Mode::Size);
        if is_sized || pool.min_replicas.is_some() || pool.command_is_worker() {
            return by_the_spec;
        }
        // A pod that has a node will soon tell, and may be enough.
        let for_now = || if self.fleet.placed(name).next().is_some() { 1 } else { by_the_spec };
        self.size_constraints.least.get(name).copied().unwrap_or_else(for_now)
    }

    fn pool(&self, name: &str) -> PoolClaim {
        let pool = &self.sized.spec.replica_specs[name];
        let accelerator = self.job.spec.accelerator(pool).map(|(kind, _)| kind.resource.to_string());
        let mut demand = Demand::of_pod(&pool.template.0["spec"]);
        if let Some((raised, limit)) = raised_memory(self.sized, self.status, name).zip(pool.template.memory()) {
            demand.0.insert("memory".into(), demand.of("memory").saturating_add(raised - limit));
        }
        let mut placed = Vec::from_iter(self.fleet.placed(name).map(|(pod, node)| (pod.clone(), node.clone())));
        // A node that has died looks well for most of a minute.
        let silent = self.fleet.lost.iter().filter_map(|(pod, _)| pod.details.node.clone());
        let avoided = Vec::from_iter(silent.chain(self.avoided.iter().cloned()));
        let spares = placed.split_off(placed.len().min(pool.replicas as usize));
        PoolClaim {
            demand,
            reach: Reach::of_pod(&pool.template.0["spec"], accelerator.as_deref(), &avoided),
            accelerator,
            least: self.least(name),
            replicas: pool.replicas,
            placed,
            spares: spares.into_iter().map(|(pod, _)| pod).collect(),
        }
    }

    fn latitude(&self, name: &str, mode: Mode, may_move: bool) -> Option<Latitude> {
        let (spec, own, usage) = (&self.sized.spec, &self.job.spec.replica_specs[name], self.status.usage.as_ref());
        let pool = &spec.replica_specs[name];
        let mut charge = charge(spec, pool);
        charge.memory_bytes = raised_memory(self.sized, self.status, name).unwrap_or(charge.memory_bytes);
        let allowed = allowance(spec).holds(charge).saturating_sub(pool.spares.unwrap_or(0));
        let may_fill =
            |resource: &&str| self.status.next_pod_id == 0 && mode == Mode::Size && pool.template.leaves_out(resource);
        Some(Latitude {
            mode,
            pool: name.into(),
            asked: own.replicas,
            most: for_the_brain(own, allowed),
            size_constraints: SizeConstraints {
                processes: self.size_constraints.processes.or(spec.processes(pool)),
                ..self.size_constraints.clone()
            },
            may_move,
            workload: workload(self.sized)?,
            left_out: ["cpu", "memory"].into_iter().filter(may_fill).collect(),
            step: self.status.step,
            total_steps: spec.total_steps.or(self.gauge.total_steps()),
            batch: usage.and_then(|usage| usage.global_batch),
            service: Duration::from_secs(usage.map_or(0, |usage| usage.pod_seconds)),
        })
    }
}
