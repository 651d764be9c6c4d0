//! The API server's verdict on an ElasticJob or a ScalePlan, reached from the same schema and CEL rules.

use std::{fmt, sync::LazyLock};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::{
    cel::Validator,
    schema::{OptionalEnum, OptionalIntOrString, StructuralSchemaRewriter},
};
use regex::Regex;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

static SCHEMA: LazyLock<Value> = LazyLock::new(|| schema(crate::crd()));
static PLAN_SCHEMA: LazyLock<Value> = LazyLock::new(|| schema(crate::scale_plan_crd()));
static STRATEGY_SCHEMA: LazyLock<Value> = LazyLock::new(strategy_schema);

/// One reason why a manifest is refused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The path of the field, such as `spec.replicaSpecs.worker.replicas`.
    pub field: String,
    /// What is wrong with it, and the cure.
    pub message: String,
}

impl Problem {
    /// All of `problems`, in one line.
    pub fn list(problems: &[Self]) -> String {
        Vec::from_iter(problems.iter().map(Self::to_string)).join("; ")
    }

    pub(crate) fn at(field: &str, message: impl ToString) -> Self {
        Self { field: field.into(), message: message.to_string() }
    }

    /// The same, seen from the object that has `parent`.
    pub(crate) fn within(self, parent: &str) -> Self {
        let dot = if parent.is_empty() || self.field.is_empty() { "" } else { "." };
        Self { field: format!("{parent}{dot}{}", self.field), ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field.as_str() {
            "" => f.write_str(&self.message),
            field => write!(f, "{field}: {}", self.message),
        }
    }
}

/// Drops what the API server drops from a new `object` (nulls and status), and returns what it would refuse.
pub(crate) fn validate(object: &mut Value) -> Vec<Problem> {
    let schema: &Value = if object["kind"] == "ScalePlan" { &PLAN_SCHEMA } else { &SCHEMA };
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    let mut problems = Vec::new();
    check("", schema, object, &mut problems);
    if !problems.is_empty() {
        return problems; // The rules assume the right types.
    }

    problems.extend(check_name(&mut object["metadata"]));
    if problems.is_empty()
        && let Err(errors) = Validator::new().validate(schema, object, None)
    {
        problems.extend(
            errors.into_vec().into_iter().map(|error| Problem { field: error.field_path, message: error.message }),
        );
    }
    problems
}

/// Checks a strategy of its own as the API server checks one in a job.
pub(crate) fn strategy(strategy: &mut Value) -> Result<(), Vec<Problem>> {
    let (schema, mut problems) = (&*STRATEGY_SCHEMA, Vec::new());
    // Another version has other fields, and complaints about those would only mislead.
    if let Some(version) = strategy.get_mut("version") {
        check("version", &schema["properties"]["version"], version, &mut problems);
    }
    if problems.is_empty() {
        check("", schema, strategy, &mut problems);
    }
    if problems.is_empty() { Ok(()) } else { Err(problems) }
}

/// The CRD's schema, with the fields that the API server checks on every kind.
fn schema(crd: CustomResourceDefinition) -> Value {
    let mut schema = json!(crd.spec.versions[0].schema)["openAPIV3Schema"].take();
    let fields = &mut schema["properties"];
    fields["metadata"] = schemars::schema_for!(crate::PodTemplate).as_value()["properties"]["metadata"].clone();
    fields["kind"] = json!({"type": "string", "enum": [crd.spec.names.kind]});
    fields["apiVersion"] = json!({"type": "string", "enum": ["elastic.iml.github.io/v1alpha1"]});
    schema["required"] = json!(["apiVersion", "kind", "metadata", "spec"]);
    schema
}

/// What the CRD has at `spec.strategy`. A worker waits for this at each start, and the whole CRD takes 0.1 s to make.
fn strategy_schema() -> Value {
    let settings = SchemaSettings::openapi3()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None))
        .with_transform(StructuralSchemaRewriter)
        .with_transform(OptionalEnum)
        .with_transform(OptionalIntOrString);
    settings.into_generator().into_root_schema_for::<crate::Strategy>().into()
}

fn check_name(metadata: &mut Value) -> Option<Problem> {
    static SUBDOMAIN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$").expect("the pattern is valid")
    });

    if let (None, Some(prefix)) = (metadata.get("name"), metadata["generateName"].as_str()) {
        metadata["name"] = format!("{prefix:.58}local").into();
    }
    let message = match metadata["name"].as_str() {
        Some(name) if SUBDOMAIN.is_match(name) => return None,
        Some(_) => "use only lower-case letters, digits, `-` and `.`, with a letter or digit at each end",
        None => "it is missing: give it a name",
    };
    Some(Problem { field: "metadata.name".into(), message: message.into() })
}

fn check(field: &str, schema: &Value, value: &mut Value, problems: &mut Vec<Problem>) {
    if let Some(message) = wrong_type(schema, value).or_else(|| out_of_bounds(schema, value)) {
        return problems.push(Problem { field: field.into(), message });
    }
    match value {
        Value::Object(fields) if schema["type"] == "object" => check_fields(field, schema, fields, problems),
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                check(&format!("{field}[{index}]"), &schema["items"], item, problems);
            }
        }
        _ => {}
    }
}

fn check_fields(parent: &str, schema: &Value, fields: &mut Map<String, Value>, problems: &mut Vec<Problem>) {
    let path = |name: &str| if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") };
    let known = schema["properties"].as_object();

    fields.retain(|name, value| {
        match (known.and_then(|known| known.get(name)).or(schema.get("additionalProperties")), known) {
            (Some(_), _) if value.is_null() => return false,
            (Some(child), _) => check(&path(name), child, value, problems),
            (None, Some(known)) => problems.push(Problem { field: path(name), message: unknown_field(name, known) }),
            (None, None) => {}
        }
        true
    });
    for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        if !fields.contains_key(name) {
            problems.push(Problem { field: path(name), message: "it is required: add it".into() });
        }
    }
}

fn unknown_field(name: &str, known: &Map<String, Value>) -> String {
    let distances =
        known.keys().map(|key| (strsim::damerau_levenshtein(&name.to_lowercase(), &key.to_lowercase()), key));
    match distances.min() {
        Some((..=2, nearest)) => format!("unknown field: did you mean `{nearest}`?"),
        _ => "unknown field: remove it, or check its indentation".into(),
    }
}

fn wrong_type(schema: &Value, value: &mut Value) -> Option<String> {
    // kubectl sends `4.0` as `4`.
    if let Some(number) = value.as_f64().filter(|number| value.is_f64() && number.fract() == 0.0 && number.abs() < 1e15)
    {
        *value = (number as i64).into();
    }
    let (fits, wanted) = match schema["type"].as_str() {
        Some("object") => (value.is_object(), "a map"),
        Some("array") => (value.is_array(), "a list"),
        Some("string") => (value.is_string(), "a string (put it in quotes)"),
        Some("integer") => (value.is_i64(), "a whole number with no quotes"),
        Some("number") => (value.is_number(), "a number with no quotes"),
        Some("boolean") => (value.is_boolean(), "true or false"),
        _ if schema["x-kubernetes-int-or-string"] == true => {
            (value.is_i64() || value.is_string(), "a number or a name")
        }
        _ => return None,
    };
    (!fits).then(|| format!("expected {wanted}, found {:.60}", value.to_string()))
}

fn out_of_bounds(schema: &Value, value: &Value) -> Option<String> {
    if let Some(choices) = schema["enum"].as_array().filter(|choices| !choices.contains(value)) {
        let choices = Vec::from_iter(choices.iter().filter(|choice| !choice.is_null()).map(Value::to_string));
        return Some(format!("{value} is not supported: use {}", choices.join(" or ").replace('"', "")));
    }
    if let Some((text, pattern)) = value.as_str().zip(schema["pattern"].as_str())
        && !Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(text))
    {
        return Some(format!("{:.60} must match {pattern}", value.to_string()));
    }
    let (size, least, most, unit) = match value {
        Value::Number(number) => (number.as_f64()?, "minimum", "maximum", ""),
        Value::String(text) => (text.chars().count() as f64, "minLength", "maxLength", " characters"),
        Value::Array(items) => (items.len() as f64, "minItems", "maxItems", " items"),
        Value::Object(fields) => (fields.len() as f64, "minProperties", "maxProperties", " entries"),
        _ => return None,
    };
    match (schema[least].as_f64(), schema[most].as_f64()) {
        (Some(least), _) if size < least => Some(format!("it must be at least {least}{unit}, and is {size}")),
        (_, Some(most)) if size > most => Some(format!("it must be at most {most}{unit}, and is {size}")),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::JSONSchemaProps;

    use super::*;

    #[test]
    fn a_strategy_has_the_same_schema_by_itself_as_in_a_job() {
        let fields = |schema: &Value| {
            let mut schema = schema.clone();
            crate::job::drop_unsigned_formats(&mut schema);
            let JSONSchemaProps { properties, required, type_, .. } = serde_json::from_value(schema).unwrap();
            (properties.unwrap(), required, type_)
        };
        assert_eq!(fields(&STRATEGY_SCHEMA), fields(&SCHEMA["properties"]["spec"]["properties"]["strategy"]));
    }
}
