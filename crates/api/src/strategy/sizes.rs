//! Finds the sizes that a strategy fits.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::{Shape, Strategy, Variant, fit::greatest_common_divisor};

/// How many more pods each pool may get, when looking for a larger size to suggest.
const MAX_EXTRA_PODS: u32 = 1024;
/// A search stops after this many steps, with its best result so far. Only several wide pools can need more.
const MAX_SEARCH_STEPS: u32 = 200_000;

/// The sizes that a round may have, before the strategy is considered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllowedSizes {
    /// In rank order.
    pub pools: Vec<PoolRange>,
    /// The pods of all pools together are a multiple of this.
    pub unit: u32,
}

/// The pods that one pool may give.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolRange {
    /// Its name.
    pub pool: String,
    /// The fewest pods.
    pub minimum: u32,
    /// The most pods.
    pub maximum: u32,
    /// The workers in each pod, in the order in which pods are taken. Pods past the end of it are like the first.
    pub processes: Vec<u32>,
}

impl AllowedSizes {
    /// The pods of each pool in the round with the most ranks that `strategy` fits. Later pools shrink first.
    pub fn largest(&self, strategy: &Strategy) -> Option<Vec<u32>> {
        let mut best = None;
        for variant in strategy.variants() {
            let mut search = Search::new(self, &variant, strategy.layers, best);
            search.descend(Prefix::default());
            best = search.best;
        }
        best.map(|(_, pods)| pods)
    }

    /// The nearest round that `strategy` fits, if pools had more pods to give.
    pub fn next_above(&self, strategy: &Strategy) -> Option<Vec<u32>> {
        let with =
            |more| self.with_each_pool(|pool| pool.maximum = pool.maximum.saturating_add(more)).largest(strategy);
        with(MAX_EXTRA_PODS)?;
        with(Vec::from_iter(0..MAX_EXTRA_PODS).partition_point(|&more| with(more).is_none()) as u32)
    }

    /// Refuses a strategy that fits none of them, with the arithmetic and the nearest sizes that it does fit.
    pub fn check(&self, strategy: &Strategy) -> Result<(), String> {
        if self.largest(strategy).is_some() {
            return Ok(());
        }
        let maximum = Vec::from_iter(self.pools.iter().map(|pool| pool.maximum));
        let shapes = Vec::from_iter(self.pools.iter().map(|pool| Shape::of(&pool.pool, pool.pods())));
        let why = match strategy.fit(&shapes) {
            Err(misfit) => misfit.to_string(),
            Ok(_) => format!("the number of pods is no multiple of the size unit, {}", self.unit),
        };
        let nearest = [self.with_each_pool(|pool| pool.minimum = 1).largest(strategy), self.next_above(strategy)];
        let nearest = Vec::from_iter(nearest.iter().flatten().map(|pods| self.describe(pods)));
        let advice = match nearest.is_empty() {
            true => "No number of such pods was found to fit: change the strategy, or the workers in a pod".into(),
            false => format!("It would fit {}. Allow that, or list an alternative", nearest.join(", or ")),
        };
        Err(format!("the strategy fits no size that the job allows. With {}, {why}. {advice}", self.describe(&maximum)))
    }

    fn with_each_pool(&self, change: impl Fn(&mut PoolRange)) -> Self {
        let mut changed = self.clone();
        changed.pools.iter_mut().for_each(change);
        changed
    }

    fn describe(&self, pods: &[u32]) -> String {
        let counted = |count: u32, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let one = |(pool, &count): (&PoolRange, &u32)| {
            let name = if self.pools.len() > 1 { format!(" in {}", pool.pool) } else { String::new() };
            format!("{} of {}{name}", counted(count, "pod"), counted(pool.processes_of(0), "worker"))
        };
        Vec::from_iter(self.pools.iter().zip(pods).map(one)).join(" and ")
    }
}

impl PoolRange {
    fn processes_of(&self, pod: usize) -> u32 {
        self.processes.get(pod).or(self.processes.first()).copied().unwrap_or(1)
    }

    fn pods(&self) -> impl Iterator<Item = u32> {
        (0..self.maximum as usize).map(|pod| self.processes_of(pod))
    }

    /// Each number of pods that `variant` does not rule out by itself, the largest first.
    fn choices(&self, variant: &Variant) -> Vec<Choice> {
        let mut shape = Shape::of(&self.pool, []);
        let mut choices = Vec::new();
        for (processes, pods) in self.pods().zip(1..) {
            shape.add_pod(processes);
            if let Some(stages) = variant.own_stages(&shape).filter(|_| pods >= self.minimum) {
                choices.push(Choice { pods, ranks: shape.ranks, per_pod: shape.per_pod, stages });
            }
        }
        choices.reverse();
        choices
    }
}

#[derive(Clone, Copy)]
struct Choice {
    pods: u32,
    ranks: u32,
    per_pod: u32,
    stages: u32,
}

/// A summary of the choices for the earlier pools. The rest of the search depends on nothing else.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Prefix {
    pools: usize,
    ranks: u64,
    per_pod: u32,
    stages: u32,
    /// The pods beyond a multiple of the unit.
    remainder: u32,
}

/// Branch and bound over the pools, for one variant.
struct Search<'a> {
    variant: &'a Variant,
    layers: Option<u32>,
    unit: u32,
    max_ranks: u64,
    choices: Vec<Vec<Choice>>,
    /// The pods chosen for each pool on the current branch.
    pods: Vec<u32>,
    shapes: Vec<Shape>,
    seen: HashSet<Prefix>,
    steps: u32,
    /// The most ranks so far, and their pods.
    best: Option<(u64, Vec<u32>)>,
}

impl<'a> Search<'a> {
    fn new(sizes: &AllowedSizes, variant: &'a Variant, layers: Option<u32>, best: Option<(u64, Vec<u32>)>) -> Self {
        Self {
            variant,
            layers,
            unit: sizes.unit.max(1),
            max_ranks: variant.max_ranks(layers, sizes.pools.iter().flat_map(|pool| &pool.processes).copied().max()),
            choices: sizes.pools.iter().map(|pool| pool.choices(variant)).collect(),
            pods: vec![0; sizes.pools.len()],
            shapes: sizes.pools.iter().map(|pool| Shape::of(&pool.pool, [])).collect(),
            seen: HashSet::new(),
            steps: 0,
            best,
        }
    }

    fn descend(&mut self, prefix: Prefix) {
        let Prefix { pools: pool, ranks, .. } = prefix;
        if pool == self.pods.len() {
            if prefix.remainder == 0 && self.variant.meshes(self.layers, &self.shapes).is_ok() {
                self.best = Some((ranks, self.pods.clone()));
            }
            return;
        }
        if !self.seen.insert(prefix) {
            return;
        }
        let later = |end: fn(&[Choice]) -> Option<&Choice>| -> Option<u64> {
            self.choices[pool + 1..].iter().map(|choices| Some(u64::from(end(choices)?.ranks))).sum()
        };
        let Some(most_later) = later(<[_]>::first) else { return };
        let Some(least_later) = later(<[_]>::last) else { return };
        let too_large =
            self.choices[pool].partition_point(|it| ranks + u64::from(it.ranks) + least_later > self.max_ranks);
        for index in too_large..self.choices[pool].len() {
            let choice = self.choices[pool][index];
            let ranks = ranks + u64::from(choice.ranks);
            let upper_bound = self.max_ranks.min(ranks + most_later);
            self.steps += 1;
            if self.steps > MAX_SEARCH_STEPS || self.best.as_ref().is_some_and(|(best, _)| upper_bound <= *best) {
                return;
            }
            self.pods[pool] = choice.pods;
            self.shapes[pool].ranks = choice.ranks;
            self.shapes[pool].per_pod = choice.per_pod;
            self.descend(Prefix {
                pools: pool + 1,
                ranks,
                per_pod: greatest_common_divisor(prefix.per_pod, choice.per_pod),
                stages: prefix.stages.saturating_add(choice.stages),
                remainder: (prefix.remainder + choice.pods) % self.unit,
            });
        }
    }
}
