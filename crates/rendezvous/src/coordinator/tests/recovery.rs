//! Which cause is named for a failure, what it is charged, and when the job gives up.

use std::time::Duration;

use flexor_api::defaults;

use super::harness::{Job, name};
use crate::{
    Activity, AnyCoordinator, ContainerFailure, Failure, FailureKind, Order, Outcome, PendingCollective, Rank, Rule,
    Settings, StackGroup, Stall, Step,
};

#[test]
fn the_first_cause_is_named_and_not_its_echo_and_the_limit_ends_the_job() {
    let mut job = Job::running(3, "abc");
    for _ in 0..=defaults::MAX_RESTARTS {
        let cause = Failure { rank: Rank(4), ..Failure::default() };
        job.work('c').outcome = Some(Outcome::Failed(cause));
        job.fail('a', FailureKind::PeerFailed);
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
    let rules = vec![Rule { exit_codes: None, pattern: None, action: flexor_api::FailureAction::Retry }];
    let settings = Settings { rules, ..Settings::default() };
    assert_eq!(failures_until_the_end(settings.clone(), FailureKind::Script, None).0, 31);

    // Nor for commands that fail before any round. Only the first pod of each wave is a new fault.
    let mut job = Job::new(2, "ab");
    job.coordinator.set_settings(settings);
    for _ in 0..31 {
        assert!(!job.coordinator.job.has_failed());
        job.coordinator.handle_pod_failure(&name('a'), ContainerFailure::default(), false, true);
        job.coordinator.handle_pod_failure(&name('b'), ContainerFailure::default(), false, false);
    }
    assert!(matches!(job.coordinator.job.activity, Activity::Failed("NoProgress", _)));
}

#[test]
fn a_timeout_names_the_rank_that_was_late_and_not_the_one_that_died_of_it() {
    let mut job = Job::running(2, "ab");
    let wait = PendingCollective { group: "0".into(), members: 2, number: 1, operations: vec![], is_p2p: false };
    for (pod, rank, waits) in [('a', 0, vec![wait]), ('b', 1, vec![])] {
        let stack_groups = vec![StackGroup { ranks: vec![Rank(rank)], stack: String::new(), waits }];
        job.work(pod).stall = Some(Stall { quiet: Duration::ZERO, stack_groups });
    }
    job.settle();
    job.work('a').stall = None;
    job.fail('a', FailureKind::Timeout);
    assert_eq!(job.causes(), ["WorkerHung b"]);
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
            if let Activity::Failed(reason, _) = job.coordinator.job.activity {
                assert_eq!((reason, job.coordinator.view().restarts), ("NoProgress", 0));
                return (round, (job.now - began).as_secs());
            }
        }
    }
    panic!("the job restarts for ever");
}
