//! The failures that have been charged against `maxRestarts`.

use std::time::Duration;

use flexor_api::defaults;

use crate::{Remedy, Settings};

/// After this much training with progress and no charged failure, a coordinator resets the budget.
pub const RESET_AFTER: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct RestartBudget {
    used: u32,
}

impl RestartBudget {
    pub fn new(used: u32) -> Self {
        Self { used }
    }

    /// The spec's limit, else the highest of the agents' `--max-restarts`, else the default.
    pub fn limit(settings: &Settings, flags: impl IntoIterator<Item = u32>) -> u32 {
        settings.max_restarts.or_else(|| flags.into_iter().max()).unwrap_or(defaults::MAX_RESTARTS)
    }

    pub fn used(&self) -> u32 {
        self.used
    }

    pub fn has_restarts_left(&self, limit: u32) -> bool {
        self.used < limit
    }

    /// Uses up one restart if `remedy` costs one, and returns whether it does.
    pub fn charge(&mut self, remedy: Remedy) -> bool {
        let is_charged = remedy == Remedy::Restart;
        self.used = self.used.saturating_add(is_charged.into());
        is_charged
    }

    /// Takes on a count that an earlier coordinator gave to its agents, and may not have stored.
    pub fn raise_to(&mut self, used: u32) {
        self.used = self.used.max(used);
    }

    pub fn reset(&mut self) {
        self.used = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_spec_overrides_the_flags_and_the_flags_override_the_default() {
        let with_a_limit = Settings { max_restarts: Some(1), ..Settings::default() };
        assert_eq!(RestartBudget::limit(&with_a_limit, [7, 9]), 1);
        assert_eq!(RestartBudget::limit(&Settings::default(), [9, 7]), 9);
        assert_eq!(RestartBudget::limit(&Settings::default(), []), defaults::MAX_RESTARTS);
    }

    #[test]
    fn only_a_restart_uses_the_budget() {
        let mut budget = RestartBudget::new(1);
        assert!(!budget.charge(Remedy::Resume) && !budget.charge(Remedy::AvoidNode) && budget.has_restarts_left(2));
        assert!(budget.charge(Remedy::Restart) && !budget.has_restarts_left(2));
    }
}
