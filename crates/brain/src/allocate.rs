//! Shares a cluster among jobs.
//!
//! Every job that fits gets its minimum. The rest goes, a few pods at a time, to the job that gains most. Sizes are
//! chosen as if the cluster were empty, and the pods are placed afterwards.
//!
//! Such a plan could undo the previous one. So a plan that shrinks a job must beat the plan that shrinks none, with the
//! cost of every resize included. The total value then only rises, and sizes do not flap.

use std::cmp::Reverse;

use crate::{cluster::Cluster, job::Job, plan::Plan, reason::Reason, scaling_curve::ScalingCurve};

/// The allocation for one job.
#[derive(Clone, Debug, PartialEq)]
pub struct Decision {
    /// The node of each pod. Their number is zero or one of the job's sizes. A resize may move existing pods.
    pub nodes: Vec<usize>,
    /// Why that many.
    pub reason: Reason,
}

/// A decision for each of `jobs`, which are in the order of their arrival.
pub fn allocate(cluster: &Cluster, jobs: &[Job<'_>]) -> Vec<Decision> {
    let total = cluster.total();
    let curves = Vec::from_iter(jobs.iter().map(|job| ScalingCurve::new(job, cluster, job.pod.share_of(total))));
    let mut order = Vec::from_iter(0..jobs.len());
    order.sort_by_key(|&index| (jobs[index].held.is_empty(), Reverse(jobs[index].priority)));

    let make = |floors: &dyn Fn(usize) -> usize| {
        let mut plan = Plan { cluster, jobs, curves: &curves, order: &order, points: vec![Err(None); jobs.len()] };
        plan.choose_sizes(floors);
        (plan.place(), plan)
    };
    let (mut placements, mut plan) = make(&|_| 0);
    if jobs.iter().zip(&placements).any(|(job, nodes)| nodes.len() < job.held.len()) {
        let (no_shrink_placements, no_shrink_plan) =
            make(&|index| curves[index].largest_worthwhile(jobs[index].held.len() as u32));
        if no_shrink_plan.net_value() >= plan.net_value() {
            placements = no_shrink_placements;
            plan = no_shrink_plan;
        }
    }
    let decide = |(index, nodes): (usize, Vec<usize>)| {
        let reason = match plan.points[index] {
            Ok(point) => curves[index].explain(&jobs[index], point, &nodes),
            Err(Some(fit)) => Reason::Waits { needs: plan.min_pods(index), fit },
            Err(None) => Reason::Queues { needs: plan.min_pods(index) },
        };
        Decision { nodes, reason }
    };
    placements.into_iter().enumerate().map(decide).collect()
}
