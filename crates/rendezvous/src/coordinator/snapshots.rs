//! The coordinator's part in checkpoints: which pods must stay for their snapshots, whose keepers a round is told of,
//! and what a restart has cost.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{
    Agent, Coordinator,
    round::{Current, FAILOVER_WAIT, Seat},
    successors::Succession,
};
use crate::{
    Activity, Checkpoints, Donor, Notice, Outcome, Persisted, PodName, Release, Restart, Round, Stage, Step,
    clock::Clock,
};

/// How long a pod that may hold the only copy stays while it is out of reach. A wait for storage can take hours, and
/// must outlast a short partition.
const SILENCE: Duration = Duration::from_secs(60);
/// How many seats are told of the keepers outside their round. The first that lives finds and persists snapshots.
const SEATS_WITH_PEERS: u32 = 8;
/// The most keepers that they are told of. With the round's hosts, that many fit a message.
pub const MOST_PEERS: usize = 2048;
/// The most pods that a loss is put down to.
const MOST_LOST_PODS: usize = 16;
/// A longer path could make a directive too large to send.
const MOST_PATH_BYTES: usize = 4096;

/// What the last pass found.
#[derive(Debug, Default)]
pub struct Custody {
    /// See [`View::storing`](crate::View::storing).
    pub storing: BTreeSet<PodName>,
    pub succession: Succession,
    /// The keepers of live pods that are not in the round, those that trained last first.
    peers: Vec<SocketAddr>,
    /// The pod that is to answer a user's request to persist.
    persister: Option<PodName>,
    /// The pods of the last round that has ended with steps taken.
    pub trainers: Vec<PodName>,
    /// What a pod of this round has given up, while others may yet store its replicas.
    loss: Option<(Round, String)>,
}

impl Coordinator {
    pub(super) fn review_snapshots(&mut self, clock: &mut Clock) {
        self.custody.storing = self.find_the_storing(clock);
        self.custody.succession = self.find_the_successors(clock.now);
        self.review_the_loss();

        let holders = self.agents.iter().filter(|(_, agent)| agent.holds_snapshots() && agent.lost_since.is_none());
        let mut holders = Vec::from_iter(holders.filter(|(_, agent)| agent.connected));
        holders.sort_by_key(|(_, agent)| agent.seat.map_or((Reverse(0), 0), |(round, seat)| (Reverse(round.0), seat)));
        let outsiders = holders.iter().filter(|(pod, _)| self.seat(pod).is_none());
        self.custody.peers = outsiders.filter_map(|(_, agent)| agent.keeper()).take(MOST_PEERS).collect();
        self.custody.persister = holders.first().map(|(pod, _)| (*pod).clone());
    }

    /// Whether `pod` must hand its snapshots over, because the job goes on without it.
    pub(super) fn retires(&self, pod: &PodName) -> bool {
        match self.seat(pod) {
            _ if self.is_halted() => false,
            Some(seat) => seat.retires,
            None => self.is_unwanted(pod),
        }
    }

    /// Whether a pod that has just trained, or its successor, is still handing over. The next round would shut it out of
    /// storage, or miss its parts.
    pub(super) fn awaits_a_hand_over(&self, now: Instant) -> bool {
        let successors = self.agents.iter().filter(|(_, agent)| agent.seat.is_none() && agent.keeper().is_some());
        (self.latest_holders().chain(successors))
            .any(|(pod, agent)| agent.release().is_none() && agent.is_heard(&self.settings, now) && self.retires(pod))
    }

    /// Whether pods in reach have yet to stop, so that a snapshot that is stored now may not be the last.
    pub(super) fn awaits_the_rounds_end(&self) -> bool {
        let mut seats = self.current.iter().flat_map(Current::taken);
        seats.any(|seat| seat.lost.is_none() && self.custody.storing.contains(&seat.pod))
    }

    /// Whether training has succeeded, and no pod has yet said that its last snapshot is in storage.
    pub(super) fn is_end_unstored(&self) -> bool {
        self.latest_holders().any(|(_, agent)| self.is_behind(agent)) && !self.has_stored()
    }

    pub(super) fn peers_for(&self, seat: Option<&Seat>) -> Vec<SocketAddr> {
        match seat {
            Some(seat) if seat.work.assignment.seat < SEATS_WITH_PEERS => self.custody.peers.clone(),
            _ => Vec::new(),
        }
    }

    pub(super) fn persist_request_for(&self, pod: &PodName) -> Option<String> {
        self.settings.persist.clone().filter(|_| self.custody.persister.as_ref() == Some(pod))
    }

    /// Tells the owner when a pod of the latest round has had to give its snapshots up.
    pub(super) fn note_release(&mut self, pod: &PodName, new: &Checkpoints) {
        let is_lost = |agent: &Agent| matches!(agent.release(), Some(Release::Lost(_)));
        if let Some(Release::Lost(why)) = &new.release
            && let Some(agent) = self.agents.get(pod).filter(|agent| !is_lost(agent))
            && agent.seat.is_some_and(|(round, _)| round == self.latest)
            && !self.agents.values().any(|other| is_lost(other) && other.connected)
        {
            let message = format!("pod {pod}: {why}");
            if self.is_storing_the_last() {
                self.custody.loss.get_or_insert((self.latest, message));
            } else {
                self.notices.push_back(Notice::Warning("SnapshotLost", message));
            }
        }
    }

    /// Corrects the account, once the pod with rank 0 has said what its round loaded and will load no more.
    pub(super) fn note_restart(&mut self, now: Instant) {
        let Some(round) = self.current.as_mut().filter(|round| !round.is_accounted_for) else { return };
        let Some(Some(Seat { work, .. })) = round.seats.first() else { return };
        let Some(restored) = work.restored else { return };
        // A round that is cut short before that may not have come to its last load. The next one counts the loss.
        let has_moved_on = work.progress.steps > Step(0)
            || work.progress.snapshot_step > restored.step
            || work.outcome == Some(Outcome::Succeeded);
        if !has_moved_on {
            return;
        }

        let restart = self.account.restart(round.number, restored, work.progress.resumed_at);
        round.progress.resumed_at = Some(restart.step);
        round.is_accounted_for = true;

        let is_gone = |pod: &&PodName| {
            self.agents.get(pod).is_none_or(|agent| agent.report.leaving || !agent.is_heard(&self.settings, now))
        };
        let gone = self.custody.trainers.iter().filter(|_| restart.has_lost_saves).filter(is_gone);
        let lost_pods = gone.take(MOST_LOST_PODS).cloned().collect();
        self.notices.push_back(Notice::Restarted(Restart { lost_pods, ..restart }));
    }

    /// What the pods of the latest round report: the last commit, and one trouble of each kind.
    pub(super) fn checkpoints(&self) -> Checkpoints {
        let mut all = Checkpoints { persisted: self.persisted(), ..Checkpoints::default() };
        let mut freshest = None;
        for (pod, agent) in &self.agents {
            let Some(((round, seat), theirs)) = agent.seat.zip(agent.report.checkpoints.as_ref()) else { continue };
            if round != self.latest {
                continue;
            }
            // Another pod commits while the first is away.
            let freshness = Some((theirs.stored_at_ms, Reverse(seat)));
            if theirs.stored_step.is_some() && freshness > freshest {
                freshest = freshness;
                all.stored_step = theirs.stored_step;
                all.stored_at_ms = theirs.stored_at_ms;
            }
            if agent.connected {
                all.unstored_since_ms = all.unstored_since_ms.into_iter().chain(theirs.unstored_since_ms).min();
            }
            for (kind, message) in &theirs.troubles {
                all.troubles.entry(kind.clone()).or_insert_with(|| format!("pod {pod}: {message}"));
            }
        }
        all
    }

    /// The first pod's keeper, until the round is about to stop. From then on a joiner has no time to fetch ahead.
    pub(super) fn donor(&self) -> Option<Donor> {
        let round = self.current.as_ref().filter(|round| matches!(round.stage, Stage::Run | Stage::AwaitSave))?;
        let checkpoints = self.agents.get(&round.taken().next()?.pod)?.report.checkpoints.as_ref()?;
        checkpoints.donor.clone().filter(|donor| donor.path.len() <= MOST_PATH_BYTES)
    }

    /// Reports a loss once no pod is left that could make it good.
    fn review_the_loss(&mut self) {
        let Some((round, message)) = self.custody.loss.take() else { return };
        // If the job goes on, its next round counts what is lost.
        if round != self.latest || !self.is_storing_the_last() || self.is_safe() {
            return;
        }
        if self.latest_holders().any(|(pod, agent)| agent.connected && self.custody.storing.contains(pod)) {
            self.custody.loss = Some((round, message));
        } else {
            self.notices.push_back(Notice::Warning("SnapshotLost", message));
        }
    }

    /// Whether all pods of the latest round are to take its last snapshot to storage.
    fn is_storing_the_last(&self) -> bool {
        self.is_halted() || self.has_failed() || self.latest_holders().any(|(_, agent)| self.is_behind(agent))
    }

    /// Whether storage has the last snapshot. A pod that holds nothing says so at once, so its word is not enough.
    fn is_safe(&self) -> bool {
        self.has_stored()
            && self.current.is_none()
            && self.checkpoints().stored_step >= self.account.ledger.snapshot_step
    }

    fn find_the_storing(&self, clock: &mut Clock) -> BTreeSet<PodName> {
        let is_over = self.is_halted() || self.has_failed();
        let patience = if self.is_safe() { self.settings.heartbeat_timeout } else { SILENCE };

        let is_handing_over = self.awaits_a_hand_over(clock.now);

        let mut storing = BTreeSet::new();
        for (pod, agent) in &self.agents {
            let is_pending = match agent.release() {
                _ if agent.keeper().is_none() => false,
                // Its round has yet to stop.
                _ if self.is_halted() && !self.has_failed() && self.seat(pod).is_some() => true,
                None if agent.is_dismissed() => agent.connected,
                None => is_over || self.is_behind(agent) || self.retires(pod),
                // Until all are through, the edit may be undone, or storage may be needed after all.
                Some(Release::HandedOver) if is_handing_over && self.is_superseded(pod) => true,
                // The pods that it has given them to are going too.
                Some(Release::HandedOver) => is_over && !agent.report.leaving,
                Some(Release::Stored | Release::Lost(_)) => false,
            };
            if is_pending && !clock.reached(agent.heard + patience) {
                storing.insert(pod.clone());
            }
        }
        // A new coordinator cannot tell what the pods hold before they have called.
        let mut unheard = self.inherited_pods.iter().filter(|pod| !self.agents.contains_key(pod)).peekable();
        if is_over
            && unheard.peek().is_some()
            && self.inherits_since.is_some_and(|it| !clock.reached(it + FAILOVER_WAIT))
        {
            storing.extend(unheard.cloned());
        }
        storing
    }

    /// The pods of the latest round that have a keeper.
    pub(super) fn latest_holders(&self) -> impl Iterator<Item = (&PodName, &Agent)> {
        let is_latest = |agent: &Agent| agent.seat.is_some_and(|(round, _)| round == self.latest);
        self.agents.iter().filter(move |(_, agent)| is_latest(agent) && agent.keeper().is_some())
    }

    fn has_stored(&self) -> bool {
        self.latest_holders().any(|(_, agent)| agent.release() == Some(&Release::Stored))
    }

    fn persisted(&self) -> Option<Persisted> {
        let request = self.settings.persist.as_ref()?;
        let answers = self.agents.values().filter_map(|agent| agent.report.checkpoints.as_ref()?.persisted.as_ref());
        let answer = answers.into_iter().find(|answer| answer.request == *request).cloned();
        let is_known = !matches!(self.activity, Activity::Reconnecting | Activity::Unheard);
        let refusal = || Persisted { request: request.clone(), result: Err("no pod holds a snapshot".into()) };
        answer.or_else(|| (is_known && self.custody.persister.is_none()).then(refusal))
    }
}

impl Agent {
    pub(super) fn keeper(&self) -> Option<SocketAddr> {
        self.report.checkpoints.as_ref()?.keeper
    }

    fn release(&self) -> Option<&Release> {
        self.report.checkpoints.as_ref()?.release.as_ref()
    }

    /// Whether it may have a part that no other pod has.
    fn holds_snapshots(&self) -> bool {
        self.keeper().is_some() && !matches!(self.release(), Some(Release::HandedOver | Release::Stored))
    }
}
