//! What a coordinator is told by its owner: the operator, `flexor local`, or the `flexor run` that hosts it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use flexor_api::{Cure, ElasticJobSpec, FailureRule, Span, Strategy, defaults};
use regex::{Regex, RegexBuilder};

use crate::{PodName, Route, TaskId};

/// What the one pool of a job with no roster is called.
pub const ONLY_POOL: &str = "worker";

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
    /// With no roster: how long the first round waits for pods that nobody has heard of yet.
    pub last_call: Duration,
    /// How long a new coordinator gives the pods of a running round to find it.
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
    pub(crate) cure: Cure,
}

/// The pods that a job has and should have. A coordinator with no roster takes whoever calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    /// The pools, in rank order.
    pub pools: Vec<PoolSize>,
    /// Every pod that has not ended. One that is not here counts as [`PodPhase::Leaving`].
    pub pods: BTreeMap<PodName, RosterEntry>,
    /// Whether the owner is taking all pods away. That is no incident: the round stops, and no other starts.
    pub halted: bool,
    /// In a parameter-server job: the addresses that the owner has set up for [`View::places`](crate::View::places).
    pub routes: BTreeMap<TaskId, Route>,
}

/// The bounds of one pool.
#[derive(Clone, Debug, PartialEq)]
pub struct PoolSize {
    /// Its name.
    pub name: String,
    /// The most pods that a round takes from it.
    pub replicas: u32,
    /// The fewest. `None` leaves it to the agents' flags.
    pub min_replicas: Option<u32>,
    /// The spec's own number, from which the owner may have moved `replicas`. A round needs no more than this by
    /// default, and a strategy that fits this many is waited for, not refused.
    pub asked: u32,
}

/// One pod on the roster.
#[derive(Clone, Debug, PartialEq)]
pub struct RosterEntry {
    /// Its pool's position in [`Roster::pools`].
    pub pool: usize,
    /// Its place in that pool, which orders pods that join together.
    pub index: u32,
    /// What the owner knows of it.
    pub standing: PodPhase,
    /// Whether its replacement would get more memory, should it run out.
    pub may_grow: bool,
    /// Its node's value for the job's `topologyKey`.
    pub topology: Option<Arc<str>>,
}

/// What a pod's owner knows of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodPhase {
    /// It is being scheduled or started.
    Coming,
    /// It cannot start, and is not worth waiting for.
    Stuck,
    /// Its command runs.
    Started,
    /// The job has shrunk, and it will be deleted once no round needs it.
    Retiring,
    /// It comes from a newer spec than the pods that train, and waits until all like it can take over.
    Held,
    /// Like `Retiring`, but its round ends even if the next cannot start yet: the newer pods may need its room.
    Superseded,
    /// It is being deleted.
    Leaving,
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
        Ok(Self { exit_codes: rule.exit_codes.clone(), pattern: pattern.transpose()?, cure: rule.action })
    }
}

impl Roster {
    /// The pods that may be at work.
    pub(crate) fn running(&self) -> Vec<PodName> {
        let runs =
            |it: &RosterEntry| matches!(it.standing, PodPhase::Started | PodPhase::Retiring | PodPhase::Superseded);
        self.pods.iter().filter(|(_, listing)| runs(listing)).map(|(pod, _)| pod.clone()).collect()
    }

    pub(crate) fn standing(&self, pod: &PodName) -> PodPhase {
        self.pods.get(pod).map_or(PodPhase::Leaving, |listing| listing.standing)
    }
}
