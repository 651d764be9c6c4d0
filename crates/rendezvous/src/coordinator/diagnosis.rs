//! Finds the root cause of a round that has ended. One fault makes every pod fail, so most failures are only effects.

use super::{
    hang_detection,
    round::{ActiveRound, Phase, StopReason},
    seat::Seats,
};
use crate::{Cause, Failure, FailureKind, LossReason, Outcome, PodName};

/// The first of these that applies is the cause.
pub fn diagnose(round: &ActiveRound) -> Cause {
    let seats = &round.seats;
    let failure = likeliest_failure(seats);
    let kind = failure.map(|(_, failure)| failure.kind);
    let worker_failure = || failure.map(|(pod, failure)| explain(seats, pod.clone(), failure.clone()));
    let unknown_pod_lost = || Cause::PodLost(None, LossReason::Closed);

    (kind == Some(FailureKind::Hardware))
        .then(worker_failure)
        .flatten()
        .or_else(|| pod_left(seats))
        .or_else(|| pod_lost(seats))
        .or_else(|| round.planned_cause().cloned())
        .or_else(|| seats.are_vacancies_lost.then(unknown_pod_lost))
        .or_else(|| stopped_by_its_agent(seats, kind))
        .or_else(|| in_place_failed(seats, kind))
        .or_else(|| hang(round))
        .or_else(worker_failure)
        .unwrap_or_else(unknown_pod_lost)
}

/// The failure whose kind is the likeliest to be a root cause.
fn likeliest_failure(seats: &Seats) -> Option<(&PodName, &Failure)> {
    let failures = seats.taken().filter_map(|seat| match &seat.work.outcome {
        Some(Outcome::Failed(failure)) => Some((&seat.pod, failure)),
        _ => Some((&seat.pod, seat.work.collective_failure.as_deref()?)),
    });
    failures.min_by_key(|(_, failure)| failure.kind)
}

fn explain(seats: &Seats, pod: PodName, failure: Failure) -> Cause {
    match failure.kind {
        FailureKind::Timeout if !failure.is_hang => hang_detection::explain_timeout(seats, pod, failure),
        _ => Cause::of_worker(pod, failure),
    }
}

fn pod_left(seats: &Seats) -> Option<Cause> {
    seats.taken().find(|seat| seat.is_leaving()).map(|seat| Cause::PodLeft(seat.pod.clone()))
}

fn pod_lost(seats: &Seats) -> Option<Cause> {
    let mut unfinished = seats.taken().filter(|seat| !seat.has_succeeded());
    unfinished.find_map(|seat| seat.lost.map(|reason| Cause::PodLost(Some(seat.pod.clone()), reason)))
}

fn stopped_by_its_agent(seats: &Seats, likeliest_failure: Option<FailureKind>) -> Option<Cause> {
    // A pod that fails while the coordinator is away looks like a partition to its neighbour.
    let has_a_local_fault = likeliest_failure.is_some_and(|kind| kind < FailureKind::Network);
    seats.taken().find_map(|seat| match seat.work.outcome.as_ref()? {
        Outcome::Fenced if !has_a_local_fault => Some(Cause::Partitioned(seat.pod.clone())),
        Outcome::NeedsColdStart(why) => Some(Cause::ColdStart(seat.pod.clone(), why.clone())),
        _ => None,
    })
}

fn in_place_failed(seats: &Seats, likeliest_failure: Option<FailureKind>) -> Option<Cause> {
    let has_a_local_fault = likeliest_failure.is_some_and(|kind| kind < FailureKind::Network);
    seats.taken().find_map(|seat| match &seat.work.outcome {
        Some(Outcome::NeedsRestart(why)) if !has_a_local_fault => Some(Cause::InPlaceFailed(why.clone())),
        _ => None,
    })
}

fn hang(round: &ActiveRound) -> Option<Cause> {
    match &round.phase {
        Phase::Stopping { reason: StopReason::Hung(cause), .. } => Some(cause.clone()),
        _ => None,
    }
}
