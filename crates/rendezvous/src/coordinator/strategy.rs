//! Which strategy is in force, and what a round is told of it.

use std::{cmp::Reverse, collections::BTreeSet};

use flexor_api::{
    Problem,
    strategy::{Shape, Sizes},
};

use super::{
    Agent, Coordinator,
    membership::{Candidate, Precedence},
    round::{Current, Seat},
};
use crate::{
    Activity, MAX_HOSTS, MAX_HOSTS_UNASKED, Notice, PodPhase, RoundLayout, SourcedStrategy, Step, StrategySource,
};

/// How many rounds in a row may end for the script's strategy, with no step taken in between.
const MOST_OUTGROWN: u32 = 3;

/// What the coordinator has made of strategies.
#[derive(Debug, Default)]
pub struct Rulings {
    /// For the pods that may train.
    present: Ruling,
    /// For when pods of a newer spec have taken over, while there are any.
    next: Option<Ruling>,
    outgrown: u32,
}

/// The verdict on the strategy that some pods ask for. It is kept until that or their sizes change.
#[derive(Debug, Default)]
struct Ruling {
    wanted: Option<SourcedStrategy>,
    /// `None` until a pod of each pool has said how many workers it runs.
    sizes: Option<Sizes>,
    misfit: Option<String>,
    /// What is wrong with one pod's file. That keeps only the pod out.
    unreadable: Option<String>,
}

impl Rulings {
    pub fn in_force(&self) -> Option<&SourcedStrategy> {
        self.present.in_force()
    }

    /// Whether no round may start. One that runs goes on.
    pub fn bar_rounds(&self) -> bool {
        self.present.in_force().is_some() && self.present.misfit.is_some()
    }

    /// Why the strategy that the job asks for cannot be used.
    pub fn refusal(&self) -> Option<String> {
        self.next.as_ref().unwrap_or(&self.present).refusal().cloned()
    }

    pub fn refuse_newer_pods(&self) -> bool {
        self.next.as_ref().is_some_and(|next| next.refusal().is_some())
    }
}

impl Ruling {
    /// A checkpoint's strategy gives way where it cannot fit, since the script may be about to name another.
    fn in_force(&self) -> Option<&SourcedStrategy> {
        self.wanted.as_ref().filter(|wanted| self.misfit.is_none() || wanted.source > StrategySource::Checkpoint)
    }

    fn refusal(&self) -> Option<&String> {
        self.unreadable.as_ref().or(self.in_force().and(self.misfit.as_ref()))
    }
}

impl Coordinator {
    pub(super) fn review_strategy(&mut self) {
        let Rulings { present, next, outgrown } = std::mem::take(&mut self.rulings);
        if self.settings.strategy.is_none() && self.agents.values().all(|agent| agent.report.strategy.is_none()) {
            return;
        }
        let agents = || self.agents.iter().filter(|(_, agent)| !self.is_behind(agent));
        let mut pods = Vec::from_iter(agents().filter_map(|(pod, agent)| self.candidate(pod, agent)));
        pods.sort();
        let had_a_misfit = present.misfit.is_some();
        let present = self.rule(&pods, present);

        let held = || self.roster.iter().flat_map(|it| &it.pods).filter(|(_, it)| it.standing == PodPhase::Held);
        let renewed = BTreeSet::from_iter(held().map(|(_, listing)| listing.pool));
        pods.retain(|pod| !renewed.contains(&pod.pool));
        pods.extend(held().filter_map(|(pod, listing)| {
            let (precedence, processes) =
                (Precedence::Newcomer(listing.index), self.agents.get(pod)?.identity.processes);
            Some(Candidate { pool: listing.pool, precedence, pod: pod.clone(), processes, topology: None })
        }));
        let next = (!renewed.is_empty()).then(|| self.rule(&pods, next.unwrap_or_default()));

        if let Some(why) = present.misfit.as_ref().filter(|_| present.in_force().is_none() && !had_a_misfit) {
            let story = format!("the job does not take the strategy of its latest checkpoint, because {why}");
            self.notices.push_back(Notice::Warning("StrategyDropped", story));
        }
        self.rulings = Rulings { present, next, outgrown };
    }

    /// Whether the workers of `round` wait for another size, because they have named a strategy that theirs does not fit.
    pub(super) fn is_outgrown(&self, round: &Current) -> bool {
        let Some(SourcedStrategy { source: StrategySource::Script, document }) = self.rulings.in_force() else {
            return false;
        };
        let candidate = |seat: &Seat| self.candidate(&seat.pod, &self.agents[&seat.pod]);
        let members: Option<Vec<_>> = round.seats.iter().map(|seat| candidate(seat.as_ref()?)).collect();
        !self.rulings.bar_rounds() && members.is_some_and(|members| document.fit(&self.shapes(&members)).is_err())
    }

    /// Fails a job whose script sends it from one size to another for ever. Such restarts are charged nowhere else.
    pub(super) fn count_outgrown(&mut self, ended: &Current) {
        let before = if ended.progress.steps > Step(0) { 0 } else { self.rulings.outgrown };
        self.rulings.outgrown = before + u32::from(self.is_outgrown(ended));
        if self.rulings.outgrown > MOST_OUTGROWN {
            let why = "the script names another strategy at each size: name one, with `auto` or alternatives";
            self.activity = Activity::Failed("StrategyRefused", why.into());
        }
    }

    /// Whether `round` runs under a strategy that the spec no longer has.
    pub(super) fn is_outdated(&self, round: &Current) -> bool {
        let differs = |seat: &Seat| match &self.agents[&seat.pod].report.strategy {
            Some(Ok(SourcedStrategy { source: StrategySource::Job, document })) => {
                Some(document) != self.settings.strategy.as_ref()
            }
            _ => false,
        };
        self.settings.strategy.is_some() && round.taken().any(|seat| seat.has_begun && differs(seat))
    }

    /// For a round of `members`, which have all made an offer.
    pub(super) fn round_layout(&self, members: &[Candidate]) -> RoundLayout {
        let (shapes, strategy) = (self.shapes(members), self.rulings.in_force().cloned());
        let agent = |member: &Candidate| &self.agents[&member.pod];
        let hardware = |member| agent(member).identity.hardware.as_ref();
        let device_type = |(pool, shape): (usize, &Shape)| {
            let given = members.iter().filter(|member| member.pool == pool).find_map(hardware);
            given.map_or(&shape.pool, |hardware| &hardware.device_type).clone()
        };
        let vendors = BTreeSet::from_iter(members.iter().filter_map(hardware).map(|hardware| &hardware.vendor));
        let host = |member| Some((agent(member).report.offer?.beacon.ip(), member.processes, member.pool));
        let most_hosts = if strategy.is_some() || shapes.len() > 1 { MAX_HOSTS } else { MAX_HOSTS_UNASKED };
        RoundLayout {
            device_types: shapes.iter().enumerate().map(device_type).collect(),
            is_cross_vendor: vendors.len() > 1,
            excludes_stragglers: members.iter().any(|member| self.excludes_stragglers(&member.pod)),
            hosts: if members.len() <= most_hosts { members.iter().filter_map(host).collect() } else { Vec::new() },
            sizes: self.bounds().sizes(members),
            shapes,
            strategy,
        }
    }

    fn rule(&self, pods: &[Candidate], before: Ruling) -> Ruling {
        let unreadable = pods.iter().find_map(|Candidate { pod, .. }| {
            Some(format!("pod {pod} cannot use {:.2000}", self.agents[pod].report.strategy.as_ref()?.as_ref().err()?))
        });
        let mut sizes = self.bounds().sizes(pods);
        for (supply, pool) in sizes.pools.iter_mut().zip(self.roster.iter().flat_map(|roster| &roster.pools)) {
            supply.most = supply.most.max(pool.asked);
        }
        let sizes = Some(sizes).filter(|it| it.pools.iter().all(|pool| !pool.processes.is_empty()));
        let wanted = self.wanted_by(pods);
        if (&wanted, &sizes) == (&before.wanted, &before.sizes) {
            return Ruling { unreadable, ..before };
        }
        let misfit = wanted.as_ref().and_then(|SourcedStrategy { document, .. }| match &document.problems()[..] {
            [] => sizes.as_ref()?.check(document).err(),
            problems => Some(Problem::list(problems)),
        });
        Ruling { wanted, sizes, misfit, unreadable }
    }

    /// The spec's, else the best that a pod knows. Pods take on that of their round, so the latest round's first pod
    /// speaks for the job, whatever a file that has been edited since tells newer pods.
    fn wanted_by(&self, pods: &[Candidate]) -> Option<SourcedStrategy> {
        let agents = pods.iter().map(|candidate| &self.agents[&candidate.pod]);
        let known = agents.filter_map(|agent| Some((agent.report.strategy.as_ref()?.as_ref().ok()?, agent)));
        let seniority =
            |agent: &Agent| (agent.seat.map(|(round, seat)| (round, Reverse(seat))), Reverse(agent.arrival));
        let of_pods = || Some(known.max_by_key(|(known, agent)| (known.source, seniority(agent)))?.0.clone());
        self.settings
            .strategy
            .clone()
            .map(|document| SourcedStrategy { source: StrategySource::Job, document })
            .or_else(of_pods)
    }

    fn shapes(&self, members: &[Candidate]) -> Vec<Shape> {
        let pods = |pool| members.iter().filter(move |member| member.pool == pool).map(|member| member.processes);
        self.bounds().pools.iter().enumerate().map(|(pool, (name, _))| Shape::of(name, pods(pool))).collect()
    }
}
