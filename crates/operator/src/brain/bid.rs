//! One pool of a claim, in the allocator's terms.

use std::{sync::LazyLock, time::Duration};

use flexor_api::{
    quantity::{self, Amount, Amounts},
    strategy::Shape,
};
use flexor_brain::{History, Job, Resources};

use super::stock::{Commons, Stock};
use crate::job::{Claim, Latitude, Mode, PoolClaim};

/// A request that is filled in is this much above the most that has been used.
const HEADROOM: f64 = 1.25;
/// And it is at most this much of a pod's share of a node, since daemons take some.
const MOST_OF_A_NODE: f64 = 0.8;

static NO_HISTORY: LazyLock<History> = LazyLock::new(History::default);

#[derive(Clone, Debug)]
pub struct Bid<'a> {
    /// Its claim's position.
    pub owner: usize,
    pub claim: &'a Claim,
    pub pool: &'a PoolClaim,
    /// Present if its size is the allocator's to choose.
    pub latitude: Option<&'a Latitude>,
    pub history: &'a History,
    pub pod: Resources,
    /// What `pod` has that the template leaves out.
    pub requests: Amounts,
    pub nodes: Vec<usize>,
    pub quota: Option<usize>,
    pub sizes: Vec<u32>,
    /// The first of `sizes`, before any was ruled out.
    pub smallest: u32,
    pub held: Vec<usize>,
}

impl<'a> Bid<'a> {
    /// With `advice`, a job that only takes advice bids as if it did not.
    pub fn new(
        owner: usize,
        (claim, pool): (&'a Claim, &'a PoolClaim),
        history: Option<&'a History>,
        (stock, commons): (&Stock<'_>, &Commons<'_>),
        advice: bool,
    ) -> Self {
        let accelerator = pool.accelerator.as_deref();
        let may_go_to = |&node: &usize| {
            pool.reach.includes(stock.nodes[node])
                && accelerator.is_none_or(|it| stock.nodes[node].allocatable.of(it) > 0)
        };
        let mut bid = Self {
            owner,
            claim,
            pool,
            latitude: claim.latitude.as_ref().filter(|latitude| advice || latitude.mode == Mode::Size),
            history: history.unwrap_or(&NO_HISTORY),
            pod: pool.demand.resources(commons.accelerators.iter().copied()),
            requests: Amounts::new(),
            nodes: (0..stock.nodes.len()).filter(may_go_to).collect(),
            quota: commons.quotas.get(&(claim.namespace.as_str(), accelerator)).copied(),
            sizes: Vec::new(),
            smallest: 0,
            held: pool.placed.iter().filter_map(|(_, node)| commons.nodes.get(node.as_str()).copied()).collect(),
        };
        bid.sizes = match bid.latitude {
            Some(latitude) => allowed_sizes(pool.least, latitude),
            None if claim.is_whole() && claim.latitude.is_none() => vec![pool.replicas],
            None => vec![pool.least.max(bid.held.len() as u32)],
        };
        bid.smallest = bid.sizes[0];
        bid.fill_in(stock);
        bid
    }

    /// The size that it has been given already.
    pub fn given(&self) -> u32 {
        if self.latitude.is_some() { self.pool.replicas } else { self.smallest }
    }

    pub fn job(&self) -> Job<'_> {
        let steps_left = self.latitude.and_then(|latitude| {
            let left = latitude.total_steps.or(self.history.steps)?.checked_sub(latitude.step)?;
            Some(left as f64 * self.history.work_of_a_step(latitude.batch))
        });
        Job {
            priority: self.claim.priority,
            pod: self.pod,
            nodes: &self.nodes,
            quota: self.quota,
            sizes: &self.sizes,
            asked: self.latitude.map_or(0, |latitude| latitude.asked),
            held: &self.held,
            may_move: self.latitude.is_some_and(|latitude| latitude.may_move),
            profile: &self.history.profile,
            steps_left,
            service: self.latitude.map_or(Duration::ZERO, |latitude| latitude.service),
            resize_cost: self.history.resize_cost(),
            settled: self.claim.settled,
        }
    }

    /// Asks for what earlier runs have used, where the template says nothing.
    fn fill_in(&mut self, stock: &Stock<'_>) {
        for &resource in self.latitude.iter().flat_map(|latitude| &latitude.left_out) {
            let share = |&node: &usize| {
                let has = &stock.nodes[node].allocatable;
                let pods =
                    self.pool.accelerator.as_deref().and_then(|it| has.of(it).checked_div(self.pool.demand.of(it)));
                has.of(resource) / pods.unwrap_or(1).max(1)
            };
            let most = (self.nodes.iter().map(share).max().unwrap_or(0) as f64 * MOST_OF_A_NODE) as u64;
            let (peak, size_constraints, total) = match resource {
                "cpu" => (self.history.peak_millicores.into(), 10, &mut self.pod.millicores),
                _ => (self.history.peak_memory_bytes, 1 << 20, &mut self.pod.memory_bytes),
            };
            let amount = ((peak as f64 * HEADROOM) as u64).min(most).next_multiple_of(size_constraints);
            if amount > 0 {
                *total = total.saturating_add(amount);
                let written = if resource == "cpu" { format!("{amount}m").into() } else { quantity::of_bytes(amount) };
                self.requests.insert(resource.into(), Amount(written));
            }
        }
    }
}

/// Those that the unit and the strategy allow. If none is, the job is left as its spec has it, and says why itself.
fn allowed_sizes(least: u32, Latitude { pool, size_constraints, most, asked, .. }: &Latitude) -> Vec<u32> {
    let fits = |pods: &u32| {
        size_constraints.strategy.as_ref().zip(size_constraints.processes).is_none_or(|(strategy, per_pod)| {
            strategy.fit(&[Shape { pool: pool.clone(), ranks: pods * per_pod, per_pod }]).is_ok()
        })
    };
    let sizes = Vec::from_iter((least..=*most).filter(|pods| pods.is_multiple_of(size_constraints.unit)).filter(fits));
    if sizes.is_empty() { vec![*asked] } else { sizes }
}
