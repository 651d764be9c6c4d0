//! Watches ScalePlans, hands each job its plans one at a time, and copies their outcomes back from the job's status.

use std::time::Duration;

use flexor_api::{ElasticJob, PlanPhase, PlanRecord, ScalePlan, ScalePlanStatus};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{
    Api, Client, ResourceExt,
    api::{ListParams, Patch},
    core::DeserializeGuard,
    runtime::watcher,
};
use serde_json::json;

use crate::{error::Error, job_ref::JobRef, watch_cache::WatchCache};

/// How long a plan may wait for its job. The two may be applied together, and the plan be seen first.
const JOB_WAIT: Duration = Duration::from_secs(5);

pub struct ScalePlans {
    client: Client,
    /// The plans that have not ended.
    open: WatchCache<ScalePlan>,
}

impl ScalePlans {
    pub fn new(client: Client) -> Self {
        Self { client, open: WatchCache::default() }
    }

    /// Runs for ever, and calls `wake` with the job of each plan that changes.
    pub async fn watch(&self, api: Api<DeserializeGuard<ScalePlan>>, wake: impl Fn(JobRef)) {
        let open = |plan: DeserializeGuard<ScalePlan>| plan.0.ok().filter(|plan| is_new(plan) || is_scaling(plan));
        self.open.watch(api, watcher::Config::default(), open, |plan| owner(plan).into_iter().for_each(&wake)).await;
    }

    /// The oldest new plan for `job`. There is none until its `last` one has ended or been deleted.
    pub fn next(&self, job: &ElasticJob, last: Option<&PlanRecord>) -> Option<ScalePlan> {
        let open = Some(self.of_job(job)).filter(|open| !open.iter().any(|plan| is_recorded(plan, last)))?;
        open.into_iter().filter(is_new).min_by_key(|plan| (plan.creation_timestamp(), plan.name_any()))
    }

    /// Updates the status of the plans for `job`. `last` must already be stored in the job's status.
    pub async fn report(&self, job: &ElasticJob, last: Option<&PlanRecord>) -> Result<(), Error> {
        for plan in self.of_job(job) {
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

    /// Fails the plans whose job does not exist. The cache may be behind, so the API server is asked first.
    pub async fn fail_orphans(&self, is_known: impl Fn(&JobRef) -> bool) -> Result<(), Error> {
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

    fn of_job(&self, job: &ElasticJob) -> Vec<ScalePlan> {
        let is_for_job = |plan: &&ScalePlan| {
            plan.job_name() == job.metadata.name.as_deref() && plan.metadata.namespace == job.metadata.namespace
        };
        self.open.lock().views.values().filter(is_for_job).cloned().collect()
    }

    async fn write(&self, plan: &ScalePlan, phase: PlanPhase, message: &str) -> Result<(), Error> {
        let before = plan.status.clone().unwrap_or_default();
        let now = Time(Timestamp::now());
        let status = ScalePlanStatus {
            phase: format!("{phase:?}"),
            message: message.into(),
            create_time: before.create_time.clone().or(Some(now.clone())),
            finish_time: (phase != PlanPhase::Scaling).then_some(now),
        };
        if status == before {
            return Ok(());
        }
        // The version keeps a stale view from overwriting anything. The newer plan will wake the job again.
        let patch = json!({"metadata": {"resourceVersion": plan.resource_version()}, "status": status});
        let api = Api::<ScalePlan>::namespaced(self.client.clone(), &plan.namespace().unwrap_or_default());
        match api.patch_status(&plan.name_any(), &Default::default(), &Patch::Merge(patch)).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
            result => result.map(drop).map_err(Error::api("write a ScalePlan's status")),
        }
    }
}

fn owner(plan: &ScalePlan) -> Option<JobRef> {
    Some(JobRef::new(plan.job_name()?).within(&plan.namespace().unwrap_or_default()))
}

fn is_recorded(plan: &ScalePlan, record: Option<&PlanRecord>) -> bool {
    record.is_some_and(|record| plan.metadata.uid.as_ref() == Some(&record.uid))
}

fn is_new(plan: &ScalePlan) -> bool {
    plan.status.as_ref().is_none_or(|status| status.phase.is_empty())
}

fn is_scaling(plan: &ScalePlan) -> bool {
    plan.status.as_ref().is_some_and(|status| status.has_phase(PlanPhase::Scaling))
}
