//! What the coordinator knows of one agent.

use std::{net::SocketAddr, time::Instant};

use crate::{Assignment, Identity, Joiner, Parked, Release, Report, Round, Settings, Work, liveness::Liveness};

#[derive(Debug)]
pub struct Agent {
    pub identity: Identity,
    /// Its latest report, without what the coordinator keeps elsewhere: its work, its imports and its health check.
    pub report: Report,
    /// Its position in the order in which agents first connected.
    pub arrival: u32,
    pub liveness: Liveness,
    /// The latest seat that it was given. It keeps that after the round, whose snapshots it may still hold.
    pub last_seat: Option<SeatId>,
    pub health: Health,
    pub workers: LiveWorkers,
}

/// The workers that a pod has beside those that train in a round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LiveWorkers {
    None,
    Parked(Parked),
    /// They were parked, and are being stopped.
    Stopping,
    /// See [`Joiner`] for these three.
    Preparing,
    Ready,
    GaveUp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SeatId {
    pub round: Round,
    pub index: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Health {
    Untested,
    /// No round starts before it has had a health check.
    Suspect,
    Cleared,
    /// It is to leave for this reason, once no round needs it.
    Dismissed(String),
}

impl Agent {
    pub fn new(identity: Identity, arrival: u32, now: Instant) -> Self {
        Self {
            identity,
            report: Report::default(),
            arrival,
            liveness: Liveness::new(now),
            last_seat: None,
            health: Health::Untested,
            workers: LiveWorkers::None,
        }
    }

    pub fn take_seat(&mut self, assignment: &Assignment) {
        self.last_seat = Some(assignment.into());
        self.health = Health::Cleared;
    }

    /// Whether its latest seat is that of `assignment`.
    pub fn was_given(&self, assignment: &Assignment) -> bool {
        self.last_seat == Some(assignment.into())
    }

    /// Whether its latest seat is in `round`, even if it has been lost from it.
    pub fn was_in(&self, round: Round) -> bool {
        self.last_seat.is_some_and(|seat| seat.round == round)
    }

    pub fn is_dismissed(&self) -> bool {
        matches!(self.health, Health::Dismissed(_))
    }

    pub fn asks_for_health_checks(&self, settings: &Settings) -> bool {
        settings.network_check.unwrap_or(self.identity.flags.network_check)
    }

    pub fn needs_a_health_check(&self, settings: &Settings) -> bool {
        match self.health {
            Health::Suspect => true,
            Health::Untested => self.asks_for_health_checks(settings),
            Health::Cleared | Health::Dismissed(_) => false,
        }
    }

    pub fn excludes_stragglers(&self, settings: &Settings) -> bool {
        settings.exclude_straggler.unwrap_or(self.identity.flags.exclude_straggler)
    }

    pub fn keeper(&self) -> Option<SocketAddr> {
        self.report.checkpoints.as_ref()?.keeper
    }

    pub fn release(&self) -> Option<&Release> {
        self.report.checkpoints.as_ref()?.release.as_ref()
    }

    /// Whether it may have a part of a snapshot that no other pod has.
    pub fn holds_snapshots(&self) -> bool {
        self.keeper().is_some() && !matches!(self.release(), Some(Release::HandedOver | Release::Stored))
    }
}

impl From<&Report> for LiveWorkers {
    fn from(report: &Report) -> Self {
        match (report.joiner, &report.work) {
            (Some(Joiner::Preparing), _) => Self::Preparing,
            (Some(Joiner::Ready), _) => Self::Ready,
            (Some(Joiner::GaveUp), _) => Self::GaveUp,
            (None, Some(Work { parked: Some(parked), outcome: None, .. })) => Self::Parked(*parked),
            (None, Some(Work { parked: Some(_), ended: false, .. })) => Self::Stopping,
            (None, _) => Self::None,
        }
    }
}

impl From<&Assignment> for SeatId {
    fn from(assignment: &Assignment) -> Self {
        Self { round: assignment.round, index: assignment.seat }
    }
}
