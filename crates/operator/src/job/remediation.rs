//! Applies the remedies that need more than a new round: more memory for new pods, or keeping them off a node.
//!
//! The coordinator chooses the remedy for each fault.

use flexor_api::{AvoidedNode, ElasticJob};
use flexor_rendezvous::{Notice, Remedy};

use super::{
    incidents,
    node_avoidance::{self, NodeAvoidance},
    out_of_memory::{self, MemoryRollback},
    pod_set::PodSet,
    status::StatusRecorder,
};
use crate::pod::{PodProblem, PodView, Shortage};

#[derive(Debug, Default)]
pub struct Remediation {
    pub nodes: NodeAvoidance,
    memory_rollback: MemoryRollback,
}

impl Remediation {
    /// Records a notice and applies its remedy. Returns a node that every job must avoid.
    pub fn handle_notice(
        &self,
        recorder: &mut StatusRecorder,
        notice: Notice,
        job: &ElasticJob,
        pods: &[&PodView],
    ) -> Option<AvoidedNode> {
        let blamed = match &notice {
            Notice::Interrupted { cause, remedy, .. } | Notice::TaskIncident { cause, remedy, .. } => {
                pods.iter().find(|pod| Some(&pod.name) == cause.pod()).map(|pod| (pod, cause.reason(), *remedy))
            }
            _ => None,
        };
        incidents::record_notice(recorder, notice, blamed.and_then(|(pod, ..)| pod.details.node.clone()));
        let (pod, reason, remedy) = blamed?;
        match remedy {
            Remedy::MoreMemory => out_of_memory::raise_limit(recorder, job, pod),
            Remedy::AvoidNode => _ = self.nodes.blame(recorder, pod, reason),
            Remedy::BanNode => return self.nodes.blame(recorder, pod, reason),
            _ => {}
        }
        None
    }

    /// Undoes remedies that have expired or do not work. `problem` is the latest failure to create or keep a pod.
    pub fn review(
        &mut self,
        recorder: &mut StatusRecorder,
        job: &ElasticJob,
        pod_set: &PodSet<'_>,
        problem: Option<&PodProblem>,
    ) {
        node_avoidance::forgive_expired(recorder);
        let is_refused = problem.is_some_and(|problem| problem.shortage == Some(Shortage::Memory));
        self.memory_rollback.observe(recorder, job, is_refused || pod_set.lacks_memory());
    }
}
