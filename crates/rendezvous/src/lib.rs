//! How the pods of a job agree on rounds.
//!
//! Agents send their whole state in each [`Report`], and the coordinator answers with all that it wants in each
//! [`Directive`]. Both repeat as heartbeats. A lost message or connection therefore needs no repair, and a new
//! coordinator rebuilds itself from the first reports.
//!
//! There are three state machines, with no sockets and no clock: [`Coordinator`] for an all-reduce job,
//! [`ParameterServerCoordinator`] for a parameter-server job, and [`Member`] for an agent. [`Host`] runs a coordinator
//! on the real clock, and [`server`] and [`client`] carry the messages.
//!
//! Both coordinators implement [`AnyCoordinator`], and share `admission`, `incident`, `liveness`, `remedy`,
//! `restart_budget`, `round_numbers` and `takeover`.

mod admission;
mod any_coordinator;
pub mod client;
mod clock;
mod coordinator;
mod host;
mod ids;
mod incident;
mod liveness;
mod member;
mod message;
mod notice;
mod parameter_server;
mod rate_limit;
mod remedy;
mod restart_budget;
mod roster;
mod round_numbers;
pub mod server;
mod settings;
mod takeover;
mod view;

pub use admission::Refusal;
pub use any_coordinator::AnyCoordinator;
pub use coordinator::Coordinator;
pub use host::Host;
pub use ids::{PodName, Rank, Round, Step};
pub use incident::{Cause, ContainerFailure, LossReason};
pub use member::{AgentAction, Destination, Member, Occupancy};
pub use message::*;
pub use notice::{Notice, Restart};
pub use parameter_server::ParameterServerCoordinator;
pub use remedy::Remedy;
pub use roster::{DEFAULT_POOL, PodPhase, PoolSize, Roster, RosterEntry, Route};
pub use settings::{Rule, Settings};
pub use takeover::PriorState;
pub use view::{Activity, AgentState, JobProgress, RoundMetrics, ServerLoad, Shortfall, SizeConstraints, View};

/// The cryptography behind every TLS connection. Always pass it: rustls panics if it has to choose between two.
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds in a fraction of aws-lc's time")]
    rustls::crypto::ring::default_provider()
}
