//! Drives the coordinator on a virtual clock, through what processes on one machine cannot show.

use std::{collections::BTreeMap, time::Duration};

use flexor_api::ElasticJobStatus;

use super::*;
use crate::{Failure, Flags, Identity, Outcome, PodPhase, PoolSize, RosterEntry, Route, TaskReport};

const TICK: Duration = Duration::from_millis(100);

/// A pod is named by the first letter of its role, and a digit.
struct Job {
    coordinator: ParameterServerCoordinator,
    roster: Roster,
    now: Instant,
    agents: BTreeMap<PodName, Report>,
    silent: BTreeSet<PodName>,
    started: Vec<String>,
    incidents: Vec<(&'static str, bool)>,
}

impl Job {
    fn running() -> Self {
        let pool = |(role, replicas): (Role, u32)| PoolSize {
            name: role.pool().into(),
            replicas,
            min_replicas: None,
            spec_replicas: replicas,
        };
        let pools = Role::ALL.into_iter().zip([1, 2, 0, 1]).map(pool).collect();
        let roster = Roster { pools, ..Roster::default() };
        let now = Instant::now();
        let coordinator =
            ParameterServerCoordinator::new(Settings::default(), roster.clone(), PriorState::default(), now);
        let mut job = Self {
            coordinator,
            roster,
            now,
            agents: BTreeMap::new(),
            silent: BTreeSet::new(),
            started: Vec::new(),
            incidents: Vec::new(),
        };
        ["p0", "w0", "w1", "c0"].into_iter().for_each(|pod| job.add(pod));
        assert_eq!(job.starts_within(1), "p0 w0 w1 c0");
        job
    }

    fn add(&mut self, pod: &str) {
        let pool = "pwec".find(&pod[..1]).unwrap();
        let index = pod[1..].parse().unwrap();
        let entry = RosterEntry { pool, index, phase: PodPhase::Started, may_grow: false, topology: None };
        self.roster.pods.insert(pod.into(), entry);
        self.agents.insert(pod.into(), Report::default());
    }

    fn delete(&mut self, pod: &str) {
        let pod = pod.into();
        self.roster.pods.remove(&pod);
        self.agents.remove(&pod);
        self.coordinator.handle_close(&pod);
    }

    fn fail(&mut self, pod: &str) {
        let task = self.agents.get_mut(&pod.into()).unwrap().task.as_mut().unwrap();
        task.outcome = Some(Outcome::Failed(Failure::default()));
    }

    fn silence(&mut self, pods: &str) {
        self.silent = pods.split_whitespace().map(PodName::from).collect();
    }

    fn fail_over(&mut self) {
        let round = self.coordinator.view().round.0;
        // Each tick reserves at most this far.
        let reserved_rounds = self.coordinator.next_round().0 + 1;
        let status = ElasticJobStatus { round, reserved_rounds, ..Default::default() };
        self.roster.routes.clear();
        self.coordinator =
            ParameterServerCoordinator::new(Settings::default(), self.roster.clone(), (&status).into(), self.now);
    }

    /// The pods whose tasks start, in order.
    fn starts_within(&mut self, seconds: u32) -> String {
        (0..10 * seconds).for_each(|_| self.tick());
        std::mem::take(&mut self.started).join(" ")
    }

    fn tick(&mut self) {
        self.now += TICK;
        for (id, pod) in self.coordinator.view().wanted_routes {
            self.roster.routes.insert(id, Route { pod, address: ([127, 0, 0, 1], 1).into(), shards_port: 2 });
        }
        self.coordinator.set_roster(self.roster.clone());
        self.coordinator.set_reserved_rounds(Round(self.coordinator.next_round().0 + 1));
        for (pod, report) in self.agents.iter_mut().filter(|(pod, _)| !self.silent.contains(pod)) {
            match (self.coordinator.directive(pod).order, &mut report.task) {
                (Order::Task { task, .. }, own) if own.as_ref().is_none_or(|own| own.task != task) => {
                    assert!(own.as_ref().is_none_or(|own| own.outcome.is_some()), "{pod} runs two tasks");
                    *own = Some(TaskReport::new(task));
                    self.started.push(pod.to_string());
                }
                (Order::Task { stage: Stage::Stop { .. }, .. }, Some(own)) => {
                    _ = own.outcome.get_or_insert(Outcome::Stopped)
                }
                _ => {}
            }
            let identity = Identity {
                pod: pod.clone(),
                instance: 0,
                launch: 0,
                processes: 1,
                flags: Flags::default(),
                notes: Vec::new(),
                hardware: None,
            };
            self.coordinator.handle_hello(Hello { identity, report: report.clone() }, self.now).unwrap();
        }
        self.coordinator.advance(self.now);
        while let Some(notice) = self.coordinator.poll_notice() {
            if let Notice::TaskIncident { cause, remedy, .. } = notice {
                self.incidents.push((cause.reason(), remedy.is_charged()));
            }
        }
    }
}

#[test]
fn a_silent_pod_restarts_those_that_would_hang_on_it_or_that_it_could_still_write_to() {
    for (lost, new, expected) in [("w0", "w2", "w2 c0"), ("p0", "p1", "w0 w1 p1 c0"), ("c0", "c1", "p0 c1")] {
        let mut job = Job::running();
        job.silence(lost);
        assert_eq!(job.starts_within(6), "", "the chief waits a while for the replacement");
        job.add(new);
        assert_eq!(job.starts_within(1), expected);
        assert_eq!(job.incidents, [("PodLost", false)]);

        job.silence("");
        for _ in 0..5 {
            job.tick();
            let state = job.coordinator.view().pods[&lost.into()];
            assert_ne!(state, AgentState::Seated, "or its owner would keep it, and not its replacement");
        }
        assert_eq!(job.starts_within(20), "");
        assert!(job.agents[&lost.into()].task.as_ref().unwrap().outcome.is_some(), "one that returns is stopped");
    }
}

#[test]
fn a_job_that_is_wholly_silent_is_left_alone_however_its_pods_return() {
    let mut job = Job::running();
    for (silent, seconds) in [("p0 w0", 1), ("p0 w0 w1 c0", 60), ("p0 w1", 3), ("", 10)] {
        job.silence(silent);
        assert_eq!(job.starts_within(seconds), "");
        assert_eq!(job.coordinator.job.activity == Activity::Unreachable, seconds == 60);
    }
    assert_eq!(job.incidents, []);
}

#[test]
fn a_new_coordinator_restarts_only_for_what_happened_while_none_was_there() {
    for (fault, expected) in [("", ""), ("w1", "w1"), ("p0", "p0 c0"), ("c0", "c0")] {
        let mut job = Job::running();
        job.fail_over();
        fault.split_whitespace().for_each(|pod| job.fail(pod));
        job.silence("w0");
        assert_eq!(job.starts_within(2), "");
        job.silence("");
        assert_eq!((job.starts_within(20).as_str(), job.incidents.len()), (expected, fault.len() / 2));
    }
    let mut job = Job::running();
    job.delete("p0");
    job.fail_over();
    job.add("p1");
    assert_eq!(job.starts_within(1), "p1 c0");
    assert!(job.coordinator.view().round > Round(2), "its rounds are above the reserve");
}

#[test]
fn the_chiefs_failure_is_not_charged_if_a_server_was_lost_first() {
    let mut job = Job::running();
    job.silence("p0");
    job.fail("c0");
    job.starts_within(2);
    job.delete("p0");
    job.add("p1");
    assert_eq!((job.starts_within(1).as_str(), &job.incidents[..]), ("p1 c0", &[("PodLost", false)][..]));
}

#[test]
fn a_pod_that_has_ended_is_lost_even_if_its_owner_knows_first() {
    for (dies, expected) in [(true, "PodLost"), (false, "PodLeft")] {
        let mut job = Job::running();
        job.roster.pods.remove(&"w0".into());
        job.tick();
        if dies {
            job.delete("w0");
        }
        job.add("w2");
        assert_eq!((job.starts_within(1).as_str(), &job.incidents[..]), ("w2", &[(expected, false)][..]));
    }
}

#[test]
fn a_worker_that_keeps_failing_is_charged_and_ten_minutes_of_training_reset_the_count() {
    let mut job = Job::running();
    for _ in 0..4 {
        job.fail("w0");
        assert_eq!(job.starts_within(2), "w0");
    }
    assert_eq!(job.coordinator.view().restarts, 3);
    job.starts_within(600);
    for _ in 0..5 {
        assert!(!job.coordinator.job.has_ended());
        job.fail("w0");
        job.starts_within(2);
    }
    assert!(matches!(job.coordinator.job.activity, Activity::Failed("RestartsExhausted", _)));
}

#[test]
fn a_seat_that_stays_vacant_is_removed_and_added_again_for_a_newcomer() {
    let mut job = Job::running();
    job.delete("w0");
    assert_eq!(job.starts_within(290), "", "the others train on");
    assert_eq!((job.starts_within(40).as_str(), job.coordinator.job.sizes.workers), ("w1 c0", 1));
    job.add("w2");
    assert_eq!((job.starts_within(1).as_str(), job.coordinator.job.sizes.workers), ("w2 c0", 2));
}

#[test]
fn one_cause_is_charged_once_and_an_evaluator_never() {
    let mut job = Job::running();
    job.roster.pools[0].replicas = 5;
    job.roster.pools[2].replicas = 1;
    ["p1", "p2", "p3", "p4", "e0"].into_iter().for_each(|pod| job.add(pod));
    job.starts_within(2);
    ["p0", "p1", "p2", "p3", "p4"].into_iter().for_each(|pod| job.fail(pod));
    assert_eq!(job.starts_within(2), "p0 p1 p2 p3 p4 c0");
    for _ in 0..6 {
        job.fail("e0");
        assert_eq!(job.starts_within(61), "e0");
    }
    assert_eq!(job.coordinator.view().restarts, 1);
}

#[test]
fn a_job_that_only_ever_hangs_runs_out_of_restarts() {
    let mut job = Job::running();
    for _ in 0..4 * 31 {
        let tasks = job.agents.values_mut().filter_map(|report| report.task.as_mut());
        tasks.for_each(|task| task.quiet += Duration::from_secs(60));
        job.starts_within(60);
    }
    assert!(matches!(job.coordinator.job.activity, Activity::Failed("RestartsExhausted", _)));
}

#[test]
fn a_silent_server_is_not_lost_while_shards_are_finished() {
    let mut job = Job::running();
    job.silence("p0");
    for shards in 0..20 {
        job.agents.get_mut(&"c0".into()).unwrap().task.as_mut().unwrap().shards = Some(shards);
        job.starts_within(2);
    }
    assert_eq!(job.incidents, []);
    job.starts_within(5);
    assert_eq!(job.incidents, [("PodLost", false)]);
}

#[test]
fn a_failover_between_two_chiefs_keeps_the_servers_and_workers() {
    let mut job = Job::running();
    job.delete("c0");
    job.fail_over();
    job.add("c1");
    assert_eq!(job.starts_within(2), "c1");
}

#[test]
fn a_pod_that_says_it_leaves_and_is_gone_before_the_next_decision_has_left_and_is_not_lost() {
    let mut job = Job::running();
    let pod = PodName::from("w0");
    job.coordinator.handle_report(&pod, Report { leaving: true, ..job.agents[&pod].clone() }, job.now);
    job.delete("w0");
    job.tick();
    assert_eq!(job.incidents, [("PodLeft", false)]);
}
