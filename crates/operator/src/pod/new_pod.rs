//! What sets one new pod apart from the others in its pool.

use flexor_api::quantity::Amounts;
use flexor_rendezvous::PodName;

/// A pod to create.
#[derive(Clone, Debug, PartialEq)]
pub struct NewPod {
    /// Its name, which is DLRover's: `<job>-edljob-<pool>-<id>`.
    pub name: PodName,
    /// The name of its pool.
    pub pool: String,
    /// Its id within the job.
    pub id: u64,
    /// Its index within the pool.
    pub index: u32,
    /// The nodes that it must avoid.
    pub avoided_nodes: Vec<String>,
    /// Its main container's memory limit in bytes, if that is above the template's.
    pub memory: Option<u64>,
    /// Its CPU request, if that is above its pool's.
    pub millicores: Option<u64>,
    /// The node that the brain would like it on.
    pub preferred_node: Option<String>,
    /// Its main container's requests and limits, where they are not its pool's.
    pub resources: Amounts,
}
