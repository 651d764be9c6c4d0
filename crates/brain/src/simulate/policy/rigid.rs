//! Tiresias and FIFO, which decide once a minute and give a job exactly what it asks for.

use std::{cmp::Reverse, collections::HashMap};

use super::Scheduler;
use crate::simulate::engine::{ActiveJob, World};

const INTERVAL_S: f64 = 60.0;
/// The GPU-seconds after which Tiresias moves a job to its low queue, for good.
const DEMOTION_S: f64 = 16.0 * 3600.0;

pub struct Rigid {
    /// Whether it is Tiresias, which demotes, preempts, and passes over a job that does not fit.
    preempts: bool,
    /// The position of each demoted job in the low queue.
    demoted: HashMap<usize, usize>,
}

impl Rigid {
    pub fn new(preempts: bool) -> Self {
        Self { preempts, demoted: HashMap::new() }
    }
}

impl Scheduler for Rigid {
    fn is_due(&self, now: f64) -> bool {
        now > 0.0 && now % INTERVAL_S == 0.0
    }

    fn decide(&mut self, World { runs, gpus, .. }: &World<'_>) -> Vec<Vec<usize>> {
        for run in runs.iter().filter(|run| self.preempts && run.gpu_seconds >= DEMOTION_S) {
            let tail = self.demoted.len();
            self.demoted.entry(run.id).or_insert(tail);
        }
        let is_whole = |run: &ActiveJob<'_>| run.held.len() as u32 == run.request.gpus;
        let mut queue = Vec::from_iter(0..runs.len());
        queue.sort_by_key(|&index| (self.demoted.get(&runs[index].id), !self.preempts && !is_whole(&runs[index])));

        let mut budget = gpus.iter().sum::<u32>();
        let mut admitted = Vec::new();
        for index in queue {
            if let Some(left) = budget.checked_sub(runs[index].request.gpus) {
                budget = left;
                admitted.push(index);
            } else if !self.preempts {
                break;
            }
        }

        let mut free = gpus.clone();
        let mut held = vec![Vec::new(); runs.len()];
        admitted.sort_by_key(|&index| !is_whole(&runs[index]));
        for index in admitted {
            held[index] = if is_whole(&runs[index]) { runs[index].held.clone() } else { Vec::new() };
            held[index].iter().for_each(|&node| free[node] -= 1);
            while let missing @ 1.. = runs[index].request.gpus - held[index].len() as u32 {
                let emptiest = (0..free.len()).max_by_key(|&node| (free[node], Reverse(node))).unwrap_or(0);
                let taken = missing.min(free[emptiest]);
                free[emptiest] -= taken;
                held[index].extend((0..taken).map(|_| emptiest));
            }
        }
        held
    }

    fn next_decision(&self, World { now, runs, gpus }: &World<'_>) -> Option<f64> {
        let is_stuck = self.is_due(*now) && runs.iter().all(|run| run.held.is_empty()) && gpus.contains(&0);
        (!runs.is_empty() && !is_stuck).then(|| ((now / INTERVAL_S).floor() + 1.0) * INTERVAL_S)
    }
}
