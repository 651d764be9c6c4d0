//! The state of a seat, and how it completes a hold and closes a round.

use super::harness::{Job, assignment, name};
use crate::{
    AnyCoordinator, LossReason, Outcome, Parked, Progress, Stage, Step, Work,
    coordinator::seat::{Seat, SeatState},
};

#[test]
fn the_state_of_a_seat_follows_from_its_agents_report() {
    let saved = Progress { steps: Step(7), saved_steps: Some(Step(7)), ..Progress::default() };
    let paused = Progress { paused: true, ..saved };
    let running = Work::new(assignment(0, 1));
    let stopped = Work { outcome: Some(Outcome::Stopped), ..running.clone() };
    let cases = [
        (Work { progress: saved, ..running.clone() }, SeatState::Running),
        // Another worker of the pod is still saving.
        (Work { progress: paused, ..running.clone() }, SeatState::Running),
        (Work { progress: saved, held: true, ..running.clone() }, SeatState::Held),
        (Work { progress: paused, held: true, ..running.clone() }, SeatState::Held),
        (Work { parked: Some(Parked::default()), ..running }, SeatState::Parked),
        (Work { progress: paused, held: true, ..stopped.clone() }, SeatState::Exiting),
        (Work { ended: true, ..stopped }, SeatState::Exited),
    ];
    for (work, state) in cases {
        let mut seat = Seat::new(name('a'), work.assignment);
        seat.record(work);
        assert_eq!(seat.state(), state);
        seat.lost = Some(LossReason::Closed);
        assert_eq!(seat.state(), SeatState::Lost);
    }
}

#[test]
fn a_hold_is_complete_once_all_are_paused_and_the_round_closes_once_all_have_exited() {
    let mut job = Job::running(1, "ab");
    job.roster.halted = true;
    job.coordinator.set_roster(job.roster.clone());
    job.coordinator.advance(job.now);
    let pause = |work: &mut Work| {
        work.held = true;
        work.progress.paused = true;
        work.progress.saved_steps = Some(Step(0));
    };
    let stop = Some(Stage::Stop { planned: true });

    assert_eq!(stage_after(&mut job, 'a', pause), Some(Stage::Hold { urgent: true }));
    assert_eq!(stage_after(&mut job, 'b', pause), stop);
    assert_eq!(stage_after(&mut job, 'a', |work| work.outcome = Some(Outcome::Stopped)), stop);
    assert_eq!(stage_after(&mut job, 'a', |work| work.ended = true), stop, "b is still paused");
    assert_eq!(stage_after(&mut job, 'b', |work| work.outcome = Some(Outcome::Stopped)), stop, "b is still exiting");
    assert_eq!(stage_after(&mut job, 'b', |work| work.ended = true), None);
}

/// Has `pod` report a change, with no agent obeying its orders. Returns the stage of the round, if it is still open.
fn stage_after(job: &mut Job, pod: char, change: impl FnOnce(&mut Work)) -> Option<Stage> {
    change(job.work(pod));
    job.coordinator.handle_report(&name(pod), job.agents[&name(pod)].clone(), job.now);
    job.coordinator.advance(job.now);
    job.coordinator.round.as_ref().map(|round| round.stage(round.seats.first().unwrap()))
}
