//! Hands each job its ScalePlans, one at a time, and copies their outcomes back from the job's status.

use std::time::Duration;

use flexor_api::{ElasticJob, PlanPhase, PlanRecord, ScalePlan, ScalePlanStatus};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch},
    core::DeserializeGuard,
    runtime::{reflector::ObjectRef, watcher},
};
use serde_json::json;

use crate::{Error, mirror::Mirror, reconcile::Guarded};

/// A plan may be applied together with its job, and be seen first.
const JOB_WAIT: Duration = Duration::from_secs(5);

pub struct Plans {
    client: Client,
    /// Those that have not ended.
    open: Mirror<ScalePlan>,
}

impl Plans {
    pub fn new(client: Client) -> Self {
        Self { client, open: Mirror::default() }
    }

    /// Runs for ever, and calls `wake` with the job of each plan that changes.
    pub async fn follow(&self, api: Api<DeserializeGuard<ScalePlan>>, wake: impl Fn(ObjectRef<Guarded>)) {
        let open = |plan: DeserializeGuard<ScalePlan>| plan.0.ok().filter(|plan| is_fresh(plan) || is_scaling(plan));
        self.open.follow(api, watcher::Config::default(), open, |plan| owner(plan).into_iter().for_each(&wake)).await;
    }

    /// The oldest plan that `job` has not taken up. It waits until the `last` one has ended, or has been deleted.
    pub fn next(&self, job: &ElasticJob, last: Option<&PlanRecord>) -> Option<ScalePlan> {
        let open = Some(self.of(job)).filter(|open| !open.iter().any(|plan| is_recorded(plan, last)))?;
        open.into_iter().filter(is_fresh).min_by_key(|plan| (plan.creation_timestamp(), plan.name_any()))
    }

    /// Tells the plans of `job` what has become of them. Its status must have `last` stored.
    pub async fn report(&self, job: &ElasticJob, last: Option<&PlanRecord>) -> Result<(), Error> {
        for plan in self.of(job) {
            match last {
                Some(record) if is_recorded(&plan, last) => self.write(&plan, record.phase, &record.message).await?,
                _ if is_scaling(&plan) => {
                    self.write(&plan, PlanPhase::Failed, "the job has no record of it: apply a new plan").await?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Fails the plans whose job is not there. The API server is asked about any that is not known to be.
    pub async fn fail_orphans(&self, is_known: impl Fn(&ObjectRef<Guarded>) -> bool) -> Result<(), Error> {
        let is_old = |plan: &ScalePlan| plan.creation_timestamp().is_some_and(|it| it.0 + JOB_WAIT < Timestamp::now());
        let is_orphan = |plan: &&ScalePlan| is_old(plan) && owner(plan).is_none_or(|job| !is_known(&job));
        let orphans = Vec::from_iter(self.open.lock().views.values().filter(is_orphan).cloned());
        for plan in orphans {
            let Some(name) = plan.job_name() else {
                self.write(&plan, PlanPhase::Failed, "it names no job: set ownerJob in a new plan").await?;
                continue;
            };
            let jobs = Api::<ElasticJob>::namespaced(self.client.clone(), &plan.namespace().unwrap_or_default());
            let by_name = ListParams::default().fields(&format!("metadata.name={name}"));
            if !jobs.list_metadata(&by_name).await.map_err(Error::api("look for a ScalePlan's job"))?.items.is_empty() {
                continue;
            }
            let why = format!("this namespace has no ElasticJob {name}: correct ownerJob in a new plan");
            self.write(&plan, PlanPhase::Failed, &why).await?;
        }
        Ok(())
    }

    fn of(&self, job: &ElasticJob) -> Vec<ScalePlan> {
        let is_its = |plan: &&ScalePlan| {
            plan.job_name() == job.metadata.name.as_deref() && plan.metadata.namespace == job.metadata.namespace
        };
        self.open.lock().views.values().filter(is_its).cloned().collect()
    }

    async fn write(&self, plan: &ScalePlan, phase: PlanPhase, message: &str) -> Result<(), Error> {
        let (before, now) = (plan.status.clone().unwrap_or_default(), Time(Timestamp::now()));
        let status = ScalePlanStatus {
            phase: format!("{phase:?}"),
            message: message.into(),
            create_time: before.create_time.clone().or(Some(now.clone())),
            finish_time: (phase != PlanPhase::Scaling).then_some(now),
        };
        if status == before {
            return Ok(());
        }
        // With the version, so that a view that is out of date overwrites nothing. The newer one wakes the job again.
        let patch = json!({"metadata": {"resourceVersion": plan.resource_version()}, "status": status});
        let api = Api::<ScalePlan>::namespaced(self.client.clone(), &plan.namespace().unwrap_or_default());
        match api.patch_status(&plan.name_any(), &Default::default(), &Patch::Merge(patch)).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
            result => result.map(drop).map_err(Error::api("write a ScalePlan's status")),
        }
    }
}

fn owner(plan: &ScalePlan) -> Option<ObjectRef<Guarded>> {
    Some(ObjectRef::new(plan.job_name()?).within(&plan.namespace().unwrap_or_default()))
}

fn is_recorded(plan: &ScalePlan, record: Option<&PlanRecord>) -> bool {
    record.is_some_and(|record| plan.metadata.uid.as_ref() == Some(&record.uid))
}

fn is_fresh(plan: &ScalePlan) -> bool {
    plan.status.as_ref().is_none_or(|status| status.phase.is_empty())
}

fn is_scaling(plan: &ScalePlan) -> bool {
    plan.status.as_ref().is_some_and(|status| status.phase == "Scaling")
}
