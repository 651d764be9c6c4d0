//! The spec of a parameter-server job, in which each pool has a role.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DistributionStrategy, ElasticJobSpec, Pool};

/// What the pods of a pool do in a parameter-server job. It is the pool's name, and the task's type in `TF_CONFIG`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// They hold the variables.
    Ps,
    /// They compute gradients.
    Worker,
    /// They read checkpoints, and nothing depends on them.
    Evaluator,
    /// It directs the others and saves, and its exit decides the job.
    Chief,
}

impl Role {
    /// All roles, in sorted order.
    pub const ALL: [Self; 4] = [Self::Ps, Self::Worker, Self::Evaluator, Self::Chief];

    /// The name of its pool.
    pub fn pool(self) -> &'static str {
        match self {
            Self::Ps => "ps",
            Self::Worker => "worker",
            Self::Evaluator => "evaluator",
            Self::Chief => "chief",
        }
    }

    /// The role of the pool with this name.
    pub fn of(pool: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|role| role.pool() == pool)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.pool())
    }
}

impl ElasticJobSpec {
    /// Whether it is a parameter-server job.
    pub fn is_parameter_server_job(&self) -> bool {
        self.replica_specs.contains_key(Role::Ps.pool())
    }

    /// Why a translated spec cannot run. Our CRD refuses each case, but DLRover's CRD may have stored the job.
    pub fn contradiction(&self) -> Option<String> {
        let pools = &self.replica_specs;
        let is_parameter_server_job = self.is_parameter_server_job();
        let are_roles = pools.contains_key(Role::Worker.pool()) && pools.keys().all(|name| Role::of(name).is_some());
        let wants_servers = self.distribution_strategy.map(|it| it == DistributionStrategy::ParameterServerStrategy);
        match pools.iter().find(|(_, pool)| pool.template.is_empty()) {
            Some((name, _)) => Some(format!("its pool {name} has no template")),
            None if is_parameter_server_job && !are_roles => {
                Some("beside `ps` it needs `worker`, and only `chief` and `evaluator`".into())
            }
            None => (wants_servers == Some(!is_parameter_server_job))
                .then(|| "its pools do not fit its distributionStrategy".into()),
        }
    }

    /// Adds the chief if it is missing. The chief and the evaluators get the workers' template if they have none.
    pub(crate) fn fill_in_roles(&mut self) {
        let Some(worker) = self.replica_specs.get(Role::Worker.pool()).cloned() else { return };
        let chief = || Pool { priority: worker.priority.clone(), ..Pool::default() };
        self.replica_specs.entry(Role::Chief.pool().into()).or_insert_with(chief);
        for role in [Role::Chief, Role::Evaluator] {
            let Some(pool) = self.replica_specs.get_mut(role.pool()) else { continue };
            pool.replicas = if role == Role::Chief { 1 } else { pool.replicas.max(pool.min_replicas.unwrap_or(1)) };
            if role == Role::Chief {
                pool.min_replicas = None;
                pool.max_replicas = Some(1);
                pool.auto_scale = Some(false);
            }
            if pool.template.is_empty() {
                pool.template = worker.template.clone();
            }
        }
    }

    /// The fields that it sets and that have an effect only in an all-reduce job.
    pub(crate) fn all_reduce_fields(&self) -> Vec<&'static str> {
        let checkpoint = self.checkpoint.as_ref();
        let fields = [
            ("maxRepeats", self.max_repeats.is_some()),
            ("networkCheck", self.network_check == Some(true)),
            ("excludeStraggler", self.exclude_straggler == Some(true)),
            ("sizeUnit", self.size_unit.is_some()),
            ("totalSteps", self.total_steps.is_some()),
            ("topologyKey", self.topology_key.is_some()),
            ("workload", self.workload.is_some()),
            ("checkpoint.persistEvery", checkpoint.is_some_and(|it| it.persist_every.is_some())),
            ("checkpoint.keep", checkpoint.is_some_and(|it| it.keep.is_some())),
            ("checkpoint.resumeFrom", checkpoint.is_some_and(|it| it.resume_from.is_some())),
            ("launch", self.replica_specs.values().any(|pool| pool.launch.is_some())),
        ];
        fields.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
    }
}
