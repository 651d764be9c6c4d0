//! When pods are replaced, the new ones are their *successors*: they take the snapshots that storage cannot.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use super::{agent::Agent, job_state::JobState, snapshots::MAX_PEERS};
use crate::PodName;

/// What the last pass found.
#[derive(Debug, Default)]
pub struct Successors {
    /// The keepers of the pods that stay, in the order in which a round would seat them.
    keepers: Arc<[SocketAddr]>,
    /// Whether any pod of the latest round stays.
    has_survivors: bool,
}

impl Successors {
    pub fn find(job: &JobState, now: Instant) -> Self {
        if !job.agents.iter().any(|(pod, agent)| agent.keeper().is_some() && job.is_retiring(pod)) {
            return Self::default();
        }
        let stays = |agent: &Agent| job.stays(agent) && job.is_responsive(agent, now);
        let successor =
            |(pod, agent): (&PodName, &Agent)| Some((job.pool_and_index(pod, agent)?, agent.report.successor?));
        let mut successors = Vec::from_iter(job.agents.iter().filter(|(_, agent)| stays(agent)).filter_map(successor));
        successors.sort();
        Self {
            keepers: successors.into_iter().map(|(_, keeper)| keeper).take(MAX_PEERS).collect(),
            has_survivors: job.latest_keepers().any(|(pod, agent)| stays(agent) && !job.is_retiring(pod)),
        }
    }

    /// `None` unless `pod` is being replaced. In a shrink, the keepers of its round already know who stays.
    pub fn of(&self, job: &JobState, pod: &PodName) -> Option<&Arc<[SocketAddr]>> {
        let is_replaced = job.is_superseded(pod) || (job.is_retiring(pod) && !self.has_survivors);
        is_replaced.then_some(&self.keepers)
    }
}

/// See [`View::needs_successors`](crate::View::needs_successors).
pub fn are_needed(job: &JobState) -> bool {
    let has_no_storage = |agent: &Agent| agent.report.checkpoints.as_ref().is_some_and(|it| it.has_no_storage);
    job.agents.values().any(|agent| agent.liveness.is_connected() && has_no_storage(agent))
}
