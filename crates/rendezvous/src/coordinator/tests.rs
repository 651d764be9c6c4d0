//! Drives a coordinator on a virtual clock, with agents that do as they are told unless a test says otherwise.

use std::{net::SocketAddr, time::Duration};

use super::*;
use crate::{
    Assignment, Checked, Checkpoints, Donor, Failure, FailureKind, Flags, Load, Offer, PodPhase, PoolSize, Release,
    Restored, RosterEntry, Rule, Shortfall, SourcedStrategy, StackGroup, Stage, Stall, Step, Store, StrategySource,
    Wait,
};

const TICK: Duration = Duration::from_millis(100);

struct Job {
    coordinator: Coordinator,
    roster: Roster,
    now: Instant,
    /// The agents that can be heard.
    agents: BTreeMap<PodName, Report>,
    /// Whether running workers take a step in each tick.
    steps: bool,
    notices: Vec<Notice>,
}

impl Job {
    /// A job whose pods are on the roster, and have not called yet.
    fn new(least: u32, pods: &str) -> Self {
        let listing =
            |index| RosterEntry { pool: 0, index, standing: PodPhase::Started, may_grow: false, topology: None };
        let roster = Roster {
            routes: BTreeMap::new(),
            pools: vec![PoolSize {
                name: "worker".into(),
                replicas: pods.len() as u32,
                min_replicas: Some(least),
                asked: least,
            }],
            pods: pods.chars().zip(0..).map(|(pod, index)| (name(pod), listing(index))).collect(),
            halted: false,
        };
        let now = Instant::now() + Duration::from_secs(86_400);
        let mut coordinator = Coordinator::with_roster(Settings::default(), roster.clone(), PriorState::default(), now);
        coordinator.set_reserved_rounds(Round(100));
        Self { coordinator, roster, now, agents: BTreeMap::new(), steps: false, notices: Vec::new() }
    }

    fn running(least: u32, pods: &str) -> Self {
        let mut job = Self::new(least, pods);
        pods.chars().for_each(|pod| job.join(pod));
        job.settle();
        assert_eq!(job.members(), pods);
        job
    }

    fn join(&mut self, pod: char) {
        self.call(pod, Report { offer: Some(offer()), ..Report::default() });
    }

    fn call(&mut self, pod: char, report: Report) {
        self.coordinator.handle_hello(Hello { identity: identity(pod), report: report.clone() }, self.now).unwrap();
        self.agents.insert(name(pod), report);
    }

    fn silence(&mut self, pod: char) -> Report {
        self.agents.remove(&name(pod)).unwrap()
    }

    fn close(&mut self, pod: char) -> Report {
        self.coordinator.handle_close(&name(pod));
        self.silence(pod)
    }

    fn list(&mut self, pod: char, standing: PodPhase) {
        self.roster
            .pods
            .entry(name(pod))
            .or_insert(RosterEntry { pool: 0, index: 99, standing, may_grow: false, topology: None })
            .standing = standing;
        self.coordinator.set_roster(self.roster.clone());
    }

    fn work(&mut self, pod: char) -> &mut Work {
        self.agents.get_mut(&name(pod)).unwrap().work.as_mut().unwrap()
    }

    fn fail(&mut self, pod: char, kind: FailureKind) {
        let failure = Failure { kind, ..Failure::default() };
        self.work(pod).outcome = Some(Outcome::Failed(failure));
        self.settle();
    }

    /// Replaces the coordinator, as a restart of the operator does, and returns the agents that have yet to find it.
    fn restart(&mut self) -> BTreeMap<PodName, Report> {
        let view = self.coordinator.view();
        let inheritance =
            PriorState { round: view.round, reserved: Round(100), restarts: view.restarts, ledger: view.ledger };
        self.coordinator = Coordinator::with_roster(Settings::default(), self.roster.clone(), inheritance, self.now);
        self.coordinator.set_reserved_rounds(Round(200));
        std::mem::take(&mut self.agents)
    }

    /// Exchanges messages until nothing changes, with no time passing.
    fn settle(&mut self) {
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

    fn pass(&mut self, seconds: f64) {
        for _ in 0..(seconds / TICK.as_secs_f64()).round() as u32 {
            self.now += TICK;
            for work in self.agents.values_mut().filter_map(|report| report.work.as_mut()) {
                let Progress { steps, trained, idle, .. } = &mut work.progress;
                if self.steps && work.outcome.is_none() {
                    (steps.0, *trained, *idle) = (steps.0 + 1, *trained + TICK, Duration::ZERO);
                } else {
                    *idle += TICK;
                }
            }
            self.settle();
        }
    }

    /// The pods of the running round, in the order of their seats.
    fn members(&self) -> String {
        let running = self.coordinator.current.iter().filter(|round| !round.is_stopping());
        running.flat_map(Current::taken).map(|seat| seat.pod.as_str()).collect()
    }

    /// Gives each pod a keeper, whose port is the code of its name.
    fn use_keepers(&mut self) {
        for (pod, report) in &mut self.agents {
            let keeper = Some(SocketAddr::from(([10, 0, 0, 1], u16::from(pod.as_str().as_bytes()[0]))));
            report.checkpoints = Some(Checkpoints { keeper, ..Checkpoints::default() });
        }
        self.settle();
    }

    fn keeper(&mut self, pod: char) -> &mut Checkpoints {
        self.agents.get_mut(&name(pod)).unwrap().checkpoints.as_mut().unwrap()
    }

    fn release(&mut self, pod: char, release: Release) {
        self.keeper(pod).release = Some(release);
        self.settle();
    }

    fn halt(&mut self) {
        self.roster.halted = true;
        self.coordinator.set_roster(self.roster.clone());
        self.settle();
    }

    fn storing(&self) -> String {
        self.coordinator.view().storing.iter().map(PodName::as_str).collect()
    }

    fn causes(&self) -> Vec<String> {
        let describe = |notice: &Notice| match notice {
            Notice::Interrupted { cause, .. } => {
                Some(format!("{} {}", cause.reason(), cause.pod().map_or("-", PodName::as_str)))
            }
            _ => None,
        };
        self.notices.iter().filter_map(describe).collect()
    }
}

fn obey(report: &mut Report, order: Order) {
    let stage = match order {
        Order::Round { assignment, stage } => {
            if report.work.as_ref().is_none_or(|work| work.assignment.round < assignment.round) {
                (report.offer, report.work) = (None, Some(Work::new(assignment)));
            }
            stage
        }
        Order::Check { assignment, .. } => return report.checked = Some(Checked { assignment, result: Ok(1) }),
        _ => Stage::Stop { planned: false },
    };
    let Some(work) = &mut report.work else { return };
    work.held = matches!(stage, Stage::Hold { .. });
    if matches!(stage, Stage::Stop { .. }) {
        work.outcome.get_or_insert(Outcome::Stopped);
        (work.ended, report.offer) = (true, Some(offer()));
    }
}

fn name(pod: char) -> PodName {
    pod.to_string().as_str().into()
}

fn identity(pod: char) -> Identity {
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
    let (Offer { store, beacon: neighbour }, round, first_rank) = (offer(), Round(1), Rank(seat));
    Assignment { round, seat, seats, first_rank, world_size: seats, store, neighbour, restarts: 0, max_restarts: 0 }
}

fn offer() -> Offer {
    let address = SocketAddr::from(([127, 0, 0, 1], 1));
    Offer { store: Store { address, served: true, shards_port: None }, beacon: address }
}

#[test]
fn ranks_are_contiguous_across_the_pods() {
    let mut job = Job::running(2, "abc");
    let given: Vec<Assignment> = "abc".chars().map(|pod| job.work(pod).assignment).collect();
    assert!(given.iter().map(|it| (it.seat, it.first_rank.0, it.world_size)).eq([(0, 0, 6), (1, 2, 6), (2, 4, 6)]));
}

#[test]
fn the_start_waits_briefly_for_a_pod_on_its_way_and_never_for_one_that_is_stuck() {
    let start_after = |standing| {
        let mut job = Job::new(2, "abc");
        job.list('c', standing);
        job.join('a');
        job.join('b');
        job.settle();
        let began = job.now;
        while job.members().is_empty() {
            job.pass(1.0);
        }
        (job.now - began).as_secs()
    };
    assert_eq!((start_after(PodPhase::Coming), start_after(PodPhase::Stuck)), (15, 0));
}

#[test]
fn a_pod_that_dies_between_its_join_and_the_start_is_left_out() {
    let mut job = Job::new(2, "abc");
    job.join('a');
    job.join('b');
    job.settle();
    job.close('b');
    job.join('c');
    job.settle();
    assert_eq!((job.members().as_str(), job.causes().len()), ("ac", 0));
}

#[test]
fn a_closed_connection_and_a_failed_collective_act_at_once_and_are_free() {
    let mut job = Job::running(2, "abc");
    job.close('a');
    job.pass(1.0);
    assert_eq!(job.members(), "abc", "one sign is not enough");
    job.fail('b', FailureKind::Echo);
    assert_eq!((job.members().as_str(), job.causes()), ("bc", vec!["PodLost a".to_owned()]));
    assert_eq!(job.coordinator.view().restarts, 0);
}

#[test]
fn silence_is_death_at_the_timeout_but_not_while_steps_advance() {
    let mut job = Job::running(2, "abc");
    job.steps = true;
    job.silence('c');
    job.pass(60.0);
    job.steps = false;
    job.pass(4.9);
    assert_eq!(job.members(), "abc");
    assert!(job.coordinator.poll_timeout().is_some_and(|at| at <= job.now + TICK));
    job.pass(0.1);
    assert_eq!(job.members(), "ab");
}

#[test]
fn a_wholly_silent_round_is_replaced_only_when_its_pods_are_given_up() {
    let mut job = Job::running(1, "ab");
    job.silence('a');
    job.close('b');
    job.list('c', PodPhase::Started);
    job.join('c');
    job.pass(120.0);
    assert_eq!((job.members().as_str(), job.coordinator.view().activity), ("ab", Activity::Unheard));

    job.list('a', PodPhase::Leaving);
    job.list('b', PodPhase::Leaving);
    job.settle();
    assert_eq!(job.members(), "c");
}

#[test]
fn the_first_pod_back_from_a_partition_does_not_condemn_the_rest() {
    let mut job = Job::running(1, "ab");
    let (a, b) = (job.close('a'), job.close('b'));
    job.pass(30.0);
    job.call('a', a);
    job.pass(2.0);
    job.call('b', b);
    job.pass(30.0);
    assert_eq!((job.members().as_str(), job.causes().len()), ("ab", 0));
}

#[test]
fn the_first_cause_is_named_and_not_its_echo_and_the_limit_ends_the_job() {
    let mut job = Job::running(3, "abc");
    for _ in 0..=defaults::MAX_RESTARTS {
        let cause = Failure { rank: Rank(4), ..Failure::default() };
        job.work('c').outcome = Some(Outcome::Failed(cause));
        job.fail('a', FailureKind::Echo);
        job.pass(1.0);
    }
    assert_eq!(job.causes(), ["WorkerFailed c"; 4]);
    assert!(matches!(job.coordinator.directive(&name('b')).order, Order::Fail(why) if why.contains("rank 4")));
}

#[test]
fn a_loss_that_shows_just_after_its_echo_does_not_end_the_job() {
    let mut job = Job::running(1, "ab");
    job.coordinator.set_settings(Settings { max_restarts: Some(0), ..Settings::default() });
    job.fail('b', FailureKind::Script);
    job.close('b');
    job.settle();
    assert_eq!((job.members().as_str(), job.causes()), ("a", vec!["PodLost b".to_owned()]));
}

#[test]
fn ten_minutes_of_training_clear_the_count_only_with_a_save_in_them() {
    let mut job = Job::running(1, "a");
    job.fail('a', FailureKind::Script);
    job.steps = true;
    job.pass(601.0);
    assert_eq!(job.coordinator.view().restarts, 1);
    job.work('a').progress.saved_steps = Some(Step(5));
    job.pass(0.1);
    assert_eq!(job.coordinator.view().restarts, 0);
}

#[test]
fn a_joiner_is_told_where_to_fetch_ahead_only_while_the_others_train() {
    let told = |job: &Job| match job.coordinator.directive(&name('c')).order {
        Order::Wait { donor, .. } => donor,
        order => panic!("{order:?}"),
    };
    let mut job = Job::running(1, "ab");
    let donor = Some(Donor { keeper: ([127, 0, 0, 1], 1).into(), path: "/saved".into() });
    let checkpoints = Checkpoints { donor: donor.clone(), ..Checkpoints::default() };
    job.agents.get_mut(&name('a')).unwrap().checkpoints = Some(checkpoints);
    job.list('c', PodPhase::Started);
    job.call('c', Report::default());
    job.settle();
    assert_eq!(told(&job), donor);

    job.silence('a');
    job.fail('b', FailureKind::Script);
    assert_eq!(told(&job), None);
}

#[test]
fn growth_waits_for_the_next_save_and_keeps_the_work() {
    let mut job = Job::new(2, "abc");
    job.list('c', PodPhase::Stuck);
    job.join('a');
    job.join('b');
    job.steps = true;
    job.pass(1.0);
    job.work('a').progress.saved_steps = Some(Step(5));
    job.list('c', PodPhase::Started);
    job.join('c');
    job.pass(100.0);
    assert_eq!(job.members(), "ab");

    let progress = &mut job.work('a').progress;
    (progress.saved_steps, progress.paused) = (Some(Step(progress.steps.0 - 1)), true);
    job.settle();
    assert_eq!(job.members(), "abc");
    assert!(job.notices.iter().any(|notice| matches!(notice, Notice::Interrupted { lost_steps: Step(1), .. })));
}

#[test]
fn a_new_coordinator_takes_over_a_running_round_and_never_repeats_a_number() {
    let mut job = Job::running(1, "ab");
    let mut agents = job.restart();
    job.list('c', PodPhase::Started);
    job.join('c');
    job.pass(60.0);
    assert_eq!(job.coordinator.view().activity, Activity::Reconnecting, "a and b may be training");

    job.call('b', agents.remove(&name('b')).unwrap());
    job.pass(1.0);
    job.call('a', agents.remove(&name('a')).unwrap());
    job.pass(60.0);
    assert_eq!((job.members().as_str(), job.coordinator.view().round), ("ab", Round(1)));
    assert!(job.causes().is_empty());

    job.fail('a', FailureKind::Script);
    assert_eq!((job.members().as_str(), job.coordinator.view().round), ("ab", Round(101)));
}

#[test]
fn a_report_from_an_earlier_round_changes_nothing() {
    let mut job = Job::running(1, "ab");
    let mut stale = job.agents[&name('a')].clone();
    job.fail('b', FailureKind::Script);
    stale.work.as_mut().unwrap().outcome = Some(Outcome::Fenced);
    job.coordinator.handle_report(&name('a'), stale, job.now);
    job.coordinator.advance(job.now);
    assert_eq!((job.members().as_str(), job.coordinator.view().round), ("ab", Round(2)));
}

#[test]
fn no_round_starts_beyond_those_that_are_reserved() {
    let mut job = Job::running(1, "a");
    job.coordinator.reserved = Round(1);
    job.fail('a', FailureKind::Script);
    assert_eq!(job.members(), "");
    job.coordinator.set_reserved_rounds(Round(2));
    job.settle();
    assert_eq!(job.members(), "a");
}

#[test]
fn training_succeeds_only_when_every_pod_has() {
    let mut job = Job::running(2, "ab");
    job.work('a').outcome = Some(Outcome::Succeeded);
    job.pass(60.0);
    assert_eq!(job.members(), "ab");
    job.work('b').outcome = Some(Outcome::Succeeded);
    job.settle();
    assert_eq!(job.coordinator.directive(&name('a')).order, Order::Succeed);
}

#[test]
fn a_pod_that_leaves_after_its_workers_succeeded_does_not_restart_the_rest() {
    let mut job = Job::running(1, "ab");
    job.work('b').outcome = Some(Outcome::Succeeded);
    job.list('b', PodPhase::Leaving);
    job.pass(1.0);
    job.close('b');
    job.pass(60.0);
    job.work('a').outcome = Some(Outcome::Succeeded);
    job.settle();
    assert_eq!((job.coordinator.directive(&name('a')).order, job.causes().len()), (Order::Succeed, 0));
}

#[test]
fn steps_that_are_longer_than_the_timeout_still_vouch_for_a_silent_pod() {
    let mut job = Job::running(1, "ab");
    for step in 1..10 {
        job.work('a').progress =
            Progress { steps: Step(step), trained: Duration::from_secs(7 * step), ..Progress::default() };
        job.agents.remove(&name('b'));
        job.pass(7.0);
        assert_eq!(job.members(), "ab");
    }
    job.pass(9.0);
    assert_eq!(job.members(), "a");
}

#[test]
fn a_pod_that_is_newer_than_the_coordinator_hides_no_round() {
    let mut job = Job::running(1, "a");
    job.restart();
    job.roster.pods.clear();
    job.list('b', PodPhase::Started);
    job.list('c', PodPhase::Started);
    job.join('c');
    job.settle();
    assert_eq!(job.members(), "c");
}

#[test]
fn with_no_roster_a_job_that_has_ended_leaves_newcomers_to_the_next() {
    let mut job = Job::new(1, "a");
    job.coordinator = Coordinator::open(Settings::default(), job.now);
    job.join('a');
    job.settle();
    job.work('a').outcome = Some(Outcome::Succeeded);
    job.settle();
    let hello = Hello { identity: identity('b'), report: Report::default() };
    assert_eq!(job.coordinator.handle_hello(hello, job.now), Err(Refusal::NotNow));
}

#[test]
fn too_few_survivors_wait_and_say_so() {
    let mut job = Job::running(2, "ab");
    job.silence('b');
    job.pass(5.0);
    assert_eq!(job.coordinator.view().activity, Activity::Waiting(Shortfall { ready: 1, needed: 2 }));
}

#[test]
fn a_network_fault_is_free_and_has_the_pods_examined_before_they_go_on() {
    let mut job = Job::running(2, "ab");
    job.steps = true;
    job.pass(1.0);
    job.fail('b', FailureKind::Network);
    job.steps = false;
    job.fail('b', FailureKind::Network);
    job.pass(1.0);
    assert_eq!((job.members().as_str(), job.causes()), ("ab", vec!["NetworkFault b".to_owned(); 2]));
    assert!(job.agents.values().all(|report| report.checked.is_some()) && job.coordinator.view().restarts == 0);
}

/// Fails each round of a job that has trained, until the job ends. Returns how many that took, and the seconds.
fn failures_until_the_end(settings: Settings, kind: FailureKind, saves_in: Option<u32>) -> (u32, u64) {
    let mut job = Job::running(2, "ab");
    job.coordinator.set_settings(settings);
    job.steps = true;
    let began = job.now;
    for round in 1..100 {
        job.pass(1.0);
        job.work('a').progress.saved_steps = (saves_in == Some(round)).then_some(Step(5));
        job.fail('b', kind);
        while job.members().is_empty() {
            job.pass(0.1);
            if let Activity::Failed(reason, _) = job.coordinator.activity {
                assert_eq!((reason, job.coordinator.view().restarts), ("NoProgress", 0));
                return (round, (job.now - began).as_secs());
            }
        }
    }
    panic!("the job restarts for ever");
}

#[test]
fn free_restarts_that_save_nothing_back_off_and_end_the_job() {
    let in_a_job = Settings { max_restarts: Some(0), ..Settings::default() };
    let under_flexor_run = Settings { max_repeats: None, ..in_a_job.clone() };
    assert_eq!(failures_until_the_end(under_flexor_run, FailureKind::Network, None), (7, 7 + 31));
    assert_eq!(failures_until_the_end(in_a_job.clone(), FailureKind::Network, None), (7, 7 + 31));
    assert_eq!(failures_until_the_end(in_a_job, FailureKind::Network, Some(7)).0, 13, "a save clears the count");

    let patient = Settings { max_restarts: Some(10), ..Settings::default() };
    assert_eq!(failures_until_the_end(patient, FailureKind::Network, None).0, 11);
}

#[test]
fn a_rule_does_not_retry_for_ever() {
    let rules = vec![Rule { exit_codes: None, pattern: None, cure: flexor_api::Cure::Retry }];
    let settings = Settings { rules, ..Settings::default() };
    assert_eq!(failures_until_the_end(settings.clone(), FailureKind::Script, None).0, 31);

    // Nor for commands that fail before any round. Only the first pod of each wave is news.
    let mut job = Job::new(2, "ab");
    job.coordinator.set_settings(settings);
    for _ in 0..31 {
        assert!(!job.coordinator.has_failed());
        job.coordinator.handle_pod_failure(&name('a'), ContainerFailure::default(), false, true);
        job.coordinator.handle_pod_failure(&name('b'), ContainerFailure::default(), false, false);
    }
    assert!(matches!(job.coordinator.activity, Activity::Failed("NoProgress", _)));
}

#[test]
fn a_timeout_names_the_rank_that_was_late_and_not_the_one_that_died_of_it() {
    let mut job = Job::running(2, "ab");
    let wait = Wait { group: "0".into(), members: 2, number: 1, operations: vec![], is_p2p: false };
    for (pod, rank, waits) in [('a', 0, vec![wait]), ('b', 1, vec![])] {
        let stack_groups = vec![StackGroup { ranks: vec![Rank(rank)], stack: String::new(), waits }];
        job.work(pod).stall = Some(Stall { quiet: Duration::ZERO, stack_groups });
    }
    job.settle();
    job.work('a').stall = None;
    job.fail('a', FailureKind::Timeout);
    assert_eq!(job.causes(), ["WorkerHung b"]);
}

#[test]
fn a_straggler_trains_until_its_replacement_is_warm_and_a_rank_is_replaced_only_once() {
    let mut job = Job::running(3, "abc");
    job.coordinator.set_settings(Settings { exclude_straggler: Some(true), ..Settings::default() });
    let slow_down = |job: &mut Job| {
        for (pod, share) in job.members().chars().zip([90, 40, 55]) {
            job.work(pod).load =
                Some(Load { rank: job.work(pod).assignment.first_rank, busiest: share, typical: share });
        }
        job.pass(1.0);
    };
    slow_down(&mut job);
    assert_eq!((job.members().as_str(), job.coordinator.view().pods[&name('a')]), ("abc", AgentState::Dismissed));

    job.list('d', PodPhase::Started);
    job.join('d');
    job.settle();
    assert!(matches!(job.coordinator.directive(&name('a')).order, Order::Leave(why) if why.contains("works 90%")));
    slow_down(&mut job);
    assert_eq!((job.members().as_str(), job.causes()), ("bcd", vec!["Straggler a".to_owned(), "Resized -".into()]));
    assert!(job.coordinator.view().straggler.is_some_and(|story| story.starts_with("pod b is slow")));
}

#[test]
fn a_superseded_round_makes_room_though_no_other_can_start() {
    let mut job = Job::running(1, "a");
    job.list('a', PodPhase::Retiring);
    job.pass(60.0);
    assert_eq!(job.members(), "a");
    job.work('a').progress = Progress { steps: Step(1), saved_steps: Some(Step(1)), ..Progress::default() };
    job.list('a', PodPhase::Superseded);
    job.settle();
    assert_eq!((job.members().as_str(), job.causes()), ("", vec!["Resized -".to_owned()]));
}

#[test]
fn a_token_admits_only_so_many_agents_that_are_not_on_the_roster() {
    let mut job = Job::new(1, "a");
    let mut call = |pod: &str| {
        let identity = Identity { pod: pod.into(), ..identity('-') };
        job.coordinator.handle_hello(Hello { identity, report: Report::default() }, job.now).is_ok()
    };
    assert_eq!((0..2000).filter(|index| call(&index.to_string())).count(), MOST_UNLISTED + 1);
    assert!(call("a"));
}

#[test]
fn a_note_that_many_pods_repeat_hides_no_other() {
    let mut job = Job::new(1, "z");
    let crowd = (0..MOST_NOTES).map(|index| (index.to_string(), "common"));
    for (pod, note) in crowd.chain([("z".into(), "rare")]) {
        let identity = Identity { pod: pod.as_str().into(), notes: vec![note.into()], ..identity('-') };
        job.coordinator.handle_hello(Hello { identity, report: Report::default() }, job.now).unwrap();
    }
    assert_eq!(Vec::from_iter(job.coordinator.view().notes), ["common", "rare"]);
}

#[test]
fn a_strategy_that_only_the_pods_know_outlives_the_coordinator() {
    let document = serde_json::from_str(r#"{"version": 1, "mesh": {"pipeline": 4}}"#).unwrap();
    let mut job = Job::running(1, "abcd");
    job.agents.get_mut(&name('a')).unwrap().strategy =
        Some(Ok(SourcedStrategy { source: StrategySource::Script, document }));
    job.pass(1.0);
    let agents = job.restart();
    "abcd".chars().for_each(|pod| job.call(pod, agents[&name(pod)].clone()));
    job.pass(60.0);
    assert_eq!((job.members().as_str(), job.causes().len()), ("abcd", 0));

    job.close('d');
    job.fail('a', FailureKind::Echo);
    assert_eq!(job.members(), "ab", "6 ranks make no 4 stages");
    assert_eq!(job.coordinator.directive(&name('a')).round_layout, None, "it is sent only until the pod has begun");
}

#[test]
fn under_a_flawed_strategy_the_round_goes_on_and_no_other_starts() {
    let flawed = r#"{"version": 1, "mesh": {"pipeline": 2}, "layers": 4, "layerSplit": [1, 2]}"#;
    let mut job = Job::running(1, "ab");
    job.coordinator.set_settings(Settings { strategy: serde_json::from_str(flawed).unwrap(), ..Settings::default() });
    job.pass(600.0);
    assert!(job.members() == "ab" && job.coordinator.view().strategy_refusal.unwrap().contains("1 + 2 = 3"));

    job.fail('a', FailureKind::Script);
    assert_eq!(job.coordinator.view().activity, Activity::StrategyRefused);
    job.coordinator.set_settings(Settings::default());
    job.settle();
    assert_eq!(job.members(), "ab");
}

#[test]
fn a_halt_stops_the_round_and_keeps_each_pod_until_it_has_stored_however_long_that_takes() {
    let mut job = Job::running(1, "abc");
    job.use_keepers();
    job.join('d');
    job.halt();
    job.pass(600.0);
    assert_eq!((job.causes(), job.storing().as_str()), (vec!["Halted -".to_owned()], "abc"));

    let partitioned = job.silence('c');
    job.pass(30.0);
    assert_eq!(job.storing(), "abc", "it may hold the only copy");
    job.release('a', Release::Stored);
    job.release('b', Release::HandedOver);
    assert_eq!(job.storing(), "b");

    let absent = job.restart();
    job.settle();
    assert_eq!(job.storing(), "abc", "a new coordinator does not know who has stored");
    job.call('c', partitioned);
    job.call('a', absent[&name('a')].clone());
    job.release('c', Release::Lost(String::new()));
    job.pass(30.0);
    assert_eq!(job.storing(), "", "a pod that never calls is dead");
}

#[test]
fn a_surplus_pod_that_a_fault_has_unseated_hands_over_before_the_next_round() {
    let mut job = Job::running(1, "ab");
    job.use_keepers();
    job.work('a').outcome = Some(Outcome::Failed(Failure::default()));
    job.list('b', PodPhase::Retiring);
    job.pass(60.0);
    assert!(job.coordinator.directive(&name('b')).retires && job.storing() == "b" && job.members().is_empty());
    job.release('b', Release::HandedOver);
    assert!(job.storing().is_empty() && job.members() == "a");
}

#[test]
fn replaced_pods_are_told_of_their_successors_and_stay_until_all_have_handed_over() {
    let mut job = Job::running(1, "ab");
    job.use_keepers();
    job.work('a').outcome = Some(Outcome::Failed(Failure::default()));
    job.list('a', PodPhase::Superseded);
    job.list('b', PodPhase::Superseded);
    job.pass(1.0);
    let successors = |job: &Job| job.coordinator.directive(&name('a')).successors.map(|successors| successors.to_vec());
    assert_eq!(successors(&job), Some(Vec::new()));

    let successor = SocketAddr::from(([10, 0, 0, 2], 1));
    job.list('c', PodPhase::Started);
    job.call('c', Report { offer: Some(offer()), successor: Some(successor), ..Report::default() });
    job.release('b', Release::HandedOver);
    job.pass(60.0);
    assert_eq!((successors(&job), job.storing().as_str(), job.members().as_str()), (Some(vec![successor]), "ab", ""));
    job.release('a', Release::HandedOver);
    job.pass(60.0);
    assert_eq!((job.storing().as_str(), job.members().as_str()), ("", "c"));
}

#[test]
fn a_round_is_told_of_the_keepers_that_sit_out_while_they_live() {
    let mut job = Job::running(2, "abcd");
    job.coordinator.set_settings(Settings { size_unit: Some(2), ..Settings::default() });
    job.use_keepers();
    job.close('c');
    job.fail('a', FailureKind::Echo);
    let peers = |job: &Job| Vec::from_iter(job.coordinator.directive(&name('a')).peers.iter().map(SocketAddr::port));
    assert_eq!((job.members().as_str(), peers(&job)), ("ab", vec![u16::from(b'd')]));
    job.close('d');
    job.settle();
    assert!(peers(&job).is_empty());
}

#[test]
fn a_loss_is_counted_from_the_step_that_was_resumed() {
    let several = Restored { is_one_of_several: true, ..Restored::default() };
    let cases = [
        // The last whole snapshot, what is loaded and a Loop's first step. Then the step, the loss, and lost saves.
        (299, Restored { step: Some(300), ..Restored::default() }, None, (300, 3, false)),
        (299, Restored { step: Some(299), ..Restored::default() }, None, (299, 4, false)),
        (299, Restored { step: Some(100), ..Restored::default() }, None, (100, 203, true)),
        (299, Restored::default(), None, (0, 303, true)),
        (299, Restored::default(), Some(0), (0, 303, true)),
        // Snapshots that are numbered by epochs.
        (3, Restored { step: Some(3), ..Restored::default() }, None, (300, 3, false)),
        (3, Restored { step: Some(1), ..Restored::default() }, None, (100, 203, true)),
        // A script's second Loop, which has taken 200 of the steps.
        (199, Restored { step: Some(200), ..several }, Some(200), (300, 3, false)),
        (200, Restored { step: Some(50), ..several }, Some(50), (150, 153, true)),
    ];
    for case @ (whole, restored, first_step, expected) in cases {
        let mut account = Account::default();
        let progress = Progress {
            steps: Step(303),
            trained: Duration::from_secs(303),
            saved_steps: Some(Step(300)),
            snapshot_step: Some(whole),
            ..Progress::default()
        };
        account.interrupt(Round(1), &progress);
        account.interrupt(Round(2), &Progress { resumed_at: first_step.map(Step), ..Progress::default() });
        let restart = account.restart(Round(3), restored, first_step.map(Step));
        assert_eq!((restart.step.0, restart.lost_steps.0, restart.has_lost_saves), expected, "{case:?}");
        assert_eq!(account.job_progress(&Progress::default()).kept, Duration::from_secs(expected.0), "{case:?}");
    }
}

#[test]
fn a_new_coordinator_knows_which_pods_hold_the_snapshots_of_a_round_that_has_closed() {
    let restart = |job: &mut Job| {
        for (pod, report) in job.restart() {
            job.call(pod.as_str().chars().next().unwrap(), report);
        }
        job.pass(60.0);
    };
    let mut job = Job::running(1, "a");
    job.use_keepers();
    job.list('a', PodPhase::Superseded);
    job.list('b', PodPhase::Started);
    job.join('b');
    job.pass(600.0);
    restart(&mut job);
    assert_eq!((job.members().as_str(), job.storing().as_str()), ("", "a"));
    job.keeper('a').stored_step = Some(7);
    job.settle();
    assert_eq!(job.coordinator.view().checkpoints.stored_step, Some(7));
    job.release('a', Release::HandedOver);
    job.pass(60.0);
    assert_eq!(job.members(), "b");

    let mut job = Job::running(1, "a");
    job.use_keepers();
    job.work('a').outcome = Some(Outcome::Succeeded);
    job.settle();
    restart(&mut job);
    job.release('a', Release::Lost(String::new()));
    assert!(job.coordinator.view().is_end_unstored);
}

#[test]
fn a_new_coordinator_lets_in_all_the_pods_of_a_large_job_that_has_ended() {
    let pods = String::from_iter(('\u{100}'..).take(2 * MOST_UNLISTED));
    let mut job = Job::new(1, &pods);
    job.coordinator.set_roster(Roster { halted: true, ..Roster::default() });
    pods.chars().for_each(|pod| job.join(pod));
    assert_eq!(job.coordinator.view().pods.len(), 2 * MOST_UNLISTED);
}

#[test]
fn a_pod_that_gives_up_during_a_stop_is_a_loss_only_if_no_other_stores_the_snapshot() {
    for (other, losses) in [(Release::Stored, 0), (Release::Lost(String::new()), 1)] {
        let mut job = Job::running(1, "ab");
        job.use_keepers();
        job.halt();
        job.release('a', Release::Lost(String::new()));
        job.close('a');
        job.pass(10.0);
        job.release('b', other);
        assert_eq!(job.notices.iter().filter(|it| matches!(it, Notice::Warning("SnapshotLost", _))).count(), losses);
    }
}

#[test]
fn a_pod_that_sits_out_stores_only_once_the_round_has_stopped_or_is_out_of_reach() {
    for is_silent in [false, true] {
        let mut job = Job::running(2, "ab");
        job.list('c', PodPhase::Started);
        job.join('c');
        job.use_keepers();
        let members = [job.silence('a'), job.silence('b')];
        job.halt();
        assert!(!job.coordinator.directive(&name('c')).halted);
        if !is_silent {
            job.agents.extend([name('a'), name('b')].into_iter().zip(members));
        }
        job.pass(if is_silent { 61.0 } else { 0.1 });
        assert!(job.coordinator.directive(&name('c')).halted);
    }
}

fn progress_to(steps: u64, saved: u64, snapshot: u64) -> Progress {
    Progress {
        steps: Step(steps),
        trained: Duration::from_secs(steps),
        saved_steps: Some(Step(saved)),
        snapshot_step: Some(snapshot),
        ..Progress::default()
    }
}

fn loaded(step: u64) -> Restored {
    Restored { step: Some(step), ..Restored::default() }
}

#[test]
fn a_later_call_of_torchrun_loses_nothing_of_the_one_before_and_counts_its_own_losses() {
    for first_step in [None, Some(Step(0))] {
        let mut account = Account::default();
        account.finish(Round(1), &progress_to(1000, 1000, 1000));
        let mut account = Account::new(account.ledger, 0);
        let restart = account.restart(Round(2), Restored::default(), first_step);
        assert_eq!((restart.lost_steps, restart.has_lost_saves), (Step(0), false));

        account.interrupt(Round(2), &progress_to(53, 50, 50));
        let restart = account.restart(Round(3), loaded(20), first_step.map(|_| Step(20)));
        assert_eq!((restart.lost_steps, restart.has_lost_saves), (Step(33), true));
        assert_eq!(account.job_progress(&Progress::default()).kept, Duration::from_secs(1020));
    }
}

#[test]
fn a_planned_stop_costs_a_script_that_counts_from_zero_only_the_step_under_way() {
    let mut job = Job::running(1, "a");
    job.work('a').progress = progress_to(301, 300, 299);
    job.halt();
    assert_eq!(job.coordinator.account.restart(Round(2), loaded(299), None).lost_steps, Step(1));
}

#[test]
fn a_loss_is_counted_though_the_pod_with_rank_0_dies_before_it_says_what_was_loaded() {
    // Only a Loop says where the round in between began. For another script, its steps are added to those before.
    for (is_loop, lost_steps) in [(true, 301), (false, 303)] {
        let first_step = |step| is_loop.then_some(Step(step));
        let mut job = Job::running(1, "ab");
        job.work('a').progress = progress_to(303, 303, 303);
        job.fail('b', FailureKind::Script);
        job.pass(60.0);
        job.close('a');
        job.work('b').progress = Progress { resumed_at: first_step(0), ..progress_to(2, 2, 2) };
        job.fail('b', FailureKind::Echo);
        job.pass(600.0);
        job.work('b').restored = Some(loaded(2));
        job.work('b').progress = Progress { resumed_at: first_step(2), ..progress_to(1, 1, 3) };
        job.settle();
        let restarts = job.notices.iter().filter_map(|notice| match notice {
            Notice::Restarted(restart) => Some((restart.step, restart.lost_steps, restart.has_lost_saves)),
            _ => None,
        });
        assert_eq!(Vec::from_iter(restarts), [(Step(2), Step(lost_steps), true)]);
        assert_eq!(job.coordinator.view().ledger.kept_milliseconds, 2000);
    }
}

#[test]
fn a_round_that_stops_between_the_loads_of_two_loops_is_no_step_backwards() {
    let mut job = Job::running(1, "a");
    let restart = |job: &mut Job| {
        job.halt();
        job.roster.halted = false;
        job.list('a', PodPhase::Started);
        job.pass(60.0);
    };
    job.work('a').progress = progress_to(150, 150, 50);
    restart(&mut job);
    job.work('a').restored = Some(loaded(100));
    job.work('a').progress.resumed_at = Some(Step(100));
    job.work('a').ended = true;
    restart(&mut job);
    job.work('a').restored = Some(Restored { is_one_of_several: true, ..loaded(50) });
    job.work('a').progress = Progress { resumed_at: Some(Step(50)), ..progress_to(1, 1, 51) };
    job.settle();
    let restarts = job.notices.iter().filter_map(|notice| match notice {
        Notice::Restarted(restart) => Some((restart.step, restart.lost_steps)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(restarts), [(Step(150), Step(0))]);
}
