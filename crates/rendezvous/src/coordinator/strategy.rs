//! Which parallelism strategy is in force, and whether it fits the job's pods.

use std::{cmp::Reverse, collections::BTreeSet};

use flexor_api::{Problem, strategy::AllowedSizes};

use super::{
    agent::Agent,
    job_state::JobState,
    membership::{Bounds, Candidate, Precedence},
    round::ActiveRound,
    seat::Seat,
};
use crate::{Activity, Notice, PodPhase, SourcedStrategy, Step, StrategySource};

/// How many rounds in a row may end because the script's strategy needs another size, with no step taken in between.
const MAX_SIZE_MISMATCHES: u32 = 3;

#[derive(Debug, Default)]
pub struct Strategies {
    /// For the pods that may train.
    present: Evaluation,
    /// For when pods of a newer spec have taken over, while there are any.
    next: Option<Evaluation>,
    size_mismatches: u32,
}

/// The strategy that some pods ask for, and whether it fits them. It is checked again only if it or their sizes change.
#[derive(Debug, Default)]
struct Evaluation {
    wanted: Option<SourcedStrategy>,
    /// `None` until a pod of each pool has said how many workers it runs.
    sizes: Option<AllowedSizes>,
    /// Why it is invalid, or fits none of the sizes.
    problem: Option<String>,
    /// What is wrong with one pod's file. That keeps only this pod out.
    unreadable_file: Option<String>,
}

impl Strategies {
    /// Brings itself up to date. Returns a warning when the strategy of the latest checkpoint has to be dropped.
    pub fn review(&mut self, job: &JobState) -> Option<Notice> {
        if job.settings.strategy.is_none() && job.agents.values().all(|agent| agent.report.strategy.is_none()) {
            *self = Self::default();
            return None;
        }
        let agents = job.agents.iter().filter(|(_, agent)| !job.has_finished(agent));
        let mut pods = Vec::from_iter(agents.filter_map(|(pod, agent)| Candidate::of(job, pod, agent)));
        pods.sort();
        let had_a_problem = self.present.problem.is_some();
        self.present.update(job, &pods);
        match pods_after_update(job, pods) {
            Some(pods) => self.next.get_or_insert_default().update(job, &pods),
            None => self.next = None,
        }

        let why = self.present.problem.as_ref().filter(|_| self.in_force().is_none() && !had_a_problem)?;
        let message = format!("the job does not take the strategy of its latest checkpoint, because {why}");
        Some(Notice::Warning("StrategyDropped", message))
    }

    pub fn in_force(&self) -> Option<&SourcedStrategy> {
        self.present.in_force()
    }

    /// Whether no round may start. One that is running goes on.
    pub fn blocks_new_rounds(&self) -> bool {
        self.in_force().is_some() && self.present.problem.is_some()
    }

    /// Why the strategy that the job asks for cannot be used.
    pub fn refusal(&self) -> Option<String> {
        self.next.as_ref().unwrap_or(&self.present).refusal().cloned()
    }

    pub fn refuses_newer_pods(&self) -> bool {
        self.next.as_ref().is_some_and(|next| next.refusal().is_some())
    }

    /// Whether the workers of `round` have named a strategy that does not fit its size, and now wait for one that does.
    pub fn needs_another_size(&self, job: &JobState, round: &ActiveRound) -> bool {
        let Some(SourcedStrategy { source: StrategySource::Script, document }) = self.in_force() else {
            return false;
        };
        if self.blocks_new_rounds() || round.seats.has_vacancies() {
            return false;
        }
        let candidate = |seat: &Seat| Candidate::of(job, &seat.pod, &job.agents[&seat.pod]);
        let members: Option<Vec<_>> = round.seats.taken().map(candidate).collect();
        members.is_some_and(|members| document.fit(&Bounds::of(job, None).shapes(&members)).is_err())
    }

    /// Call this for each round that closes. Returns the job's failure if its script keeps sending it from one size to
    /// another. Such restarts are charged nowhere else.
    pub fn count_size_mismatch(&mut self, job: &JobState, closed: &ActiveRound) -> Option<Activity> {
        if closed.progress.steps > Step(0) {
            self.size_mismatches = 0;
        }
        self.size_mismatches += u32::from(self.needs_another_size(job, closed));
        let why = "the script names another strategy at each size: name one, with `auto` or alternatives";
        (self.size_mismatches > MAX_SIZE_MISMATCHES).then(|| Activity::Failed("StrategyRefused", why.into()))
    }

    /// Whether `round` runs under a strategy that the spec no longer has.
    pub fn is_outdated(&self, job: &JobState, round: &ActiveRound) -> bool {
        let Some(in_spec) = &job.settings.strategy else { return false };
        let differs = |seat: &Seat| match &job.agents[&seat.pod].report.strategy {
            Some(Ok(SourcedStrategy { source: StrategySource::Job, document })) => document != in_spec,
            _ => false,
        };
        round.seats.taken().any(|seat| seat.has_begun && differs(seat))
    }
}

impl Evaluation {
    fn update(&mut self, job: &JobState, pods: &[Candidate]) {
        self.unreadable_file = pods.iter().find_map(|Candidate { pod, .. }| {
            Some(format!("pod {pod} cannot use {:.2000}", job.agents[pod].report.strategy.as_ref()?.as_ref().err()?))
        });
        let wanted = wanted_by(job, pods);
        let sizes = possible_sizes(job, pods);
        if wanted == self.wanted && sizes == self.sizes {
            return;
        }
        self.problem = wanted.as_ref().and_then(|SourcedStrategy { document, .. }| match &document.problems()[..] {
            [] => sizes.as_ref()?.check(document).err(),
            problems => Some(Problem::list(problems)),
        });
        self.wanted = wanted;
        self.sizes = sizes;
    }

    /// A checkpoint's strategy is dropped where it cannot fit, since the script may be about to name another.
    fn in_force(&self) -> Option<&SourcedStrategy> {
        self.wanted.as_ref().filter(|wanted| self.problem.is_none() || wanted.source > StrategySource::Checkpoint)
    }

    fn refusal(&self) -> Option<&String> {
        self.unreadable_file.as_ref().or(self.in_force().and(self.problem.as_ref()))
    }
}

/// What `pods` become once the pods of a newer spec have taken their pools over. `None` if there are no such pods.
fn pods_after_update(job: &JobState, mut pods: Vec<Candidate>) -> Option<Vec<Candidate>> {
    let roster = job.roster.as_ref()?;
    let newer = || roster.pods.iter().filter(|(_, entry)| entry.phase == PodPhase::Held);
    let updated_pools = BTreeSet::from_iter(newer().map(|(_, entry)| entry.pool));
    if updated_pools.is_empty() {
        return None;
    }
    pods.retain(|pod| !updated_pools.contains(&pod.pool));
    pods.extend(newer().filter_map(|(pod, entry)| {
        let precedence = Precedence::Newcomer(entry.index);
        let processes = job.agents.get(pod)?.identity.processes;
        Some(Candidate { pool: entry.pool, precedence, pod: pod.clone(), processes, topology: None })
    }));
    Some(pods)
}

/// The sizes that the job may have, up to those that its spec asks for. `None` until each pool has one of `pods`.
fn possible_sizes(job: &JobState, pods: &[Candidate]) -> Option<AllowedSizes> {
    let mut sizes = Bounds::of(job, None).sizes(pods);
    for (supply, pool) in sizes.pools.iter_mut().zip(job.roster.iter().flat_map(|roster| &roster.pools)) {
        supply.maximum = supply.maximum.max(pool.spec_replicas);
    }
    sizes.pools.iter().all(|pool| !pool.processes.is_empty()).then_some(sizes)
}

/// The spec's strategy, or else the one with the strongest source that a pod reports. Pods take on the strategy of
/// their round, so a tie goes to the latest round's first pod, and not to a newer pod whose file has since been edited.
fn wanted_by(job: &JobState, pods: &[Candidate]) -> Option<SourcedStrategy> {
    if let Some(document) = job.settings.strategy.clone() {
        return Some(SourcedStrategy { source: StrategySource::Job, document });
    }
    let agents = pods.iter().map(|candidate| &job.agents[&candidate.pod]);
    let reported = agents.filter_map(|agent| Some((agent.report.strategy.as_ref()?.as_ref().ok()?, agent)));
    let seniority = |agent: &Agent| (agent.last_seat.map(|it| (it.round, Reverse(it.index))), Reverse(agent.arrival));
    let (strategy, _) = reported.max_by_key(|(strategy, agent)| (strategy.source, seniority(agent)))?;
    Some(strategy.clone())
}
