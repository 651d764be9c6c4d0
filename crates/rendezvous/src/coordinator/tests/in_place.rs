//! Which parked pods make the next round, and how soon a silent one is left out.

use std::time::Duration;

use super::harness::{Job, name, offer};
use crate::{
    AnyCoordinator, FailureKind, InPlaceSupport, Joiner, Notice, Order, Outcome, Parked, Restart, Restored, Step,
};

#[test]
fn survivors_go_on_at_once_and_the_failed_pod_comes_back_only_as_a_joiner_that_is_ready() {
    let mut job = resizable(2, "abc");
    job.fail('a', FailureKind::Script);
    job.pass(10.0);
    assert_eq!((job.members(), job.work('b').assignment.is_in_place), ("bc".into(), true));
    let provisional = job.coordinator.directive(&name('a')).prepare.unwrap();
    assert_eq!((provisional.first_rank.0, provisional.world_size), (4, 6));

    let joiner = job.agents.get_mut(&name('a')).unwrap();
    joiner.work = None;
    joiner.joiner = Some(Joiner::Ready);
    job.work('b').progress.paused = true;
    job.pass(0.2);
    assert_eq!((job.members(), job.work('a').assignment.is_in_place), ("bca".into(), true));
}

#[test]
fn too_few_survivors_are_stopped_and_all_restart_together() {
    let mut job = resizable(3, "abc");
    job.fail('a', FailureKind::Script);
    assert_eq!((job.members(), job.work('b').assignment.is_in_place), ("abc".into(), false));
}

#[test]
fn one_ranks_refusal_restarts_all_for_free() {
    let mut job = resizable(1, "abc");
    job.work('c').outcome = Some(Outcome::NeedsRestart("the ranks differ".into()));
    job.settle();
    assert_eq!((job.members(), job.work('a').assignment.is_in_place), ("abc".into(), false));
    assert_eq!((job.causes(), job.coordinator.view().restarts), (vec!["InPlaceFailed -".into()], 0));
}

#[test]
fn a_silent_pod_is_left_out_after_a_second_and_what_it_has_parked_is_never_used() {
    let mut job = resizable(1, "abc");
    let mut silent = job.silence('c');
    job.pass(0.9);
    assert_eq!(job.members(), "abc");
    job.pass(0.2);
    assert_eq!(job.members(), "ab");

    silent.offer = Some(offer());
    silent.work.as_mut().unwrap().parked = Some(Parked { between_steps: Some(Step(0)) });
    job.coordinator.handle_report(&name('c'), silent, job.now);
    job.coordinator.advance(job.now);
    let directive = job.coordinator.directive(&name('c'));
    assert!(matches!(directive.order, Order::Wait { .. }) && !directive.keeps_workers && directive.prepare.is_none());
}

#[test]
fn silence_gets_the_usual_timeout_if_the_pod_is_needed_or_steps_go_on() {
    for (minimum, steps) in [(3, false), (1, true)] {
        let mut job = resizable(minimum, "abc");
        job.steps = steps;
        job.silence('c');
        job.pass(3.0);
        assert_eq!(job.members(), "abc");
    }
}

#[test]
fn a_pause_of_the_whole_machine_loses_no_pod() {
    let mut job = resizable(1, "abc");
    job.now += Duration::from_secs(2);
    job.coordinator.handle_report(&name('a'), job.agents[&name('a')].clone(), job.now);
    job.coordinator.advance(job.now);
    job.pass(2.0);
    assert_eq!((job.members(), job.causes()), ("abc".into(), vec![]));
}

#[test]
fn a_pod_that_comes_after_the_loop_has_ended_restarts_nothing() {
    let mut job = resizable(1, "ab");
    job.fail('a', FailureKind::Script);
    job.work('b').in_place = None;
    job.pass(10.0);
    assert_eq!((job.members(), job.causes().len()), ("b".into(), 1));
}

#[test]
fn a_loops_refusal_is_the_reason_for_a_restart_though_the_fault_has_ended_the_loop() {
    let mut job = Job::running(1, "ab");
    job.work('b').in_place = Some(InPlaceSupport::Refused("the model is sharded".into()));
    job.settle();
    job.work('b').in_place = None;
    job.fail('a', FailureKind::Script);
    let restart = restart_at(&mut job, 0, Restored::default());
    assert_eq!(restart.why_restarted.as_deref(), Some("the model is sharded"));
}

#[test]
fn a_later_loop_that_goes_on_in_place_has_lost_no_steps() {
    let mut job = resizable(1, "ab");
    job.work('a').progress.steps = Step(120);
    job.fail('b', FailureKind::Script);
    let restart = restart_at(&mut job, 20, Restored { is_live: true, ..Restored::default() });
    assert_eq!((restart.step, restart.lost_steps), (Step(120), Step(0)));
}

/// Has the first pod take a step in its new round, and returns the notice of that.
fn restart_at(job: &mut Job, first_step: u64, restored: Restored) -> Restart {
    let work = job.work('a');
    work.restored = Some(restored);
    work.progress.resumed_at = Some(Step(first_step));
    work.progress.steps = Step(1);
    job.settle();
    let Some(Notice::Restarted(restart)) = job.notices.pop() else { panic!("{:?}", job.notices) };
    restart
}

fn resizable(minimum: u32, pods: &str) -> Job {
    let mut job = Job::running(minimum, pods);
    pods.chars().for_each(|pod| job.work(pod).in_place = Some(InPlaceSupport::Full));
    job.pass(0.1);
    job
}
