//! `spec.queue`: a queue of Volcano or Kueue.

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A queue of another scheduler.
#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    /// The scheduler that owns the queue.
    pub scheduler: Scheduler,

    /// The name of Volcano's Queue, or of Kueue's LocalQueue.
    #[schemars(length(max = 63), regex(pattern = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub name: String,
}

/// The scheduler that owns a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[expect(missing_docs, reason = "documented variants do not make a plain `enum` in the CRD")]
pub enum Scheduler {
    Volcano,
    Kueue,
}
