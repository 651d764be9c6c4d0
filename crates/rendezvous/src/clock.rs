//! The time of one pass over a coordinator's state, and when the next pass is due.

use std::time::Instant;

/// Notes the earliest deadline that the pass asked about and found ahead, so that no rule needs a timer of its own.
#[derive(Debug)]
pub struct Clock {
    pub now: Instant,
    pub next: Option<Instant>,
}

impl Clock {
    pub fn at(now: Instant) -> Self {
        Self { now, next: None }
    }

    pub fn reached(&mut self, deadline: Instant) -> bool {
        if deadline > self.now {
            self.next = Some(self.next.map_or(deadline, |next| next.min(deadline)));
        }
        deadline <= self.now
    }
}
