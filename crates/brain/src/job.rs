//! What the allocator is told of a job.

use std::time::Duration;

use crate::{profile::Profile, resources::Resources};

/// A job of identical pods. Among jobs of equal priority, earlier ones come first.
#[derive(Clone, Debug)]
pub struct Job<'a> {
    /// A job of higher priority starts first, and takes all worthwhile growth first. It never takes another's minimum.
    pub priority: i32,
    /// What each pod asks for.
    pub pod: Resources,
    /// The nodes that its pods may go to, by their position in the cluster, in rising order.
    pub nodes: &'a [usize],
    /// The quota that its pods count against, by its position.
    pub quota: Option<usize>,
    /// The numbers of pods that it may have, in rising order.
    pub sizes: &'a [u32],
    /// The size to try first, while nothing has been measured of its workload.
    pub initial_size: u32,
    /// The node of each pod that it has.
    pub held: &'a [usize],
    /// Whether its pods may be moved to other nodes.
    pub may_move: bool,
    /// The step times of its workload.
    pub profile: &'a Profile,
    /// The steps that it has left, if that is known.
    pub steps_left: Option<f64>,
    /// The training time of all its pods so far. Without `steps_left`, it is the estimate of the work that is left.
    pub service: Duration,
    /// How long a resize stops it for.
    pub resize_cost: Duration,
    /// How long it has had its present size, or has been waiting to start.
    pub time_at_size: Duration,
}
