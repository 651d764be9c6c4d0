//! When a round starts, who is in it, and when training has succeeded.

use super::harness::{Job, name};
use crate::{
    Activity, AnyCoordinator, Assignment, FailureKind, Order, Outcome, PodPhase, Round, Shortfall,
    round_numbers::RoundNumbers,
};

#[test]
fn ranks_are_contiguous_across_the_pods() {
    let mut job = Job::running(2, "abc");
    let given: Vec<Assignment> = "abc".chars().map(|pod| job.work(pod).assignment).collect();
    assert!(given.iter().map(|it| (it.seat, it.first_rank.0, it.world_size)).eq([(0, 0, 6), (1, 2, 6), (2, 4, 6)]));
}

#[test]
fn the_start_waits_briefly_for_a_pod_on_its_way_and_never_for_one_that_is_stuck() {
    let start_after = |phase| {
        let mut job = Job::new(2, "abc");
        job.list('c', phase);
        job.join('a');
        job.join('b');
        job.settle();
        let began = job.now;
        while job.members().is_empty() {
            job.pass(1.0);
        }
        (job.now - began).as_secs()
    };
    assert_eq!((start_after(PodPhase::Pending), start_after(PodPhase::Stuck)), (15, 0));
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
    job.coordinator.job.rounds = RoundNumbers::new(Round(1), Round(1));
    job.fail('a', FailureKind::Script);
    assert_eq!(job.members(), "");
    job.coordinator.set_reserved_rounds(Round(2));
    job.settle();
    assert_eq!(job.members(), "a");
}

#[test]
fn too_few_survivors_wait_and_say_so() {
    let mut job = Job::running(2, "ab");
    job.silence('b');
    job.pass(5.0);
    assert_eq!(job.coordinator.view().activity, Activity::Waiting(Shortfall { ready: 1, needed: 2 }));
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
