//! What failed pods cost, and how a failed job is retried.

use super::*;

#[tokio::test]
async fn pods_that_fail_alike_are_charged_once_and_retried_ever_more_slowly() {
    let mut case = Case::new(4);
    let failed = PodState::exited(127, "train: not found");
    assert_eq!(case.create(&failed).len(), 4);
    assert_eq!(case.create(&failed).len(), 4);
    assert_eq!((case.create(&failed).len(), case.live.status().restarts), (0, 2));
    case.advance(1);
    assert_eq!(case.create(&failed).len(), 4);

    let last = case.decide();
    assert_eq!((case.live.status().phase, case.live.status().incidents.len()), (Phase::Failed, 3));
    assert!(last.events.last().unwrap().message.ends_with("train: not found"));
    assert!(last.create.is_empty() && last.delete.is_empty(), "the failed pods stay, for their logs");
}

#[tokio::test]
async fn evicted_pods_are_replaced_for_free() {
    let mut case = Case::new(1);
    for _ in 0..10 {
        assert_eq!(case.create(&PodState::Disrupted("was evicted".into())).len(), 1);
        assert_eq!(case.decide().delete.len(), 1);
        case.advance(60);
    }
    assert_eq!((case.live.status().phase, case.live.status().restarts), (Phase::Pending, 0));
}

#[tokio::test]
async fn a_failed_job_runs_again_once_for_each_request_that_is_made_after_its_failure() {
    let mut case = Case::new(1);
    case.job.spec.max_restarts = Some(0);
    case.job.annotations_mut().insert(labels::RETRY.into(), "too early".into());
    for request in ["first", "second"] {
        assert_eq!(case.create(&PodState::exited(1, "")).len(), 1);
        case.decide();
        case.decide();
        assert_eq!((case.live.status().phase, case.pods.len()), (Phase::Failed, 1));
        case.job.annotations_mut().insert(labels::RETRY.into(), request.into());
        assert_eq!(case.decide().delete.len(), 1);
    }
    assert_eq!(case.create(&PodState::Starting), [(2, 0)]);
    let status = case.live.status();
    assert_eq!((status.phase, status.incidents.len(), &status.completion_time), (Phase::Pending, 2, &None));
    assert_eq!(case.reason(ConditionType::Failed), None);
}
