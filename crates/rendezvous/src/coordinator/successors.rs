//! When pods are replaced, the new ones are their *successors*: they take the snapshots that storage cannot.

use std::{net::SocketAddr, sync::Arc, time::Instant};

use super::{Agent, Coordinator, snapshots::MOST_PEERS};
use crate::{PodName, PodPhase};

/// What the last pass found.
#[derive(Debug, Default)]
pub struct Succession {
    /// The keepers of the pods that stay, in the order in which a round would seat them.
    successors: Arc<[SocketAddr]>,
    /// Whether any pod of the latest round stays.
    has_survivors: bool,
}

impl Coordinator {
    pub(super) fn find_the_successors(&self, now: Instant) -> Succession {
        if !self.agents.iter().any(|(pod, agent)| agent.keeper().is_some() && self.is_unwanted(pod)) {
            return Succession::default();
        }
        let is_fit = |agent: &Agent| self.is_wanted(agent) && agent.is_heard(&self.settings, now);
        let successor =
            |(pod, agent): (&PodName, &Agent)| Some((self.place_on_roster(pod, agent)?, agent.report.successor?));
        let mut successors =
            Vec::from_iter(self.agents.iter().filter(|(_, agent)| is_fit(agent)).filter_map(successor));
        successors.sort();
        Succession {
            successors: successors.into_iter().map(|(_, keeper)| keeper).take(MOST_PEERS).collect(),
            has_survivors: self.latest_holders().any(|(pod, agent)| is_fit(agent) && !self.is_unwanted(pod)),
        }
    }

    /// `None` unless `pod` is being replaced. In a shrink, the keepers of its round know who stays.
    pub(super) fn successors_for(&self, pod: &PodName) -> Option<Arc<[SocketAddr]>> {
        let Succession { successors, has_survivors } = &self.custody.succession;
        let is_replaced = self.is_superseded(pod) || (self.is_unwanted(pod) && !has_survivors);
        (is_replaced && self.retires(pod)).then(|| successors.clone())
    }

    /// See [`View::needs_successors`](crate::View::needs_successors).
    pub(super) fn needs_successors(&self) -> bool {
        let has_no_storage = |agent: &Agent| agent.report.checkpoints.as_ref().is_some_and(|it| it.has_no_storage);
        self.agents.values().any(|agent| agent.connected && has_no_storage(agent))
    }

    /// Whether its owner will delete `pod` once it may.
    pub(super) fn is_unwanted(&self, pod: &PodName) -> bool {
        self.roster.as_ref().is_some_and(|it| matches!(it.standing(pod), PodPhase::Retiring | PodPhase::Superseded))
    }

    pub(super) fn is_superseded(&self, pod: &PodName) -> bool {
        self.roster.as_ref().is_some_and(|roster| roster.standing(pod) == PodPhase::Superseded)
    }
}
