//! Autoscales a parameter-server job by its servers' CPU load, within the job's own limits.
//!
//! The rules are in [`flexor_brain::parameter_server`]. They do not look at what is free in the cluster.

use std::time::{Duration, Instant};

use flexor_api::{
    ElasticJob, ElasticJobStatus, LeavingPod, Role, SizeSource, Sizing,
    quantity::{self, Amount, Amounts},
};
use flexor_brain::{
    Resources,
    parameter_server::{self, Load, Recommendation, Server},
};
use flexor_rendezvous::{MAX_TASKS, PodName, ServerLoad};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    optimize_mode::{Mode, may_enlarge_servers, mode_for, mode_of},
    out_of_memory::raised_memory,
    resource_limits::{pod_cost, resource_limits},
    sizing::{self, clamp_for_brain},
    status::StatusRecorder,
};
use crate::{pod::PodView, sized_job::sized};

/// Load is averaged over this long.
const WINDOW: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct ServerAutoscaler {
    window: Option<Window>,
    /// The number of workers before they last grew, and the millicores that all servers used then.
    before_growth: Option<(u32, u64)>,
    /// Whether a larger server could not be scheduled. No other is tried after that.
    has_enlarging_failed: bool,
}

/// The start of the time over which load is being measured.
#[derive(Debug)]
struct Window {
    began: Instant,
    load: ServerLoad,
    /// The first window of a round is discarded, because it includes the tasks' start-up.
    is_first: bool,
}

/// Chooses the sizes and resource requests of a job that has had no pod yet.
pub fn choose_initial_sizes(recorder: &mut StatusRecorder, job: &ElasticJob) {
    let spec = &job.spec;
    let is_autoscaled = |pool: &str| mode_for(spec, pool) == Some(Mode::Size);
    let is_unsized = |(name, sizing): (&String, &Sizing)| sizing.chosen_by == SizeSource::Spec && is_autoscaled(name);
    if recorder.status.next_pod_id > 0 || !recorder.status.sizing.iter().any(is_unsized) {
        return;
    }
    let limits = resource_limits(spec);
    let others = spec.replica_specs.iter().filter(|(name, _)| !matches!(Role::of(name), Some(Role::Ps | Role::Worker)));
    let (servers, workers) = parameter_server::initial_counts(limits, others.map(|(_, pool)| pool.pods()).sum());
    let count = |role: Role, wanted: u32| match &spec.replica_specs[role.pool()] {
        pool if is_autoscaled(role.pool()) => clamp_for_brain(pool, wanted.max(pool.replicas)),
        pool => pool.replicas,
    };
    let counts = [(Role::Ps, count(Role::Ps, servers)), (Role::Worker, count(Role::Worker, workers))];
    let added: u32 = counts.iter().map(|(role, count)| count - spec.replica_specs[role.pool()].replicas).sum();
    let pods = added + spec.replica_specs.values().map(|pool| pool.pods()).sum::<u32>();

    let Resources { millicores, memory_bytes, .. } = parameter_server::initial_requests(limits, pods);
    let requests =
        [("cpu", Amount(format!("{millicores}m").into())), ("memory", Amount(quantity::of_bytes(memory_bytes)))];
    for (name, pool) in &spec.replica_specs {
        let left_out = requests.iter().filter(|(resource, _)| pool.template.leaves_out(resource));
        sizing::entry(recorder, job, name).filled_requests =
            left_out.map(|(resource, amount)| ((*resource).into(), amount.clone())).collect();
    }
    for (role, count) in counts.into_iter().filter(|(role, _)| is_autoscaled(role.pool())) {
        let sized = sized(job, &recorder.status);
        let pool = &sized.spec.replica_specs[role.pool()];
        let room = headroom(&sized, &recorder.status, &[]).holds(pod_cost(spec, pool));
        let count = count.min(pool.replicas.saturating_add(room));
        let reason = format!("starts at {count}, with room to grow");
        sizing::set_size(recorder, job, role.pool(), count, SizeSource::Brain, reason);
    }
}

impl ServerAutoscaler {
    /// At the end of each window, adds workers or enlarges a server if the load calls for it.
    /// `job` is as the user wrote it.
    pub fn observe(
        &mut self,
        recorder: &mut StatusRecorder,
        job: &ElasticJob,
        pods: &[PodView],
        load: Option<ServerLoad>,
    ) {
        let measured = self.measure(load, recorder.now.instant);
        let Some((mode, (workers, used))) = mode_of(&job.spec).zip(measured) else { return };
        let status = &mut recorder.status;
        let sized = sized(job, status);
        let worker = Role::Worker.pool();
        let Some(pool) = sized.spec.replica_specs.get(worker) else { return };
        if pool.replicas != workers || !status.leaving_pods.is_empty() || status.is_following_a_plan() {
            return;
        }
        let is_autoscaled = mode_for(&job.spec, worker).is_some();
        let servers = used.into_iter().map(|(name, used)| {
            let pod = pods.iter().find(|pod| pod.name == name)?;
            Some((pod, Server { used, allotted: pod.details.millicores? }))
        });
        let Some((server_pods, servers)) = servers.collect::<Option<(Vec<_>, Vec<_>)>>() else {
            if let Some(sizing) = status.sizing.get_mut(worker).filter(|_| is_autoscaled) {
                sizing.reason = format!("stays at {workers}, since the servers ask for no cpu to judge their load by");
            }
            return;
        };
        self.revert_failed_enlargements(status, &server_pods);

        let chooser = status.sizing.get(worker).map(|sizing| sizing.chosen_by);
        let may_grow = is_autoscaled && matches!(chooser, Some(SizeSource::Spec | SizeSource::Brain));
        let may_enlarge = may_enlarge_servers(&job.spec) && !self.has_enlarging_failed;
        let headroom = headroom(&sized, status, &server_pods);
        let maximum = workers.saturating_add(headroom.holds(pod_cost(&job.spec, pool))).min(MAX_TASKS);
        let recommendation = parameter_server::recommend(Load {
            servers: &servers,
            workers,
            max_workers: if may_grow { maximum.min(pool.max_replicas.unwrap_or(workers)) } else { workers },
            spare_millicores: if may_enlarge { headroom.millicores } else { 0 },
            before: self.before_growth,
        });
        match recommendation {
            Recommendation::Enlarge { server, millicores, .. } if mode == Mode::Size => {
                enlarge(recorder, job, server_pods[server], millicores, recommendation);
                self.before_growth = None;
            }
            Recommendation::Enlarge { .. } => {
                sizing::entry(recorder, job, Role::Ps.pool()).reason = format!("advice: it {recommendation}");
            }
            _ if !may_grow => {}
            Recommendation::Grow { workers: more, .. } => {
                resize_workers(recorder, job, mode, more, recommendation);
                self.before_growth = Some((workers, servers.iter().map(|server| server.used).sum()));
            }
            _ => resize_workers(recorder, job, mode, workers, recommendation),
        }
    }

    /// If a larger server never started, the old one stayed. Its next replacement must be of a size that can start.
    fn revert_failed_enlargements(&mut self, status: &mut ElasticJobStatus, servers: &[&PodView]) {
        let Some(sizing) = status.sizing.get_mut(Role::Ps.pool()) else { return };
        for server in servers {
            let actual = server.details.millicores.unwrap_or(0);
            let wanted = sizing.enlarged_millicores.get_mut(&server.index.to_string());
            if let Some(wanted) = wanted.filter(|wanted| **wanted > actual) {
                *wanted = actual;
                self.has_enlarging_failed = true;
                sizing.reason = "stays, since the cluster has had no place for a larger server".into();
            }
        }
    }

    /// If a window has just ended: the number of workers, and the millicores that each server used in it.
    fn measure(&mut self, load: Option<ServerLoad>, now: Instant) -> Option<(u32, Vec<(PodName, u64)>)> {
        let window = self.window.take();
        let load = load?;
        let Some(window) = window.filter(|window| window.load.round == load.round) else {
            self.window = Some(Window { began: now, load, is_first: true });
            return None;
        };
        if now < window.began + WINDOW {
            self.window = Some(window);
            return None;
        }
        let used = load.servers.iter().zip(&window.load.servers).map(|((pod, end), (_, start))| {
            (pod.clone(), (1000.0 * end.saturating_sub(*start).div_duration_f64(now - window.began)) as u64)
        });
        let measured = (load.workers, used.collect());
        self.window = Some(Window { began: now, load, is_first: false });
        (!window.is_first).then_some(measured)
    }
}

/// Has `server` replaced by a pod with so many `millicores`.
fn enlarge(recorder: &mut StatusRecorder, job: &ElasticJob, server: &PodView, millicores: u64, why: Recommendation) {
    let name = server.name.to_string();
    recorder.inform("ServerEnlarged", format!("pool ps {why}: pod {name}"));
    let sizing = sizing::entry(recorder, job, Role::Ps.pool());
    sizing.enlarged_millicores.insert(server.index.to_string(), millicores);
    sizing.reason = why.to_string();
    let since = Time(recorder.now.wall);
    recorder.status.leaving_pods.push(LeavingPod { name, since, needs_another_node: false, resources: Amounts::new() });
}

fn resize_workers(recorder: &mut StatusRecorder, job: &ElasticJob, mode: Mode, workers: u32, why: Recommendation) {
    let pool = Role::Worker.pool();
    match mode {
        Mode::Size => sizing::set_size(recorder, job, pool, workers, SizeSource::Brain, why.to_string()),
        Mode::Advise => {
            let sizing = sizing::entry(recorder, job, pool);
            sizing.advised_replicas = Some(workers);
            sizing.reason = format!("advice: it {why}");
        }
    }
}

/// What is left of the `resourceLimits` of a `sized` job. Some of its `servers` may have been enlarged.
fn headroom(sized: &ElasticJob, status: &ElasticJobStatus, servers: &[&PodView]) -> Resources {
    let mut left = resource_limits(&sized.spec);
    for (name, pool) in &sized.spec.replica_specs {
        let mut cost = pod_cost(&sized.spec, pool);
        cost.memory_bytes = raised_memory(sized, status, name).unwrap_or(cost.memory_bytes);
        left = (0..pool.pods()).fold(left, |left, _| left.less(cost));
        for server in servers.iter().filter(|pod| pod.pool == *name) {
            let millicores = server.details.millicores.unwrap_or(0).saturating_sub(cost.millicores);
            left = left.less(Resources { millicores, ..Resources::default() });
        }
    }
    left
}
