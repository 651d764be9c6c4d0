//! Problems in a job's spec: a strategy or a checkpoint path that cannot be used, and settings with no effect.

use flexor_api::{ConditionType, ElasticJob, ElasticJobSpec, Problem};
use flexor_rendezvous::{MAX_TASKS, Rule, View};

use super::{optimize_mode, status::StatusRecorder, topology::Topology};

#[derive(Debug, Default)]
pub struct SpecChecks {
    /// Why checkpoints would be lost with the pods.
    pub path_problem: Option<String>,
    /// A sentence for each setting that the job's owner knows to have no effect.
    pub ignored_by_owner: Vec<String>,
    /// The last spec with a strategy that was checked. The check takes a search, so it runs once for each edit.
    checked_spec: Option<Box<ElasticJobSpec>>,
    strategy_refusal: Option<String>,
}

impl SpecChecks {
    /// Updates [`Self::strategy_refusal`].
    pub fn check_strategy(&mut self, spec: &ElasticJobSpec) {
        if self.checked_spec.as_deref() == Some(spec) {
            return;
        }
        self.checked_spec = spec.strategy.as_ref().map(|_| spec.clone().into());
        let problems = self.checked_spec.as_ref().map(|spec| spec.strategy_problems()).unwrap_or_default();
        self.strategy_refusal = (!problems.is_empty()).then(|| Problem::list(&problems));
    }

    /// Why the strategy in the spec cannot be used.
    pub fn strategy_refusal(&self) -> Option<&str> {
        self.strategy_refusal.as_deref()
    }

    /// Sets the condition StrategyRefused, for the strategy in the spec or the one that the pods have loaded.
    pub fn record_strategy_refusal(&self, recorder: &mut StatusRecorder, view: &View) {
        let why = self.strategy_refusal().or(view.strategy_refusal.as_deref());
        // A job that has had no round is about to fail for this, which has its own event.
        if recorder.set_while(ConditionType::StrategyRefused, "StrategyRefused", why) && recorder.status.round > 0 {
            recorder.warn("StrategyRefused", why.unwrap_or_default());
        }
    }

    /// Sets the condition SettingsIgnored.
    pub fn record_ignored(
        &self,
        recorder: &mut StatusRecorder,
        job: &ElasticJob,
        view: &View,
        topology: &Topology,
        why_no_brain: Option<&str>,
    ) {
        let notes = [&self.ignored_by_owner[..], &ignored_settings(job, view, topology, why_no_brain)].concat();
        let message = Some(notes.join(". ")).filter(|message| !message.is_empty());
        if recorder.set_while(ConditionType::SettingsIgnored, "NoEffect", message.as_deref()) {
            recorder.warn("SettingsIgnored", message.unwrap_or_default());
        }
    }
}

/// A sentence for each field or flag that has no effect.
fn ignored_settings(job: &ElasticJob, view: &View, topology: &Topology, why_no_brain: Option<&str>) -> Vec<String> {
    let not_sized = optimize_mode::why_not_sized(&job.spec, why_no_brain);
    let mut notes = Vec::from_iter(not_sized.map(|why| format!("the brain does not size the job: {why}")));
    if let (Some(_), Topology::Refused(why)) = (&job.spec.topology_key, topology) {
        notes.push(format!("topologyKey has no effect: the operator cannot read the labels of nodes: {why}"));
    }
    for (name, pool) in &job.spec.replica_specs {
        if job.spec.is_parameter_server_job() && pool.replicas > MAX_TASKS {
            notes.push(format!("pods of pool {name} beyond {MAX_TASKS} have no effect: a role has no more tasks"));
        }
        if pool.template.0["spec"]["restartPolicy"].as_str().is_some_and(|policy| policy != "Never") {
            notes.push(format!("the restartPolicy of pool {name} has no effect: Flexor replaces failed pods"));
        }
    }
    for (index, rule) in job.spec.failure_rules.iter().flatten().enumerate() {
        notes.extend(Rule::try_from(rule).err().map(|error| format!("failureRules[{index}] has no effect: {error}")));
    }
    notes.extend(view.notes.iter().cloned());
    notes
}
