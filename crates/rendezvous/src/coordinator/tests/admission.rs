//! Which agents are let in, and what is kept of their hellos.

use super::harness::{Job, identity};
use crate::{
    AnyCoordinator, Coordinator, Hello, Identity, Outcome, Refusal, Report, Roster, Settings, admission::MAX_UNLISTED,
    coordinator::job_state::MAX_NOTES,
};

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
fn a_token_admits_only_so_many_agents_that_are_not_on_the_roster() {
    let mut job = Job::new(1, "a");
    let mut call = |pod: &str| {
        let identity = Identity { pod: pod.into(), ..identity('-') };
        job.coordinator.handle_hello(Hello { identity, report: Report::default() }, job.now).is_ok()
    };
    assert_eq!((0..2000).filter(|index| call(&index.to_string())).count(), MAX_UNLISTED + 1);
    assert!(call("a"));
}

#[test]
fn a_note_that_many_pods_repeat_hides_no_other() {
    let mut job = Job::new(1, "z");
    let crowd = (0..MAX_NOTES).map(|index| (index.to_string(), "common"));
    for (pod, note) in crowd.chain([("z".into(), "rare")]) {
        let identity = Identity { pod: pod.as_str().into(), notes: vec![note.into()], ..identity('-') };
        job.coordinator.handle_hello(Hello { identity, report: Report::default() }, job.now).unwrap();
    }
    assert_eq!(Vec::from_iter(job.coordinator.view().notes), ["common", "rare"]);
}

#[test]
fn a_new_coordinator_lets_in_all_the_pods_of_a_large_job_that_has_ended() {
    let pods = String::from_iter(('\u{100}'..).take(2 * MAX_UNLISTED));
    let mut job = Job::new(1, &pods);
    job.coordinator.set_roster(Roster { halted: true, ..Roster::default() });
    pods.chars().for_each(|pod| job.join(pod));
    assert_eq!(job.coordinator.view().pods.len(), 2 * MAX_UNLISTED);
}
