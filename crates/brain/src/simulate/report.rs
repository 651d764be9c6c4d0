//! The results of a replay.

use std::fmt;

use serde::Serialize;

use super::{GPUS_PER_NODE, Policy, Setup, Workload, workload::JobRequest};

/// The results of a replay. A completion time runs from a job's arrival to its last step.
#[derive(Debug, Serialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Report {
    pub policy: Policy,
    pub nodes: usize,
    pub gpus_per_node: u32,
    pub resize_s: f64,
    pub mean_completion_s: f64,
    pub median_completion_s: f64,
    pub p99_completion_s: f64,
    /// From the first arrival to the last step.
    pub makespan_s: f64,
    pub gpu_hours: f64,
    /// Changes of a job's GPUs after its start.
    pub resizes: u32,
    /// In the order of their arrival.
    pub(super) jobs: Vec<Outcome>,
    #[serde(skip)]
    pub(super) history: Vec<Allocation>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub name: String,
    pub application: String,
    pub arrival_s: f64,
    pub completion_s: f64,
    pub gpu_hours: f64,
    pub resizes: u32,
}

/// The GPUs of each job that has any, from `time` until the next allocation.
#[derive(Debug)]
pub struct Allocation {
    pub time: f64,
    pub gpus: Vec<(usize, u32)>,
}

impl Outcome {
    pub fn new(request: &JobRequest, end: f64, gpu_seconds: f64, resizes: u32) -> Self {
        Self {
            name: request.name.clone(),
            application: request.application.name.clone(),
            arrival_s: request.arrival,
            completion_s: end - request.arrival,
            gpu_hours: gpu_seconds / 3600.0,
            resizes,
        }
    }
}

impl Report {
    pub(super) fn new(
        workload: &Workload,
        setup: &Setup,
        mut outcomes: Vec<(usize, Outcome)>,
        history: Vec<Allocation>,
    ) -> Self {
        outcomes.sort_by_key(|(id, _)| *id);
        let jobs = Vec::from_iter(outcomes.into_iter().map(|(_, outcome)| outcome));
        let mut times = Vec::from_iter(jobs.iter().map(|job| job.completion_s));
        times.sort_by(f64::total_cmp);
        let end = jobs.iter().map(|job| job.arrival_s + job.completion_s).fold(0.0, f64::max);
        Self {
            policy: setup.policy,
            nodes: setup.nodes,
            gpus_per_node: GPUS_PER_NODE,
            resize_s: setup.resize.as_secs_f64(),
            mean_completion_s: times.iter().sum::<f64>() / times.len() as f64,
            median_completion_s: quantile(&times, 0.5),
            p99_completion_s: quantile(&times, 0.99),
            makespan_s: end - workload.jobs[0].arrival,
            gpu_hours: jobs.iter().map(|job| job.gpu_hours).sum(),
            resizes: jobs.iter().map(|job| job.resizes).sum(),
            jobs,
            history,
        }
    }
}

/// Interpolates linearly between the two nearest values, as NumPy does.
fn quantile(sorted: &[f64], share: f64) -> f64 {
    let index = share * (sorted.len() - 1) as f64;
    let below = sorted[index.floor() as usize];
    let above = sorted[index.ceil() as usize];
    below + index.fract() * (above - below)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { policy, nodes, gpus_per_node, resize_s, .. } = self;
        writeln!(f, "{} jobs under {policy:?}, on {nodes} nodes of {gpus_per_node} GPUs", self.jobs.len())?;
        writeln!(f, "a start or a resize costs {resize_s} s\n")?;
        writeln!(f, "mean completion    {:>9.0} s", self.mean_completion_s)?;
        writeln!(f, "median completion  {:>9.0} s", self.median_completion_s)?;
        writeln!(f, "p99 completion     {:>9.0} s", self.p99_completion_s)?;
        writeln!(f, "makespan           {:>9.0} s", self.makespan_s)?;
        writeln!(f, "GPU-hours          {:>9.1}", self.gpu_hours)?;
        write!(f, "resizes            {:>9}", self.resizes)
    }
}
