//! How the pods of a job agree on rounds.
//!
//! Agents send their whole state in each [`Report`], and the [`Coordinator`] answers with the whole
//! of what it wants in each [`Directive`]. Both repeat as heartbeats. A lost message or connection
//! therefore needs no repair, and a new coordinator rebuilds itself from the first reports.
//!
//! The coordinator has no sockets and no clock, and nor has the agents' [`Member`]. [`Host`] gives the first a clock,
//! and [`server`] and [`client`] give them a wire. A parameter-server job has a [`ParameterServerCoordinator`] in its place.

mod allowance;
pub mod client;
mod clock;
mod coordinate;
mod coordinator;
mod host;
mod ids;
mod member;
mod message;
mod notice;
mod remedy;
mod round_layout;
pub mod server;
mod settings;
mod task;
mod tasks;
mod view;

pub use coordinate::Coordinate;
pub use coordinator::{Coordinator, PriorState, Refusal};
pub use host::Host;
pub use ids::{PodName, Rank, Round, Step};
pub use member::{AgentAction, Destination, Member};
pub use message::*;
pub use notice::{Cause, ContainerFailure, LossReason, Notice, Remedy, Restart};
pub use round_layout::{Hardware, MAX_HOSTS, MAX_HOSTS_UNASKED, RoundLayout, SourcedStrategy, StrategySource};
pub use settings::{ONLY_POOL, PodPhase, PoolSize, Roster, RosterEntry, Rule, Settings};
pub use task::{Addresses, MAX_TASKS, Route, Sizes, Task, TaskId, TaskReport};
pub use tasks::ParameterServerCoordinator;
pub use view::{Activity, AgentState, JobProgress, RoundMetrics, ServerLoad, Shortfall, SizeConstraints, View};

/// The cryptography behind every TLS connection. Name it always: rustls panics if it has to choose between two.
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in a fraction of aws-lc's time")]
    rustls::crypto::ring::default_provider()
}
