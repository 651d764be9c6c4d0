//! A job's phase, and the types of its conditions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A summary of a job's conditions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum Phase {
    #[default]
    #[serde(alias = "Created", alias = "")] // The aliases are what DLRover stored.
    Pending,
    #[serde(alias = "Scaling")]
    Running,
    #[serde(alias = "Restarting")]
    Recovering,
    Suspended,
    Succeeded,
    Failed,
}

/// The types of a job's conditions. Their `Debug` form is their name in status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConditionType {
    /// A round is running.
    Running,
    /// The job has succeeded. It never reverts.
    Succeeded,
    /// The job has failed. Only `flexor retry` reverts that.
    Failed,
    /// `spec.suspend` is true, so the job has no pods.
    Suspended,
    /// Every pod that the spec asks for has joined.
    PodsReady,
    /// A resize is pending.
    Resizing,
    /// The running round makes no progress.
    Stalled,
    /// One rank is slow, and the others keep waiting for it.
    Straggling,
    /// Snapshots are not being replicated or stored as they should be.
    CheckpointsDegraded,
    /// Pods that are being removed stay until their snapshots are safe.
    Storing,
    /// Some fields or flags have no effect.
    SettingsIgnored,
    /// The strategy that the job asks for cannot be used.
    StrategyRefused,
}

impl Phase {
    /// Whether the job has ended.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}
