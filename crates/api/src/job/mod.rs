//! The ElasticJob resource: its spec, its status, and the CRD that is generated from them.

pub(crate) mod spec;
pub(crate) mod status;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use serde_json::{Value, json};

/// The CustomResourceDefinition of ElasticJob.
pub fn crd() -> CustomResourceDefinition {
    definition::<spec::ElasticJob>()
}

pub(crate) fn definition<K: CustomResourceExt>() -> CustomResourceDefinition {
    let mut crd = json!(K::crd());
    drop_unsigned_formats(&mut crd);
    serde_json::from_value(crd).expect("it is still a CRD")
}

/// The API server does not know `uint32` or `uint64`, and warns of each on every `kubectl apply`.
pub(crate) fn drop_unsigned_formats(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|key, value| key != "format" || !value.as_str().is_some_and(|it| it.starts_with("uint")));
            fields.values_mut().for_each(drop_unsigned_formats);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_unsigned_formats),
        _ => {}
    }
}
