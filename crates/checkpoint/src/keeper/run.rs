//! A run, and whether it owns a checkpoint path. `ownership.rs` has the steps by which it comes to own one.

use crate::{Error, Stamp};
use serde::{Deserialize, Serialize};

/// A job from its first pod to its last. Off Kubernetes, it lasts for as long as any of its keepers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: String,
    /// Whether it has got the path, or has saved.
    pub has_begun: bool,
}

/// Where a keeper's run stands with one path.
#[derive(Debug, Default)]
pub struct Ownership {
    pub run: Run,
    /// The latest checkpoint that there was when its workers looked for one.
    pub seen: Option<Stamp>,
    pub is_ending: bool,
    pub is_owner: bool,
    /// The last round that has made sure of that.
    pub secured_epoch: Stamp,
    /// The last round that was refused, and why.
    pub refusal: Option<(Stamp, Error)>,
    /// Whether the journal has been seen to name this run, which is then only going on.
    pub is_returning: bool,
    pub is_waiting_for_another_run: bool,
}

impl Ownership {
    /// A run of its own, unless the keeper is a job's.
    pub fn new(job: Option<&str>) -> Self {
        let id = job.map_or_else(|| format!("{:013x}-{:016x}", Stamp::now().0, fastrand::u64(..)), String::from);
        Self { run: Run { id, has_begun: false }, ..Self::default() }
    }
}
