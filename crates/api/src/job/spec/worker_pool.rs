//! The spec's fields for workers and their pods, under `spec.replicaSpecs.POOL`. A new field for workers goes here.
//!
//! The doc comments on fields are what `kubectl explain elasticjob` prints. After a change, run `make generate`.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::accelerator;
use crate::{Accelerator, ElasticJobSpec, PodTemplate, PythonCommand};

/// A set of identical pods, and the workers in them.
#[derive(KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[x_kube(
    validation = Rule::new("!has(self.minReplicas) || !has(self.replicas) || self.replicas == 0 || \
                            self.minReplicas <= self.replicas")
        .message("replicas is below minReplicas: raise replicas, or lower minReplicas first"),
    validation = Rule::new("!has(self.maxReplicas) || !has(self.replicas) || self.replicas <= self.maxReplicas")
        .message("replicas is above maxReplicas: lower replicas, or raise maxReplicas first"),
    validation = Rule::new("has(self.replicas) || !has(oldSelf.replicas) || oldSelf.replicas == 0")
        .message("keep replicas: to let the brain choose the size, set minReplicas and maxReplicas"),
    validation = Rule::new("!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas")
        .message("minReplicas is above maxReplicas: lower the one, or raise the other")
)]
pub struct Pool {
    /// How many pods to run. This is what `kubectl scale` sets. If a new job has none or 0, it starts at
    /// `minReplicas` or 1, and the brain may grow it up to `maxReplicas`, or else to its `resourceLimits`.
    #[serde(default, skip_serializing_if = "is_zero")]
    #[schemars(range(max = 100_000))]
    #[x_kube(validation = Rule::new("self >= 1 || oldSelf == 0")
        .message("set it to 1 or more; to stop all pods, set spec.suspend"))]
    pub replicas: u32,

    /// The fewest pods that training goes on with. Scaling below it is refused.
    /// Default: the lesser of `replicas` and the minimum of the launcher's --nnodes. In a parameter-server job it is
    /// the fewest that a round starts with, and the default for workers is 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100_000))]
    pub min_replicas: Option<u32>,

    /// The most pods that the pool may have. In a job of one pool it lets the brain choose the size, from
    /// `minReplicas` (else `replicas`) up to this, and so it does for the workers of a parameter-server job.
    /// A size that you set later holds until you edit either bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100_000))]
    pub max_replicas: Option<u32>,

    /// `false` stops the brain from sizing this pool, so that `maxReplicas` is only a bound. Default: true.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_scale: Option<bool>,

    /// How many extra pods wait, warm, to replace one that is lost. Default: 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = 1000))]
    pub spares: Option<u32>,

    /// How many workers each pod runs.
    /// Default: the launcher's --nproc-per-node, else one for each accelerator, else 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 1024))]
    pub processes_per_pod: Option<u32>,

    /// What workers and the hostfile call this pool's hardware, such as A800. Default: the pool's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), regex(pattern = "^[A-Za-z0-9._-]+$"))]
    pub device_type: Option<String>,

    /// What the main container's command is. A `worker` is run once for each rank. A `launcher` is
    /// anything that ends up calling torchrun, python -m torch.distributed.run, dlrover-run or flexor run.
    /// Default: `auto`, which takes a direct Python command for a worker and the rest for a launcher.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub launch: Option<Launch>,

    /// DLRover's: the PriorityClass `high` or `low`, which must exist, or the share of the pods that get
    /// `high`, such as "0.5". A `priorityClassName` in the template wins.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16), regex(pattern = "^(high|low|1([.]0+)?|0?[.][0-9]+)?$"))]
    pub priority: Option<String>,

    /// DLRover's: `volcano` puts the job in Volcano's queue `default`, unless `spec.queue` names one.
    #[serde(rename = "BatchScheduler", skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 16), regex(pattern = "^(default|volcano)?$"))]
    pub batch_scheduler: Option<String>,

    /// Accepted from DLRover's manifests. It has no effect: see `maxRestarts`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart_count: Option<i64>,

    /// Accepted from DLRover's manifests. It has no effect: see `failureRules`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart_policy: Option<String>,

    /// Accepted from DLRover's manifests. It has no effect: see `hangTimeout`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart_timeout: Option<i64>,

    /// The pods, as in `kubectl explain pod`. The container that trains is the only one, or the one
    /// named `main`, and it needs a `command`. An edit replaces running pods, as one planned resize.
    /// The chief and the evaluators of a parameter-server job use the workers' template by default.
    #[serde(default, skip_serializing_if = "PodTemplate::is_empty")]
    pub template: PodTemplate,
}

/// What a pod's command is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum Launch {
    Auto,
    Worker,
    Launcher,
}

impl Pool {
    /// Its number of pods, spares included.
    pub fn pods(&self) -> u32 {
        self.replicas + self.spares.unwrap_or(0)
    }

    /// The fewest pods that it trains with, whatever its launcher's flags say.
    pub fn minimum(&self) -> u32 {
        self.min_replicas.unwrap_or(self.replicas)
    }

    /// Whether the command is the worker itself, and not a launcher of workers.
    pub fn command_is_worker(&self) -> bool {
        match self.launch.unwrap_or(Launch::Auto) {
            Launch::Worker => true,
            Launch::Launcher => false,
            Launch::Auto => {
                let argv = self.template.command();
                let is_script = argv.first().is_some_and(|program| program.ends_with(".py"));
                is_script || PythonCommand::parse(&argv).is_some_and(|python| !python.is_launcher())
            }
        }
    }
}

impl ElasticJobSpec {
    /// The accelerator that `pool` asks for, and how many in each pod.
    pub fn accelerator(&self, pool: &Pool) -> Option<(&Accelerator, u32)> {
        let mut table = self.accelerators.iter().flatten().chain(accelerator::KNOWN);
        table.find_map(|it| Some((it, pool.template.count_of(&it.resource))).filter(|&(_, count)| count > 0))
    }

    /// The number of workers in each pod of `pool`, or `None` if the launcher's flags decide that.
    pub fn processes(&self, pool: &Pool) -> Option<u32> {
        let by_default = || pool.command_is_worker().then(|| self.accelerator(pool).map_or(1, |(_, count)| count));
        pool.processes_per_pod.or_else(by_default)
    }
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}
