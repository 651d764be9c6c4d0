//! Pods stay until their snapshots are safe.

use super::*;

#[tokio::test]
async fn a_stop_that_flexor_chooses_ends_no_pod_before_its_snapshots_are_safe() {
    type Stop = fn(&mut Case);
    let stops: [(Stop, _, _); 3] = [
        (|case| case.job.spec.suspend = Some(true), "BeforeSuspending", 2),
        (|case| case.pool().replicas = 1, "BeforeResizing", 1),
        (|case| case.job.spec.active_deadline_seconds = Some(1), "BeforeEnding", 2),
    ];
    for (stop, reason, ends) in stops {
        let mut case = Case::new(2);
        case.job.spec.ttl_seconds_after_finished = Some(0);
        case.create(&PodState::Running(case.now.wall));
        case.connect_agents(None);
        stop(&mut case);
        for _ in 0..2 {
            case.advance(3600);
            let actions = case.decide();
            assert!(actions.delete.is_empty() && actions.stop.is_empty() && !actions.delete_job, "{reason}");
            assert_eq!(case.reason(ConditionType::Storing), Some(reason));
            assert_ne!(case.live.status().phase, Phase::Suspended);
        }
        case.connect_agents(Some(Release::Stored));
        let actions = case.decide();
        assert_eq!((actions.delete.len() + actions.stop.len(), case.reason(ConditionType::Storing)), (ends, None));
    }
}

#[tokio::test]
async fn neither_a_dead_pod_nor_a_job_that_is_deleted_is_waited_for() {
    for is_deleted in [false, true] {
        let mut case = Case::new(1);
        case.create(&PodState::Running(case.now.wall));
        case.connect_agents(None);
        case.job.spec.suspend = Some(true);
        match is_deleted {
            true => case.job.metadata.deletion_timestamp = Some(Time(case.now.wall)),
            false => case.pods[0].state = PodState::exited(137, ""),
        }
        assert_eq!((case.decide().delete.len(), case.live.status().phase), (1, Phase::Suspended));
    }
}

#[tokio::test]
async fn a_job_that_has_ended_and_stores_nothing_has_no_snapshot_waiting() {
    let mut case = Case::new(1);
    let unstored_since = Some(Time(case.now.wall));
    case.job.status = Some(ElasticJobStatus { phase: Phase::Failed, unstored_since, ..Default::default() });
    case.live = LiveJob::new(&case.job, &[], case.now);
    case.decide();
    assert_eq!(case.live.status().unstored_since, None);
}
