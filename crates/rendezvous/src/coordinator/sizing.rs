//! What the owner is told so that it can choose the job's size.

use std::collections::BTreeSet;

use super::{job_state::JobState, membership::Bounds, round::ActiveRound};
use crate::{RoundMetrics, SizeConstraints, SourcedStrategy, Usage};

/// `None` unless the whole round is training.
pub fn round_metrics(round: &ActiveRound) -> Option<RoundMetrics> {
    if round.is_stopping() || round.seats.has_vacancies() {
        return None;
    }
    let peak = |one: Usage, other: Usage| Usage {
        millicores: one.millicores.max(other.millicores),
        memory_bytes: one.memory_bytes.max(other.memory_bytes),
        accelerator_percent: one.accelerator_percent.max(other.accelerator_percent),
        samples: one.samples.max(other.samples),
        total_steps: one.total_steps.max(other.total_steps),
    };
    Some(RoundMetrics {
        round: round.number(),
        pods: round.seats.count(),
        world_size: round.world_size,
        steps: round.progress.steps,
        trained: round.progress.trained,
        usage: round.seats.taken().filter_map(|seat| seat.work.usage).reduce(peak),
    })
}

/// The constraints from the spec, the launcher's flags and the script.
pub fn size_constraints(job: &JobState, strategy: Option<&SourcedStrategy>) -> SizeConstraints {
    let bounds = Bounds::of(job, strategy);
    let newest_agent = job.agents.values().max_by_key(|agent| agent.arrival);
    let connected_pools = BTreeSet::from_iter(job.agents.keys().filter_map(|pod| Some(job.roster_entry(pod)?.pool)));
    let pools = connected_pools.into_iter().filter_map(|pool| bounds.pools.get(pool));
    SizeConstraints {
        min_pods: pools.map(|(name, sizes)| (name.clone(), *sizes.start())).collect(),
        unit: bounds.unit,
        strategy: bounds.strategy,
        processes: newest_agent.map(|agent| agent.identity.processes),
    }
}
