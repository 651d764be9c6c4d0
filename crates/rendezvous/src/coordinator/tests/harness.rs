//! Drives a coordinator on a virtual clock, with agents that do as they are told unless a test says otherwise.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::{
    AnyCoordinator, Assignment, Checkpoints, Coordinator, Failure, FailureKind, Flags, HealthCheckResult, Hello,
    Identity, Notice, Offer, Order, Outcome, Parked, PodName, PodPhase, PoolSize, PriorState, Progress, Rank, Release,
    Report, Roster, RosterEntry, Round, Settings, Stage, Store, Work,
};

pub const TICK: Duration = Duration::from_millis(100);

pub struct Job {
    pub coordinator: Coordinator,
    pub roster: Roster,
    pub now: Instant,
    /// The agents that can be heard.
    pub agents: BTreeMap<PodName, Report>,
    /// Whether running workers take a step in each tick.
    pub steps: bool,
    pub notices: Vec<Notice>,
}

impl Job {
    /// A job whose pods are on the roster, and have not connected yet.
    pub fn new(minimum: u32, pods: &str) -> Self {
        let entry = |index| RosterEntry { pool: 0, index, phase: PodPhase::Started, may_grow: false, topology: None };
        let roster = Roster {
            routes: BTreeMap::new(),
            pools: vec![PoolSize {
                name: "worker".into(),
                replicas: pods.len() as u32,
                min_replicas: Some(minimum),
                spec_replicas: minimum,
            }],
            pods: pods.chars().zip(0..).map(|(pod, index)| (name(pod), entry(index))).collect(),
            halted: false,
        };
        let now = Instant::now() + Duration::from_secs(86_400);
        let mut coordinator = Coordinator::with_roster(Settings::default(), roster.clone(), PriorState::default(), now);
        coordinator.set_reserved_rounds(Round(100));
        Self { coordinator, roster, now, agents: BTreeMap::new(), steps: false, notices: Vec::new() }
    }

    pub fn running(minimum: u32, pods: &str) -> Self {
        let mut job = Self::new(minimum, pods);
        pods.chars().for_each(|pod| job.join(pod));
        job.settle();
        assert_eq!(job.members(), pods);
        job
    }

    pub fn join(&mut self, pod: char) {
        self.call(pod, Report { offer: Some(offer()), ..Report::default() });
    }

    pub fn call(&mut self, pod: char, report: Report) {
        self.coordinator.handle_hello(Hello { identity: identity(pod), report: report.clone() }, self.now).unwrap();
        self.agents.insert(name(pod), report);
    }

    pub fn silence(&mut self, pod: char) -> Report {
        self.agents.remove(&name(pod)).unwrap()
    }

    pub fn close(&mut self, pod: char) -> Report {
        self.coordinator.handle_close(&name(pod));
        self.silence(pod)
    }

    pub fn list(&mut self, pod: char, phase: PodPhase) {
        self.roster
            .pods
            .entry(name(pod))
            .or_insert(RosterEntry { pool: 0, index: 99, phase, may_grow: false, topology: None })
            .phase = phase;
        self.coordinator.set_roster(self.roster.clone());
    }

    pub fn work(&mut self, pod: char) -> &mut Work {
        self.agents.get_mut(&name(pod)).unwrap().work.as_mut().unwrap()
    }

    pub fn fail(&mut self, pod: char, kind: FailureKind) {
        let failure = Failure { kind, ..Failure::default() };
        self.work(pod).outcome = Some(Outcome::Failed(failure));
        self.settle();
    }

    /// Replaces the coordinator, as a restart of the operator does, and returns the agents that have yet to find it.
    pub fn restart(&mut self) -> BTreeMap<PodName, Report> {
        let view = self.coordinator.view();
        let prior =
            PriorState { round: view.round, reserved: Round(100), restarts: view.restarts, ledger: view.ledger };
        self.coordinator = Coordinator::with_roster(Settings::default(), self.roster.clone(), prior, self.now);
        self.coordinator.set_reserved_rounds(Round(200));
        std::mem::take(&mut self.agents)
    }

    /// Exchanges messages until nothing changes, with no time passing.
    pub fn settle(&mut self) {
        loop {
            for (pod, report) in &self.agents {
                self.coordinator.handle_report(pod, report.clone(), self.now);
            }
            self.coordinator.advance(self.now);
            self.notices.extend(std::iter::from_fn(|| self.coordinator.poll_notice()));
            let before = self.agents.clone();
            for (pod, report) in &mut self.agents {
                obey(report, self.coordinator.directive(pod).order);
            }
            if self.agents == before {
                return;
            }
        }
    }

    pub fn pass(&mut self, seconds: f64) {
        for _ in 0..(seconds / TICK.as_secs_f64()).round() as u32 {
            self.now += TICK;
            for work in self.agents.values_mut().filter_map(|report| report.work.as_mut()) {
                let Progress { steps, trained, idle, .. } = &mut work.progress;
                if self.steps && work.outcome.is_none() {
                    steps.0 += 1;
                    *trained += TICK;
                    *idle = Duration::ZERO;
                } else {
                    *idle += TICK;
                }
            }
            self.settle();
        }
    }

    /// The pods of the running round, in the order of their seats.
    pub fn members(&self) -> String {
        let running = self.coordinator.round.iter().filter(|round| !round.is_stopping());
        running.flat_map(|round| round.seats.taken()).map(|seat| seat.pod.as_str()).collect()
    }

    /// Gives each pod a keeper, whose port is the code of its name.
    pub fn use_keepers(&mut self) {
        for (pod, report) in &mut self.agents {
            let keeper = Some(SocketAddr::from(([10, 0, 0, 1], u16::from(pod.as_str().as_bytes()[0]))));
            report.checkpoints = Some(Checkpoints { keeper, ..Checkpoints::default() });
        }
        self.settle();
    }

    pub fn keeper(&mut self, pod: char) -> &mut Checkpoints {
        self.agents.get_mut(&name(pod)).unwrap().checkpoints.as_mut().unwrap()
    }

    pub fn release(&mut self, pod: char, release: Release) {
        self.keeper(pod).release = Some(release);
        self.settle();
    }

    pub fn halt(&mut self) {
        self.roster.halted = true;
        self.coordinator.set_roster(self.roster.clone());
        self.settle();
    }

    pub fn storing(&self) -> String {
        self.coordinator.view().storing.iter().map(PodName::as_str).collect()
    }

    pub fn causes(&self) -> Vec<String> {
        let describe = |notice: &Notice| match notice {
            Notice::Interrupted { cause, .. } => {
                Some(format!("{} {}", cause.reason(), cause.pod().map_or("-", PodName::as_str)))
            }
            _ => None,
        };
        self.notices.iter().filter_map(describe).collect()
    }
}

pub fn name(pod: char) -> PodName {
    pod.to_string().as_str().into()
}

pub fn identity(pod: char) -> Identity {
    Identity {
        pod: name(pod),
        instance: 0,
        launch: 0,
        processes: 2,
        flags: Flags::default(),
        notes: vec![],
        hardware: None,
    }
}

pub fn assignment(seat: u32, seats: u32) -> Assignment {
    let Offer { store, beacon: neighbour } = offer();
    Assignment {
        round: Round(1),
        seat,
        seats,
        first_rank: Rank(seat),
        world_size: seats,
        store,
        neighbour,
        restarts: 0,
        max_restarts: 0,
        is_in_place: false,
    }
}

pub fn offer() -> Offer {
    let address = SocketAddr::from(([127, 0, 0, 1], 1));
    Offer { store: Store { address, served: true, shards_port: 1 }, beacon: address }
}

fn obey(report: &mut Report, order: Order) {
    let stage = match order {
        Order::Round { assignment, stage } => {
            if report.work.as_ref().is_none_or(|work| work.assignment.round < assignment.round) {
                report.offer = None;
                report.joiner = None;
                report.work = Some(Work::new(assignment));
            }
            stage
        }
        Order::HealthCheck { assignment, .. } => {
            return report.health_check = Some(HealthCheckResult { assignment, result: Ok(1) });
        }
        _ => Stage::Stop { planned: false },
    };
    let Some(work) = &mut report.work else { return };
    work.held = matches!(stage, Stage::Hold { .. });
    if stage == Stage::Park && work.outcome.is_none() {
        work.parked = Some(Parked { between_steps: Some(work.progress.steps) });
        report.offer = Some(offer());
    } else if matches!(stage, Stage::Park | Stage::Stop { .. }) {
        work.outcome.get_or_insert(Outcome::Stopped);
        work.ended = true;
        report.offer = Some(offer());
    }
}
