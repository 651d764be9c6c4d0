//! More memory after an OOM kill, and the avoidance of bad nodes.

use super::*;

#[tokio::test]
async fn a_container_that_runs_out_of_memory_gets_twice_as_much_for_free_up_to_the_jobs_limit() {
    let mut case = Case::new(2);
    let mut given = Vec::new();
    case.job.spec.resource_limits =
        Some(flexor_api::ResourceLimits { memory: Some("6Gi".into()), ..Default::default() });
    for _ in 0..4 {
        if case.pods.is_empty() {
            case.create(&PodState::Starting);
        }
        case.pods.iter_mut().for_each(|pod| {
            pod.state = PodState::Failed(ContainerFailure { is_out_of_memory: true, ..ContainerFailure::default() })
        });
        given.push((case.pods[1].details.memory.unwrap() >> 30, case.live.status().restarts));
        case.create(&PodState::Starting);
        case.advance(60);
    }
    assert_eq!(given, [(1, 0), (2, 0), (3, 0), (3, 1)]);
    assert!(case.live.status().incidents.iter().all(|incident| incident.reason == "OutOfMemory"));
}

#[tokio::test]
async fn only_the_latest_bad_nodes_are_avoided_and_a_pod_that_waits_for_a_forgiven_one_is_made_anew() {
    let mut case = Case::new(1);
    let banned = [("late", 200), ("early", 100)].map(|(name, seconds)| AvoidedNode {
        name: name.into(),
        reason: String::new(),
        until: Time(case.now.wall + Duration::from_secs(seconds)),
    });
    case.live.set_node_avoidance(NodeAvoidance { banned: banned.into(), max_avoided: 1, ..NodeAvoidance::default() });
    case.create(&PodState::Stuck(PodProblem::unschedulable("")));
    case.advance(199);
    assert!(case.create(&PodState::Starting).is_empty() && case.pods[0].details.avoided_nodes == ["late"]);
    case.advance(1);
    assert_eq!(
        (case.create(&PodState::Starting), case.pods.len(), case.pods[0].details.avoided_nodes.len()),
        (vec![(1, 0)], 1, 0)
    );
}

#[tokio::test]
async fn a_raise_that_fits_no_node_is_taken_back_for_good() {
    let mut case = Case::new(1);
    let starved = PodState::Failed(ContainerFailure { is_out_of_memory: true, ..ContainerFailure::default() });
    case.create(&starved);
    case.create(&PodState::Stuck(PodProblem::unschedulable("3 Insufficient memory")));
    case.decide();
    case.advance(300);
    assert_eq!((case.decide().events[0].reason, case.pods[0].details.memory), ("MemoryLowered", Some(2 << 30)));
    case.create(&starved);
    assert!(case.pods.iter().map(|pod| pod.details.memory).eq([Some(1 << 30)]));
    case.decide();
    assert_eq!((case.live.status().restarts, case.live.status().raised_memory["worker"].mebibytes), (1, 1024));
}
