//! The job-wide fields of the spec. Those for the workers and their pods are in `worker_pool.rs`.
//!
//! The doc comments on fields are what `kubectl explain elasticjob` prints. After a change, run `make generate`.

pub(crate) mod accelerator;
pub(crate) mod checkpoint;
pub mod defaults;
mod dlrover;
pub(crate) mod failure_rule;
pub(crate) mod parameter_server;
pub(crate) mod pod_template;
pub(crate) mod queue;
pub(crate) mod resource_limits;
pub(crate) mod strategy_source;
pub(crate) mod worker_pool;

use std::collections::BTreeMap;

use kube::{CustomResource, KubeSchema, core::Rule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Accelerator, Checkpoint, ElasticJobStatus, FailureRule, Pool, Queue, ResourceLimits, Span, Strategy,
    StrategySource, duration::AT_LEAST_A_SECOND,
};

/// What to train, and how to treat faults and resizes. A value given here overrides the launcher's flag.
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "elastic.iml.github.io",
    version = "v1alpha1",
    kind = "ElasticJob",
    doc = "A distributed training job that goes on training when its pods fail, leave or join.",
    namespaced,
    shortname = "ej",
    status = "ElasticJobStatus",
    scale(
        spec_replicas_path = ".spec.replicaSpecs.worker.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Workers", type_ = "integer", json_path = ".status.worldSize"),
    printcolumn(name = "Round", type_ = "integer", json_path = ".status.round"),
    printcolumn(name = "Step", type_ = "integer", json_path = ".status.step"),
    printcolumn(name = "Goodput", type_ = "number", json_path = ".status.goodput"),
    printcolumn(name = "Restarts", type_ = "integer", json_path = ".status.restarts"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    validation = Rule::new("size(self.metadata.name) <= 63")
        .message("shorten metadata.name to 63 characters: it becomes a label on the job's pods")
)]
#[x_kube(validation = Rule::new("!has(self.strategy) || !has(self.strategyFrom)")
    .message("give the strategy once: remove `strategy` or `strategyFrom`"))]
#[x_kube(
    validation = Rule::new("!has(self.distributionStrategy) || \
                            (self.distributionStrategy == 'ParameterServerStrategy') == ('ps' in self.replicaSpecs)")
        .message("ParameterServerStrategy needs a pool `ps`, and AllreduceStrategy allows none: change \
                  distributionStrategy, or the pools"),
    validation = Rule::new("!('ps' in self.replicaSpecs) || (!has(self.strategy) && !has(self.strategyFrom))")
        .message("a strategy is for all-reduce jobs: remove it, or the pool `ps`")
)]
pub struct ElasticJobSpec {
    /// The job's pools of identical pods, by name. Most jobs have one, named `worker`, which is the one
    /// that `kubectl scale` resizes. All pools train together, ranked in the order of their names.
    /// A pool `ps` makes it a parameter-server job, with the pools `ps`, `worker`, `chief` and `evaluator`.
    /// `dlrover-master` is accepted from DLRover's manifests, and has no effect.
    #[schemars(extend("maxProperties" = 16))]
    #[x_kube(
        validation = Rule::new("self.exists(name, name != 'dlrover-master')")
            .message("add a pool, usually named `worker`"),
        validation = Rule::new("self.all(name, name.matches('^[a-z0-9]([-a-z0-9]{0,28}[a-z0-9])?$'))")
            .message("name each pool with at most 30 lower-case letters, digits and hyphens"),
        validation = Rule::new("!('ps' in self) || ('worker' in self && \
                                self.all(name, name in ['ps', 'worker', 'chief', 'evaluator', 'dlrover-master']))")
            .message("beside the pool `ps`, give a pool `worker`, and no others than `chief` and `evaluator`"),
        validation = Rule::new("!('ps' in self) || !('chief' in self) || !has(self['chief'].replicas) || \
                                self['chief'].replicas <= 1")
            .message("a parameter-server job has one chief: set its replicas to 1"),
        validation = Rule::new("!('ps' in self) || \
                                self.all(name, !has(self[name].processesPerPod) || self[name].processesPerPod == 1)")
            .message("each pod of a parameter-server job runs one task: remove processesPerPod"),
        validation = Rule::new("('ps' in self) == ('ps' in oldSelf)")
            .message("a job cannot gain or lose its pool `ps`: make a new job"),
        validation = Rule::new("self.all(name, has(self[name].template) || name == 'dlrover-master' || \
                                               ('ps' in self && name in ['chief', 'evaluator']))")
            .message("a `template` is required in each pool, but for the chief and evaluator beside a pool `ps`"),
        validation = of_containers("size(ALL) <= 1 || ALL.exists(c, c.name == 'main')")
            .message("with several containers, name the one that trains `main`"),
        validation = of_containers("ALL.all(c, (size(ALL) > 1 && c.name != 'main') || \
                                               (has(c.command) && size(c.command) > 0))")
            .message("give the main one of the containers a `command`, such as [python, train.py]: \
                      Flexor cannot see an image's ENTRYPOINT"),
        validation = of_containers("ALL.all(c, has(c.image) && c.image != '')").message("set `image` on all containers")
    )]
    pub replica_specs: BTreeMap<String, Pool>,

    /// How often the script's own failures may restart the job. One more fails it. Resizes,
    /// evictions, hardware faults and lost nodes do not count. The count is reset after ten minutes of
    /// training that include a save. Default: the launcher's --max-restarts, else 3.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 1_000_000))]
    pub max_restarts: Option<u32>,

    /// How often in a row the same error at the same step may restart the job. One more fails it,
    /// however many restarts are left. Default: 2.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1_000_000))]
    pub max_repeats: Option<u32>,

    /// Your own rules for failures, which override Flexor's diagnosis. The first rule that matches applies.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16))]
    pub failure_rules: Option<Vec<FailureRule>>,

    /// Whether pods run a health check of their devices and the network, in pairs, before they train. A pod that
    /// fails it is replaced, and its node is avoided. Default: the launcher's --network-check, else false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_check: Option<bool>,

    /// Whether a straggler, a pod that is slow in the health check or in training, is replaced and not only reported.
    /// Default: the launcher's --exclude-straggler, else false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclude_straggler: Option<bool>,

    /// The most that Flexor may raise the job's size and resources to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_limits: Option<ResourceLimits>,

    /// The number of pods in a round is a multiple of this, and surplus pods wait.
    /// Default: the launcher's --node-unit, else 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100_000))]
    pub size_unit: Option<u32>,

    /// How many steps the script will take. The brain uses it to favour jobs that are nearly done.
    /// It does not end the job. Default: what flexor.Loop says, else the steps of the workload's last run.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub total_steps: Option<u64>,

    /// Where the job's checkpoints go.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<Checkpoint>,

    /// How the model is spread over the ranks. Rounds take only sizes that it fits, and surplus pods wait. An edit
    /// restarts the workers, as one planned resize. Default: the launcher's --strategy, else the one that the script
    /// gives flexor.auto_accelerate, else that of the latest checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy: Option<Strategy>,

    /// A file or a ConfigMap with the strategy, instead of `strategy`. The job's first pods read it, and pass it on
    /// to later pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strategy_from: Option<StrategySource>,

    /// A label of nodes, such as topology.kubernetes.io/zone. Within each pool, ranks are in the order of its values.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 317), regex(pattern = "^([a-z0-9.-]+/)?[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?$"))]
    pub topology_key: Option<String>,

    /// Accelerators to add to those that Flexor knows, or to override them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16))]
    pub accelerators: Option<Vec<Accelerator>>,

    /// While true, the job has no pods. Running ones are deleted once their latest snapshot is in storage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suspend: Option<bool>,

    /// Fails the job this many seconds after `status.startTime`. Resuming a suspended job restarts the clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2_147_483_647))]
    pub active_deadline_seconds: Option<u32>,

    /// Deletes the job and its pods this many seconds after it succeeds or fails. Default: never.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 2_147_483_647))]
    pub ttl_seconds_after_finished: Option<u32>,

    /// A pod is lost once it has been silent for this long, and no step has ended in that time. Default: 5s.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new(AT_LEAST_A_SECOND)
        .message("set it to 1s or more, or a busy pod will be taken for lost"))]
    pub heartbeat_timeout: Option<Span>,

    /// Once there are enough pods to start or to grow, how long to wait for others that are on their
    /// way. Pods that cannot be scheduled or pull their image are never waited for. Default: 15s.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_wait: Option<Span>,

    /// How long a resize waits for the script's next save. After that it goes ahead, and the steps
    /// since the last save are lost. Default: 5m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resize_deadline: Option<Span>,

    /// How long workers have between SIGTERM and SIGKILL after a fault. A planned stop gives them the
    /// pod's whole `terminationGracePeriodSeconds`. Default: 500ms.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault_grace: Option<Span>,

    /// Restarts the workers once none has taken a step, moved on in its code, computed or saved for this long. A
    /// stopped process and mismatched collectives are detected sooner. 0s waits forever. Default: 30m.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hang_timeout: Option<Span>,

    /// How the workers share the model. Default: `ParameterServerStrategy` with a pool `ps`, else `AllreduceStrategy`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub distribution_strategy: Option<DistributionStrategy>,

    /// What the brain does for a job with `maxReplicas`. `cluster` sizes it by its own measurements and those of
    /// earlier runs, and `single-job` by its own alone. `advise` only says in status what it would do. Anything
    /// else, such as `manual`, turns it off. Default: cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub optimize_mode: Option<String>,

    /// When jobs compete for resources, those with a higher priority start first and grow first. No job is pushed
    /// below its minimum. Default: 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,

    /// Jobs of one namespace with the same workload and hardware share what the brain has measured.
    /// Default: a digest of the main container's image, command and variables.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub workload: Option<String>,

    /// Lets Volcano or Kueue gang-schedule the job's minimum of pods. Default: Flexor resolves scheduling deadlocks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<Queue>,

    /// Variables for the main container of every pool, unless its template sets them. The map's keys are ignored.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<BTreeMap<String, k8s_openapi::api::core::v1::EnvVar>>")]
    pub envs: Option<BTreeMap<String, Value>>,

    /// Accepted from DLRover's manifests. It has no effect: the brain is a part of the operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub brain_service: Option<String>,

    /// Accepted from DLRover's manifests. It has no effect: every job has a queue for flexor.Shards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enable_dynamic_sharding: Option<bool>,

    /// Accepted from DLRover's manifests. It has no effect: every job is elastic, within its bounds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enable_elastic_scheduling: Option<bool>,
}

/// How the workers share the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum DistributionStrategy {
    AllreduceStrategy,
    ParameterServerStrategy,
}

/// A CEL rule for every pool but DLRover's master. In `rule`, `ALL` stands for the pool's list of containers.
fn of_containers(rule: &str) -> Rule {
    let rule = rule.replace("ALL", "self[name].template.spec.containers");
    Rule::new(format!("self.all(name, name == 'dlrover-master' || !has(self[name].template) || ({rule}))"))
}
