//! Sizes a parameter-server job by the brain's rules. It keeps to the job's own limits, and makes no claim.

use std::time::{Duration, Instant};

use flexor_api::{
    Chooser, ElasticJob, ElasticJobSpec, ElasticJobStatus, LeavingPod, Role, Sizing,
    quantity::{self, Amount, Amounts},
};
use flexor_brain::{
    Resources,
    servers::{self, Advice, Reading, Server},
};
use flexor_rendezvous::{MAX_TASKS, PodName, ServerLoad};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    placement::raised_memory,
    size::{Mode, allowance, charge, for_the_brain, mode_for, mode_of, sized},
    status::Recorder,
};
use crate::pod::PodView;

/// A reading takes this long. The first of each round is dropped, since it holds the tasks' start.
const WINDOW: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct ServerSizer {
    /// The start of the window, and whether it is the first.
    window: Option<(Instant, ServerLoad, bool)>,
    /// The workers before they last grew, and the servers' millicores then.
    before: Option<(u32, u64)>,
    /// Whether a larger server has found no place.
    is_cramped: bool,
}

impl ServerSizer {
    /// Chooses the sizes and requests of a job that has had no pod, and leaves them to the brain.
    pub fn start(recorder: &mut Recorder<'_>, job: &ElasticJob) {
        let spec = &job.spec;
        let is_unsized =
            |(name, it): (&String, &Sizing)| it.chosen_by == Chooser::Spec && mode_for(spec, name) == Some(Mode::Size);
        if recorder.status.next_pod_id > 0 || !recorder.status.sizing.iter().any(is_unsized) {
            return;
        }
        let others =
            spec.replica_specs.iter().filter(|(name, _)| !matches!(Role::of(name), Some(Role::Ps | Role::Worker)));
        let (servers, workers) = servers::first_counts(allowance(spec), others.map(|(_, pool)| pool.pods()).sum());
        let count = |role: Role, wish: u32| match &spec.replica_specs[role.pool()] {
            pool if mode_for(spec, role.pool()) == Some(Mode::Size) => for_the_brain(pool, wish.max(pool.replicas)),
            pool => pool.replicas,
        };
        let counts = [(Role::Ps, count(Role::Ps, servers)), (Role::Worker, count(Role::Worker, workers))];
        let more: u32 = counts.iter().map(|(role, count)| count - spec.replica_specs[role.pool()].replicas).sum();
        let pods = more + spec.replica_specs.values().map(|pool| pool.pods()).sum::<u32>();

        let requests = servers::first_requests(allowance(spec), pods);
        let requests =
            [("cpu", cores(requests.millicores)), ("memory", Amount(quantity::of_bytes(requests.memory_bytes)))];
        for (name, pool) in &spec.replica_specs {
            let left_out = requests.iter().filter(|(resource, _)| pool.template.leaves_out(resource));
            recorder.sizing(job, name).filled_requests =
                left_out.map(|(it, amount)| ((*it).into(), amount.clone())).collect();
        }
        for (role, count) in counts.into_iter().filter(|(role, _)| mode_for(spec, role.pool()) == Some(Mode::Size)) {
            let job_now = sized(job, recorder.status);
            let pool = &job_now.spec.replica_specs[role.pool()];
            let count =
                count.min(pool.replicas.saturating_add(room(&job_now, recorder, &[]).holds(charge(spec, pool))));
            recorder.choose_size(
                job,
                role.pool(),
                count,
                Chooser::Brain,
                format!("starts at {count}, with room to grow"),
            );
        }
    }

    /// Takes a reading if one is due, and acts on it. `job` is the user's own.
    pub fn watch(&mut self, recorder: &mut Recorder<'_>, job: &ElasticJob, pods: &[PodView], load: Option<ServerLoad>) {
        let (Some(mode), Some((workers, used))) = (mode_of(&job.spec), self.read(load, recorder.now.instant)) else {
            return;
        };
        let (job_now, worker) = (sized(job, recorder.status).into_owned(), Role::Worker.pool());
        let is_settled = recorder.status.leaving_pods.is_empty() && !recorder.status.is_following_a_plan();
        let Some(pool) = job_now.spec.replica_specs.get(worker).filter(|pool| is_settled && pool.replicas == workers)
        else {
            return;
        };
        let servers = used.into_iter().map(|(name, used)| {
            let pod = pods.iter().find(|pod| pod.name == name)?;
            Some((pod, Server { used, allotted: pod.details.millicores? }))
        });
        let Some((pods_of_servers, servers)) = servers.collect::<Option<(Vec<_>, Vec<_>)>>() else {
            if let Some(sizing) =
                recorder.status.sizing.get_mut(worker).filter(|_| mode_for(&job.spec, worker).is_some())
            {
                sizing.reason = format!("stays at {workers}, since the servers ask for no cpu to judge their load by");
            }
            return;
        };
        self.forget_what_never_came(recorder.status, &pods_of_servers);

        let chooser = recorder.status.sizing.get(worker).map(|sizing| sizing.chosen_by);
        let may_grow = mode_for(&job.spec, worker).is_some() && matches!(chooser, Some(Chooser::Spec | Chooser::Brain));
        let room = room(&job_now, recorder, &pods_of_servers);
        let most = workers.saturating_add(room.holds(charge(&job.spec, pool))).min(MAX_TASKS);
        let most_workers = if may_grow { most.min(pool.max_replicas.unwrap_or(workers)) } else { workers };
        let spare_millicores = if may_enlarge(&job.spec) && !self.is_cramped { room.millicores } else { 0 };
        let before = self.before;
        match servers::advise(Reading { servers: &servers, workers, most_workers, spare_millicores, before }) {
            advice @ Advice::Enlarge { server, millicores, .. } if mode == Mode::Size => {
                let (name, since) = (pods_of_servers[server].name.to_string(), Time(recorder.now.wall));
                recorder.event(false, "ServerEnlarged", format!("pool ps {advice}: pod {name}"));
                let sizing = recorder.sizing(job, Role::Ps.pool());
                sizing.enlarged_millicores.insert(pods_of_servers[server].index.to_string(), millicores);
                sizing.reason = advice.to_string();
                recorder.status.leaving_pods.push(LeavingPod {
                    name,
                    since,
                    shuns_its_node: false,
                    resources: Amounts::new(),
                });
                self.before = None;
            }
            advice @ Advice::Enlarge { .. } => {
                recorder.sizing(job, Role::Ps.pool()).reason = format!("advice: it {advice}")
            }
            _ if !may_grow => {}
            advice => {
                let more = if let Advice::Grow { workers, .. } = advice { workers } else { workers };
                if mode == Mode::Advise {
                    let sizing = recorder.sizing(job, worker);
                    (sizing.advised_replicas, sizing.reason) = (Some(more), format!("advice: it {advice}"));
                } else {
                    recorder.choose_size(job, worker, more, Chooser::Brain, advice.to_string());
                }
                if more > workers {
                    self.before = Some((workers, servers.iter().map(|server| server.used).sum()));
                }
            }
        }
    }

    /// A move that was called off has left the old server, and its next replacement must not be one that cannot start.
    fn forget_what_never_came(&mut self, status: &mut ElasticJobStatus, servers: &[&PodView]) {
        let Some(sizing) = status.sizing.get_mut(Role::Ps.pool()) else { return };
        for server in servers {
            let (index, has) = (server.index.to_string(), server.details.millicores.unwrap_or(0));
            if let Some(millicores) = sizing.enlarged_millicores.get_mut(&index).filter(|wanted| **wanted > has) {
                (*millicores, self.is_cramped) = (has, true);
                sizing.reason = "stays, since the cluster has had no place for a larger server".into();
            }
        }
    }

    /// The workers, and each server's millicores, over a window that has just closed.
    fn read(&mut self, load: Option<ServerLoad>, now: Instant) -> Option<(u32, Vec<(PodName, u64)>)> {
        let Some((load, (began, start, is_first))) =
            load.clone().zip(self.window.take()).filter(|(load, (_, start, _))| load.round == start.round)
        else {
            self.window = load.map(|load| (now, load, true));
            return None;
        };
        if now < began + WINDOW {
            self.window = Some((began, start, is_first));
            return None;
        }
        let used = load.servers.iter().zip(&start.servers).map(|((pod, end), (_, start))| {
            (pod.clone(), (1000.0 * end.saturating_sub(*start).div_duration_f64(now - began)) as u64)
        });
        let reading = (load.workers, used.collect());
        self.window = Some((now, load, false));
        (!is_first).then_some(reading)
    }
}

/// Whether the brain has anything to choose for a parameter-server job.
pub fn is_for_the_brain(spec: &ElasticJobSpec) -> bool {
    let has_a_range = [Role::Ps, Role::Worker].iter().any(|role| mode_for(spec, role.pool()).is_some());
    has_a_range || (mode_of(spec).is_some() && may_enlarge(spec))
}

/// Without a limit on processors, nothing says how large a server may get.
fn may_enlarge(spec: &ElasticJobSpec) -> bool {
    let is_limited = spec.resource_limits.as_ref().is_some_and(|limits| limits.cpu.is_some());
    is_limited && spec.replica_specs.get(Role::Ps.pool()).is_some_and(|pool| pool.auto_scale != Some(false))
}

/// What the limits of `job`, which has the sizes that are in force, leave. Some `servers` may have been enlarged.
fn room(job: &ElasticJob, recorder: &Recorder<'_>, servers: &[&PodView]) -> Resources {
    let mut left = allowance(&job.spec);
    for (name, pool) in &job.spec.replica_specs {
        let mut charge = charge(&job.spec, pool);
        charge.memory_bytes = raised_memory(job, recorder.status, name).unwrap_or(charge.memory_bytes);
        left = (0..pool.pods()).fold(left, |left, _| left.less(charge));
        for server in servers.iter().filter(|pod| pod.pool == *name) {
            let millicores = server.details.millicores.unwrap_or(0).saturating_sub(charge.millicores);
            left = left.less(Resources { millicores, ..Resources::default() });
        }
    }
    left
}

fn cores(millicores: u64) -> Amount {
    Amount(format!("{millicores}m").into())
}
