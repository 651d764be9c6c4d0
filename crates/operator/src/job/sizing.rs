//! Keeps each pool's size in `status.sizing`, and decides who controls it.
//!
//! The user's latest change wins, whether it is an edit of `replicas` or a ScalePlan. After one, the brain leaves the
//! pool alone until `minReplicas` or `maxReplicas` is edited.

use std::ops::RangeInclusive;

use flexor_api::{Decision, ElasticJob, MAX_DECISIONS, ObservedPoolSpec, Pool, SizeSource, Sizing};
use flexor_rendezvous::MAX_PODS;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    optimize_mode::{Mode, mode_for},
    status::StatusRecorder,
};
use crate::pod::revision;

/// Brings `status.sizing` up to date with the spec.
pub fn follow_spec(recorder: &mut StatusRecorder, job: &ElasticJob, has_a_brain: bool) {
    recorder.status.sizing.retain(|name, _| job.spec.replica_specs.contains_key(name));
    for (name, pool) in &job.spec.replica_specs {
        let mode = mode_for(&job.spec, name);
        if mode.is_none() && !recorder.status.sizing.contains_key(name) {
            continue;
        }
        let sizing = entry(recorder, job, name);
        let before = std::mem::replace(&mut sizing.seen, seen(job, pool));
        if before.revision != sizing.seen.revision {
            sizing.resources.clear();
            sizing.enlarged_millicores.clear();
        }
        sizing.advised_replicas.take_if(|_| mode != Some(Mode::Advise));

        let has_new_bounds = (before.min_replicas, before.max_replicas) != (pool.min_replicas, pool.max_replicas);
        let replicas = sizing.replicas;
        let is_sized = mode == Some(Mode::Size);
        let (replicas, chooser, why) = match sizing.chosen_by {
            // Without a brain, an edit of `replicas` together with the bounds must win, or nothing would apply it.
            _ if has_new_bounds && is_sized && (has_a_brain || before.replicas == pool.replicas) => {
                (clamp_for_brain(pool, replicas), SizeSource::Brain, "its bounds are new")
            }
            _ if before.replicas != pool.replicas && is_sized => {
                (pool.replicas, SizeSource::Scale, "it was scaled. To give it back to the brain, edit either bound")
            }
            SizeSource::ScalePlan if before.replicas == pool.replicas && bounds(pool).contains(&replicas) => continue,
            _ if !is_sized => (pool.replicas, SizeSource::Spec, "the spec says so"),
            _ => continue,
        };
        if (replicas, chooser) != (sizing.replicas, sizing.chosen_by) {
            set_size(recorder, job, name, replicas, chooser, format!("has {replicas}, since {why}"));
        }
    }
}

/// Sets a pool's size. If the size or its chooser is new, this records the decision and an event.
pub fn set_size(
    recorder: &mut StatusRecorder,
    job: &ElasticJob,
    pool: &str,
    replicas: u32,
    chooser: SizeSource,
    reason: String,
) {
    let time = Time(recorder.now.wall);
    let sizing = entry(recorder, job, pool);
    let has_changed = (replicas, chooser) != (sizing.replicas, sizing.chosen_by);
    sizing.replicas = replicas;
    sizing.chosen_by = chooser;
    sizing.reason = reason.clone();
    if has_changed {
        sizing.decisions.push(Decision { time, replicas, reason: reason.clone() });
        sizing.decisions.drain(..sizing.decisions.len().saturating_sub(MAX_DECISIONS));
        recorder.inform("Sized", format!("pool {pool} {reason}"));
    }
}

/// A pool's entry in `status.sizing`, which is added if it is missing. The pool must be in the spec.
pub fn entry<'a>(recorder: &'a mut StatusRecorder, job: &ElasticJob, name: &str) -> &'a mut Sizing {
    let pool = &job.spec.replica_specs[name];
    let new = || Sizing { replicas: pool.replicas, seen: seen(job, pool), ..Sizing::default() };
    recorder.status.sizing.entry(name.into()).or_insert_with(new)
}

/// The sizes that the user may give `pool`.
pub fn bounds(pool: &Pool) -> RangeInclusive<u32> {
    pool.min_replicas.unwrap_or(1)..=pool.max_replicas.unwrap_or(MAX_PODS)
}

/// The size closest to `replicas` that the brain may give `pool`.
pub fn clamp_for_brain(pool: &Pool, replicas: u32) -> u32 {
    replicas.min(*bounds(pool).end()).max(pool.minimum())
}

/// The parts of the spec that the next pass compares, to find out what the user has edited.
fn seen(job: &ElasticJob, pool: &Pool) -> ObservedPoolSpec {
    let Pool { replicas, min_replicas, max_replicas, .. } = *pool;
    ObservedPoolSpec { replicas, min_replicas, max_replicas, revision: revision(job, pool) }
}
