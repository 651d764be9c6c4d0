//! The operator's Prometheus metrics.
//!
//! To add a gauge for each job, add a row to [`JOB_GAUGES`]. Any other metric is a field of [`Metrics`]. The number of
//! series for a job is bounded, and they disappear with it.

use std::{sync::LazyLock, time::Duration};

use flexor_api::{ConditionType, ElasticJob, ElasticJobStatus, Phase, defaults};
use kube::ResourceExt;
use prometheus::{
    GaugeVec, Histogram, IntCounterVec, IntGauge, IntGaugeVec, Opts, TextEncoder, core::Collector, exponential_buckets,
    proto::MetricFamily, register_histogram, register_int_counter_vec, register_int_gauge, register_int_gauge_vec,
};

use crate::job::{Event, is_true};

static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics::register().expect("the names are valid and distinct"));

const PHASES: [Phase; 6] =
    [Phase::Pending, Phase::Running, Phase::Recovering, Phase::Suspended, Phase::Succeeded, Phase::Failed];
const TROUBLE_CONDITIONS: [ConditionType; 4] = [
    ConditionType::Stalled,
    ConditionType::Straggling,
    ConditionType::CheckpointsDegraded,
    ConditionType::StrategyRefused,
];

type ReadGauge = fn(&ElasticJobStatus) -> Option<f64>;

/// The gauges of each job: the name after `flexor_job_`, the help text, and how to read the value from status.
const JOB_GAUGES: [(&str, &str, ReadGauge); 10] = [
    ("workers", "The workers that train now.", |it| Some(it.workers().into())),
    ("step", "The steps that were kept.", |it| Some(it.step as f64)),
    ("total_steps", "The step at which training will end.", |it| Some(it.total_steps? as f64)),
    ("stored_step", "The step of the latest checkpoint in storage.", |it| Some(it.stored_step? as f64)),
    ("stored_timestamp_seconds", "When a checkpoint last reached storage.", |it| {
        Some(it.stored_time.as_ref()?.0.as_second() as f64)
    }),
    ("unstored_since_timestamp_seconds", "Since when a snapshot has waited for storage.", |it| {
        Some(it.unstored_since.as_ref()?.0.as_second() as f64)
    }),
    ("step_seconds", "The time of a step, while it trains.", |it| {
        it.usage.as_ref().filter(|_| it.workers() > 0).map(|usage| usage.step_seconds)
    }),
    ("goodput_ratio", "The share of its time that went into steps that were kept.", |it| it.goodput),
    ("restarts", "The failures that count against maxRestarts.", |it| Some(it.restarts.into())),
    ("last_incident_timestamp_seconds", "When its latest incident was.", |it| {
        Some(it.incidents.last()?.time.0.as_second() as f64)
    }),
];

/// What is exported of one job, as of its last reconciliation.
#[derive(Clone, Debug, Default)]
pub struct JobMetrics {
    /// Its namespace and name.
    labels: [String; 2],
    phase: Phase,
    values: [Option<f64>; JOB_GAUGES.len()],
    problems: Vec<String>,
    persist_every: Duration,
}

struct Metrics {
    watching: IntGauge,
    leader: IntGauge,
    jobs: IntGaugeVec,
    agents: IntGauge,
    events: IntCounterVec,
    downtime: Histogram,
    reconciles: IntCounterVec,
    reconcile_time: Histogram,
}

pub fn set_watching(is_watching: bool) {
    METRICS.watching.set(is_watching.into());
}

pub fn record_event(event: &Event) {
    METRICS.events.with_label_values(&[event.reason]).inc();
    if let Some(downtime) = event.downtime {
        METRICS.downtime.observe(downtime.as_secs_f64());
    }
}

pub fn record_reconcile(ok: bool, took: Duration) {
    METRICS.reconciles.with_label_values(&[if ok { "ok" } else { "error" }]).inc();
    METRICS.reconcile_time.observe(took.as_secs_f64());
}

/// All metrics, in Prometheus's text format.
pub fn render(is_leader: bool, agents: usize, jobs: &[&JobMetrics]) -> String {
    METRICS.leader.set(is_leader.into());
    METRICS.agents.set(agents as i64);
    for phase in PHASES {
        let count = jobs.iter().filter(|job| job.phase == phase).count();
        METRICS.jobs.with_label_values(&[format!("{phase:?}")]).set(count as i64);
    }
    let families = [prometheus::gather(), job_families(jobs).expect("the names are valid")].concat();
    TextEncoder::new().encode_to_string(&families).unwrap_or_default()
}

impl JobMetrics {
    pub fn of(job: &ElasticJob, status: &ElasticJobStatus) -> Self {
        let is_live = !status.phase.is_finished() && status.phase != Phase::Suspended;
        let lacks_pods = status.condition(ConditionType::PodsReady).is_some_and(|it| !is_true(it));
        let conditions = TROUBLE_CONDITIONS.into_iter().filter_map(|kind| Some(status.condition(kind)?.type_.clone()));
        let conditions = conditions.chain(lacks_pods.then(|| "PodsMissing".into())).filter(|_| is_live);
        // Storing counts for a job that has ended too, because it still holds its pods.
        let storing = status.condition(ConditionType::Storing).map(|condition| condition.type_.clone());
        let persist_every = job.spec.checkpoint.as_ref().and_then(|checkpoint| checkpoint.persist_every);
        Self {
            labels: [job.namespace().unwrap_or_default(), job.name_any()],
            phase: status.phase,
            values: JOB_GAUGES.map(|(.., read)| read(status)),
            problems: conditions.chain(storing).collect(),
            persist_every: persist_every.map_or(defaults::PERSIST_EVERY, Duration::from),
        }
    }
}

/// The jobs' gauges are built for each scrape, so that no series outlives its job.
fn job_families(jobs: &[&JobMetrics]) -> prometheus::Result<Vec<MetricFamily>> {
    // Prometheus uses the labels `job` and `namespace` for the operator itself.
    let gauge = |name: &str, help: &str, more: &[&str]| {
        GaugeVec::new(Opts::new(format!("flexor_job_{name}"), help), &[&["job_namespace", "job_name"], more].concat())
    };
    let phases = gauge("phase", "1 for the phase that it is in.", &["phase"])?;
    let problems = gauge("trouble", "1 for each condition that is amiss.", &["condition"])?;
    let intervals = gauge("persist_interval_seconds", "Its checkpoint.persistEvery.", &[])?;
    let gauges = JOB_GAUGES.iter().map(|(name, help, _)| gauge(name, help, &[])).collect::<Result<Vec<_>, _>>()?;
    for JobMetrics { labels: [namespace, name], phase, values, problems: conditions, persist_every } in jobs {
        intervals.with_label_values(&[namespace, name]).set(persist_every.as_secs_f64());
        phases.with_label_values(&[namespace, name, &format!("{phase:?}")]).set(1.0);
        conditions.iter().for_each(|condition| problems.with_label_values(&[namespace, name, condition]).set(1.0));
        for (gauge, value) in gauges.iter().zip(values).filter_map(|(gauge, it)| Some((gauge, (*it)?))) {
            gauge.with_label_values(&[namespace, name]).set(value);
        }
    }
    let families = gauges.iter().chain([&phases, &problems, &intervals]).flat_map(Collector::collect);
    Ok(families.filter(|family| !family.get_metric().is_empty()).collect())
}

impl Metrics {
    fn register() -> prometheus::Result<Self> {
        Ok(Self {
            watching: register_int_gauge!("flexor_watching", "1 on the leader, once it has listed jobs and pods.")?,
            leader: register_int_gauge!("flexor_leader", "1 on the replica that leads.")?,
            jobs: register_int_gauge_vec!("flexor_jobs", "ElasticJobs, by phase.", &["phase"])?,
            agents: register_int_gauge!("flexor_agents", "Agents that are connected.")?,
            events: register_int_counter_vec!("flexor_events_total", "Events of all jobs, by reason.", &["reason"])?,
            downtime: register_histogram!(
                "flexor_downtime_seconds",
                "From the last step before a fault or a resize to the first step after it.",
                exponential_buckets(0.125, 2.0, 13)?
            )?,
            reconciles: register_int_counter_vec!(
                "flexor_reconciles_total",
                "Reconciliations, by result.",
                &["result"]
            )?,
            reconcile_time: register_histogram!("flexor_reconcile_seconds", "The time that a reconciliation takes.")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `tests/console/test_alerts.py` fires the alert with such series.
    #[test]
    fn the_series_that_the_alert_on_persists_reads_are_exported() {
        let exported = |status: &ElasticJobStatus| {
            let spec = json!({"replicaSpecs": {}, "checkpoint": {"path": "/saved", "persistEvery": "90s"}});
            let job = json!({"metadata": {"namespace": "team", "name": "late"}, "spec": spec});
            let metrics = JobMetrics::of(&serde_json::from_value(job).unwrap(), status);
            TextEncoder::new().encode_to_string(&job_families(&[&metrics]).unwrap()).unwrap()
        };
        let unstored_since = serde_json::from_value(json!("1970-01-01T01:00:00Z")).unwrap();
        let waiting = exported(&ElasticJobStatus { unstored_since, ..Default::default() });

        let series = [("unstored_since_timestamp_seconds", 3600), ("persist_interval_seconds", 90)];
        for (name, value) in series {
            let line = format!(r#"flexor_job_{name}{{job_name="late",job_namespace="team"}} {value}"#);
            assert!(waiting.lines().any(|it| it == line), "{line} is not in {waiting}");
        }
        assert!(!exported(&ElasticJobStatus::default()).contains("unstored_since"));
    }
}
