//! `optimizeMode`, `autoScale` and `maxReplicas`: which pools the brain sizes, and why it leaves others alone.

use flexor_api::{ElasticJobSpec, Pool, Role};

/// What the brain does for a pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// It chooses the size.
    Size,
    /// It only reports the size that it would choose.
    Advise,
}

/// The value of `optimizeMode`. The CRD takes any string, as DLRover's does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptimizeMode<'a> {
    Unset,
    Cluster,
    SingleJob,
    Advise,
    Manual,
    Unknown(&'a str),
}

impl<'a> OptimizeMode<'a> {
    pub fn of(spec: &'a ElasticJobSpec) -> Self {
        match spec.optimize_mode.as_deref() {
            None => Self::Unset,
            Some("cluster") => Self::Cluster,
            Some("single-job") => Self::SingleJob,
            Some("advise") => Self::Advise,
            Some("manual") => Self::Manual,
            Some(other) => Self::Unknown(other),
        }
    }
}

/// What the brain does for those of the job's pools that it may size.
pub fn mode_of(spec: &ElasticJobSpec) -> Option<Mode> {
    match OptimizeMode::of(spec) {
        OptimizeMode::Unset | OptimizeMode::Cluster | OptimizeMode::SingleJob => Some(Mode::Size),
        OptimizeMode::Advise => Some(Mode::Advise),
        OptimizeMode::Manual | OptimizeMode::Unknown(_) => None,
    }
}

/// What the brain does for one pool. It sizes a job's only pool, or the servers and workers of a parameter-server job.
pub fn mode_for(spec: &ElasticJobSpec, name: &str) -> Option<Mode> {
    let is_a_role = spec.is_parameter_server_job() && matches!(Role::of(name), Some(Role::Ps | Role::Worker));
    let pool = spec.replica_specs.get(name).filter(|_| is_a_role || spec.replica_specs.len() == 1)?;
    mode_of(spec).filter(|_| is_scalable(pool))
}

/// The pool of an all-reduce job that the brain sizes or advises on, with its name.
pub fn autoscaled_pool(spec: &ElasticJobSpec) -> Option<(&String, &Pool, Mode)> {
    let (name, pool) = spec.replica_specs.first_key_value().filter(|_| !spec.is_parameter_server_job())?;
    Some((name, pool, mode_for(spec, name)?))
}

/// Whether the brain has anything to choose for a parameter-server job.
pub fn has_server_autoscaling(spec: &ElasticJobSpec) -> bool {
    let has_a_range = [Role::Ps, Role::Worker].iter().any(|role| mode_for(spec, role.pool()).is_some());
    has_a_range || (mode_of(spec).is_some() && may_enlarge_servers(spec))
}

/// Servers are enlarged only under `resourceLimits.cpu`, because nothing else bounds their size.
pub fn may_enlarge_servers(spec: &ElasticJobSpec) -> bool {
    let is_limited = spec.resource_limits.as_ref().is_some_and(|limits| limits.cpu.is_some());
    is_limited && spec.replica_specs.get(Role::Ps.pool()).is_some_and(|pool| pool.auto_scale != Some(false))
}

/// Why the brain does nothing for a job that seems to ask for it.
pub fn why_not_sized(spec: &ElasticJobSpec, why_no_brain: Option<&str>) -> Option<String> {
    let has_a_range = spec.replica_specs.values().any(is_scalable);
    // `single-job` is DLRover's default, so it does not show that the user wants the brain.
    let is_asked = matches!(OptimizeMode::of(spec), OptimizeMode::Cluster | OptimizeMode::Advise);
    match OptimizeMode::of(spec) {
        OptimizeMode::Manual => None,
        OptimizeMode::Unknown(other) => {
            Some(format!("optimizeMode {other:.64} is none of cluster, single-job, advise and manual"))
        }
        _ if spec.is_parameter_server_job() => (is_asked && !has_server_autoscaling(spec))
            .then(|| "optimizeMode has no effect without maxReplicas or resourceLimits.cpu".into()),
        _ if autoscaled_pool(spec).is_some() => why_no_brain.map(String::from),
        _ if has_a_range => Some("it sizes only jobs of one pool".into()),
        _ => is_asked.then(|| "optimizeMode has no effect without maxReplicas".into()),
    }
}

fn is_scalable(pool: &Pool) -> bool {
    pool.max_replicas.is_some() && pool.auto_scale != Some(false)
}
