//! Scenes from claims to grants, on three nodes of two GPUs.

use std::time::{Duration, Instant};

use flexor_brain::{History, Lesson, Size};
use flexor_rendezvous::SizeConstraints;
use k8s_openapi::api::core::v1::Node;
use serde_json::{Value, json};

use super::{
    divide::Divider,
    stock::{Quota, Stock, Tenant},
};
use crate::{
    job::{Claim, Grant, Latitude, Mode, PoolClaim},
    pod::{Demand, NodeView, Reach},
};

const GPU: &str = "nvidia.com/gpu";
const LONG: Duration = Duration::from_secs(600);

struct Scene {
    nodes: Vec<NodeView>,
    others: Vec<Tenant>,
    quotas: Vec<Quota>,
    history: History,
    divider: Divider,
    now: Instant,
}

fn gpus(count: u32) -> Demand {
    Demand::of_pod(&json!({"containers": [{"resources": {"limits": {GPU: count}}}]}))
}

/// A job of `least` pods, which the scheduler has put on `nodes`.
fn rigid(least: u32, nodes: &[u32]) -> Claim {
    let placed = nodes.iter().zip(0..).map(|(node, id)| (format!("pod-{id}").as_str().into(), format!("n{node}")));
    let (accelerator, reach, spares) = (Some(GPU.into()), Reach::default(), Vec::new());
    let pool =
        PoolClaim { demand: gpus(1), accelerator, reach, least, replicas: least, placed: placed.collect(), spares };
    Claim {
        namespace: "team".into(),
        priority: 0,
        created: Default::default(),
        has_started: false,
        is_stuck: true,
        settled: Duration::ZERO,
        pools: vec![pool],
        latitude: None,
    }
}

/// A job of 1 to 6 pods that has long trained on `nodes`, or is new.
fn elastic(nodes: &[u32]) -> Claim {
    let latitude = Latitude {
        mode: Mode::Size,
        pool: "worker".into(),
        asked: 1,
        most: 6,
        size_constraints: SizeConstraints { unit: 1, strategy: None, processes: Some(1), least: Default::default() },
        may_move: true,
        workload: String::new(),
        left_out: Vec::new(),
        step: 0,
        total_steps: None,
        batch: None,
        service: Duration::ZERO,
    };
    let mut claim = Claim {
        has_started: !nodes.is_empty(),
        is_stuck: false,
        settled: LONG,
        latitude: Some(latitude),
        ..rigid(1, nodes)
    };
    claim.pools[0].replicas = nodes.len().max(1) as u32;
    claim
}

fn with(mut claim: Claim, change: impl FnOnce(&mut Latitude)) -> Claim {
    claim.latitude.as_mut().map(change);
    claim
}

impl Scene {
    /// Its workload has been timed at every size, and scales perfectly.
    fn new() -> Self {
        let mut history = History::default();
        for pods in 1..=6 {
            let size = Size { pods, nodes: pods.div_ceil(2) };
            history.learn(Lesson::Steps { size, seconds: 1.0 / f64::from(pods), batch: None });
        }
        let nodes = (0..3).map(|number| Self::node(number, json!([]))).collect();
        Self {
            nodes,
            others: Vec::new(),
            quotas: Vec::new(),
            history,
            divider: Divider::default(),
            now: Instant::now(),
        }
    }

    fn node(number: u32, taints: Value) -> NodeView {
        let allocatable = json!({GPU: "2", "cpu": "8", "memory": "10Gi", "pods": "110"});
        let node = json!({"metadata": {"name": format!("n{number}")}, "spec": {"taints": taints}, "status": {"allocatable": allocatable}});
        serde_json::from_value::<Node>(node).unwrap().into()
    }

    fn divide<const N: usize>(&mut self, claims: [&Claim; N]) -> [Grant; N] {
        let claims = Vec::from_iter(["a", "b", "c"].into_iter().zip(claims));
        let own = Vec::from_iter(claims.iter().flat_map(|(uid, claim)| {
            claim.pools.iter().flat_map(|pool| &pool.placed).map(|(pod, node)| Tenant {
                name: pod.to_string(),
                job: Some((*uid).into()),
                ..other(node, 1)
            })
        }));
        let tenants = own.iter().chain(&self.others).collect();
        let stock = Stock { nodes: self.nodes.iter().collect(), tenants, quotas: self.quotas.iter().collect() };
        self.divider.divide(&claims, &stock, &|_| Some(&self.history), self.now).try_into().unwrap()
    }

    fn size(&mut self, claim: &Claim) -> u32 {
        self.divide([claim])[0].replicas.unwrap()
    }
}

fn other(node: &str, count: u32) -> Tenant {
    Tenant { name: "other".into(), namespace: "team".into(), job: None, node: Some(node.into()), demand: gpus(count) }
}

#[test]
fn other_pods_taints_quotas_limits_units_and_strategies_each_bound_a_job() {
    let (mut scene, job) = (Scene::new(), elastic(&[0]));
    assert_eq!(scene.size(&job), 6);
    assert_eq!(scene.size(&with(job.clone(), |it| it.most = 5)), 5);
    assert_eq!(scene.size(&with(elastic(&[]), |it| it.size_constraints.unit = 4)), 4);
    let strategy = serde_json::from_value(json!({"version": 1, "mesh": {"pipeline": 5}})).unwrap();
    assert_eq!(scene.size(&with(elastic(&[]), |it| it.size_constraints.strategy = Some(strategy))), 5);

    scene.others.push(other("n1", 1));
    assert_eq!(scene.size(&job), 5);
    scene.nodes[2] = Scene::node(2, json!([{"key": "repair", "effect": "NoSchedule"}]));
    assert_eq!(scene.size(&job), 3);
    scene
        .quotas
        .push(Quota { namespace: "team".into(), hard: Demand::of_list(&json!({"requests.nvidia.com/gpu": 3})) });
    assert_eq!(scene.size(&job), 2);
}

#[test]
fn a_growth_moves_no_pod_for_nothing_and_stands_while_its_pods_are_on_their_way() {
    let (mut scene, mut job) = (Scene::new(), with(elastic(&[0]), |it| it.most = 2));
    let [grant] = scene.divide([&job]);
    assert_eq!((grant.replicas, grant.leaving, grant.nodes), (Some(2), vec![], vec!["n0".into()]));
    (job.pools[0].replicas, job.settled) = (2, Duration::ZERO);
    assert_eq!(scene.size(&job), 2);
}

#[test]
fn a_job_shrinks_once_for_one_that_waits_however_long_its_pods_take_to_go() {
    let (mut scene, mut first, second) = (Scene::new(), elastic(&[0, 0, 1, 1, 2, 2]), rigid(4, &[]));
    let [shrink, start] = scene.divide([&first, &second]);
    assert_eq!((shrink.replicas, shrink.leaving.len(), start.gives_way), (Some(2), 4, false));

    first.pools[0].replicas = 2;
    first.pools[0].placed.retain(|(pod, _)| !shrink.leaving.contains(pod));
    scene.others = ["n1", "n1", "n2", "n2"].map(|node| Tenant { job: Some("a".into()), ..other(node, 1) }).into();
    for _ in 0..4 {
        scene.now += Duration::from_secs(60);
        assert_eq!(scene.divide([&first, &second])[0].replicas, Some(2));
    }
}

#[test]
fn of_two_jobs_on_half_of_their_pods_the_later_or_lower_gives_way() {
    let (first, second) = (rigid(4, &[0, 1, 2]), rigid(4, &[0, 1, 2]));
    let gives_way = |second: &Claim| Scene::new().divide([&first, second]).map(|grant| grant.gives_way);
    assert_eq!(gives_way(&second), [false, true]);
    assert_eq!(gives_way(&Claim { priority: 1, ..second.clone() }), [true, false]);
    assert_eq!(gives_way(&Claim { has_started: true, ..second.clone() }), [true, false]);
}

#[test]
fn a_job_that_can_never_start_keeps_its_pods_pending_and_keeps_nobody_out() {
    let mut two_pools = rigid(4, &[0, 0, 1, 1]);
    two_pools.pools.extend(rigid(4, &[]).pools);
    for hopeless in [rigid(7, &[0, 0, 1, 1, 2, 2]), two_pools] {
        assert!(!Scene::new().divide([&hopeless])[0].gives_way);
        assert_eq!(Scene::new().divide([&hopeless, &rigid(3, &[])]).map(|grant| grant.gives_way), [true, false]);
    }
}

#[test]
fn pods_that_the_scheduler_turns_away_are_given_up_and_tried_again_later() {
    let (mut scene, mut job) = (Scene::new(), elastic(&[0, 1, 2]));
    (job.pools[0].replicas, job.is_stuck, job.settled) = (6, true, Duration::ZERO);
    let mut size_after = |seconds, job: &Claim| {
        scene.now += Duration::from_secs(seconds);
        scene.size(job)
    };
    assert_eq!([0, 30, 2].map(|seconds| size_after(seconds, &job)), [6, 6, 3]);
    job.pools[0].replicas = 3;
    job.pools[0].placed.pop();
    assert_eq!(size_after(0, &job), 3, "a pod that is lost meanwhile is replaced");
    assert_eq!([200, 100].map(|seconds| size_after(seconds, &elastic(&[0, 1, 2]))), [3, 6]);
}

#[test]
fn advice_takes_nothing_from_others() {
    let (sized, advised) = (elastic(&[0, 0, 1, 1, 2]), with(elastic(&[2]), |it| it.mode = Mode::Advise));
    let [kept, advice] = Scene::new().divide([&sized, &Claim { priority: 1, ..advised }]);
    assert_eq!((kept.replicas, advice.replicas, advice.leaving), (Some(5), Some(5), vec![]));
}

#[test]
fn what_a_template_leaves_out_is_filled_in_from_history_within_a_pods_share_of_a_node() {
    let (mut scene, job) = (Scene::new(), with(elastic(&[]), |it| it.left_out = vec!["cpu", "memory"]));
    assert!(scene.divide([&job])[0].requests.is_empty());
    scene.history.learn(Lesson::Usage { memory_bytes: 8 << 30, millicores: 1000 });
    assert_eq!(json!(scene.divide([&job])[0].requests), json!({"cpu": "1250m", "memory": "4096Mi"}));
}

#[test]
fn a_job_that_never_gets_its_pods_makes_others_shrink_ever_more_rarely() {
    let (mut scene, full, refused) = (Scene::new(), elastic(&[0, 0, 1, 1, 2, 2]), rigid(2, &[]));
    let shrunk = Claim { settled: Duration::ZERO, ..elastic(&[0, 0, 1, 1]) };
    let (mut tries, mut is_shrunk) = (Vec::new(), false);
    for minute in 0..80 {
        let [grant, _] = scene.divide([if is_shrunk { &shrunk } else { &full }, &refused]);
        tries.extend(Some(minute).filter(|_| !is_shrunk && grant.replicas < Some(6)));
        is_shrunk = grant.replicas < Some(6) && tries.last().is_some_and(|began| minute < began + 2);
        scene.now += Duration::from_secs(60);
    }
    assert!(tries.len() <= 5 && tries.windows(3).all(|it| it[2] - it[1] > it[1] - it[0]), "{tries:?}");
}

#[test]
fn a_job_that_has_its_minimum_keeps_its_pods_while_they_start() {
    let mut starting = rigid(2, &[1, 1, 2, 2]);
    starting.pools[0].replicas = 8;
    let [growth, start] = Scene::new().divide([&elastic(&[0]), &starting]);
    assert_eq!((growth.replicas, start.gives_way), (Some(2), false));
}
