//! What the allocator promises, in examples and for any cluster.

use std::time::Duration;

use flexor_brain::{Cluster, Decision, Job, Profile, Reason, Resources, Size, allocate};
use proptest::prelude::*;

const LONG: Duration = Duration::from_secs(3600);

/// A job that owns what a [`Job`] borrows, and whose steps take `serial + 1 / pods` seconds.
#[derive(Clone, Debug)]
struct TestJob {
    priority: i32,
    pod: Resources,
    nodes: Vec<usize>,
    quota: Option<usize>,
    sizes: Vec<u32>,
    serial: f64,
    held: Vec<usize>,
    may_move: bool,
    profile: Profile,
    steps_left: Option<f64>,
    resize_cost: Duration,
    time_at_size: Duration,
}

fn gpus(accelerators: u64) -> Resources {
    Resources { accelerators, ..Resources::default() }
}

fn cluster(nodes: usize) -> Cluster {
    Cluster { nodes: vec![gpus(4); nodes], quotas: Vec::new() }
}

fn job(sizes: impl IntoIterator<Item = u32>) -> TestJob {
    TestJob {
        priority: 0,
        pod: gpus(1),
        nodes: (0..8).collect(),
        quota: None,
        sizes: sizes.into_iter().collect(),
        serial: 0.001,
        held: Vec::new(),
        may_move: true,
        profile: Profile::default(),
        steps_left: Some(1e6),
        resize_cost: Duration::from_secs(2),
        time_at_size: Duration::ZERO,
    }
}

fn decide(cluster: &Cluster, jobs: &[TestJob]) -> Vec<Decision> {
    let jobs = Vec::from_iter(jobs.iter().map(|it| Job {
        priority: it.priority,
        pod: it.pod,
        nodes: &it.nodes,
        quota: it.quota,
        sizes: &it.sizes,
        initial_size: 1,
        held: &it.held,
        may_move: it.may_move,
        profile: &it.profile,
        steps_left: it.steps_left,
        service: Duration::ZERO,
        resize_cost: it.resize_cost,
        time_at_size: it.time_at_size,
    }));
    allocate(cluster, &jobs)
}

/// Carries the decisions out, and lets each job train until it has been timed. Returns whether anything changed.
fn follow(jobs: &mut [TestJob], decisions: &[Decision]) -> bool {
    let mut has_changed = false;
    for (job, decision) in jobs.iter_mut().zip(decisions) {
        let mut nodes = decision.nodes.clone();
        nodes.sort();
        has_changed |= std::mem::replace(&mut job.held, nodes.clone()) != nodes;
        nodes.dedup();
        if let pods @ 1.. = job.held.len() as u32 {
            let size = Size { pods, nodes: nodes.len() as u32 };
            (0..3).for_each(|_| job.profile.record(size, job.serial + 1.0 / f64::from(pods)));
            job.time_at_size = LONG;
        }
    }
    has_changed
}

/// The sizes at which the jobs come to rest.
fn settle(cluster: &Cluster, jobs: &mut [TestJob]) -> Vec<usize> {
    let rests = (0..30).any(|_| !follow(jobs, &decide(cluster, jobs)));
    assert!(rests, "it flaps: {:#?}", decide(cluster, jobs));
    jobs.iter().map(|job| job.held.len()).collect()
}

#[test]
fn a_job_grows_into_free_gpus_makes_room_for_a_second_and_grows_back() {
    let cluster = cluster(4);
    let mut jobs = vec![job(1..=64)];
    assert_eq!(settle(&cluster, &mut jobs), [16]);

    jobs.push(job([8]));
    let reason = decide(&cluster, &jobs)[0].reason.to_string();
    assert_eq!(reason, "shrinks from 16 to 8, at 0.50x the speed, for jobs that need the room more");
    assert_eq!(settle(&cluster, &mut jobs), [8, 8]);
    assert_eq!(settle(&cluster, &mut jobs[..1]), [16]);
}

#[test]
fn a_job_that_does_not_speed_up_gives_back_what_it_tried() {
    let mut jobs = [TestJob { serial: 100.0, ..job(1..=32) }];
    assert_eq!(settle(&cluster(8), &mut jobs), [1]);
    assert_eq!(jobs[0].profile.largest_measured(), Some(2));
    assert!(matches!(decide(&cluster(8), &jobs)[0].reason, Reason::DoesNotPay { pods: 1, next: 2, .. }));
}

#[test]
fn a_rerun_starts_where_the_last_run_ended() {
    let mut jobs = [job([1, 2, 4, 8, 16])];
    assert_eq!(decide(&cluster(4), &jobs)[0].reason, Reason::Starts { pods: 1, measured: None });
    settle(&cluster(4), &mut jobs);
    jobs[0].held.clear();
    assert_eq!(decide(&cluster(4), &jobs)[0].reason, Reason::Starts { pods: 16, measured: Some(16) });
}

#[test]
fn a_job_whose_next_size_is_far_off_still_tries_it() {
    assert_eq!(settle(&cluster(4), &mut [job([1, 16])]), [16]);
}

#[test]
fn nothing_grows_on_no_measurement_or_for_less_than_the_resize_costs() {
    let mut unmeasured = TestJob { held: vec![0], time_at_size: LONG, ..job(1..=8) };
    [f64::NAN, 0.0].into_iter().for_each(|seconds| unmeasured.profile.record(Size { pods: 1, nodes: 1 }, seconds));
    assert_eq!(decide(&cluster(2), &[unmeasured])[0].reason, Reason::Measuring { pods: 1 });

    let nearly_done = TestJob { steps_left: Some(60.0), resize_cost: Duration::from_secs(120), ..job(1..=8) };
    assert_eq!(settle(&cluster(2), &mut [nearly_done]), [1]);
}

#[test]
fn short_and_urgent_jobs_get_more_and_no_job_loses_its_minimum() {
    let short = TestJob { steps_left: Some(1e3), ..job(1..=16) };
    assert_eq!(settle(&cluster(4), &mut [job(2..=16), short.clone()]), [2, 14]);
    assert_eq!(settle(&cluster(4), &mut [TestJob { priority: 1, ..job(2..=16) }, short]), [15, 1]);
}

#[test]
fn of_two_jobs_that_each_need_most_of_the_cluster_one_runs_whole() {
    let mut jobs = [job([12]), job([12])];
    assert_eq!(settle(&cluster(4), &mut jobs), [12, 0]);
    assert_eq!(decide(&cluster(4), &jobs)[1].reason, Reason::Waits { needs: 12, fit: 4 });
}

#[test]
fn small_jobs_pass_a_large_one_until_it_has_waited_long() {
    let running = TestJob { held: vec![0; 4], ..job([4]) };
    let small_starts = |time_at_size, needs| {
        let jobs = [running.clone(), TestJob { time_at_size, ..job([needs]) }, job([1])];
        !decide(&cluster(2), &jobs)[2].nodes.is_empty()
    };
    assert!(small_starts(Duration::ZERO, 8) && !small_starts(LONG, 8));
    assert!(small_starts(LONG, 9), "one that can never fit holds nobody back");
}

fn any_job() -> impl Strategy<Value = TestJob> {
    let pod = (0..3u64, 1..5u64).prop_map(|(count, millicores)| Resources { millicores, ..gpus(count) });
    let place = (prop::collection::btree_set(0..8usize, 1..8), prop::option::of(0..2usize));
    let steps_left = prop_oneof![Just(None), Just(Some(f64::NAN)), Just(Some(0.0)), (1.0..1e7).prop_map(Some)];
    ((0..2, any::<bool>()), pod, place, prop::collection::btree_set(1..12u32, 1..6), 0.0..0.5, steps_left).prop_map(
        |((priority, may_move), pod, (nodes, quota), sizes, serial, steps_left)| {
            let nodes = nodes.into_iter().collect();
            TestJob { priority, may_move, pod, nodes, quota, serial, steps_left, ..job(sizes) }
        },
    )
}

fn any_room(maximum: u64) -> impl Strategy<Value = Resources> {
    (0..maximum, 0..3 * maximum).prop_map(|(count, millicores)| Resources { millicores, ..gpus(count) })
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn capacity_and_bounds_hold_as_jobs_come_and_go_and_nothing_flaps(
        nodes in prop::collection::vec(any_room(9), 8),
        quotas in prop::collection::vec(any_room(20), 2),
        arrivals in prop::collection::vec((any_job(), any::<bool>()), 1..10),
    ) {
        let cluster = Cluster { nodes, quotas };
        let mut jobs = Vec::new();
        for (arrival, does_one_leave) in arrivals {
            if does_one_leave && !jobs.is_empty() {
                jobs.remove(0);
            }
            jobs.push(arrival);
            for _ in 0..4 {
                let decisions = decide(&cluster, &jobs);
                let mut free = cluster.clone();
                for (job, Decision { nodes, .. }) in jobs.iter().zip(&decisions) {
                    let waits = nodes.is_empty() && job.held.is_empty();
                    prop_assert!(waits || job.sizes.contains(&(nodes.len() as u32)));
                    let on = |nodes: &[usize], node| nodes.iter().filter(|&&it| it == node).count();
                    let stay: usize = (0..8).map(|node| on(nodes, node).min(on(&job.held, node))).sum();
                    prop_assert!(job.may_move || stay == nodes.len().min(job.held.len()));
                    for &node in nodes {
                        prop_assert!(job.nodes.contains(&node));
                        for room in [&mut free.nodes[node]].into_iter().chain(job.quota.map(|it| &mut free.quotas[it])) {
                            prop_assert!(room.accelerators >= job.pod.accelerators && room.millicores >= job.pod.millicores);
                            room.accelerators -= job.pod.accelerators;
                            room.millicores -= job.pod.millicores;
                        }
                    }
                }
                follow(&mut jobs, &decisions);
            }
        }
        settle(&cluster, &mut jobs);
    }
}
