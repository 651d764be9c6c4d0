//! Which pods are created and deleted.

use super::*;

#[tokio::test]
async fn a_stale_cache_makes_no_second_set_of_pods() {
    let mut case = Case::new(3);
    assert_eq!(case.decide().create.len(), 3);
    assert_eq!(case.decide().create, []);
}

#[tokio::test]
async fn a_pod_that_is_being_deleted_is_replaced_at_once_in_its_place_under_a_new_name() {
    let mut case = Case::new(3);
    case.create(&PodState::Starting);
    case.pods[1].deleting = true;
    assert_eq!(case.create(&PodState::Starting), [(3, 1)]);
}

#[tokio::test]
async fn shrinking_takes_the_pods_that_cannot_start_before_the_newest() {
    let mut case = Case::new(3);
    case.create(&PodState::Starting);
    case.pods[0].state = PodState::Stuck(PodProblem::unschedulable(""));
    case.job.spec.replica_specs.get_mut("worker").unwrap().replicas = 1;
    assert_eq!(case.decide().delete, ["job-edljob-worker-2".into(), "job-edljob-worker-0".into()]);
}

#[tokio::test]
async fn a_spec_of_an_earlier_release_keeps_its_revision_and_so_its_pods() {
    let Case { job, .. } = Case::new(1);
    assert_eq!(revision(&job, &job.spec.replica_specs["worker"]), "9825ea7ef98beb42");
}
