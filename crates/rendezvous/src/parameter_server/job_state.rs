//! The facts about a job that all parts of the coordinator share, and the questions that several of them ask.

use std::{collections::VecDeque, time::Instant};

use flexor_api::Role;

use super::{agent::Agent, tasks::Tasks};
use crate::{
    Activity, Cause, MAX_TASKS, Notice, PodName, PodPhase, PoolSize, PriorState, Remedy, Report, Roster, Round,
    Settings, TaskCounts, TaskId, restart_budget::RestartBudget, round_numbers::RoundNumbers, takeover::Takeover,
};

#[derive(Debug)]
pub struct JobState {
    pub settings: Settings,
    pub roster: Roster,
    pub tasks: Tasks,
    /// The sizes of the running round, or of the one that is being prepared.
    pub sizes: TaskCounts,
    pub rounds: RoundNumbers,
    pub restarts: RestartBudget,
    pub takeover: Takeover,
    /// How many shards have been finished, if the job has a queue of them.
    pub finished_shards: Option<u64>,
    /// When that count last rose.
    pub last_shard_at: Option<Instant>,
    pub activity: Activity,
    /// The notices that the owner has not taken yet.
    pub notices: VecDeque<Notice>,
}

impl JobState {
    pub fn new(settings: Settings, roster: Roster, prior: PriorState, now: Instant) -> Self {
        Self {
            settings,
            takeover: Takeover::new(&prior, &roster, now),
            roster,
            tasks: Tasks::default(),
            sizes: TaskCounts::default(),
            rounds: RoundNumbers::new(prior.round, prior.reserved),
            restarts: RestartBudget::new(prior.restarts),
            finished_shards: None,
            last_shard_at: None,
            activity: Activity::Reconnecting,
            notices: VecDeque::new(),
        }
    }

    /// Records an agent's report. The chief's also has the count of finished shards.
    pub fn record_report(&mut self, pod: &PodName, report: Report, now: Instant) {
        let is_chief = self.tasks.is_chief(pod);
        let Some(agent) = self.tasks.agents.get_mut(pod) else { return };
        agent.record(report, now);
        if is_chief && let Some(shards) = agent.task_report().and_then(|report| report.shards) {
            if Some(shards) > self.finished_shards {
                self.last_shard_at = Some(now);
            }
            self.finished_shards = Some(shards);
        }
    }

    /// Tells the owner of an incident or a resize. Any remedy but [`Remedy::Resume`] must go through `Recovery`.
    pub fn notify(&mut self, cause: Cause, remedy: Remedy) {
        self.notices.push_back(Notice::TaskIncident { round: self.rounds.latest(), cause, remedy });
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.activity, Activity::Trained | Activity::Failed(..))
    }

    /// The agents of such a job have no launcher, and so no flags.
    pub fn max_restarts(&self) -> u32 {
        RestartBudget::limit(&self.settings, [])
    }

    /// All the seats of the round, whether a pod is in them or not.
    pub fn task_ids(&self) -> impl Iterator<Item = TaskId> {
        Role::ALL.into_iter().flat_map(|role| (0..self.size(role)).map(move |index| TaskId { role, index }))
    }

    pub fn vacant_seats(&self) -> Vec<TaskId> {
        self.task_ids().filter(|id| !self.tasks.seats.contains_key(id)).collect()
    }

    /// How many seats of `role` the round has.
    pub fn size(&self, role: Role) -> u32 {
        match role {
            Role::Ps => self.sizes.servers.min(MAX_TASKS),
            Role::Worker => self.sizes.workers.min(MAX_TASKS),
            Role::Evaluator => self.wanted(role),
            Role::Chief => 1,
        }
    }

    /// The fewest of `role` that a round starts with. By default servers are never fewer than they have been.
    pub fn minimum(&self, role: Role) -> u32 {
        let by_default = match role {
            Role::Ps if self.rounds.latest() == Round(0) || self.sizes.servers == 0 => self.wanted(role),
            Role::Ps => self.sizes.servers,
            Role::Worker | Role::Chief => 1,
            Role::Evaluator => return 0,
        };
        self.pool(role).and_then(|(_, pool)| pool.min_replicas).unwrap_or(by_default).min(self.wanted(role)).max(1)
    }

    /// How many of `role` the owner wants.
    pub fn wanted(&self, role: Role) -> u32 {
        self.pool(role).map_or(0, |(_, pool)| pool.replicas.min(MAX_TASKS))
    }

    /// How many of `role` a round could have now.
    pub fn available(&self, role: Role) -> u32 {
        self.wanted(role).min(self.staying_pods(role).count() as u32)
    }

    /// Whether pods of `role` are missing that may yet come.
    pub fn are_more_coming(&self, role: Role) -> bool {
        let stuck = self.listed_pods(role).filter(|pod| self.roster.phase(pod) == PodPhase::Stuck);
        self.available(role) + (stuck.count() as u32) < self.wanted(role)
    }

    pub fn staying_pods(&self, role: Role) -> impl Iterator<Item = &PodName> {
        self.listed_pods(role).filter(|pod| self.stays(pod))
    }

    /// Whether `pod` has connected, and is neither lost nor on its way out.
    pub fn stays(&self, pod: &PodName) -> bool {
        let stays = |agent: &Agent| !agent.liveness.is_lost() && !agent.is_leaving && agent.dismissal.is_none();
        matches!(self.roster.phase(pod), PodPhase::Pending | PodPhase::Started)
            && self.tasks.agents.get(pod).is_some_and(stays)
    }

    fn listed_pods(&self, role: Role) -> impl Iterator<Item = &PodName> {
        let pool = self.pool(role).map(|(index, _)| index);
        self.roster.pods.iter().filter(move |(_, entry)| Some(entry.pool) == pool).map(|(pod, _)| pod)
    }

    fn pool(&self, role: Role) -> Option<(usize, &PoolSize)> {
        self.roster.pools.iter().enumerate().find(|(_, pool)| pool.name == role.pool())
    }
}
