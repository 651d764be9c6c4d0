//! When silence or a closed connection costs a pod its seat.

use std::time::Duration;

use super::harness::{Job, TICK, name};
use crate::{Activity, AnyCoordinator, FailureKind, PodPhase, Progress, Step};

#[test]
fn a_closed_connection_and_a_failed_collective_act_at_once_and_are_free() {
    let mut job = Job::running(2, "abc");
    job.close('a');
    job.pass(1.0);
    assert_eq!(job.members(), "abc", "one sign is not enough");
    job.fail('b', FailureKind::PeerFailed);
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
    assert_eq!((job.members().as_str(), job.coordinator.view().activity), ("ab", Activity::Unreachable));

    job.list('a', PodPhase::Leaving);
    job.list('b', PodPhase::Leaving);
    job.settle();
    assert_eq!(job.members(), "c");
}

#[test]
fn the_first_pod_back_from_a_partition_does_not_condemn_the_rest() {
    let mut job = Job::running(1, "ab");
    let a = job.close('a');
    let b = job.close('b');
    job.pass(30.0);
    job.call('a', a);
    job.pass(2.0);
    job.call('b', b);
    job.pass(30.0);
    assert_eq!((job.members().as_str(), job.causes().len()), ("ab", 0));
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
