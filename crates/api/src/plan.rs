//! The ScalePlan resource. Its doc comments are what `kubectl explain scaleplan` prints.

#![expect(clippy::duplicated_attributes, reason = "several columns are strings")]

use std::collections::BTreeMap;

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{labels, quantity::Amounts};

/// What to change. It is applied once, whole or not at all, and a later edit has no effect.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "elastic.iml.github.io",
    version = "v1alpha1",
    kind = "ScalePlan",
    doc = "One change to the pods of an ElasticJob. It wins over the brain, and leaves the job's spec alone.",
    namespaced,
    status = "ScalePlanStatus",
    printcolumn(name = "Job", type_ = "string", json_path = ".spec.ownerJob"),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
pub struct ScalePlanSpec {
    /// The name of the ElasticJob, in the same namespace. Without it, the plan's label `elasticjob.dlrover/name`
    /// names the job, as in DLRover.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9][-a-z0-9.]*$"))]
    pub owner_job: String,

    /// New sizes and resources, by the name of the pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("maxProperties" = 16))]
    pub replica_resource_specs: Option<BTreeMap<String, PoolChange>>,

    /// Pods to end. Their pool shrinks by as many, unless `replicaResourceSpecs` gives its size.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1000))]
    pub remove_pods: Option<Vec<PlannedPod>>,

    /// Pods to replace: with other resources if they are given, and else on another node. Each trains on
    /// until its replacement is warm.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1000))]
    pub migrate_pods: Option<Vec<PlannedPod>>,

    /// Accepted from DLRover's manifests. It has no effect: Flexor names and ranks new pods itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub create_pods: Option<Vec<PlannedPod>>,

    /// Accepted from DLRover's manifests. It has no effect: Flexor keeps track of addresses itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ps_hosts: Option<Vec<String>>,
}

/// A change to one pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PoolChange {
    /// Its new size, within its `minReplicas` and `maxReplicas`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 100_000))]
    pub replicas: Option<u32>,

    /// The main container's new requests and limits, such as {cpu: 4, memory: 8Gi}. The pods are replaced.
    #[serde(default, skip_serializing_if = "Amounts::is_empty")]
    pub resource: Amounts,
}

/// One pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PlannedPod {
    /// Its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,

    /// Its id, in place of its name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<u64>,

    /// In `migratePods`: the `cpu` and `memory` of its replacement's main container.
    #[serde(default, skip_serializing_if = "Amounts::is_empty")]
    pub resource: Amounts,

    /// Its pool. The name or the id tells that too.
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,

    /// Its place in the pool. The name or the id tells that too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank_index: Option<u32>,

    /// Its address. The name or the id tells that too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
}

/// What has become of the plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct ScalePlanStatus {
    /// Scaling, Succeeded or Failed. A plan that has any phase is not taken up again.
    pub phase: String,
    /// What it has done, or why it failed.
    pub message: String,
    /// When it was taken up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub create_time: Option<Time>,
    /// When it succeeded or failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finish_time: Option<Time>,
}

/// Where a plan stands. The `Debug` form is its name in status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum PlanPhase {
    Scaling,
    Succeeded,
    Failed,
}

impl ScalePlan {
    /// The name of the job that the plan is for: `ownerJob`, or else the label that DLRover selects plans by.
    pub fn job_name(&self) -> Option<&str> {
        let label = self.metadata.labels.as_ref().and_then(|all| all.get(labels::JOB));
        [Some(&self.spec.owner_job), label].into_iter().flatten().map(String::as_str).find(|name| !name.is_empty())
    }
}

impl ScalePlanStatus {
    /// Whether the plan is in `phase`. The field is a string, because DLRover's operator wrote other values.
    pub fn has_phase(&self, phase: PlanPhase) -> bool {
        self.phase == format!("{phase:?}")
    }
}

/// The CustomResourceDefinition of ScalePlan.
pub fn scale_plan_crd() -> CustomResourceDefinition {
    crate::job::definition::<ScalePlan>()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::manifest::{self, Document};

    fn parse(labels: Value, spec: Value) -> Box<crate::ScalePlan> {
        let plan = json!({
            "apiVersion": "elastic.iml.github.io/v1alpha1",
            "kind": "ScalePlan",
            "metadata": {"name": "plan", "labels": labels},
            "spec": spec,
        });
        match manifest::parse(&plan.to_string()).unwrap().remove(0) {
            Document::Plan(plan) => plan,
            other => panic!("it is not read as a plan: {other:?}"),
        }
    }

    #[test]
    fn a_plan_with_no_owner_job_is_for_the_job_in_dlrovers_label() {
        let labels = json!({"elasticjob.dlrover/name": "labelled", "scale-type": "manual"});
        assert_eq!(parse(labels.clone(), json!({})).job_name(), Some("labelled"));
        assert_eq!(parse(labels, json!({"ownerJob": "owner"})).job_name(), Some("owner"));
        assert_eq!(crate::ScalePlan::new("plan", Default::default()).job_name(), None);
    }
}
