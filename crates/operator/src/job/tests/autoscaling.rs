//! How a job asks the brain for resources, and follows its answer.

use super::*;

#[tokio::test]
async fn the_brain_chooses_the_first_size_and_a_person_wins_until_a_bound_is_edited() {
    let mut case = Case::new(2);
    case.pool().max_replicas = Some(5);
    assert_eq!(case.decide().create, []);
    assert_eq!([9, 1].map(|replicas| case.allocate(replicas)), [(5, SizeSource::Brain), (2, SizeSource::Brain)]);
    case.pool().replicas = 3;
    assert_eq!(case.allocate(5), (3, SizeSource::Scale));
    case.plan(json!({"replicaResourceSpecs": {"worker": {"replicas": 4}}}));
    case.advance(300);
    assert_eq!([5, 5].map(|replicas| case.allocate(replicas)), [(4, SizeSource::ScalePlan); 2], "during it, and after");
    case.pool().max_replicas = Some(6);
    assert_eq!(case.allocate(6), (6, SizeSource::Brain));
    case.job.spec.optimize_mode = Some("advise".into());
    assert_eq!(
        (case.allocate(5), case.live.status().sizing["worker"].advised_replicas),
        ((3, SizeSource::Spec), Some(5))
    );
}

#[tokio::test]
async fn with_no_brain_a_job_starts_as_its_spec_has_it_and_says_why() {
    let mut case = Case::new(2);
    case.pool().max_replicas = Some(5);
    case.live.handle_allocation(Err("it is blind".into()));
    let actions = case.decide();
    assert!(actions.create.len() == 2 && actions.events.iter().any(|event| event.message.ends_with("it is blind")));
}

#[tokio::test]
async fn with_no_brain_a_job_follows_an_edit_of_both_its_size_and_its_bounds() {
    let mut case = Case::new(2);
    case.pool().min_replicas = Some(1);
    case.pool().max_replicas = Some(3);
    case.live.handle_allocation(Err("it is blind".into()));
    case.create(&PodState::Starting);
    case.pool().replicas = 5;
    case.pool().max_replicas = Some(5);
    assert_eq!(case.create(&PodState::Starting).len(), 3);
}

#[tokio::test]
async fn a_job_that_yields_has_no_pods_and_keeps_its_request() {
    let mut case = Case::new(2);
    case.create(&PodState::Stuck(PodProblem::unschedulable("Insufficient gpu")));
    case.live.handle_allocation(Ok(Allocation { must_yield: true, ..Allocation::default() }));
    assert_eq!((case.decide().delete.len(), case.create(&PodState::Starting).len()), (2, 0));
    assert!(case.decide().request.is_some());
    case.live.handle_allocation(Ok(Allocation::default()));
    assert_eq!(case.create(&PodState::Starting).len(), 2);
}

#[tokio::test]
async fn only_a_job_that_surely_lacks_room_for_its_minimum_asks_for_any() {
    let asks = |why: &str, launch, is_one_placed: bool| {
        let mut case = Case::new(2);
        case.pool().launch = Some(launch);
        case.create(&PodState::Stuck(PodProblem::unschedulable(why)));
        if is_one_placed {
            case.pods[0].state = PodState::Starting;
            case.pods[0].details.node = Some("node".into());
        }
        case.decide().request.is_some()
    };
    assert!(asks("Insufficient gpu", Launch::Worker, true) && asks("Insufficient gpu", Launch::Launcher, false));
    assert!(!asks("Insufficient gpu", Launch::Launcher, true), "its --nnodes may need no more");
    assert!(!asks("no such volume", Launch::Worker, false));
}

#[tokio::test]
async fn requests_that_were_filled_in_are_taken_back_for_good_if_the_first_pods_are_refused() {
    let mut case = Case::new(1);
    case.pool().max_replicas = Some(1);
    let requests = serde_json::from_value(json!({"cpu": "630m"})).unwrap();
    let allocation = Allocation { replicas: Some(1), requests, ..Allocation::default() };
    for expected in [json!("630m"), json!(null)] {
        case.live.handle_allocation(Ok(allocation.clone()));
        assert_eq!(case.live.decide(&case.job, &[], case.now).create.len(), 1);
        let job = sized(&case.job, case.live.status());
        assert_eq!(
            job.spec.replica_specs["worker"].template.main_container()["resources"]["requests"]["cpu"],
            expected
        );
        case.live.handle_refusal(PodProblem::new(ProblemKind::PodRefused, ""), case.now);
        case.advance(10);
    }
}
