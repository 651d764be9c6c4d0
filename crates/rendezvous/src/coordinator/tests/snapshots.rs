//! Which pods stay for their snapshots, and which keepers are told of each other.

use std::net::SocketAddr;

use super::harness::{Job, name, offer};
use crate::{
    AnyCoordinator, Checkpoints, Donor, Failure, FailureKind, Notice, Order, Outcome, PodPhase, Release, Report,
    Settings,
};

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
    job.fail('a', FailureKind::PeerFailed);
    let peers = |job: &Job| Vec::from_iter(job.coordinator.directive(&name('a')).peers.iter().map(SocketAddr::port));
    assert_eq!((job.members().as_str(), peers(&job)), ("ab", vec![u16::from(b'd')]));
    job.close('d');
    job.settle();
    assert!(peers(&job).is_empty());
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
