//! The environment variables through which a job's spec reaches a pod's agent and workers.
//!
//! To pass a new spec field on, name its variable in `flexor_api::env` and set it here. If an edit of the field must
//! replace running pods, add it to `revision.rs` too.

use std::time::Duration;

use flexor_api::{ElasticJob, Pool, StrategySource, env};
use kube::ResourceExt;

use super::new_pod::NewPod;

/// Where the ConfigMap that `strategyFrom` names is mounted.
pub const STRATEGY_DIR: &str = "/.flexor-strategy";

/// The variables that a pod's main container gets, except for addresses and paths. The first seven are DLRover's.
pub fn variables(job: &ElasticJob, pool: &Pool, pod: &NewPod) -> Vec<(&'static str, String)> {
    // In a parameter-server job only the workers are counted, and each pool has ranks of its own.
    let counted =
        job.spec.replica_specs.iter().filter(|(name, _)| !job.spec.is_parameter_server_job() || *name == "worker");
    let pods = counted.clone().map(|(_, pool)| pool.replicas).sum::<u32>().to_string();
    let earlier_pools: u32 = counted.filter(|(name, _)| **name < pod.pool).map(|(_, pool)| pool.replicas).sum();
    let always = [
        ("NODE_NUM", pods.clone()),
        ("WORKER_NUM", pods),
        ("NODE_RANK", (earlier_pools + pod.index).to_string()),
        ("NODE_ID", pod.id.to_string()),
        ("NODE_TYPE", pod.pool.clone()),
        ("ELASTIC_JOB_NAME", job.name_any()),
        ("POD_NAME", pod.name.to_string()),
        (env::POD_NAME, pod.name.to_string()),
        (env::JOB_NAME, job.name_any()),
        (env::JOB_UID, job.uid().unwrap_or_default()),
        (env::GRACE_SECONDS, pool.template.grace().as_secs().to_string()),
        (env::DEVICE_TYPE, pool.device_type.as_ref().unwrap_or(&pod.pool).clone()),
    ];
    let of_accelerator = job.spec.accelerator(pool).into_iter().flat_map(|(kind, count)| {
        let always = [
            (env::ACCELERATORS, count.to_string()),
            (env::VENDOR, kind.vendor().into()),
            (env::DEVICE, kind.device.to_string()),
            (env::BACKEND, kind.backend.to_string()),
            (env::VISIBLE_DEVICES_VARIABLE, kind.visible_devices.to_string()),
        ];
        always.into_iter().chain(kind.module.as_ref().map(|module| (env::DEVICE_MODULE, module.to_string())))
    });
    let strategy_file = |source: &StrategySource| match source.config_map() {
        Some((_, key)) => Some(format!("{STRATEGY_DIR}/{key}")),
        None => source.file.clone(),
    };
    let checkpoint = job.spec.checkpoint.as_ref();
    let optional = [
        pool.processes_per_pod.map(|count| (env::PROCESSES, count.to_string())),
        job.spec.strategy_from.as_ref().and_then(strategy_file).map(|file| (env::STRATEGY_FROM, file)),
        job.spec.strategy.as_ref().map(|_| (env::STRATEGY_FROM, String::new())),
        checkpoint.map(|it| (env::CHECKPOINT_PATH, it.path.clone())),
        checkpoint
            .and_then(|it| Some((env::PERSIST_SECONDS, Duration::from(it.persist_every?).as_secs_f64().to_string()))),
        checkpoint.and_then(|it| Some((env::CHECKPOINT_KEEP, it.keep?.to_string()))),
        checkpoint.and_then(|it| Some((env::RESUME_FROM, it.resume_from?.to_string()))),
    ];
    always.into_iter().chain(of_accelerator).chain(optional.into_iter().flatten()).collect()
}
