//! The coordinator of an all-reduce job, all of whose workers start and stop together.

mod account;
mod decide;
mod exam;
mod hang;
mod health;
mod measure;
mod membership;
mod resize;
mod round;
mod snapshots;
mod start;
mod strategy;
mod successors;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use flexor_api::{ElasticJobStatus, Ledger, defaults};

use self::{
    account::Account,
    exam::Exam,
    health::Health,
    round::{Current, Seat},
    snapshots::Custody,
    strategy::Rulings,
};
use crate::{
    Activity, AgentState, Cause, ColdImport, ContainerFailure, Coordinate, Directive, Hello, Identity, JobProgress,
    LossReason, MAX_PODS, MAX_PROCESSES, Notice, Order, Outcome, PodName, PodPhase, Progress, Rank, Remedy, Report,
    Roster, Round, RoundMetrics, Settings, SizeConstraints, View, Work, remedy::History,
};

/// How many more agents than its roster has pods a job may have. New pods may call before they are listed.
pub(crate) const MOST_UNLISTED: usize = 64;
const MOST_NOTES: usize = 64;
const MOST_TROUBLES: usize = 8;
/// These two keep a directive short.
const MOST_COLD_IMPORTS: usize = 32;
const MOST_COLD_IMPORT_BYTES: usize = 1024;

/// Decides the rounds of one job.
#[derive(Debug)]
pub struct Coordinator {
    settings: Settings,
    roster: Option<Roster>,
    agents: Agents,
    arrivals: u32,
    current: Option<Current>,
    /// The latest round that is known to have started.
    latest: Round,
    /// Rounds are numbered above `floor`, and no higher than `reserved`.
    floor: Round,
    reserved: Round,
    /// Until it starts a round of its own, it looks for one that an earlier coordinator left running.
    inherits_since: Option<Instant>,
    /// The pods that were running when it took over.
    inherited_pods: Vec<PodName>,
    has_started_a_round: bool,
    /// The latest round in which a failure was charged. One fault may end many pods.
    charged_round: Option<Round>,
    /// The latest round in which a free restart was counted, for the same reason.
    free_round: Option<Round>,
    /// Since when there have been enough pods for a new round, while others are awaited.
    gathering_since: Option<Instant>,
    account: Account,
    custody: Custody,
    history: History,
    exam: Option<Exam>,
    rulings: Rulings,
    /// The pools whose last health check everyone passed, so that a newcomer who fails it alone is at fault.
    passing_pools: BTreeSet<usize>,
    /// The ranks whose pod was replaced for being slow.
    replaced_ranks: BTreeSet<Rank>,
    activity: Activity,
    imports: Arc<[String]>,
    cold_imports: Arc<[ColdImport]>,
    notices: VecDeque<Notice>,
    timeout: Option<Instant>,
}

/// Why an agent is not let in.
#[derive(Clone, Debug, PartialEq)]
pub enum Refusal {
    /// It cannot be part of this job, for this reason.
    Never(String),
    /// The job here has ended. The agent belongs to the next one at this address, and should call again.
    NotNow,
}

/// What an earlier coordinator of the same job left in its status.
#[derive(Clone, Debug, Default)]
pub struct PriorState {
    pub(crate) round: Round,
    pub(crate) reserved: Round,
    pub(crate) restarts: u32,
    ledger: Ledger,
}

type Agents = BTreeMap<PodName, Agent>;

#[derive(Debug)]
struct Agent {
    identity: Identity,
    report: Report,
    arrival: u32,
    connected: bool,
    heard: Instant,
    lost_since: Option<Instant>,
    /// The latest seat that it held.
    seat: Option<(Round, u32)>,
    health: Health,
}

impl Coordinator {
    /// A coordinator that takes whoever calls, and numbers rounds as it likes.
    pub fn open(settings: Settings, now: Instant) -> Self {
        let mut coordinator = Self::with_roster(settings, Roster::default(), PriorState::default(), now);
        (coordinator.roster, coordinator.reserved) = (None, Round(u64::MAX));
        coordinator
    }

    /// A coordinator for the pods on a roster. It starts no round until [`Self::set_reserved_rounds`] allows one.
    pub fn with_roster(settings: Settings, roster: Roster, inheritance: PriorState, now: Instant) -> Self {
        Self {
            settings,
            inherited_pods: roster.running(),
            charged_round: None,
            free_round: None,
            roster: Some(roster),
            agents: Agents::new(),
            arrivals: 0,
            current: None,
            latest: inheritance.round,
            floor: inheritance.reserved,
            reserved: inheritance.reserved,
            inherits_since: (inheritance.reserved > Round(0)).then_some(now),
            has_started_a_round: false,
            gathering_since: None,
            account: Account::new(inheritance.ledger, inheritance.restarts),
            custody: Custody::default(),
            history: History::default(),
            exam: None,
            rulings: Rulings::default(),
            passing_pools: BTreeSet::new(),
            replaced_ranks: BTreeSet::new(),
            activity: Activity::Reconnecting,
            imports: Arc::default(),
            cold_imports: Arc::default(),
            notices: VecDeque::new(),
            timeout: None,
        }
    }
}

impl Coordinate for Coordinator {
    fn set_settings(&mut self, settings: Settings) {
        self.settings = settings;
    }

    fn set_roster(&mut self, roster: Roster) {
        if roster.pods.values().any(|listing| matches!(listing.standing, PodPhase::Held | PodPhase::Superseded)) {
            self.cold_imports = Arc::default(); // The next template may have another script.
        }
        self.roster = Some(roster);
    }

    fn set_reserved_rounds(&mut self, reserved: Round) {
        self.reserved = self.reserved.max(reserved);
    }

    fn next_round(&self) -> Round {
        Round(self.latest.max(self.floor).0.saturating_add(1))
    }

    fn handle_hello(&mut self, Hello { mut identity, report }: Hello, now: Instant) -> Result<(), Refusal> {
        identity.notes = identity.notes.iter().take(MOST_NOTES).cloned().collect();
        let is_new = self.agents.get(&identity.pod).is_none_or(|known| known.identity.instance != identity.instance);
        if is_new && self.roster.is_none() && (self.has_failed() || self.account.ledger.finished_launches > 0) {
            return Err(Refusal::NotNow);
        }
        let room = self.roster.as_ref().filter(|it| !it.pods.contains_key(&identity.pod)).map(|it| it.pods.len());
        // The roster of a job that has ended is empty, while its pods may still be storing.
        let room = room.map(|listed| listed.max(self.inherited_pods.len()));
        if is_new && self.agents.len() >= room.unwrap_or(MAX_PODS as usize) + MOST_UNLISTED {
            return Err(Refusal::NotNow);
        }
        self.admit(&identity, now).map_err(Refusal::Never)?;
        let pod = identity.pod.clone();
        let launches = &mut self.account.ledger.finished_launches;
        *launches = identity.launch.max(*launches);

        if is_new {
            if let Some(seat) = self.seat_mut(&pod) {
                seat.lost = Some(LossReason::Closed);
            }
            self.arrivals = self.arrivals.wrapping_add(1);
            let (arrival, report, health) = (self.arrivals, Report::default(), Health::Untested);
            let agent =
                Agent { identity, report, arrival, connected: false, heard: now, lost_since: None, seat: None, health };
            self.agents.insert(pod.clone(), agent);
        }
        if let Some(work) = &report.work {
            self.inherit(&pod, work, now);
        }
        self.handle_report(&pod, report, now);
        Ok(())
    }

    fn handle_report(&mut self, pod: &PodName, mut report: Report, now: Instant) {
        let breaks_silence = !self.agents.values().any(|agent| agent.is_heard(&self.settings, now));
        let has_a_say = self.place(pod).is_some() || breaks_silence;
        let round = self.current.as_mut().filter(|_| has_a_say);
        if let Some(round) = round.filter(|round| !round.is_heard(&self.agents, &self.settings, now)) {
            round.listening_since = now;
        }
        let imports = std::mem::take(&mut report.imports);
        if !imports.is_empty() && imports != *self.imports {
            self.imports = imports.into();
        }
        let known = self.agents.get(pod).and_then(|agent| agent.report.cold_import.as_ref());
        if let Some(cold) = report.cold_import.as_ref().filter(|&cold| Some(cold) != known) {
            self.note_cold_import(cold.clone());
        }
        let reported = report.work.as_ref().map(|work| work.assignment);
        let is_stale = self.seat(pod).is_some_and(|seat| reported != Some(seat.work.assignment));
        if let Some(checkpoints) = &mut report.checkpoints {
            // What was safe before its round began says nothing of that round's snapshots.
            checkpoints.release.take_if(|_| is_stale);
            checkpoints.troubles = std::mem::take(&mut checkpoints.troubles).into_iter().take(MOST_TROUBLES).collect();
            self.note_release(pod, checkpoints);
        }
        // Also from a seat that was given up for lost: its workers may have trained on, and those steps count.
        let held = self.agents.get(pod).and_then(|agent| agent.seat);
        if let (Some(round), Some(work)) = (&mut self.current, &report.work)
            && work.assignment.round == round.number
            && held == Some((round.number, work.assignment.seat))
            && let Some(at) = round.record(&work.progress, now)
        {
            self.notices.extend(self.account.record_steps(&round.progress, at));
        }
        if let (Some(seat), Some(mut work)) = (self.seat_mut(pod), report.work.take())
            && seat.work.assignment == work.assignment
        {
            // Where the workers stood before they ended explains a timeout.
            if matches!(work.outcome, Some(Outcome::Failed(_) | Outcome::Stopped)) {
                work.stall = seat.work.stall.take();
            }
            (seat.work, seat.has_begun) = (work, true);
        }
        if let (Some(exam), Some(checked)) = (&mut self.exam, report.checked.take()) {
            exam.record(pod, &checked);
        }
        if let Some(agent) = self.agents.get_mut(pod) {
            (agent.report, agent.connected, agent.heard, agent.lost_since) = (report, true, now, None);
        }
    }

    fn handle_close(&mut self, pod: &PodName) {
        if let Some(agent) = self.agents.get_mut(pod) {
            agent.connected = false;
        }
    }

    /// A job is charged once for each round that pods fail in. One that fails on its way in is charged only if it
    /// `is_news`, and no round trains well without it.
    fn handle_pod_failure(&mut self, pod: &PodName, death: ContainerFailure, may_grow: bool, is_news: bool) {
        let seat = self.agents.get(pod).and_then(|agent| agent.seat);
        let (round, is_charged) = match seat {
            Some((round, _)) => (round, self.charged_round < Some(round)),
            None => (self.latest, is_news && self.current.is_none()),
        };
        if self.current.as_ref().is_some_and(|current| self.account.is_progress(&current.progress)) {
            self.history.forget_free_restarts();
        }
        let (cause, progress) = (Cause::PodFailed(pod.clone(), death), Progress::default());
        let remedy = self.prescribe(&cause, &progress, may_grow);
        let is_routine = matches!(remedy, Remedy::Restart | Remedy::FailExhausted | Remedy::FailFutile);
        let counts = is_charged && (seat.is_none() || self.free_round < Some(round));
        if counts && self.history.count_free_restart(&cause, remedy, &self.settings.rules) {
            self.free_round = Some(round);
        }
        if (is_charged || !is_routine) && !self.has_failed() {
            self.apply(round, cause, remedy, &progress);
        }
    }

    fn has_had_a_seat(&self, pod: &PodName) -> bool {
        self.agents.get(pod).is_some_and(|agent| agent.seat.is_some())
    }

    fn directive(&self, pod: &PodName) -> Directive {
        let (agent, seat) = (self.agents.get(pod), self.seat(pod));
        let order = match (&self.activity, self.current.as_ref().zip(seat)) {
            (Activity::Failed(_, why), _) => Order::Fail(why.clone()),
            _ if agent.is_some_and(|agent| self.is_behind(agent)) => Order::Succeed,
            (_, Some((round, seat))) => Order::Round { assignment: seat.work.assignment, stage: round.stage },
            (_, None) => match (self.exam.as_ref().and_then(|exam| exam.trial(pod)), agent) {
                (Some((assignment, abandon)), _) => Order::Check { assignment, abandon },
                (_, Some(Agent { health: Health::Dismissed(why), .. })) => Order::Leave(why.clone()),
                _ => Order::Wait { imports: self.imports.clone(), spare: self.current.is_some(), donor: self.donor() },
            },
        };
        let round_layout =
            seat.filter(|seat| !seat.has_begun).and_then(|_| self.current.as_ref()?.round_layout.clone());
        Directive {
            retires: self.retires(pod),
            successors: self.successors_for(pod),
            halted: self.is_halted() && !self.awaits_the_rounds_end(),
            peers: self.peers_for(seat),
            cold_imports: self.cold_imports.clone(),
            persist: self.persist_request_for(pod),
            round_layout,
            ..Directive::new(order, &self.settings)
        }
    }

    fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn poll_timeout(&self) -> Option<Instant> {
        self.timeout
    }

    fn view(&self) -> View {
        let presence = |pod, agent: &Agent| match agent.lost_since {
            _ if self.is_behind(agent) => AgentState::Finished {
                trained: agent.seat.is_some_and(|(round, _)| round.0 == self.account.ledger.round),
            },
            None if agent.is_dismissed() => AgentState::Dismissed,
            _ if self.seat(pod).is_some() => AgentState::Seated,
            Some(since) => AgentState::Lost(since),
            None if agent.report.offer.is_none() => AgentState::Warming,
            None => AgentState::Idle,
        };
        let notes = BTreeSet::from_iter(self.agents.values().flat_map(|agent| &agent.identity.notes));
        View {
            activity: self.activity.clone(),
            round: self.latest,
            restarts: self.account.restarts,
            ledger: self.account.ledger.clone(),
            pods: self.agents.iter().map(|(pod, agent)| (pod.clone(), presence(pod, agent))).collect(),
            notes: notes.into_iter().take(MOST_NOTES).cloned().collect(),
            checkpoints: self.checkpoints(),
            storing: self.custody.storing.clone(),
            needs_successors: self.needs_successors(),
            is_end_unstored: self.is_end_unstored(),
            stall: self.current.as_ref().and_then(|round| round.stall.clone()),
            straggler: self.current.as_ref().and_then(|round| Some(round.straggler.as_ref()?.1.clone())),
            strategy_refusal: self.rulings.refusal(),
            refuses_newer_pods: self.rulings.refuse_newer_pods(),
            places: BTreeMap::new(),
        }
    }

    fn job_progress(&self) -> JobProgress {
        self.account.job_progress(&self.current.as_ref().map(|round| round.progress).unwrap_or_default())
    }

    fn advance(&mut self, now: Instant) {
        self.decide(now);
    }

    fn size_constraints(&self) -> SizeConstraints {
        self.find_the_grain()
    }

    fn round_metrics(&self) -> Option<RoundMetrics> {
        self.take_the_pulse()
    }
}

impl Coordinator {
    fn admit(&self, identity: &Identity, now: Instant) -> Result<(), String> {
        if !(1..=MAX_PROCESSES).contains(&identity.processes) {
            return Err(format!("a pod runs 1 to {MAX_PROCESSES} workers, not {}", identity.processes));
        }
        if identity.pod.as_str().len() > 300 {
            return Err("a pod's name has at most 300 bytes".into());
        }
        if identity.hardware.as_ref().is_some_and(|hardware| hardware.device_type.len() > 63) {
            return Err("a device type has at most 63 bytes".into());
        }
        let Some(seat) = identity.flags.fixed_seat else { return Ok(()) };
        let holds_it = |agent: &&Agent| {
            let other = &agent.identity;
            other.flags.fixed_seat == Some(seat) && other.pod != identity.pod && other.launch == identity.launch
        };
        match self.agents.values().filter(holds_it).find(|agent| agent.is_heard(&self.settings, now)) {
            Some(Agent { identity: other, report: Report { leaving: false, .. }, .. }) => {
                Err(format!("--node-rank {seat} is taken by {}: give each node its own", other.pod))
            }
            _ => Ok(()),
        }
    }

    /// Seats `pod` in the round that it was given by an earlier coordinator, if that may still be running.
    fn inherit(&mut self, pod: &PodName, work: &Work, now: Instant) {
        let given = work.assignment;
        self.floor = self.floor.max(given.round);
        let has_closed = given.round.0 <= self.account.ledger.round;
        // The pod may still hold that round's snapshots.
        if let Some(agent) = self.agents.get_mut(pod).filter(|_| has_closed) {
            agent.seat.get_or_insert((given.round, given.seat));
        }
        let accounted_for = has_closed || self.is_behind(&self.agents[pod]);
        if self.has_started_a_round || accounted_for || given.seat >= given.seats || given.seats > MAX_PODS {
            return;
        }
        if self.current.as_ref().is_none_or(|round| round.number < given.round) {
            let seats = (0..given.seats).map(|_| None).collect();
            let started = now.checked_sub(work.progress.trained + work.progress.idle).unwrap_or(now);
            let round = Current::new(given.round, given.world_size, seats, now);
            self.current = Some(Current { since: started, ..round });
            self.latest = self.latest.max(given.round);
            self.account.restarts = self.account.restarts.max(given.restarts);
        }
        if let Some(round) = self.current.as_mut().filter(|round| round.number == given.round)
            && let Some(vacant @ None) = round.seats.get_mut(given.seat as usize)
            && let Some(agent) = self.agents.get_mut(pod)
        {
            *vacant = Some(Seat::new(pod.clone(), given));
            (agent.seat, agent.health) = (Some((given.round, given.seat)), Health::Cleared);
        }
    }

    /// Whether a pod that was running when this coordinator took over still is, and has never called.
    fn has_unheard_pods(&self) -> bool {
        let is_listed = |pod| self.roster.as_ref().is_some_and(|roster| roster.pods.contains_key(pod));
        self.inherited_pods.iter().any(|pod| is_listed(pod) && !self.agents.contains_key(pod))
    }

    fn is_halted(&self) -> bool {
        self.roster.as_ref().is_some_and(|roster| roster.halted)
    }

    fn has_failed(&self) -> bool {
        matches!(self.activity, Activity::Failed(..))
    }

    fn max_restarts(&self) -> u32 {
        let flag = || self.agents.values().filter_map(|agent| agent.identity.flags.max_restarts).max();
        self.settings.max_restarts.or_else(flag).unwrap_or(defaults::MAX_RESTARTS)
    }

    /// Whether the call of torchrun that started `agent` is one that the job has finished.
    fn is_behind(&self, agent: &Agent) -> bool {
        agent.identity.launch < self.account.ledger.finished_launches
    }

    /// The place of `pod` in the current round, unless it has been lost from it.
    fn place(&self, pod: &PodName) -> Option<usize> {
        let (round, (number, index)) = (self.current.as_ref()?, self.agents.get(pod)?.seat?);
        let seat = round.seats.get(index as usize)?.as_ref()?;
        (round.number == number && seat.lost.is_none()).then_some(index as usize)
    }

    fn seat(&self, pod: &PodName) -> Option<&Seat> {
        self.current.as_ref()?.seats[self.place(pod)?].as_ref()
    }

    fn seat_mut(&mut self, pod: &PodName) -> Option<&mut Seat> {
        let place = self.place(pod)?;
        self.current.as_mut()?.seats[place].as_mut()
    }

    fn note_cold_import(&mut self, cold: ColdImport) {
        let is_new = self.cold_imports.iter().all(|known| known.target != cold.target);
        let is_short = cold.target.len() + cold.why.len() <= MOST_COLD_IMPORT_BYTES;
        if is_new && is_short && self.cold_imports.len() < MOST_COLD_IMPORTS {
            self.cold_imports = self.cold_imports.iter().cloned().chain([cold]).collect();
        }
    }
}

impl Agent {
    fn is_dismissed(&self) -> bool {
        matches!(self.health, Health::Dismissed(_))
    }

    fn asks_for_checks(&self, settings: &Settings) -> bool {
        settings.network_check.unwrap_or(self.identity.flags.network_check)
    }

    /// Whether it is connected, and has missed no more than a heartbeat or two.
    fn is_heard(&self, settings: &Settings, now: Instant) -> bool {
        self.connected && now < self.heard + settings.heartbeat_timeout / 2
    }
}

impl From<&ElasticJobStatus> for PriorState {
    fn from(status: &ElasticJobStatus) -> Self {
        let (round, reserved) = (Round(status.round), Round(status.reserved_rounds));
        Self { round, reserved, restarts: status.restarts, ledger: status.ledger.clone() }
    }
}
