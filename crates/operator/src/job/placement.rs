//! What a job knows of nodes, and what faults change about its new pods: where they go, and the memory that they get.

use std::{collections::HashMap, sync::Arc, time::Duration};

use flexor_api::{AvoidedNode, Chooser, ElasticJob, ElasticJobStatus, quantity};
use jiff::Timestamp;

use crate::pod::PodView;

/// With no `resourceLimits`, a pod may get this many times the memory of its template.
const DEFAULT_GROWTH: u64 = 4;

/// What a job is told of the cluster's nodes.
#[derive(Clone, Debug, Default)]
pub struct Surroundings {
    /// The nodes that have failed a health check, in any job.
    pub banned: Vec<AvoidedNode>,
    /// The most nodes that a pod may avoid.
    pub most_avoided: usize,
    /// How long a node is avoided.
    pub forgive_after: Duration,
}

/// What is known of the label that a job's `topologyKey` names.
#[derive(Clone, Debug)]
pub enum Topology {
    /// Its value on each node that has been looked at.
    Values(Arc<HashMap<String, Option<String>>>),
    /// Nothing, for this reason.
    Refused(String),
}

impl Default for Topology {
    fn default() -> Self {
        Self::Values(Arc::default())
    }
}

impl Topology {
    pub(super) fn of(&self, pod: &PodView) -> Option<Arc<str>> {
        let Self::Values(values) = self else { return None };
        values.get(pod.details.node.as_ref()?)?.as_deref().map(Arc::from)
    }
}

impl Surroundings {
    /// The nodes that a job's new pods avoid: those that it blames itself and then the banned, the latest first.
    pub fn avoided(&self, status: &ElasticJobStatus, now: Timestamp) -> Vec<String> {
        let mut banned = Vec::from_iter(&self.banned);
        banned.sort_by_key(|node| node.until.0);
        let mut names = Vec::new();
        for node in banned.into_iter().chain(&status.avoided_nodes).rev().filter(|node| node.until.0 > now) {
            if names.len() < self.most_avoided && !names.contains(&node.name) {
                names.push(node.name.clone());
            }
        }
        names
    }
}

/// The nodes of the pods whose replacements must be elsewhere.
pub fn shunned(status: &ElasticJobStatus, pods: &[PodView]) -> impl Iterator<Item = String> {
    let leaving = status.leaving_pods.iter().filter(|leaving| leaving.shuns_its_node);
    leaving.filter_map(|leaving| pods.iter().find(|pod| pod.name.as_str() == leaving.name)?.details.node.clone())
}

/// The memory limit of a new pod of `pool`, if that is above its template's.
pub fn raised_memory(job: &ElasticJob, status: &ElasticJobStatus, pool: &str) -> Option<u64> {
    let raised = status.raised_memory.get(pool)?.mebibytes.saturating_mul(1 << 20).min(ceiling(job, status, pool)?);
    (raised > job.spec.replica_specs.get(pool)?.template.memory()?).then_some(raised)
}

/// The limit in MiB that would cure `pod` of running out of memory, if the job allows any more than it has.
pub fn more_memory(job: &ElasticJob, status: &ElasticJobStatus, pod: &PodView) -> Option<u64> {
    let (has, settled) = (pod.details.memory?, status.raised_memory.get(&pod.pool).filter(|raised| raised.is_final));
    let more = has.saturating_mul(2).min(ceiling(job, status, &pod.pool)?) >> 20;
    Some(settled.map_or(more, |raised| raised.mebibytes.min(more))).filter(|more| more << 20 > has)
}

/// Whether `pod` has more memory than a new one would get.
pub fn is_oversized(job: &ElasticJob, status: &ElasticJobStatus, pod: &PodView) -> bool {
    let template = job.spec.replica_specs.get(&pod.pool).and_then(|pool| pool.template.memory());
    status.raised_memory.contains_key(&pod.pool)
        && pod.details.memory > raised_memory(job, status, &pod.pool).or(template)
}

fn ceiling(job: &ElasticJob, status: &ElasticJobStatus, name: &str) -> Option<u64> {
    let pool = job.spec.replica_specs.get(name)?;
    let Some(total) = job.spec.resource_limits.as_ref().and_then(|limits| limits.memory.as_deref()) else {
        return Some(pool.template.memory()?.saturating_mul(DEFAULT_GROWTH));
    };
    let others = job.spec.replica_specs.iter().filter(|(other, _)| *other != name).map(|(other, pool)| {
        let raised = status.raised_memory.get(other).map(|raised| raised.mebibytes.saturating_mul(1 << 20));
        pool.template.memory().max(raised).unwrap_or(0).saturating_mul(pool.pods().into())
    });
    // The brain shrinks an all-reduce job whose pods have grown.
    let by_the_brain =
        status.sizing.get(name).filter(|sizing| sizing.chosen_by == Chooser::Brain && !job.spec.has_servers());
    let least = by_the_brain.map(|sizing| sizing.seen.min_replicas.unwrap_or(sizing.seen.replicas));
    let pods = least.unwrap_or(pool.replicas) + pool.spares.unwrap_or(0);
    others.fold(quantity::bytes(&total.into())?, u64::saturating_sub).checked_div(pods.into())
}
