//! The limit on an agent's rate: 200 messages or a megabyte in a second.

use std::time::Duration;

use tokio::time::Instant;

/// An agent waits once it is this far ahead of its rate.
pub const CLIENT_BURST: Duration = Duration::from_secs(1);
/// The coordinator disconnects an agent that is this far ahead. The margin is for messages that the network bunches.
pub const SERVER_BURST: Duration = Duration::from_secs(5);

/// A byte costs a microsecond, and every message counts as at least this many.
const MIN_MESSAGE_BYTES: usize = 5000;

/// Holds the time at which all messages so far would have been sent, at the rate.
#[derive(Debug)]
pub struct RateLimit(Instant);

impl RateLimit {
    pub fn new() -> Self {
        Self(Instant::now())
    }

    /// Counts a message, and returns how far ahead of its rate the sender is.
    pub fn spend(&mut self, bytes: usize) -> Duration {
        let now = Instant::now();
        self.0 = self.0.max(now) + Duration::from_micros(bytes.max(MIN_MESSAGE_BYTES) as u64);
        self.0 - now
    }
}
