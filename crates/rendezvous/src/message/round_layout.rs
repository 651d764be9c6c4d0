//! What all pods are told about a round as a whole: its pools, its hosts and its strategy.

use std::{net::IpAddr, sync::Arc};

use flexor_api::{
    Strategy,
    strategy::{AllowedSizes, Shape},
};
use serde::{Deserialize, Serialize};

/// A round with a strategy or several pools lists its hosts up to this many pods. More would not fit a message.
pub const MAX_HOSTS: usize = 4096;
/// The limit for any other round. It is lower because a recovery waits until each pod has been sent the list.
pub const MAX_HOSTS_WITHOUT_STRATEGY: usize = 256;

/// The same for all pods of a round. Each is sent it until it has begun the round.
// With `Eq`, an `Arc` of it compares by address first. That matters: each pass compares it once for each pod.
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
    pub sizes: AllowedSizes,
    /// The strategy, which fits `shapes`.
    pub strategy: Option<SourcedStrategy>,
}

/// A strategy, and where it comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourcedStrategy {
    /// Where it comes from.
    pub source: StrategySource,
    /// The strategy.
    pub document: Arc<Strategy>,
}

/// Where a strategy comes from. Each overrides those before it.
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
