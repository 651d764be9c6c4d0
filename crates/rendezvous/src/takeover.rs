//! How a new coordinator takes a job over from an earlier one, whose pods may still be training.

use std::{collections::BTreeMap, time::Instant};

use flexor_api::{ElasticJobStatus, RoundTotals};

use crate::{PodName, Roster, Round};

/// What an earlier coordinator of the same job left in its status.
#[derive(Clone, Debug, Default)]
pub struct PriorState {
    pub(crate) round: Round,
    pub(crate) reserved: Round,
    pub(crate) restarts: u32,
    pub(crate) ledger: RoundTotals,
}

/// The pods that were running when this coordinator was created, and the wait for them to reconnect.
#[derive(Debug)]
pub struct Takeover {
    pods: Vec<PodName>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// Status shows no earlier coordinator. Off Kubernetes there is no status, so there may have been one all the same.
    NoPredecessor,
    Waiting {
        since: Instant,
    },
    Finished,
}

impl From<&ElasticJobStatus> for PriorState {
    fn from(status: &ElasticJobStatus) -> Self {
        Self {
            round: Round(status.round),
            reserved: Round(status.reserved_rounds),
            restarts: status.restarts,
            ledger: status.ledger.clone(),
        }
    }
}

impl Takeover {
    pub fn new(prior: &PriorState, roster: &Roster, now: Instant) -> Self {
        let state = if prior.reserved > Round(0) { State::Waiting { since: now } } else { State::NoPredecessor };
        Self { pods: roster.running(), state }
    }

    /// When it began, while it is under way.
    pub fn waiting_since(&self) -> Option<Instant> {
        if let State::Waiting { since } = self.state { Some(since) } else { None }
    }

    pub fn is_finished(&self) -> bool {
        self.state == State::Finished
    }

    /// From now on, work that an agent brings from an earlier coordinator is stopped, and not adopted.
    pub fn finish(&mut self) {
        self.state = State::Finished;
    }

    /// How many pods were running.
    pub fn pod_count(&self) -> usize {
        self.pods.len()
    }

    /// The pods that were running, and are not among the `agents` that have connected.
    pub fn missing_pods<Agent>(&self, agents: &BTreeMap<PodName, Agent>) -> impl Iterator<Item = &PodName> {
        self.pods.iter().filter(|pod| !agents.contains_key(pod))
    }

    /// Whether one of the missing pods is still on the roster, and so may yet connect.
    pub fn expects_more_pods<Agent>(&self, roster: &Roster, agents: &BTreeMap<PodName, Agent>) -> bool {
        self.missing_pods(agents).any(|pod| roster.pods.contains_key(pod))
    }
}
