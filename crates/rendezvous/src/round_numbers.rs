//! Round numbers, which rise and never repeat, even across coordinators.
//!
//! The owner reserves numbers ahead in the job's status, so that starting a round needs no write to the API server.
//! A new coordinator cannot know how much of the reserve its predecessor used, so it starts above all of it.

use crate::Round;

#[derive(Debug)]
pub struct RoundNumbers {
    latest: Round,
    /// An earlier coordinator may have used any number up to this.
    floor: Round,
    reserved: Round,
}

impl RoundNumbers {
    /// Continues after a coordinator that had started `latest`, and reserved the numbers up to `reserved`.
    pub fn new(latest: Round, reserved: Round) -> Self {
        Self { latest, floor: reserved, reserved }
    }

    /// The latest round that is known to have started. `Round(0)` before the first.
    pub fn latest(&self) -> Round {
        self.latest
    }

    pub fn next(&self) -> Round {
        Round(self.latest.max(self.floor).0.saturating_add(1))
    }

    /// Whether [`Self::next`] may be used.
    pub fn is_next_reserved(&self) -> bool {
        self.next() <= self.reserved
    }

    /// Allows rounds up to `reserved`. The reserve never shrinks.
    pub fn reserve(&mut self, reserved: Round) {
        self.reserved = self.reserved.max(reserved);
    }

    /// Notes that `round` has started, under this coordinator or an earlier one.
    pub fn record_start(&mut self, round: Round) {
        self.latest = self.latest.max(round);
    }

    /// Never uses `round` or a lower number, because an agent reports that it has been given `round`.
    pub fn skip_past(&mut self, round: Round) {
        self.floor = self.floor.max(round);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_coordinator_starts_above_the_old_reserve_and_whatever_agents_report() {
        let mut rounds = RoundNumbers::new(Round(3), Round(100));
        assert_eq!(rounds.next(), Round(101));
        assert!(!rounds.is_next_reserved());

        rounds.reserve(Round(200));
        rounds.reserve(Round(50));
        assert!(rounds.is_next_reserved());

        rounds.skip_past(Round(200));
        assert_eq!((rounds.latest(), rounds.next()), (Round(3), Round(201)));
        assert!(!rounds.is_next_reserved());
    }
}
