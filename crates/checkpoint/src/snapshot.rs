//! How snapshots are named and ordered.

use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A time that never runs backwards: microseconds since 1970, or one more than the latest stamp that is known.
///
/// A round's *epoch* is the stamp at which it began, and its snapshots count up from there. Steps cannot order
/// snapshots, since a job may go back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Stamp(pub u64);

/// What all parts of a snapshot have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// It identifies the snapshot, and orders it among the others.
    pub stamp: Stamp,
    /// The step that the script gave.
    pub step: u64,
    /// How many ranks wrote it.
    pub parts: u32,
    /// The run that took it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// The `resumeFrom` that the job had followed before it took this snapshot. The job must not follow that one again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewind: Option<Rewind>,
    /// The strategy that it was taken under. It is kept as raw JSON, so an unknown version does no harm.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Arc<Value>>,
}

/// A job's request to go back to a step, from its `resumeFrom`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rewind {
    /// The job's UID.
    pub job: String,
    /// The step.
    pub step: u64,
}

impl Stamp {
    pub(crate) fn now() -> Self {
        Self(Timestamp::now().as_microsecond().max(0) as u64)
    }

    pub(crate) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl Snapshot {
    /// Its folder, as written under `epoch`. No two epochs write to one folder, so none can delete another's work.
    pub(crate) fn folder(&self, epoch: Stamp) -> String {
        let successor = if self.stamp < epoch { format!("-{:013x}", epoch.0) } else { String::new() };
        format!("step-{:08}-{:013x}{successor}", self.step, self.stamp.0)
    }

    /// Whether the name `folder` has this snapshot's step and stamp.
    pub(crate) fn is_named_by(&self, folder: &str) -> bool {
        Self::of_folder(folder).is_some_and(|named| (named.stamp, named.step) == (self.stamp, self.step))
    }

    /// The step and the stamp in a folder's name. `None` if it is not a name that Flexor gives.
    pub(crate) fn of_folder(name: &str) -> Option<Self> {
        let mut fields = name.strip_prefix("step-")?.split('-');
        let step = fields.next()?.parse().ok()?;
        let mut stamps = fields.map(|field| u64::from_str_radix(field, 16).ok().map(Stamp));
        let snapshot = Self { step, stamp: stamps.next()??, ..Self::default() };
        (snapshot.folder(stamps.next().flatten().unwrap_or_default()) == name).then_some(snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_folders_are_recognised() {
        let snapshot = Snapshot { stamp: Stamp(1 << 50), step: 7, ..Snapshot::default() };
        for epoch in [Stamp(1), Stamp(1 << 51)] {
            assert_eq!(Snapshot::of_folder(&snapshot.folder(epoch)), Some(snapshot.clone()));
        }
        for name in ["step-100", "step-00000007-abc", "step-00000007-4000000000000-best", "log"] {
            assert_eq!(Snapshot::of_folder(name), None, "{name}");
        }
    }
}
