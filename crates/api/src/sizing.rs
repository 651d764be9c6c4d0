//! The parts of status that say what size a job has, and why. The spec is the user's, and is never written.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{PlanPhase, quantity::Amounts};

/// How many of the newest decisions status keeps for a pool.
pub const MAX_DECISIONS: usize = 10;

/// One pool's size and resources, where they are not simply the spec's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Sizing {
    /// How many pods it is to have.
    pub replicas: u32,
    /// Who chose that. The brain leaves the choice of `Scale` or a `ScalePlan` alone.
    pub chosen_by: Chooser,
    /// Why, as things stand.
    pub reason: String,
    /// With `optimizeMode: advise`: the size that the brain would choose.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advised_replicas: Option<u32>,
    /// The 10 newest changes of size, oldest first.
    pub decisions: Vec<Decision>,
    /// What the main container asks for where the template says nothing, going by earlier runs.
    #[serde(skip_serializing_if = "Amounts::is_empty")]
    pub filled_requests: Amounts,
    /// The main container's requests and limits by a ScalePlan, until the template is edited.
    #[serde(skip_serializing_if = "Amounts::is_empty")]
    pub resources: Amounts,
    /// The processors, in thousandths, of the parameter servers that the brain has enlarged, by their places in the pool.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub enlarged_millicores: BTreeMap<String, u64>,
    /// For the operator: the spec as it was last seen, to tell what an edit has changed.
    pub seen: Seen,
}

/// Who chose a size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum Chooser {
    #[default]
    Spec,
    Brain,
    Scale,
    ScalePlan,
}

/// A change of size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Decision {
    /// When it was decided.
    pub time: Time,
    /// The new size.
    pub replicas: u32,
    /// Why.
    pub reason: String,
}

/// What bears on a pool's size in its spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Seen {
    /// Its `replicas`.
    pub replicas: u32,
    /// Its `minReplicas`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_replicas: Option<u32>,
    /// Its `maxReplicas`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_replicas: Option<u32>,
    /// A digest of all else that its pods are built from.
    pub revision: String,
}

/// What a job's agents have measured. Amounts are those of the pod that uses most.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Usage {
    /// The mean time of a step, over the last few seconds.
    pub step_seconds: f64,
    /// The samples of a step on all ranks together, for a script that takes them from DataLoaders.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub global_batch: Option<u64>,
    /// Which batch stays the same at another size: the `Global` one, or that `PerRank`. Absent until it has shown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fixed_batch: Option<FixedBatch>,
    /// Processor time, in thousandths of one.
    pub millicores: u32,
    /// Memory, less the page cache.
    pub mebibytes: u64,
    /// How much of the time NVIDIA GPUs have worked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_percent: Option<u8>,
    /// The time that all pods have trained for, added up.
    pub pod_seconds: u64,
}

/// Which batch stays the same at another size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum FixedBatch {
    Global,
    PerRank,
}

/// A pod that is being removed or moved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LeavingPod {
    /// Its name.
    pub name: String,
    /// When that was decided.
    pub since: Time,
    /// Whether the pod that takes its place must be on another node.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shuns_its_node: bool,
    /// The requests and limits of that pod's main container, where they are not the pool's.
    #[serde(default, skip_serializing_if = "Amounts::is_empty")]
    pub resources: Amounts,
}

/// What has become of a ScalePlan. It is stored together with the plan's effects, so none is applied twice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlanRecord {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// When it was taken up.
    pub time: Time,
    /// Where it stands.
    pub phase: PlanPhase,
    /// What it has done, or why it failed.
    pub message: String,
    /// What earlier plans had given the pools whose resources it changes, to go back to if the new pods do not come.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub former_resources: BTreeMap<String, Amounts>,
}
