//! Drives a [`LiveJob`] with made-up pods and a virtual clock. The cases are in the files beside this one.

mod autoscaling;
mod completion;
mod pod_failures;
mod pods;
mod remediation;
mod safe_stop;
mod scale_plans;

use std::time::{Duration, Instant};

use flexor_api::{
    AvoidedNode, ConditionType, ElasticJob, ElasticJobStatus, Launch, Phase, PlanPhase, Pool, ScalePlan, SizeSource,
    labels,
};
use flexor_rendezvous::{Checkpoints, ContainerFailure, Hello, Identity, Release, Report};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde_json::json;

use super::{Actions, Allocation, LiveJob, NodeAvoidance, Now};
use crate::{
    pod::{NewPod, PodDetails, PodProblem, PodState, PodView, ProblemKind, revision},
    sized_job::sized,
};

struct Case {
    job: ElasticJob,
    live: LiveJob,
    pods: Vec<PodView>,
    now: Now,
}

impl Case {
    fn new(replicas: u32) -> Self {
        let template = json!({"spec": {"containers": [{"name": "main", "image": "app", "command": ["train"], "resources": {"limits": {"memory": "1Gi"}}}]}});
        let spec = json!({"maxRestarts": 2, "replicaSpecs": {"worker": {"replicas": replicas, "template": template}}});
        let job = serde_json::from_value(json!({"metadata": {"name": "job"}, "spec": spec})).unwrap();
        let now = Now::read();
        Self { live: LiveJob::new(&job, &[], now), job, pods: Vec::new(), now }
    }

    /// Decides, and lets the cluster carry out the deletions. New pods exist, but are not yet seen.
    fn decide(&mut self) -> Actions {
        let actions = self.live.decide(&self.job, &self.pods, self.now);
        self.pods.retain(|pod| !actions.delete.contains(&pod.name));
        actions.create.iter().for_each(|new| self.live.handle_created(new.clone(), self.now));
        actions
    }

    fn create(&mut self, state: &PodState) -> Vec<(u64, u32)> {
        let created = self.decide().create;
        let job = sized(&self.job, self.live.status());
        let revision = revision(&job, &job.spec.replica_specs["worker"]);
        self.pods.extend(created.iter().cloned().map(
            |NewPod { name, pool, id, index, avoided_nodes, memory, .. }| PodView {
                name,
                pool,
                id,
                index,
                revision: revision.clone(),
                deleting: false,
                holds_resources: !state.has_ended(),
                state: state.clone(),
                details: PodDetails { avoided_nodes, memory: memory.or(Some(1 << 30)), ..PodDetails::default() },
            },
        ));
        created.iter().map(|pod| (pod.id, pod.index)).collect()
    }

    fn pool(&mut self) -> &mut Pool {
        self.job.spec.replica_specs.get_mut("worker").unwrap()
    }

    /// The size and its chooser, once the brain has asked for `replicas`.
    fn allocate(&mut self, replicas: u32) -> (usize, SizeSource) {
        self.live.handle_allocation(Ok(Allocation { replicas: Some(replicas), ..Allocation::default() }));
        self.create(&PodState::Starting);
        (self.pods.len(), self.live.status().sizing["worker"].chosen_by)
    }

    fn plan(&mut self, mut spec: serde_json::Value) -> (PlanPhase, String) {
        spec["ownerJob"] = "job".into();
        self.live.handle_plan(ScalePlan::new("plan", serde_json::from_value(spec).unwrap()));
        self.create(&PodState::Starting);
        let record = self.live.status().scale_plan.clone().unwrap();
        (record.phase, record.message)
    }

    /// Has the agent of each pod call, with a keeper that has come as far as `release`.
    fn connect_agents(&mut self, release: Option<Release>) {
        for pod in &self.pods {
            let keeper = Some(([10, 0, 0, 1], 1).into());
            let checkpoints = Some(Checkpoints { keeper, release: release.clone(), ..Checkpoints::default() });
            let identity = Identity {
                pod: pod.name.clone(),
                instance: 0,
                launch: 0,
                processes: 1,
                flags: Default::default(),
                notes: Vec::new(),
                hardware: None,
            };
            let hello = Hello { identity, report: Report { checkpoints, ..Report::default() } };
            self.live.host().update(|coordinator| coordinator.handle_hello(hello, Instant::now())).unwrap();
        }
    }

    fn reason(&self, kind: ConditionType) -> Option<&str> {
        self.live.status().condition(kind).map(|condition| condition.reason.as_str())
    }

    fn advance(&mut self, seconds: u64) {
        let time = Duration::from_secs(seconds);
        self.now = Now { wall: self.now.wall + time, instant: self.now.instant + time };
    }
}
