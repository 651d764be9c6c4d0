//! Straggler detection: how much of their time the pod's workers spend on their own work.
//!
//! A straggler is always busy, while the others wait for it in collectives. `flexor_shim/straggler.py` measures that in
//! windows, and the coordinator compares the pods.

use std::collections::{BTreeMap, VecDeque};

use flexor_rendezvous::{Load, Rank};

/// A worker is slow only if it is in this many windows in a row, each of at least ten seconds and three steps.
const WINDOWS: usize = 3;

/// Each worker's busy percentage in its latest windows.
#[derive(Debug, Default)]
pub struct BusyTimes(BTreeMap<Rank, VecDeque<u8>>);

impl BusyTimes {
    pub fn record(&mut self, rank: Rank, percent: u8) {
        let windows = self.0.entry(rank).or_default();
        windows.push_front(percent);
        windows.truncate(WINDOWS);
    }

    /// The worker whose least busy window is the busiest, and the median of the workers' busiest windows.
    pub fn report(&self) -> Option<Load> {
        let complete = || self.0.iter().filter(|(_, windows)| windows.len() == WINDOWS);
        let (busiest, rank) = complete().filter_map(|(rank, windows)| Some((*windows.iter().min()?, *rank))).max()?;
        let mut peaks = Vec::from_iter(complete().filter_map(|(_, windows)| windows.iter().max().copied()));
        peaks.sort();
        Some(Load { rank, busiest, typical: peaks[(peaks.len() - 1) / 2] })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_busy_window_is_not_enough() {
        let mut busy_times = BusyTimes::default();
        for percents in [[99, 80, 30], [30, 85, 35], [30, 90, 30]] {
            assert_eq!(busy_times.report(), None);
            (0..).zip(percents).for_each(|(rank, percent)| busy_times.record(Rank(rank), percent));
        }
        assert_eq!(busy_times.report(), Some(Load { rank: Rank(1), busiest: 80, typical: 90 }));
    }
}
