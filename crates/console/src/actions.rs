//! Resizes, suspends, resumes, persists and retries jobs. Each returns a sentence that says what it did.

use std::{pin::pin, time::Duration};

use flexor_api::{ElasticJob, PersistRecord, Phase, PoolChange, ScalePlan, ScalePlanSpec, labels};
use futures::StreamExt;
use jiff::Timestamp;
use kube::{Resource, ResourceExt, api::Patch};
use serde_json::{Value, json};

use crate::{Cluster, Error, JobEvent};

impl Cluster {
    /// Resizes a `pool` of `job`. The default is its only pool, or else `worker`.
    pub async fn scale(&self, job: &ElasticJob, pool: Option<&str>, replicas: u32) -> Result<String, Error> {
        let name = job.name_any();
        let pools = &job.spec.replica_specs;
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

        // The spec already has that number, but the brain or a plan has overridden it. An edit would change nothing.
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
        let verb = if suspend { "suspend" } else { "resume" };
        let state = if suspend { "suspended as soon as its state is safe" } else { "resumed" };
        self.patch(job, verb, json!({"suspend": suspend})).await?;
        Ok(format!("{} is {state}", job.name_any()))
    }

    /// Asks for the latest snapshot to be stored, and waits up to `timeout` for that.
    pub async fn persist(&self, job: &ElasticJob, timeout: Duration) -> Result<String, Error> {
        let name = job.name_any();
        refuse_if_ended(job)?;
        if job.spec.is_parameter_server_job() {
            return Err(Error::Refused(format!("{name} takes no snapshots: its chief writes its checkpoints")));
        }
        let request = self.request(job, "persist", labels::PERSIST).await?;
        let answer = async {
            let mut changes = pin!(self.watch(Some(&name), vec![job.clone()]));
            while let Some(JobEvent::Changed(job)) = changes.next().await {
                let status = job.status.unwrap_or_default();
                // Somebody else may have asked since, and then only that request is answered.
                let latest = job.metadata.annotations.unwrap_or_default().remove(labels::PERSIST);
                let is_ours =
                    |record: &PersistRecord| record.request >= request && Some(&record.request) == latest.as_ref();
                match status.last_persist.filter(is_ours) {
                    Some(PersistRecord { step: Some(step), .. }) => return Ok(step),
                    Some(PersistRecord { error, .. }) => return Err(error.unwrap_or_default()),
                    None if status.phase.is_finished() => return Err("it has ended meanwhile".into()),
                    None => {}
                }
            }
            Err("it was deleted".into())
        };
        let late = format!("the request stands, but was not met in {timeout:?}. `flexor status {name}` may say why");
        match tokio::time::timeout(timeout, answer).await.unwrap_or(Err(late)) {
            Ok(step) => Ok(format!("step {step} of {name} is in storage")),
            Err(why) => Err(Error::Api(format!("persist {name}"), why)),
        }
    }

    /// Runs a failed job again.
    pub async fn retry(&self, job: &ElasticJob) -> Result<String, Error> {
        let name = job.name_any();
        match job.status.as_ref().map(|status| status.phase).unwrap_or_default() {
            Phase::Failed => self.request(job, "retry", labels::RETRY).await?,
            phase => return Err(Error::Refused(format!("{name} is {phase:?}: only a job that has failed is retried"))),
        };
        Ok(format!("{name} runs again, from its latest checkpoint"))
    }

    /// Sets `annotation` to a new value, which sorts after the earlier ones, and returns that.
    async fn request(&self, job: &ElasticJob, verb: &str, annotation: &str) -> Result<String, Error> {
        let request = format!("{:.6}", Timestamp::now());
        let name = job.name_any();
        let patch = Patch::Merge(json!({"metadata": {"uid": job.uid(), "annotations": {annotation: request}}}));
        let result = self.api::<ElasticJob>().patch(&name, &Default::default(), &patch).await;
        result.map(|_| request).map_err(Error::api(format!("{verb} {name}")))
    }

    async fn patch(&self, job: &ElasticJob, verb: &str, spec: Value) -> Result<(), Error> {
        refuse_if_ended(job)?;
        let name = job.name_any();
        let patch = Patch::Merge(json!({"metadata": {"uid": job.uid()}, "spec": spec}));
        let result = self.api::<ElasticJob>().patch(&name, &Default::default(), &patch).await;
        result.map(drop).map_err(Error::api(format!("{verb} {name}")))
    }
}

fn refuse_if_ended(job: &ElasticJob) -> Result<(), Error> {
    let name = job.name_any();
    match job.status.as_ref().map(|status| status.phase) {
        Some(Phase::Failed) => Err(Error::Refused(format!("{name} has ended: `flexor retry {name}` runs it again"))),
        Some(Phase::Succeeded) => Err(Error::Refused(format!("{name} has ended: delete it, and submit it again"))),
        _ => Ok(()),
    }
}
