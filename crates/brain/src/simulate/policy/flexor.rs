//! Flexor's allocator as a policy. It is given only what it could have measured.

use std::{collections::HashMap, time::Duration};

use super::Scheduler;
use crate::{
    Cluster, Job, Profile, Resources, Size, allocate,
    simulate::{
        Setup,
        engine::{ActiveJob, World},
    },
};

/// A size's step time is known once a job has trained at it for this long, and for this many steps.
const TIMING_S: f64 = 10.0;
const TIMING_STEPS: f64 = 3.0;
/// The longest time between two decisions.
const INTERVAL_S: f64 = 60.0;
const GPU: Resources = Resources { accelerators: 1, millicores: 0, memory_bytes: 0, pods: 0 };

pub struct Flexor {
    resize: Duration,
    knows_steps: bool,
    /// The profiles, by application and global batch. There are none at first.
    profiles: HashMap<(String, u32), Profile>,
}

impl Flexor {
    pub fn new(setup: &Setup) -> Self {
        Self { resize: setup.resize, knows_steps: setup.knows_steps, profiles: HashMap::new() }
    }
}

impl Scheduler for Flexor {
    fn is_due(&self, _: f64) -> bool {
        true
    }

    fn decide(&mut self, World { now, runs, gpus }: &World<'_>) -> Vec<Vec<usize>> {
        let workload = |run: &ActiveJob<'_>| (run.request.application.name.clone(), run.request.batch);
        for run in runs {
            let profile = self.profiles.entry(workload(run)).or_default();
            // Readings here have no noise, so those after the first few would only cost time.
            if (0.0..4.0 * INTERVAL_S).contains(&(now - timed_at(run))) {
                profile.record(
                    Size { pods: run.held.len() as u32, nodes: run.placement().len() as u32 },
                    run.step_seconds,
                );
            }
        }

        let nodes = gpus.iter().map(|&gpus| Resources { accelerators: gpus.into(), ..GPU }).collect();
        let everywhere = Vec::from_iter(0..gpus.len());
        let sizes = Vec::from_iter(1..=gpus.iter().sum());
        let jobs = Vec::from_iter(runs.iter().map(|run| {
            let maximum = run.request.application.max_gpus(run.request.batch, run.request.gpus) as usize;
            Job {
                priority: 0,
                pod: GPU,
                nodes: &everywhere,
                quota: None,
                sizes: &sizes[..maximum.min(sizes.len())],
                initial_size: run.request.gpus,
                held: &run.held,
                may_move: true,
                profile: &self.profiles[&workload(run)],
                steps_left: self.knows_steps.then_some(run.steps_left),
                service: Duration::from_secs_f64(run.gpu_seconds),
                resize_cost: self.resize,
                time_at_size: Duration::from_secs_f64(now - run.since),
            }
        }));
        allocate(&Cluster { nodes, quotas: Vec::new() }, &jobs).into_iter().map(|decision| decision.nodes).collect()
    }

    fn next_decision(&self, World { now, runs, .. }: &World<'_>) -> Option<f64> {
        let routine = runs.iter().any(|run| !run.held.is_empty()).then_some(now + INTERVAL_S)?;
        Some(runs.iter().map(timed_at).filter(|time| time > now).fold(routine, f64::min))
    }
}

fn timed_at(run: &ActiveJob<'_>) -> f64 {
    run.ready + TIMING_S.max(TIMING_STEPS * run.step_seconds) + 1e-6
}
