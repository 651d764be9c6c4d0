//! How the steps that a restart loses are counted.

use std::time::Duration;

use super::harness::Job;
use crate::{
    AnyCoordinator, FailureKind, Notice, PodPhase, Progress, Restored, Round, Step, coordinator::account::Account,
};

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
fn a_later_call_of_torchrun_loses_nothing_of_the_one_before_and_counts_its_own_losses() {
    for first_step in [None, Some(Step(0))] {
        let mut account = Account::default();
        account.finish(Round(1), &progress_to(1000, 1000, 1000));
        let mut account = Account::new(account.ledger);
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
    assert_eq!(job.coordinator.job.account.restart(Round(2), loaded(299), None).lost_steps, Step(1));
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
        job.fail('b', FailureKind::PeerFailed);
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
