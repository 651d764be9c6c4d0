//! What status tells the user about missing pods, its strategy and idle settings.

use flexor_api::{ElasticJob, ElasticJobSpec, Problem};
use flexor_rendezvous::{Activity, MAX_TASKS, Rule, Settings, View};
use jiff::Timestamp;

use super::{Topology, fleet::Fleet, servers::is_for_the_brain, size::opted_in};
use crate::pod::{PodState, PodView, Trouble};

/// The verdict on a spec's own strategy. It takes a search, so it is kept until the spec changes.
#[derive(Debug, Default)]
pub struct Verdict(Option<(Box<ElasticJobSpec>, String)>);

impl Verdict {
    /// Why the strategy in `spec` cannot be used.
    pub fn refusal(&mut self, spec: &ElasticJobSpec) -> Option<String> {
        self.0.take_if(|(judged, _)| **judged != *spec);
        spec.strategy.as_ref()?;
        let (_, why) = self.0.get_or_insert_with(|| (spec.clone().into(), Problem::list(&spec.strategy_problems())));
        Some(why.clone()).filter(|why| !why.is_empty())
    }
}

/// Why not every pod has joined, or `None` if all have. `setback` is the latest failure to make or keep a pod.
pub fn missing_pods(
    job: &ElasticJob,
    fleet: &Fleet<'_>,
    view: &View,
    setback: Option<&Trouble>,
    now: Timestamp,
) -> Option<Trouble> {
    let wanted = job.spec.replica_specs.values().map(|pool| pool.pods() as usize).sum();
    let absent: Vec<_> = fleet.active.iter().filter(|pod| !view.pods.contains_key(&pod.name)).collect();
    let joined = fleet.active.len() - absent.len();
    if joined >= wanted {
        return None;
    }

    let patience = Settings::from(&job.spec).start_wait;
    let trouble = |pod: &&&PodView| match &pod.state {
        PodState::Stuck(Trouble { reason, message }) => {
            Some(Trouble { reason, message: format!("pod {} {message}", pod.name) })
        }
        PodState::Running(since)
            if view.activity != Activity::Reconnecting && since.duration_until(now).unsigned_abs() > patience =>
        {
            let of_launchers = "A launcher must call torchrun, dlrover-run or flexor run, and keep PYTHONPATH. If the \
                                command is the worker itself, set `launch: worker`. ";
            let of_launchers = if job.spec.has_servers() { "" } else { of_launchers };
            let message = format!(
                "pod {} is running, but its command has not joined. {of_launchers}\
                 If its log shows it waiting for the coordinator, let it reach the operator's Service",
                pod.name
            );
            Some(Trouble { reason: "NotJoined", message })
        }
        _ => None,
    };
    let Trouble { reason, message } = (absent.iter().find_map(trouble).or(setback.cloned()))
        .unwrap_or(Trouble { reason: "Starting", message: "the others are starting".into() });
    Some(Trouble { reason, message: format!("{joined} of {wanted} pods have joined: {message}") })
}

/// A sentence for each field or flag that has no effect. `absence` is why there is no brain, if there is none.
pub fn ignored_settings(job: &ElasticJob, view: &View, topology: &Topology, absence: Option<&str>) -> Vec<String> {
    let mut notes =
        Vec::from_iter(idle_brain(&job.spec, absence).map(|why| format!("the brain does not size the job: {why}")));
    if let (Some(_), Topology::Refused(why)) = (&job.spec.topology_key, topology) {
        notes.push(format!("topologyKey has no effect: the operator cannot read the labels of nodes: {why}"));
    }
    for (name, pool) in &job.spec.replica_specs {
        if job.spec.has_servers() && pool.replicas > MAX_TASKS {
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

/// Why the brain does nothing for a job that seems to ask for it.
fn idle_brain(spec: &ElasticJobSpec, absence: Option<&str>) -> Option<String> {
    let has_room =
        spec.replica_specs.values().any(|pool| pool.max_replicas.is_some() && pool.auto_scale != Some(false));
    match spec.optimize_mode.as_deref() {
        None | Some("cluster" | "single-job" | "advise") if spec.has_servers() => idle_for_servers(spec),
        _ if opted_in(spec).is_some() => absence.map(String::from),
        Some("manual") => None,
        Some("single-job") if !has_room => None, // DLRover's default, which sizes no such job either.
        None | Some("cluster" | "single-job" | "advise") if has_room => Some("it sizes only jobs of one pool".into()),
        Some("cluster" | "single-job" | "advise") => Some("optimizeMode has no effect without maxReplicas".into()),
        Some(other) => Some(format!("optimizeMode {other:.64} is none of cluster, single-job, advise and manual")),
        None => None,
    }
}

fn idle_for_servers(spec: &ElasticJobSpec) -> Option<String> {
    let is_asked = matches!(spec.optimize_mode.as_deref(), Some("cluster" | "advise"));
    (is_asked && !is_for_the_brain(spec))
        .then(|| "optimizeMode has no effect without maxReplicas or resourceLimits.cpu".into())
}
