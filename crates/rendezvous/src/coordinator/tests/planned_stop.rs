//! Resizes and updates that stop a healthy round.

use super::harness::Job;
use crate::{Notice, PodPhase, Progress, Step};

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
    progress.saved_steps = Some(Step(progress.steps.0 - 1));
    progress.paused = true;
    job.settle();
    assert_eq!(job.members(), "abc");
    assert!(job.notices.iter().any(|notice| matches!(notice, Notice::Interrupted { lost_steps: Step(1), .. })));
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
