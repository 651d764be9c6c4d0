//! A new coordinator that takes over a job.

use super::harness::{Job, name};
use crate::{Activity, AnyCoordinator, FailureKind, PodPhase, Round};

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
