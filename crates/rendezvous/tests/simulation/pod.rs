//! The agent's real state machine, over a model of its workers.

use std::time::{Duration, Instant};

use fastrand::Rng;
use flexor_rendezvous::{
    AgentAction, Assignment, Checkpoints, Destination, Directive, Failure, FailureKind, HealthCheckResult,
    InPlaceSupport, Joiner, Member, Occupancy, Offer, Outcome, Parked, PodName, Release, Report, Round, Stage, Step,
    Store, Work,
};

use crate::live_state::LiveState;

const GRACE: Duration = Duration::from_secs(30);
const PARKED_TIMEOUT: Duration = Duration::from_secs(60);

/// A snapshot: the round that took it, and the job's step.
pub type SnapshotId = (Round, u64);

/// What a pod cannot reach.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Partition {
    Coordinator,
    Everything,
}

#[derive(Debug)]
pub struct Pod {
    pub name: PodName,
    pub id: u32,
    pub is_alive: bool,
    /// Whether it fails health checks.
    pub is_faulty: bool,
    pub partition: Option<(Partition, Instant)>,
    pub report: Report,
    /// When its owner began to delete it.
    pub deleted: Option<Instant>,
    /// The latest that its keeper holds. In this model each keeper has all the parts.
    pub snapshot: SnapshotId,
    /// The latest that it has seen with a pod that stays.
    pub handed_over: SnapshotId,
    /// Where its snapshot is being sent.
    pub destination: Option<Destination>,
    /// What its workers hold, if the script is resizable and they have taken a step.
    pub live: Option<LiveState>,
    is_resizable: bool,
    parked_at: Option<Instant>,
    warm_at: Instant,
    stage: Stage,
    /// When the workers that are being stopped will be gone.
    ends_at: Option<Instant>,
    member: Member,
    checking: Option<Assignment>,
    /// With no connection: when its neighbour last answered, and how long that may be ago.
    watch: Option<(Instant, Duration)>,
}

pub fn up_to(milliseconds: u64, random: &mut Rng) -> Duration {
    Duration::from_millis(random.u64(..=milliseconds))
}

impl Pod {
    pub fn new(id: u32, is_resizable: bool, warm_at: Instant) -> Self {
        Self {
            name: format!("pod-{id}").as_str().into(),
            id,
            is_alive: true,
            is_faulty: false,
            partition: None,
            report: Report {
                checkpoints: Some(Checkpoints {
                    keeper: Some(([10, 0, 0, 2], id as u16).into()),
                    ..Default::default()
                }),
                ..Report::default()
            },
            snapshot: SnapshotId::default(),
            handed_over: SnapshotId::default(),
            destination: None,
            deleted: None,
            live: None,
            is_resizable,
            parked_at: None,
            warm_at,
            stage: Stage::Run,
            ends_at: None,
            member: Member::new(GRACE),
            checking: None,
            watch: None,
        }
    }

    pub fn reaches_peers(&self) -> bool {
        !matches!(self.partition, Some((Partition::Everything, _)))
    }

    /// Its part in a round whose workers are running.
    pub fn training(&self) -> Option<&Work> {
        self.report.work.as_ref().filter(|work| self.is_alive && work.outcome.is_none() && work.parked.is_none())
    }

    pub fn is_pausing(&self) -> bool {
        matches!(self.stage, Stage::AwaitSave | Stage::Hold { .. })
    }

    pub fn trains_in(&self, round: Round) -> bool {
        self.training().is_some_and(|work| work.assignment.round == round)
    }

    pub fn release(&mut self) -> &mut Option<Release> {
        &mut self.report.checkpoints.as_mut().unwrap().release
    }

    pub fn obey(&mut self, directive: Directive, now: Instant) {
        let actions = self.member.handle_directive(directive, self.occupancy(), now);
        self.watch = None;
        self.carry_out(actions);
    }

    pub fn fail(&mut self, kind: FailureKind) {
        self.stop(Outcome::Failed(Failure { kind, ..Failure::default() }));
    }

    /// One of its collectives fails, because a peer has gone.
    pub fn lose_peer(&mut self) {
        match self.report.work.as_mut().filter(|work| work.in_place.is_some()) {
            Some(work) => {
                work.collective_failure = Some(Failure { kind: FailureKind::PeerFailed, ..Failure::default() }.into());
            }
            None => self.fail(FailureKind::PeerFailed),
        }
    }

    /// Takes a step, and saves it.
    pub fn step(&mut self, snapshot: SnapshotId, length: Duration) {
        let Some(Work { progress, in_place, .. }) = &mut self.report.work else { return };
        *in_place = self.is_resizable.then_some(InPlaceSupport::Full);
        self.snapshot = snapshot;
        progress.snapshot_step = Some(snapshot.1);
        progress.steps.0 += 1;
        progress.trained += length;
        progress.idle = Duration::ZERO;
        progress.saved_steps = Some(progress.steps);
    }

    pub fn advance(
        &mut self,
        is_connected: bool,
        reaches_neighbour: bool,
        tick: Duration,
        now: Instant,
        random: &mut Rng,
    ) {
        self.partition.take_if(|(_, until)| now >= *until);
        if !is_connected && let Some((_, timeout)) = self.member.handle_disconnect(String::new()) {
            self.watch = Some((now, timeout));
        }
        match &mut self.watch {
            Some((seen, _)) if reaches_neighbour => *seen = now,
            Some((seen, timeout)) if now >= *seen + *timeout => self.carry_out(vec![self.member.handle_isolation()]),
            _ => {}
        }
        if self.deleted.is_some() && self.reaches_peers() {
            self.member.leave(now);
        }
        let actions = self.member.handle_occupancy(self.occupancy());
        self.carry_out(actions);
        self.carry_out(self.member.advance(now).0);
        self.advance_parking(now, random);
        self.report.leaving = self.member.is_leaving();

        if let Some(assignment) = self.checking.take_if(|_| random.bool()) {
            let result = if self.is_faulty { Err(String::new()) } else { Ok(1) };
            self.report.health_check = Some(HealthCheckResult { assignment, result });
        }
        if let Some(work) = &mut self.report.work {
            work.held = matches!(self.stage, Stage::Hold { .. });
            work.progress.paused = self.stage != Stage::Run && work.progress.saved_steps.is_some();
            work.progress.idle += tick;
            work.ended = work.outcome.is_some() && now >= *self.ends_at.get_or_insert(now + up_to(600, random));
        }
        if now >= self.warm_at && self.occupancy() != Occupancy::Busy {
            let address = ([10, 0, 0, 1], self.id as u16).into();
            self.report.offer = Some(Offer { store: Store { address, served: true, shards_port: 1 }, beacon: address });
        }
        let destination = self.member.destination().filter(|_| self.is_idle());
        if std::mem::replace(&mut self.destination, destination) != destination {
            *self.release() = None;
        }
        let is_killed = self.deleted.is_some_and(|deleted| now >= deleted + GRACE);
        self.is_alive &= !(self.report.leaving && self.is_idle() && (self.release().is_some() || is_killed));
    }

    fn is_idle(&self) -> bool {
        self.checking.is_none()
            && self.report.joiner.is_none()
            && self.report.work.as_ref().is_none_or(|work| work.ended)
    }

    fn occupancy(&self) -> Occupancy {
        let is_parked = self.report.work.as_ref().is_some_and(|work| work.parked.is_some() && work.outcome.is_none());
        if self.is_idle() {
            Occupancy::Idle
        } else if is_parked || self.report.joiner == Some(Joiner::Ready) {
            Occupancy::Waiting
        } else {
            Occupancy::Busy
        }
    }

    fn advance_parking(&mut self, now: Instant, random: &mut Rng) {
        if self.report.joiner == Some(Joiner::Preparing) && random.u32(..10) == 0 {
            self.report.joiner = Some(Joiner::Ready);
        }
        let Some(work) = self.report.work.as_mut().filter(|work| work.outcome.is_none()) else { return };
        let is_due = work.parked.is_none() && (self.stage == Stage::Park || work.collective_failure.is_some());
        if self.parked_at.is_some_and(|at| now >= at + PARKED_TIMEOUT) || (is_due && self.live.is_none()) {
            self.stop(Outcome::Stopped);
        } else if is_due && random.bool() {
            let between_steps = self.live.filter(LiveState::is_between_steps).map(|live| Step(live.step));
            work.parked = Some(Parked { between_steps });
            self.parked_at = Some(now);
        }
    }

    fn carry_out(&mut self, actions: Vec<AgentAction>) {
        for action in actions {
            match action {
                AgentAction::Begin(given) => {
                    let goes_on = given.is_in_place && self.occupancy() == Occupancy::Waiting;
                    self.live = self.live.filter(|_| goes_on);
                    self.report.work = Some(Work {
                        in_place: goes_on.then_some(InPlaceSupport::Full),
                        outcome: (given.is_in_place && !goes_on).then_some(Outcome::Stopped),
                        ..Work::new(given)
                    });
                    self.report.joiner = None;
                    self.report.offer = None;
                    self.ends_at = None;
                    self.parked_at = None;
                }
                AgentAction::Prepare(_) => {
                    self.live = None;
                    self.report.work = None;
                    self.report.joiner = Some(Joiner::Preparing);
                    self.report.offer = None;
                }
                AgentAction::Enter(stage) => self.stage = stage,
                AgentAction::Stop { outcome, .. } => self.stop(outcome),
                AgentAction::Check(given) => {
                    self.checking = Some(given);
                    self.report.offer = None;
                }
                AgentAction::CancelHealthCheck => {
                    let called_off = self
                        .checking
                        .take()
                        .map(|assignment| HealthCheckResult { assignment, result: Err(String::new()) });
                    self.report.health_check = called_off.or(self.report.health_check.take());
                }
            }
        }
    }

    fn stop(&mut self, outcome: Outcome) {
        self.report.joiner = None;
        if let Some(work) = &mut self.report.work {
            work.outcome.get_or_insert(outcome);
        }
    }
}
