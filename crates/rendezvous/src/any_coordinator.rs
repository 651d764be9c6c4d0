//! The interface that both coordinators implement, and that an owner and a [`Host`](crate::Host) use.

use std::{fmt::Debug, time::Instant};

use crate::{
    ContainerFailure, Directive, Hello, JobProgress, Notice, PodName, Refusal, Report, Roster, Round, RoundMetrics,
    ServerLoad, Settings, SizeConstraints, View,
};

/// A state machine with no sockets, for which time is an argument.
///
/// Inputs arrive through `handle_*` and `set_*`, which only record. [`Self::advance`] then decides, and the results
/// are read with the rest.
pub trait AnyCoordinator: Debug + Send {
    /// Follows a change of the spec.
    fn set_settings(&mut self, settings: Settings);

    /// Follows a change of the pods.
    fn set_roster(&mut self, roster: Roster);

    /// Allows rounds up to `reserved`, once that is stored where the next coordinator will find it.
    /// Reserving ahead keeps numbers from repeating with no write on the path of a recovery.
    fn set_reserved_rounds(&mut self, reserved: Round);

    /// Takes a new connection, or says why this agent cannot be part of the job.
    fn handle_hello(&mut self, hello: Hello, now: Instant) -> Result<(), Refusal>;

    /// Takes a report or a heartbeat from a pod that has said hello.
    fn handle_report(&mut self, pod: &PodName, report: Report, now: Instant);

    /// Notes that a pod's connection has closed.
    fn handle_close(&mut self, pod: &PodName);

    /// Deals with a pod whose container failed. `may_grow` says whether its replacement would get more memory.
    /// `is_new_fault` is false if the pod already existed when another failed, so that both may have one cause.
    fn handle_pod_failure(&mut self, pod: &PodName, failure: ContainerFailure, may_grow: bool, is_new_fault: bool);

    /// Makes every decision that the inputs so far and `now` call for.
    fn advance(&mut self, now: Instant);

    /// What `pod` is to do.
    fn directive(&self, pod: &PodName) -> Directive;

    /// The oldest notice that has not been taken.
    fn poll_notice(&mut self) -> Option<Notice>;

    /// When [`Self::advance`] must run again, if no input comes first.
    fn poll_timeout(&self) -> Option<Instant>;

    /// Its state, without what changes with every step.
    fn view(&self) -> View;

    /// How far training has come.
    fn job_progress(&self) -> JobProgress;

    /// The number of the next round.
    fn next_round(&self) -> Round;

    /// Whether `pod` has been in a round.
    fn has_had_a_seat(&self, pod: &PodName) -> bool;

    /// What decides which numbers of pods make a round.
    fn size_constraints(&self) -> SizeConstraints;

    /// `None` unless a whole round of an all-reduce job is training.
    fn round_metrics(&self) -> Option<RoundMetrics> {
        None
    }

    /// `None` unless a whole round of a parameter-server job is training.
    fn server_load(&self) -> Option<ServerLoad> {
        None
    }
}
