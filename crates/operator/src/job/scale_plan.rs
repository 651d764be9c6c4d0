//! Applies a ScalePlan to a job's status, completely or not at all, and follows it until it succeeds or fails.

use std::{collections::BTreeMap, time::Duration};

use flexor_api::{
    ConditionType, ElasticJob, ElasticJobSpec, ElasticJobStatus, LeavingPod, Phase, PlanPhase, PlanRecord, PlannedPod,
    Problem, ScalePlan, ScalePlanSpec, SizeSource,
    quantity::{self, Amounts},
};
use flexor_rendezvous::{Activity, Settings, SizeConstraints, View};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::{
    pass::{Now, Pass},
    pod_set::PodSet,
    resource_limits::{pod_cost, resource_limits},
    sizing::{self, bounds},
    status::{StatusRecorder, is_true},
};
use crate::{pod::PodView, sized_job::sized};

/// How long new pods have to join. After that the plan fails, and the pods that they were to replace stay.
const JOIN_WAIT: Duration = Duration::from_secs(300);

/// Applies or refuses a new plan. `job` is as the user wrote it.
pub fn start(
    recorder: &mut StatusRecorder,
    plan: &ScalePlan,
    job: &ElasticJob,
    pods: &[PodView],
    size_constraints: &SizeConstraints,
) {
    // If the previous plan was deleted before it ended, its resources may never have worked. So a failure must go
    // back to the resources from before that one.
    let deleted = recorder.status.scale_plan.take().filter(|record| record.phase == PlanPhase::Scaling);
    let last_working = deleted.map(|record| record.former_resources).unwrap_or_default();
    let changed = plan.spec.replica_resource_specs.iter().flatten().filter(|(_, it)| !it.resource.is_empty());
    let current = |pool: &String| recorder.status.sizing.get(pool).map(|it| it.resources.clone()).unwrap_or_default();
    let mut former_resources = BTreeMap::from_iter(changed.map(|(pool, _)| (pool.clone(), current(pool))));

    let name = plan.name_any();
    let mut trial = recorder.clone();
    let result = apply(&mut trial, &name, &plan.spec, job, pods)
        .and_then(|changes| check(job, &recorder.status, &trial.status, size_constraints).and(Ok(changes)));
    let (phase, message) = match result {
        Ok(changes) => {
            *recorder = trial;
            former_resources.extend(last_working);
            (PlanPhase::Scaling, changes)
        }
        Err(why) => {
            restore_resources(recorder, last_working);
            (PlanPhase::Failed, why)
        }
    };
    let uid = plan.uid().unwrap_or_default();
    let time = Time(recorder.now.wall);
    recorder.status.scale_plan = Some(PlanRecord { name, uid, time, phase, message: String::new(), former_resources });
    set_phase(recorder, phase, message);
}

/// Cancels overdue moves of pods, and ends the current plan once it is carried out or overdue, or the job has ended.
pub fn review(recorder: &mut StatusRecorder, pass: &Pass<'_>, pod_set: &PodSet<'_>, view: &View) {
    if recorder.status.phase.is_finished() {
        if recorder.status.is_following_a_plan() {
            set_phase(recorder, PlanPhase::Failed, "the job has ended".into());
        }
    } else if pass.is_suspended || view.activity != Activity::Reconnecting {
        let staying = cancel_overdue_moves(&mut recorder.status, pass, pod_set);
        review_progress(recorder, pass, pod_set, &staying);
    }
}

/// Returns the pods that stay after all, because their replacements did not become warm in time.
fn cancel_overdue_moves(status: &mut ElasticJobStatus, pass: &Pass<'_>, pod_set: &PodSet<'_>) -> Vec<String> {
    let leaving = &mut status.leaving_pods;
    leaving.retain(|it| pass.pods.iter().any(|pod| pod.name.as_str() == it.name && !pod.deleting));
    let is_overdue =
        |it: &mut LeavingPod| has_waited(&it.since, JOIN_WAIT, pass.now) && pod_set.awaits_replacement(&it.name);
    leaving.extract_if(.., is_overdue).map(|it| it.name).collect()
}

fn review_progress(recorder: &mut StatusRecorder, pass: &Pass<'_>, pod_set: &PodSet<'_>, staying: &[String]) {
    let Some(record) = recorder.status.scale_plan.clone().filter(|it| it.phase == PlanPhase::Scaling) else { return };
    let phase = recorder.status.phase;
    let not_ready = recorder.status.condition(ConditionType::PodsReady).filter(|it| !is_true(it));
    if phase == Phase::Suspended || (not_ready.is_none() && pod_set.has_no_departures()) {
        return set_phase(recorder, PlanPhase::Succeeded, record.message);
    }

    let handover_wait = JOIN_WAIT + Settings::from(&pass.job.spec).resize_deadline;
    // Pods with new resources may fit only after the old ones have saved and gone.
    let join_wait = if record.former_resources.is_empty() { JOIN_WAIT } else { handover_wait };
    let mut why = match not_ready {
        Some(condition) if has_waited(&record.time, join_wait, pass.now) => {
            format!("after {} s, {}", join_wait.as_secs(), condition.message)
        }
        _ if !staying.is_empty() => format!("after {} s, its new pods are not warm", JOIN_WAIT.as_secs()),
        None if has_waited(&record.time, handover_wait, pass.now) => {
            format!("after {} s, old pods still train", handover_wait.as_secs())
        }
        _ => return,
    };
    if !staying.is_empty() {
        why += &format!(". These stay: {}", staying.join(", "));
    }
    if !record.former_resources.is_empty() && (phase != Phase::Running || pod_set.has_outdated_pods()) {
        restore_resources(recorder, record.former_resources);
        why += ". The job goes back to the resources that it had";
    }
    set_phase(recorder, PlanPhase::Failed, why);
}

fn has_waited(since: &Time, wait: Duration, now: Now) -> bool {
    Duration::try_from(now.wall.duration_since(since.0)).is_ok_and(|waited| waited >= wait)
}

/// Changes status as the plan says, and returns a description of the changes or the reason for refusing them.
fn apply(
    recorder: &mut StatusRecorder,
    name: &str,
    plan: &ScalePlanSpec,
    job: &ElasticJob,
    pods: &[PodView],
) -> Result<String, String> {
    if recorder.status.phase.is_finished() {
        return Err("the job has ended".into());
    }
    let mut changes = Vec::new();
    let reason = |replicas| format!("has {replicas}, by ScalePlan {name}");
    for planned in plan.remove_pods.iter().flatten() {
        let pod = mark_leaving(recorder, job, pods, planned, false)?;
        let replicas = sizing::entry(recorder, job, &pod.pool).replicas.saturating_sub(1);
        if plan.replica_resource_specs.as_ref().and_then(|it| it.get(&pod.pool)?.replicas).is_none() {
            sizing::set_size(recorder, job, &pod.pool, replicas, SizeSource::ScalePlan, reason(replicas));
        }
        changes.push(format!("removes {}", pod.name));
    }
    for planned in plan.migrate_pods.iter().flatten() {
        check_amounts(&planned.resource, |name| matches!(name, "cpu" | "memory"), "cpu or memory")?;
        changes.push(format!("replaces {}", mark_leaving(recorder, job, pods, planned, true)?.name));
    }
    for (pool, change) in plan.replica_resource_specs.iter().flatten() {
        if !job.spec.replica_specs.contains_key(pool) {
            let pools = Vec::from_iter(job.spec.replica_specs.keys().cloned()).join(", ");
            return Err(format!("the job has no pool {pool:.64}: name one of {pools}"));
        }
        if let Some(replicas) = change.replicas {
            sizing::set_size(recorder, job, pool, replicas, SizeSource::ScalePlan, reason(replicas));
            changes.push(format!("sizes pool {pool} to {replicas}"));
        }
        let is_known = |name: &str| matches!(name, "cpu" | "memory" | "ephemeral-storage") || name.contains('/');
        check_amounts(&change.resource, is_known, "cpu, memory, ephemeral-storage or a name like nvidia.com/gpu")?;
        if !change.resource.is_empty() {
            sizing::entry(recorder, job, pool).resources.extend(change.resource.clone());
            changes.push(format!("changes the resources of pool {pool}"));
        }
    }
    if changes.is_empty() {
        changes.push("changes nothing".into());
    }
    let counts = [plan.create_pods.as_ref().map(Vec::len), plan.ps_hosts.as_ref().map(Vec::len)];
    let ignored = ["createPods", "psHosts"].into_iter().zip(counts).filter(|(_, count)| *count > Some(0));
    changes.extend(ignored.map(|(field, _)| format!("its {field} has no effect: Flexor names and finds pods itself")));
    Ok(format!("it {}", changes.join("; ")))
}

/// Finds the pod that `planned` names, and adds it to `status.leavingPods`.
fn mark_leaving<'a>(
    recorder: &mut StatusRecorder,
    job: &ElasticJob,
    pods: &'a [PodView],
    planned: &PlannedPod,
    is_replaced: bool,
) -> Result<&'a PodView, String> {
    let is_named =
        |pod: &&PodView| planned.name.as_ref().map_or(planned.id == Some(pod.id), |it| it == pod.name.as_str());
    let mut living = pods.iter().filter(|pod| !pod.deleting && job.spec.replica_specs.contains_key(&pod.pool));
    let pod = living.find(is_named).ok_or_else(|| match (&planned.name, planned.id) {
        (Some(name), _) => format!("the job has no pod {name:.253}: `kubectl get pods` lists those that it has"),
        (None, Some(id)) => format!("the job has no pod with the id {id}: the id ends a pod's name"),
        (None, None) => "one of its pods has neither a name nor an id: give it one".into(),
    })?;
    if recorder.status.leaving_pods.iter().any(|leaving| leaving.name == pod.name.as_str()) {
        return Err(format!("pod {} is leaving already: name each pod once", pod.name));
    }
    recorder.status.leaving_pods.push(LeavingPod {
        name: pod.name.to_string(),
        since: Time(recorder.now.wall),
        needs_another_node: is_replaced && planned.resource.is_empty(),
        resources: if is_replaced { planned.resource.clone() } else { Amounts::new() },
    });
    Ok(pod)
}

fn restore_resources(recorder: &mut StatusRecorder, former_resources: BTreeMap<String, Amounts>) {
    for (pool, resources) in former_resources {
        recorder.status.sizing.entry(pool).and_modify(|sizing| sizing.resources = resources);
    }
}

fn set_phase(recorder: &mut StatusRecorder, phase: PlanPhase, message: String) {
    let Some(record) = &mut recorder.status.scale_plan else { return };
    record.phase = phase;
    record.message = format!("{message:.2000}");
    let (reason, outcome) = match phase {
        PlanPhase::Scaling => ("PlanApplied", "is applied"),
        PlanPhase::Succeeded => ("PlanSucceeded", "is carried out"),
        PlanPhase::Failed => ("PlanFailed", "has failed"),
    };
    let message = format!("ScalePlan {} {outcome}: {}", record.name, record.message);
    recorder.event(phase == PlanPhase::Failed, reason, message);
}

/// Refuses a change of status that the job's spec, flags or strategy rule out.
fn check(
    job: &ElasticJob,
    before: &ElasticJobStatus,
    after: &ElasticJobStatus,
    size_constraints: &SizeConstraints,
) -> Result<(), String> {
    let spec = &sized(job, after).spec;
    let mut left = resource_limits(&job.spec);
    for (name, pool) in &spec.replica_specs {
        let replicas = pool.replicas;
        let bounds = bounds(pool);
        let cost = pod_cost(spec, pool);
        if !bounds.contains(&replicas) {
            let (minimum, maximum) = bounds.into_inner();
            return Err(format!(
                "pool {name} would have {replicas} pods, and may have {minimum} to {maximum}: keep within that, or \
                     first change the job's minReplicas or maxReplicas"
            ));
        }
        if left.holds(cost) < pool.pods() {
            return Err(format!(
                "pool {name} would have {} pods, and the job's resourceLimits leave room for {}: ask for less, or \
                     first raise them",
                pool.pods(),
                left.holds(cost)
            ));
        }
        left = (0..pool.pods()).fold(left, |left, _| left.less(cost));
    }
    let total = |spec: &ElasticJobSpec| spec.replica_specs.values().map(|pool| pool.replicas).sum::<u32>();
    let pods = total(spec);
    let unit = size_constraints.unit;
    if pods != total(&sized(job, before).spec) && !pods.is_multiple_of(unit) {
        return Err(format!("the job would have {pods} pods: make that a multiple of its size unit, {unit}"));
    }
    let problems = size_constraints.strategy.as_ref().map(|strategy| spec.check_strategy(strategy)).unwrap_or_default();
    if problems.is_empty() { Ok(()) } else { Err(Problem::list(&problems)) }
}

fn check_amounts(amounts: &Amounts, is_allowed: impl Fn(&str) -> bool, allowed: &str) -> Result<(), String> {
    for (name, amount) in amounts {
        if !is_allowed(name) {
            return Err(format!("`resource` cannot set {name:.64} here: use {allowed}"));
        }
        if quantity::thousandths(&amount.0).is_none_or(|amount| amount == 0) {
            return Err(format!("{:.64} is no amount of {name}: write one like 4, 500m or 8Gi", amount.0.to_string()));
        }
    }
    Ok(())
}
