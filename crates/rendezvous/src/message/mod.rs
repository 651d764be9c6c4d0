//! The wire protocol: JSON in WebSocket text frames.
//!
//! An agent sends one [`Hello`] and then [`Report`]s. The coordinator sends [`Directive`]s.
//! Both ends must speak the same [`VERSION`]. Raise it with any change that the previous release would misread.

mod assignment;
mod checkpoints;
mod directive;
mod failure;
mod hello;
mod in_place;
mod milliseconds;
mod parameter_server;
mod report;
mod round_layout;

pub use assignment::{Assignment, Store};
pub use checkpoints::{Checkpoints, Donor, Persisted, Release};
pub use directive::{Directive, Order, Stage};
pub use failure::{Failure, FailureKind, Outcome};
pub use hello::{Flags, Hardware, Hello, Identity};
pub use in_place::{InPlaceSupport, Joiner, MAX_QUICK_PODS, Parked, QUICK_HEARTBEAT};
pub use parameter_server::{Addresses, MAX_TASKS, Task, TaskCounts, TaskId, TaskReport};
pub use report::{
    ColdImport, HealthCheckResult, Load, Offer, PendingCollective, Progress, Report, Restored, StackGroup, Stall,
    Usage, Work,
};
pub use round_layout::{MAX_HOSTS, MAX_HOSTS_WITHOUT_STRATEGY, RoundLayout, SourcedStrategy, StrategySource};

/// The version of the protocol, which is the first segment of the path that agents connect to.
pub const VERSION: &str = "v2";
/// The largest message. A larger one closes the connection.
pub const MAX_MESSAGE_BYTES: usize = 256 << 10;
/// The most workers in one pod.
pub const MAX_PROCESSES: u32 = 1024;
/// The most pods in one round.
pub const MAX_PODS: u32 = 100_000;
/// How many heartbeats each side sends in one heartbeat timeout.
pub const HEARTBEATS_PER_TIMEOUT: u32 = 5;
