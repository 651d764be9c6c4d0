//! Which nodes a job's new pods stay off: those that it blames for a fault, and those that are banned for all jobs.

use std::{collections::BTreeSet, time::Duration};

use flexor_api::{AvoidedNode, ElasticJobStatus};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{pass::Pass, status::StatusRecorder};
use crate::pod::PodView;

const MAX_BLAMED_NODES: usize = 100;

/// The cluster's bad nodes, and the limits on avoiding nodes.
#[derive(Clone, Debug, Default)]
pub struct NodeAvoidance {
    /// The nodes that have failed a health check, in any job.
    pub banned: Vec<AvoidedNode>,
    /// The most blamed or banned nodes that a pod may avoid.
    pub max_avoided: usize,
    /// How long a node is avoided.
    pub forgive_after: Duration,
}

impl NodeAvoidance {
    /// The nodes that new pods avoid. Under the limit, blamed nodes come before banned ones, and newer first.
    ///
    /// The nodes that a ScalePlan moves pods away from are added, and do not count against the limit.
    pub(super) fn avoided(&self, status: &ElasticJobStatus, pass: &Pass<'_>) -> Vec<String> {
        let mut banned = Vec::from_iter(&self.banned);
        banned.sort_by_key(|node| node.until.0);
        let mut names = Vec::new();
        for node in banned.into_iter().chain(&status.avoided_nodes).rev().filter(|node| node.until.0 > pass.now.wall) {
            if names.len() < self.max_avoided && !names.contains(&node.name) {
                names.push(node.name.clone());
            }
        }
        let node_of = |name: &str| pass.pods.iter().find(|pod| pod.name.as_str() == name)?.details.node.clone();
        let moving = status.leaving_pods.iter().filter(|leaving| leaving.needs_another_node);
        names.extend(BTreeSet::from_iter(moving.filter_map(|leaving| node_of(&leaving.name))));
        names
    }

    /// Has this job avoid the node of `pod`, and returns that node.
    pub(super) fn blame(&self, recorder: &mut StatusRecorder, pod: &PodView, reason: &str) -> Option<AvoidedNode> {
        let until = Time(recorder.now.wall.checked_add(self.forgive_after).ok()?);
        let node = AvoidedNode { name: pod.details.node.clone()?, reason: reason.into(), until };
        let nodes = &mut recorder.status.avoided_nodes;
        nodes.retain(|known| known.name != node.name);
        nodes.push(node.clone());
        nodes.drain(..nodes.len().saturating_sub(MAX_BLAMED_NODES));
        recorder.warn("NodeBlamed", format!("node {} is blamed until {:.0}", node.name, node.until.0));
        Some(node)
    }
}

pub fn forgive_expired(recorder: &mut StatusRecorder) {
    recorder.status.avoided_nodes.retain(|node| node.until.0 > recorder.now.wall);
}
