//! Deletes an object, or stops a pod. Each request names the UID, so a newer object of that name is left alone.

use std::fmt::Debug;

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{DeleteParams, Patch, Preconditions},
};
use serde::de::DeserializeOwned;
use serde_json::json;

pub async fn delete<K: Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    name: &str,
    uid: Option<String>,
) -> kube::Result<()> {
    let options = DeleteParams::background().preconditions(Preconditions { uid, resource_version: None });
    ok_if_gone(api.delete(name, &options).await)
}

/// Stops a pod and keeps its logs, by giving it a deadline that has already passed.
pub async fn stop_pod(api: &Api<Pod>, name: &str, uid: Option<String>) -> kube::Result<()> {
    let patch = json!({"metadata": {"uid": uid}, "spec": {"activeDeadlineSeconds": 1}});
    ok_if_gone(api.patch(name, &Default::default(), &Patch::Merge(patch)).await)
}

fn ok_if_gone<T>(result: kube::Result<T>) -> kube::Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
        result => result.map(drop),
    }
}
