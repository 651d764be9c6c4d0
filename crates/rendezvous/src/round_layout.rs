//! The messages about a round as a whole: its pools, its hosts and its strategy.

use std::{net::IpAddr, sync::Arc};

use flexor_api::{
    Strategy,
    strategy::{Shape, Sizes},
};
use serde::{Deserialize, Serialize};

/// The most pods in a round that has a strategy or several pools, for it to list its hosts. More would not fit a message.
pub const MAX_HOSTS: usize = 4096;
/// The same for any other round. Each pod is sent the list, and a recovery waits for that.
pub const MAX_HOSTS_UNASKED: usize = 256;

/// What all pods of a round are told alike, until they have begun it.
// With `Eq`, an `Arc` of it compares by address first, as each pass does once for each pod.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoundLayout {
    /// Its pools, in rank order.
    pub shapes: Vec<Shape>,
    /// The device type of each.
    pub device_types: Vec<String>,
    /// Whether its pods' accelerators have no backend in common.
    pub is_cross_vendor: bool,
    /// Whether a pod that is slower than the rest of its pool is replaced.
    pub excludes_stragglers: bool,
    /// For each pod in rank order: its address, its workers and its pool's position. Empty if there are too many.
    pub hosts: Vec<(IpAddr, u32, usize)>,
    /// What other rounds the job allows.
    pub sizes: Sizes,
    /// The strategy, which fits `shapes`.
    pub strategy: Option<SourcedStrategy>,
}

/// A strategy, and who asks for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourcedStrategy {
    /// Who asks.
    pub source: StrategySource,
    /// For what.
    pub document: Arc<Strategy>,
}

/// Where a strategy comes from. Each wins over those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StrategySource {
    /// The latest checkpoint was written under it.
    Checkpoint,
    /// A worker has named it, or found it by dry runs.
    Script,
    /// The spec, or the launcher's flag.
    Job,
}

/// What a pod trains on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hardware {
    /// Its pool's `deviceType`.
    pub device_type: String,
    /// Of the accelerators that it asks for.
    pub vendor: Option<String>,
}
