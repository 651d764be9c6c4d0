//! Which parts of the spec a pod is built from. An edit of any of them replaces the pool's pods.

use flexor_api::{ElasticJob, ElasticJobSpec, Pool};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

/// A digest of everything in the spec that a pod of `pool` is built from, apart from the pool's size.
///
/// Pods and `status.sizing` store it, so it must stay the same for an unchanged spec across releases. A new field may
/// count only when it is set.
pub fn revision(job: &ElasticJob, pool: &Pool) -> String {
    let ElasticJobSpec { checkpoint, strategy, strategy_from, accelerators, .. } = &job.spec;
    let mut parts = vec![json!(pool.template), json!(pool.processes_per_pod), json!(pool.launch), json!(checkpoint)];
    // The coordinator passes an edited `strategy` to running pods. Adding or removing one changes their variables.
    let optional = json!([strategy.as_ref().map(|_| true), strategy_from, pool.device_type, accelerators]);
    if optional != json!([null, null, null, null]) {
        parts.push(optional);
    }
    fingerprint(&parts.into())
}

/// A digest of `parts`, in 16 hexadecimal digits.
pub fn fingerprint(parts: &Value) -> String {
    hex::encode(&digest(&SHA256, parts.to_string().as_bytes()).as_ref()[..8])
}
