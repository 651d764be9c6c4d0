use flexor_api::{Chooser, Launch, PlanPhase};
use flexor_rendezvous::{Checkpoints, ContainerFailure, Hello, Identity, Release, Report};
use kube::ResourceExt;
use serde_json::json;

use super::*;
use crate::pod::{Details, revision};

struct Case {
    job: ElasticJob,
    live: LiveJob,
    pods: Vec<PodView>,
    now: Now,
}

impl Case {
    fn new(replicas: u32) -> Self {
        let template = json!({"spec": {"containers": [{"name": "main", "image": "app", "command": ["train"], "resources": {"limits": {"memory": "1Gi"}}}]}});
        let spec = json!({"maxRestarts": 2, "replicaSpecs": {"worker": {"replicas": replicas, "template": template}}});
        let job = serde_json::from_value(json!({"metadata": {"name": "job"}, "spec": spec})).unwrap();
        let now = Now::read();
        Self { live: LiveJob::new(&job, &[], now), job, pods: Vec::new(), now }
    }

    /// Decides, and lets the cluster carry out the deletions. New pods exist, but are not yet seen.
    fn decide(&mut self) -> Actions {
        let actions = self.live.decide(&self.job, &self.pods, self.now);
        self.pods.retain(|pod| !actions.delete.contains(&pod.name));
        actions.create.iter().for_each(|new| self.live.handle_created(new.clone(), self.now));
        actions
    }

    fn create(&mut self, state: &PodState) -> Vec<(u64, u32)> {
        let created = self.decide().create;
        let job = sized(&self.job, self.live.status());
        let revision = revision(&job, &job.spec.replica_specs["worker"]);
        self.pods.extend(created.iter().cloned().map(|NewPod { name, pool, id, index, avoids, memory, .. }| PodView {
            name,
            pool,
            id,
            index,
            revision: revision.clone(),
            deleting: false,
            lingers: !state.has_ended(),
            state: state.clone(),
            details: Details { avoids, memory: memory.or(Some(1 << 30)), ..Details::default() },
        }));
        created.iter().map(|pod| (pod.id, pod.index)).collect()
    }

    fn pool(&mut self) -> &mut Pool {
        self.job.spec.replica_specs.get_mut("worker").unwrap()
    }

    /// The size and its chooser, once the brain has asked for `replicas`.
    fn grant(&mut self, replicas: u32) -> (usize, Chooser) {
        self.live.handle_grant(Ok(Grant { replicas: Some(replicas), ..Grant::default() }));
        self.create(&PodState::Coming);
        (self.pods.len(), self.live.status().sizing["worker"].chosen_by)
    }

    fn plan(&mut self, mut spec: serde_json::Value) -> (PlanPhase, String) {
        spec["ownerJob"] = "job".into();
        self.live.handle_plan(ScalePlan::new("plan", serde_json::from_value(spec).unwrap()));
        self.create(&PodState::Coming);
        let record = self.live.status().scale_plan.clone().unwrap();
        (record.phase, record.message)
    }

    /// Has the agent of each pod call, with a keeper that has come as far as `release`.
    fn call(&mut self, release: Option<Release>) {
        for pod in &self.pods {
            let keeper = Some(([10, 0, 0, 1], 1).into());
            let checkpoints = Some(Checkpoints { keeper, release: release.clone(), ..Checkpoints::default() });
            let identity = Identity {
                pod: pod.name.clone(),
                instance: 0,
                launch: 0,
                processes: 1,
                flags: Default::default(),
                notes: Vec::new(),
                hardware: None,
            };
            let hello = Hello { identity, report: Report { checkpoints, ..Report::default() } };
            self.live.host.update(|coordinator| coordinator.handle_hello(hello, Instant::now())).unwrap();
        }
    }

    fn reason(&self, kind: ConditionType) -> Option<&str> {
        self.live.status().condition(kind).map(|condition| condition.reason.as_str())
    }

    fn pass(&mut self, seconds: u64) {
        let time = Duration::from_secs(seconds);
        self.now = Now { wall: self.now.wall + time, instant: self.now.instant + time };
    }
}

#[tokio::test]
async fn a_stale_cache_makes_no_second_set_of_pods() {
    let mut case = Case::new(3);
    assert_eq!(case.decide().create.len(), 3);
    assert_eq!(case.decide().create, []);
}

#[tokio::test]
async fn a_pod_that_is_being_deleted_is_replaced_at_once_in_its_place_under_a_new_name() {
    let mut case = Case::new(3);
    case.create(&PodState::Coming);
    case.pods[1].deleting = true;
    assert_eq!(case.create(&PodState::Coming), [(3, 1)]);
}

#[tokio::test]
async fn shrinking_takes_the_pods_that_cannot_start_before_the_newest() {
    let mut case = Case::new(3);
    case.create(&PodState::Coming);
    case.pods[0].state = PodState::Stuck(Trouble { reason: "Unschedulable", message: String::new() });
    case.job.spec.replica_specs.get_mut("worker").unwrap().replicas = 1;
    assert_eq!(case.decide().delete, ["job-edljob-worker-2".into(), "job-edljob-worker-0".into()]);
}

#[tokio::test]
async fn pods_that_fail_alike_are_charged_once_and_retried_ever_more_slowly() {
    let (mut case, failed) = (Case::new(4), PodState::exited(127, "train: not found"));
    assert_eq!(case.create(&failed).len(), 4);
    assert_eq!(case.create(&failed).len(), 4);
    assert_eq!((case.create(&failed).len(), case.live.status().restarts), (0, 2));
    case.pass(1);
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
        case.live.unseen.clear();
        case.pass(60);
    }
    assert_eq!((case.live.status().phase, case.live.status().restarts), (Phase::Pending, 0));
}

#[tokio::test]
async fn suspension_stops_the_deadlines_clock_and_the_time_to_live_runs_from_the_end() {
    let mut case = Case::new(1);
    (case.job.spec.active_deadline_seconds, case.job.spec.ttl_seconds_after_finished) = (Some(100), Some(50));
    for (suspend, seconds) in [(false, 99), (true, 1000), (false, 99), (false, 1)] {
        case.job.spec.suspend = Some(suspend);
        case.decide();
        assert!(!case.live.status().phase.is_finished());
        case.pass(seconds);
    }
    assert_eq!((case.decide().wake, case.live.status().phase), (Some(Duration::from_secs(50)), Phase::Failed));
    case.pass(50);
    assert!(case.decide().delete_job);
}

#[tokio::test]
async fn a_container_that_runs_out_of_memory_gets_twice_as_much_for_free_up_to_the_jobs_limit() {
    let (mut case, mut given) = (Case::new(2), Vec::new());
    case.job.spec.resource_limits =
        Some(flexor_api::ResourceLimits { memory: Some("6Gi".into()), ..Default::default() });
    for _ in 0..4 {
        if case.pods.is_empty() {
            case.create(&PodState::Coming);
        }
        case.pods.iter_mut().for_each(|pod| {
            pod.state = PodState::Failed(ContainerFailure { is_out_of_memory: true, ..ContainerFailure::default() })
        });
        given.push((case.pods[1].details.memory.unwrap() >> 30, case.live.status().restarts));
        case.create(&PodState::Coming);
        case.pass(60);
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
    case.live.set_surroundings(Surroundings { banned: banned.into(), most_avoided: 1, ..Surroundings::default() });
    case.create(&PodState::Stuck(Trouble { reason: "Unschedulable", message: String::new() }));
    case.pass(199);
    assert!(case.create(&PodState::Coming).is_empty() && case.pods[0].details.avoids == ["late"]);
    case.pass(1);
    assert_eq!(
        (case.create(&PodState::Coming), case.pods.len(), case.pods[0].details.avoids.len()),
        (vec![(1, 0)], 1, 0)
    );
}

#[tokio::test]
async fn a_raise_that_fits_no_node_is_taken_back_for_good() {
    let (mut case, starved) =
        (Case::new(1), PodState::Failed(ContainerFailure { is_out_of_memory: true, ..ContainerFailure::default() }));
    case.create(&starved);
    case.create(&PodState::Stuck(Trouble { reason: "Unschedulable", message: "3 Insufficient memory".into() }));
    case.decide();
    case.pass(300);
    assert_eq!((case.decide().events[0].reason, case.pods[0].details.memory), ("MemoryLowered", Some(2 << 30)));
    case.create(&starved);
    assert!(case.pods.iter().map(|pod| pod.details.memory).eq([Some(1 << 30)]));
    case.decide();
    assert_eq!((case.live.status().restarts, case.live.status().raised_memory["worker"].mebibytes), (1, 1024));
}

#[tokio::test]
async fn a_spec_of_an_earlier_release_keeps_its_revision_and_so_its_pods() {
    let Case { job, .. } = Case::new(1);
    assert_eq!(revision(&job, &job.spec.replica_specs["worker"]), "9825ea7ef98beb42");
}

#[tokio::test]
async fn the_brain_chooses_the_first_size_and_a_person_wins_until_a_bound_is_edited() {
    let mut case = Case::new(2);
    case.pool().max_replicas = Some(5);
    assert_eq!(case.decide().create, []);
    assert_eq!([9, 1].map(|replicas| case.grant(replicas)), [(5, Chooser::Brain), (2, Chooser::Brain)]);
    case.pool().replicas = 3;
    assert_eq!(case.grant(5), (3, Chooser::Scale));
    case.plan(json!({"replicaResourceSpecs": {"worker": {"replicas": 4}}}));
    case.pass(300);
    assert_eq!([5, 5].map(|replicas| case.grant(replicas)), [(4, Chooser::ScalePlan); 2], "during it, and after");
    case.pool().max_replicas = Some(6);
    assert_eq!(case.grant(6), (6, Chooser::Brain));
    case.job.spec.optimize_mode = Some("advise".into());
    assert_eq!((case.grant(5), case.live.status().sizing["worker"].advised_replicas), ((3, Chooser::Spec), Some(5)));
}

#[tokio::test]
async fn with_no_brain_a_job_starts_as_its_spec_has_it_and_says_why() {
    let mut case = Case::new(2);
    case.pool().max_replicas = Some(5);
    case.live.handle_grant(Err("it is blind".into()));
    let actions = case.decide();
    assert!(actions.create.len() == 2 && actions.events.iter().any(|event| event.message.ends_with("it is blind")));
}

#[tokio::test]
async fn with_no_brain_a_job_follows_an_edit_of_both_its_size_and_its_bounds() {
    let mut case = Case::new(2);
    (case.pool().min_replicas, case.pool().max_replicas) = (Some(1), Some(3));
    case.live.handle_grant(Err("it is blind".into()));
    case.create(&PodState::Coming);
    (case.pool().replicas, case.pool().max_replicas) = (5, Some(5));
    assert_eq!(case.create(&PodState::Coming).len(), 3);
}

#[tokio::test]
async fn a_job_that_gives_way_has_no_pods_and_keeps_its_claim() {
    let mut case = Case::new(2);
    case.create(&PodState::Stuck(Trouble { reason: "Unschedulable", message: "Insufficient gpu".into() }));
    case.live.handle_grant(Ok(Grant { gives_way: true, ..Grant::default() }));
    assert_eq!((case.decide().delete.len(), case.create(&PodState::Coming).len()), (2, 0));
    assert!(case.decide().claim.is_some());
    case.live.handle_grant(Ok(Grant::default()));
    assert_eq!(case.create(&PodState::Coming).len(), 2);
}

#[tokio::test]
async fn a_plan_that_is_refused_says_why_and_changes_nothing() {
    let mut case = Case::new(2);
    (case.pool().min_replicas, case.job.spec.size_unit) = (Some(2), Some(2));
    case.job.spec.resource_limits =
        Some(flexor_api::ResourceLimits { memory: Some("4Gi".into()), ..Default::default() });
    case.create(&PodState::Coming);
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
    case.create(&PodState::Coming);
    let revision = case.pods[0].revision.clone();
    let (phase, _) = case.plan(json!({"replicaResourceSpecs": {"worker": {"resource": {"memory": "9Ti"}}}}));
    assert!(phase == PlanPhase::Scaling && case.pods[0].revision != revision);
    case.plan(json!({"replicaResourceSpecs": {"worker": {"resource": {"memory": "8Ti"}}}}));
    case.pass(600);
    assert!(case.decide().events.last().unwrap().message.ends_with("back to the resources that it had"));
    case.create(&PodState::Coming);
    assert!(case.pods.iter().map(|pod| &pod.revision).eq([&revision]));
}

#[tokio::test]
async fn only_a_job_that_surely_lacks_room_for_its_minimum_claims_any() {
    let claims = |why: &str, launch, is_one_placed: bool| {
        let mut case = Case::new(2);
        case.pool().launch = Some(launch);
        case.create(&PodState::Stuck(Trouble { reason: "Unschedulable", message: why.into() }));
        if is_one_placed {
            (case.pods[0].state, case.pods[0].details.node) = (PodState::Coming, Some("node".into()));
        }
        case.decide().claim.is_some()
    };
    assert!(claims("Insufficient gpu", Launch::Worker, true) && claims("Insufficient gpu", Launch::Launcher, false));
    assert!(!claims("Insufficient gpu", Launch::Launcher, true), "its --nnodes may need no more");
    assert!(!claims("no such volume", Launch::Worker, false));
}

#[tokio::test]
async fn requests_that_were_filled_in_are_taken_back_for_good_if_the_first_pods_are_refused() {
    let mut case = Case::new(1);
    case.pool().max_replicas = Some(1);
    let requests = serde_json::from_value(json!({"cpu": "630m"})).unwrap();
    let grant = Grant { replicas: Some(1), requests, ..Grant::default() };
    for expected in [json!("630m"), json!(null)] {
        case.live.handle_grant(Ok(grant.clone()));
        assert_eq!(case.live.decide(&case.job, &[], case.now).create.len(), 1);
        let job = sized(&case.job, case.live.status());
        assert_eq!(
            job.spec.replica_specs["worker"].template.main_container()["resources"]["requests"]["cpu"],
            expected
        );
        case.live.handle_refusal(Trouble { reason: "PodRefused", message: String::new() }, case.now);
        case.pass(10);
    }
}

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
        case.call(None);
        stop(&mut case);
        for _ in 0..2 {
            case.pass(3600);
            let actions = case.decide();
            assert!(actions.delete.is_empty() && actions.stop.is_empty() && !actions.delete_job, "{reason}");
            assert_eq!(case.reason(ConditionType::Storing), Some(reason));
            assert_ne!(case.live.status().phase, Phase::Suspended);
        }
        case.call(Some(Release::Stored));
        let actions = case.decide();
        assert_eq!((actions.delete.len() + actions.stop.len(), case.reason(ConditionType::Storing)), (ends, None));
    }
}

#[tokio::test]
async fn neither_a_dead_pod_nor_a_job_that_is_deleted_is_waited_for() {
    for is_deleted in [false, true] {
        let mut case = Case::new(1);
        case.create(&PodState::Running(case.now.wall));
        case.call(None);
        case.job.spec.suspend = Some(true);
        match is_deleted {
            true => case.job.metadata.deletion_timestamp = Some(Time(case.now.wall)),
            false => case.pods[0].state = PodState::exited(137, ""),
        }
        assert_eq!((case.decide().delete.len(), case.live.status().phase), (1, Phase::Suspended));
    }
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
    assert_eq!(case.create(&PodState::Coming), [(2, 0)]);
    let status = case.live.status();
    assert_eq!((status.phase, status.incidents.len(), &status.completion_time), (Phase::Pending, 2, &None));
    assert_eq!(case.reason(ConditionType::Failed), None);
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
    case.call(None);
    case.job.spec.suspend = Some(true);
    case.decide();
    case.pass(3600);
    case.decide();
    assert_eq!(
        (case.reason(ConditionType::Storing), case.reason(ConditionType::Failed)),
        (Some("BeforeSuspending"), None)
    );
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
