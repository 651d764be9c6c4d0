//! Summarises a job's status for `flexor status`, `flexor list` and the dashboard.

use std::collections::{BTreeMap, BTreeSet};

use flexor_api::{ConditionType, Decision, ElasticJob, ElasticJobStatus, Incident, Phase, Resume, TimelineSample};
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::Serialize;

/// The conditions that report a problem when they are true.
const WARNINGS: [ConditionType; 7] = [
    ConditionType::Storing,
    ConditionType::Stalled,
    ConditionType::Straggling,
    ConditionType::CheckpointsDegraded,
    ConditionType::StrategyRefused,
    ConditionType::Resizing,
    ConditionType::SettingsIgnored,
];

/// A job that trains adds a sample to its timeline well within this time.
const MAX_SAMPLE_AGE: SignedDuration = SignedDuration::from_secs(60);

/// Whether a job trains, how fast, when it will end, what went wrong at what cost, and why it has its size.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[expect(missing_docs, reason = "the rest are the fields of status")]
pub struct Summary {
    pub namespace: String,
    pub name: String,
    pub created: Option<Timestamp>,
    pub phase: Phase,
    /// What it is doing, or how it ended.
    pub activity: String,
    /// When that activity began.
    pub since: Option<Timestamp>,
    pub workers: u32,
    /// What `step` counts.
    pub unit: &'static str,
    pub step: u64,
    pub total_steps: Option<u64>,
    pub stored_step: Option<u64>,
    pub stored_time: Option<Timestamp>,
    /// Where the latest round resumed training.
    pub resume: Option<Resume>,
    /// The speed, while it trains.
    pub steps_a_second: Option<f64>,
    pub samples_a_second: Option<f64>,
    /// The time left at that speed.
    pub seconds_left: Option<f64>,
    pub goodput: Option<f64>,
    pub restarts: u32,
    /// Each condition that reports a problem, with its message.
    pub warnings: Vec<(String, String)>,
    pub incidents: Vec<Incident>,
    /// The lost seconds by cause, the largest first. Time is lost unless it went into a step that was kept.
    pub losses: Vec<(String, f64)>,
    pub pools: Vec<PoolSize>,
    pub timeline: Vec<TimelineSample>,
}

/// How large a pool is, and why.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PoolSize {
    pub name: String,
    pub replicas: u32,
    pub reason: String,
    pub decisions: Vec<Decision>,
}

impl Summary {
    /// The summary of `job`.
    pub fn of(job: &ElasticJob) -> Self {
        let status = job.status.clone().unwrap_or_default();
        let kind = match status.phase {
            Phase::Succeeded => ConditionType::Succeeded,
            Phase::Failed => ConditionType::Failed,
            _ => ConditionType::Running,
        };
        let condition = status.condition(kind);
        let no_operator = "no operator has taken it up: see whether Flexor's runs, and watches this namespace";
        let steps_a_second = speed(&status);
        let steps_left = status.total_steps.and_then(|total| total.checked_sub(status.step));
        let batch = status.usage.as_ref().and_then(|usage| usage.global_batch);
        Self {
            namespace: job.namespace().unwrap_or_default(),
            name: job.name_any(),
            created: job.creation_timestamp().map(|time| time.0),
            phase: status.phase,
            activity: condition
                .map_or(if status.phase.is_finished() { "it has ended" } else { no_operator }, |it| &it.message)
                .into(),
            since: condition.map(|condition| condition.last_transition_time.0),
            workers: status.workers(),
            unit: if job.spec.is_parameter_server_job() { "shard" } else { "step" },
            step: status.step,
            total_steps: status.total_steps,
            stored_step: status.stored_step,
            stored_time: status.stored_time.as_ref().map(|time| time.0),
            resume: status.resumes.last().cloned(),
            steps_a_second,
            samples_a_second: steps_a_second.zip(batch).map(|(speed, batch)| speed * batch as f64),
            seconds_left: steps_left.zip(steps_a_second).map(|(left, speed)| left as f64 / speed),
            goodput: status.goodput,
            restarts: status.restarts,
            warnings: warnings(&status),
            losses: losses(&status),
            pools: pools(job, &status),
            incidents: status.incidents,
            timeline: status.timeline,
        }
    }
}

/// Steps a second, as the agents measured it, or else from the last two samples of the timeline.
fn speed(status: &ElasticJobStatus) -> Option<f64> {
    let from_timeline = || {
        let [before, last] =
            status.timeline.last_chunk().filter(|[_, last]| last.time.0 + MAX_SAMPLE_AGE > Timestamp::now())?;
        Some(last.step.checked_sub(before.step)? as f64 / last.time.0.duration_since(before.time.0).as_secs_f64())
    };
    let speed = status.usage.as_ref().map(|usage| usage.step_seconds.recip()).or_else(from_timeline)?;
    (status.workers() > 0 && status.condition(ConditionType::Stalled).is_none() && speed.is_normal()).then_some(speed)
}

fn warnings(status: &ElasticJobStatus) -> Vec<(String, String)> {
    let is_live = !status.phase.is_finished() && status.phase != Phase::Suspended;
    let missing_pods = status.condition(ConditionType::PodsReady).filter(|it| it.status != "True" && is_live);
    let others = WARNINGS.into_iter().filter_map(|kind| status.condition(kind)).filter(|it| it.status == "True");
    let missing_pods = missing_pods.map(|condition| (condition.reason.clone(), condition.message.clone()));
    missing_pods
        .into_iter()
        .chain(others.map(|condition| (condition.type_.clone(), condition.message.clone())))
        .collect()
}

/// Incidents of one round share their downtime, so only the first is counted. The total comes from goodput.
fn losses(status: &ElasticJobStatus) -> Vec<(String, f64)> {
    let step_seconds = status.usage.as_ref().map_or(0.0, |usage| usage.step_seconds);
    let mut by_reason = BTreeMap::<String, f64>::new();
    let mut rounds = BTreeSet::new();
    for incident in status.incidents.iter().filter(|incident| rounds.insert(incident.round)) {
        let seconds = incident.downtime_seconds.unwrap_or(0.0) + incident.lost_steps as f64 * step_seconds;
        *by_reason.entry(incident.reason.clone()).or_default() += seconds;
    }
    let span = status.first_step_time.as_ref().zip(status.timeline.last());
    let span = span.map_or(0.0, |(first, last)| last.time.0.duration_since(first.0).as_secs_f64());
    let rest = span * (1.0 - status.goodput.unwrap_or(1.0)) - by_reason.values().sum::<f64>();
    let all = by_reason.into_iter().chain([("resizes, suspensions and older incidents".into(), rest)]);
    let mut losses = Vec::from_iter(all.filter(|(_, seconds)| *seconds >= 0.05));
    losses.sort_by(|one, other| other.1.total_cmp(&one.1));
    losses
}

fn pools(job: &ElasticJob, status: &ElasticJobStatus) -> Vec<PoolSize> {
    let mut spec = job.spec.clone();
    spec.translate();
    let size = |(name, pool): (String, flexor_api::Pool)| {
        let sizing = status.sizing.get(&name);
        let replicas = sizing.map_or(pool.replicas, |sizing| sizing.replicas);
        let reason = sizing.map(|sizing| sizing.reason.clone()).filter(|reason| !reason.is_empty());
        let reason = reason.unwrap_or_else(|| format!("has {replicas}, since the spec says so"));
        PoolSize { name, replicas, reason, decisions: sizing.map(|it| it.decisions.clone()).unwrap_or_default() }
    };
    spec.replica_specs.into_iter().map(size).collect()
}
