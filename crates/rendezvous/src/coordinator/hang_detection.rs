//! Decides whether a round that takes no steps hangs, and which ranks are to blame.
//!
//! Each agent's watchdog reports its workers' stacks and pending collectives as a [`Stall`](crate::Stall). This puts
//! the reports of all pods together.

use std::{collections::BTreeMap, fmt::Write, time::Duration};

use super::seat::Seats;
use crate::{Cause, Failure, FailureKind, PodName, Rank, StackGroup, Step};

/// A round in which nothing has moved for this long is reported as stalled.
const STALL_WARNING: Duration = Duration::from_secs(10);
/// A message in status has at most 4,096 bytes.
const MAX_STACKS_BYTES: usize = 3500;
const MAX_RANK_RANGES: usize = 8;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// It may yet go on. This says who waits for whom, and where.
    Stalled(String),
    Hung(Cause),
}

/// Groups of workers with the same stack, each with its pod.
type Groups<'a> = Vec<(&'a PodName, &'a StackGroup)>;

/// Judges a round that has taken `steps`. `None` while any pod shows life. A `timeout` of zero never runs out.
pub fn judge(seats: &Seats, steps: Step, timeout: Duration) -> Option<Verdict> {
    if seats.has_vacancies() {
        return None;
    }
    let mut quiet = Duration::MAX;
    let mut stack_groups = Groups::new();
    for seat in seats.taken() {
        let stall = seat.work.stall.as_ref().filter(|stall| !stall.quiet.is_zero())?;
        quiet = quiet.min(stall.quiet);
        stack_groups.extend(stall.stack_groups.iter().map(|workers| (&seat.pod, workers)));
    }
    let hung = |culprits: &Groups, why: String| {
        let pod = culprits.first().map(|(pod, _)| (*pod).clone());
        Some(Verdict::Hung(Cause::WorkerHung(pod, format!("{why}{}", stacks(culprits, &stack_groups)))))
    };
    if let Some((minority, why)) = mismatch(&stack_groups) {
        return hung(&minority, why);
    }

    // With neither a step nor a collective, nothing says that the script is meant to be busy.
    let (waiting, mut late): (Groups, Groups) = stack_groups.iter().partition(|(_, workers)| !workers.waits.is_empty());
    if steps == Step(0) && waiting.is_empty() {
        return None;
    }
    if waiting.is_empty() {
        late.clear();
    }
    let who = match late.is_empty() {
        true => "no rank can be singled out".into(),
        false => format!("the others wait for {}", ranks(&late)),
    };
    if !timeout.is_zero() && quiet >= timeout {
        return hung(&late, format!("nothing has moved for {timeout:?}, and {who}"));
    }
    (quiet >= STALL_WARNING)
        .then(|| Verdict::Stalled(format!("nothing moves, and {who}{}", stacks(&late, &stack_groups))))
}

/// The cause of a collective's timeout in `pod`, which is merely where the timeout ran out first.
pub fn explain_timeout(seats: &Seats, pod: PodName, failure: Failure) -> Cause {
    let mut stack_groups = Groups::new();
    for seat in seats.taken() {
        let Some(stall) = &seat.work.stall else { return Cause::WorkerFailed(pod, failure) };
        stack_groups.extend(stall.stack_groups.iter().map(|workers| (&seat.pod, workers)));
    }
    let (waiting, late): (Groups, Groups) = stack_groups.iter().partition(|(_, workers)| !workers.waits.is_empty());
    match late.first() {
        _ if waiting.is_empty() => Cause::WorkerFailed(pod, failure),
        Some(&(culprit, _)) => {
            let why = format!("a collective timed out while the others waited for {}", ranks(&late));
            Cause::WorkerHung(Some(culprit.clone()), why + &stacks(&late, &stack_groups))
        }
        None if all_have_joined(&stack_groups) => {
            Cause::WorkerFailed(pod, Failure { kind: FailureKind::Network, ..failure })
        }
        None => Cause::WorkerFailed(pod, failure),
    }
}

/// Whether every collective that is waited for has been called alike by all of its group. Then no script is late.
fn all_have_joined(stack_groups: &Groups) -> bool {
    let mut callers: BTreeMap<_, usize> = BTreeMap::new();
    for (_, workers) in stack_groups {
        for wait in &workers.waits {
            let call = (&wait.group, wait.number, wait.operations.first(), wait.is_p2p, wait.members);
            *callers.entry(call).or_default() += workers.ranks.len();
        }
    }
    callers.into_iter().all(|((.., is_p2p, members), count)| !is_p2p && count == members as usize)
}

/// Proof of a deadlock: all members of a group wait in it, and they differ on what the oldest of those collectives is.
fn mismatch<'a>(stack_groups: &Groups<'a>) -> Option<(Groups<'a>, String)> {
    let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for &(pod, workers) in stack_groups {
        for wait in workers.waits.iter().filter(|wait| !wait.is_p2p) {
            groups.entry((&wait.group, wait.members)).or_default().push((pod, workers, wait));
        }
    }
    let (group, number, mut sides) = groups.into_iter().find_map(|((group, members), waiting)| {
        let number = waiting.iter().map(|(.., wait)| wait.number).min()?;
        let mut sides: BTreeMap<&str, Groups> = BTreeMap::new();
        for &(pod, workers, wait) in &waiting {
            if let Some(operation) = wait.operations.get((wait.number - number) as usize) {
                sides.entry(operation).or_default().push((pod, workers));
            }
        }
        let all_wait = waiting.iter().map(|(_, workers, _)| workers.ranks.len()).sum::<usize>() == members as usize;
        (all_wait && sides.len() > 1).then(|| (group, number, Vec::from_iter(sides)))
    })?;

    let count = |stack_groups: &Groups| stack_groups.iter().map(|(_, workers)| workers.ranks.len()).sum::<usize>();
    sides.sort_by_key(|(_, stack_groups)| count(stack_groups));
    let described =
        sides.iter().take(4).map(|(operation, stack_groups)| format!("{operation} on {}", ranks(stack_groups)));
    let why = format!("collective {number} of group {group} is {}", Vec::from_iter(described).join(", but "));
    let has_a_minority = count(&sides[0].1) < count(&sides[1].1);
    Some((if has_a_minority { sides.swap_remove(0).1 } else { Groups::new() }, why))
}

/// Each distinct stack once: those of the `culprits` first, and then the rarest.
fn stacks(culprits: &Groups, all: &Groups) -> String {
    let mut by_stack: BTreeMap<&str, Groups> = BTreeMap::new();
    for &(pod, workers) in all {
        by_stack.entry(&workers.stack).or_default().push((pod, workers));
    }
    let mut by_stack = Vec::from_iter(by_stack);
    by_stack.sort_by_cached_key(|(stack, stack_groups)| {
        (culprits.iter().all(|(_, workers)| workers.stack != *stack), stack_groups.len())
    });

    let mut text = String::new();
    for (stack, stack_groups) in by_stack {
        let stack = if stack.is_empty() { "no answer: it is not Python, or native code holds the GIL" } else { stack };
        _ = write!(text, "\n{}:\n  {}", ranks(&stack_groups), stack.replace('\n', "\n  "));
        if text.len() > MAX_STACKS_BYTES {
            text.truncate(text.floor_char_boundary(MAX_STACKS_BYTES));
            return text + "\n...";
        }
    }
    text
}

/// Such as "ranks 0-3, 7".
fn ranks(stack_groups: &Groups) -> String {
    let mut all: Vec<Rank> = stack_groups.iter().flat_map(|(_, workers)| &workers.ranks).copied().collect();
    all.sort();
    let runs = all.chunk_by(|one, next| one.0.checked_add(1) == Some(next.0)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        run => run[0].to_string(),
    });
    let mut runs = Vec::from_iter(runs.take(MAX_RANK_RANGES + 1));
    if let Some(surplus) = runs.get_mut(MAX_RANK_RANGES) {
        *surplus = "...".into();
    }
    format!("rank{} {}", if all.len() == 1 { "" } else { "s" }, runs.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        PendingCollective, Round, Stall,
        coordinator::{seat::Seat, tests::harness::assignment},
    };

    const TIMEOUT: Duration = Duration::from_secs(60);

    /// A round of one rank a pod, each quiet for `seconds` in the first collective that is named, or in none.
    fn round(operations: &[&str], seconds: u64) -> Seats {
        let size = operations.len() as u32;
        let seat = |(rank, operation): (u32, &&str)| {
            let operations = Vec::from_iter(operation.split(" after ").map(String::from));
            let number = 6 + operations.len() as u64;
            let is_p2p = ["send", "recv"].contains(operation);
            let wait = PendingCollective { group: "0".into(), members: size, number, operations, is_p2p };
            let waits = Vec::from_iter((!operation.is_empty()).then_some(wait));
            let workers = StackGroup { ranks: vec![Rank(rank)], stack: format!("train.py:1 in _{operation}"), waits };
            let mut seat = Seat::new(format!("pod-{rank}").as_str().into(), assignment(rank, size));
            seat.work.stall = Some(Stall { quiet: Duration::from_secs(seconds), stack_groups: vec![workers] });
            seat
        };
        Seats::new(Round(1), (0..).zip(operations).map(seat))
    }

    /// Judges a round that has taken no step.
    fn judge(seats: &Seats, timeout: Duration) -> Option<Verdict> {
        super::judge(seats, Step(0), timeout)
    }

    fn hung(pod: Option<&str>, message: &str) -> Option<Verdict> {
        Some(Verdict::Hung(Cause::WorkerHung(pod.map(PodName::from), message.into())))
    }

    #[test]
    fn a_late_rank_is_reported_early_and_restarted_only_at_the_timeout() {
        let judged = |seconds, timeout| judge(&round(&["barrier", "barrier", "", "barrier"], seconds), timeout);
        let message = "the others wait for rank 2\nrank 2:\n  train.py:1 in _\nranks 0-1, 3:\n  train.py:1 in _barrier";
        assert_eq!(judged(9, TIMEOUT), None);
        assert_eq!(judged(59, TIMEOUT), Some(Verdict::Stalled(format!("nothing moves, and {message}"))));
        assert_eq!(judged(60, TIMEOUT), hung(Some("pod-2"), &format!("nothing has moved for 60s, and {message}")));
        assert_eq!(judged(9999, Duration::ZERO), judged(59, TIMEOUT));
    }

    #[test]
    fn mismatched_collectives_are_proof_once_every_member_is_in_one() {
        let Some(Verdict::Hung(cause)) = judge(&round(&["gather", "barrier", "reduce after gather"], 1), TIMEOUT)
        else {
            panic!()
        };
        assert!(cause.to_string().contains("collective 7 of group 0 is barrier on rank 1, but gather on ranks 0, 2"));
        assert_eq!(cause.pod().map(PodName::as_str), Some("pod-1"));

        assert!(matches!(judge(&round(&["a", "b"], 1), TIMEOUT), Some(Verdict::Hung(Cause::WorkerHung(None, _)))));
        assert_eq!(judge(&round(&["gather", "barrier", ""], 1), TIMEOUT), None);
        assert_eq!(judge(&round(&["gather", "barrier after gather"], 1), TIMEOUT), None, "a gather may be slow");
    }

    #[test]
    fn sends_and_receives_are_waits_but_never_a_mismatch() {
        assert_eq!(judge(&round(&["send", "recv"], 1), TIMEOUT), None);
        let Some(Verdict::Hung(cause)) = judge(&round(&["recv", "", "send"], 60), TIMEOUT) else { panic!() };
        assert_eq!(cause.pod().map(PodName::as_str), Some("pod-1"));
    }

    #[test]
    fn a_timeout_is_blamed_on_the_late_rank_or_else_on_the_network() {
        let explained = |operations: &[&str]| {
            let failure = Failure { kind: FailureKind::Timeout, ..Failure::default() };
            let cause = explain_timeout(&round(operations, 0), "pod-0".into(), failure);
            format!("{} {}", cause.reason(), cause.pod().unwrap())
        };
        assert_eq!(explained(&["gather", "", "gather"]), "WorkerHung pod-1");
        assert_eq!(explained(&["gather", "gather"]), "NetworkFault pod-0");
        for unclear in [["", ""], ["recv", "recv"], ["gather", "barrier after gather"]] {
            assert_eq!(explained(&unclear), "WorkerFailed pod-0");
        }
    }

    #[test]
    fn life_on_one_pod_and_a_script_that_has_never_trained_are_no_hang() {
        let mut evaluating = round(&["", "barrier"], 9999);
        evaluating.taken_mut().next().unwrap().work.stall.as_mut().unwrap().quiet = Duration::ZERO;
        assert_eq!(judge(&evaluating, TIMEOUT), None);
        assert_eq!(judge(&round(&["", ""], 9999), TIMEOUT), None);
    }

    #[test]
    fn the_message_about_thousands_of_different_stacks_fits_in_status() {
        let names = Vec::from_iter((0..4096).map(|rank| if rank % 2 == 0 { String::new() } else { rank.to_string() }));
        let verdict = judge(&round(&Vec::from_iter(names.iter().map(String::as_str)), 60), TIMEOUT);
        assert!(matches!(verdict, Some(Verdict::Hung(cause)) if cause.to_string().len() < 4096));
    }
}
