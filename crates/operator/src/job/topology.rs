//! `topologyKey`: the node label that a job's ranks are ordered by.

use std::{collections::HashMap, sync::Arc};

use crate::pod::PodView;

/// What is known of the label that a job's `topologyKey` names.
#[derive(Clone, Debug)]
pub enum Topology {
    /// The label's value on each node that has been looked up.
    Values(Arc<HashMap<String, Option<String>>>),
    /// The API server refuses to list the nodes, for this reason.
    Refused(String),
}

impl Default for Topology {
    fn default() -> Self {
        Self::Values(Arc::default())
    }
}

impl Topology {
    /// The label's value on the node of `pod`.
    pub(super) fn of(&self, pod: &PodView) -> Option<Arc<str>> {
        let Self::Values(values) = self else { return None };
        values.get(pod.details.node.as_ref()?)?.as_deref().map(Arc::from)
    }
}
