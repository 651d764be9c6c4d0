//! When pods get a health check.

use super::harness::Job;
use crate::{AnyCoordinator, FailureKind};

#[test]
fn a_network_fault_is_free_and_has_the_pods_checked_before_they_go_on() {
    let mut job = Job::running(2, "ab");
    job.steps = true;
    job.pass(1.0);
    job.fail('b', FailureKind::Network);
    job.steps = false;
    job.fail('b', FailureKind::Network);
    job.pass(1.0);
    assert_eq!((job.members().as_str(), job.causes()), ("ab", vec!["NetworkFault b".to_owned(); 2]));
    assert!(job.agents.values().all(|report| report.health_check.is_some()) && job.coordinator.view().restarts == 0);
}
