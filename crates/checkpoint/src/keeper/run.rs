//! A run, and whether it owns a checkpoint path. `ownership.rs` has the steps by which it comes to own one.

use crate::{Error, Stamp};
use serde::{Deserialize, Serialize};

/// A job from its first pod to its last. Off Kubernetes, it lasts for as long as any of its keepers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub id: String,
    /// Whether it has secured the path, or has saved.
    pub has_begun: bool,
}

/// What a keeper knows about its run's ownership of one path.
#[derive(Debug, Default)]
pub struct Ownership {
    pub run: Run,
    /// The latest checkpoint at the time when the run's workers looked for one.
    pub seen: Option<Stamp>,
    pub is_ending: bool,
    pub is_owner: bool,
    /// The epoch of the last round that has made sure that the run owns the path.
    pub secured_epoch: Stamp,
    /// The last round that was refused, and why.
    pub refusal: Option<(Stamp, Error)>,
    /// Whether the journal already names this run as the owner, so that the run is not new to the path.
    pub is_returning: bool,
    pub is_waiting_for_another_run: bool,
}

impl Ownership {
    /// The run's id is the job's UID. With no job, it is a new one that begins with the time.
    pub fn new(job: Option<&str>) -> Self {
        let id = job.map_or_else(|| format!("{:013x}-{:016x}", Stamp::now().0, fastrand::u64(..)), String::from);
        Self { run: Run { id, has_begun: false }, ..Self::default() }
    }
}
