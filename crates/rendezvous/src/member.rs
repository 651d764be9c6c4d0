//! The agent's state machine: what each directive, a lost connection and a wish to leave mean for its workers.
//!
//! Like the coordinator, it has no sockets, no processes and no clock.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::{Assignment, Directive, Order, Outcome, Stage};

/// One pod's side of the protocol.
#[derive(Debug)]
pub struct Member {
    grace: Duration,
    /// The latest directive. It is kept while there is no connection.
    directive: Option<Directive>,
    /// Why there is no connection, while there is none.
    disconnected: Option<String>,
    round: Option<Assignment>,
    check: Option<Assignment>,
    leaving_since: Option<Instant>,
    /// Whether the latest workers were started as joiners, and have had no round.
    has_joiners: bool,
    /// As it was when the directive was last acted on.
    occupancy: Occupancy,
}

/// What a pod has running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupancy {
    /// Nothing is left of its last round or health check.
    Idle,
    /// Its workers are parked, or are joiners that are ready. They can take a round that goes on in place.
    Waiting,
    /// Anything else.
    Busy,
}

/// What an agent is to do with its workers. Doing one twice changes nothing.
#[derive(Clone, Debug, PartialEq)]
pub enum AgentAction {
    /// Start them or, if the round is in place, have them join it.
    Begin(Assignment),
    /// Start them as joiners, with a provisional seat.
    Prepare(Assignment),
    /// Tell them the round's stage.
    Enter(Stage),
    /// Stop them. If they already have an outcome, that is kept.
    Stop {
        /// What to report.
        outcome: Outcome,
        /// Whether they get the pod's whole grace period.
        planned: bool,
    },
    /// Start a health check.
    Check(Assignment),
    /// End the health check, if one is under way.
    CancelHealthCheck,
}

/// Where the snapshots of a pod that is to go must be first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// With pods that stay, or failing that in storage.
    Peers,
    /// In storage.
    Storage,
}

impl Member {
    /// The member of a pod that has `grace` to leave in.
    pub fn new(grace: Duration) -> Self {
        Self {
            grace,
            directive: None,
            disconnected: None,
            round: None,
            check: None,
            leaving_since: None,
            has_joiners: false,
            occupancy: Occupancy::Idle,
        }
    }

    /// The latest directive.
    pub fn directive(&self) -> Option<&Directive> {
        self.directive.as_ref()
    }

    /// Why there is no connection.
    pub fn disconnect_reason(&self) -> Option<&str> {
        self.disconnected.as_deref()
    }

    /// Whether it will exit once it is idle.
    pub fn is_leaving(&self) -> bool {
        self.leaving_since.is_some()
    }

    /// Where its snapshots must go once its workers have stopped. `None` if the pod stays.
    pub fn destination(&self) -> Option<Destination> {
        match &self.directive {
            Some(Directive { order: Order::Succeed | Order::Fail(_), .. }) => Some(Destination::Storage),
            // Not before the round has closed: other pods may still be writing their parts.
            Some(Directive { order: Order::Wait { .. }, halted: true, .. }) => Some(Destination::Storage),
            Some(Directive { retires: true, .. }) => Some(Destination::Peers),
            _ => self.is_leaving().then_some(Destination::Peers),
        }
    }

    /// Takes a directive.
    pub fn handle_directive(&mut self, directive: Directive, occupancy: Occupancy, now: Instant) -> Vec<AgentAction> {
        if matches!(directive.order, Order::Leave(_)) {
            self.leave(now);
        }
        self.directive = Some(directive);
        self.disconnected = None;
        self.obey(occupancy)
    }

    /// Acts on the directive again if the occupancy has changed, since an order may have had to wait for that.
    pub fn handle_occupancy(&mut self, occupancy: Occupancy) -> Vec<AgentAction> {
        let is_due = occupancy != self.occupancy && self.disconnected.is_none();
        if is_due { self.obey(occupancy) } else { Vec::new() }
    }

    /// Notes that there is no connection. If there was one until now, returns the neighbour's beacon and a timeout.
    /// Until it reconnects, the caller must call [`Self::handle_isolation`] if the beacon is silent for that long.
    pub fn handle_disconnect(&mut self, why: String) -> Option<(SocketAddr, Duration)> {
        let was_connected = self.disconnected.replace(why).is_none();
        Some((self.round?.neighbour, self.directive.as_ref()?.heartbeat_timeout))
            .filter(|_| was_connected && !self.has_joiners)
    }

    /// The next pod is out of reach as well as the coordinator, so the others may go on without this one.
    pub fn handle_isolation(&self) -> AgentAction {
        AgentAction::Stop { outcome: Outcome::Fenced, planned: false }
    }

    /// Begins to leave the job.
    pub fn leave(&mut self, now: Instant) {
        self.leaving_since.get_or_insert(now);
    }

    /// The actions that are due without a directive, and when to ask again.
    ///
    /// A pod that leaves has the coordinator stop all pods together. If that does not happen, it stops alone.
    pub fn advance(&self, now: Instant) -> (Vec<AgentAction>, Option<Instant>) {
        let deadline = self.leaving_since.map(|since| since + self.grace / 2);
        let waits_until = deadline.filter(|&deadline| self.disconnected.is_none() && now < deadline);
        let stops_alone = self.is_leaving() && waits_until.is_none();
        // Joiners hold nothing that could be lost, and would wait for ever if the coordinator has gone for good.
        let stops_alone = stops_alone || (self.has_joiners && self.disconnected.is_some());
        let stop = stops_alone.then_some(AgentAction::Stop { outcome: Outcome::Stopped, planned: true });
        let call_off = (self.is_leaving() || self.disconnected.is_some()).then_some(AgentAction::CancelHealthCheck);
        (stop.into_iter().chain(call_off).collect(), waits_until)
    }

    fn obey(&mut self, occupancy: Occupancy) -> Vec<AgentAction> {
        self.occupancy = occupancy;
        let Some(directive) = &self.directive else { return Vec::new() };
        let is_idle = occupancy == Occupancy::Idle;
        let is_leaving = self.is_leaving();
        let mut actions = Vec::new();
        match directive.order {
            Order::Round { assignment, .. } => {
                let is_free = is_idle || (assignment.is_in_place && occupancy == Occupancy::Waiting);
                if is_free && self.round.is_none_or(|own| own.round < assignment.round) {
                    self.has_joiners = false;
                    actions.push(AgentAction::Begin(*self.round.insert(assignment)));
                }
            }
            Order::HealthCheck { assignment, .. } if is_idle && self.check != Some(assignment) => {
                actions.push(AgentAction::Check(*self.check.insert(assignment)));
            }
            _ => {
                if let Some(assignment) = directive.prepare.filter(|_| is_idle && !is_leaving) {
                    self.has_joiners = true;
                    actions.push(AgentAction::Prepare(assignment));
                }
            }
        }
        if !matches!(directive.order, Order::HealthCheck { abandon: false, .. }) {
            actions.push(AgentAction::CancelHealthCheck);
        }

        let stop = |planned| Some(AgentAction::Stop { outcome: Outcome::Stopped, planned: planned || is_leaving });
        actions.extend(match (&directive.order, self.round) {
            (Order::Wait { .. }, _)
                if directive.keeps_workers && (self.has_joiners || occupancy == Occupancy::Waiting) =>
            {
                None
            }
            _ if self.has_joiners => stop(false),
            (_, None) => None,
            (Order::Round { assignment, .. }, Some(own)) if assignment.round < own.round => None,
            (&Order::Round { assignment, stage: Stage::Stop { planned } }, Some(own)) if assignment == own => {
                stop(planned)
            }
            (&Order::Round { assignment, stage }, Some(own)) if assignment == own => Some(AgentAction::Enter(stage)),
            _ => stop(false),
        });
        actions
    }
}
