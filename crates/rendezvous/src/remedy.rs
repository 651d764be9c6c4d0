//! What is done about an incident: the cheapest remedy that fits, or what one of the user's failure rules says.

use flexor_api::FailureAction;

use crate::{Activity, Cause, FailureKind, PodName, Rule, Settings, restart_budget::RestartBudget};

/// How many free restarts a job gets without progress, unless `maxRestarts` is higher.
const MAX_FREE_RESTARTS: u32 = 6;
/// The same for restarts that one of the user's rules makes free. A script may use those to wait for something.
const MAX_FREE_RESTARTS_BY_RULE: u32 = 30;

/// What is done about a cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Training goes on, for free.
    Resume,
    /// Training goes on, and that counts against `maxRestarts`.
    Restart,
    /// The pod is replaced.
    ReplacePod,
    /// The pod is replaced by one with more memory.
    MoreMemory,
    /// The pod is replaced, and the job keeps away from its node.
    AvoidNode,
    /// The pod is replaced, and every job keeps away from its node.
    BanNode,
    /// The job fails, with no restarts left.
    FailExhausted,
    /// The job fails, because this error keeps coming at this step.
    FailRepeated,
    /// The job fails, as one of the user's rules says.
    FailByRule,
    /// The job fails, because one shard of its data keeps failing.
    FailPoisoned,
    /// The job fails, because its free restarts get it no further.
    FailNoProgress,
}

/// What decides the remedy, apart from the cause.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances<'a> {
    pub rules: &'a [Rule],
    /// Whether the job has ever taken a step.
    pub has_stepped: bool,
    /// Whether a replacement of the pod would get more memory.
    pub may_grow: bool,
    pub has_restarts_left: bool,
    pub max_restarts: u32,
    /// How often in a row this error has already come at this step.
    pub repeats: u32,
    /// `None` for no limit.
    pub max_repeats: Option<u32>,
    pub free_restarts: FreeRestarts,
}

/// The restarts since the job last made progress that did not count against `maxRestarts`.
#[derive(Clone, Copy, Debug, Default)]
pub struct FreeRestarts {
    pub by_default: u32,
    pub by_rule: u32,
}

impl Remedy {
    /// Whether the failure is blamed on the script.
    pub fn is_charged(self) -> bool {
        matches!(
            self,
            Self::Restart
                | Self::FailExhausted
                | Self::FailRepeated
                | Self::FailByRule
                | Self::FailPoisoned
                | Self::FailNoProgress
        )
    }

    /// The remedy for `cause`.
    pub(crate) fn choose(cause: &Cause, given: Circumstances<'_>) -> Self {
        if cause.failure().is_some_and(|failure| failure.is_poison) {
            return Self::FailPoisoned;
        }
        let free = given.free_restarts;
        let is_spent = |count: u32, limit: u32| count >= limit.max(given.max_restarts);
        let remedy = match action_by_rule(given.rules, cause) {
            Some(FailureAction::FailJob) => return Self::FailByRule,
            Some(FailureAction::Restart) => Self::Restart,
            Some(_) if is_spent(free.by_rule, MAX_FREE_RESTARTS_BY_RULE) => return Self::FailNoProgress,
            Some(FailureAction::Retry) => return Self::Resume,
            Some(FailureAction::ReplacePod) => return Self::ReplacePod,
            Some(FailureAction::AvoidNode) => return Self::AvoidNode,
            None => by_default(cause, given),
        };
        match remedy {
            Self::Restart if !given.has_restarts_left => Self::FailExhausted,
            _ if given.max_repeats.is_some_and(|limit| given.repeats >= limit) => Self::FailRepeated,
            _ if is_free_restart(cause, remedy) && is_spent(free.by_default, MAX_FREE_RESTARTS) => Self::FailNoProgress,
            remedy => remedy,
        }
    }

    /// The job's final state, if this remedy fails the job.
    pub(crate) fn job_failure(self, cause: &Cause, max_restarts: u32) -> Option<Activity> {
        let (reason, why) = match self {
            Self::FailExhausted => ("RestartsExhausted", format!("no restarts are left (the limit is {max_restarts})")),
            Self::FailRepeated => {
                ("ErrorRepeats", "the same error keeps coming at the same step (see maxRepeats)".into())
            }
            Self::FailByRule => ("FailureRule", "one of the failureRules ends the job".into()),
            Self::FailPoisoned => ("PoisonedShard", "a shard of the data keeps failing".into()),
            Self::FailNoProgress => (
                "NoProgress",
                "free restarts keep failing with no step saved (a higher maxRestarts allows more)".into(),
            ),
            _ => return None,
        };
        Some(Activity::Failed(reason, format!("{why}: {cause}")))
    }

    /// The pod that this remedy replaces, if any.
    pub(crate) fn replaced_pod(self, cause: &Cause) -> Option<&PodName> {
        cause.pod().filter(|_| matches!(self, Self::ReplacePod | Self::MoreMemory | Self::AvoidNode | Self::BanNode))
    }
}

impl<'a> Circumstances<'a> {
    /// The job's rules and its restart budget, with no history of steps or failures, and no room for more memory.
    pub fn new(settings: &'a Settings, restarts: &RestartBudget, max_restarts: u32) -> Self {
        Self {
            rules: &settings.rules,
            has_stepped: false,
            may_grow: false,
            has_restarts_left: restarts.has_restarts_left(max_restarts),
            max_restarts,
            repeats: 0,
            max_repeats: None,
            free_restarts: FreeRestarts::default(),
        }
    }
}

impl FreeRestarts {
    /// Counts `remedy` if it is a free restart, and returns whether it is.
    pub fn count(&mut self, cause: &Cause, remedy: Remedy, rules: &[Rule]) -> bool {
        let count = if action_by_rule(rules, cause).is_some() { &mut self.by_rule } else { &mut self.by_default };
        let is_free = is_free_restart(cause, remedy);
        *count = count.saturating_add(is_free.into());
        is_free
    }
}

fn by_default(cause: &Cause, given: Circumstances<'_>) -> Remedy {
    match cause {
        _ if cause.is_out_of_memory() && given.may_grow => Remedy::MoreMemory,
        Cause::WorkerFailed(_, failure) => match failure.kind {
            FailureKind::Hardware => Remedy::AvoidNode,
            // A link that has never carried a step is more likely set up wrongly than broken.
            FailureKind::Network if given.has_stepped => Remedy::Resume,
            // The same goes for a device. One that has worked before may be busy only for a moment.
            FailureKind::DeviceMissing if given.has_stepped && given.repeats == 0 => Remedy::Resume,
            FailureKind::DeviceMissing if given.has_stepped => Remedy::AvoidNode,
            _ => Remedy::Restart,
        },
        Cause::WorkerHung(..) | Cause::PodFailed(..) => Remedy::Restart,
        Cause::CheckFailed(..) => Remedy::BanNode,
        Cause::Straggler(..) => Remedy::AvoidNode,
        Cause::PodLost(..)
        | Cause::PodLeft(_)
        | Cause::Partitioned(_)
        | Cause::ColdStart(..)
        | Cause::InPlaceFailed(_)
        | Cause::Resize { .. }
        | Cause::Halted => Remedy::Resume,
    }
}

/// Lost and evicted pods are not the job's failures, and more memory has a limit of its own.
fn is_free_restart(cause: &Cause, remedy: Remedy) -> bool {
    matches!(cause, Cause::WorkerFailed(..) | Cause::PodFailed(..))
        && matches!(remedy, Remedy::Resume | Remedy::ReplacePod | Remedy::AvoidNode)
}

fn action_by_rule(rules: &[Rule], cause: &Cause) -> Option<FailureAction> {
    rules.iter().find(|rule| rule_matches(rule, cause)).map(|rule| rule.action)
}

fn rule_matches(rule: &Rule, cause: &Cause) -> bool {
    let (code, texts) = match cause {
        Cause::WorkerFailed(_, failure) => (failure.exit_code, [&failure.last_lines, &failure.log]),
        Cause::PodFailed(_, failure) => (failure.exit_code, [&failure.how; 2]),
        _ => return false,
    };
    rule.exit_codes.as_ref().is_none_or(|codes| code.is_some_and(|code| codes.contains(&code)))
        && rule.pattern.as_ref().is_none_or(|pattern| texts.iter().any(|text| pattern.is_match(text)))
}

#[cfg(test)]
mod tests {
    use regex::Regex;

    use super::{FailureKind::*, *};
    use crate::Failure;

    const USUAL: Circumstances<'_> = Circumstances {
        rules: &[],
        has_stepped: true,
        may_grow: false,
        has_restarts_left: true,
        max_restarts: 3,
        repeats: 0,
        max_repeats: Some(2),
        free_restarts: FreeRestarts { by_default: 0, by_rule: 0 },
    };

    fn failed(kind: FailureKind, code: u8, last_lines: &str) -> Cause {
        let failure = Failure { kind, exit_code: Some(code), last_lines: last_lines.into(), ..Failure::default() };
        Cause::WorkerFailed("a".into(), failure)
    }

    #[test]
    fn each_kind_of_failure_gets_the_cheapest_remedy() {
        let cases = [
            (Script, USUAL, Remedy::Restart),
            (Script, Circumstances { has_restarts_left: false, ..USUAL }, Remedy::FailExhausted),
            (DeviceMemory, Circumstances { may_grow: true, ..USUAL }, Remedy::Restart),
            (HostMemory, Circumstances { may_grow: true, has_restarts_left: false, ..USUAL }, Remedy::MoreMemory),
            (HostMemory, USUAL, Remedy::Restart),
            (Hardware, Circumstances { has_restarts_left: false, ..USUAL }, Remedy::AvoidNode),
            (Network, USUAL, Remedy::Resume),
            (Network, Circumstances { has_stepped: false, ..USUAL }, Remedy::Restart),
            (DeviceMissing, USUAL, Remedy::Resume),
            (DeviceMissing, Circumstances { has_stepped: false, ..USUAL }, Remedy::Restart),
            (Timeout, USUAL, Remedy::Restart),
        ];
        for (kind, given, remedy) in cases {
            assert_eq!(Remedy::choose(&failed(kind, 1, "error"), given), remedy, "{kind:?} {given:?}");
        }
    }

    #[test]
    fn the_first_rule_that_fits_in_full_wins() {
        let rules = [
            Rule { exit_codes: Some(vec![3]), pattern: Regex::new("Xid 7[49]").ok(), action: FailureAction::AvoidNode },
            Rule { exit_codes: Some(vec![3, 4]), pattern: None, action: FailureAction::FailJob },
        ];
        let remedy = |code, text| Remedy::choose(&failed(Script, code, text), Circumstances { rules: &rules, ..USUAL });
        let remedies = [remedy(3, "an Xid 79 came"), remedy(3, "Xid 13"), remedy(5, "Xid 79")];
        assert_eq!(remedies, [Remedy::AvoidNode, Remedy::FailByRule, Remedy::Restart]);
    }
}
