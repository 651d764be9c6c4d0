//! When the next round starts, and which pods could be in it.

use std::time::Instant;

use super::{
    Agent, Coordinator,
    health::Health,
    membership::{Bounds, Candidate, Precedence, choose},
    round::{Current, Seat},
};
use crate::{
    Activity, Assignment, Coordinate, MAX_PODS, Notice, ONLY_POOL, PodName, PodPhase, Rank, Roster, Round, clock::Clock,
};

impl Coordinator {
    pub(super) fn try_to_start(&mut self, clock: &mut Clock) -> Result<(), Activity> {
        if self.may_have_an_unseen_round(clock) {
            return Err(Activity::Reconnecting);
        }
        if self.account.ledger.finished_launches > 0 && self.agents.values().all(|agent| self.is_behind(agent)) {
            return Err(Activity::Trained);
        }
        // A pod that is dismissed may hold the only copy of its part of a snapshot, until it has left.
        let is_awaited = |agent: &Agent| {
            let has_business =
                agent.health == Health::Suspect || (agent.is_dismissed() && agent.report.checkpoints.is_some());
            has_business && agent.is_heard(&self.settings, clock.now)
        };
        if self.agents.iter().any(|(pod, agent)| is_awaited(agent) && self.place_on_roster(pod, agent).is_some()) {
            return Err(Activity::Gathering);
        }
        if self.awaits_a_hand_over(clock.now) {
            return Err(Activity::Gathering);
        }
        let resume_at = self.history.resume_at().filter(|_| self.settings.max_repeats.is_some());
        if resume_at.max(self.history.free_restart_at()).is_some_and(|at| !clock.reached(at)) {
            return Err(Activity::BackingOff);
        }
        let bounds = self.bounds();
        let chosen = match self.rulings.bar_rounds() {
            true => Err(Activity::StrategyRefused),
            false => choose(self.candidates(None, clock.now), &bounds).map_err(Activity::Waiting),
        };
        let chosen = chosen.map_err(|waiting| {
            self.gathering_since = None;
            // A job that has trained waits for its user to mend the strategy. One that never has is refused.
            let have_all_called = self.agents.len() as u32 >= bounds.pools.iter().map(|(_, it)| it.start()).sum();
            let refusal = self.rulings.refusal().filter(|_| self.latest == Round(0) && have_all_called);
            refusal.map_or(waiting, |why| Activity::Failed("StrategyRefused", why))
        })?;

        // Survivors never wait for a replacement that they can do without.
        let is_recovery = chosen.iter().any(|it| self.agents[&it.pod].seat.is_some());
        if (!is_recovery && self.awaits_others(&chosen, &bounds, None, clock)) || self.next_round() > self.reserved {
            return Err(Activity::Gathering);
        }
        self.start(chosen, clock.now);
        Ok(())
    }

    fn start(&mut self, chosen: Vec<Candidate>, now: Instant) {
        let (round, round_layout) = (self.next_round(), Some(self.round_layout(&chosen).into()));
        let chosen = Vec::from_iter(chosen.into_iter().map(|candidate| candidate.pod));
        let assignments = self.assign(round, &chosen);
        let Assignment { seats: pods, world_size, .. } = assignments[0];
        let seats = chosen.into_iter().zip(assignments).map(|(pod, assignment)| {
            let agent = self.agents.get_mut(&pod)?;
            (agent.seat, agent.health) = (Some((round, assignment.seat)), Health::Cleared);
            agent.report.checkpoints.iter_mut().for_each(|checkpoints| checkpoints.release = None);
            Some(Seat::new(pod, assignment))
        });

        self.current = Some(Current { round_layout, ..Current::new(round, world_size, seats.collect(), now) });
        (self.latest, self.has_started_a_round, self.inherits_since, self.gathering_since) = (round, true, None, None);
        self.notices.push_back(Notice::Started { round, pods, world_size });
    }

    /// The places of `pods`, which have all made an offer, in one process group.
    pub(super) fn assign(&self, round: Round, pods: &[PodName]) -> Vec<Assignment> {
        let agents = Vec::from_iter(pods.iter().map(|pod| &self.agents[pod]));
        let offers = Vec::from_iter(agents.iter().filter_map(|agent| agent.report.offer));
        let (seats, world_size) = (pods.len() as u32, agents.iter().map(|agent| agent.identity.processes).sum());
        let (mut ranks, max_restarts) = (0, self.max_restarts());
        let assign = |(agent, seat): (&&Agent, u32)| {
            let first_rank = Rank(ranks);
            ranks += agent.identity.processes;
            let (store, neighbour) = (offers[0].store, offers[((seat + 1) % seats) as usize].beacon);
            let restarts = self.account.restarts;
            Assignment { round, seat, seats, first_rank, world_size, store, neighbour, restarts, max_restarts }
        };
        agents.iter().zip(0..).map(assign).collect()
    }

    /// Whether pods that have not yet found this new coordinator may be training.
    fn may_have_an_unseen_round(&self, clock: &mut Clock) -> bool {
        let Some(since) = self.inherits_since else { return false };
        let left_running = self.latest.0 > self.account.ledger.round;
        self.has_unheard_pods() && (left_running || !clock.reached(since + self.settings.reconnect_wait))
    }

    /// Whether a round of `chosen` should wait a little longer for more.
    pub(super) fn awaits_others(
        &mut self,
        chosen: &[Candidate],
        bounds: &Bounds,
        round: Option<&Current>,
        clock: &mut Clock,
    ) -> bool {
        let since = *self.gathering_since.get_or_insert(clock.now);
        let is_warming = |pod: &PodName, agent: &Agent| {
            let seated = round.is_some_and(|round| self.is_seated_in(round, pod));
            let is_unfit = agent.report.offer.is_none() || self.needs_a_check(agent) || self.is_examined(pod);
            let unready = is_unfit && !agent.report.leaving && !seated;
            self.is_behind(agent) || (unready && agent.is_heard(&self.settings, clock.now))
        };
        let on_their_way = match &self.roster {
            Some(roster) => roster.pods.iter().any(|(pod, listing)| {
                matches!(listing.standing, PodPhase::Coming | PodPhase::Started)
                    && self.agents.get(pod).is_none_or(|agent| is_warming(pod, agent))
            }),
            None => self.agents.iter().any(|(pod, agent)| is_warming(pod, agent)),
        };
        (chosen.len() as u32) < bounds.largest(chosen)
            && ((on_their_way && !clock.reached(since + self.settings.start_wait))
                || (round.is_none() && !clock.reached(since + self.settings.last_call)))
    }

    /// The pods that could be in the next round: those that are ready, and those that `round` has.
    pub(super) fn candidates(&self, round: Option<&Current>, now: Instant) -> Vec<Candidate> {
        let candidate = |(pod, agent): (&PodName, &Agent)| {
            let is_fit = self.is_ready(agent, now) && !self.needs_a_check(agent) && !self.is_examined(pod);
            let seated = round.is_some_and(|round| self.is_seated_in(round, pod)) && self.is_wanted(agent);
            (is_fit || seated).then(|| self.candidate(pod, agent))?
        };
        self.agents.iter().filter_map(candidate).collect()
    }

    /// A pod that its owner lets train, whether it is ready to or not.
    pub(super) fn candidate(&self, pod: &PodName, agent: &Agent) -> Option<Candidate> {
        let (pool, index) = self.place_on_roster(pod, agent)?;
        let precedence = match (agent.identity.flags.fixed_seat, agent.seat) {
            (Some(seat), _) => Precedence::Fixed(seat),
            (None, Some((round, seat))) if round == self.latest => Precedence::Survivor(seat),
            (None, _) => Precedence::Newcomer(index),
        };
        let topology = self.roster.as_ref().and_then(|roster| roster.pods.get(pod)?.topology.clone());
        Some(Candidate { pool, precedence, pod: pod.clone(), processes: agent.identity.processes, topology })
    }

    /// Whether it could start workers this instant.
    pub(super) fn is_ready(&self, agent: &Agent, now: Instant) -> bool {
        agent.report.offer.is_some() && agent.is_heard(&self.settings, now) && self.is_wanted(agent)
    }

    /// The pool and index of a pod that its owner lets train.
    pub(super) fn place_on_roster(&self, pod: &PodName, agent: &Agent) -> Option<(usize, u32)> {
        let Some(roster) = &self.roster else { return Some((0, agent.arrival)) };
        let listing = roster.pods.get(pod).filter(|listing| listing.pool < roster.pools.len() && !roster.halted)?;
        let stays = matches!(listing.standing, PodPhase::Coming | PodPhase::Stuck | PodPhase::Started);
        stays.then_some((listing.pool, listing.index))
    }

    pub(super) fn is_wanted(&self, agent: &Agent) -> bool {
        !agent.report.leaving && !agent.is_dismissed() && !self.is_behind(agent)
    }

    fn is_examined(&self, pod: &PodName) -> bool {
        self.exam.as_ref().is_some_and(|exam| exam.has(pod))
    }

    pub(super) fn bounds(&self) -> Bounds {
        let flags = |pool: Option<usize>| {
            let in_pool = move |pod| pool == self.roster.as_ref().and_then(|roster| Some(roster.pods.get(pod)?.pool));
            let agents = self.agents.iter().filter(move |(pod, agent)| !self.is_behind(agent) && in_pool(pod));
            agents.map(|(_, agent)| agent.identity.flags)
        };
        let least = |pool| flags(pool).filter_map(|flags| flags.min_pods).min();
        let pools = match &self.roster {
            Some(Roster { pools, .. }) => (pools.iter().enumerate())
                .map(|(index, pool)| {
                    let by_default = || least(Some(index)).map_or(pool.asked, |flag| flag.min(pool.asked));
                    let least = pool.min_replicas.unwrap_or_else(by_default);
                    (pool.name.clone(), least.min(pool.replicas)..=pool.replicas)
                })
                .collect(),
            None => {
                let most = flags(None).filter_map(|flags| flags.max_pods).max().unwrap_or(1).min(MAX_PODS);
                vec![(ONLY_POOL.into(), least(None).unwrap_or(most).min(most)..=most)]
            }
        };
        let flag = || self.agents.values().filter_map(|agent| agent.identity.flags.size_unit).max();
        let unit = self.settings.size_unit.or_else(flag).unwrap_or(1).clamp(1, MAX_PODS);
        Bounds { pools, unit, strategy: self.rulings.in_force().map(|it| it.document.clone()) }
    }
}
