//! Translates DLRover's fields of a spec into Flexor's.

use serde_json::{Value, json};

use crate::{ElasticJobSpec, Pool, Queue, Scheduler, labels};

/// A pool with no size and no `maxReplicas` may have this many pods, if its job's `resourceLimits` allow.
const DEFAULT_MAX_REPLICAS: u32 = 1000;

impl ElasticJobSpec {
    /// Rewrites DLRover's fields as Flexor's, and returns a note for each field that has no effect.
    ///
    /// All other code expects a spec that has been translated.
    pub fn translate(&mut self) -> Vec<String> {
        let has_master = self.replica_specs.remove(labels::DLROVER_MASTER).is_some();
        let any_pool = |has: fn(&Pool) -> bool| self.replica_specs.values().any(has);
        let ignored = [
            (has_master, "the pool dlrover-master", "the operator does a master's work"),
            (self.brain_service.is_some(), "brainService", "the brain is a part of the operator"),
            (self.enable_dynamic_sharding.is_some(), "enableDynamicSharding", "any job may use flexor.Shards"),
            (
                self.enable_elastic_scheduling.is_some(),
                "enableElasticScheduling",
                "every job is elastic, within its bounds",
            ),
            (
                any_pool(|it| it.restart_count.is_some()),
                "restartCount",
                "lost pods are replaced for free, and maxRestarts counts the script's failures",
            ),
            (
                any_pool(|it| it.restart_policy.is_some()),
                "a pool's restartPolicy",
                "failureRules say which failures to retry",
            ),
            (
                any_pool(|it| it.restart_timeout.is_some()),
                "restartTimeout",
                "hangTimeout says how long nothing may move",
            ),
        ];
        let ignored = ignored.into_iter().filter(|(is_set, ..)| *is_set);
        let mut notes = Vec::from_iter(ignored.map(|(_, what, why)| format!("{what} has no effect: {why}")));

        if any_pool(|pool| pool.batch_scheduler.as_deref() == Some("volcano")) {
            self.queue.get_or_insert(Queue { scheduler: Scheduler::Volcano, name: "default".into() });
        }
        if self.is_parameter_server_job() {
            self.fill_in_roles();
            let ignored = self.all_reduce_fields().into_iter();
            notes.extend(ignored.map(|field| format!("{field} has no effect: it is for all-reduce jobs")));
        }
        for pool in self.replica_specs.values_mut() {
            pool.add_variables(self.envs.iter().flat_map(|envs| envs.values()));
        }
        let names = Vec::from_iter(self.replica_specs.keys().cloned());
        notes.extend(names.iter().filter_map(|name| self.set_default_size(name)));
        notes
    }

    /// Gives a pool with no `replicas` its first size and its upper bound. Returns a note if it can never grow.
    fn set_default_size(&mut self, name: &str) -> Option<String> {
        let pool = &self.replica_specs[name];
        if pool.replicas > 0 {
            return None;
        }
        // A limit bounds the size only if the pods request that resource. In a parameter-server job the brain
        // fills the requests in.
        let is_bounded = self.resource_limits.as_ref().is_some_and(|limits| {
            let asks_for = |resource| self.is_parameter_server_job() || !pool.template.leaves_out(resource);
            let bounds = |limit: &Option<String>, resource| limit.is_some() && asks_for(resource);
            bounds(&limits.cpu, "cpu")
                || bounds(&limits.memory, "memory")
                || (limits.gpu.is_some() && self.accelerator(pool).is_some())
        });
        let min = pool.min_replicas.unwrap_or(1);
        let max = pool.max_replicas.or(is_bounded.then_some(DEFAULT_MAX_REPLICAS.max(min)));
        let pool = self.replica_specs.get_mut(name)?;
        pool.replicas = min;
        pool.max_replicas = max;
        let advice = "set replicas, or maxReplicas for the brain to choose";
        max.is_none().then(|| format!("pool {name} has no size and no upper bound, so it stays at {min}: {advice}"))
    }
}

impl Pool {
    /// The PriorityClass that its `priority` gives the pod at `index`.
    pub fn priority_class(&self, index: u32) -> Option<&str> {
        let priority = self.priority.as_deref().filter(|priority| !priority.is_empty())?;
        let Ok(share) = priority.parse::<f64>() else { return Some(priority) };
        Some(if f64::from(index) < (share * f64::from(self.replicas)).round() { "high" } else { "low" })
    }

    /// Puts `variables` before the template's own, so that those can refer to them.
    fn add_variables<'a>(&mut self, variables: impl Iterator<Item = &'a Value>) {
        let own = self.template.main_container()["env"].as_array().cloned().unwrap_or_default();
        let new = Vec::from_iter(variables.filter(|new| own.iter().all(|it| it["name"] != new["name"])).cloned());
        let main = format!("/spec/containers/{}", self.template.main_index());
        if let Some(main) = self.template.0.pointer_mut(&main).filter(|_| !new.is_empty()) {
            main["env"] = json!([new, own].concat());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translated(mut spec: Value, mut pool: Value) -> (Vec<String>, ElasticJobSpec) {
        let main = json!({"env": [{"name": "A", "value": "own"}], "resources": {"limits": {"cpu": 2}}});
        pool["template"] = json!({"spec": {"containers": [main]}});
        spec["replicaSpecs"] = json!({"worker": pool, "dlrover-master": {"template": {}}});
        let mut spec: ElasticJobSpec = serde_json::from_value(spec).unwrap();
        (spec.translate(), spec)
    }

    #[test]
    fn each_field_works_or_is_reported_as_having_no_effect() {
        let envs = json!({"a": {"name": "A", "value": "all"}, "b": {"name": "B", "value": "all"}});
        let pool = json!({"replicas": 4, "priority": "0.5", "BatchScheduler": "volcano", "restartCount": 3});
        let (notes, spec) = translated(json!({"envs": envs, "brainService": "brain:50001"}), pool);

        let [worker] = Vec::from_iter(spec.replica_specs.values())[..] else { panic!("the master is a pool") };
        assert_eq!(worker.template.main_container()["env"], json!([envs["b"], {"name": "A", "value": "own"}]));
        assert_eq!([0, 1, 2, 3].map(|index| worker.priority_class(index).unwrap()), ["high", "high", "low", "low"]);
        assert_eq!(spec.queue.unwrap().scheduler, Scheduler::Volcano);
        let ignored = notes.iter().map(|note| note.split(" has no effect: ").next().unwrap());
        assert!(ignored.eq(["the pool dlrover-master", "brainService", "restartCount"]));
    }

    #[test]
    fn a_pool_with_no_size_starts_small_and_grows_only_within_a_bound() {
        let cases = [
            (json!({}), json!({"minReplicas": 2, "maxReplicas": 5}), (2, Some(5))),
            (json!({"resourceLimits": {"cpu": "8"}}), json!({"replicas": 0}), (1, Some(DEFAULT_MAX_REPLICAS))),
            (json!({"resourceLimits": {"gpu": "8"}}), json!({}), (1, None)),
        ];
        for (spec, pool, expected) in cases {
            let (notes, spec) = translated(spec, pool);
            assert_eq!((spec.replica_specs["worker"].replicas, spec.replica_specs["worker"].max_replicas), expected);
            assert_eq!(notes.concat().contains("no upper bound"), expected.1.is_none());
        }
    }
}
