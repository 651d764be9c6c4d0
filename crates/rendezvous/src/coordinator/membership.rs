//! The sizes that a round may have, which of the candidates it takes, and the seat that each gets.

use std::{ops::RangeInclusive, sync::Arc};

use flexor_api::{
    Strategy,
    strategy::{AllowedSizes, PoolRange, Shape},
};

use super::{agent::Agent, job_state::JobState};
use crate::{Assignment, DEFAULT_POOL, MAX_PODS, PodName, PoolSize, Rank, Round, Shortfall, SourcedStrategy};

/// A pod that could be in the next round. The order of the fields is the order in which pods are taken.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub pool: usize,
    pub precedence: Precedence,
    pub pod: PodName,
    pub processes: u32,
    pub topology: Option<Arc<str>>,
}

/// Survivors keep their order and come before newcomers, so that rank 0 changes only when it is lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precedence {
    /// The seat that a static rendezvous gives it.
    Fixed(u32),
    /// Its seat in the latest round.
    Survivor(u32),
    /// Its index on the roster, or with no roster its position in the order of arrival.
    Newcomer(u32),
}

/// The sizes that a round may have.
#[derive(Clone, Debug)]
pub struct Bounds {
    /// Each pool's name, and its fewest and most pods.
    pub pools: Vec<(String, RangeInclusive<u32>)>,
    pub unit: u32,
    pub strategy: Option<Arc<Strategy>>,
}

impl Candidate {
    /// `None` unless its owner lets `pod` train. It need not be ready to.
    pub fn of(job: &JobState, pod: &PodName, agent: &Agent) -> Option<Self> {
        let (pool, index) = job.pool_and_index(pod, agent)?;
        let precedence = match (agent.identity.flags.fixed_seat, agent.last_seat) {
            (Some(seat), _) => Precedence::Fixed(seat),
            (None, Some(seat)) if seat.round == job.rounds.latest() => Precedence::Survivor(seat.index),
            (None, _) => Precedence::Newcomer(index),
        };
        let topology = job.roster_entry(pod).and_then(|entry| entry.topology.clone());
        Some(Self { pool, precedence, pod: pod.clone(), processes: agent.identity.processes, topology })
    }
}

impl Bounds {
    /// What the roster and the spec allow. Where they say nothing, the launchers' flags count.
    pub fn of(job: &JobState, strategy: Option<&SourcedStrategy>) -> Self {
        let flags = |pool: Option<usize>| {
            let is_in_pool = move |pod| pool == job.roster_entry(pod).map(|entry| entry.pool);
            let agents = job.agents.iter().filter(move |(pod, agent)| !job.has_finished(agent) && is_in_pool(pod));
            agents.map(|(_, agent)| agent.identity.flags)
        };
        let min_by_flags = |pool| flags(pool).filter_map(|flags| flags.min_pods).min();
        let pool_bounds = |(index, pool): (usize, &PoolSize)| {
            let by_default =
                || min_by_flags(Some(index)).map_or(pool.spec_replicas, |flag| flag.min(pool.spec_replicas));
            let min = pool.min_replicas.unwrap_or_else(by_default);
            (pool.name.clone(), min.min(pool.replicas)..=pool.replicas)
        };
        let pools = match &job.roster {
            Some(roster) => roster.pools.iter().enumerate().map(pool_bounds).collect(),
            None => {
                let max = flags(None).filter_map(|flags| flags.max_pods).max().unwrap_or(1).min(MAX_PODS);
                vec![(DEFAULT_POOL.into(), min_by_flags(None).unwrap_or(max).min(max)..=max)]
            }
        };
        let unit_by_flags = || job.agents.values().filter_map(|agent| agent.identity.flags.size_unit).max();
        let unit = job.settings.size_unit.or_else(unit_by_flags).unwrap_or(1).clamp(1, MAX_PODS);
        Self { pools, unit, strategy: strategy.map(|strategy| strategy.document.clone()) }
    }

    /// The shape of each pool in a round of `members`.
    pub fn shapes(&self, members: &[Candidate]) -> Vec<Shape> {
        let pods = |pool| members.iter().filter(move |member| member.pool == pool).map(|member| member.processes);
        self.pools.iter().enumerate().map(|(pool, (name, _))| Shape::of(name, pods(pool))).collect()
    }

    /// The most pods that a round may have, if those that are yet to come are like `known`.
    pub fn largest(&self, known: &[Candidate]) -> u32 {
        match &self.strategy {
            Some(strategy) => self.sizes(known).largest(strategy).map_or(0, |pods| pods.iter().sum()),
            None => self.pools.iter().map(|(_, range)| range.end()).sum::<u32>() / self.unit * self.unit,
        }
    }

    /// Its sizes in ranks, going by the pods in `known`.
    pub fn sizes(&self, known: &[Candidate]) -> AllowedSizes {
        let supply = |(index, (name, range)): (usize, &(String, RangeInclusive<u32>))| {
            let mut processes = Vec::from_iter(known.iter().filter(|it| it.pool == index).map(|it| it.processes));
            let unlike = processes.iter().rposition(|&count| count != processes[0]);
            processes.truncate(unlike.map_or(1, |last| last + 1));
            PoolRange { pool: name.clone(), minimum: (*range.start()).max(1), maximum: *range.end(), processes }
        };
        AllowedSizes { pools: self.pools.iter().enumerate().map(supply).collect(), unit: self.unit }
    }
}

/// The largest round that `bounds` allow, in the order of its seats.
pub fn choose(mut candidates: Vec<Candidate>, bounds: &Bounds) -> Result<Vec<Candidate>, Shortfall> {
    candidates.sort();
    let ready_in = |(pool, (_, range)): (usize, &(String, RangeInclusive<u32>))| {
        (candidates.iter().filter(|candidate| candidate.pool == pool).count() as u32).min(*range.end())
    };
    let ready = Vec::from_iter(bounds.pools.iter().enumerate().map(ready_in));
    let mut room = within_unit(&ready, bounds)?;
    if let Some(strategy) = &bounds.strategy {
        room = within_strategy(&ready, bounds.sizes(&candidates), strategy)?;
    }

    candidates
        .retain(|candidate| room[candidate.pool].checked_sub(1).map(|left| room[candidate.pool] = left).is_some());
    // The sort is stable, so precedence holds among pods with one value. Those with none come last.
    candidates.sort_by_cached_key(|it| (it.pool, it.topology.is_none(), it.topology.clone()));
    Ok(candidates)
}

/// The seats of `pods` in one process group. Each of them must have made an offer.
pub fn assign_seats(job: &JobState, round: Round, pods: &[PodName], is_in_place: bool) -> Vec<Assignment> {
    let agents = Vec::from_iter(pods.iter().map(|pod| &job.agents[pod]));
    let offers = Vec::from_iter(agents.iter().filter_map(|agent| agent.report.offer));
    let seats = pods.len() as u32;
    let world_size = agents.iter().map(|agent| agent.identity.processes).sum();
    let restarts = job.restarts.used();
    let max_restarts = job.max_restarts();
    let mut next_rank = 0;
    let assign = |(agent, seat): (&&Agent, u32)| {
        let first_rank = Rank(next_rank);
        next_rank += agent.identity.processes;
        let store = offers[0].store;
        let neighbour = offers[((seat + 1) % seats) as usize].beacon;
        Assignment { round, seat, seats, first_rank, world_size, store, neighbour, restarts, max_restarts, is_in_place }
    };
    agents.iter().zip(0..).map(assign).collect()
}

/// How many of the `ready` pods of each pool to take.
fn within_unit(ready: &[u32], bounds: &Bounds) -> Result<Vec<u32>, Shortfall> {
    let sizes = || ready.iter().zip(&bounds.pools).map(|(&size, (_, range))| (size, *range.start()));
    let total: u32 = ready.iter().sum();
    let missing: u32 = sizes().map(|(size, minimum)| minimum.saturating_sub(size)).sum();
    let smallest = sizes().map(|(_, minimum)| minimum).sum::<u32>().max(1).next_multiple_of(bounds.unit);
    if missing > 0 || total < smallest {
        return Err(Shortfall { ready: total, needed: smallest.max(total + missing) });
    }

    let mut taken = ready.to_vec();
    let mut surplus = total % bounds.unit;
    for (taken, (size, minimum)) in taken.iter_mut().zip(sizes()).rev() {
        let dropped = surplus.min(size - minimum);
        *taken = size - dropped;
        surplus -= dropped;
    }
    Ok(taken)
}

/// The same, for a round that must also fit `strategy`.
fn within_strategy(ready: &[u32], mut sizes: AllowedSizes, strategy: &Strategy) -> Result<Vec<u32>, Shortfall> {
    sizes.pools.iter_mut().zip(ready).for_each(|(pool, &ready)| pool.maximum = ready);
    sizes.largest(strategy).ok_or_else(|| {
        let ready = ready.iter().sum();
        let next = sizes.next_above(strategy).unwrap_or_default();
        Shortfall { ready, needed: next.iter().sum::<u32>().max(ready + 1) }
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{Precedence::*, *};

    fn candidate(pool: usize, precedence: Precedence, pod: &str) -> Candidate {
        Candidate { pool, precedence, pod: pod.into(), processes: 1, topology: None }
    }

    fn bounds(pools: impl IntoIterator<Item = RangeInclusive<u32>>, unit: u32) -> Bounds {
        Bounds { pools: pools.into_iter().map(|range| (String::new(), range)).collect(), unit, strategy: None }
    }

    fn names(chosen: &[Candidate]) -> String {
        chosen.iter().map(|candidate| candidate.pod.as_str()).collect()
    }

    #[test]
    fn survivors_keep_their_order_ahead_of_newcomers() {
        let candidates =
            vec![candidate(0, Newcomer(0), "a"), candidate(0, Survivor(2), "b"), candidate(0, Survivor(1), "c")];
        assert_eq!(names(&choose(candidates, &bounds([1..=3], 1)).unwrap()), "cba");
    }

    #[test]
    fn topology_orders_the_pods_of_a_pool_and_displaces_no_survivor() {
        let pods = [(0, "a", None), (0, "b", Some("west")), (0, "c", Some("east")), (0, "d", Some("west"))];
        let pods = pods.into_iter().chain([(0, "spare", Some("best")), (1, "e", Some("best"))]);
        let place = |((pool, pod, zone), seat): ((_, _, Option<&str>), _)| Candidate {
            topology: zone.map(Arc::from),
            ..candidate(pool, Survivor(seat), pod)
        };
        assert_eq!(names(&choose(pods.zip(0..).map(place).collect(), &bounds([1..=4, 1..=1], 1)).unwrap()), "cbdae");
    }

    proptest! {
        #[test]
        fn a_round_is_the_largest_that_fits_every_bound(
            pools in prop::collection::vec((1..4u32, 0..4u32, 0..8u32), 1..4),
            unit in 1..5u32,
        ) {
            let bounds = bounds(pools.iter().map(|&(minimum, more, _)| minimum..=minimum + more), unit);
            let candidates = pools.iter().enumerate().flat_map(|(pool, &(_, _, ready))| {
                (0..ready).map(move |index| candidate(pool, Newcomer(index), &format!("{pool}-{index}")))
            });
            let usable: u32 = pools.iter().map(|&(minimum, more, ready)| ready.min(minimum + more)).sum();
            let possible = pools.iter().all(|&(minimum, _, ready)| ready >= minimum)
                && usable / unit * unit >= pools.iter().map(|pool| pool.0).sum();

            match choose(candidates.collect(), &bounds) {
                Ok(chosen) => {
                    prop_assert_eq!(chosen.len() as u32, usable / unit * unit);
                    for (pool, (_, range)) in bounds.pools.iter().enumerate() {
                        let taken = chosen.iter().filter(|candidate| candidate.pool == pool).count();
                        prop_assert!(range.contains(&(taken as u32)));
                    }
                }
                Err(shortfall) => prop_assert!(!possible && shortfall.ready < shortfall.needed),
            }
        }
    }
}
