//! Which pod takes which place, and when a round starts or makes way for one of other sizes.

use std::{cmp::Ordering, collections::BTreeSet, sync::Arc};

use flexor_api::Role;

use super::{ParameterServerCoordinator, TaskState};
use crate::{
    Activity, Addresses, Cause, Coordinate, MAX_TASKS, Notice, PodName, PodPhase, PoolSize, Remedy, Round, Shortfall,
    Sizes, Stage, Task, TaskId, clock::Clock,
};

/// The roles that a round cannot do without.
const TRAINING: [Role; 3] = [Role::Ps, Role::Worker, Role::Chief];

impl ParameterServerCoordinator {
    /// Those of the round, whether a pod is in them or not.
    pub(super) fn places(&self) -> impl Iterator<Item = TaskId> {
        Role::ALL.into_iter().flat_map(|role| (0..self.size(role)).map(move |index| TaskId { role, index }))
    }

    /// The fewest of `role` that a round starts with. By default servers are never fewer than they have been.
    pub(super) fn least(&self, role: Role) -> u32 {
        let by_default = match role {
            Role::Ps if self.latest == Round(0) || self.sizes.servers == 0 => self.wanted(role),
            Role::Ps => self.sizes.servers,
            Role::Worker | Role::Chief => 1,
            Role::Evaluator => return 0,
        };
        self.pool(role).and_then(|(_, pool)| pool.min_replicas).unwrap_or(by_default).min(self.wanted(role)).max(1)
    }

    /// Frees the places of pods that go. The chief stops first where it would miss them, so that it can still save.
    pub(super) fn release_places(&mut self) {
        if self.roster.halted {
            self.end_the_round(Cause::Halted);
        }
        let mut seats = Vec::from_iter(self.seats.clone());
        seats.sort_by_key(|(place, _)| place.role == Role::Worker);
        for (place, pod) in seats {
            if self.stays(&pod) && place.index < self.size(place.role) && !self.roster.halted {
                continue;
            }
            let is_retired = matches!(self.roster.standing(&pod), PodPhase::Retiring | PodPhase::Superseded);
            let is_deleted = self.roster.standing(&pod) == PodPhase::Leaving;
            let Some(agent) = self.agents.get_mut(&pod) else { continue };
            let is_idle = agent.duty.is_none();
            // The owner may learn of a pod's death before its line closes. One that lives stops its task.
            let is_leaving = agent.is_leaving || (is_deleted && (is_idle || self.roster.pods.contains_key(&pod)));
            let is_news = (is_leaving || is_retired) && !std::mem::replace(&mut agent.is_mourned, true);
            if is_news && !is_retired && !self.roster.halted {
                self.apply(Cause::PodLeft(pod.clone()), Remedy::Resume);
            }
            let is_missed = match place.role {
                Role::Ps | Role::Chief => place.index < self.size(place.role),
                Role::Worker if self.stage_of_the_chief() == Some(Stage::Stop { planned: true }) => true,
                Role::Worker => is_retired && self.wanted(Role::Worker) < self.sizes.workers,
                Role::Evaluator => false,
            };
            match is_missed {
                true if is_retired => self.resize(),
                true => self.stop(|it| it == TaskId::CHIEF, true),
                false => {}
            }
            if is_idle {
                self.seats.remove(&place);
            } else if !is_missed || self.stage_of_the_chief().is_none() {
                self.stop(|it| it == place, true);
            }
        }
    }

    /// While the chief runs: fills the places that fall vacant, and ends the round once its sizes are wrong.
    pub(super) fn keep_staffed(&mut self, clock: &mut Clock) -> Activity {
        self.staff(self.latest, clock);
        let patience = |role| match self.count(role).cmp(&self.size(role)) {
            Ordering::Equal => None,
            _ if self.count(role) == self.wanted(role) => Some(Default::default()),
            Ordering::Greater => Some(self.settings.start_wait),
            // TensorFlow takes a worker back only once none is absent.
            Ordering::Less => (self.count(role) >= self.least(role)).then_some(self.settings.resize_deadline),
        };
        let is_shrunk = [Role::Ps, Role::Worker].into_iter().any(|role| self.wanted(role) < self.size(role));
        let patience = [Role::Ps, Role::Worker].into_iter().filter_map(patience).max();
        self.gathering_since = patience.and(self.gathering_since.or(Some(clock.now)));
        if is_shrunk || self.gathering_since.zip(patience).is_some_and(|(since, wait)| clock.reached(since + wait)) {
            self.resize();
            return Activity::Stopping { planned: true };
        }
        let pods = self.seats.len() as u32;
        match self.seats.keys().filter(|place| place.role == Role::Worker).count() as u32 {
            0 => Activity::Waiting(Shortfall { ready: pods, needed: pods + 1 }),
            world_size => Activity::Training { pods, world_size, resize_to: None },
        }
    }

    /// Starts the servers and workers that do not run yet, and then the chief.
    pub(super) fn try_to_start(&mut self, clock: &mut Clock) -> Activity {
        let ready = TRAINING.into_iter().map(|role| self.count(role).min(self.least(role))).sum();
        let needed = TRAINING.into_iter().map(|role| self.least(role)).sum();
        if ready < needed || self.roster.halted {
            self.gathering_since = None;
            return Activity::Waiting(Shortfall { ready, needed });
        }
        // A pod that comes a moment after the chief has started costs another start.
        let since = *self.gathering_since.get_or_insert(clock.now);
        if TRAINING.into_iter().any(|role| self.awaits_more(role)) && !clock.reached(since + self.settings.start_wait) {
            return Activity::Gathering;
        }

        let (round, sizes) =
            (self.next_round(), Sizes { servers: self.count(Role::Ps), workers: self.count(Role::Worker) });
        if std::mem::replace(&mut self.sizes, sizes) != sizes {
            self.release_places();
        }
        self.agents.values_mut().for_each(|agent| agent.is_done = false);
        self.staff(round, clock);
        // The chief must not find a process that is about to end.
        let runs = |place| {
            self.agent_in(place)
                .is_some_and(|it| it.begun().is_some() && it.duty.as_ref().is_some_and(TaskState::goes_on))
        };
        let are_up = self.places().filter(|place| matches!(place.role, Role::Ps | Role::Worker)).all(runs);
        if !(are_up && round <= self.reserved && self.start(TaskId::CHIEF, round, clock)) {
            return Activity::Gathering;
        }
        (self.latest, self.gathering_since) = (round, None);
        self.notices.push_back(Notice::Started { round, pods: self.seats.len() as u32, world_size: sizes.workers });
        self.keep_staffed(clock)
    }

    /// Seats idle pods in the vacant places, and starts all tasks but the chief's.
    fn staff(&mut self, round: Round, clock: &mut Clock) {
        for role in Role::ALL {
            let seated = BTreeSet::from_iter(self.seats.values());
            let idle = self.able(role).filter(|pod| !seated.contains(pod) && self.agents[*pod].duty.is_none());
            let mut idle = Vec::from_iter(idle.cloned());
            idle.sort_by_key(|pod| self.roster.pods[pod].index);
            let vacant = Vec::from_iter(self.places().filter(|it| it.role == role && !self.seats.contains_key(it)));
            for (place, pod) in vacant.into_iter().zip(idle) {
                self.agents.entry(pod.clone()).and_modify(|agent| (agent.is_mourned, agent.is_done) = (false, false));
                self.seats.insert(place, pod);
            }
        }
        for place in Vec::from_iter(self.places().filter(|place| place.role != Role::Chief)) {
            self.start(place, round, clock);
        }
    }

    /// Returns whether the pod in `place` was idle, and could be given its task.
    fn start(&mut self, place: TaskId, round: Round, clock: &mut Clock) -> bool {
        let Some(pod) = self.seats.get(&place).filter(|pod| self.stays(pod)) else { return false };
        let is_routed = self.roster.routes.get(&place).is_some_and(|route| route.pod.as_ref() == Some(pod));
        let agent = &self.agents[pod];
        let is_idle = agent.duty.is_none() && !agent.is_done && agent.rests_until.is_none_or(|it| clock.reached(it));
        let Some(addresses) = (is_routed && is_idle).then(|| self.addresses(place.role)).flatten() else {
            return false;
        };
        let attempt = agent.report.as_ref().map_or(0, |report| report.task.attempt.wrapping_add(1));
        let task = Task { place, attempt, round, sizes: self.sizes };
        let duty = TaskState { task, since: clock.now, stage: Stage::Run, addresses: Some(Arc::new(addresses)) };
        self.agents.entry(pod.clone()).and_modify(|agent| agent.duty = Some(duty));
        true
    }

    /// TensorFlow's strategy refuses a cluster that lists evaluators, so only they are told of themselves.
    fn addresses(&self, reader: Role) -> Option<Addresses> {
        let chief = self.roster.routes.get(&TaskId::CHIEF)?;
        let shards = (chief.address.ip(), chief.shards_port).into();
        let mut addresses = Addresses { tasks: Default::default(), shards };
        for place in self.places().filter(|place| place.role != Role::Evaluator || reader == Role::Evaluator) {
            addresses.tasks.entry(place.role).or_default().push(self.roster.routes.get(&place)?.address);
        }
        Some(addresses)
    }

    fn resize(&mut self) {
        let from = TRAINING.into_iter().map(|role| self.size(role)).sum();
        self.end_the_round(Cause::Resize { from, to: TRAINING.into_iter().map(|role| self.count(role)).sum() });
    }

    fn end_the_round(&mut self, cause: Cause) {
        if self.stage_of_the_chief() == Some(Stage::Run) {
            self.stop(|place| place == TaskId::CHIEF, true);
            self.gathering_since = None;
            self.apply(cause, Remedy::Resume);
        }
    }

    fn size(&self, role: Role) -> u32 {
        match role {
            Role::Ps => self.sizes.servers.min(MAX_TASKS),
            Role::Worker => self.sizes.workers.min(MAX_TASKS),
            Role::Evaluator => self.wanted(role),
            Role::Chief => 1,
        }
    }

    fn wanted(&self, role: Role) -> u32 {
        self.pool(role).map_or(0, |(_, pool)| pool.replicas.min(MAX_TASKS))
    }

    /// How many of `role` a round could have now.
    fn count(&self, role: Role) -> u32 {
        self.wanted(role).min(self.able(role).count() as u32)
    }

    /// Whether pods are missing that may yet come.
    fn awaits_more(&self, role: Role) -> bool {
        let stuck = self.listed(role).filter(|pod| self.roster.standing(pod) == PodPhase::Stuck);
        self.count(role) + (stuck.count() as u32) < self.wanted(role)
    }

    fn able(&self, role: Role) -> impl Iterator<Item = &PodName> {
        self.listed(role).filter(|pod| self.stays(pod))
    }

    fn listed(&self, role: Role) -> impl Iterator<Item = &PodName> {
        let pool = self.pool(role).map(|(place, _)| place);
        self.roster.pods.iter().filter(move |(_, listing)| Some(listing.pool) == pool).map(|(pod, _)| pod)
    }

    /// Whether `pod` has called, and is neither lost nor on its way out.
    fn stays(&self, pod: &PodName) -> bool {
        matches!(self.roster.standing(pod), PodPhase::Coming | PodPhase::Started)
            && self
                .agents
                .get(pod)
                .is_some_and(|it| it.lost_since.is_none() && !it.is_leaving && it.dismissal.is_none())
    }

    fn pool(&self, role: Role) -> Option<(usize, &PoolSize)> {
        self.roster.pools.iter().enumerate().find(|(_, pool)| pool.name == role.pool())
    }
}

impl TaskState {
    fn goes_on(&self) -> bool {
        self.stage == Stage::Run
    }
}
