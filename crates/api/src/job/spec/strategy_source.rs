//! `spec.strategyFrom`, and the check that a strategy fits a size that the job allows.

use kube::KubeSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ElasticJobSpec, Pool, Problem, Strategy,
    strategy::{AllowedSizes, PoolRange},
};

/// Where a job's strategy is.
#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[x_kube(
    validation = Rule::new("has(self.file) != has(self.configMap)").message("set either `file` or `configMap`"),
    validation = Rule::new("has(self.configMap) || !has(self.key)").message("`key` is for a `configMap`: remove it")
)]
pub struct StrategySource {
    /// A file in the main container. A relative path starts from the container's working folder.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 4096))]
    pub file: Option<String>,

    /// The name of a ConfigMap in the job's namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub config_map: Option<String>,

    /// The key in that ConfigMap. Default: strategy.yaml.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub key: Option<String>,
}

impl StrategySource {
    /// The ConfigMap's name and key, if it is in one.
    pub fn config_map(&self) -> Option<(&str, &str)> {
        Some((self.config_map.as_deref()?, self.key.as_deref().unwrap_or("strategy.yaml")))
    }
}

impl ElasticJobSpec {
    /// What is wrong with `strategy` for this job. Sizes that depend on a launcher's flags are left to the coordinator.
    pub fn check_strategy(&self, strategy: &Strategy) -> Vec<Problem> {
        let supply = |(name, pool): (&String, &Pool)| {
            let minimum = pool.min_replicas.unwrap_or(if pool.command_is_worker() { pool.replicas } else { 1 });
            let processes = vec![self.processes(pool)?];
            Some(PoolRange { pool: name.clone(), minimum, maximum: pool.replicas, processes })
        };
        let mut problems = strategy.problems();
        if let Some(pools) =
            self.replica_specs.iter().map(supply).collect::<Option<_>>().filter(|_| problems.is_empty())
        {
            let sizes = AllowedSizes { pools, unit: self.size_unit.unwrap_or(1) };
            problems.extend(sizes.check(strategy).err().map(|why| Problem::at("", why)));
        }
        problems
    }

    /// What is wrong with `spec.strategy`, beyond what the API server checks.
    pub fn strategy_problems(&self) -> Vec<Problem> {
        let problems = self.strategy.iter().flat_map(|strategy| self.check_strategy(strategy));
        problems.map(|problem| problem.within("spec.strategy")).collect()
    }
}
