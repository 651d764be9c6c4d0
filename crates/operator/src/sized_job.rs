//! Applies `status.sizing` to a job's spec. Everything that builds or counts pods works from the result.
//!
//! The operator never writes the spec, so sizes and resources from the brain or a ScalePlan are kept in status.

use std::borrow::Cow;

use flexor_api::{ElasticJob, ElasticJobStatus};

/// `job`, with the sizes and resources in `status` applied.
pub fn sized<'a>(job: &'a ElasticJob, status: &ElasticJobStatus) -> Cow<'a, ElasticJob> {
    // A filled-in memory request becomes a limit too: only a pod with a limit gets more after an OOM kill.
    let limits_memory =
        job.spec.is_parameter_server_job() && job.spec.resource_limits.as_ref().is_some_and(|it| it.memory.is_some());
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

/// The fewest pods that a pool can start with. A ScalePlan may have sized it below the minimum in `job`.
pub fn min_pods(job: &ElasticJob, sized: &ElasticJob, pool: &str) -> u32 {
    job.spec.replica_specs[pool].minimum().min(sized.spec.replica_specs[pool].replicas)
}
