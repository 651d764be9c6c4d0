//! The coordinator of a parameter-server job, which restarts only what TensorFlow needs restarted.
//!
//! | What happens | What restarts |
//! |---|---|
//! | a worker or an evaluator ends | it alone, at the same address |
//! | a server ends | it, and the chief, which loads the variables anew |
//! | the number of workers or servers changes | the chief, with the new list |
//! | a pod falls silent | also those whose connections to it would hang |

mod faults;
mod seating;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use flexor_api::Role;

use crate::{
    Activity, Addresses, AgentState, Cause, ContainerFailure, Coordinate, Directive, Hello, JobProgress, Notice, Order,
    Outcome, PodName, PriorState, Refusal, Report, Roster, Round, ServerLoad, Settings, SizeConstraints, Sizes, Stage,
    Task, TaskId, TaskReport, View, clock::Clock, coordinator::MOST_UNLISTED,
};

/// Decides which pod runs which task of a parameter-server job, and when.
#[derive(Debug)]
pub struct ParameterServerCoordinator {
    settings: Settings,
    roster: Roster,
    agents: BTreeMap<PodName, Agent>,
    /// A pod keeps its place from one task to the next.
    seats: BTreeMap<TaskId, PodName>,
    /// Those of the running round, or of the one that is being made ready.
    sizes: Sizes,
    latest: Round,
    /// Rounds are numbered above `floor`, and no higher than `reserved`.
    floor: Round,
    reserved: Round,
    /// While it waits for the pods that were running when it took over: those, and since when.
    inherited: Option<(Vec<PodName>, Instant)>,
    /// Since when some seated pod has been heard without a break. Until then, the fault may be the coordinator's.
    listening_since: Option<Instant>,
    /// Since when a round could have had other sizes, while pods are awaited.
    gathering_since: Option<Instant>,
    restarts: u32,
    /// Since when the job has been at work with no failure charged.
    calm_since: Option<Instant>,
    /// The last failure that was charged.
    charge: Option<Charge>,
    /// When each place last failed, and how many shards had been finished by then.
    failures: BTreeMap<TaskId, (Instant, Option<u64>)>,
    shards: Option<u64>,
    /// When that count last rose.
    progressed: Option<Instant>,
    activity: Activity,
    notices: VecDeque<Notice>,
    timeout: Option<Instant>,
}

#[derive(Debug)]
struct Agent {
    instance: u32,
    report: Option<TaskReport>,
    is_leaving: bool,
    connected: bool,
    heard: Instant,
    /// Whether it has fallen silent with its connection open.
    is_overdue: bool,
    lost_since: Option<Instant>,
    /// From when it is given a task until that is known to have ended.
    duty: Option<TaskState>,
    /// Whether its task has succeeded in this round.
    is_done: bool,
    /// When its task was first heard to have ended.
    ended: Option<Instant>,
    rests_until: Option<Instant>,
    dismissal: Option<String>,
    /// Whether its end has been told of.
    is_mourned: bool,
}

#[derive(Clone, Copy, Debug)]
struct Charge {
    time: Instant,
    shards: Option<u64>,
}

#[derive(Debug)]
struct TaskState {
    task: Task,
    since: Instant,
    stage: Stage,
    addresses: Option<Arc<Addresses>>,
}

impl ParameterServerCoordinator {
    /// It starts no round until [`Coordinate::set_reserved_rounds`] allows one.
    pub fn new(settings: Settings, roster: Roster, inheritance: PriorState, now: Instant) -> Self {
        Self {
            settings,
            inherited: (inheritance.reserved > Round(0)).then(|| (roster.running(), now)),
            roster,
            agents: BTreeMap::new(),
            seats: BTreeMap::new(),
            sizes: Sizes::default(),
            latest: inheritance.round,
            floor: inheritance.reserved,
            reserved: inheritance.reserved,
            listening_since: None,
            gathering_since: None,
            restarts: inheritance.restarts,
            calm_since: None,
            failures: BTreeMap::new(),
            shards: None,
            progressed: None,
            charge: None,
            activity: Activity::Reconnecting,
            notices: VecDeque::new(),
            timeout: None,
        }
    }

    fn decide(&mut self, clock: &mut Clock) -> Activity {
        if let Some(waiting) = self.take_over(clock) {
            return waiting;
        }
        self.find_losses(clock);
        self.take_outcomes(clock.now);
        self.watch_for_a_hang(clock.now);
        if self.has_ended() {
            return self.activity.clone();
        }
        self.release_places();
        match self.stage_of_the_chief() {
            _ if self.listening_since.is_none() && !self.seats.is_empty() => Activity::Unheard,
            Some(Stage::Run) => self.keep_staffed(clock),
            Some(stage) => Activity::Stopping { planned: stage == Stage::Stop { planned: true } },
            None => self.try_to_start(clock),
        }
    }

    /// Leaves `pod` at the task that an earlier coordinator gave it, unless another has been given its place since.
    fn adopt(&mut self, pod: &PodName, TaskReport { task, outcome, .. }: &TaskReport, now: Instant) {
        self.floor = self.floor.max(task.round);
        let rival = self.duty_in(task.place).map(|duty| duty.task.round);
        let stays = self.inherited.is_some() && rival < Some(task.round) && *outcome != Some(Outcome::Stopped);
        if stays {
            self.stop(|place| place == task.place, false);
            self.seats.insert(task.place, pod.clone());
        }
        if stays && self.seats.keys().filter_map(|&place| self.duty_in(place)).all(|it| it.task.round <= task.round) {
            self.sizes = task.sizes;
        }
        if stays && task.place == TaskId::CHIEF {
            self.latest = self.latest.max(task.round);
        }
        let stage = if stays { Stage::Run } else { Stage::Stop { planned: false } };
        self.agents
            .entry(pod.clone())
            .and_modify(|it| it.duty = Some(TaskState { task: *task, since: now, stage, addresses: None }));
    }

    /// Stops the tasks in the chosen places.
    fn stop(&mut self, is_chosen: impl Fn(TaskId) -> bool, planned: bool) {
        for (_, pod) in self.seats.iter().filter(|(place, _)| is_chosen(**place)) {
            let duty = self.agents.get_mut(pod).and_then(|agent| agent.duty.as_mut());
            duty.filter(|duty| duty.stage == Stage::Run).into_iter().for_each(|it| it.stage = Stage::Stop { planned });
        }
    }

    fn agent_in(&self, place: TaskId) -> Option<&Agent> {
        self.agents.get(self.seats.get(&place)?)
    }

    fn duty_in(&self, place: TaskId) -> Option<&TaskState> {
        self.agent_in(place)?.duty.as_ref()
    }

    fn place_of(&self, pod: &PodName) -> Option<TaskId> {
        self.seats.iter().find_map(|(place, seated)| (seated == pod).then_some(*place))
    }

    fn stage_of_the_chief(&self) -> Option<Stage> {
        self.duty_in(TaskId::CHIEF).map(|duty| duty.stage)
    }

    fn has_ended(&self) -> bool {
        matches!(self.activity, Activity::Trained | Activity::Failed(..))
    }
}

impl Coordinate for ParameterServerCoordinator {
    fn set_settings(&mut self, settings: Settings) {
        self.settings = settings;
    }

    fn set_roster(&mut self, roster: Roster) {
        self.roster = roster;
    }

    fn set_reserved_rounds(&mut self, reserved: Round) {
        self.reserved = self.reserved.max(reserved);
    }

    fn handle_hello(&mut self, Hello { identity, report }: Hello, now: Instant) -> Result<(), Refusal> {
        let pod = identity.pod;
        match self.agents.get(&pod) {
            Some(known) if known.instance == identity.instance => {}
            Some(_) => return Err(Refusal::Never("a pod of a parameter-server job has one agent".into())),
            None if self.roster.pods.contains_key(&pod)
                || self.agents.len() < self.roster.pods.len() + MOST_UNLISTED =>
            {
                self.agents.insert(pod.clone(), Agent::new(identity.instance, now));
                report.task.iter().for_each(|task| self.adopt(&pod, task, now));
            }
            None => return Err(Refusal::NotNow),
        }
        self.handle_report(&pod, report, now);
        Ok(())
    }

    fn handle_report(&mut self, pod: &PodName, report: Report, now: Instant) {
        let Some(agent) = self.agents.get_mut(pod) else { return };
        (agent.report, agent.is_leaving) = (report.task, report.leaving);
        (agent.connected, agent.heard, agent.is_overdue, agent.lost_since) = (true, now, false, None);
        agent.ended = agent.outcome().and(agent.ended.or(Some(now)));
        if self.seats.get(&TaskId::CHIEF) == Some(pod) {
            let shards = agent.begun().and_then(|report| report.shards).or(self.shards);
            self.progressed = (shards > self.shards).then_some(now).or(self.progressed);
            self.shards = shards;
        }
    }

    fn handle_close(&mut self, pod: &PodName) {
        self.agents.entry(pod.clone()).and_modify(|agent| agent.connected = false);
    }

    fn handle_pod_failure(&mut self, pod: &PodName, death: ContainerFailure, may_grow: bool, is_news: bool) {
        let cause = Cause::PodFailed(pod.clone(), death);
        let is_spared = self
            .agents
            .get(pod)
            .and_then(|it| it.report.as_ref())
            .is_some_and(|it| it.task.place.role == Role::Evaluator);
        let remedy = self.prescribe(&cause, may_grow, is_spared);
        if (is_news || !remedy.is_charged()) && !self.has_ended() {
            self.apply(cause, remedy);
        }
    }

    fn advance(&mut self, now: Instant) {
        let mut clock = Clock::at(now);
        if !self.has_ended() {
            self.activity = self.decide(&mut clock);
        }
        self.timeout = clock.next;
    }

    fn directive(&self, pod: &PodName) -> Directive {
        let agent = self.agents.get(pod);
        let duty = agent.and_then(|agent| agent.duty.as_ref());
        let order = match (&self.activity, duty, agent.and_then(|agent| agent.dismissal.as_ref())) {
            (Activity::Failed(_, why), ..) => Order::Fail(why.clone()),
            (Activity::Trained, ..) => Order::Succeed,
            (_, Some(&TaskState { task, stage, .. }), _) => Order::Task { task, stage },
            (.., Some(why)) => Order::Leave(why.clone()),
            _ => Order::Wait { imports: Arc::default(), spare: false, donor: None },
        };
        let addresses = duty.filter(|_| agent.and_then(Agent::begun).is_none()).and_then(|it| it.addresses.clone());
        Directive { addresses, ..Directive::new(order, &self.settings) }
    }

    fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.timeout
    }

    fn view(&self) -> View {
        let seated = BTreeSet::from_iter(self.seats.values());
        let presence = |pod, agent: &Agent| match agent.lost_since {
            Some(since) => AgentState::Lost(since),
            None if self.activity == Activity::Trained => {
                AgentState::Finished { trained: self.seats.get(&TaskId::CHIEF) == Some(pod) }
            }
            None if agent.dismissal.is_some() => AgentState::Dismissed,
            None if seated.contains(pod) => AgentState::Seated,
            None => AgentState::Idle,
        };
        let places = self.places().filter(|_| self.inherited.is_none() && self.sizes.servers > 0 && !self.has_ended());
        View {
            activity: self.activity.clone(),
            round: self.latest,
            restarts: self.restarts,
            pods: self.agents.iter().map(|(pod, agent)| (pod.clone(), presence(pod, agent))).collect(),
            places: places.map(|place| (place, self.seats.get(&place).cloned())).collect(),
            ..View::default()
        }
    }

    fn job_progress(&self) -> JobProgress {
        JobProgress { shards: self.shards, ..JobProgress::default() }
    }

    fn next_round(&self) -> Round {
        Round(self.latest.max(self.floor).0.saturating_add(1))
    }

    fn has_had_a_seat(&self, pod: &PodName) -> bool {
        self.agents.get(pod).is_some_and(|agent| agent.report.is_some())
    }

    fn size_constraints(&self) -> SizeConstraints {
        let least = Role::ALL.map(|role| (role.pool().into(), self.least(role))).into();
        SizeConstraints { unit: 1, strategy: None, processes: Some(1), least }
    }

    fn server_load(&self) -> Option<ServerLoad> {
        let running = |place| self.agent_in(place)?.begun().filter(|report| report.outcome.is_none());
        let is_whole = self.places().all(|place| place.role == Role::Evaluator || running(place).is_some());
        let servers = self.seats.iter().filter(|(place, _)| place.role == Role::Ps);
        let servers = servers.filter_map(|(place, pod)| Some((pod.clone(), running(*place)?.processor)));
        (is_whole && matches!(self.activity, Activity::Training { .. })).then(|| ServerLoad {
            round: self.latest,
            workers: self.sizes.workers,
            servers: servers.collect(),
        })
    }
}

impl Agent {
    fn new(instance: u32, now: Instant) -> Self {
        Self {
            instance,
            report: None,
            is_leaving: false,
            connected: true,
            heard: now,
            is_overdue: false,
            lost_since: None,
            duty: None,
            is_done: false,
            ended: None,
            rests_until: None,
            dismissal: None,
            is_mourned: false,
        }
    }

    /// Its report, if that is of the task that it has now.
    fn begun(&self) -> Option<&TaskReport> {
        self.report.as_ref().filter(|report| self.duty.as_ref().is_some_and(|duty| duty.task == report.task))
    }

    fn outcome(&self) -> Option<&Outcome> {
        self.begun()?.outcome.as_ref()
    }

    fn is_heard(&self) -> bool {
        self.connected && !self.is_overdue
    }
}
