//! ScalePlans that are refused or fail.

use super::*;

#[tokio::test]
async fn a_plan_that_is_refused_says_why_and_changes_nothing() {
    let mut case = Case::new(2);
    case.pool().min_replicas = Some(2);
    case.job.spec.size_unit = Some(2);
    case.job.spec.resource_limits =
        Some(flexor_api::ResourceLimits { memory: Some("4Gi".into()), ..Default::default() });
    case.create(&PodState::Starting);
    let worker = |change| json!({"replicaResourceSpecs": {"worker": change}});
    let cases = [
        (json!({"removePods": [{"id": 1}]}), "would have 1 pods, and may have 2 to"),
        (worker(json!({"replicas": 3})), "a multiple of its size unit, 2"),
        (worker(json!({"replicas": 5})), "resourceLimits leave room for 4"),
        (worker(json!({"resource": {"memory": "3Gi"}})), "resourceLimits leave room for 1"),
        (worker(json!({"replicas": 3, "resource": {"memory": "lots"}})), "is no amount of memory"),
        (worker(json!({"resource": {"gpu": 1}})), "nvidia.com/gpu"),
        (json!({"replicaResourceSpecs": {"ps": {"replicas": 1}}}), "name one of worker"),
        (json!({"migratePods": [{"id": 0}, {"name": "stranger"}]}), "no pod stranger"),
        (json!({"migratePods": [{"id": 0}, {"id": 0}]}), "name each pod once"),
        (json!({"migratePods": [{}]}), "neither a name nor an id"),
    ];
    for (plan, expected) in cases {
        let (phase, message) = case.plan(plan);
        assert!(phase == PlanPhase::Failed && message.contains(expected), "{message}");
        let status = case.live.status();
        assert!(status.sizing.is_empty() && status.leaving_pods.is_empty() && case.pods.len() == 2);
    }
}

#[tokio::test]
async fn a_plan_whose_pods_never_join_fails_and_takes_its_resources_back() {
    let mut case = Case::new(1);
    case.create(&PodState::Starting);
    let revision = case.pods[0].revision.clone();
    let (phase, _) = case.plan(json!({"replicaResourceSpecs": {"worker": {"resource": {"memory": "9Ti"}}}}));
    assert!(phase == PlanPhase::Scaling && case.pods[0].revision != revision);
    case.plan(json!({"replicaResourceSpecs": {"worker": {"resource": {"memory": "8Ti"}}}}));
    case.advance(600);
    assert!(case.decide().events.last().unwrap().message.ends_with("back to the resources that it had"));
    case.create(&PodState::Starting);
    assert!(case.pods.iter().map(|pod| &pod.revision).eq([&revision]));
}
