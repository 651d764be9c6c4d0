//! How busy one pod's workers have been with their own work. `flexor_shim/load.py` measures it, in windows.

use std::collections::{BTreeMap, VecDeque};

use flexor_rendezvous::{Load, Rank};

/// A worker is slow only if it is in this many windows in a row, each of at least ten seconds and three steps.
const WINDOWS: usize = 3;

#[derive(Debug, Default)]
pub struct Loads(BTreeMap<Rank, VecDeque<u8>>);

impl Loads {
    pub fn record(&mut self, rank: Rank, percent: u8) {
        let windows = self.0.entry(rank).or_default();
        windows.push_front(percent);
        windows.truncate(WINDOWS);
    }

    pub fn report(&self) -> Option<Load> {
        let watched = || self.0.iter().filter(|(_, windows)| windows.len() == WINDOWS);
        let (busiest, rank) = watched().filter_map(|(rank, windows)| Some((*windows.iter().min()?, *rank))).max()?;
        let mut most = Vec::from_iter(watched().filter_map(|(_, windows)| windows.iter().max().copied()));
        most.sort();
        Some(Load { rank, busiest, typical: most[(most.len() - 1) / 2] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_busy_window_is_not_enough() {
        let mut loads = Loads::default();
        for percents in [[99, 80, 30], [30, 85, 35], [30, 90, 30]] {
            assert_eq!(loads.report(), None);
            (0..).zip(percents).for_each(|(rank, percent)| loads.record(Rank(rank), percent));
        }
        assert_eq!(loads.report(), Some(Load { rank: Rank(1), busiest: 80, typical: 90 }));
    }
}
