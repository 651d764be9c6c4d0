//! How the controller watches ElasticJobs, and how other parts name one to have it reconciled.

use flexor_api::ElasticJob;
use kube::{ResourceExt, core::DeserializeGuard, runtime::reflector::ObjectRef};

/// An ElasticJob that may have failed to parse. One unreadable job must not break the watch of all.
pub type WatchedJob = DeserializeGuard<ElasticJob>;

pub type JobRef = ObjectRef<WatchedJob>;

pub fn job_ref(job: &ElasticJob) -> JobRef {
    JobRef::new(&job.name_any()).within(&job.namespace().unwrap_or_default())
}
