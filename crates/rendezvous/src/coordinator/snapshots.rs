//! The coordinator's part in checkpoints: which pods must stay for their snapshots, which keepers a round is told of,
//! and when a snapshot has been lost.

use std::{cmp::Reverse, collections::BTreeSet, net::SocketAddr, time::Duration};

use super::{
    agent::Agent,
    heartbeat_loss::FAILOVER_WAIT,
    job_state::JobState,
    retirement,
    round::{self, ActiveRound, Phase},
    seat::Seat,
};
use crate::{Activity, Checkpoints, Donor, Notice, Persisted, PodName, Release, Report, Round, clock::Clock};

/// The most keepers that a pod is told of. With the round's hosts, that many fit a message.
pub const MAX_PEERS: usize = 2048;
/// How many seats are told of the keepers outside their round. The first live one finds and persists snapshots.
const SEATS_WITH_PEERS: u32 = 8;
/// How long a pod that may hold the only copy stays while it is out of reach. A wait for storage can take hours, and
/// must outlast a short partition.
const ONLY_COPY_WAIT: Duration = Duration::from_secs(60);
/// A longer path could make a directive too large to send.
const MAX_PATH_BYTES: usize = 4096;
/// The most kinds of problem that are kept of one pod's report.
const MAX_PROBLEMS: usize = 8;

/// What the last pass found.
#[derive(Debug, Default)]
pub struct Snapshots {
    /// See [`View::storing`](crate::View::storing).
    storing: BTreeSet<PodName>,
    /// The keepers of live pods that are not in the round, those that trained last first.
    peers: Vec<SocketAddr>,
    /// The pod that is to answer a user's request to persist.
    persister: Option<PodName>,
    possible_loss: Option<PossibleLoss>,
}

/// A pod has given up on its snapshots, while other pods may yet store their replicas.
#[derive(Debug)]
struct PossibleLoss {
    round: Round,
    message: String,
}

impl Snapshots {
    /// Trims what a new `report` says of snapshots. Returns a warning if it shows that one is lost.
    pub fn record(
        &mut self,
        job: &JobState,
        round: Option<&ActiveRound>,
        pod: &PodName,
        report: &mut Report,
    ) -> Option<Notice> {
        let checkpoints = report.checkpoints.as_mut()?;
        let agent = job.agents.get(pod)?;
        let reported = report.work.as_ref().map(|work| work.assignment);
        // A release from before its round began says nothing about that round's snapshots.
        if round::seat_of(round, agent).is_some_and(|seat| reported != Some(seat.work.assignment)) {
            checkpoints.release = None;
        }
        checkpoints.problems = std::mem::take(&mut checkpoints.problems).into_iter().take(MAX_PROBLEMS).collect();

        let Some(Release::Lost(why)) = &checkpoints.release else { return None };
        let has_given_up = |agent: &Agent| matches!(agent.release(), Some(Release::Lost(_)));
        let is_first_to_give_up = agent.was_in(job.rounds.latest())
            && !has_given_up(agent)
            && !job.agents.values().any(|other| has_given_up(other) && other.liveness.is_connected());
        if !is_first_to_give_up {
            return None;
        }
        let message = format!("pod {pod}: {why}");
        if is_storing_the_last(job) {
            self.possible_loss.get_or_insert(PossibleLoss { round: job.rounds.latest(), message });
            return None;
        }
        Some(Notice::Warning("SnapshotLost", message))
    }

    /// Brings itself up to date. Returns a warning if a snapshot turns out to be lost.
    pub fn review(&mut self, job: &JobState, round: Option<&ActiveRound>, clock: &mut Clock) -> Option<Notice> {
        let is_safe = is_last_snapshot_stored(job, round);
        self.storing = find_storing_pods(job, round, is_safe, clock);

        let is_in_reach = |agent: &Agent| agent.liveness.is_connected() && !agent.liveness.is_lost();
        let mut holders =
            Vec::from_iter(job.agents.iter().filter(|(_, agent)| agent.holds_snapshots() && is_in_reach(agent)));
        holders.sort_by_key(|(_, agent)| {
            agent.last_seat.map_or((Reverse(Round(0)), 0), |it| (Reverse(it.round), it.index))
        });
        let outsiders = holders.iter().filter(|(_, agent)| round::seat_of(round, agent).is_none());
        self.peers = outsiders.filter_map(|(_, agent)| agent.keeper()).take(MAX_PEERS).collect();
        self.persister = holders.first().map(|(pod, _)| (*pod).clone());

        self.confirm_loss(job, is_safe)
    }

    pub fn storing(&self) -> &BTreeSet<PodName> {
        &self.storing
    }

    /// Whether pods in reach have yet to stop, so that a snapshot that is stored now may not be the last.
    pub fn awaits_the_rounds_end(&self, round: Option<&ActiveRound>) -> bool {
        round.is_some_and(|round| {
            round.seats.taken().any(|seat| seat.lost.is_none() && self.storing.contains(&seat.pod))
        })
    }

    pub fn peers_for(&self, seat: Option<&Seat>) -> Vec<SocketAddr> {
        match seat {
            Some(seat) if seat.work.assignment.seat < SEATS_WITH_PEERS => self.peers.clone(),
            _ => Vec::new(),
        }
    }

    pub fn persist_request_for(&self, job: &JobState, pod: &PodName) -> Option<String> {
        job.settings.persist.clone().filter(|_| self.persister.as_ref() == Some(pod))
    }

    /// What the owner is told of the job's snapshots.
    pub fn summary(&self, job: &JobState) -> Checkpoints {
        Checkpoints { persisted: self.answer_to_persist(job), ..merge_reports(job) }
    }

    /// Reports a possible loss once no pod is left that could store the snapshot.
    fn confirm_loss(&mut self, job: &JobState, is_safe: bool) -> Option<Notice> {
        // If the job goes on, its next round counts what is lost.
        self.possible_loss.take_if(|loss| loss.round != job.rounds.latest() || !is_storing_the_last(job) || is_safe);
        let may_yet_store =
            |(pod, agent): (&PodName, &Agent)| agent.liveness.is_connected() && self.storing.contains(pod);
        let loss = self.possible_loss.take_if(|_| !job.latest_keepers().any(may_yet_store))?;
        Some(Notice::Warning("SnapshotLost", loss.message))
    }

    fn answer_to_persist(&self, job: &JobState) -> Option<Persisted> {
        let request = job.settings.persist.as_ref()?;
        let mut answers = job.agents.values().filter_map(|agent| agent.report.checkpoints.as_ref()?.persisted.as_ref());
        let answer = answers.find(|answer| answer.request == *request).cloned();
        let knows_all_pods = !matches!(job.activity, Activity::Reconnecting | Activity::Unreachable);
        let refusal = || Persisted { request: request.clone(), result: Err("no pod holds a snapshot".into()) };
        answer.or_else(|| (knows_all_pods && self.persister.is_none()).then(refusal))
    }
}

/// The keeper that a joining pod may prefetch from: the first pod's, until the round is about to stop.
pub fn donor(job: &JobState, round: &ActiveRound) -> Option<Donor> {
    if !matches!(round.phase, Phase::Running | Phase::AwaitingSave) {
        return None;
    }
    let checkpoints = job.agents.get(&round.seats.taken().next()?.pod)?.report.checkpoints.as_ref()?;
    checkpoints.donor.clone().filter(|donor| donor.path.len() <= MAX_PATH_BYTES)
}

/// Whether training has succeeded, and no pod has yet said that its last snapshot is in storage.
pub fn is_end_unstored(job: &JobState) -> bool {
    has_latest_round_succeeded(job) && !has_any_pod_stored(job)
}

/// The pods that are to go, and must stay until their snapshots are safe.
fn find_storing_pods(
    job: &JobState,
    round: Option<&ActiveRound>,
    is_safe: bool,
    clock: &mut Clock,
) -> BTreeSet<PodName> {
    let is_over = job.is_halted() || job.has_failed();
    let max_silence = if is_safe { job.settings.heartbeat_timeout } else { ONLY_COPY_WAIT };
    let is_handing_over = retirement::is_handing_over(job, round, clock.now);

    let mut storing = BTreeSet::new();
    for (pod, agent) in &job.agents {
        let is_pending = match agent.release() {
            _ if agent.keeper().is_none() => false,
            // Its round has yet to stop.
            _ if job.is_halted() && !job.has_failed() && round::seat_of(round, agent).is_some() => true,
            None if agent.is_dismissed() => agent.liveness.is_connected(),
            None => is_over || job.has_finished(agent) || retirement::retires(job, round, pod),
            // Until all have handed over, the edit may be undone, or storage may be needed after all.
            Some(Release::HandedOver) if is_handing_over && job.is_superseded(pod) => true,
            // The pods that it has given them to are going too.
            Some(Release::HandedOver) => is_over && !agent.report.leaving,
            Some(Release::Stored | Release::Lost(_)) => false,
        };
        if is_pending && !agent.liveness.is_silent_for(max_silence, clock) {
            storing.insert(pod.clone());
        }
    }
    // A new coordinator cannot tell what the pods hold before they have reconnected.
    let mut missing = job.takeover.missing_pods(&job.agents).peekable();
    if is_over
        && missing.peek().is_some()
        && job.takeover.waiting_since().is_some_and(|since| !clock.reached(since + FAILOVER_WAIT))
    {
        storing.extend(missing.cloned());
    }
    storing
}

/// What the pods of the latest round report: the last commit, and one problem of each kind.
fn merge_reports(job: &JobState) -> Checkpoints {
    let mut all = Checkpoints::default();
    let mut freshest = None;
    for (pod, agent) in &job.agents {
        let Some(seat) = agent.last_seat.filter(|seat| seat.round == job.rounds.latest()) else { continue };
        let Some(theirs) = &agent.report.checkpoints else { continue };
        // The first pod commits, but another does while it is away.
        let freshness = Some((theirs.stored_at_ms, Reverse(seat.index)));
        if theirs.stored_step.is_some() && freshness > freshest {
            freshest = freshness;
            all.stored_step = theirs.stored_step;
            all.stored_at_ms = theirs.stored_at_ms;
        }
        if agent.liveness.is_connected() {
            all.unstored_since_ms = all.unstored_since_ms.into_iter().chain(theirs.unstored_since_ms).min();
        }
        for (kind, message) in &theirs.problems {
            all.problems.entry(kind.clone()).or_insert_with(|| format!("pod {pod}: {message}"));
        }
    }
    all
}

/// Whether all pods of the latest round are to take its last snapshot to storage.
fn is_storing_the_last(job: &JobState) -> bool {
    job.is_halted() || job.has_failed() || has_latest_round_succeeded(job)
}

/// A pod that holds nothing reports `Stored` at once, so the stored step is checked too.
fn is_last_snapshot_stored(job: &JobState, round: Option<&ActiveRound>) -> bool {
    round.is_none() && has_any_pod_stored(job) && merge_reports(job).stored_step >= job.account.ledger.snapshot_step
}

fn has_latest_round_succeeded(job: &JobState) -> bool {
    job.latest_keepers().any(|(_, agent)| job.has_finished(agent))
}

fn has_any_pod_stored(job: &JobState) -> bool {
    job.latest_keepers().any(|(_, agent)| agent.release() == Some(&Release::Stored))
}
