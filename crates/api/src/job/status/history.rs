//! The parts of status that record the past: incidents, resumes, progress, ended pods and totals.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How many incidents status keeps, and how many resumes. The oldest are dropped.
pub const MAX_INCIDENTS: usize = 20;
/// How many ended pods status keeps. The oldest are dropped.
pub const MAX_FORMER_PODS: usize = 8;

/// A fault, and what it cost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Incident {
    /// When it was diagnosed.
    pub time: Time,
    /// The round that it ended.
    pub round: u64,
    /// Its kind: WorkerFailed, WorkerHung, OutOfMemory, DeviceOutOfMemory, DeviceMissing, HardwareFault,
    /// NetworkFault, CheckFailed, Straggler, PodFailed, PodLost, PodLeft, Evicted, Preempted or Partitioned.
    /// RolledBack means that training resumed from an earlier step, and no fault explains it.
    pub reason: String,
    /// The pod where it began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// That pod's node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// What happened. For a failed worker it ends with the last lines of the traceback.
    pub message: String,
    /// Whether it counted against `maxRestarts`.
    pub charged: bool,
    /// The steps taken after the one that the job resumed from. Until that is known, and for a script with its own
    /// checkpoints, the steps since the last save. They are not counted in a parameter-server job.
    pub lost_steps: u64,
    /// If a snapshot was lost: up to 16 pods that had held it and are gone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost_pods: Vec<String>,
    /// The time from the last step before it to the first step after it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub downtime_seconds: Option<f64>,
}

/// Where a round resumed training.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Resume {
    /// The round.
    pub round: u64,
    /// The step that it resumed from.
    pub step: u64,
    /// Where that came from. With `Nothing`, the script found no snapshot.
    pub source: ResumeSource,
    /// The steps that the job had taken after that one.
    pub lost_steps: u64,
    /// Whether the workers that were left went on with the state that they had. Otherwise all were started again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_place: bool,
    /// Why all were started again, although the script had called `flexor.init(resizable=True)`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why_restarted: Option<String>,
}

/// Where a round's state came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum ResumeSource {
    Memory,
    Storage,
    Nothing,
}

/// One sample of a job's progress.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TimelineSample {
    /// When it was taken.
    pub time: Time,
    /// The job's `step`.
    pub step: u64,
    /// The workers that trained from then on.
    pub workers: u32,
    /// The job's `storedStep`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored_step: Option<u64>,
}

/// A pod that has ended, and may be gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FormerPod {
    /// Its name.
    pub name: String,
    /// The node that it ran on.
    pub node: String,
    /// When its main container ended.
    pub time: Time,
    /// The end of that container's log.
    pub last_lines: String,
}

/// Totals of the rounds that have ended. A new coordinator continues from them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct RoundTotals {
    /// The latest round that the totals include.
    pub round: u64,
    /// The steps that were kept.
    pub kept_steps: u64,
    /// The time that those steps took.
    pub kept_milliseconds: u64,
    /// The part of that time since the last failure that counted against `maxRestarts`.
    pub calm_milliseconds: u64,
    /// The step that the last round had reached, saved or not, or 0 if it finished.
    pub reached_step: u64,
    /// The time of a step in that round.
    pub step_microseconds: u64,
    /// The number of the latest snapshot that is known to have been complete.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_step: Option<u64>,
    /// How many of the launcher's calls of torchrun have finished.
    pub finished_launches: u32,
}
