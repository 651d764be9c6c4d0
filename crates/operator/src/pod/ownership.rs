//! The name and the owner reference of the objects that the operator creates for a job.

use flexor_api::ElasticJob;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};

/// The name of the job's Secret, NetworkPolicy and PodGroup.
///
/// The UID keeps it apart from the user's objects, and from those of an earlier job with the same name.
pub fn object_name(job: &ElasticJob) -> String {
    format!("{}-flexor-{:.8}", job.name_any(), job.uid().unwrap_or_default())
}

/// Makes the job an object's owner. It does not block the job's deletion, which would need rights over its finalizers.
pub fn owner_reference(job: &ElasticJob) -> Option<OwnerReference> {
    job.controller_owner_ref(&()).map(|owner| OwnerReference { block_owner_deletion: None, ..owner })
}
