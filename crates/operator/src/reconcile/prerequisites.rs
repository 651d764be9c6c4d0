//! Creates the objects that a job's pods need before they start: its Secret, NetworkPolicy and PodGroup.

use flexor_api::{ElasticJob, labels};
use k8s_openapi::api::{core::v1::Secret, networking::v1::NetworkPolicy};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams},
};
use serde_json::json;

use super::context::Context;
use crate::{authority, pod};

pub async fn create(context: &Context, job: &ElasticJob, sized: &ElasticJob) -> kube::Result<()> {
    store_credentials(context, job).await?;
    if context.config.network_policies {
        create_network_policy(context, job).await?;
    }
    apply_pod_group(context, job, sized).await
}

async fn store_credentials(context: &Context, job: &ElasticJob) -> kube::Result<()> {
    let authority = &context.jobs.authority;
    let fields = [
        ("address", context.service_address.to_string()),
        ("token", authority.token(&job.uid().unwrap_or_default())),
        ("ca.crt", authority.certificate.clone()),
    ];
    let mut secret = authority::secret(pod::object_name(job), fields);
    secret.owner_references_mut().extend(pod::owner_reference(job));
    let api: Api<Secret> = context.api(job);
    // Try to replace it first. Under a quota on Secrets, creating one that exists fails as a breach of the quota.
    match api.replace(&secret.name_any(), &Default::default(), &secret).await {
        Err(kube::Error::Api(status)) if status.is_not_found() => api.create(&Default::default(), &secret).await,
        result => result,
    }
    .map(drop)
}

/// Lets only the job's own pods connect to its pods. PyTorch's store and collectives have no authentication.
async fn create_network_policy(context: &Context, job: &ElasticJob) -> kube::Result<()> {
    let own = json!({"podSelector": {"matchLabels": {labels::JOB: job.name_any()}}});
    let policy = json!({
        "metadata": {"name": pod::object_name(job), "ownerReferences": [pod::owner_reference(job)]},
        "spec": {"podSelector": own["podSelector"], "policyTypes": ["Ingress"], "ingress": [{"from": [own]}]},
    });
    let policy: NetworkPolicy = serde_json::from_value(policy).map_err(kube::Error::SerdeError)?;
    match context.api(job).create(&Default::default(), &policy).await {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        result => result.map(drop),
    }
}

async fn apply_pod_group(context: &Context, job: &ElasticJob, sized: &ElasticJob) -> kube::Result<()> {
    let Some(group) = pod::pod_group(job, sized) else { return Ok(()) };
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("scheduling.volcano.sh", "v1beta1", "PodGroup"));
    let namespace = job.namespace().unwrap_or_default();
    let api = Api::<DynamicObject>::namespaced_with(context.client.clone(), &namespace, &kind);
    let options = PatchParams::apply(labels::MANAGER).force();
    match api.patch(&pod::object_name(job), &options, &Patch::Apply(group)).await {
        Err(kube::Error::Api(mut status)) if status.code == 404 => {
            status.message = "the cluster has no PodGroups: install Volcano, or remove spec.queue".into();
            Err(kube::Error::Api(status))
        }
        result => result.map(drop),
    }
}
