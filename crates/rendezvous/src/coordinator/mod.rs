//! The coordinator of an all-reduce job, all of whose workers are in one process group.
//!
//! [`Coordinator`] only routes: each input goes to the parts that record it, and [`Coordinator::advance`] has the parts
//! decide, in order. Each part owns its own state, and reads the rest from [`JobState`] and the [`ActiveRound`].

mod account;
mod admission;
mod adoption;
mod agent;
mod candidates;
mod diagnosis;
mod failure_history;
mod hang_detection;
mod health_check;
mod heartbeat_loss;
mod imports;
mod in_place;
mod job_state;
mod layout;
mod lost_work;
mod membership;
mod next_round;
mod planned_stop;
mod recovery;
mod retirement;
mod round;
mod seat;
mod sizing;
mod snapshots;
mod straggler;
mod strategy;
mod successors;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Instant,
};

use self::{
    agent::{Agent, Health},
    candidates::Candidates,
    health_check::HealthChecks,
    imports::Imports,
    in_place::InPlace,
    job_state::JobState,
    lost_work::LostWork,
    next_round::NextRound,
    recovery::{Finding, Recovery},
    round::ActiveRound,
    seat::Seat,
    snapshots::Snapshots,
    straggler::Stragglers,
    strategy::Strategies,
    successors::Successors,
};
use crate::{
    Activity, AgentState, AnyCoordinator, Cause, ContainerFailure, Directive, Hello, JobProgress, LossReason, Notice,
    Order, PodName, PriorState, Refusal, Report, Restart, Roster, Round, RoundMetrics, Settings, SizeConstraints, View,
    Work, clock::Clock,
};

/// Decides the rounds of one job.
#[derive(Debug)]
pub struct Coordinator {
    job: JobState,
    round: Option<ActiveRound>,
    next_round: NextRound,
    recovery: Recovery,
    in_place: InPlace,
    lost_work: LostWork,
    health_checks: HealthChecks,
    stragglers: Stragglers,
    strategies: Strategies,
    snapshots: Snapshots,
    successors: Successors,
    imports: Imports,
    notices: VecDeque<Notice>,
    timeout: Option<Instant>,
}

impl Coordinator {
    /// A coordinator with no roster. It accepts any agent, and needs no reserve of round numbers.
    pub fn open(settings: Settings, now: Instant) -> Self {
        let mut coordinator = Self::with_roster(settings, Roster::default(), PriorState::default(), now);
        coordinator.job.roster = None;
        coordinator.job.rounds.reserve(Round(u64::MAX));
        coordinator
    }

    /// A coordinator for the pods on a roster. It starts no round until [`Self::set_reserved_rounds`] allows one.
    pub fn with_roster(settings: Settings, roster: Roster, prior: PriorState, now: Instant) -> Self {
        Self {
            job: JobState::new(settings, roster, prior, now),
            round: None,
            next_round: NextRound::default(),
            recovery: Recovery::default(),
            in_place: InPlace::default(),
            lost_work: LostWork::default(),
            health_checks: HealthChecks::default(),
            stragglers: Stragglers::default(),
            strategies: Strategies::default(),
            snapshots: Snapshots::default(),
            successors: Successors::default(),
            imports: Imports::default(),
            notices: VecDeque::new(),
            timeout: None,
        }
    }
}

impl AnyCoordinator for Coordinator {
    fn advance(&mut self, now: Instant) {
        let clock = &mut Clock::at(now);
        if !self.job.has_failed() {
            self.notices.extend(self.strategies.review(&self.job));
            self.continue_health_check(now);
            self.count_lost_work(now);
            self.find_lost_seats(clock);
            self.finish_round_if_it_succeeded();
            self.stop_round_if_it_cannot_go_on(clock);
            self.watch_for_stragglers();
            self.work_toward_a_planned_stop(clock);
            self.follow_stopping_round(clock);
            self.mark_agents_of_lost_seats(now);
            self.close_round_if_it_has_ended(clock);
        }
        heartbeat_loss::review_idle_agents(&mut self.job, self.round.as_ref().map(|round| &round.seats), clock);
        if !self.job.has_failed() {
            let obstacle = self.start_round_if_there_is_none(clock).err();
            self.begin_health_check(now);
            self.job.activity = self.activity(obstacle, clock);
        }
        self.notices.extend(self.snapshots.review(&self.job, self.round.as_ref(), clock));
        self.successors = Successors::find(&self.job, now);
        self.timeout = clock.next;
    }

    fn set_settings(&mut self, settings: Settings) {
        self.job.settings = settings;
    }

    fn set_roster(&mut self, roster: Roster) {
        self.imports.follow_roster(&roster);
        self.job.roster = Some(roster);
    }

    fn set_reserved_rounds(&mut self, reserved: Round) {
        self.job.rounds.reserve(reserved);
    }

    fn handle_hello(&mut self, Hello { identity, report }: Hello, now: Instant) -> Result<(), Refusal> {
        admission::check(&self.job, &identity, now)?;
        let pod = identity.pod.clone();
        self.job.account.record_finished_launches(identity.launch);
        if !self.job.knows(&identity) {
            // A new agent in a seated pod means that the old one has died, and its workers with it.
            if let Some(seat) = self.seat_mut(&pod) {
                seat.lost = Some(LossReason::Closed);
            }
            self.job.add_agent(identity, now);
        }
        if let Some(work) = &report.work {
            adoption::adopt(&mut self.job, &mut self.round, &pod, work, now);
        }
        self.handle_report(&pod, report, now);
        Ok(())
    }

    /// Each part takes its share of the report. Some compare it with the agent's last, which is replaced at the end.
    fn handle_report(&mut self, pod: &PodName, mut report: Report, now: Instant) {
        if let Some(round) = &mut self.round {
            round.losses.record_heartbeat(&self.job, &round.seats, pod, now);
        }
        let workers = (&report).into();
        self.imports.record(self.job.agents.get(pod), &mut report);
        self.notices.extend(self.snapshots.record(&self.job, self.round.as_ref(), pod, &mut report));
        if let Some(work) = &report.work {
            self.record_steps(pod, work, now);
        }
        if let Some((work, seat)) = report.work.take().zip(self.seat_mut(pod)) {
            seat.record(work);
        }
        if let Some(result) = report.health_check.take() {
            self.health_checks.record(pod, &result);
        }
        if let Some(agent) = self.job.agents.get_mut(pod) {
            agent.report = report;
            agent.workers = workers;
            agent.liveness.record_heartbeat(now);
        }
    }

    fn handle_close(&mut self, pod: &PodName) {
        if let Some(agent) = self.job.agents.get_mut(pod) {
            agent.liveness.record_close();
        }
    }

    fn handle_pod_failure(&mut self, pod: &PodName, failure: ContainerFailure, may_grow: bool, is_new_fault: bool) {
        let round = self.round.as_ref();
        let notice = self.recovery.handle_pod_failure(&mut self.job, round, pod, failure, may_grow, is_new_fault);
        self.notices.extend(notice);
    }

    fn directive(&self, pod: &PodName) -> Directive {
        let job = &self.job;
        let round = self.round.as_ref();
        let seat = self.seat(pod);
        let retires = retirement::retires(job, round, pod);
        let needs_the_layout = seat.is_some_and(|seat| !seat.has_begun);
        let candidates = Candidates::new(job, &self.strategies, &self.health_checks);
        let joined = round.filter(|_| seat.is_none());
        let (prepare, prepared_layout) = joined.and_then(|round| in_place::preparation(candidates, round, pod)).unzip();
        let round_layout = round.filter(|_| needs_the_layout).and_then(|round| round.layout.clone());
        Directive {
            retires,
            successors: self.successors.of(job, pod).filter(|_| retires).cloned(),
            halted: job.is_halted() && !self.snapshots.awaits_the_rounds_end(round),
            peers: self.snapshots.peers_for(seat),
            cold_imports: self.imports.cold(),
            persist: self.snapshots.persist_request_for(job, pod),
            keeps_workers: seat.is_none() && self.in_place.keeps_workers(candidates, round, pod),
            prepare,
            round_layout: round_layout.or(prepared_layout),
            ..Directive::new(self.order(pod, seat), &job.settings)
        }
    }

    fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.timeout
    }

    fn view(&self) -> View {
        let job = &self.job;
        let round = self.round.as_ref();
        View {
            activity: job.activity.clone(),
            round: job.rounds.latest(),
            restarts: job.restarts.used(),
            ledger: job.account.ledger.clone(),
            pods: job.agents.iter().map(|(pod, agent)| (pod.clone(), self.agent_state(agent))).collect(),
            notes: job.notes(),
            checkpoints: self.snapshots.summary(job),
            storing: self.snapshots.storing().clone(),
            needs_successors: successors::are_needed(job),
            is_end_unstored: snapshots::is_end_unstored(job),
            stall: round.and_then(|round| round.stall.clone()),
            straggler: round.and_then(|round| self.stragglers.describe(round)),
            strategy_refusal: self.strategies.refusal(),
            refuses_newer_pods: self.strategies.refuses_newer_pods(),
            wanted_routes: BTreeMap::new(),
        }
    }

    fn job_progress(&self) -> JobProgress {
        self.job.account.job_progress(&self.round.as_ref().map(|round| round.progress).unwrap_or_default())
    }

    fn next_round(&self) -> Round {
        self.job.rounds.next()
    }

    fn has_had_a_seat(&self, pod: &PodName) -> bool {
        self.job.agents.get(pod).is_some_and(|agent| agent.last_seat.is_some())
    }

    fn size_constraints(&self) -> SizeConstraints {
        sizing::size_constraints(&self.job, self.strategies.in_force())
    }

    fn round_metrics(&self) -> Option<RoundMetrics> {
        sizing::round_metrics(self.round.as_ref()?)
    }
}

/// The steps of [`Coordinator::advance`], in its order.
impl Coordinator {
    fn continue_health_check(&mut self, now: Instant) {
        let findings = self.health_checks.advance(&mut self.job, now);
        self.report(findings);
    }

    fn count_lost_work(&mut self, now: Instant) {
        let Some(round) = &mut self.round else { return };
        let Some(restart) = self.lost_work.count(&mut self.job, round, now) else { return };
        let why_restarted = self.in_place.take_why_restarted();
        self.notices.push_back(Notice::Restarted(Restart { why_restarted, ..restart }));
    }

    fn find_lost_seats(&mut self, clock: &mut Clock) {
        let Some(round) = &mut self.round else { return };
        round.find_lost_seats(&self.job, clock);
    }

    fn finish_round_if_it_succeeded(&mut self) {
        let Some(round) = self.round.take_if(|round| round.seats.have_all_succeeded()) else { return };
        self.job.account.finish(round.number(), &round.progress);
    }

    fn stop_round_if_it_cannot_go_on(&mut self, clock: &mut Clock) {
        let Some(round) = self.round.as_mut().filter(|round| !round.is_stopping()) else { return };
        self.notices.extend(round.stop_if_it_cannot_go_on(&self.job, clock));
    }

    fn watch_for_stragglers(&mut self) {
        let Some(round) = self.round.as_ref().filter(|round| !round.is_stopping()) else { return };
        let finding = self.stragglers.watch(&self.job, round);
        self.report(finding);
    }

    fn work_toward_a_planned_stop(&mut self, clock: &mut Clock) {
        let Some(round) = self.round.as_mut().filter(|round| !round.is_stopping()) else { return };
        let candidates = Candidates::new(&self.job, &self.strategies, &self.health_checks);
        let resize = self.next_round.resize(candidates, round, clock);
        round.work_toward_a_planned_stop(&self.job, resize, clock);
    }

    fn follow_stopping_round(&mut self, clock: &mut Clock) {
        let Some(round) = self.round.as_mut().filter(|round| round.is_stopping()) else { return };
        let candidates = Candidates::new(&self.job, &self.strategies, &self.health_checks);
        retirement::update(candidates, round, clock.now);
        self.in_place.begin_stop(candidates, round, clock.now);
        // A closed connection is a loss once the round is stopping, which it may not have been earlier in this pass.
        round.find_lost_seats(&self.job, clock);
    }

    fn mark_agents_of_lost_seats(&mut self, now: Instant) {
        let Some(round) = &self.round else { return };
        heartbeat_loss::mark_agents_of_lost_seats(&mut self.job, &round.seats, now);
    }

    fn close_round_if_it_has_ended(&mut self, clock: &mut Clock) {
        let Some(round) = self.round.as_ref().filter(|round| round.can_close()) else { return };
        let job = &mut self.job;
        let cause = if job.is_halted() { Cause::Halted } else { diagnosis::diagnose(round) };
        let Some(remedy) = self.recovery.decide(job, round, &cause, clock) else { return };
        self.lost_work.close_round(job, round, &cause);
        self.in_place.close_round(round);
        health_check::mark_suspects(job, round, &cause);
        if let Some(failed) = self.strategies.count_size_mismatch(job, round) {
            job.activity = failed;
        }
        self.notices.push_back(self.recovery.apply(job, round.number(), cause, remedy, &round.progress));
        self.round = None;
    }

    /// The error says why no round can start.
    fn start_round_if_there_is_none(&mut self, clock: &mut Clock) -> Result<(), Activity> {
        if self.round.is_some() {
            return Ok(());
        }
        let candidates = Candidates::new(&self.job, &self.strategies, &self.health_checks);
        let survivors = self.in_place.choose_members(candidates, clock.now);
        let is_in_place = survivors.is_some();
        let members = match survivors {
            Some(members) if self.job.rounds.is_next_reserved() => members,
            Some(_) => return Err(Activity::Gathering),
            None => self.next_round.choose_members(candidates, self.recovery.resume_at(&self.job), clock)?,
        };
        self.in_place.begin_round();
        let round = self.next_round.start(&mut self.job, self.strategies.in_force(), members, is_in_place, clock.now);
        let pods = round.seats.count();
        self.notices.push_back(Notice::Started { round: round.number(), pods, world_size: round.world_size });
        self.round = Some(round);
        Ok(())
    }

    fn begin_health_check(&mut self, now: Instant) {
        let findings = self.health_checks.begin_if_needed(&mut self.job, self.round.as_ref(), now);
        self.report(findings);
    }

    fn activity(&self, obstacle: Option<Activity>, clock: &mut Clock) -> Activity {
        match obstacle {
            Some(Activity::Waiting(_) | Activity::Gathering) if self.health_checks.is_running() => Activity::Checking,
            Some(obstacle) => obstacle,
            None => self.round.as_ref().map_or(Activity::Gathering, |round| round.activity(&self.job, clock)),
        }
    }
}

impl Coordinator {
    fn report(&mut self, findings: impl IntoIterator<Item = Finding>) {
        for finding in findings {
            self.notices.push_back(self.recovery.report(&mut self.job, finding));
        }
    }

    /// Steps count even if the pod's seat was given up for lost, because its workers may have trained on.
    fn record_steps(&mut self, pod: &PodName, work: &Work, now: Instant) {
        let Some(round) = self.round.as_mut().filter(|round| round.number() == work.assignment.round) else { return };
        let was_given_the_seat = self.job.agents.get(pod).is_some_and(|agent| agent.was_given(&work.assignment));
        if was_given_the_seat && let Some(last_step) = round.record_progress(&work.progress, now) {
            self.notices.extend(self.job.record_steps(&round.progress, last_step));
        }
    }

    fn order(&self, pod: &PodName, seat: Option<&Seat>) -> Order {
        let agent = self.job.agents.get(pod);
        let round = self.round.as_ref();
        if let Activity::Failed(_, why) = &self.job.activity {
            Order::Fail(why.clone())
        } else if agent.is_some_and(|agent| self.job.has_finished(agent)) {
            Order::Succeed
        } else if let Some((round, seat)) = round.zip(seat) {
            Order::Round { assignment: seat.work.assignment, stage: round.stage(seat) }
        } else if let Some(order) = self.health_checks.order_for(pod) {
            order
        } else if let Some(Agent { health: Health::Dismissed(why), .. }) = agent {
            Order::Leave(why.clone())
        } else {
            // A joiner gets its state from a live peer, and needs no snapshot.
            let candidates = Candidates::new(&self.job, &self.strategies, &self.health_checks);
            let restarted = round.filter(|round| !in_place::accepts_joiners(candidates, round));
            let donor = restarted.and_then(|round| snapshots::donor(&self.job, round));
            Order::Wait { imports: self.imports.preloaded(), spare: round.is_some(), donor }
        }
    }

    fn agent_state(&self, agent: &Agent) -> AgentState {
        match agent.liveness.lost_since() {
            _ if self.job.has_finished(agent) => {
                AgentState::Finished { trained: agent.was_in(Round(self.job.account.ledger.round)) }
            }
            None if agent.is_dismissed() => AgentState::Dismissed,
            _ if round::seat_of(self.round.as_ref(), agent).is_some() => AgentState::Seated,
            Some(since) => AgentState::Lost(since),
            None if agent.report.offer.is_none() => AgentState::Warming,
            None => AgentState::Idle,
        }
    }

    fn seat(&self, pod: &PodName) -> Option<&Seat> {
        self.round.as_ref()?.seats.of(self.job.agents.get(pod)?)
    }

    fn seat_mut(&mut self, pod: &PodName) -> Option<&mut Seat> {
        self.round.as_mut()?.seats.of_mut(self.job.agents.get(pod)?)
    }
}
