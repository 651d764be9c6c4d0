//! Deadlines, the time to live, and specs that fail a job.

use super::*;

#[tokio::test]
async fn suspension_stops_the_deadlines_clock_and_the_time_to_live_runs_from_the_end() {
    let mut case = Case::new(1);
    case.job.spec.active_deadline_seconds = Some(100);
    case.job.spec.ttl_seconds_after_finished = Some(50);
    for (suspend, seconds) in [(false, 99), (true, 1000), (false, 99), (false, 1)] {
        case.job.spec.suspend = Some(suspend);
        case.decide();
        assert!(!case.live.status().phase.is_finished());
        case.advance(seconds);
    }
    assert_eq!((case.decide().wake, case.live.status().phase), (Some(Duration::from_secs(50)), Phase::Failed));
    case.advance(50);
    assert!(case.decide().delete_job);
}

#[tokio::test]
async fn a_path_that_goes_with_the_pods_fails_a_new_job_and_is_named_in_one_that_has_trained() {
    let mut case = Case::new(1);
    case.live.set_path_problem(Some("it is on no volume".into()));
    assert!(case.decide().create.is_empty() && case.reason(ConditionType::Failed) == Some("CheckpointPathRefused"));

    case.job.status = Some(ElasticJobStatus { round: 1, ..Default::default() });
    case.live = LiveJob::new(&case.job, &[], case.now);
    case.live.set_path_problem(Some("it is on no volume".into()));
    assert!(case.decide().create.len() == 1 && case.reason(ConditionType::CheckpointsDegraded) == Some("NotDurable"));
}

#[tokio::test]
async fn a_suspension_stops_the_deadlines_clock_while_it_waits_for_storage() {
    let mut case = Case::new(1);
    case.job.spec.active_deadline_seconds = Some(60);
    case.create(&PodState::Running(case.now.wall));
    case.connect_agents(None);
    case.job.spec.suspend = Some(true);
    case.decide();
    case.advance(3600);
    case.decide();
    assert_eq!(
        (case.reason(ConditionType::Storing), case.reason(ConditionType::Failed)),
        (Some("BeforeSuspending"), None)
    );
}
