//! The network, the operator and the faults around a coordinator, and what must hold among them.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::{Duration, Instant},
};

use fastrand::Rng;
use flexor_api::{ElasticJobStatus, defaults::HEARTBEAT_TIMEOUT};
use flexor_rendezvous::{
    AgentState, AnyCoordinator, Assignment, Cause, Coordinator, Destination, Directive, FailureKind, Flags,
    HEARTBEATS_PER_TIMEOUT, Hello, Identity, Notice, Order, PodPhase, PoolSize, QUICK_HEARTBEAT, Release, Report,
    Restart, Restored, Roster, RosterEntry, Round, Settings, Step, Work,
};

use crate::{
    live_state::LiveState,
    pod::{Partition, Pod, SnapshotId, up_to},
    reported_steps::ReportedSteps,
};

const TICK: Duration = Duration::from_millis(100);
const FAULT_PERIOD: Duration = Duration::from_secs(60);
/// How soon after the last fault the job must train at its full size.
const RECOVERY_DEADLINE: Duration = Duration::from_secs(240);
const MIN_PODS: u32 = 2;

/// A connection, which delays messages and keeps their order. Different ones overtake each other.
struct Link {
    reports: VecDeque<(Instant, Report)>,
    directives: VecDeque<(Instant, Directive)>,
    is_greeted: bool,
    last_report: Option<(Instant, Report)>,
    last_directive: Option<(Instant, Directive)>,
    last_heard: Instant,
}

pub struct RoundCounts {
    pub all: usize,
    /// Those that went on in place, and took a step.
    pub in_place: usize,
}

pub struct World {
    random: Rng,
    began: Instant,
    now: Instant,
    coordinator: Option<Coordinator>,
    next_leader: Instant,
    /// What the operator has stored, which lags behind what its coordinator knows.
    status: ElasticJobStatus,
    replicas: u32,
    checks: bool,
    /// Whether the script is a Loop, which says its first step. Another's is worked out from what it loads.
    is_loop: bool,
    is_resizable: bool,
    pods: BTreeMap<u32, Pod>,
    links: BTreeMap<u32, Link>,
    /// Every seat that was ever given out, and to which pod.
    seats: BTreeMap<(Round, u32), (u32, Assignment)>,
    started: Vec<Round>,
    /// The latest round that has taken a step, and its size.
    stepped: (Round, u32),
    stored: SnapshotId,
    storage_hangs_until: Instant,
    suspended_until: Instant,
    /// For each round that has taken a step: the step that it resumed, and the last that it took.
    spans: BTreeMap<Round, (u64, u64)>,
    /// The rounds of which status has last_heard what they loaded, and those of which only the coordinator has.
    accounted: BTreeSet<Round>,
    noted: BTreeSet<Round>,
    reported: ReportedSteps,
    /// What a new coordinator would know of that.
    reported_in_status: ReportedSteps,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let now = Instant::now() + Duration::from_secs(86_400);
        let mut random = Rng::with_seed(seed);
        Self {
            replicas: random.u32(MIN_PODS..=6),
            checks: random.bool(),
            is_loop: !seed.is_multiple_of(3),
            is_resizable: seed % 3 == 2,
            random,
            began: now,
            now,
            coordinator: None,
            next_leader: now,
            status: ElasticJobStatus::default(),
            pods: BTreeMap::new(),
            links: BTreeMap::new(),
            seats: BTreeMap::new(),
            started: Vec::new(),
            stepped: (Round(0), 0),
            stored: SnapshotId::default(),
            storage_hangs_until: now,
            suspended_until: now,
            spans: BTreeMap::new(),
            accounted: BTreeSet::new(),
            noted: BTreeSet::new(),
            reported: ReportedSteps::default(),
            reported_in_status: ReportedSteps::default(),
        }
    }

    pub fn run(mut self) -> RoundCounts {
        loop {
            self.now += TICK;
            let are_faults_on = self.now < self.began + FAULT_PERIOD;
            if are_faults_on && self.random.u32(..25) == 0 {
                self.inject_fault();
            }
            if self.random.u32(..5) == 0 {
                self.reconcile();
            }
            self.advance_pods();
            self.send_snapshots();
            self.exchange();
            let has_stepped = self.train();

            let is_settled = self.coordinator.is_some() && self.pods.values().all(|pod| pod.partition.is_none());
            if !are_faults_on && is_settled && has_stepped && self.stepped.1 == self.replicas {
                let is_in_place = |round: &&Round| self.seats.get(&(**round, 0)).is_some_and(|(_, it)| it.is_in_place);
                return RoundCounts {
                    all: self.started.len(),
                    in_place: self.spans.keys().filter(is_in_place).count(),
                };
            }
            let view = || self.coordinator.as_ref().map(Coordinator::view);
            assert!(
                self.now < self.began + FAULT_PERIOD + RECOVERY_DEADLINE,
                "stuck: {:#?} with {:#?}",
                view(),
                self.pods
            );
        }
    }

    fn inject_fault(&mut self) {
        let kind = self.random.u32(..13);
        let until = self.now + up_to(20_000, &mut self.random);
        let Some(id) = self.random.choice(self.pods.keys().copied()) else { return };
        self.log(format_args!("fault {kind} at pod-{id}, for {:?}", until - self.now));
        let pod = self.pods.get_mut(&id).unwrap();
        match kind {
            0 => pod.fail(FailureKind::Script),
            1 => pod.is_alive = false,
            2 => pod.deleted = pod.deleted.or(Some(self.now)),
            3 => pod.partition = Some((Partition::Coordinator, until)),
            4 => pod.partition = Some((Partition::Everything, until)),
            5 => {
                pod.is_alive = false;
                pod.partition = Some((Partition::Everything, until));
            }
            6 => {
                self.pods.values_mut().for_each(|pod| _ = pod.partition.get_or_insert((Partition::Coordinator, until)))
            }
            7 => self.replicas = self.random.u32(MIN_PODS..=6),
            8 => pod.fail(FailureKind::HostMemory),
            9 => {
                pod.is_faulty = self.random.bool();
                pod.fail(FailureKind::Network);
            }
            10 => self.storage_hangs_until = until + up_to(60_000, &mut self.random),
            11 => self.suspended_until = until,
            _ => {
                self.coordinator = None;
                self.next_leader = until;
                self.links.clear();
            }
        }
    }

    /// One pass of the operator, after `crates/operator/src/job`.
    fn reconcile(&mut self) {
        self.pods.retain(|_, pod| pod.is_alive || !pod.reaches_peers());
        let view = self.coordinator.as_ref().map(Coordinator::view).unwrap_or_default();
        let mut roster = Roster::default();
        let mut room = self.replicas;
        roster.pools.push(PoolSize {
            name: "worker".into(),
            replicas: self.replicas,
            min_replicas: Some(MIN_PODS),
            spec_replicas: self.replicas,
        });
        roster.halted = self.now < self.suspended_until;
        let mut listed = Vec::from_iter(self.pods.values().filter(|pod| pod.deleted.is_none()));
        listed.sort_by_key(|pod| (view.pods.get(&pod.name) != Some(&AgentState::Seated), pod.id));
        for pod in listed {
            let is_lost = matches!(view.pods.get(&pod.name), Some(AgentState::Lost(_) | AgentState::Dismissed));
            let phase = if is_lost || room > 0 { PodPhase::Started } else { PodPhase::Retiring };
            room = room.saturating_sub(u32::from(!is_lost));
            roster.pods.insert(
                pod.name.clone(),
                RosterEntry { pool: 0, index: pod.id, phase, may_grow: true, topology: None },
            );
        }

        if self.coordinator.is_none() && self.now >= self.next_leader {
            let settings =
                Settings { max_restarts: Some(u32::MAX), network_check: Some(self.checks), ..Settings::default() };
            self.noted.clear();
            self.reported = self.reported_in_status.clone();
            self.coordinator =
                Some(Coordinator::with_roster(settings, roster.clone(), (&self.status).into(), self.now));
        }
        let Some(coordinator) = &mut self.coordinator else { return };
        coordinator.set_roster(roster.clone());
        coordinator.advance(self.now);
        let view = coordinator.view();
        let is_storing = self.pods.values().any(|pod| view.storing.contains(&pod.name));
        for pod in self.pods.values_mut().filter(|pod| pod.deleted.is_none()) {
            let is_retiring = roster.pods.get(&pod.name).is_some_and(|it| it.phase == PodPhase::Retiring);
            match view.pods.get(&pod.name) {
                _ if roster.halted && is_storing => continue,
                _ if roster.halted => {}
                _ if view.storing.contains(&pod.name) => continue,
                Some(AgentState::Lost(since)) if self.now >= *since + Duration::from_secs(60) => {}
                Some(AgentState::Idle | AgentState::Warming) if is_retiring => {}
                _ => continue,
            }
            let is_in_reach =
                pod.is_alive && matches!(view.pods.get(&pod.name), Some(it) if !matches!(it, AgentState::Lost(_)));
            let is_safe = pod.snapshot <= self.stored || pod.snapshot <= pod.handed_over;
            assert!(is_safe || !is_in_reach, "the only copy is deleted: {pod:#?} in {view:#?}");
            pod.deleted = Some(self.now);
        }
        for _ in (0..room).filter(|_| !roster.halted) {
            self.status.next_pod_id += 1;
            let id = self.status.next_pod_id as u32;
            self.pods.insert(id, Pod::new(id, self.is_resizable, self.now + up_to(5000, &mut self.random)));
        }

        // A short reserve, so that it also runs out.
        let reserved = self.status.reserved_rounds.max(coordinator.next_round().0 + 1);
        self.status.round = view.round.0;
        self.status.restarts = view.restarts;
        self.status.ledger = view.ledger;
        self.status.reserved_rounds = reserved;
        coordinator.set_reserved_rounds(Round(reserved));
        self.check_notices();
        self.accounted.append(&mut self.noted);
        self.reported_in_status = self.reported.of_closed_rounds();
    }

    fn advance_pods(&mut self) {
        for id in Vec::from_iter(self.pods.keys().copied()) {
            let pod = &self.pods[&id];
            let is_connected = self.links.contains_key(&id);
            let has_lost_its_neighbour = pod.training().is_some_and(|work| {
                let neighbour = self.pods.get(&work.assignment.neighbour.port().into());
                let answers = |it: &Pod| it.trains_in(work.assignment.round) && it.reaches_peers();
                !(pod.reaches_peers() && neighbour.is_some_and(answers))
            });
            let pod = self.pods.get_mut(&id).unwrap();
            pod.advance(is_connected, !has_lost_its_neighbour, TICK, self.now, &mut self.random);
        }
    }

    /// Ends the hand-overs that find a pod which stays, and the rest if storage works.
    fn send_snapshots(&mut self) {
        let stays =
            |pod: &&Pod| pod.is_alive && pod.reaches_peers() && pod.destination.is_none() && !pod.report.leaving;
        let with_stayers = self.pods.values().filter(stays).map(|pod| pod.snapshot).max().unwrap_or_default();
        for pod in self.pods.values_mut().filter(|pod| pod.is_alive && pod.reaches_peers()) {
            let Some(destination) = pod.destination.filter(|_| self.random.u32(..3) == 0) else { continue };
            if destination == Destination::Peers && with_stayers >= pod.snapshot {
                pod.handed_over = pod.snapshot;
            } else if self.now >= self.storage_hangs_until {
                self.stored = self.stored.max(pod.snapshot);
            } else if pod.snapshot > self.stored {
                continue;
            }
            *pod.release() =
                Some(if destination == Destination::Peers { Release::HandedOver } else { Release::Stored });
        }
    }

    fn exchange(&mut self) {
        let now = self.now;
        let beat = HEARTBEAT_TIMEOUT / HEARTBEATS_PER_TIMEOUT;
        let Some(coordinator) = &mut self.coordinator else { return };
        self.links.retain(|id, link| {
            let pod = self.pods.get(id);
            let is_open = pod.is_some_and(|pod| {
                (pod.is_alive || pod.partition.is_some()) && now < link.last_heard + HEARTBEAT_TIMEOUT
            });
            if !is_open && pod.is_none_or(|pod| pod.partition.is_none()) {
                coordinator.handle_close(&format!("pod-{id}").as_str().into());
            }
            is_open
        });

        for pod in self.pods.values().filter(|pod| pod.is_alive && pod.partition.is_none()) {
            let link = self.links.entry(pod.id).or_insert_with(|| Link::new(now));
            let urgent_fields = |report: &Report| {
                (
                    report.offer,
                    report.leaving,
                    report.joiner,
                    report.health_check.clone(),
                    report.checkpoints.clone(),
                    report.work.as_ref().map(|it| {
                        (it.held, it.ended, it.outcome.clone(), it.progress.paused, it.parked, it.in_place.clone())
                    }),
                )
            };
            let is_quick = pod.report.work.as_ref().is_some_and(Work::has_quick_heartbeats);
            let beat = if is_quick { QUICK_HEARTBEAT } else { beat };
            if link
                .last_report
                .as_ref()
                .is_none_or(|(at, last)| now >= *at + beat || urgent_fields(last) != urgent_fields(&pod.report))
            {
                link.last_report = Some((now, pod.report.clone()));
                link.reports.push_back((now + delay(&mut self.random), pod.report.clone()));
            }
            while let Some((_, report)) = link.reports.pop_front_if(|(due, _)| now >= *due) {
                self.reported.record(&report);
                if std::mem::replace(&mut link.is_greeted, true) {
                    coordinator.handle_report(&pod.name, report, now);
                } else {
                    let identity = Identity {
                        pod: pod.name.clone(),
                        instance: 0,
                        launch: 0,
                        processes: 2,
                        flags: Flags::default(),
                        notes: Vec::new(),
                        hardware: None,
                    };
                    coordinator.handle_hello(Hello { identity, report }, now).unwrap();
                }
            }
        }
        coordinator.advance(now);

        for (id, link) in self.links.iter_mut().filter(|(_, link)| link.is_greeted) {
            let pod = self.pods.get_mut(id).unwrap();
            let directive = coordinator.directive(&pod.name);
            if let Order::Round { assignment, .. } = directive.order {
                let holder = *self.seats.entry((assignment.round, assignment.seat)).or_insert((*id, assignment));
                assert_eq!(holder, (*id, assignment), "a seat is held twice");
                assert_eq!(
                    (assignment.first_rank.0, assignment.world_size),
                    (2 * assignment.seat, 2 * assignment.seats)
                );
            }
            if link.last_directive.as_ref().is_none_or(|(at, last)| now >= *at + beat || *last != directive) {
                link.last_directive = Some((now, directive.clone()));
                link.directives.push_back((now + delay(&mut self.random), directive));
            }
            while let Some((_, directive)) =
                link.directives.pop_front_if(|(due, _)| now >= *due && pod.partition.is_none())
            {
                link.last_heard = now;
                pod.obey(directive, now);
            }
        }
        self.check_notices();
    }

    fn check_notices(&mut self) {
        while let Some(notice) = self.coordinator.as_mut().and_then(Coordinator::poll_notice) {
            self.log(format_args!("{notice}"));
            match notice {
                Notice::Restarted(restart) => self.check_account(&restart),
                // An idle pod can fail its check while a round is open.
                Notice::Interrupted { cause: Cause::CheckFailed(..), .. } => {}
                Notice::Interrupted { round, .. } => self.reported.close(round),
                Notice::Started { round, pods, .. } => {
                    assert!(self.started.last() < Some(&round) && pods >= MIN_PODS, "round {round} may not start");
                    self.started.push(round);
                    self.reported.close(Round(round.0 - 1));
                }
                _ => {}
            }
        }
    }

    /// The steps that are reported as lost are at least those that the coordinator knew of, and at most those taken.
    fn check_account(&mut self, restart: &Restart) {
        let (resumed, _) = self.spans[&restart.round];
        let owed = self.reported.settle(restart.round).saturating_sub(resumed);
        assert!(restart.lost_steps.0 >= owed, "{owed} steps are known to be lost, and fewer are reported: {restart:?}");

        let furthest = self.spans.range(..restart.round).map(|(_, (_, last))| *last).max().unwrap_or(0);
        self.noted.insert(restart.round);
        if self.spans.range(..restart.round).all(|(round, _)| self.accounted.contains(round)) {
            assert_eq!(restart.step.0, resumed, "the account has another step");
            assert!(restart.step.0 + restart.lost_steps.0 <= furthest, "steps are lost that were never taken");
        }
    }

    /// Steps each round whose workers all run and reach each other, and fails those that have lost a peer.
    fn train(&mut self) -> bool {
        let mut rounds: BTreeMap<(Round, u32), Vec<u32>> = BTreeMap::new();
        for (pod, work) in self.pods.values().filter_map(|pod| Some((pod, pod.training()?))) {
            let members = rounds.entry((work.assignment.round, work.assignment.seats)).or_default();
            members.extend(pod.reaches_peers().then_some(pod.id));
        }
        let mut has_stepped = false;
        for ((round, size), members) in rounds {
            let has_hung_up = |(_, (id, _)): (_, &(u32, Assignment))| {
                self.pods.get(id).is_none_or(|pod| pod.reaches_peers() && !pod.trains_in(round))
            };
            let has_begun = members.iter().any(|id| self.pods[id].training().is_some_and(|it| it.progress.steps.0 > 0));
            if members.len() as u32 == size {
                assert!(round >= self.stepped.0, "round {round} steps after round {}", self.stepped.0);
                self.stepped = (round, size);
                has_stepped = true;
                let in_memory = members.iter().map(|id| self.pods[id].snapshot).max().unwrap_or_default();
                let is_in_place = self.seats[&(round, 0)].1.is_in_place;
                let loaded = LiveState::loaded(in_memory.max(self.stored).1, round);
                let live = if is_in_place || (self.is_resizable && self.spans.contains_key(&round)) {
                    LiveState::agreed(&Vec::from_iter(members.iter().map(|id| self.pods[id].live)))
                } else {
                    loaded
                };
                let latest = live.step;
                let (first, last) = self.spans.entry(round).or_insert((latest, latest));
                *last += 1;
                let first_to_commit = &members[self.random.usize(..members.len())];
                for id in &members {
                    let pod = self.pods.get_mut(id).unwrap();
                    if self.is_resizable {
                        // A fault may come before this pod has seen the commit, or even before any has but one.
                        let commits = id == first_to_commit || pod.is_pausing() || self.random.bool();
                        let live = pod.live.insert(live);
                        live.prepare(round);
                        if commits {
                            live.commit();
                        }
                    }
                    let step = Some(*first).filter(|&step| step > 0);
                    let restored = Restored { step, is_live: is_in_place, ..Restored::default() };
                    let work = pod.report.work.as_mut().unwrap();
                    work.restored = (work.assignment.seat == 0).then_some(restored);
                    work.progress.resumed_at = self.is_loop.then_some(Step(*first));
                    pod.step((round, *last), TICK);
                }
            } else if has_begun && self.seats.range((round, 0)..(round, size)).any(has_hung_up) {
                members.iter().for_each(|id| self.pods.get_mut(id).unwrap().lose_peer());
            }
        }
        has_stepped
    }

    /// A passing test's output is kept in memory, so only a run of one seed prints its log.
    fn log(&self, line: std::fmt::Arguments<'_>) {
        if std::env::args().any(|argument| argument == "--nocapture") {
            println!("{:6.1} {line}", (self.now - self.began).as_secs_f64());
        }
    }
}

impl Link {
    fn new(now: Instant) -> Self {
        Self {
            reports: VecDeque::new(),
            directives: VecDeque::new(),
            is_greeted: false,
            last_report: None,
            last_directive: None,
            last_heard: now,
        }
    }
}

fn delay(random: &mut Rng) -> Duration {
    if random.u32(..20) == 0 { up_to(1500, random) } else { Duration::ZERO }
}
