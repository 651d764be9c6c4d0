//! A pool's pod template, and its schema in the CRD.

use std::{borrow::Cow, time::Duration};

use k8s_openapi::api::core::v1::PodTemplateSpec;
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::quantity::{self, Amount, Amounts};

/// A pod template, kept as the JSON that the user wrote, so that it reaches the pod unchanged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PodTemplate(pub Value);

impl PodTemplate {
    /// Whether it has no container, which is the case if the pool gives no template.
    pub fn is_empty(&self) -> bool {
        self.main_container().is_null()
    }

    /// The index of the container that trains: the one named `main`, else the only one.
    pub fn main_index(&self) -> usize {
        let containers = self.0["spec"]["containers"].as_array();
        containers.and_then(|all| all.iter().position(|each| each["name"] == "main")).unwrap_or(0)
    }

    /// The container that trains.
    pub fn main_container(&self) -> &Value {
        &self.0["spec"]["containers"][self.main_index()]
    }

    /// The requests and limits of the container that trains.
    pub fn resources_mut(&mut self) -> &mut Value {
        let main = self.main_index();
        &mut self.0["spec"]["containers"][main]["resources"]
    }

    /// Sets the main container's requests and limits to `amounts`.
    pub fn set_resources(&mut self, amounts: &Amounts) {
        for (name, Amount(amount)) in amounts {
            for kind in ["requests", "limits"] {
                self.resources_mut()[kind][name] = amount.clone();
            }
        }
    }

    /// Whether neither the main container nor the pod has a request or a limit for `resource`.
    pub fn leaves_out(&self, resource: &str) -> bool {
        let levels = [&self.main_container()["resources"], &self.0["spec"]["resources"]];
        levels.iter().all(|level| level["requests"][resource].is_null() && level["limits"][resource].is_null())
    }

    /// The main container's `command`, followed by its `args`.
    pub fn command(&self) -> Vec<String> {
        let main = self.main_container();
        let words = ["command", "args"].into_iter().filter_map(|key| main[key].as_array()).flatten();
        words.filter_map(Value::as_str).map(String::from).collect()
    }

    /// How many of an extended resource the main container asks for.
    pub fn count_of(&self, resource: &str) -> u32 {
        quantity::bytes(&self.main_container()["resources"]["limits"][resource])
            .map_or(0, |count| count.try_into().unwrap_or(u32::MAX))
    }

    /// The main container's limit on memory, in bytes.
    pub fn memory(&self) -> Option<u64> {
        quantity::bytes(&self.main_container()["resources"]["limits"]["memory"]).filter(|&bytes| bytes > 0)
    }

    /// How long the pod has between SIGTERM and SIGKILL.
    pub fn grace(&self) -> Duration {
        Duration::from_secs(self.0["spec"]["terminationGracePeriodSeconds"].as_u64().unwrap_or(30))
    }
}

impl JsonSchema for PodTemplate {
    fn schema_name() -> Cow<'static, str> {
        "PodTemplate".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let generator = SchemaSettings::openapi3().with(|settings| settings.inline_subschemas = true).into_generator();
        let mut schema = generator.into_root_schema_for::<PodTemplateSpec>().to_value();
        trim_schema("", &mut schema);
        schema["required"] = json!(["spec"]);

        let containers = &mut schema["properties"]["spec"]["properties"]["containers"];
        containers["minItems"] = json!(1);
        containers["maxItems"] = json!(32);
        schema.try_into().expect("the schema is an object")
    }
}

/// Drops the descriptions, which would make the CRD too large for `kubectl apply`. Also lets a quantity
/// be a fraction such as `cpu: 0.5`, as it may in a pod.
fn trim_schema(field: &str, schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.retain(|key, _| !matches!(key.as_str(), "description" | "title" | "$schema"));
    if field != "port" && schema.remove("x-kubernetes-int-or-string").is_some() {
        schema.insert("x-kubernetes-preserve-unknown-fields".into(), true.into());
    }
    for (key, child) in schema {
        match (key.as_str(), child) {
            ("properties", Value::Object(fields)) => {
                fields.iter_mut().for_each(|(name, child)| trim_schema(name, child))
            }
            ("items" | "additionalProperties", child) => trim_schema("", child),
            _ => {}
        }
    }
}
