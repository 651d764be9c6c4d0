//! The owner's part of each remedy, and what status keeps of the pods that faults have taken.

use std::time::{Duration, Instant};

use flexor_api::{AvoidedNode, ElasticJob, FormerPod, MAX_FORMER_PODS, RaisedMemory};
use flexor_rendezvous::{Notice, Remedy};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    Surroundings,
    fleet::Fleet,
    placement::{more_memory, raised_memory},
    status::Recorder,
};
use crate::pod::{PodView, Trouble};

const MOST_AVOIDED_NODES: usize = 100;
/// How long a pod with raised memory may find no place. An autoscaler may be making one.
const ROOM_WAIT: Duration = Duration::from_secs(300);

/// Since when pods with raised memory have been refused or unschedulable for it.
#[derive(Debug, Default)]
pub struct Squeeze(Option<Instant>);

impl Squeeze {
    /// Lowers the memory again once that has lasted. `setback` is the latest failure to make or keep a pod.
    pub fn watch(
        &mut self,
        recorder: &mut Recorder<'_>,
        job: &ElasticJob,
        fleet: &Fleet<'_>,
        setback: Option<&Trouble>,
    ) {
        let is_refused = setback.is_some_and(|it| it.reason != "PodsFailing" && it.message.contains("memory"));
        let is_cramped = !recorder.status.raised_memory.is_empty() && (is_refused || fleet.lacks_memory());
        let now = recorder.now.instant;
        self.0 = self.0.or(Some(now)).filter(|_| is_cramped);
        if self.0.take_if(|since| now >= *since + ROOM_WAIT).is_some() {
            lower_memory(recorder, job);
        }
    }
}

/// Records a notice and follows it up. Returns a node that every job is to avoid.
pub fn follow_up(
    recorder: &mut Recorder<'_>,
    notice: Notice,
    job: &ElasticJob,
    pods: &[&PodView],
    surroundings: &Surroundings,
) -> Option<AvoidedNode> {
    let blamed = match &notice {
        Notice::Interrupted { cause, remedy, .. } | Notice::Happened { cause, remedy, .. } => {
            pods.iter().find(|pod| Some(&pod.name) == cause.pod()).map(|pod| (pod, cause.reason(), *remedy))
        }
        _ => None,
    };
    recorder.record_notice(notice, blamed.and_then(|(pod, ..)| pod.details.node.clone()));
    let (pod, reason, remedy) = blamed?;
    match remedy {
        Remedy::MoreMemory => {
            let more = more_memory(job, recorder.status, pod)?;
            if recorder.status.raised_memory.get(&pod.pool).is_none_or(|raised| raised.mebibytes < more) {
                recorder
                    .status
                    .raised_memory
                    .insert(pod.pool.clone(), RaisedMemory { mebibytes: more, is_final: false });
                recorder.event(false, "MemoryRaised", format!("new pods of pool {} get {more} MiB", pod.pool));
            }
            None
        }
        Remedy::AvoidNode | Remedy::BanNode => {
            let until = Time(recorder.now.wall.checked_add(surroundings.forgive_after).ok()?);
            let node = AvoidedNode { name: pod.details.node.clone()?, reason: reason.into(), until };
            let nodes = &mut recorder.status.avoided_nodes;
            nodes.retain(|known| known.name != node.name);
            nodes.push(node.clone());
            nodes.drain(..nodes.len().saturating_sub(MOST_AVOIDED_NODES));
            recorder.event(true, "NodeBlamed", format!("node {} is blamed until {:.0}", node.name, node.until.0));
            (remedy == Remedy::BanNode).then_some(node)
        }
        _ => None,
    }
}

/// Takes back the last raise of each pool, since a pod that has no place cures nothing.
fn lower_memory(recorder: &mut Recorder<'_>, job: &ElasticJob) {
    for (name, pool) in &job.spec.replica_specs {
        let Some(raised) = raised_memory(job, recorder.status, name) else { continue };
        let mebibytes = (raised / 2).max(pool.template.memory().unwrap_or(0)) >> 20;
        recorder.status.raised_memory.insert(name.clone(), RaisedMemory { mebibytes, is_final: true });
        let why = format!(
            "the cluster has no place for pods of {} MiB, so pool {name} goes back to {mebibytes}",
            raised >> 20
        );
        recorder.event(true, "MemoryLowered", why);
    }
}

/// Takes in what Kubernetes says of pods that have ended, which may come after their incident.
pub fn record_ends(recorder: &mut Recorder<'_>, pods: &[&PodView]) {
    let now = recorder.now.wall;
    recorder.status.avoided_nodes.retain(|node| node.until.0 > now);
    for pod in pods {
        let Some(Trouble { reason, message }) = &pod.details.disruption else { continue };
        let mut incidents = recorder.status.incidents.iter_mut();
        if let Some(it) = incidents.find(|it| it.reason == "PodLeft" && it.pod.as_deref() == Some(pod.name.as_str())) {
            let message = format!("pod {} was {}: {message}", pod.name, reason.to_lowercase());
            (it.reason, it.message) = ((*reason).into(), message.clone());
            recorder.event(true, reason, message);
        }
    }

    let former = &mut recorder.status.former_pods;
    former.extend(pods.iter().filter_map(|pod| {
        let ((time, last_lines), node) = pod.details.last_words.clone().zip(pod.details.node.clone())?;
        Some(FormerPod { name: pod.name.to_string(), node, time: Time(time), last_lines })
    }));
    former.sort_by(|one, other| (one.time.0, &one.name).cmp(&(other.time.0, &other.name)));
    former.dedup_by(|one, other| one.name == other.name);
    former.drain(..former.len().saturating_sub(MAX_FORMER_PODS));
}
