//! Serializes a `Duration` as whole milliseconds, for `#[serde(with = "milliseconds")]`.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serializer};

/// Longer durations are read as a century, so that adding them to a time cannot overflow.
const MAX: u64 = 100 * 365 * 86_400_000;

pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u64(duration.as_millis() as u64)
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    u64::deserialize(deserializer).map(|count| Duration::from_millis(count.min(MAX)))
}
