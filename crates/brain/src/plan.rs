//! Chooses each job's size: first the minimums, and then, greedily, the growth that gains most.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    time::Duration,
};

use crate::{
    cluster::{Cluster, FreeCapacity, most_compact},
    job::Job,
    scaling_curve::ScalingCurve,
};

/// No job starts ahead of one that has waited this long. Otherwise a stream of small jobs could starve a large one.
const LONG_WAIT: Duration = Duration::from_secs(900);

pub(crate) struct Plan<'a> {
    pub cluster: &'a Cluster,
    pub jobs: &'a [Job<'a>],
    pub curves: &'a [ScalingCurve],
    /// Running jobs before waiting ones, then by priority, then by arrival.
    pub order: &'a [usize],
    /// Each job's size, as a position on its curve. A job that waits has `Err`: with how many of its pods would fit,
    /// or with `None` if it is queued behind another job.
    pub points: Vec<Result<usize, Option<u32>>>,
}

/// A possible growth of one job. The greatest is taken first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Growth {
    priority: i32,
    /// A positive float's bits, which order as it does.
    gain: u64,
    job: Reverse<usize>,
    to: usize,
    /// The most pods that may still fit.
    maximum: u32,
}

impl Plan<'_> {
    /// Each job begins at the point on its curve that `floors` gives.
    pub fn choose_sizes(&mut self, floors: &dyn Fn(usize) -> usize) {
        let mut free = FreeCapacity::new(self.cluster);
        self.admit(&mut free, floors);

        let mut growths = BinaryHeap::from_iter((0..self.jobs.len()).filter_map(|index| self.growth(index, u32::MAX)));
        while let Some(Growth { job: Reverse(index), to, mut maximum, .. }) = growths.pop() {
            let job = &self.jobs[index];
            let pods = self.curves[index].points[to].pods;
            if free.place(index, job, pods - self.pods(index), job.held, &mut Vec::new()) {
                self.points[index] = Ok(to);
            } else {
                maximum = self.pods(index).saturating_add(free.left_for(job)).min(pods - 1);
            }
            growths.extend(self.growth(index, maximum));
        }
    }

    /// Gives each job its floor completely or not at all, so that two cannot deadlock with half of their pods each.
    fn admit(&mut self, free: &mut FreeCapacity, floors: &dyn Fn(usize) -> usize) {
        let floor = |index: usize| self.curves[index].points.get(floors(index)).map_or(0, |point| point.pods);
        let mut kept = Vec::new();
        for (index, job) in self.jobs.iter().enumerate() {
            kept.push(most_compact(job.held, floor(index)));
            kept[index].iter().for_each(|&node| free.keep(job, node));
        }
        let mut overdue: Vec<&Job<'_>> = Vec::new();
        for &index in self.order {
            let job = &self.jobs[index];
            let min_pods = floor(index);
            let competes = |other: &&Job<'_>| other.nodes.iter().any(|node| job.nodes.binary_search(node).is_ok());
            if job.held.is_empty() && overdue.iter().any(competes) {
                continue;
            }
            let missing = min_pods - kept[index].len() as u32;
            if min_pods > 0 && free.place(index, job, missing, job.held, &mut Vec::new()) {
                self.points[index] = Ok(floors(index));
                continue;
            }
            self.points[index] = Err(Some(free.left_for(job)));
            // A job that waits for its quota, or that could never fit, must not block others.
            let on_nodes = Job { quota: None, ..job.clone() };
            if job.time_at_size >= LONG_WAIT
                && free.left_for(&on_nodes) < min_pods
                && FreeCapacity::new(self.cluster).left_for(job) >= min_pods
            {
                overdue.push(job);
            }
        }
    }

    /// Compares plans: first by which jobs run, and then by the value of the sizes, from the highest priority down.
    pub fn net_value(&self) -> (Vec<bool>, Vec<f64>) {
        let mut values = BTreeMap::<_, f64>::new();
        for ((job, curve), point) in self.jobs.iter().zip(self.curves).zip(&self.points) {
            *values.entry(Reverse(job.priority)).or_default() += point.map_or(0.0, |point| curve.net_value(point));
        }
        (self.order.iter().map(|&index| self.points[index].is_ok()).collect(), values.into_values().collect())
    }

    fn growth(&self, index: usize, maximum: u32) -> Option<Growth> {
        let (to, gain) = self.curves[index].best_growth(self.points[index].ok()?, maximum)?;
        Some(Growth { priority: self.jobs[index].priority, gain: gain.to_bits(), job: Reverse(index), to, maximum })
    }

    pub fn min_pods(&self, index: usize) -> u32 {
        self.curves[index].points.first().map_or(0, |point| point.pods)
    }

    pub fn pods(&self, index: usize) -> u32 {
        self.points[index].map_or(0, |point| self.curves[index].points[point].pods)
    }
}
