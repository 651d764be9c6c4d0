//! The facts about a job that all parts of the coordinator read, and the questions that several of them ask.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use super::{account::Account, agent::Agent};
use crate::{
    Activity, Identity, Notice, PodName, PodPhase, PriorState, Progress, Roster, RosterEntry, Settings,
    restart_budget::RestartBudget, round_numbers::RoundNumbers, takeover::Takeover,
};

/// The most notes about flags that are kept of one agent, and that are shown for the job.
pub const MAX_NOTES: usize = 64;

#[derive(Debug)]
pub struct JobState {
    pub settings: Settings,
    /// `None` off Kubernetes, where any agent that connects is part of the job.
    pub roster: Option<Roster>,
    pub agents: BTreeMap<PodName, Agent>,
    pub rounds: RoundNumbers,
    pub restarts: RestartBudget,
    pub takeover: Takeover,
    pub account: Account,
    pub activity: Activity,
    /// How many agents have been added.
    arrivals: u32,
}

impl JobState {
    pub fn new(settings: Settings, roster: Roster, prior: PriorState, now: Instant) -> Self {
        Self {
            settings,
            agents: BTreeMap::new(),
            rounds: RoundNumbers::new(prior.round, prior.reserved),
            restarts: RestartBudget::new(prior.restarts),
            takeover: Takeover::new(&prior, &roster, now),
            roster: Some(roster),
            account: Account::new(prior.ledger),
            activity: Activity::Reconnecting,
            arrivals: 0,
        }
    }

    /// Adds an agent, in place of any earlier one in the same pod.
    pub fn add_agent(&mut self, mut identity: Identity, now: Instant) {
        identity.notes = identity.notes.iter().take(MAX_NOTES).cloned().collect();
        self.arrivals = self.arrivals.wrapping_add(1);
        self.agents.insert(identity.pod.clone(), Agent::new(identity, self.arrivals, now));
    }

    /// Notes that the running round has come as far as `progress`, and that its last step ended `at`.
    pub fn record_steps(&mut self, progress: &Progress, at: Instant) -> Option<Notice> {
        if self.account.has_earned_a_reset(progress) {
            self.restarts.reset();
        }
        self.account.record_steps(progress, at)
    }

    pub fn is_halted(&self) -> bool {
        self.roster.as_ref().is_some_and(|roster| roster.halted)
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.activity, Activity::Failed(..))
    }

    pub fn max_restarts(&self) -> u32 {
        RestartBudget::limit(&self.settings, self.agents.values().filter_map(|agent| agent.identity.flags.max_restarts))
    }

    pub fn notes(&self) -> BTreeSet<String> {
        let notes = BTreeSet::from_iter(self.agents.values().flat_map(|agent| &agent.identity.notes));
        notes.into_iter().take(MAX_NOTES).cloned().collect()
    }

    /// Whether a pod that was running when this coordinator took over is still listed, and has never connected.
    pub fn expects_more_pods(&self) -> bool {
        self.roster.as_ref().is_some_and(|roster| self.takeover.expects_more_pods(roster, &self.agents))
    }

    /// Whether this very agent has connected before.
    pub fn knows(&self, identity: &Identity) -> bool {
        self.agents.get(&identity.pod).is_some_and(|known| known.identity.instance == identity.instance)
    }

    pub fn is_responsive(&self, agent: &Agent, now: Instant) -> bool {
        agent.liveness.is_responsive(&self.settings, now)
    }

    pub fn has_a_responsive_agent(&self, now: Instant) -> bool {
        self.agents.values().any(|agent| self.is_responsive(agent, now))
    }

    /// Whether the job has finished the call of torchrun that started `agent`.
    pub fn has_finished(&self, agent: &Agent) -> bool {
        agent.identity.launch < self.account.ledger.finished_launches
    }

    /// Whether `agent` stays for further rounds: it is not leaving, dismissed or finished.
    pub fn stays(&self, agent: &Agent) -> bool {
        !agent.report.leaving && !agent.is_dismissed() && !self.has_finished(agent)
    }

    /// Whether `agent` could start workers this instant.
    pub fn is_ready(&self, agent: &Agent, now: Instant) -> bool {
        agent.report.offer.is_some() && self.is_responsive(agent, now) && self.stays(agent)
    }

    pub fn roster_entry(&self, pod: &PodName) -> Option<&RosterEntry> {
        self.roster.as_ref()?.pods.get(pod)
    }

    /// The pool and index of a pod. `None` unless its owner lets it train.
    pub fn pool_and_index(&self, pod: &PodName, agent: &Agent) -> Option<(usize, u32)> {
        let Some(roster) = &self.roster else { return Some((0, agent.arrival)) };
        let entry = roster.pods.get(pod).filter(|entry| entry.pool < roster.pools.len() && !roster.halted)?;
        let may_train = matches!(entry.phase, PodPhase::Pending | PodPhase::Stuck | PodPhase::Started);
        may_train.then_some((entry.pool, entry.index))
    }

    /// Whether its owner will delete `pod` once it may.
    pub fn is_retiring(&self, pod: &PodName) -> bool {
        self.roster.as_ref().is_some_and(|roster| roster.is_retiring(pod))
    }

    /// Whether `pod` is to make way for pods of a newer spec.
    pub fn is_superseded(&self, pod: &PodName) -> bool {
        self.roster.as_ref().is_some_and(|roster| roster.phase(pod) == PodPhase::Superseded)
    }

    /// The pods of the latest round that have a keeper.
    pub fn latest_keepers(&self) -> impl Iterator<Item = (&PodName, &Agent)> {
        self.agents.iter().filter(|(_, agent)| agent.was_in(self.rounds.latest()) && agent.keeper().is_some())
    }
}
