//! `resourceLimits`: the total that a job's pods may use, and what each pod counts against it.

use flexor_api::{ElasticJobSpec, Pool, quantity};
use flexor_brain::Resources;

use crate::pod::ResourceList;

/// The job's limits. One that is not set is `u64::MAX`.
pub fn resource_limits(spec: &ElasticJobSpec) -> Resources {
    let limits = spec.resource_limits.clone().unwrap_or_default();
    let read = |limit: Option<String>, parse: fn(&_) -> _| limit.and_then(|it| parse(&it.into())).unwrap_or(u64::MAX);
    Resources {
        accelerators: read(limits.gpu, quantity::bytes),
        millicores: read(limits.cpu, quantity::thousandths),
        memory_bytes: read(limits.memory, quantity::bytes),
        pods: u64::MAX,
    }
}

/// What each pod of `pool` counts against the job's limits.
pub fn pod_cost(spec: &ElasticJobSpec, pool: &Pool) -> Resources {
    let accelerator = spec.accelerator(pool).map(|(kind, _)| &*kind.resource);
    let requested = ResourceList::of_pod(&pool.template.0["spec"]).resources(accelerator);
    Resources { memory_bytes: pool.template.memory().unwrap_or(requested.memory_bytes), ..requested }
}
