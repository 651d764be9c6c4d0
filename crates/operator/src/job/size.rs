//! The size and resources that are in force. Status holds them where they are not the spec's, which is never written.
//!
//! The last person to speak wins, by an edit of `replicas` or by a ScalePlan. The brain speaks only while none has
//! since the pool's bounds were last edited.

use std::{borrow::Cow, ops::RangeInclusive};

use flexor_api::{
    Chooser, Decision, ElasticJob, ElasticJobSpec, ElasticJobStatus, MAX_DECISIONS, Pool, Role, Seen, Sizing, quantity,
};
use flexor_brain::Resources;
use flexor_rendezvous::MAX_PODS;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::status::Recorder;
use crate::pod::{Demand, revision};

/// What the brain does for a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It chooses the size.
    Size,
    /// It says what it would choose.
    Advise,
}

/// `job`, with the sizes and resources that its `status` has in force.
pub fn sized<'a>(job: &'a ElasticJob, status: &ElasticJobStatus) -> Cow<'a, ElasticJob> {
    // Only a pod with a limit can run out of memory, and be given more.
    let limits_memory =
        job.spec.has_servers() && job.spec.resource_limits.as_ref().is_some_and(|it| it.memory.is_some());
    let mut job = Cow::Borrowed(job);
    for (name, sizing) in &status.sizing {
        let Some(pool) = job.to_mut().spec.replica_specs.get_mut(name) else { continue };
        pool.replicas = sizing.replicas;
        pool.template.set_resources(&sizing.resources);
        for (resource, amount) in &sizing.filled_requests {
            if pool.template.leaves_out(resource) {
                pool.template.resources_mut()["requests"][resource] = amount.0.clone();
                if limits_memory && resource == "memory" {
                    pool.template.resources_mut()["limits"][resource] = amount.0.clone();
                }
            }
        }
    }
    job
}

/// What `optimizeMode` has the brain do.
pub fn mode_of(spec: &ElasticJobSpec) -> Option<Mode> {
    match spec.optimize_mode.as_deref() {
        None | Some("cluster" | "single-job") => Some(Mode::Size),
        Some("advise") => Some(Mode::Advise),
        Some(_) => None,
    }
}

/// What it does for one pool: a job's only one, or the servers or workers of a parameter-server job.
pub fn mode_for(spec: &ElasticJobSpec, name: &str) -> Option<Mode> {
    let is_a_role = spec.has_servers() && matches!(Role::of(name), Some(Role::Ps | Role::Worker));
    let pool = spec.replica_specs.get(name).filter(|_| is_a_role || spec.replica_specs.len() == 1)?;
    mode_of(spec).filter(|_| pool.max_replicas.is_some() && pool.auto_scale != Some(false))
}

/// The pool that the brain's allocator has a say in, by its name.
pub fn opted_in(spec: &ElasticJobSpec) -> Option<(&String, &Pool, Mode)> {
    let (name, pool) = spec.replica_specs.first_key_value().filter(|_| !spec.has_servers())?;
    Some((name, pool, mode_for(spec, name)?))
}

/// The fewest pods that a pool of `job` starts with, which a ScalePlan may have lowered in its `sized` form.
pub fn least_of(job: &ElasticJob, sized: &ElasticJob, pool: &str) -> u32 {
    job.spec.replica_specs[pool].least().min(sized.spec.replica_specs[pool].replicas)
}

/// The sizes that a person may give `pool`.
pub fn bounds(pool: &Pool) -> RangeInclusive<u32> {
    pool.min_replicas.unwrap_or(1)..=pool.max_replicas.unwrap_or(MAX_PODS)
}

/// The nearest to `replicas` that the brain may give `pool`.
pub fn for_the_brain(pool: &Pool, replicas: u32) -> u32 {
    replicas.min(*bounds(pool).end()).max(pool.least())
}

/// The job's `resourceLimits`.
pub fn allowance(spec: &ElasticJobSpec) -> Resources {
    let limits = spec.resource_limits.clone().unwrap_or_default();
    let read = |limit: Option<String>, parse: fn(&_) -> _| limit.and_then(|it| parse(&it.into())).unwrap_or(u64::MAX);
    Resources {
        accelerators: read(limits.gpu, quantity::bytes),
        millicores: read(limits.cpu, quantity::thousandths),
        memory_bytes: read(limits.memory, quantity::bytes),
        pods: u64::MAX,
    }
}

/// What each pod of `pool` counts against them.
pub fn charge(spec: &ElasticJobSpec, pool: &Pool) -> Resources {
    let accelerator = spec.accelerator(pool).map(|(kind, _)| &*kind.resource);
    let asked = Demand::of_pod(&pool.template.0["spec"]).resources(accelerator);
    Resources { memory_bytes: pool.template.memory().unwrap_or(asked.memory_bytes), ..asked }
}

impl Recorder<'_> {
    /// Brings `status.sizing` up to date with the spec.
    pub fn follow_the_spec(&mut self, job: &ElasticJob, has_a_brain: bool) {
        self.status.sizing.retain(|name, _| job.spec.replica_specs.contains_key(name));
        for (name, pool) in &job.spec.replica_specs {
            let mode = mode_for(&job.spec, name);
            if mode.is_none() && !self.status.sizing.contains_key(name) {
                continue;
            }
            let sizing = self.sizing(job, name);
            let before = std::mem::replace(&mut sizing.seen, seen(job, pool));
            if before.revision != sizing.seen.revision {
                sizing.resources.clear();
                sizing.enlarged_millicores.clear();
            }
            sizing.advised_replicas.take_if(|_| mode != Some(Mode::Advise));

            let has_new_bounds = (before.min_replicas, before.max_replicas) != (pool.min_replicas, pool.max_replicas);
            let (replicas, is_sized) = (sizing.replicas, mode == Some(Mode::Size));
            let (replicas, chooser, why) = match sizing.chosen_by {
                // With no brain to go on from the old size, an edit of `replicas` that came with them would be lost.
                _ if has_new_bounds && is_sized && (has_a_brain || before.replicas == pool.replicas) => {
                    (for_the_brain(pool, replicas), Chooser::Brain, "its bounds are new")
                }
                _ if before.replicas != pool.replicas && is_sized => {
                    (pool.replicas, Chooser::Scale, "it was scaled. To give it back to the brain, edit either bound")
                }
                Chooser::ScalePlan if before.replicas == pool.replicas && bounds(pool).contains(&replicas) => continue,
                _ if !is_sized => (pool.replicas, Chooser::Spec, "the spec says so"),
                _ => continue,
            };
            if (replicas, chooser) != (sizing.replicas, sizing.chosen_by) {
                self.choose_size(job, name, replicas, chooser, format!("has {replicas}, since {why}"));
            }
        }
    }

    /// Puts a size in force.
    pub fn choose_size(&mut self, job: &ElasticJob, pool: &str, replicas: u32, chooser: Chooser, reason: String) {
        let time = Time(self.now.wall);
        let sizing = self.sizing(job, pool);
        let is_news = (replicas, chooser) != (sizing.replicas, sizing.chosen_by);
        (sizing.replicas, sizing.chosen_by, sizing.reason) = (replicas, chooser, reason.clone());
        if is_news {
            sizing.decisions.push(Decision { time, replicas, reason: reason.clone() });
            sizing.decisions.drain(..sizing.decisions.len().saturating_sub(MAX_DECISIONS));
            self.event(false, "Sized", format!("pool {pool} {reason}"));
        }
    }

    /// The entry of a pool that the job has.
    pub fn sizing(&mut self, job: &ElasticJob, name: &str) -> &mut Sizing {
        let pool = &job.spec.replica_specs[name];
        let new = || Sizing { replicas: pool.replicas, seen: seen(job, pool), ..Sizing::default() };
        self.status.sizing.entry(name.into()).or_insert_with(new)
    }
}

fn seen(job: &ElasticJob, pool: &Pool) -> Seen {
    let Pool { replicas, min_replicas, max_replicas, .. } = *pool;
    Seen { replicas, min_replicas, max_replicas, revision: revision(job, pool) }
}
