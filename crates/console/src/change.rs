//! Resizes, suspends and resumes jobs. Each returns what it has done, in words.

use flexor_api::{ElasticJob, PoolChange, ScalePlan, ScalePlanSpec};
use kube::{Resource, ResourceExt, api::Patch};
use serde_json::{Value, json};

use crate::{Cluster, Error};

impl Cluster {
    /// Sizes the `pool` of `job`, by default its only one or `worker`.
    pub async fn scale(&self, job: &ElasticJob, pool: Option<&str>, replicas: u32) -> Result<String, Error> {
        let (name, pools) = (job.name_any(), &job.spec.replica_specs);
        let only = pools.keys().next().filter(|_| pools.len() == 1);
        let pool = pool.or(only.map(String::as_str)).unwrap_or("worker");
        let Some(asked) = pools.get(pool).map(|pool| pool.replicas) else {
            let all = Vec::from_iter(pools.keys().cloned()).join(", ");
            return Err(Error::Refused(format!("the job {name} has no pool {pool}: give --pool one of {all}")));
        };
        if replicas == 0 {
            return Err(Error::Refused(format!("a pool has 1 pod or more: to stop all, use `flexor suspend {name}`")));
        }
        let is_resized = job.status.as_ref().is_some_and(|status| status.sizing.contains_key(pool));
        if asked != replicas || !is_resized {
            self.patch(job, "scale", json!({"replicaSpecs": {pool: {"replicas": replicas}}})).await?;
            return Ok(format!("pool {pool} of {name} is scaled to {replicas}"));
        }

        // The spec has that number already, so an edit would tell the operator nothing.
        refuse_if_ended(job)?;
        let change = [(pool.to_owned(), PoolChange { replicas: Some(replicas), ..Default::default() })];
        let spec = ScalePlanSpec {
            owner_job: name.clone(),
            replica_resource_specs: Some(change.into()),
            ..Default::default()
        };
        let mut plan = ScalePlan { metadata: Default::default(), spec, status: None };
        plan.metadata.generate_name = Some(format!("{name}-"));
        plan.owner_references_mut().extend(job.owner_ref(&()));
        let plan = self.api().create(&Default::default(), &plan).await.map_err(Error::api("make a ScalePlan"))?;
        Ok(format!("pool {pool} of {name} is scaled to {replicas}, by the ScalePlan {}", plan.name_any()))
    }

    /// Sets `spec.suspend`.
    pub async fn suspend(&self, job: &ElasticJob, suspend: bool) -> Result<String, Error> {
        let (verb, state) = if suspend { ("suspend", "suspended") } else { ("resume", "resumed") };
        self.patch(job, verb, json!({"suspend": suspend})).await?;
        Ok(format!("{} is {state}", job.name_any()))
    }

    async fn patch(&self, job: &ElasticJob, verb: &str, spec: Value) -> Result<(), Error> {
        refuse_if_ended(job)?;
        let (name, patch) = (job.name_any(), Patch::Merge(json!({"metadata": {"uid": job.uid()}, "spec": spec})));
        let result = self.api::<ElasticJob>().patch(&name, &Default::default(), &patch).await;
        result.map(drop).map_err(Error::api(format!("{verb} {name}")))
    }
}

fn refuse_if_ended(job: &ElasticJob) -> Result<(), Error> {
    match job.status.as_ref().is_some_and(|status| status.phase.is_finished()) {
        true => Err(Error::Refused(format!("{} has ended: delete it, and submit it again", job.name_any()))),
        false => Ok(()),
    }
}
