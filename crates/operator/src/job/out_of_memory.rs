//! Raises a pool's memory limit after an OOM kill, and lowers it again if the larger pods fit nowhere.

use std::time::{Duration, Instant};

use flexor_api::{ElasticJob, ElasticJobStatus, RaisedMemory, SizeSource, quantity};

use super::status::StatusRecorder;
use crate::pod::PodView;

/// Without `resourceLimits.memory`, a pod may get at most this many times the memory in its template.
const DEFAULT_GROWTH: u64 = 4;
/// How long larger pods may fail to fit before the raise is undone. A cluster autoscaler may be adding a node.
const ROLLBACK_AFTER: Duration = Duration::from_secs(300);

/// Undoes a raise whose pods the scheduler or the API server keeps refusing.
#[derive(Debug, Default)]
pub struct MemoryRollback {
    blocked_since: Option<Instant>,
}

impl MemoryRollback {
    /// `lacks_memory` is whether a pod is now refused or unschedulable because of its memory.
    pub fn observe(&mut self, recorder: &mut StatusRecorder, job: &ElasticJob, lacks_memory: bool) {
        let now = recorder.now.instant;
        let is_blocked = lacks_memory && !recorder.status.raised_memory.is_empty();
        self.blocked_since = self.blocked_since.or(Some(now)).filter(|_| is_blocked);
        if self.blocked_since.take_if(|since| now >= *since + ROLLBACK_AFTER).is_some() {
            lower_limits(recorder, job);
        }
    }
}

/// Gives new pods in the pool of `pod` more memory than it had, if the job allows that.
pub fn raise_limit(recorder: &mut StatusRecorder, job: &ElasticJob, pod: &PodView) {
    let Some(mebibytes) = next_limit(job, &recorder.status, pod) else { return };
    if recorder.status.raised_memory.get(&pod.pool).is_none_or(|raised| raised.mebibytes < mebibytes) {
        recorder.status.raised_memory.insert(pod.pool.clone(), RaisedMemory { mebibytes, is_final: false });
        recorder.inform("MemoryRaised", format!("new pods of pool {} get {mebibytes} MiB", pod.pool));
    }
}

/// The limit in MiB for the replacement of `pod`, should it run out of memory: up to twice its own.
/// `None` if the job allows no more than it has.
pub fn next_limit(job: &ElasticJob, status: &ElasticJobStatus, pod: &PodView) -> Option<u64> {
    let current = pod.details.memory?;
    let doubled = current.saturating_mul(2).min(ceiling(job, status, &pod.pool)?) >> 20;
    let rolled_back = status.raised_memory.get(&pod.pool).filter(|raised| raised.is_final);
    Some(rolled_back.map_or(doubled, |raised| raised.mebibytes.min(doubled))).filter(|next| next << 20 > current)
}

/// The memory limit in bytes of a new pod of `pool`, if that is above its template's.
pub fn raised_memory(job: &ElasticJob, status: &ElasticJobStatus, pool: &str) -> Option<u64> {
    let raised = status.raised_memory.get(pool)?.mebibytes.saturating_mul(1 << 20).min(ceiling(job, status, pool)?);
    (raised > job.spec.replica_specs.get(pool)?.template.memory()?).then_some(raised)
}

/// Whether `pod` has more memory than a new one would get.
pub fn is_oversized(job: &ElasticJob, status: &ElasticJobStatus, pod: &PodView) -> bool {
    let template = job.spec.replica_specs.get(&pod.pool).and_then(|pool| pool.template.memory());
    status.raised_memory.contains_key(&pod.pool)
        && pod.details.memory > raised_memory(job, status, &pod.pool).or(template)
}

/// Undoes the last raise of each pool, and allows no further one.
fn lower_limits(recorder: &mut StatusRecorder, job: &ElasticJob) {
    for (name, pool) in &job.spec.replica_specs {
        let Some(raised) = raised_memory(job, &recorder.status, name) else { continue };
        let mebibytes = (raised / 2).max(pool.template.memory().unwrap_or(0)) >> 20;
        recorder.status.raised_memory.insert(name.clone(), RaisedMemory { mebibytes, is_final: true });
        let why = format!(
            "the cluster has no place for pods of {} MiB, so pool {name} goes back to {mebibytes}",
            raised >> 20
        );
        recorder.warn("MemoryLowered", why);
    }
}

/// The highest limit in bytes that a pod of the pool `name` may get.
fn ceiling(job: &ElasticJob, status: &ElasticJobStatus, name: &str) -> Option<u64> {
    let pool = job.spec.replica_specs.get(name)?;
    let Some(total) = job.spec.resource_limits.as_ref().and_then(|limits| limits.memory.as_deref()) else {
        return Some(pool.template.memory()?.saturating_mul(DEFAULT_GROWTH));
    };
    let others = job.spec.replica_specs.iter().filter(|(other, _)| *other != name).map(|(other, pool)| {
        let raised = status.raised_memory.get(other).map(|raised| raised.mebibytes.saturating_mul(1 << 20));
        pool.template.memory().max(raised).unwrap_or(0).saturating_mul(pool.pods().into())
    });
    // The brain can shrink an all-reduce job to pay for larger pods, so only the pool's minimum counts then.
    let by_the_brain = status
        .sizing
        .get(name)
        .filter(|sizing| sizing.chosen_by == SizeSource::Brain && !job.spec.is_parameter_server_job());
    let minimum = by_the_brain.map(|sizing| sizing.seen.min_replicas.unwrap_or(sizing.seen.replicas));
    let pods = minimum.unwrap_or(pool.replicas) + pool.spares.unwrap_or(0);
    others.fold(quantity::bytes(&total.into())?, u64::saturating_sub).checked_div(pods.into())
}
