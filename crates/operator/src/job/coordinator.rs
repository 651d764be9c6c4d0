//! Starts a job's coordinator, and keeps it informed of the spec, the pods and their addresses.

use std::collections::BTreeMap;

use flexor_api::{ConditionType, ElasticJob, ElasticJobStatus, Phase};
use flexor_rendezvous::{
    AnyCoordinator, Coordinator, Host, ParameterServerCoordinator, PodName, Roster, Round, Route, Settings,
    SizeConstraints, TaskId, View,
};

use super::{
    annotations,
    pass::{Now, Pass},
    pod_set::{Constraints, PodSet},
    topology::Topology,
};
use crate::{
    pod::{PodState, PodView},
    sized_job::sized,
};

/// Round numbers are reserved in status this many ahead, once fewer than half as many are left.
const RESERVED_ROUNDS: u64 = 100;

#[derive(Debug)]
pub struct JobCoordinator {
    pub topology: Topology,
    host: Host,
    /// The address of each task of a parameter-server job.
    routes: BTreeMap<TaskId, Route>,
}

impl JobCoordinator {
    pub fn start(job: &ElasticJob, status: &ElasticJobStatus, pods: &[PodView], now: Now) -> Self {
        let host = Host::spawn_boxed(from_status(job, status, pods, now));
        Self { topology: Topology::default(), host, routes: BTreeMap::new() }
    }

    /// Replaces the coordinator with a new one, for a failed job that runs again.
    pub fn restart(&mut self, job: &ElasticJob, status: &ElasticJobStatus, pods: &[PodView], now: Now) {
        self.host.replace(from_status(job, status, pods, now));
        self.routes.clear();
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    pub fn view(&self) -> View {
        self.host.update(|coordinator| coordinator.view())
    }

    /// Passes on the spec and the pods, and reserves more round numbers in `status` if few are left.
    pub fn instruct(&self, pass: &Pass<'_>, pod_set: &PodSet<'_>, status: &mut ElasticJobStatus, halted: bool) {
        let persist = annotations::pending_persist(pass.job, status);
        let roster = pod_set.roster(pass.job, status, &self.topology, halted);
        let next_round = self.host.update(|coordinator| {
            coordinator.set_settings(Settings { persist, ..Settings::from(&pass.job.spec) });
            coordinator.set_roster(Roster { routes: self.routes.clone(), ..roster });
            coordinator.next_round()
        });
        if next_round.0 + RESERVED_ROUNDS / 2 > status.reserved_rounds {
            status.reserved_rounds = next_round.0 - 1 + RESERVED_ROUNDS;
        }
    }

    /// Lets the coordinator use the round numbers that `stored` reserves.
    pub fn confirm_reserved_rounds(&self, stored: &ElasticJobStatus) {
        self.host.update(|coordinator| coordinator.set_reserved_rounds(Round(stored.reserved_rounds)));
    }

    /// Stops the running round and starts no other.
    pub fn halt(&self) {
        self.host.update(|coordinator| coordinator.set_roster(Roster { halted: true, ..Roster::default() }));
    }

    /// The sizes that `job` may have. Its spec may be newer than the one that the coordinator has seen.
    pub fn size_constraints(&self, job: &ElasticJob) -> SizeConstraints {
        self.host.update(|coordinator| {
            coordinator.set_settings(Settings::from(&job.spec));
            coordinator.size_constraints()
        })
    }

    /// Whether a round has begun since the last pass, or a pod that has trained is still alive.
    pub fn has_started(&self, view: &View, status: &ElasticJobStatus, pods: &[PodView]) -> bool {
        if view.round.0 > status.round || status.phase == Phase::Running {
            return true;
        }
        // A new coordinator does not know which pods have trained. So any that ran before the job stopped counts.
        let stopped = status.condition(ConditionType::Running).map(|it| it.last_transition_time.0);
        let ran_before = |pod: &PodView| matches!(pod.state, PodState::Running(since) if Some(since) <= stopped);
        let mut alive = pods.iter().filter(|pod| pod.is_alive());
        status.phase == Phase::Recovering
            && self.host.update(|coordinator| alive.any(|pod| ran_before(pod) || coordinator.has_had_a_seat(&pod.name)))
    }

    pub fn set_route(&mut self, task: TaskId, route: Route) {
        self.routes.insert(task, route);
    }

    /// The tasks that have no address, or one that leads to another pod than the coordinator wants.
    pub fn outdated_routes(&self, view: &View) -> Vec<(TaskId, Option<PodName>)> {
        let is_outdated = |(task, pod): &(_, _)| self.routes.get(task).is_none_or(|route| route.pod != *pod);
        view.wanted_routes.clone().into_iter().filter(is_outdated).collect()
    }
}

/// A coordinator that carries on from `status`.
fn from_status(job: &ElasticJob, status: &ElasticJobStatus, pods: &[PodView], now: Now) -> Box<dyn AnyCoordinator> {
    let job = &sized(job, status);
    let pod_set = PodSet::classify(job, status, pods, &View::default(), Constraints::default());
    let roster = pod_set.roster(job, status, &Topology::default(), false);
    let settings = Settings::from(&job.spec);
    match job.spec.is_parameter_server_job() {
        true => Box::new(ParameterServerCoordinator::new(settings, roster, status.into(), now.instant)),
        false => Box::new(Coordinator::with_roster(settings, roster, status.into(), now.instant)),
    }
}
