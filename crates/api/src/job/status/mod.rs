//! The status of a job. The doc comments on fields are what `kubectl explain elasticjob.status` prints.

pub(crate) mod conditions;
pub(crate) mod history;
pub(crate) mod sizing;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ConditionType, FormerPod, Incident, LeavingPod, Phase, PlanPhase, PlanRecord, Resume, RoundTotals, Sizing,
    TimelineSample, Usage,
};

/// What the job is doing, and what has happened to it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ElasticJobStatus {
    /// A summary of the conditions.
    pub phase: Phase,

    /// Running, Succeeded, Failed and Suspended; PodsReady, which says why pods are missing; Resizing;
    /// Stalled; Straggling; CheckpointsDegraded; Storing, while pods stay until their snapshots are safe; StrategyRefused;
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

    /// Optimizer steps so far, minus those that restarts lost by going back to the last save.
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

    /// Where the 20 newest rounds resumed training, oldest first, for a script with flexor.Checkpointer or flexor.Loop.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resumes: Vec<Resume>,

    /// The answer to the last `flexor persist`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_persist: Option<PersistRecord>,

    /// The last request from `flexor retry` that was handled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_retry: Option<String>,

    /// The time spent on steps that were kept, divided by the time since the first step began: 0 to 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goodput: Option<f64>,

    /// The failures that count against `maxRestarts`.
    pub restarts: u32,

    /// The 20 newest faults, oldest first.
    pub incidents: Vec<Incident>,

    /// Up to 64 samples of the job's progress, oldest first. The longer it runs, the further apart they are.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub timeline: Vec<TimelineSample>,

    /// The last 8 pods that failed or were stopped, oldest first, with the end of their logs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub former_pods: Vec<FormerPod>,

    /// The nodes that the job's new pods avoid because of its faults, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub avoided_nodes: Vec<AvoidedNode>,

    /// The memory limit of new pods, for each pool that ran out of memory with its template's limit.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub raised_memory: BTreeMap<String, RaisedMemory>,

    /// For each pool that the brain or a ScalePlan has sized: its size and resources, and why.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sizing: BTreeMap<String, Sizing>,

    /// The job's recent speed and use of resources.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,

    /// The pods that will be removed as soon as their pool has enough other warm pods.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub leaving_pods: Vec<LeavingPod>,

    /// The last ScalePlan that was handled.
    #[serde(rename = "lastPlan", skip_serializing_if = "Option::is_none")]
    // The key `scalePlan` may hold a string that DLRover wrote.
    pub scale_plan: Option<PlanRecord>,

    /// How many pods the pool `worker` has, not counting spares, for `kubectl scale`.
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

    /// The status that DLRover's operator wrote, if it ran this job before.
    #[serde(rename = "status", skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub dlrover: Option<serde_json::Value>,

    /// Internal: the id of the next pod. No pod of this job has had it, or a higher one.
    pub next_pod_id: u64,

    /// Internal: no round has had a higher number than this.
    pub reserved_rounds: u64,

    /// Internal: totals of the rounds that have ended.
    pub ledger: RoundTotals,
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

/// The memory limit of a pool's new pods.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RaisedMemory {
    /// The limit.
    pub mebibytes: u64,
    /// Whether it can rise no further, because the cluster had no room for a larger pod.
    pub is_final: bool,
}

/// A node that new pods avoid.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AvoidedNode {
    /// Its name.
    pub name: String,
    /// The kind of incident that it is blamed for.
    pub reason: String,
    /// When pods stop avoiding it.
    pub until: Time,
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

fn any_object(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
    schemars::json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
