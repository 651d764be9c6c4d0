//! Applies a ScalePlan to a job's status, whole or not at all, and sees what becomes of it.

use std::{collections::BTreeMap, time::Duration};

use flexor_api::{
    Chooser, ConditionType, ElasticJob, ElasticJobSpec, ElasticJobStatus, LeavingPod, Phase, PlanPhase, PlanRecord,
    PlannedPod, Problem, ScalePlan, ScalePlanSpec,
    quantity::{self, Amounts},
};
use flexor_rendezvous::{Settings, SizeConstraints};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::{
    fleet::Fleet,
    size::{allowance, bounds, charge, sized},
    status::Recorder,
};
use crate::pod::PodView;

/// How long new pods have to join, before a plan fails and a move is called off.
pub const JOIN_WAIT: Duration = Duration::from_secs(300);

impl Recorder<'_> {
    /// `job` is the user's own.
    pub fn take_up(
        &mut self,
        plan: &ScalePlan,
        job: &ElasticJob,
        pods: &[PodView],
        size_constraints: &SizeConstraints,
    ) {
        // A plan that was deleted on its way may never have got pods with its resources.
        let deleted = self.status.scale_plan.take().filter(|record| record.phase == PlanPhase::Scaling);
        let unproven = deleted.map(|record| record.former_resources).unwrap_or_default();
        let (name, mut status) = (plan.name_any(), self.status.clone());
        let changed = plan.spec.replica_resource_specs.iter().flatten().filter(|(_, it)| !it.resource.is_empty());
        let former = |pool: &String| status.sizing.get(pool).map(|it| it.resources.clone()).unwrap_or_default();
        let mut former_resources: BTreeMap<_, _> = changed.map(|(pool, _)| (pool.clone(), former(pool))).collect();

        let mut trial = Recorder { status: &mut status, events: Vec::new(), now: self.now };
        let applied = trial.apply(&name, &plan.spec, job, pods);
        let (phase, message) =
            match applied.and_then(|story| check(job, self.status, trial.status, size_constraints).and(Ok(story))) {
                Ok(message) => {
                    self.events.append(&mut trial.events);
                    *self.status = status;
                    former_resources.extend(unproven);
                    (PlanPhase::Scaling, message)
                }
                Err(why) => {
                    self.restore(unproven);
                    (PlanPhase::Failed, why)
                }
            };
        let (uid, time) = (plan.uid().unwrap_or_default(), Time(self.now.wall));
        self.status.scale_plan = Some(PlanRecord { name, uid, time, phase, message: String::new(), former_resources });
        self.conclude(phase, message);
    }

    /// Calls off the moves that have found no place, and ends the plan once it is carried out or overdue.
    pub fn review_moves(&mut self, job: &ElasticJob, fleet: &Fleet<'_>, pods: &[PodView]) {
        let now = self.now.wall;
        let has_waited =
            |since: &Time, wait| now.duration_since(since.0).try_into().is_ok_and(|it: Duration| it >= wait);
        let leaving = &mut self.status.leaving_pods;
        leaving.retain(|it| pods.iter().any(|pod| pod.name.as_str() == it.name && !pod.deleting));
        let stay = leaving.extract_if(.., |it| has_waited(&it.since, JOIN_WAIT) && fleet.stands_in(&it.name));
        let stay = Vec::from_iter(stay.map(|it| it.name));

        let Some(record) = self.status.scale_plan.clone().filter(|it| it.phase == PlanPhase::Scaling) else { return };
        let (phase, patience) = (self.status.phase, JOIN_WAIT + Settings::from(&job.spec).resize_deadline);
        let lack = self.status.condition(ConditionType::PodsReady).filter(|it| it.status != "True");
        // Pods with new resources may find room only once the old ones have saved and gone.
        let join_wait = if record.former_resources.is_empty() { JOIN_WAIT } else { patience };
        let mut why = match lack {
            _ if phase == Phase::Suspended => return self.conclude(PlanPhase::Succeeded, record.message),
            None if fleet.is_at_rest() => return self.conclude(PlanPhase::Succeeded, record.message),
            Some(lack) if has_waited(&record.time, join_wait) => {
                format!("after {} s, {}", join_wait.as_secs(), lack.message)
            }
            _ if !stay.is_empty() => format!("after {} s, its new pods are not warm", JOIN_WAIT.as_secs()),
            None if has_waited(&record.time, patience) => {
                format!("after {} s, old pods still train", patience.as_secs())
            }
            _ => return,
        };
        if !stay.is_empty() {
            why += &format!(". These stay: {}", stay.join(", "));
        }
        if !record.former_resources.is_empty() && (phase != Phase::Running || fleet.is_being_renewed()) {
            self.restore(record.former_resources);
            why += ". The job goes back to the resources that it had";
        }
        self.conclude(PlanPhase::Failed, why);
    }

    /// Fails the plan of a job that has ended before it was carried out.
    pub fn drop_the_plan(&mut self) {
        if self.status.is_following_a_plan() {
            self.conclude(PlanPhase::Failed, "the job has ended".into());
        }
    }

    /// Returns what it does, in words.
    fn apply(
        &mut self,
        name: &str,
        plan: &ScalePlanSpec,
        job: &ElasticJob,
        pods: &[PodView],
    ) -> Result<String, String> {
        if self.status.phase.is_finished() {
            return Err("the job has ended".into());
        }
        let (mut story, reason) = (Vec::new(), |replicas| format!("has {replicas}, by ScalePlan {name}"));
        for planned in plan.remove_pods.iter().flatten() {
            let pod = self.send_away(job, pods, planned, false)?;
            let replicas = self.sizing(job, &pod.pool).replicas.saturating_sub(1);
            if plan.replica_resource_specs.as_ref().and_then(|it| it.get(&pod.pool)?.replicas).is_none() {
                self.choose_size(job, &pod.pool, replicas, Chooser::ScalePlan, reason(replicas));
            }
            story.push(format!("removes {}", pod.name));
        }
        for planned in plan.migrate_pods.iter().flatten() {
            check_amounts(&planned.resource, |name| matches!(name, "cpu" | "memory"), "cpu or memory")?;
            story.push(format!("replaces {}", self.send_away(job, pods, planned, true)?.name));
        }
        for (pool, change) in plan.replica_resource_specs.iter().flatten() {
            if !job.spec.replica_specs.contains_key(pool) {
                let pools = Vec::from_iter(job.spec.replica_specs.keys().cloned()).join(", ");
                return Err(format!("the job has no pool {pool:.64}: name one of {pools}"));
            }
            if let Some(replicas) = change.replicas {
                self.choose_size(job, pool, replicas, Chooser::ScalePlan, reason(replicas));
                story.push(format!("sizes pool {pool} to {replicas}"));
            }
            let is_known = |name: &str| matches!(name, "cpu" | "memory" | "ephemeral-storage") || name.contains('/');
            check_amounts(&change.resource, is_known, "cpu, memory, ephemeral-storage or a name like nvidia.com/gpu")?;
            if !change.resource.is_empty() {
                self.sizing(job, pool).resources.extend(change.resource.clone());
                story.push(format!("changes the resources of pool {pool}"));
            }
        }
        if story.is_empty() {
            story.push("changes nothing".into());
        }
        let has = [plan.create_pods.as_ref().map(Vec::len), plan.ps_hosts.as_ref().map(Vec::len)];
        let idle = ["createPods", "psHosts"].into_iter().zip(has).filter(|(_, count)| *count > Some(0));
        story.extend(idle.map(|(field, _)| format!("its {field} has no effect: Flexor names and finds pods itself")));
        Ok(format!("it {}", story.join("; ")))
    }

    fn send_away<'a>(
        &mut self,
        job: &ElasticJob,
        pods: &'a [PodView],
        planned: &PlannedPod,
        is_replaced: bool,
    ) -> Result<&'a PodView, String> {
        let is_meant =
            |pod: &&PodView| planned.name.as_ref().map_or(planned.id == Some(pod.id), |it| it == pod.name.as_str());
        let mut living = pods.iter().filter(|pod| !pod.deleting && job.spec.replica_specs.contains_key(&pod.pool));
        let pod = living.find(is_meant).ok_or_else(|| match (&planned.name, planned.id) {
            (Some(name), _) => format!("the job has no pod {name:.253}: `kubectl get pods` lists those that it has"),
            (None, Some(id)) => format!("the job has no pod with the id {id}: the id ends a pod's name"),
            (None, None) => "one of its pods has neither a name nor an id: give it one".into(),
        })?;
        if self.status.leaving_pods.iter().any(|leaving| leaving.name == pod.name.as_str()) {
            return Err(format!("pod {} is leaving already: name each pod once", pod.name));
        }
        self.status.leaving_pods.push(LeavingPod {
            name: pod.name.to_string(),
            since: Time(self.now.wall),
            shuns_its_node: is_replaced && planned.resource.is_empty(),
            resources: if is_replaced { planned.resource.clone() } else { Amounts::new() },
        });
        Ok(pod)
    }

    fn restore(&mut self, former_resources: BTreeMap<String, Amounts>) {
        for (pool, resources) in former_resources {
            self.status.sizing.entry(pool).and_modify(|sizing| sizing.resources = resources);
        }
    }

    fn conclude(&mut self, phase: PlanPhase, message: String) {
        let Some(record) = &mut self.status.scale_plan else { return };
        (record.phase, record.message) = (phase, format!("{message:.2000}"));
        let (reason, story) = match phase {
            PlanPhase::Scaling => ("PlanApplied", "is applied"),
            PlanPhase::Succeeded => ("PlanSucceeded", "is carried out"),
            PlanPhase::Failed => ("PlanFailed", "has failed"),
        };
        let message = format!("ScalePlan {} {story}: {}", record.name, record.message);
        self.event(phase == PlanPhase::Failed, reason, message);
    }
}

/// Refuses a change of status that the job's spec, flags or strategy rule out.
fn check(
    job: &ElasticJob,
    before: &ElasticJobStatus,
    after: &ElasticJobStatus,
    size_constraints: &SizeConstraints,
) -> Result<(), String> {
    let (spec, mut left) = (&sized(job, after).spec, allowance(&job.spec));
    for (name, pool) in &spec.replica_specs {
        let (replicas, bounds, charge) = (pool.replicas, bounds(pool), charge(spec, pool));
        if !bounds.contains(&replicas) {
            let (least, most) = bounds.into_inner();
            return Err(format!(
                "pool {name} would have {replicas} pods, and may have {least} to {most}: keep within that, or \
                     first change the job's minReplicas or maxReplicas"
            ));
        }
        if left.holds(charge) < pool.pods() {
            return Err(format!(
                "pool {name} would have {} pods, and the job's resourceLimits leave room for {}: ask for less, or \
                     first raise them",
                pool.pods(),
                left.holds(charge)
            ));
        }
        left = (0..pool.pods()).fold(left, |left, _| left.less(charge));
    }
    let total = |spec: &ElasticJobSpec| spec.replica_specs.values().map(|pool| pool.replicas).sum::<u32>();
    let (pods, unit) = (total(spec), size_constraints.unit);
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
