//! The event loop. It advances the jobs from one event to the next, and asks the policy for decisions.

use super::{
    Error, GPUS_PER_NODE, Report, Setup, Workload,
    faults::NodeChange,
    report::{Allocation, Outcome},
    workload::JobRequest,
};

/// A job that has arrived and not finished.
#[derive(Debug)]
pub struct ActiveJob<'a> {
    /// Its index in the workload.
    pub id: usize,
    pub request: &'a JobRequest,
    /// The node of each of its GPUs, in the order in which they were taken.
    pub held: Vec<usize>,
    pub steps_left: f64,
    /// GPUs times the seconds that it has held them.
    pub gpu_seconds: f64,
    /// When its GPUs last changed, or it arrived.
    pub since: f64,
    /// When it resumes training after that change.
    pub ready: f64,
    /// The time of a step with the GPUs that it holds.
    pub step_seconds: f64,
    resizes: u32,
}

/// What a policy decides on.
#[derive(Debug)]
pub struct World<'a> {
    pub now: f64,
    /// In the order of their arrival.
    pub runs: Vec<ActiveJob<'a>>,
    /// The GPUs of each node. A node that is down has none.
    pub gpus: Vec<u32>,
}

/// Replays `workload` to its end.
pub fn run(workload: &Workload, setup: &Setup) -> Result<Report, Error> {
    let all_gpus = setup.nodes as u32 * GPUS_PER_NODE;
    if let Some(JobRequest { name, gpus, .. }) = workload.jobs.iter().find(|job| job.gpus > all_gpus) {
        return Err(Error(format!("job {name} asks for {gpus} GPUs, and the cluster has {all_gpus}: add nodes")));
    }
    let mut world = World { now: 0.0, runs: Vec::new(), gpus: vec![GPUS_PER_NODE; setup.nodes] };
    let mut arrivals = workload.jobs.iter().enumerate().peekable();
    let mut changes = setup.faults.0.iter().filter(|change| change.node < setup.nodes).peekable();
    let mut policy = setup.policy.start(setup);
    let mut faults = vec![0u32; setup.nodes];
    let mut outcomes = Vec::new();
    let mut history = Vec::<Allocation>::new();
    let mut decide_at = None::<f64>;

    while outcomes.len() < workload.jobs.len() {
        let ends = world.runs.iter().filter_map(|run| run.end(world.now));
        let outside = [arrivals.peek().map(|(_, job)| job.arrival), changes.peek().map(|change| change.time)];
        let Some(next) = ends.chain(outside.into_iter().flatten()).chain(decide_at).min_by(f64::total_cmp) else {
            let name = &world.runs[0].request.name;
            return Err(Error(format!("job {name} can never run: the fault trace leaves too many nodes down")));
        };
        outcomes.extend(world.advance(next.max(world.now)));
        while let Some((id, request)) = arrivals.next_if(|(_, job)| job.arrival <= world.now) {
            world.runs.push(ActiveJob::new(id, request));
        }
        while let Some(&NodeChange { node, is_fault, .. }) = changes.next_if(|change| change.time <= world.now) {
            faults[node] = faults[node].saturating_add_signed(if is_fault { 1 } else { -1 });
            world.gpus[node] = if faults[node] > 0 { 0 } else { GPUS_PER_NODE };
            world.lose_pods_on_dead_nodes();
        }

        if policy.is_due(world.now) {
            for (index, held) in policy.decide(&world).into_iter().enumerate() {
                world.runs[index].assign(held, world.now, setup.resize.as_secs_f64());
            }
        }
        decide_at = policy.next_decision(&world);
        let gpus = Vec::from_iter(world.runs.iter().map(|run| (run.id, run.held.len() as u32)).filter(|it| it.1 > 0));
        if history.last().is_none_or(|last| last.gpus != gpus) {
            history.push(Allocation { time: world.now, gpus });
        }
    }
    Ok(Report::new(workload, setup, outcomes, history))
}

impl World<'_> {
    /// Returns the jobs that finish by `time`.
    fn advance(&mut self, time: f64) -> Vec<(usize, Outcome)> {
        let before = std::mem::replace(&mut self.now, time);
        for run in &mut self.runs {
            run.gpu_seconds += run.held.len() as f64 * (time - before);
            run.steps_left = match run.end(before) {
                Some(end) => (end - time.max(run.ready)).max(0.0) / run.step_seconds,
                None => run.steps_left,
            };
        }
        let finished = self.runs.extract_if(.., |run| run.steps_left == 0.0);
        finished.map(|run| (run.id, Outcome::new(run.request, time, run.gpu_seconds, run.resizes))).collect()
    }

    fn lose_pods_on_dead_nodes(&mut self) {
        for run in self.runs.iter_mut().filter(|run| run.held.iter().any(|&node| self.gpus[node] == 0)) {
            run.held.retain(|&node| self.gpus[node] > 0);
            run.ready = f64::INFINITY;
        }
    }
}

impl<'a> ActiveJob<'a> {
    fn new(id: usize, request: &'a JobRequest) -> Self {
        Self {
            id,
            request,
            held: Vec::new(),
            steps_left: request.steps,
            gpu_seconds: 0.0,
            since: request.arrival,
            ready: f64::INFINITY,
            step_seconds: 1.0,
            resizes: 0,
        }
    }

    /// The GPUs that it has on each of its nodes.
    pub fn placement(&self) -> Vec<u32> {
        let mut nodes = Vec::<(usize, u32)>::new();
        for &node in &self.held {
            match nodes.iter_mut().find(|(known, _)| *known == node) {
                Some((_, gpus)) => *gpus += 1,
                None => nodes.push((node, 1)),
            }
        }
        nodes.into_iter().map(|(_, gpus)| gpus).collect()
    }

    /// When it would finish if nothing changed.
    fn end(&self, now: f64) -> Option<f64> {
        Some(self.ready.max(now) + self.steps_left * self.step_seconds).filter(|end| end.is_finite())
    }

    fn assign(&mut self, held: Vec<usize>, now: f64, delay: f64) {
        let sorted = |nodes: &[usize]| {
            let mut nodes = nodes.to_vec();
            nodes.sort_unstable();
            nodes
        };
        if sorted(&held) == sorted(&self.held) && (self.ready.is_finite() || held.is_empty()) {
            return;
        }
        self.resizes += u32::from(self.gpu_seconds > 0.0);
        self.held = held;
        self.since = now;
        self.ready = f64::INFINITY;
        if !self.held.is_empty() {
            self.step_seconds = self.request.application.step_seconds(self.request.batch, &self.placement());
            self.ready = now + delay;
        }
    }
}
