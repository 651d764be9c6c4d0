//! The free capacity of nodes and quotas, and the bin packing of pods into it.

use std::{cmp::Reverse, collections::HashMap};

use crate::{job::Job, resources::Resources};

/// A job compares only this many more nodes than it has pods to place, so the cost does not grow with the cluster.
const EXTRA_NODES_COMPARED: usize = 32;

/// What the jobs may share: everything that other workloads leave. The jobs' own pods are not subtracted.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    /// On each node.
    pub nodes: Vec<Resources>,
    /// Under each quota.
    pub quotas: Vec<Resources>,
}

impl Cluster {
    /// The nodes that `jobs` will hold once each has as many pods as `sizes` gives it, or as many of them as fit.
    pub fn anticipate(&self, jobs: &[Job<'_>], sizes: &[u32]) -> Vec<Vec<usize>> {
        let mut room = FreeCapacity::new(self);
        jobs.iter().for_each(|job| job.held.iter().for_each(|&node| room.keep(job, node)));
        let fill = |(position, (job, &size)): (usize, (&Job<'_>, &u32))| {
            let mut nodes = job.held.to_vec();
            let missing = size.saturating_sub(job.held.len() as u32);
            if missing > 0 {
                room.place(position, job, missing.min(room.left_for(job)), job.held, &mut nodes);
            }
            nodes
        };
        jobs.iter().zip(sizes).enumerate().map(fill).collect()
    }

    pub(crate) fn total(&self) -> Resources {
        self.nodes.iter().fold(Resources::default(), |sum, &node| sum.with(node, u64::saturating_add))
    }
}

/// What is free in a cluster while pods are being placed.
pub(crate) struct FreeCapacity {
    free: Cluster,
    /// Whether some node or quota has more pods than fit, as when a node has shrunk. Removing a pod may then free
    /// nothing.
    is_overfull: bool,
    /// For each job, by its position: how many of its first nodes are full.
    full: HashMap<usize, usize>,
}

impl FreeCapacity {
    pub fn new(cluster: &Cluster) -> Self {
        Self { free: cluster.clone(), is_overfull: false, full: HashMap::new() }
    }

    /// A copy in which the pods of `job` on `nodes` are removed.
    pub fn without(&self, job: &Job<'_>, nodes: &[usize]) -> Self {
        let mut room = Self { is_overfull: self.is_overfull, ..Self::new(&self.free) };
        for &node in nodes.iter().filter(|_| !self.is_overfull) {
            room.budgets(job, node).for_each(|free| *free = free.with(job.pod, u64::saturating_add));
        }
        room
    }

    /// Counts an existing pod, whether it fits or not.
    pub fn keep(&mut self, job: &Job<'_>, node: usize) {
        let mut fits = true;
        for free in self.budgets(job, node) {
            fits &= free.covers(job.pod);
            *free = free.with(job.pod, u64::saturating_sub);
        }
        self.is_overfull |= !fits;
    }

    /// Places `count` more pods of the job at `position`, all or none, and adds their nodes to `placed`.
    ///
    /// They go to the nodes in `near` first, and then to as few others as will do.
    pub fn place(
        &mut self,
        position: usize,
        job: &Job<'_>,
        count: u32,
        near: &[usize],
        placed: &mut Vec<usize>,
    ) -> bool {
        let Some(plan) = self.plan(position, job, count, near) else { return false };
        for node in plan.into_iter().flat_map(|(node, pods)| (0..pods).map(move |_| node)) {
            self.keep(job, node);
            placed.push(node);
        }
        true
    }

    /// Returns `near`, or no nodes if `count` more pods pack more tightly without that preference.
    pub fn if_as_compact<'a>(&mut self, position: usize, job: &Job<'_>, count: u32, near: &'a [usize]) -> &'a [usize] {
        let mut spread = |near| {
            let plan = self.plan(position, job, count, near)?;
            let used = || plan.iter().filter(|(_, pods)| *pods > 0);
            Some((used().count(), used().map(|&(node, _)| u64::from(self.slots(job, node))).sum::<u64>()))
        };
        if spread(near) <= spread(&[]) { near } else { &[] }
    }

    /// How many more pods of `job` would fit.
    pub fn left_for(&self, job: &Job<'_>) -> u32 {
        job.nodes.iter().map(|&node| self.slots(job, node)).fold(0, u32::saturating_add).min(self.quota_slots(job))
    }

    /// Whether each of `nodes` has room for as many pods of `job` as it is listed.
    pub fn has_room_on(&self, job: &Job<'_>, nodes: &[usize]) -> bool {
        nodes.len() <= self.quota_slots(job) as usize
            && pods_by_node(nodes).iter().all(|&(node, pods)| pods <= self.slots(job, node))
    }

    fn plan(&mut self, position: usize, job: &Job<'_>, mut count: u32, near: &[usize]) -> Option<Vec<(usize, u32)>> {
        if count > self.quota_slots(job) {
            return None;
        }
        let is_open = |node: &usize| self.free.nodes.get(*node).is_some_and(|free| free.covers(job.pod));
        let full = self.full.entry(position).or_default();
        *full += job.nodes[*full..].iter().take_while(|node| !is_open(node)).count();
        let rest = &job.nodes[*full..];
        let near = pods_by_node(near);

        let mut plan = Vec::new();
        for &(node, _) in near.iter().filter(|(node, _)| is_open(node) && job.nodes.binary_search(node).is_ok()) {
            plan.push((node, self.slots(job, node).min(count)));
            count -= plan[plan.len() - 1].1;
        }
        let others = rest.iter().filter(|node| is_open(node) && plan.iter().all(|(taken, _)| taken != *node));
        let wanted = if count == 0 { 0 } else { count as usize + EXTRA_NODES_COMPARED };
        let mut others = Vec::from_iter(others.take(wanted).map(|&node| (node, self.slots(job, node))));
        others.sort_by_key(|&(node, slots)| (slots, Reverse(node)));
        while count > 0 {
            // Take the fullest node that holds all the rest, to keep empty nodes empty. Else take the emptiest.
            let best_fit = others.partition_point(|&(_, slots)| slots < count);
            let (node, slots) = if best_fit < others.len() { others.remove(best_fit) } else { others.pop()? };
            plan.push((node, slots.min(count)));
            count -= slots.min(count);
        }
        Some(plan)
    }

    /// The node and the quota that a pod counts against.
    fn budgets(&mut self, job: &Job<'_>, node: usize) -> impl Iterator<Item = &mut Resources> {
        self.free.nodes.get_mut(node).into_iter().chain(job.quota.and_then(|quota| self.free.quotas.get_mut(quota)))
    }

    fn slots(&self, job: &Job<'_>, node: usize) -> u32 {
        self.free.nodes.get(node).filter(|free| free.covers(job.pod)).map_or(0, |free| free.holds(job.pod))
    }

    fn quota_slots(&self, job: &Job<'_>) -> u32 {
        job.quota.and_then(|quota| self.free.quotas.get(quota)).map_or(u32::MAX, |free| free.holds(job.pod))
    }
}

/// Given the node of each pod, returns each node with its number of pods, the largest number first.
pub(crate) fn pods_by_node(nodes: &[usize]) -> Vec<(usize, u32)> {
    let mut sorted = nodes.to_vec();
    sorted.sort_unstable();
    let mut counts = Vec::from_iter(sorted.chunk_by(PartialEq::eq).map(|run| (run[0], run.len() as u32)));
    counts.sort_by_key(|&(_, count)| Reverse(count));
    counts
}

/// Up to `count` of the pods on `held`, from the nodes that have most of them.
pub(crate) fn most_compact(held: &[usize], count: u32) -> Vec<usize> {
    pods_by_node(held).into_iter().flat_map(|(node, pods)| (0..pods).map(move |_| node)).take(count as usize).collect()
}
