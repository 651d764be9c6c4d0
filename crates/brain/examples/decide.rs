//! Times decisions for 1,000 jobs on 10,000 GPUs, from an empty cluster until it is at rest.

use std::time::{Duration, Instant};

use flexor_brain::{Cluster, Job, Profile, Resources, Size, allocate};

const JOBS: u32 = 1000;
const NODES: usize = 1250;

fn main() {
    let node = Resources { accelerators: 8, millicores: 96_000, memory_bytes: 1 << 40, pods: 110 };
    let cluster = Cluster { nodes: vec![node; NODES], quotas: Vec::new() };
    let everywhere = Vec::from_iter(0..NODES);
    let sizes = Vec::from_iter(1..=256);
    let profiles = Vec::from_iter((0..JOBS).map(profile));
    let mut held = vec![Vec::new(); JOBS as usize];

    println!("decision  GPUs given  jobs changed    ms");
    for decision in 1..=5 {
        let jobs = Vec::from_iter(profiles.iter().zip(&held).zip(1..).map(|((profile, held), number)| Job {
            priority: 0,
            pod: Resources { accelerators: 1, millicores: 8000, memory_bytes: 64 << 30, pods: 1 },
            nodes: &everywhere,
            quota: None,
            sizes: &sizes,
            initial_size: 1,
            held,
            may_move: true,
            profile,
            steps_left: Some(f64::from(100 * number)),
            service: Duration::ZERO,
            resize_cost: Duration::from_secs(2),
            time_at_size: Duration::from_secs(600),
        }));
        let began = Instant::now();
        let decisions = allocate(&cluster, &jobs);
        let ms = began.elapsed().as_secs_f64() * 1000.0;

        let sorted = |mut nodes: Vec<usize>| {
            nodes.sort_unstable();
            nodes
        };
        let after = Vec::from_iter(decisions.into_iter().map(|decision| sorted(decision.nodes)));
        let changed = held.iter().zip(&after).filter(|(before, after)| before != after).count();
        println!("{decision:>8}  {:>10}  {changed:>12}  {ms:>4.0}", after.iter().map(Vec::len).sum::<usize>());
        held = after;
    }
}

/// The profile of a workload that has been timed at every size up to 64, which is as many sizes as a profile holds.
fn profile(job: u32) -> Profile {
    let mut profile = Profile::default();
    let serial = f64::from(job % 17 + 1) / 400.0;
    for pods in 1..=64 {
        let nodes = u32::div_ceil(pods, 8);
        profile.record(Size { pods, nodes }, 1.0 / f64::from(pods) + serial * (2.0 - 1.0 / f64::from(nodes)));
    }
    profile
}
