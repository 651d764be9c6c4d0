//! Finds nodes for the sizes that have been chosen.
//!
//! A job on few nodes can be several times faster, and a job that is resized stops anyway. So it keeps only the nodes
//! that it fills, and its other pods are packed again if that is tighter. If the result does not fit, no pod moves.

use std::cmp::Reverse;

use crate::{
    cluster::{FreeCapacity, most_compact, pods_by_node},
    job::Job,
    plan::Plan,
};

impl Plan<'_> {
    /// The node of each pod of each job. A job whose size does not fit gets a smaller one.
    pub(crate) fn place(&mut self) -> Vec<Vec<usize>> {
        self.repack().unwrap_or_else(|| self.place_without_moving())
    }

    fn repack(&self) -> Option<Vec<Vec<usize>>> {
        let (mut free, mut placements) = self.keep(|index, pods| match &self.jobs[index] {
            job if job.may_move && self.pods(index) as usize != job.held.len() => self.on_full_nodes(index, pods),
            _ => pods.len(),
        });
        let mut order = self.order.to_vec();
        order.sort_by_key(|&index| Reverse(self.pods(index)));
        for index in order {
            let job = &self.jobs[index];
            let placed = &mut placements[index];
            match self.pods(index) - placed.len() as u32 {
                0 if self.pods(index) as usize == job.held.len() && self.curves[index].packing_gain.is_some() => {
                    self.pack(index, &mut free, placed)
                }
                0 => {}
                missing => {
                    let near = free.if_as_compact(index, job, missing, job.held);
                    free.place(index, job, missing, near, placed).then_some(())?
                }
            }
        }
        Some(placements)
    }

    /// Moves the pods of a job that keeps its size, if that leaves it on fewer nodes.
    fn pack(&self, index: usize, free: &mut FreeCapacity, placed: &mut Vec<usize>) {
        let job = &self.jobs[index];
        let (whole, loose) = placed.split_at(self.on_full_nodes(index, placed));
        let mut trial = free.without(job, loose);
        let mut packed = whole.to_vec();
        if trial.place(index, job, loose.len() as u32, &[], &mut packed)
            && pods_by_node(&packed).len() < pods_by_node(placed).len()
        {
            *free = trial;
            *placed = packed;
        }
    }

    fn place_without_moving(&mut self) -> Vec<Vec<usize>> {
        let (mut free, mut placements) = self.keep(|_, pods| pods.len());
        let mut order = self.order.to_vec();
        order.sort_by_key(|&index| placements[index].len() as u32 >= self.min_pods(index));
        for &index in &order {
            let job = &self.jobs[index];
            let placed = &mut placements[index];
            let Ok(wanted) = self.points[index] else { continue };
            let kept = placed.len() as u32;
            let mut fits = |pods: u32| pods <= kept || free.place(index, job, pods - kept, job.held, placed);
            let reached = self.curves[index].points[..=wanted].iter().rposition(|point| fits(point.pods));
            self.points[index] = reached.ok_or_else(|| Some(free.left_for(job)));
            placed.truncate(self.pods(index) as usize);
        }

        // Undo each shrink whose freed resources no other job could use.
        for index in order {
            let job = &self.jobs[index];
            let curve = &self.curves[index];
            let placed = &mut placements[index];
            let before = curve.points.iter().position(|point| point.pods as usize == job.held.len());
            let Some((point, before)) = self.points[index].ok().zip(before).filter(|(now, before)| now < before) else {
                continue;
            };
            let all = most_compact(job.held, u32::MAX);
            if curve.best_growth(point, u32::MAX).is_some() && free.has_room_on(job, &all[placed.len()..]) {
                all[placed.len()..].iter().for_each(|&node| free.keep(job, node));
                self.points[index] = Ok(before);
                *placed = all;
            }
        }
        placements
    }

    /// The pods that stay on their nodes: the first `count` of those that each job may keep.
    fn keep(&self, count: impl Fn(usize, &[usize]) -> usize) -> (FreeCapacity, Vec<Vec<usize>>) {
        let mut free = FreeCapacity::new(self.cluster);
        let keep = |(index, job): (usize, &Job<'_>)| {
            let mut pods = most_compact(job.held, self.pods(index));
            pods.truncate(count(index, &pods));
            pods.iter().for_each(|&node| free.keep(job, node));
            pods
        };
        let placements = self.jobs.iter().enumerate().map(keep).collect();
        (free, placements)
    }

    fn on_full_nodes(&self, index: usize, pods: &[usize]) -> usize {
        let counts = pods_by_node(pods).into_iter().map(|(_, count)| count);
        counts.filter(|&count| count >= self.curves[index].per_node).sum::<u32>() as usize
    }
}
