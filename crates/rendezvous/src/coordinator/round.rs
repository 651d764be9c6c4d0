//! One round: its seats, which of them are lost, and why it ended.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Agents, Coordinator, hang};
use crate::{
    Assignment, BEATS_PER_TIMEOUT, Cause, Failure, FailureKind, LossReason, Outcome, PodName, PodPhase, Progress, Rank,
    Round, RoundLayout, Settings, Stage, Step, Work, clock::Clock,
};

/// How long the pods of a healthy round get to find a new operator. Tsuccessor calls may first go to the dead one.
pub const FAILOVER_WAIT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Current {
    pub number: Round,
    pub world_size: u32,
    /// A seat is vacant while a new coordinator has not heard from the pod that holds it.
    pub seats: Vec<Option<Seat>>,
    /// `None` if it is inherited. Its pods have had that from the coordinator before.
    pub round_layout: Option<Arc<RoundLayout>>,
    pub stage: Stage,
    /// When it started, or when it began to stop.
    pub since: Instant,
    /// The furthest that any pod has come.
    pub progress: Progress,
    pub last_step: Option<Instant>,
    /// A resize that waits for its moment: the pods after it, and since when.
    pub resize: Option<(u32, Instant)>,
    /// Why it is being stopped, if that was decided beforehand.
    pub plan: Option<Cause>,
    /// Why it is being stopped, if it has hung.
    pub hang: Option<Cause>,
    /// What is said of it while nothing moves.
    pub stall: Option<String>,
    /// The rank that the others keep waiting for, and what is said of it.
    pub straggler: Option<(Rank, String)>,
    /// Silence counts from here at the earliest: while no pod could be heard, it said nothing about any one.
    pub listening_since: Instant,
    pub vacancies_lost: bool,
    /// Whether the account has been set to the step that it resumed.
    pub is_accounted_for: bool,
    /// Since when its owner has wanted it stopped.
    pub halted_since: Option<Instant>,
}

#[derive(Debug)]
pub struct Seat {
    pub pod: PodName,
    pub work: Work,
    /// Whether its agent has reported that work.
    pub has_begun: bool,
    /// Whether its agent has said that it is leaving.
    pub leaving: bool,
    /// Whether its owner has said so, which may be heard first.
    pub given_up: bool,
    /// Whether a planned stop leaves it out of the next round.
    pub retires: bool,
    /// Whether that is because its owner has asked for it, who may yet call it off.
    pub is_unwanted: bool,
    pub lost: Option<LossReason>,
}

impl Seat {
    pub fn new(pod: PodName, assignment: Assignment) -> Self {
        let work = Work::new(assignment);
        Self {
            pod,
            work,
            has_begun: false,
            leaving: false,
            given_up: false,
            retires: false,
            is_unwanted: false,
            lost: None,
        }
    }

    pub fn is_leaving(&self) -> bool {
        !self.has_succeeded() && (self.leaving || (self.given_up && self.lost.is_none()))
    }

    fn has_succeeded(&self) -> bool {
        self.work.outcome == Some(Outcome::Succeeded)
    }
}

impl Current {
    pub fn new(number: Round, world_size: u32, seats: Vec<Option<Seat>>, now: Instant) -> Self {
        Self {
            number,
            world_size,
            seats,
            round_layout: None,
            stage: Stage::Run,
            since: now,
            progress: Progress::default(),
            last_step: None,
            resize: None,
            plan: None,
            hang: None,
            stall: None,
            straggler: None,
            listening_since: now,
            vacancies_lost: false,
            is_accounted_for: false,
            halted_since: None,
        }
    }

    pub fn size(&self) -> u32 {
        self.seats.len() as u32
    }

    pub fn taken(&self) -> impl Iterator<Item = &Seat> {
        self.seats.iter().flatten()
    }

    pub fn has_vacancies(&self) -> bool {
        self.seats.iter().any(Option::is_none)
    }

    pub fn is_stopping(&self) -> bool {
        matches!(self.stage, Stage::Stop { .. })
    }

    pub fn stop(&mut self, plan: Option<Cause>, now: Instant) {
        (self.stage, self.plan, self.since) = (Stage::Stop { planned: plan.is_some() }, plan, now);
        self.stall = None;
    }

    /// Takes in one pod's progress, and returns when its last step ended if that is news.
    pub fn record(&mut self, theirs: &Progress, now: Instant) -> Option<Instant> {
        let ours = &mut self.progress;
        ours.saved_steps = ours.saved_steps.max(theirs.saved_steps);
        ours.resumed_at = ours.resumed_at.or(theirs.resumed_at);
        ours.may_save |= theirs.may_save;
        if theirs.steps >= ours.steps {
            ours.snapshot_step = theirs.snapshot_step.or(ours.snapshot_step);
        }
        if theirs.steps <= ours.steps {
            return None;
        }
        (ours.steps, ours.trained) = (theirs.steps, theirs.trained);
        self.last_step = self.last_step.max(now.checked_sub(theirs.idle));
        self.last_step
    }

    pub fn is_heard(&self, agents: &Agents, settings: &Settings, now: Instant) -> bool {
        self.taken().any(|seat| seat.lost.is_none() && agents[&seat.pod].is_heard(settings, now))
    }

    pub fn has_succeeded(&self) -> bool {
        !self.has_vacancies() && self.taken().all(Seat::has_succeeded)
    }

    pub fn is_finishing(&self) -> bool {
        self.taken().any(Seat::has_succeeded)
    }

    /// Whether some pod's workers have ended without success, or are given up for lost.
    pub fn is_broken(&self) -> bool {
        let broken = |seat: &Seat| !seat.has_succeeded() && (seat.lost.is_some() || seat.work.outcome.is_some());
        self.vacancies_lost || self.taken().any(broken)
    }

    /// Whether no process of it is left, on any pod that is not lost.
    pub fn has_ended(&self) -> bool {
        (self.vacancies_lost || !self.has_vacancies())
            && self.taken().all(|seat| seat.work.ended || seat.lost.is_some())
    }

    /// Whether it may have loaded a snapshot that the account has not heard of. Only the pod with rank 0 can tell.
    pub fn has_unreported_start(&self) -> bool {
        let first = self.seats.first().and_then(Option::as_ref);
        !self.is_accounted_for && first.is_none_or(|seat| seat.lost.is_some() || seat.work.restored.is_some())
    }

    /// Marks the seats whose pods are lost.
    pub fn find_losses(&mut self, coordinator: &Coordinator, clock: &mut Clock) {
        let (agents, roster, settings) = (&coordinator.agents, coordinator.roster.as_ref(), &coordinator.settings);
        let timeout = settings.heartbeat_timeout;
        let broken = self.is_stopping() || self.is_broken();
        // A round that is wholly silent may be training behind a partition. Only the roster can give its pods up.
        // With no roster, the agent that hosts the coordinator is heard unless the whole job has been stopped.
        let can_judge = match roster {
            Some(_) => self.is_heard(agents, settings, clock.now),
            None => agents.values().any(|agent| agent.is_heard(settings, clock.now)),
        };
        let last_step = self.last_step.filter(|_| !broken);
        // Silence is not death while steps advance, however slow they are. News of a step comes with a heartbeat.
        let stall = timeout.max(self.progress.time_of(Step(1)) * 2 + timeout / BEATS_PER_TIMEOUT);
        let patience = |since: Instant, wait: Duration| last_step.map_or(since, |step| step + stall).max(since + wait);

        for seat in self.seats.iter_mut().flatten().filter(|seat| seat.lost.is_none()) {
            let agent = &agents[&seat.pod];
            let given_up = roster.is_some_and(|roster| roster.standing(&seat.pod) == PodPhase::Leaving);
            seat.leaving |= agent.report.leaving;
            seat.given_up = given_up && agent.is_heard(settings, clock.now);

            let silent = if given_up {
                clock.reached(agent.heard + timeout)
            } else {
                can_judge && clock.reached(patience(agent.heard.max(self.listening_since), timeout))
            };
            if !agent.connected && (given_up || seat.leaving || (broken && can_judge)) {
                seat.lost = Some(LossReason::Closed);
            } else if silent {
                seat.lost = Some(LossReason::Silent(clock.now - agent.heard));
            }
        }

        if self.has_vacancies() {
            let none_left = roster.is_some() && !coordinator.has_unheard_pods();
            let wait = match (broken, roster.is_some() && !none_left) {
                (true, _) => settings.reconnect_wait,
                (false, true) => timeout.max(FAILOVER_WAIT),
                (false, false) => timeout,
            };
            self.vacancies_lost |= (can_judge || none_left) && clock.reached(patience(self.listening_since, wait));
        }
    }

    /// The first cause of a round that has ended. Failures that a loss explains are only its echoes.
    pub fn diagnose(&self) -> Cause {
        let outcomes = || self.taken().filter_map(|seat| Some((seat.pod.clone(), seat.work.outcome.as_ref()?)));
        let failures = outcomes().filter_map(|(pod, outcome)| match outcome {
            Outcome::Failed(failure) => Some((pod, failure.clone())),
            _ => None,
        });
        let first_failure: Option<(PodName, Failure)> = failures.min_by_key(|(_, failure)| failure.kind);

        let hardware = first_failure.clone().filter(|(_, failure)| failure.kind == FailureKind::Hardware);
        let left = || self.taken().find(|seat| seat.is_leaving()).map(|seat| Cause::PodLeft(seat.pod.clone()));
        let unfinished = || self.taken().filter(|seat| !seat.has_succeeded());
        let lost = || unfinished().find_map(|seat| Some(Cause::PodLost(Some(seat.pod.clone()), seat.lost?)));
        let absent = Cause::PodLost(None, LossReason::Closed);
        // A pod that fails while the coordinator is away looks like a partition to its neighbour.
        let has_own_fault = first_failure.as_ref().is_some_and(|(_, failure)| failure.kind < FailureKind::Network);
        let given_up = || {
            outcomes().find_map(|(pod, outcome)| match outcome {
                Outcome::Fenced if !has_own_fault => Some(Cause::Partitioned(pod)),
                Outcome::NeedsColdStart(why) => Some(Cause::ColdStart(pod, why.clone())),
                _ => None,
            })
        };

        let blame = |(pod, failure): (PodName, Failure)| match failure.kind {
            _ if failure.is_hang => Cause::WorkerHung(Some(pod.clone()), format!("in pod {pod}, {failure}")),
            FailureKind::Timeout => hang::explain_timeout(self, pod, failure),
            _ => Cause::WorkerFailed(pod, failure),
        };

        (hardware.map(blame))
            .or_else(left)
            .or_else(lost)
            .or_else(|| self.plan.clone())
            .or_else(|| self.vacancies_lost.then(|| absent.clone()))
            .or_else(given_up)
            .or_else(|| self.hang.clone())
            .or_else(|| first_failure.map(blame))
            .unwrap_or(absent)
    }
}
