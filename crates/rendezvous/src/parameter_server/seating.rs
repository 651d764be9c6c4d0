//! Which pod takes which seat, and when a round starts or makes way for one of other sizes.

use std::{cmp::Ordering, collections::BTreeSet, sync::Arc, time::Duration};

use flexor_api::Role;

use super::{
    ParameterServerCoordinator,
    agent::{Agent, GivenTask},
};
use crate::{
    Activity, Addresses, Cause, MAX_TASKS, Notice, PodName, PodPhase, PoolSize, Remedy, Round, Shortfall, Sizes, Stage,
    Task, TaskId, clock::Clock,
};

/// The roles that a round cannot do without.
const REQUIRED_ROLES: [Role; 3] = [Role::Ps, Role::Worker, Role::Chief];
/// The roles whose numbers are a round's [`Sizes`].
const SIZED_ROLES: [Role; 2] = [Role::Ps, Role::Worker];

impl ParameterServerCoordinator {
    /// All the seats of the round, whether a pod is in them or not.
    pub(super) fn task_ids(&self) -> impl Iterator<Item = TaskId> {
        Role::ALL.into_iter().flat_map(|role| (0..self.size(role)).map(move |index| TaskId { role, index }))
    }

    pub(super) fn vacant_seats(&self) -> Vec<TaskId> {
        self.task_ids().filter(|id| !self.tasks.seats.contains_key(id)).collect()
    }

    /// The fewest of `role` that a round starts with. By default servers are never fewer than they have been.
    pub(super) fn minimum(&self, role: Role) -> u32 {
        let by_default = match role {
            Role::Ps if self.rounds.latest() == Round(0) || self.sizes.servers == 0 => self.wanted(role),
            Role::Ps => self.sizes.servers,
            Role::Worker | Role::Chief => 1,
            Role::Evaluator => return 0,
        };
        self.pool(role).and_then(|(_, pool)| pool.min_replicas).unwrap_or(by_default).min(self.wanted(role)).max(1)
    }

    /// Frees the seats of pods that go, and those that the round no longer has.
    pub(super) fn release_seats(&mut self) {
        if self.roster.halted {
            self.end_round(Cause::Halted);
        }
        // Workers come last, because they wait for the chief if another seat has made that stop.
        let mut seats = Vec::from_iter(self.tasks.seats.clone());
        seats.sort_by_key(|(id, _)| id.role == Role::Worker);
        for (id, pod) in seats {
            if !self.stays(&pod) || id.index >= self.size(id.role) || self.roster.halted {
                self.release_seat(id, &pod);
            }
        }
    }

    /// While the chief runs: fills the seats that fall vacant, and ends the round once its sizes are wrong.
    pub(super) fn maintain_round(&mut self, clock: &mut Clock) -> Activity {
        self.fill_seats(self.rounds.latest(), clock);
        let has_shrunk = SIZED_ROLES.into_iter().any(|role| self.wanted(role) < self.size(role));
        let delay = SIZED_ROLES.into_iter().filter_map(|role| self.resize_delay(role)).max();
        self.gathering_since = delay.map(|_| self.gathering_since.unwrap_or(clock.now));
        if has_shrunk || self.gathering_since.zip(delay).is_some_and(|(since, delay)| clock.reached(since + delay)) {
            self.resize();
            return Activity::Stopping { planned: true };
        }
        let pods = self.tasks.seats.len() as u32;
        match self.tasks.seats.keys().filter(|id| id.role == Role::Worker).count() as u32 {
            0 => Activity::Waiting(Shortfall { ready: pods, needed: pods + 1 }),
            world_size => Activity::Training { pods, world_size, resize_to: None },
        }
    }

    /// Starts the servers and workers that do not run yet, and then the chief.
    pub(super) fn try_to_start_round(&mut self, clock: &mut Clock) -> Activity {
        let ready = REQUIRED_ROLES.into_iter().map(|role| self.available(role).min(self.minimum(role))).sum();
        let needed = REQUIRED_ROLES.into_iter().map(|role| self.minimum(role)).sum();
        if ready < needed || self.roster.halted {
            self.gathering_since = None;
            return Activity::Waiting(Shortfall { ready, needed });
        }
        // A pod that comes a moment after the chief has started costs another start.
        let since = *self.gathering_since.get_or_insert(clock.now);
        let are_more_coming = REQUIRED_ROLES.into_iter().any(|role| self.are_more_coming(role));
        if are_more_coming && !clock.reached(since + self.settings.start_wait) {
            return Activity::Gathering;
        }

        let round = self.rounds.next();
        let sizes = Sizes { servers: self.available(Role::Ps), workers: self.available(Role::Worker) };
        if self.sizes != sizes {
            self.sizes = sizes;
            self.release_seats();
        }
        self.tasks.agents.values_mut().for_each(|agent| agent.has_succeeded = false);
        self.fill_seats(round, clock);
        // The chief must not find a process that is about to end.
        let is_up =
            |id| self.tasks.agent(id).is_some_and(|agent| agent.task_report().is_some() && agent.is_told_to_run());
        let are_all_up = self.task_ids().filter(|id| SIZED_ROLES.contains(&id.role)).all(is_up);
        if !(are_all_up && self.rounds.is_next_reserved() && self.start_task(TaskId::CHIEF, round, clock)) {
            return Activity::Gathering;
        }
        self.rounds.record_start(round);
        self.gathering_since = None;
        self.notices.push_back(Notice::Started {
            round,
            pods: self.tasks.seats.len() as u32,
            world_size: sizes.workers,
        });
        self.maintain_round(clock)
    }

    /// Takes one step toward freeing a seat. If the chief needs the task, the chief stops first, so that it can save.
    fn release_seat(&mut self, id: TaskId, pod: &PodName) {
        let is_retiring = self.roster.is_retiring(pod);
        let is_deleted = self.roster.phase(pod) == PodPhase::Leaving;
        let Some(agent) = self.tasks.agents.get_mut(pod) else { return };
        let is_idle = agent.given.is_none();
        // The owner may drop a dead pod from the roster before its connection closes. That pod is lost, and has not
        // left. One that is alive shows it by stopping its task.
        let is_leaving = agent.is_leaving || (is_deleted && (is_idle || self.roster.pods.contains_key(pod)));
        if (is_leaving || is_retiring) && !agent.is_departure_reported {
            agent.is_departure_reported = true;
            if !is_retiring && !self.roster.halted {
                self.apply(Cause::PodLeft(pod.clone()), Remedy::Resume);
            }
        }

        let chief_stops_first = match id.role {
            Role::Ps | Role::Chief => id.index < self.size(id.role),
            Role::Worker if self.tasks.chief_stage() == Some(Stage::Stop { planned: true }) => true,
            Role::Worker => is_retiring && self.wanted(Role::Worker) < self.sizes.workers,
            Role::Evaluator => false,
        };
        if chief_stops_first && is_retiring {
            self.resize();
        } else if chief_stops_first {
            self.tasks.stop(|other| other == TaskId::CHIEF, true);
        }
        if is_idle {
            self.tasks.seats.remove(&id);
        } else if !chief_stops_first || self.tasks.chief_stage().is_none() {
            self.tasks.stop(|other| other == id, true);
        }
    }

    /// Seats idle pods in the vacant seats, and starts all tasks but the chief's.
    fn fill_seats(&mut self, round: Round, clock: &mut Clock) {
        let vacant = self.vacant_seats();
        for role in Role::ALL {
            let seated = BTreeSet::from_iter(self.tasks.seats.values());
            let is_idle = |pod: &&PodName| !seated.contains(pod) && self.tasks.agents[*pod].given.is_none();
            let mut idle = Vec::from_iter(self.staying_pods(role).filter(is_idle).cloned());
            idle.sort_by_key(|pod| self.roster.pods[pod].index);
            for (&id, pod) in vacant.iter().filter(|id| id.role == role).zip(idle) {
                if let Some(agent) = self.tasks.agents.get_mut(&pod) {
                    agent.is_departure_reported = false;
                    agent.has_succeeded = false;
                }
                self.tasks.seats.insert(id, pod);
            }
        }
        for id in Vec::from_iter(self.task_ids().filter(|id| id.role != Role::Chief)) {
            self.start_task(id, round, clock);
        }
    }

    /// Returns whether the pod in that seat was idle, and could be given its task.
    fn start_task(&mut self, id: TaskId, round: Round, clock: &mut Clock) -> bool {
        let Some(pod) = self.tasks.seats.get(&id).filter(|pod| self.stays(pod)) else { return false };
        let is_routed = self.roster.routes.get(&id).is_some_and(|route| route.pod.as_ref() == Some(pod));
        let agent = &self.tasks.agents[pod];
        let is_idle =
            agent.given.is_none() && !agent.has_succeeded && agent.backs_off_until.is_none_or(|at| clock.reached(at));
        let Some(addresses) = (is_routed && is_idle).then(|| self.addresses(id.role)).flatten() else {
            return false;
        };
        let attempt = agent.report.as_ref().map_or(0, |report| report.task.attempt.wrapping_add(1));
        let task = Task { place: id, attempt, round, sizes: self.sizes };
        let given = GivenTask { task, since: clock.now, stage: Stage::Run, addresses: Some(Arc::new(addresses)) };
        self.tasks.agents.entry(pod.clone()).and_modify(|agent| agent.given = Some(given));
        true
    }

    /// TensorFlow's strategy refuses a cluster that lists evaluators, so only evaluators are told of them.
    fn addresses(&self, reader: Role) -> Option<Addresses> {
        let chief = self.roster.routes.get(&TaskId::CHIEF)?;
        let shards = (chief.address.ip(), chief.shards_port).into();
        let mut addresses = Addresses { tasks: Default::default(), shards };
        for id in self.task_ids().filter(|id| id.role != Role::Evaluator || reader == Role::Evaluator) {
            addresses.tasks.entry(id.role).or_default().push(self.roster.routes.get(&id)?.address);
        }
        Some(addresses)
    }

    /// How long the round waits before it ends for the number of `role`. `None` if it need not, or cannot, change.
    fn resize_delay(&self, role: Role) -> Option<Duration> {
        let available = self.available(role);
        match available.cmp(&self.size(role)) {
            Ordering::Equal => None,
            _ if available == self.wanted(role) => Some(Duration::ZERO),
            Ordering::Greater => Some(self.settings.start_wait),
            // TensorFlow takes a worker back only once none is absent.
            Ordering::Less => (available >= self.minimum(role)).then_some(self.settings.resize_deadline),
        }
    }

    fn resize(&mut self) {
        let from = REQUIRED_ROLES.into_iter().map(|role| self.size(role)).sum();
        let to = REQUIRED_ROLES.into_iter().map(|role| self.available(role)).sum();
        self.end_round(Cause::Resize { from, to });
    }

    fn end_round(&mut self, cause: Cause) {
        if self.tasks.is_chief_running() {
            self.tasks.stop(|id| id == TaskId::CHIEF, true);
            self.gathering_since = None;
            self.apply(cause, Remedy::Resume);
        }
    }

    /// How many seats of `role` the round has.
    fn size(&self, role: Role) -> u32 {
        match role {
            Role::Ps => self.sizes.servers.min(MAX_TASKS),
            Role::Worker => self.sizes.workers.min(MAX_TASKS),
            Role::Evaluator => self.wanted(role),
            Role::Chief => 1,
        }
    }

    /// How many of `role` the owner wants.
    fn wanted(&self, role: Role) -> u32 {
        self.pool(role).map_or(0, |(_, pool)| pool.replicas.min(MAX_TASKS))
    }

    /// How many of `role` a round could have now.
    fn available(&self, role: Role) -> u32 {
        self.wanted(role).min(self.staying_pods(role).count() as u32)
    }

    /// Whether pods of `role` are missing that may yet come.
    fn are_more_coming(&self, role: Role) -> bool {
        let stuck = self.listed_pods(role).filter(|pod| self.roster.phase(pod) == PodPhase::Stuck);
        self.available(role) + (stuck.count() as u32) < self.wanted(role)
    }

    fn staying_pods(&self, role: Role) -> impl Iterator<Item = &PodName> {
        self.listed_pods(role).filter(|pod| self.stays(pod))
    }

    fn listed_pods(&self, role: Role) -> impl Iterator<Item = &PodName> {
        let pool = self.pool(role).map(|(index, _)| index);
        self.roster.pods.iter().filter(move |(_, entry)| Some(entry.pool) == pool).map(|(pod, _)| pod)
    }

    /// Whether `pod` has connected, and is neither lost nor on its way out.
    fn stays(&self, pod: &PodName) -> bool {
        let stays = |agent: &Agent| !agent.liveness.is_lost() && !agent.is_leaving && agent.dismissal.is_none();
        matches!(self.roster.phase(pod), PodPhase::Pending | PodPhase::Started)
            && self.tasks.agents.get(pod).is_some_and(stays)
    }

    fn pool(&self, role: Role) -> Option<(usize, &PoolSize)> {
        self.roster.pools.iter().enumerate().find(|(_, pool)| pool.name == role.pool())
    }
}
