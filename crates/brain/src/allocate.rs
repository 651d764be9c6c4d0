//! Divides a cluster among jobs.
//!
//! Every job that fits gets its minimum. The rest goes, a few pods at a time, to whichever gains most from it. That is
//! done on an empty cluster, to find the sizes. Tsuccessor pods are placed afterwards.
//!
//! Such a plan may undo the last one. So one that shrinks a job must beat the plan that takes from nobody, with every
//! resize paid for. The total then only rises, and nothing flaps.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    time::Duration,
};

use crate::{
    Cluster, Job, Reason,
    cluster::{Room, most_compact},
    prospect::Prospect,
};

/// No job starts ahead of one that has waited this long, or a stream of small ones could keep a large one out for ever.
const LONG_WAIT: Duration = Duration::from_secs(900);

/// What is to become of one job.
#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    /// The node of each pod that it is to have: none, or one of its sizes. Those of a job that is resized may move.
    pub nodes: Vec<usize>,
    /// Why that many.
    pub reason: Reason,
}

/// A decision for each of `jobs`, which are in the order of their arrival.
pub fn allocate(cluster: &Cluster, jobs: &[Job<'_>]) -> Vec<Decision> {
    let total = cluster.total();
    let prospects = Vec::from_iter(jobs.iter().map(|job| Prospect::new(job, cluster, job.pod.share_of(total))));
    let mut order = Vec::from_iter(0..jobs.len());
    order.sort_by_key(|&index| (jobs[index].held.is_empty(), Reverse(jobs[index].priority)));

    let make = |floors: &dyn Fn(usize) -> usize| {
        let mut plan = Plan { cluster, jobs, prospects: &prospects, order: &order, rungs: vec![Err(None); jobs.len()] };
        plan.choose_sizes(floors);
        (plan.place(), plan)
    };
    let (mut placements, mut plan) = make(&|_| 0);
    if jobs.iter().zip(&placements).any(|(job, nodes)| nodes.len() < job.held.len()) {
        let gentle = make(&|index| prospects[index].deserved(jobs[index].held.len() as u32));
        if gentle.1.worth() >= plan.worth() {
            (placements, plan) = gentle;
        }
    }
    let decide = |(index, nodes): (usize, Vec<usize>)| {
        let reason = match plan.rungs[index] {
            Ok(rung) => prospects[index].explain(&jobs[index], rung, &nodes),
            Err(Some(fit)) => Reason::Waits { needs: plan.least(index), fit },
            Err(None) => Reason::Queues { needs: plan.least(index) },
        };
        Decision { nodes, reason }
    };
    placements.into_iter().enumerate().map(decide).collect()
}

pub(crate) struct Plan<'a> {
    pub cluster: &'a Cluster,
    pub jobs: &'a [Job<'a>],
    pub prospects: &'a [Prospect],
    /// Running jobs before waiting ones, then by priority, then by arrival.
    pub order: &'a [usize],
    /// Each job's size. For one that waits, how many of its pods would fit, if it has got as far as that question.
    pub rungs: Vec<Result<usize, Option<u32>>>,
}

/// One job's next rung. The greatest is taken first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Step {
    priority: i32,
    /// A positive float's bits, which order as it does.
    gain: u64,
    job: Reverse<usize>,
    to: usize,
    /// The most pods that may still fit.
    most: u32,
}

impl Plan<'_> {
    /// Each job begins at the rung that `floors` gives it.
    fn choose_sizes(&mut self, floors: &dyn Fn(usize) -> usize) {
        let mut room = Room::new(self.cluster);
        self.admit(&mut room, floors);

        let mut steps = BinaryHeap::from_iter((0..self.jobs.len()).filter_map(|index| self.step(index, u32::MAX)));
        while let Some(Step { job: Reverse(index), to, mut most, .. }) = steps.pop() {
            let (job, pods) = (&self.jobs[index], self.prospects[index].rungs[to].pods);
            if room.place(index, job, pods - self.pods(index), job.held, &mut Vec::new()) {
                self.rungs[index] = Ok(to);
            } else {
                most = self.pods(index).saturating_add(room.left_for(job)).min(pods - 1);
            }
            steps.extend(self.step(index, most));
        }
    }

    /// Gives each job its floor, whole or not at all, so that two can never hold half of theirs each.
    fn admit(&mut self, room: &mut Room, floors: &dyn Fn(usize) -> usize) {
        let floor = |index: usize| self.prospects[index].rungs.get(floors(index)).map_or(0, |rung| rung.pods);
        let mut kept = Vec::new();
        for (index, job) in self.jobs.iter().enumerate() {
            kept.push(most_compact(job.held, floor(index)));
            kept[index].iter().for_each(|&node| room.keep(job, node));
        }
        let mut overdue: Vec<&Job<'_>> = Vec::new();
        for &index in self.order {
            let (job, least) = (&self.jobs[index], floor(index));
            let competes = |other: &&Job<'_>| other.nodes.iter().any(|node| job.nodes.binary_search(node).is_ok());
            if job.held.is_empty() && overdue.iter().any(competes) {
                continue;
            }
            let missing = least - kept[index].len() as u32;
            if least > 0 && room.place(index, job, missing, job.held, &mut Vec::new()) {
                self.rungs[index] = Ok(floors(index));
                continue;
            }
            self.rungs[index] = Err(Some(room.left_for(job)));
            // One that its quota holds back, or that the cluster could never hold, must not hold others back.
            let on_nodes = Job { quota: None, ..job.clone() };
            if job.settled >= LONG_WAIT
                && room.left_for(&on_nodes) < least
                && Room::new(self.cluster).left_for(job) >= least
            {
                overdue.push(job);
            }
        }
    }

    /// Who runs, and then what the jobs of each priority get out of their sizes.
    fn worth(&self) -> (Vec<bool>, Vec<f64>) {
        let mut values = BTreeMap::<_, f64>::new();
        for ((job, prospect), rung) in self.jobs.iter().zip(self.prospects).zip(&self.rungs) {
            *values.entry(Reverse(job.priority)).or_default() += rung.map_or(0.0, |rung| prospect.worth(rung));
        }
        (self.order.iter().map(|&index| self.rungs[index].is_ok()).collect(), values.into_values().collect())
    }

    fn step(&self, index: usize, most: u32) -> Option<Step> {
        let (to, gain) = self.prospects[index].best_step(self.rungs[index].ok()?, most)?;
        Some(Step { priority: self.jobs[index].priority, gain: gain.to_bits(), job: Reverse(index), to, most })
    }

    pub fn least(&self, index: usize) -> u32 {
        self.prospects[index].rungs.first().map_or(0, |rung| rung.pods)
    }

    pub fn pods(&self, index: usize) -> u32 {
        self.rungs[index].map_or(0, |rung| self.prospects[index].rungs[rung].pods)
    }
}
