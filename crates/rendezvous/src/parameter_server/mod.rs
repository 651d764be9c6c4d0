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
//!
//! [`ParameterServerCoordinator`] only routes: each input goes to the part that records it, and `decide` has the parts
//! decide, in order. Each part owns its own state, and shares the rest through [`JobState`].

mod adoption;
mod agent;
mod failure_history;
mod hang_detection;
mod heartbeat_loss;
mod job_state;
mod recovery;
mod round_planner;
mod seating;
mod tasks;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use flexor_api::Role;

use self::{
    agent::{Agent, GivenTask},
    heartbeat_loss::LossDetector,
    job_state::JobState,
    recovery::Recovery,
    round_planner::RoundPlanner,
};
use crate::{
    Activity, AgentState, AnyCoordinator, ContainerFailure, Directive, Hello, JobProgress, Notice, Order, PodName,
    PriorState, Refusal, Report, Roster, Round, ServerLoad, Settings, SizeConstraints, Stage, View,
    admission::check_capacity, clock::Clock,
};

/// Decides which pod runs which task of a parameter-server job, and when.
#[derive(Debug)]
pub struct ParameterServerCoordinator {
    job: JobState,
    losses: LossDetector,
    recovery: Recovery,
    planner: RoundPlanner,
    timeout: Option<Instant>,
}

impl ParameterServerCoordinator {
    /// It starts no round until [`AnyCoordinator::set_reserved_rounds`] allows one.
    pub fn new(settings: Settings, roster: Roster, prior: PriorState, now: Instant) -> Self {
        Self {
            job: JobState::new(settings, roster, prior, now),
            losses: LossDetector::default(),
            recovery: Recovery::default(),
            planner: RoundPlanner::default(),
            timeout: None,
        }
    }

    fn decide(&mut self, clock: &mut Clock) -> Activity {
        let job = &mut self.job;
        if let Some(waiting) = adoption::continue_takeover(job, &mut self.losses, clock) {
            return waiting;
        }
        self.losses.find_lost_pods(job, clock);
        self.recovery.handle_ended_tasks(job, clock.now);
        self.recovery.reset_restarts_if_earned(job, clock.now);
        if let Some(cause) = hang_detection::find_hang(job) {
            self.recovery.handle_hang(job, cause, clock.now);
        }
        if job.has_ended() {
            return job.activity.clone();
        }
        self.planner.release_seats(job);
        match job.tasks.chief_stage() {
            _ if self.losses.is_unreachable(job) => Activity::Unreachable,
            Some(Stage::Run) => self.planner.maintain_round(job, clock),
            Some(stage) => Activity::Stopping { planned: stage == Stage::Stop { planned: true } },
            None => self.planner.try_to_start_round(job, clock),
        }
    }
}

impl AnyCoordinator for ParameterServerCoordinator {
    fn advance(&mut self, now: Instant) {
        let mut clock = Clock::at(now);
        if !self.job.has_ended() {
            self.job.activity = self.decide(&mut clock);
        }
        self.timeout = clock.next;
    }

    fn set_settings(&mut self, settings: Settings) {
        self.job.settings = settings;
    }

    fn set_roster(&mut self, roster: Roster) {
        self.job.roster = roster;
    }

    fn set_reserved_rounds(&mut self, reserved: Round) {
        self.job.rounds.reserve(reserved);
    }

    fn handle_hello(&mut self, Hello { identity, report }: Hello, now: Instant) -> Result<(), Refusal> {
        let job = &mut self.job;
        let pod = identity.pod;
        match job.tasks.agents.get(&pod) {
            Some(known) if known.instance == identity.instance => {}
            Some(_) => return Err(Refusal::Never("a pod of a parameter-server job has one agent".into())),
            None => {
                if !job.roster.pods.contains_key(&pod) {
                    check_capacity(job.tasks.agents.len(), job.roster.pods.len())?;
                }
                job.tasks.agents.insert(pod.clone(), Agent::new(identity.instance, now));
                if let Some(task) = &report.task {
                    adoption::adopt(job, &pod, task, now);
                }
            }
        }
        self.handle_report(&pod, report, now);
        Ok(())
    }

    fn handle_report(&mut self, pod: &PodName, report: Report, now: Instant) {
        self.job.record_report(pod, report, now);
    }

    fn handle_close(&mut self, pod: &PodName) {
        if let Some(agent) = self.job.tasks.agents.get_mut(pod) {
            agent.liveness.record_close();
        }
    }

    fn handle_pod_failure(&mut self, pod: &PodName, failure: ContainerFailure, may_grow: bool, is_new_fault: bool) {
        self.recovery.handle_pod_failure(&mut self.job, pod, failure, may_grow, is_new_fault);
    }

    fn directive(&self, pod: &PodName) -> Directive {
        let job = &self.job;
        let agent = job.tasks.agents.get(pod);
        let given = agent.and_then(|agent| agent.given.as_ref());
        let order = match (&job.activity, given, agent.and_then(|agent| agent.dismissal.as_ref())) {
            (Activity::Failed(_, why), ..) => Order::Fail(why.clone()),
            (Activity::Trained, ..) => Order::Succeed,
            (_, Some(&GivenTask { task, stage, .. }), _) => Order::Task { task, stage },
            (.., Some(why)) => Order::Leave(why.clone()),
            _ => Order::Wait { imports: Arc::default(), spare: false, donor: None },
        };
        let has_begun = agent.and_then(Agent::task_report).is_some();
        let addresses = given.filter(|_| !has_begun).and_then(|given| given.addresses.clone());
        Directive { addresses, ..Directive::new(order, &job.settings) }
    }

    fn poll_notice(&mut self) -> Option<Notice> {
        self.job.notices.pop_front()
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.timeout
    }

    fn view(&self) -> View {
        let job = &self.job;
        let seated = BTreeSet::from_iter(job.tasks.seats.values());
        let state = |pod, agent: &Agent| match agent.liveness.lost_since() {
            Some(since) => AgentState::Lost(since),
            None if job.activity == Activity::Trained => AgentState::Finished { trained: job.tasks.is_chief(pod) },
            None if agent.dismissal.is_some() => AgentState::Dismissed,
            None if seated.contains(pod) => AgentState::Seated,
            None => AgentState::Idle,
        };
        let needs_routes = job.takeover.waiting_since().is_none() && job.sizes.servers > 0 && !job.has_ended();
        let routed = job.task_ids().filter(|_| needs_routes);
        View {
            activity: job.activity.clone(),
            round: job.rounds.latest(),
            restarts: job.restarts.used(),
            pods: job.tasks.agents.iter().map(|(pod, agent)| (pod.clone(), state(pod, agent))).collect(),
            wanted_routes: routed.map(|id| (id, job.tasks.seats.get(&id).cloned())).collect(),
            ..View::default()
        }
    }

    fn job_progress(&self) -> JobProgress {
        JobProgress { shards: self.job.finished_shards, ..JobProgress::default() }
    }

    fn next_round(&self) -> Round {
        self.job.rounds.next()
    }

    fn has_had_a_seat(&self, pod: &PodName) -> bool {
        self.job.tasks.agents.get(pod).is_some_and(|agent| agent.report.is_some())
    }

    fn size_constraints(&self) -> SizeConstraints {
        let min_pods = Role::ALL.map(|role| (role.pool().into(), self.job.minimum(role))).into();
        SizeConstraints { unit: 1, strategy: None, processes: Some(1), min_pods }
    }

    fn server_load(&self) -> Option<ServerLoad> {
        let job = &self.job;
        let running = |id| job.tasks.agent(id)?.task_report().filter(|report| report.outcome.is_none());
        let is_whole = job.task_ids().all(|id| id.role == Role::Evaluator || running(id).is_some());
        let servers = job.tasks.seats.iter().filter(|(id, _)| id.role == Role::Ps);
        let servers = servers.filter_map(|(id, pod)| Some((pod.clone(), running(*id)?.processor)));
        (is_whole && matches!(job.activity, Activity::Training { .. })).then(|| ServerLoad {
            round: job.rounds.latest(),
            workers: job.sizes.workers,
            servers: servers.collect(),
        })
    }
}
