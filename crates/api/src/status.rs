//! The status. Its doc comments are what `kubectl explain elasticjob.status` prints.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{LeavingPod, PlanPhase, PlanRecord, Sizing, Usage};

/// How many of the newest incidents status keeps, and as many resumes.
pub const MAX_INCIDENTS: usize = 20;
/// How many of the pods that ended last it keeps.
pub const MAX_FORMER_PODS: usize = 8;

/// What the job is doing, and what has happened to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ElasticJobStatus {
    /// A summary of the conditions.
    pub phase: Phase,

    /// Running, Succeeded, Failed and Suspended; PodsReady, which says why pods are missing; Resizing;
    /// Stalled; Straggling; CheckpointsDegraded; Storing, while pods stay for their snapshots; StrategyRefused;
    /// and SettingsIgnored, which lists what has no effect.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,

    /// The `metadata.generation` that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,

    /// The latest round. A round is one fixed set of pods. Numbers rise, and may skip.
    pub round: u64,

    /// How many workers the latest round has.
    pub world_size: u32,

    /// Optimizer steps so far, less those that restarts lost by going back to the last save.
    /// In a parameter-server job, the shards that have been finished.
    pub step: u64,

    /// The step at which training will end, going by `spec.totalSteps` or else by flexor.Loop.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_steps: Option<u64>,

    /// The step of the latest checkpoint in storage, for a script with flexor.Checkpointer or flexor.Loop.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored_step: Option<u64>,

    /// When a checkpoint last reached storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stored_time: Option<Time>,

    /// Since when a snapshot has waited for storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unstored_since: Option<Time>,

    /// Where the 20 newest rounds took training up, oldest first, for a script with flexor.Checkpointer or flexor.Loop.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resumes: Vec<Resume>,

    /// The answer to the last `flexor persist`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_persist: Option<PersistRecord>,

    /// The last request of `flexor retry` that was taken up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_retry: Option<String>,

    /// The time spent on steps that were kept, over the time since the first step began: 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goodput: Option<f64>,

    /// The failures that count against `maxRestarts`.
    pub restarts: u32,

    /// The 20 newest faults, oldest first.
    pub incidents: Vec<Incident>,

    /// Up to 64 moments of the job's whole life, oldest first. The longer it runs, the further apart they are.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<Moment>,

    /// The last 8 pods that failed or were stopped, oldest first, with the end of their logs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub former_pods: Vec<FormerPod>,

    /// The nodes that this job's faults keep its new pods away from, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoided_nodes: Vec<AvoidedNode>,

    /// The memory limit of new pods, for each pool that has run out of what its template gives.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub raised_memory: BTreeMap<String, RaisedMemory>,

    /// For each pool that the brain or a ScalePlan has had a say in: its size and resources, and why.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sizing: BTreeMap<String, Sizing>,

    /// How fast the job has lately trained, and what it has used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,

    /// The pods that go as soon as their pool has enough others that are warm.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub leaving_pods: Vec<LeavingPod>,

    /// The last ScalePlan that was taken up.
    #[serde(rename = "lastPlan", skip_serializing_if = "Option::is_none")]
    // DLRover once kept a name as `scalePlan`.
    pub scale_plan: Option<PlanRecord>,

    /// How many pods the pool `worker` has, less its spares, for `kubectl scale`.
    pub replicas: u32,

    /// The label selector of the pool `worker`, for `kubectl scale`.
    pub selector: String,

    /// When the job was first seen, or last resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,

    /// When the first step began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_step_time: Option<Time>,

    /// When the job succeeded or failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Time>,

    /// What DLRover's operator wrote, in a job that it ran.
    #[serde(rename = "status", skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub dlrover: Option<serde_json::Value>,

    /// For the operator: no pod of this job has had this id, or a higher one.
    pub next_pod_id: u64,

    /// For the operator: no round has had a higher number than this.
    pub reserved_rounds: u64,

    /// For the operator: the account of the rounds that have ended.
    pub ledger: Ledger,
}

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

/// The types of a job's conditions. Tsuccessor `Debug` form is their name in status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConditionType {
    /// A round is running.
    Running,
    /// The job has succeeded. It never reverts.
    Succeeded,
    /// The job has failed. Only `flexor retry` takes that back.
    Failed,
    /// `spec.suspend` holds the pods back.
    Suspended,
    /// Every pod that the spec asks for has joined.
    PodsReady,
    /// A change of size waits for its moment.
    Resizing,
    /// Nothing moves in the running round.
    Stalled,
    /// The other ranks keep waiting for one.
    Straggling,
    /// Snapshots are not kept as well as they should be.
    CheckpointsDegraded,
    /// Pods that are to go stay until their snapshots are safe.
    Storing,
    /// Some fields or flags have no effect.
    SettingsIgnored,
    /// The strategy that the job asks for cannot be used.
    StrategyRefused,
}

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
    /// RolledBack is a step backwards that no fault explains.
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
    /// The steps beyond the one that the job resumed. Until that is known, and for a script with checkpoints of its
    /// own, those since the last save. They are not counted in a parameter-server job.
    pub lost_steps: u64,
    /// If a snapshot was lost: up to 16 pods that had held it and are gone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost_pods: Vec<String>,
    /// The time from the last step before it to the first step after it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub downtime_seconds: Option<f64>,
}

/// Where a round took training up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Resume {
    /// The round.
    pub round: u64,
    /// The step that it resumed.
    pub step: u64,
    /// Where that came from. With `Nothing`, the script found no snapshot.
    pub source: ResumeSource,
    /// The steps beyond it that the job had taken.
    pub lost_steps: u64,
}

/// Where a round's state came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum ResumeSource {
    Memory,
    Storage,
    Nothing,
}

/// The answer to a request to store the latest snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PersistRecord {
    /// The value of the job's annotation `elastic.iml.github.io/persist`.
    pub request: String,
    /// The step that is in storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
    /// Why nothing was stored.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Where a job stood.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Moment {
    /// When.
    pub time: Time,
    /// Its `step`.
    pub step: u64,
    /// The workers that trained from then on.
    pub workers: u32,
    /// Its `storedStep`.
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

/// The memory limit of a pool's new pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RaisedMemory {
    /// The limit.
    pub mebibytes: u64,
    /// Whether it can rise no further, because the cluster had no place for a larger pod.
    pub is_final: bool,
}

/// A node that new pods keep away from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AvoidedNode {
    /// Its name.
    pub name: String,
    /// The kind of incident that it is blamed for.
    pub reason: String,
    /// When it is forgiven.
    pub until: Time,
}

/// The account of the rounds that have ended, from which a new coordinator carries on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Ledger {
    /// The latest round that is accounted for.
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
    /// The number of the latest snapshot that is known to have been whole.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_step: Option<u64>,
    /// How many of the launcher's calls of torchrun have finished.
    pub finished_launches: u32,
}

impl ElasticJobStatus {
    /// The condition of this type, if it has one.
    pub fn condition(&self, kind: ConditionType) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == format!("{kind:?}"))
    }

    /// The workers that train now.
    pub fn workers(&self) -> u32 {
        if self.phase == Phase::Running { self.world_size } else { 0 }
    }

    /// Whether a ScalePlan is being carried out.
    pub fn is_following_a_plan(&self) -> bool {
        self.scale_plan.as_ref().is_some_and(|record| record.phase == PlanPhase::Scaling)
    }
}

impl Phase {
    /// Whether the job has ended.
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
