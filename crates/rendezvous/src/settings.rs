//! A job's policies, as a coordinator gets them from its owner: the operator, `flexor local`, or the `flexor run`
//! that hosts it.

use std::{sync::Arc, time::Duration};

use flexor_api::{ElasticJobSpec, FailureAction, FailureRule, Span, Strategy, defaults};
use regex::{Regex, RegexBuilder};

/// A job's policies.
#[derive(Clone, Debug)]
pub struct Settings {
    /// `None` leaves it to the agents' flags.
    pub max_restarts: Option<u32>,
    /// `None` leaves it to the agents' flags.
    pub size_unit: Option<u32>,
    /// `None` leaves it to the agents' flags.
    pub network_check: Option<bool>,
    /// `None` leaves it to the agents' flags.
    pub exclude_straggler: Option<bool>,
    /// How often in a row one error at one step may restart the job. `None` is torchrun's way, in which only
    /// `max_restarts` counts, and crash loops do not back off.
    pub max_repeats: Option<u32>,
    /// `None` leaves it to the agents.
    pub strategy: Option<Arc<Strategy>>,
    /// The user's rules for failures.
    pub rules: Vec<Rule>,
    /// The silence after which a pod is lost.
    pub heartbeat_timeout: Duration,
    /// How long to wait for pods that are known to be on their way.
    pub start_wait: Duration,
    /// With no roster: how long the first round waits for more agents to connect.
    pub last_call: Duration,
    /// How long a new coordinator gives the pods of a running round to reconnect.
    pub reconnect_wait: Duration,
    /// How long a resize waits for a save.
    pub resize_deadline: Duration,
    /// The time between SIGTERM and SIGKILL after a fault.
    pub fault_grace: Duration,
    /// How long nothing may move before the workers are restarted. Zero is for ever.
    pub hang_timeout: Duration,
    /// A user's request to store the latest snapshot, until it has been answered.
    pub persist: Option<String>,
}

/// A [`FailureRule`] that is ready for use.
#[derive(Clone, Debug)]
pub struct Rule {
    pub(crate) exit_codes: Option<Vec<u8>>,
    pub(crate) pattern: Option<Regex>,
    pub(crate) action: FailureAction,
}

impl Default for Settings {
    fn default() -> Self {
        Self::from(&ElasticJobSpec::default())
    }
}

impl From<&ElasticJobSpec> for Settings {
    fn from(spec: &ElasticJobSpec) -> Self {
        let or = |span: Option<Span>, default| span.map_or(default, Duration::from);
        let heartbeat_timeout = or(spec.heartbeat_timeout, defaults::HEARTBEAT_TIMEOUT);
        Self {
            max_restarts: spec.max_restarts,
            size_unit: spec.size_unit,
            network_check: spec.network_check,
            exclude_straggler: spec.exclude_straggler,
            max_repeats: spec.max_repeats.or(Some(defaults::MAX_REPEATS)),
            strategy: spec.strategy.clone().map(Arc::new),
            rules: spec.failure_rules.iter().flatten().filter_map(|rule| rule.try_into().ok()).collect(),
            heartbeat_timeout,
            start_wait: or(spec.start_wait, defaults::START_WAIT),
            last_call: Duration::ZERO,
            reconnect_wait: heartbeat_timeout,
            resize_deadline: or(spec.resize_deadline, defaults::RESIZE_DEADLINE),
            fault_grace: or(spec.fault_grace, defaults::FAULT_GRACE),
            hang_timeout: or(spec.hang_timeout, defaults::HANG_TIMEOUT),
            persist: None,
        }
    }
}

impl TryFrom<&FailureRule> for Rule {
    type Error = regex::Error;

    fn try_from(rule: &FailureRule) -> Result<Self, regex::Error> {
        let pattern =
            rule.log_pattern.as_ref().map(|it| RegexBuilder::new(it).multi_line(true).size_limit(1 << 20).build());
        Ok(Self { exit_codes: rule.exit_codes.clone(), pattern: pattern.transpose()?, action: rule.action })
    }
}
