//! What the owner is told for sizing the job.

use std::collections::BTreeSet;

use super::Coordinator;
use crate::{RoundMetrics, SizeConstraints, Usage};

impl Coordinator {
    pub(super) fn take_the_pulse(&self) -> Option<RoundMetrics> {
        let round = self.current.as_ref().filter(|round| !round.is_stopping() && !round.has_vacancies())?;
        let most = |one: Usage, other: Usage| Usage {
            millicores: one.millicores.max(other.millicores),
            memory_bytes: one.memory_bytes.max(other.memory_bytes),
            accelerator_percent: one.accelerator_percent.max(other.accelerator_percent),
            samples: one.samples.max(other.samples),
            total_steps: one.total_steps.max(other.total_steps),
        };
        Some(RoundMetrics {
            round: round.number,
            pods: round.size(),
            world_size: round.world_size,
            steps: round.progress.steps,
            trained: round.progress.trained,
            usage: round.taken().filter_map(|seat| seat.work.usage).reduce(most),
        })
    }

    /// Going by the spec, the launcher's flags and the script.
    pub(super) fn find_the_grain(&self) -> SizeConstraints {
        let bounds = self.bounds();
        let latest = self.agents.values().max_by_key(|agent| agent.arrival);
        let listed = self.roster.iter().flat_map(|roster| self.agents.keys().filter_map(|pod| roster.pods.get(pod)));
        let called = BTreeSet::from_iter(listed.map(|listing| listing.pool));
        let pools = called.into_iter().filter_map(|pool| bounds.pools.get(pool));
        SizeConstraints {
            least: pools.map(|(name, sizes)| (name.clone(), *sizes.start())).collect(),
            unit: bounds.unit,
            strategy: bounds.strategy,
            processes: latest.map(|agent| agent.identity.processes),
        }
    }
}
