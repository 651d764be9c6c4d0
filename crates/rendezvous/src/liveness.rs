//! Whether an agent is alive, going by its heartbeats and its connection.
//!
//! This is only the evidence. When it is enough to give a pod up depends on the kind of job: see `heartbeat_loss.rs`
//! in `coordinator` and in `parameter_server`.

use std::time::{Duration, Instant};

use crate::{Settings, clock::Clock};

/// An agent that is gone is remembered for this long, in case its container turns out to have failed.
pub const FORGET_AFTER: Duration = Duration::from_secs(60);

/// What a coordinator knows of one agent's heartbeats. Every report counts as one.
#[derive(Debug)]
pub struct Liveness {
    is_connected: bool,
    last_heartbeat: Instant,
    is_overdue: bool,
    lost_since: Option<Instant>,
}

impl Liveness {
    /// An agent whose hello arrived at `now`. It counts as connected once the report in that hello is recorded.
    pub fn new(now: Instant) -> Self {
        Self { is_connected: false, last_heartbeat: now, is_overdue: false, lost_since: None }
    }

    /// Any message shows that the agent is connected, and not lost.
    pub fn record_heartbeat(&mut self, now: Instant) {
        *self = Self { is_connected: true, ..Self::new(now) };
    }

    pub fn record_close(&mut self) {
        self.is_connected = false;
    }

    /// Notes whether the heartbeat timeout has passed while the connection is open.
    pub fn check_overdue(&mut self, settings: &Settings, clock: &mut Clock) {
        if self.is_connected {
            self.is_overdue = self.is_silent_for(settings.heartbeat_timeout, clock);
        }
    }

    /// Gives the agent up until its next heartbeat. Doing so again keeps the first time.
    pub fn mark_lost(&mut self, now: Instant) {
        self.lost_since.get_or_insert(now);
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    pub fn last_heartbeat(&self) -> Instant {
        self.last_heartbeat
    }

    /// Whether [`Self::check_overdue`] found it silent on an open connection. That may have closed since.
    pub fn is_overdue(&self) -> bool {
        self.is_overdue
    }

    pub fn lost_since(&self) -> Option<Instant> {
        self.lost_since
    }

    pub fn is_lost(&self) -> bool {
        self.lost_since.is_some()
    }

    /// Whether it is connected, and has missed no more than a heartbeat or two.
    pub fn is_responsive(&self, settings: &Settings, now: Instant) -> bool {
        self.is_connected && now < self.last_heartbeat + settings.heartbeat_timeout / 2
    }

    /// Whether nothing has come from it for `duration`. If not, `clock` notes when that will be so.
    pub fn is_silent_for(&self, duration: Duration, clock: &mut Clock) -> bool {
        clock.reached(self.last_heartbeat + duration)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_stops_being_responsive_at_half_the_timeout_and_is_silent_at_the_timeout() {
        let settings = Settings::default();
        let timeout = settings.heartbeat_timeout;
        let start = Instant::now();
        let mut liveness = Liveness::new(start);
        liveness.record_heartbeat(start);
        assert!(liveness.is_responsive(&settings, start + timeout / 3));
        assert!(!liveness.is_responsive(&settings, start + timeout / 2));

        let mut clock = Clock::at(start + timeout / 2);
        assert!(!liveness.is_silent_for(timeout, &mut clock));
        assert_eq!(clock.next, Some(start + timeout));
        assert!(liveness.is_silent_for(timeout, &mut Clock::at(start + timeout)));
    }

    #[test]
    fn a_lost_agent_keeps_the_time_of_its_loss_until_a_heartbeat_brings_it_back() {
        let start = Instant::now();
        let later = start + Duration::from_secs(9);
        let mut liveness = Liveness::new(start);
        liveness.record_heartbeat(start);
        liveness.record_close();
        assert!(!liveness.is_responsive(&Settings::default(), start));

        liveness.mark_lost(start);
        liveness.mark_lost(later);
        assert_eq!(liveness.lost_since(), Some(start));

        liveness.record_heartbeat(later);
        assert!(liveness.is_connected() && !liveness.is_lost());
    }
}
