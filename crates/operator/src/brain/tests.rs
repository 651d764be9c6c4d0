//! From requests to allocations, on three nodes with two GPUs each.

use std::time::{Duration, Instant};

use flexor_brain::{History, Measurement, Size};
use flexor_rendezvous::SizeConstraints;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use super::{
    allocator::Allocator,
    cluster_state::{ClusterPod, ClusterState, Quota},
};
use crate::{
    job::{Allocation, AllocationRequest, Elasticity, Mode, PoolRequest},
    pod::{NodeConstraints, NodeView, ResourceList},
};

const GPU: &str = "nvidia.com/gpu";
const LONG: Duration = Duration::from_secs(600);

struct Scenario {
    nodes: Vec<NodeView>,
    others: Vec<ClusterPod>,
    quotas: Vec<Quota>,
    history: History,
    allocator: Allocator,
    now: Instant,
}

fn gpus(count: u32) -> ResourceList {
    ResourceList::of_pod(&json!({"containers": [{"resources": {"limits": {GPU: count}}}]}))
}

/// A job of `min_pods` pods, which the scheduler has put on `nodes`.
fn rigid(min_pods: u32, nodes: &[u32]) -> AllocationRequest {
    let placed = nodes.iter().zip(0..).map(|(node, id)| (format!("pod-{id}").as_str().into(), format!("n{node}")));
    let accelerator = Some(GPU.into());
    let node_constraints = NodeConstraints::default();
    let spares = Vec::new();
    let pool = PoolRequest {
        demand: gpus(1),
        accelerator,
        node_constraints,
        min_pods,
        replicas: min_pods,
        placed: placed.collect(),
        spares,
    };
    AllocationRequest {
        namespace: "team".into(),
        priority: 0,
        created: Default::default(),
        has_started: false,
        is_stuck: true,
        time_at_size: Duration::ZERO,
        pools: vec![pool],
        elasticity: None,
    }
}

/// A job of 1 to 6 pods that has long trained on `nodes`, or is new.
fn elastic(nodes: &[u32]) -> AllocationRequest {
    let elasticity = Elasticity {
        mode: Mode::Size,
        pool: "worker".into(),
        spec_replicas: 1,
        maximum: 6,
        size_constraints: SizeConstraints { unit: 1, strategy: None, processes: Some(1), min_pods: Default::default() },
        may_move: true,
        workload: String::new(),
        left_out: Vec::new(),
        step: 0,
        total_steps: None,
        batch: None,
        service: Duration::ZERO,
    };
    let mut request = AllocationRequest {
        has_started: !nodes.is_empty(),
        is_stuck: false,
        time_at_size: LONG,
        elasticity: Some(elasticity),
        ..rigid(1, nodes)
    };
    request.pools[0].replicas = nodes.len().max(1) as u32;
    request
}

fn with(mut request: AllocationRequest, change: impl FnOnce(&mut Elasticity)) -> AllocationRequest {
    request.elasticity.as_mut().map(change);
    request
}

impl Scenario {
    /// Its workload has been timed at every size, and scales perfectly.
    fn new() -> Self {
        let mut history = History::default();
        for pods in 1..=6 {
            let size = Size { pods, nodes: pods.div_ceil(2) };
            history.record(Measurement::Steps { size, seconds: 1.0 / f64::from(pods), batch: None });
        }
        let nodes = (0..3).map(|number| Self::node(number, json!([]))).collect();
        Self {
            nodes,
            others: Vec::new(),
            quotas: Vec::new(),
            history,
            allocator: Allocator::default(),
            now: Instant::now(),
        }
    }

    fn node(number: u32, taints: Value) -> NodeView {
        let allocatable = json!({GPU: "2", "cpu": "8", "memory": "10Gi", "pods": "110"});
        let node = json!({"metadata": {"name": format!("n{number}")}, "spec": {"taints": taints}, "status": {"allocatable": allocatable}});
        serde_json::from_value::<Node>(node).unwrap().into()
    }

    fn allocate<const N: usize>(&mut self, requests: [&AllocationRequest; N]) -> [Allocation; N] {
        let requests = Vec::from_iter(["a", "b", "c"].into_iter().zip(requests));
        let own = Vec::from_iter(requests.iter().flat_map(|(uid, request)| {
            request.pools.iter().flat_map(|pool| &pool.placed).map(|(pod, node)| ClusterPod {
                name: pod.to_string(),
                job: Some((*uid).into()),
                ..other(node, 1)
            })
        }));
        let pods = own.iter().chain(&self.others).collect();
        let cluster = ClusterState { nodes: self.nodes.iter().collect(), pods, quotas: self.quotas.iter().collect() };
        self.allocator.allocate(&requests, &cluster, &|_| Some(&self.history), self.now).try_into().unwrap()
    }

    fn size(&mut self, request: &AllocationRequest) -> u32 {
        self.allocate([request])[0].replicas.unwrap()
    }
}

fn other(node: &str, count: u32) -> ClusterPod {
    ClusterPod {
        name: "other".into(),
        namespace: "team".into(),
        job: None,
        node: Some(node.into()),
        demand: gpus(count),
    }
}

#[test]
fn other_pods_taints_quotas_limits_units_and_strategies_each_bound_a_job() {
    let mut scenario = Scenario::new();
    let job = elastic(&[0]);
    assert_eq!(scenario.size(&job), 6);
    assert_eq!(scenario.size(&with(job.clone(), |it| it.maximum = 5)), 5);
    assert_eq!(scenario.size(&with(elastic(&[]), |it| it.size_constraints.unit = 4)), 4);
    let strategy = serde_json::from_value(json!({"version": 1, "mesh": {"pipeline": 5}})).unwrap();
    assert_eq!(scenario.size(&with(elastic(&[]), |it| it.size_constraints.strategy = Some(strategy))), 5);

    scenario.others.push(other("n1", 1));
    assert_eq!(scenario.size(&job), 5);
    scenario.nodes[2] = Scenario::node(2, json!([{"key": "repair", "effect": "NoSchedule"}]));
    assert_eq!(scenario.size(&job), 3);
    scenario
        .quotas
        .push(Quota { namespace: "team".into(), hard: ResourceList::of_list(&json!({"requests.nvidia.com/gpu": 3})) });
    assert_eq!(scenario.size(&job), 2);
}

#[test]
fn a_growth_moves_no_pod_for_nothing_and_stands_while_its_pods_are_on_their_way() {
    let mut scenario = Scenario::new();
    let mut job = with(elastic(&[0]), |it| it.maximum = 2);
    let [allocation] = scenario.allocate([&job]);
    assert_eq!((allocation.replicas, allocation.leaving, allocation.nodes), (Some(2), vec![], vec!["n0".into()]));
    job.pools[0].replicas = 2;
    job.time_at_size = Duration::ZERO;
    assert_eq!(scenario.size(&job), 2);
}

#[test]
fn a_job_shrinks_once_for_one_that_waits_however_long_its_pods_take_to_go() {
    let mut scenario = Scenario::new();
    let mut first = elastic(&[0, 0, 1, 1, 2, 2]);
    let second = rigid(4, &[]);
    let [shrink, start] = scenario.allocate([&first, &second]);
    assert_eq!((shrink.replicas, shrink.leaving.len(), start.must_yield), (Some(2), 4, false));

    first.pools[0].replicas = 2;
    first.pools[0].placed.retain(|(pod, _)| !shrink.leaving.contains(pod));
    scenario.others =
        ["n1", "n1", "n2", "n2"].map(|node| ClusterPod { job: Some("a".into()), ..other(node, 1) }).into();
    for _ in 0..4 {
        scenario.now += Duration::from_secs(60);
        assert_eq!(scenario.allocate([&first, &second])[0].replicas, Some(2));
    }
}

#[test]
fn of_two_jobs_on_half_of_their_pods_the_later_or_lower_gives_way() {
    let first = rigid(4, &[0, 1, 2]);
    let second = rigid(4, &[0, 1, 2]);
    let must_yield =
        |second: &AllocationRequest| Scenario::new().allocate([&first, second]).map(|allocation| allocation.must_yield);
    assert_eq!(must_yield(&second), [false, true]);
    assert_eq!(must_yield(&AllocationRequest { priority: 1, ..second.clone() }), [true, false]);
    assert_eq!(must_yield(&AllocationRequest { has_started: true, ..second.clone() }), [true, false]);
}

#[test]
fn a_job_that_can_never_start_keeps_its_pods_pending_and_keeps_nobody_out() {
    let mut two_pools = rigid(4, &[0, 0, 1, 1]);
    two_pools.pools.extend(rigid(4, &[]).pools);
    for hopeless in [rigid(7, &[0, 0, 1, 1, 2, 2]), two_pools] {
        assert!(!Scenario::new().allocate([&hopeless])[0].must_yield);
        assert_eq!(
            Scenario::new().allocate([&hopeless, &rigid(3, &[])]).map(|allocation| allocation.must_yield),
            [true, false]
        );
    }
}

#[test]
fn pods_that_the_scheduler_turns_away_are_given_up_and_tried_again_later() {
    let mut scenario = Scenario::new();
    let mut job = elastic(&[0, 1, 2]);
    job.pools[0].replicas = 6;
    job.is_stuck = true;
    job.time_at_size = Duration::ZERO;
    let mut size_after = |seconds, job: &AllocationRequest| {
        scenario.now += Duration::from_secs(seconds);
        scenario.size(job)
    };
    assert_eq!([0, 30, 2].map(|seconds| size_after(seconds, &job)), [6, 6, 3]);
    job.pools[0].replicas = 3;
    job.pools[0].placed.pop();
    assert_eq!(size_after(0, &job), 3, "a pod that is lost meanwhile is replaced");
    assert_eq!([200, 100].map(|seconds| size_after(seconds, &elastic(&[0, 1, 2]))), [3, 6]);
}

#[test]
fn advice_takes_nothing_from_others() {
    let sized = elastic(&[0, 0, 1, 1, 2]);
    let advised = with(elastic(&[2]), |it| it.mode = Mode::Advise);
    let [kept, advice] = Scenario::new().allocate([&sized, &AllocationRequest { priority: 1, ..advised }]);
    assert_eq!((kept.replicas, advice.replicas, advice.leaving), (Some(5), Some(5), vec![]));
}

#[test]
fn what_a_template_leaves_out_is_filled_in_from_history_within_a_pods_share_of_a_node() {
    let mut scenario = Scenario::new();
    let job = with(elastic(&[]), |it| it.left_out = vec!["cpu", "memory"]);
    assert!(scenario.allocate([&job])[0].requests.is_empty());
    scenario.history.record(Measurement::Usage { memory_bytes: 8 << 30, millicores: 1000 });
    assert_eq!(json!(scenario.allocate([&job])[0].requests), json!({"cpu": "1250m", "memory": "4096Mi"}));
}

#[test]
fn a_job_that_never_gets_its_pods_makes_others_shrink_ever_more_rarely() {
    let mut scenario = Scenario::new();
    let full = elastic(&[0, 0, 1, 1, 2, 2]);
    let refused = rigid(2, &[]);
    let shrunk = AllocationRequest { time_at_size: Duration::ZERO, ..elastic(&[0, 0, 1, 1]) };
    let mut tries = Vec::new();
    let mut is_shrunk = false;
    for minute in 0..80 {
        let [allocation, _] = scenario.allocate([if is_shrunk { &shrunk } else { &full }, &refused]);
        tries.extend(Some(minute).filter(|_| !is_shrunk && allocation.replicas < Some(6)));
        is_shrunk = allocation.replicas < Some(6) && tries.last().is_some_and(|began| minute < began + 2);
        scenario.now += Duration::from_secs(60);
    }
    assert!(tries.len() <= 5 && tries.windows(3).all(|it| it[2] - it[1] > it[1] - it[0]), "{tries:?}");
}

#[test]
fn a_job_that_has_its_minimum_keeps_its_pods_while_they_start() {
    let mut starting = rigid(2, &[1, 1, 2, 2]);
    starting.pools[0].replicas = 8;
    let [growth, start] = Scenario::new().allocate([&elastic(&[0]), &starting]);
    assert_eq!((growth.replicas, start.must_yield), (Some(2), false));
}
