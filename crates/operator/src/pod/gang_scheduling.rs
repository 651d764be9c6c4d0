//! `spec.queue`: what Volcano and Kueue need in order to start a job's minimum of pods all at once.

use flexor_api::{ElasticJob, ElasticJobStatus, Phase, Queue, Scheduler};
use serde_json::{Value, json};

use super::{
    new_pod::NewPod,
    ownership::{object_name, owner_reference},
    revision::{fingerprint, revision},
};
use crate::sized_job::min_pods;

/// Puts `pod` in the job's queue, if it has one. Fields that the template sets are left alone.
pub fn enqueue(pod: &mut Value, job: &ElasticJob, sized: &ElasticJob, status: &ElasticJobStatus, new: &NewPod) {
    let Some(Queue { scheduler, name }) = &job.spec.queue else { return };
    let mut set = |path: &[&str], value: String| {
        let field = path.iter().fold(&mut *pod, |object, key| &mut object[key]);
        if field.is_null() {
            *field = value.into();
        }
    };
    match scheduler {
        Scheduler::Volcano => {
            set(&["spec", "schedulerName"], "volcano".into());
            set(&["metadata", "annotations", "scheduling.k8s.io/group-name"], object_name(job));
        }
        Scheduler::Kueue => {
            set(&["metadata", "labels", "kueue.x-k8s.io/queue-name"], name.clone());
            // A Kueue group cannot grow, and takes only pods like its first ones. So later pods are admitted singly.
            if status.phase == Phase::Pending && new.index < min_pods(job, sized, &new.pool) {
                let revisions = Vec::from_iter(sized.spec.replica_specs.values().map(|pool| revision(sized, pool)));
                let start = status.start_time.as_ref().map(|time| time.0.as_second());
                let group = format!("flexor-{}", fingerprint(&json!([job.metadata.uid, start, revisions])));
                set(&["metadata", "labels", "kueue.x-k8s.io/pod-group-name"], group);
                set(
                    &["metadata", "annotations", "kueue.x-k8s.io/pod-group-total-count"],
                    gang_size(job, sized).to_string(),
                );
            }
        }
    }
}

/// The job's PodGroup, if it is in a Volcano queue.
pub fn pod_group(job: &ElasticJob, sized: &ElasticJob) -> Option<Value> {
    let queue = job.spec.queue.as_ref().filter(|queue| queue.scheduler == Scheduler::Volcano)?;
    Some(json!({
        "apiVersion": "scheduling.volcano.sh/v1beta1",
        "kind": "PodGroup",
        "metadata": {"name": object_name(job), "ownerReferences": [owner_reference(job)]},
        "spec": {"minMember": gang_size(job, sized), "queue": queue.name},
    }))
}

fn gang_size(job: &ElasticJob, sized: &ElasticJob) -> u32 {
    job.spec.replica_specs.keys().map(|pool| min_pods(job, sized, pool)).sum()
}
