//! One job's expected speed at each size that it could have, and what a change of size is worth.

use std::time::Duration;

use crate::{
    cluster::{Cluster, pods_by_node},
    job::Job,
    profile::{Estimate, Size},
    reason::Reason,
};

/// A job's speed is weighted by `remaining_work ^ -SHORT_JOB_BIAS`. That favours short jobs without starving long ones.
const SHORT_JOB_BIAS: f64 = 0.4;
/// The least work in pod-seconds that a job is assumed to have left, if its length is unknown.
const UNKNOWN_WORK_S: f64 = 600.0;
/// Until a workload has been timed, its speed is taken to be its pods to this power.
const UNKNOWN_SCALING: f64 = 0.8;
/// Another pod is worthwhile if it adds this share of the speed per pod at the job's smallest size.
const MIN_MARGINAL_GAIN: f64 = 0.1;
/// A resize must gain this much beyond its cost, so that noise and near ties move nothing.
const MARGIN: f64 = 0.05;
/// How long a job is expected to keep a size. The cost of a resize is spread over this time.
const HORIZON_S: f64 = 1200.0;
/// How long a job trains at one size before it may grow again.
const MIN_TIME_AT_SIZE: Duration = Duration::from_secs(10);
/// A job grows to at most this many times the largest size that has been timed.
const MAX_EXTRAPOLATION: u32 = 2;
/// Above this many pods, sizes are tried only in steps of a sixteenth.
const EVERY_SIZE_UP_TO: u32 = 64;

/// One size that a job could have. Sizes are compared as if on the fewest nodes.
#[derive(Clone, Copy, Debug)]
pub struct CurvePoint {
    pub pods: u32,
    /// As a multiple of the speed on one pod.
    speed: f64,
    uncertainty: f64,
    /// Its speed, less what a resize to it would cost.
    value: f64,
}

#[derive(Debug)]
pub struct ScalingCurve {
    /// The smallest first.
    pub points: Vec<CurvePoint>,
    /// How many of its pods fill a node.
    pub per_node: u32,
    /// How much faster its present pods would be on the fewest nodes, if that is worth a resize.
    pub packing_gain: Option<f64>,
    /// What a unit of speed is worth.
    weight: f64,
    pod_share: f64,
    is_measuring: bool,
}

impl ScalingCurve {
    /// Each of the job's pods takes `pod_share` of the cluster.
    pub fn new(job: &Job<'_>, cluster: &Cluster, pod_share: f64) -> Self {
        let held = Size { pods: job.held.len() as u32, nodes: pods_by_node(job.held).len() as u32 };
        let some_nodes = job.nodes.iter().take(16).chain(job.held.first()).filter_map(|&node| cluster.nodes.get(node));
        let per_node = some_nodes.map(|node| node.holds(job.pod)).fold(1, u32::max);
        let packed = |pods: u32| {
            let guess = || Estimate { seconds: f64::from(pods).powf(-UNKNOWN_SCALING), uncertainty: 1.0 };
            job.profile.estimate(Size { pods, nodes: pods.div_ceil(per_node) }).unwrap_or_else(guess)
        };
        let one_pod_seconds = packed(1).seconds;
        let largest_trusted = job.profile.largest_measured().map(|pods| pods.saturating_mul(MAX_EXTRAPOLATION));
        let work = largest_trusted
            .and(job.steps_left)
            .map(|steps| steps * one_pod_seconds)
            .filter(|work| work.is_finite() && *work > 0.0);
        let work = work.unwrap_or(job.service.as_secs_f64().max(UNKNOWN_WORK_S));
        let after_a_resize = |speed: f64| {
            let horizon = (work / speed).min(HORIZON_S);
            speed * horizon / (horizon + job.resize_cost.as_secs_f64()) * (1.0 - MARGIN)
        };
        let point = |pods: u32| {
            let Estimate { seconds, uncertainty } = packed(pods);
            let speed = one_pod_seconds / seconds;
            CurvePoint {
                pods,
                speed,
                uncertainty,
                value: if [0, pods].contains(&held.pods) { speed } else { after_a_resize(speed) },
            }
        };

        let is_settled =
            job.time_at_size >= MIN_TIME_AT_SIZE.saturating_add(job.resize_cost) && job.profile.has_measured(held.pods);
        let is_measuring = held.pods > 0 && !is_settled;
        let maximum = if is_measuring { held.pods } else { largest_trusted.unwrap_or(0).max(job.initial_size) };
        let packing_gain = job.profile.estimate(held).filter(|_| is_settled && job.may_move).and_then(|present| {
            let now = one_pod_seconds / present.seconds;
            let then = point(held.pods).speed;
            (after_a_resize(then) > now).then_some(then / now)
        });
        let points = worth_trying(job, maximum, is_settled).into_iter().map(point).collect();
        Self { points, per_node, packing_gain, weight: work.max(1.0).powf(-SHORT_JOB_BIAS), pod_share, is_measuring }
    }

    /// The point above `from`, with up to `maximum` pods, that gains most speed per added pod, if that is worthwhile.
    /// It comes with the weighted gain per share of the cluster.
    pub fn best_growth(&self, from: usize, maximum: u32) -> Option<(usize, f64)> {
        let base = self.points[from];
        let gain = |(index, point): (usize, &CurvePoint)| {
            (index, (point.value - base.value) / f64::from(point.pods - base.pods))
        };
        let above = self.points.iter().enumerate().skip(from + 1).take_while(|(_, point)| point.pods <= maximum);
        let (index, gain) = above.map(gain).reduce(|best, other| if other.1 > best.1 { other } else { best })?;
        (gain >= self.min_gain_per_pod()).then_some((index, gain * self.weight / self.pod_share))
    }

    /// The highest point with at most `held` pods that is worthwhile.
    pub fn largest_worthwhile(&self, held: u32) -> usize {
        let next = |&point: &usize| self.points.get(point).and_then(|_| Some(self.best_growth(point, held)?.0));
        std::iter::successors(Some(0), next).last().unwrap_or(0)
    }

    /// The weighted value of a point, less the least gain that its pods must bring.
    pub fn net_value(&self, point: usize) -> f64 {
        self.weight * (self.points[point].value - self.min_gain_per_pod() * f64::from(self.points[point].pods))
    }

    fn min_gain_per_pod(&self) -> f64 {
        MIN_MARGINAL_GAIN * self.points[0].speed / f64::from(self.points[0].pods)
    }

    /// Why the job gets the point `to`, on `nodes`.
    pub fn explain(&self, job: &Job<'_>, to: usize, nodes: &[usize]) -> Reason {
        let from = job.held.len() as u32;
        let CurvePoint { pods, speed, uncertainty, .. } = self.points[to];
        let Some(before) = self.points.iter().find(|before| before.pods == from) else {
            return match from {
                0 => Reason::Starts { pods, measured: job.profile.largest_measured() },
                _ => Reason::Conforms { from, to: pods },
            };
        };
        let wanted = self.best_growth(to, u32::MAX).map(|(index, _)| self.points[index]);
        let gain = speed / before.speed;
        let spread = pods_by_node(job.held).len() as u32;
        let nodes = pods_by_node(nodes).len() as u32;
        match (wanted, self.points.get(to + 1)) {
            _ if from < pods => Reason::Grows { from, to: pods, speed: gain, uncertainty },
            (Some(_), _) if from > pods => Reason::MakesRoom { from, to: pods, speed: gain },
            (None, _) if from > pods => Reason::Sheds { from, to: pods, speed: gain },
            _ if nodes < spread => Reason::Packs { from: spread, to: nodes, speed: self.packing_gain.unwrap_or(1.0) },
            (Some(next), _) => Reason::NoRoom { pods, next: next.pods, speed: next.speed / speed },
            (None, Some(next)) => Reason::DoesNotPay { pods, next: next.pods, speed: next.speed / speed },
            (None, None) if job.sizes.last() != Some(&pods) && self.is_measuring => Reason::Measuring { pods },
            (None, None) => Reason::AtMost { pods },
        }
    }
}

/// The sizes to consider: the job's smallest, and those up to `maximum`. If it `is_settled`, its next size is included
/// however large it is.
fn worth_trying(job: &Job<'_>, maximum: u32, is_settled: bool) -> Vec<u32> {
    let held = job.held.len() as u32;
    let mut sizes = Vec::<u32>::new();
    for &pods in job.sizes.iter().filter(|&&pods| pods > 0) {
        let is_special = pods <= EVERY_SIZE_UP_TO || pods == held || Some(&pods) == job.sizes.last();
        match sizes.last() {
            Some(&last) if pods > maximum && !(is_settled && last == held) => break,
            Some(&last) if pods <= last || (!is_special && pods - last < pods / 16) => {}
            _ => sizes.push(pods),
        }
    }
    sizes
}
