//! The coordinator of a parameter-server job, which restarts only what TensorFlow needs restarted.
//!
//! | What happens | What restarts |
//! |---|---|
//! | a worker or an evaluator ends | it alone, at the same address |
//! | a server ends | it, and the chief, which loads the variables anew |
//! | the number of workers or servers changes | the chief, with the new list |
//! | a pod falls silent | also those whose connections to it would hang |
//!
//! A seat here is a [`TaskId`](crate::TaskId), such as worker 2. A round is one run of the chief.

mod adoption;
mod agent;
mod failure_history;
mod hang_detection;
mod heartbeat_loss;
mod recovery;
mod seating;
mod tasks;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use flexor_api::Role;

use self::{
    agent::{Agent, GivenTask},
    failure_history::FailureHistory,
    tasks::Tasks,
};
use crate::{
    Activity, AgentState, Cause, ContainerFailure, Coordinate, Directive, Hello, JobProgress, Notice, Order, PodName,
    PriorState, Refusal, Report, Roster, Round, ServerLoad, Settings, SizeConstraints, Sizes, Stage, View,
    admission::check_capacity, clock::Clock, restart_budget::RestartBudget, round_numbers::RoundNumbers,
    takeover::Takeover,
};

/// Decides which pod runs which task of a parameter-server job, and when.
#[derive(Debug)]
pub struct ParameterServerCoordinator {
    settings: Settings,
    roster: Roster,
    tasks: Tasks,
    /// Those of the running round, or of the one that is being made ready.
    sizes: Sizes,
    rounds: RoundNumbers,
    restarts: RestartBudget,
    takeover: Takeover,
    history: FailureHistory,
    /// Since when some seated pod has responded without a break. While none does, the fault may be the coordinator's.
    listening_since: Option<Instant>,
    /// Since when a round could have had other sizes, while pods are awaited.
    gathering_since: Option<Instant>,
    /// How many shards have been finished, if the job has a queue of them.
    shards: Option<u64>,
    /// When that count last rose.
    last_shard: Option<Instant>,
    activity: Activity,
    notices: VecDeque<Notice>,
    timeout: Option<Instant>,
}

impl ParameterServerCoordinator {
    /// It starts no round until [`Coordinate::set_reserved_rounds`] allows one.
    pub fn new(settings: Settings, roster: Roster, prior: PriorState, now: Instant) -> Self {
        Self {
            settings,
            takeover: Takeover::new(&prior, &roster, now),
            roster,
            tasks: Tasks::default(),
            sizes: Sizes::default(),
            rounds: RoundNumbers::new(prior.round, prior.reserved),
            restarts: RestartBudget::new(prior.restarts),
            history: FailureHistory::default(),
            listening_since: None,
            gathering_since: None,
            shards: None,
            last_shard: None,
            activity: Activity::Reconnecting,
            notices: VecDeque::new(),
            timeout: None,
        }
    }
}

impl Coordinate for ParameterServerCoordinator {
    fn advance(&mut self, now: Instant) {
        let mut clock = Clock::at(now);
        if !self.has_ended() {
            self.activity = self.decide(&mut clock);
        }
        self.timeout = clock.next;
    }

    fn set_settings(&mut self, settings: Settings) {
        self.settings = settings;
    }

    fn set_roster(&mut self, roster: Roster) {
        self.roster = roster;
    }

    fn set_reserved_rounds(&mut self, reserved: Round) {
        self.rounds.reserve(reserved);
    }

    fn handle_hello(&mut self, Hello { identity, report }: Hello, now: Instant) -> Result<(), Refusal> {
        let pod = identity.pod;
        match self.tasks.agents.get(&pod) {
            Some(known) if known.instance == identity.instance => {}
            Some(_) => return Err(Refusal::Never("a pod of a parameter-server job has one agent".into())),
            None => {
                if !self.roster.pods.contains_key(&pod) {
                    check_capacity(self.tasks.agents.len(), self.roster.pods.len())?;
                }
                self.tasks.agents.insert(pod.clone(), Agent::new(identity.instance, now));
                if let Some(task) = &report.task {
                    self.adopt(&pod, task, now);
                }
            }
        }
        self.handle_report(&pod, report, now);
        Ok(())
    }

    fn handle_report(&mut self, pod: &PodName, report: Report, now: Instant) {
        let is_chief = self.tasks.is_chief(pod);
        let Some(agent) = self.tasks.agents.get_mut(pod) else { return };
        agent.record(report, now);
        if is_chief && let Some(shards) = agent.task_report().and_then(|report| report.shards) {
            if Some(shards) > self.shards {
                self.last_shard = Some(now);
            }
            self.shards = Some(shards);
        }
    }

    fn handle_close(&mut self, pod: &PodName) {
        if let Some(agent) = self.tasks.agents.get_mut(pod) {
            agent.liveness.record_close();
        }
    }

    fn handle_pod_failure(&mut self, pod: &PodName, failure: ContainerFailure, may_grow: bool, is_new_fault: bool) {
        let cause = Cause::PodFailed(pod.clone(), failure);
        let report = self.tasks.agents.get(pod).and_then(|agent| agent.report.as_ref());
        let is_evaluator = report.is_some_and(|report| report.task.place.role == Role::Evaluator);
        let remedy = self.choose_remedy(&cause, may_grow, is_evaluator);
        if (is_new_fault || !remedy.is_charged()) && !self.has_ended() {
            self.apply(cause, remedy);
        }
    }

    fn directive(&self, pod: &PodName) -> Directive {
        let agent = self.tasks.agents.get(pod);
        let given = agent.and_then(|agent| agent.given.as_ref());
        let order = match (&self.activity, given, agent.and_then(|agent| agent.dismissal.as_ref())) {
            (Activity::Failed(_, why), ..) => Order::Fail(why.clone()),
            (Activity::Trained, ..) => Order::Succeed,
            (_, Some(&GivenTask { task, stage, .. }), _) => Order::Task { task, stage },
            (.., Some(why)) => Order::Leave(why.clone()),
            _ => Order::Wait { imports: Arc::default(), spare: false, donor: None },
        };
        let has_begun = agent.and_then(Agent::task_report).is_some();
        let addresses = given.filter(|_| !has_begun).and_then(|given| given.addresses.clone());
        Directive { addresses, ..Directive::new(order, &self.settings) }
    }

    fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.timeout
    }

    fn view(&self) -> View {
        let seated = BTreeSet::from_iter(self.tasks.seats.values());
        let state = |pod, agent: &Agent| match agent.liveness.lost_since() {
            Some(since) => AgentState::Lost(since),
            None if self.activity == Activity::Trained => AgentState::Finished { trained: self.tasks.is_chief(pod) },
            None if agent.dismissal.is_some() => AgentState::Dismissed,
            None if seated.contains(pod) => AgentState::Seated,
            None => AgentState::Idle,
        };
        let needs_routes = self.takeover.waiting_since().is_none() && self.sizes.servers > 0 && !self.has_ended();
        let routed = self.task_ids().filter(|_| needs_routes);
        View {
            activity: self.activity.clone(),
            round: self.rounds.latest(),
            restarts: self.restarts.used(),
            pods: self.tasks.agents.iter().map(|(pod, agent)| (pod.clone(), state(pod, agent))).collect(),
            places: routed.map(|id| (id, self.tasks.seats.get(&id).cloned())).collect(),
            ..View::default()
        }
    }

    fn job_progress(&self) -> JobProgress {
        JobProgress { shards: self.shards, ..JobProgress::default() }
    }

    fn next_round(&self) -> Round {
        self.rounds.next()
    }

    fn has_had_a_seat(&self, pod: &PodName) -> bool {
        self.tasks.agents.get(pod).is_some_and(|agent| agent.report.is_some())
    }

    fn size_constraints(&self) -> SizeConstraints {
        let least = Role::ALL.map(|role| (role.pool().into(), self.minimum(role))).into();
        SizeConstraints { unit: 1, strategy: None, processes: Some(1), least }
    }

    fn server_load(&self) -> Option<ServerLoad> {
        let running = |id| self.tasks.agent(id)?.task_report().filter(|report| report.outcome.is_none());
        let is_whole = self.task_ids().all(|id| id.role == Role::Evaluator || running(id).is_some());
        let servers = self.tasks.seats.iter().filter(|(id, _)| id.role == Role::Ps);
        let servers = servers.filter_map(|(id, pod)| Some((pod.clone(), running(*id)?.processor)));
        (is_whole && matches!(self.activity, Activity::Training { .. })).then(|| ServerLoad {
            round: self.rounds.latest(),
            workers: self.sizes.workers,
            servers: servers.collect(),
        })
    }
}

impl ParameterServerCoordinator {
    fn decide(&mut self, clock: &mut Clock) -> Activity {
        if let Some(waiting) = self.continue_takeover(clock) {
            return waiting;
        }
        self.find_lost_pods(clock);
        self.handle_ended_tasks(clock.now);
        self.reset_restarts_if_earned(clock.now);
        self.restart_if_hung(clock.now);
        if self.has_ended() {
            return self.activity.clone();
        }
        self.release_seats();
        match self.tasks.chief_stage() {
            _ if self.listening_since.is_none() && !self.tasks.seats.is_empty() => Activity::Unreachable,
            Some(Stage::Run) => self.maintain_round(clock),
            Some(stage) => Activity::Stopping { planned: stage == Stage::Stop { planned: true } },
            None => self.try_to_start_round(clock),
        }
    }

    fn has_ended(&self) -> bool {
        matches!(self.activity, Activity::Trained | Activity::Failed(..))
    }
}
