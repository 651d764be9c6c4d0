//! The parts of status that say what size a job has, and why. The operator never writes to the spec.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{PlanPhase, quantity::Amounts};

/// How many of the newest decisions status keeps for a pool.
pub const MAX_DECISIONS: usize = 10;

/// One pool's size and resources, where they may differ from the spec's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Sizing {
    /// How many pods it should have.
    pub replicas: u32,
    /// Who chose that size. The brain does not override a size from `Scale` or a `ScalePlan`.
    pub chosen_by: SizeSource,
    /// Why it has that size now.
    pub reason: String,
    /// With `optimizeMode: advise`: the size that the brain would choose.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advised_replicas: Option<u32>,
    /// The 10 newest changes of size, oldest first.
    pub decisions: Vec<Decision>,
    /// Requests that the template leaves out of the main container, estimated from earlier runs.
    #[serde(skip_serializing_if = "Amounts::is_empty")]
    pub filled_requests: Amounts,
    /// The main container's requests and limits from a ScalePlan. They apply until the template is edited.
    #[serde(skip_serializing_if = "Amounts::is_empty")]
    pub resources: Amounts,
    /// The CPU, in millicores, of each parameter server that the brain has enlarged, by its index in the pool.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub enlarged_millicores: BTreeMap<String, u64>,
    /// Internal: the pool's spec as the operator last saw it, to detect what an edit has changed.
    pub seen: ObservedPoolSpec,
}

/// Who chose a size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum SizeSource {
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

/// The parts of a pool's spec that affect its size.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ObservedPoolSpec {
    /// Its `replicas`.
    pub replicas: u32,
    /// Its `minReplicas`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_replicas: Option<u32>,
    /// Its `maxReplicas`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_replicas: Option<u32>,
    /// A digest of everything else that its pods are built from.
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
    /// Which batch stays the same at another size: the `Global` one, or that `PerRank`. Absent until it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fixed_batch: Option<FixedBatch>,
    /// CPU use, in millicores.
    pub millicores: u32,
    /// Memory use, without the page cache.
    pub mebibytes: u64,
    /// The utilisation of NVIDIA GPUs.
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
    /// Whether its replacement must be on another node.
    #[serde(rename = "shunsItsNode", default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_another_node: bool,
    /// The requests and limits of the replacement's main container, where they are not the pool's.
    #[serde(default, skip_serializing_if = "Amounts::is_empty")]
    pub resources: Amounts,
}

/// The outcome of a ScalePlan. It is stored together with the plan's effects, so no plan is applied twice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlanRecord {
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// When the operator began to apply it.
    pub time: Time,
    /// Its phase.
    pub phase: PlanPhase,
    /// What it has done, or why it failed.
    pub message: String,
    /// The resources that earlier plans gave the pools that this one changes. They are restored if the new pods do
    /// not start.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub former_resources: BTreeMap<String, Amounts>,
}
