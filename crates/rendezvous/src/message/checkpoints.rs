//! What an agent reports about its pod's snapshots.

use std::{collections::BTreeMap, net::SocketAddr};

use serde::{Deserialize, Serialize};

/// The state of a pod's snapshots.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoints {
    /// The step of the last checkpoint that it committed or loaded.
    pub stored_step: Option<u64>,
    /// A message for each kind of problem.
    pub problems: BTreeMap<String, String>,
    /// Present once it holds a snapshot that a joining pod could fetch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub donor: Option<Donor>,
    /// Where its keeper listens. If this is set, the coordinator waits for a [`Release`] before the pod may go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keeper: Option<SocketAddr>,
    /// Whether it holds snapshots that have no storage to go to.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_no_storage: bool,
    /// When it last committed a checkpoint, in milliseconds since 1970.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stored_at_ms: Option<i64>,
    /// Since when a snapshot has waited for storage, likewise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unstored_since_ms: Option<i64>,
    /// Present once a pod that is to go has done what it can for its snapshots.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub release: Option<Release>,
    /// How the last [`Directive::persist`](crate::Directive::persist) ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub persisted: Option<Persisted>,
}

/// What has become of the snapshots of a pod that is to go.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Release {
    /// Pods that stay have them, or else storage.
    HandedOver,
    /// Storage has the latest.
    Stored,
    /// Waiting cannot save them, for this reason.
    Lost(String),
}

/// The answer to a user's request to store the latest snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Persisted {
    /// The request.
    pub request: String,
    /// The step that is in storage, or why there is none.
    pub result: Result<u64, String>,
}

/// Where a pod that is about to join can fetch snapshots while the others train.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Donor {
    /// A keeper of the running round.
    pub keeper: SocketAddr,
    /// The snapshots' checkpoint path.
    pub path: String,
}
