//! Finds the rank that the others keep waiting for, and decides whether its pod is replaced.
//!
//! Agents measure each rank's [`Load`]. This compares the loads within each pool.

use std::collections::{BTreeMap, BTreeSet};

use super::{job_state::JobState, recovery::Finding, round::ActiveRound};
use crate::{Cause, Load, PodName, Rank, Round};

/// A rank is a straggler if its share of the time at work is this many points above the typical rank's.
const MARGIN_PERCENT: u8 = 20;

#[derive(Debug, Default)]
pub struct Stragglers {
    latest: Option<Straggler>,
    /// The ranks whose pod has been replaced for being slow.
    replaced_ranks: BTreeSet<Rank>,
}

#[derive(Debug)]
struct Straggler {
    round: Round,
    rank: Rank,
    message: String,
}

impl Stragglers {
    /// Returns a finding when a rank becomes the straggler of `round`.
    pub fn watch(&mut self, job: &JobState, round: &ActiveRound) -> Option<Finding> {
        let mut pools: BTreeMap<usize, Vec<_>> = BTreeMap::new();
        for seat in round.seats.taken() {
            let pool = job.roster_entry(&seat.pod).map_or(0, |entry| entry.pool);
            pools.entry(pool).or_default().extend(seat.work.load.map(|load| (&seat.pod, load)));
        }
        let Some((pod, Load { rank, busiest, typical })) = pools.into_values().find_map(find_in_pool) else {
            self.latest = None;
            return None;
        };
        if self.of(round).is_some_and(|known| known.rank == rank) {
            return None;
        }

        let why = format!("rank {rank} works {busiest}% of the time, while the others work {typical}% and wait for it");
        let cause = Cause::Straggler(pod.clone(), why);
        self.latest = Some(Straggler { round: round.number(), rank, message: cause.to_string() });
        // A rank that is slow again in another pod has more to do than the rest, which no replacement fixes.
        let is_replaced = job.agents[pod].excludes_stragglers(&job.settings) && self.replaced_ranks.insert(rank);
        Some(finding(cause, is_replaced))
    }

    /// See [`View::straggler`](crate::View::straggler).
    pub fn describe(&self, round: &ActiveRound) -> Option<String> {
        self.of(round).map(|straggler| straggler.message.clone())
    }

    fn of(&self, round: &ActiveRound) -> Option<&Straggler> {
        self.latest.as_ref().filter(|straggler| straggler.round == round.number())
    }
}

/// A straggler is an incident if its pod is replaced, and otherwise only a warning.
pub fn finding(cause: Cause, is_replaced: bool) -> Finding {
    if is_replaced { Finding::Incident(cause) } else { Finding::Warning("Straggling", cause.to_string()) }
}

/// The pod with the rank that the others of a pool wait for. In its load, `typical` is the whole pool's.
fn find_in_pool(mut loads: Vec<(&PodName, Load)>) -> Option<(&PodName, Load)> {
    let (pod, load) = *loads.iter().max_by_key(|(_, load)| load.busiest)?;
    let middle = (loads.len() - 1) / 2;
    let (_, (_, median), _) = loads.select_nth_unstable_by_key(middle, |(_, load)| load.typical);
    let typical = median.typical;
    (load.busiest >= typical.saturating_add(MARGIN_PERCENT)).then_some((pod, Load { typical, ..load }))
}
