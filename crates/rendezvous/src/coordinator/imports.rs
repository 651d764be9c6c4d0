//! Passes on what one pod has learnt about preloading the script's imports to the standbys of all pods.

use std::sync::Arc;

use super::agent::Agent;
use crate::{ColdImport, PodPhase, Report, Roster};

/// These two keep a directive short.
const MAX_COLD_IMPORTS: usize = 32;
const MAX_COLD_IMPORT_BYTES: usize = 1024;

#[derive(Debug, Default)]
pub struct Imports {
    preloaded: Arc<[String]>,
    cold: Arc<[ColdImport]>,
}

impl Imports {
    /// The modules that a joining pod should preload.
    pub fn preloaded(&self) -> Arc<[String]> {
        self.preloaded.clone()
    }

    /// The imports that no pod may preload.
    pub fn cold(&self) -> Arc<[ColdImport]> {
        self.cold.clone()
    }

    /// Takes the imports out of a new `report` from `agent`.
    pub fn record(&mut self, agent: Option<&Agent>, report: &mut Report) {
        let preloaded = std::mem::take(&mut report.imports);
        if !preloaded.is_empty() && preloaded != *self.preloaded {
            self.preloaded = preloaded.into();
        }
        let reported_before = agent.and_then(|agent| agent.report.cold_import.as_ref());
        if let Some(cold) = report.cold_import.as_ref().filter(|&cold| Some(cold) != reported_before) {
            self.add_cold(cold);
        }
    }

    /// Forgets the cold imports while pods of a newer spec take over, since those may run another script.
    pub fn follow_roster(&mut self, roster: &Roster) {
        if roster.pods.values().any(|entry| matches!(entry.phase, PodPhase::Held | PodPhase::Superseded)) {
            self.cold = Arc::default();
        }
    }

    fn add_cold(&mut self, cold: &ColdImport) {
        let is_new = self.cold.iter().all(|known| known.target != cold.target);
        let is_short = cold.target.len() + cold.why.len() <= MAX_COLD_IMPORT_BYTES;
        if is_new && is_short && self.cold.len() < MAX_COLD_IMPORTS {
            self.cold = self.cold.iter().chain([cold]).cloned().collect();
        }
    }
}
