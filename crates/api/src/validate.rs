//! Checks an ElasticJob, a ScalePlan or a strategy as the API server would, with the same schema and CEL rules.

use std::sync::LazyLock;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::core::{
    cel::Validator,
    schema::{OptionalEnum, OptionalIntOrString, StructuralSchemaRewriter},
};
use regex::Regex;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use crate::Problem;

/// The kinds of object that are checked.
pub(crate) const KINDS: [&str; 2] = ["ElasticJob", "ScalePlan"];

static SCHEMA: LazyLock<Value> = LazyLock::new(|| schema(crate::crd()));
static PLAN_SCHEMA: LazyLock<Value> = LazyLock::new(|| schema(crate::scale_plan_crd()));
static STRATEGY_SCHEMA: LazyLock<Value> = LazyLock::new(strategy_schema);

/// Drops what the API server drops from a new `object` (nulls and status), and returns what it would refuse.
pub(crate) fn object(object: &mut Value) -> Vec<Problem> {
    // The other fields would be checked against the wrong schema.
    if object["kind"].is_string()
        && let Some(message) = out_of_bounds(&json!({"enum": KINDS}), &object["kind"])
    {
        return vec![Problem::at("kind", message)];
    }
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
        problems.extend(errors.into_vec().into_iter().map(|error| Problem::at(&error.field_path, error.message)));
    }
    problems
}

/// Checks a strategy file as the API server checks one in a job.
pub(crate) fn strategy(strategy: &mut Value) -> Result<(), Vec<Problem>> {
    let schema = &*STRATEGY_SCHEMA;
    let mut problems = Vec::new();
    // Another version has other fields, and complaints about those would only mislead.
    if let Some(version) = strategy.get_mut("version").filter(|version| !version.is_null()) {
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

/// The CRD's schema of `spec.strategy`. It is built by itself because every worker's start waits for it, and building
/// the whole CRD takes 0.1 s.
fn strategy_schema() -> Value {
    let settings = SchemaSettings::openapi3()
        .with(|settings| {
            settings.inline_subschemas = true;
            settings.meta_schema = None;
        })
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
    Some(Problem::at("metadata.name", message))
}

fn check(field: &str, schema: &Value, value: &mut Value, problems: &mut Vec<Problem>) {
    if let Some(message) = wrong_type(schema, value) {
        return problems.push(Problem::at(field, message));
    }
    // A map's entries are counted after its nulls are dropped.
    if let Some(fields) = value.as_object_mut().filter(|_| schema["type"] == "object") {
        check_fields(field, schema, fields, problems);
    }
    if let Some(message) = out_of_bounds(schema, value) {
        return problems.push(Problem::at(field, message));
    }
    for (index, item) in value.as_array_mut().into_iter().flatten().enumerate() {
        check(&format!("{field}[{index}]"), &schema["items"], item, problems);
    }
}

fn check_fields(parent: &str, schema: &Value, fields: &mut Map<String, Value>, problems: &mut Vec<Problem>) {
    let path = |name: &str| if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") };
    let known = schema["properties"].as_object();
    let mut dropped = Vec::new();

    fields.retain(|name, value| {
        match (known.and_then(|known| known.get(name)).or(schema.get("additionalProperties")), known) {
            (Some(_), _) if value.is_null() => {
                dropped.push(name.clone());
                return false;
            }
            (Some(child), _) => check(&path(name), child, value, problems),
            (None, Some(known)) => problems.push(Problem::at(&path(name), unknown_field(name, known))),
            (None, None) => {}
        }
        true
    });
    for name in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        if dropped.iter().any(|it| it == name) {
            problems.push(Problem::at(&path(name), "it is required, and is empty: give it a value"));
        } else if !fields.contains_key(name) {
            problems.push(Problem::at(&path(name), "it is required: add it"));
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
        Some(_) if value.is_null() => return Some("it is empty: give it a value, or remove it".into()),
        // Listing the choices helps more than naming the type.
        Some("string") if schema["enum"].is_array() => return None,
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
        return Some(format!(
            "{:.60} is not supported: use {}",
            value.to_string(),
            choices.join(" or ").replace('"', "")
        ));
    }
    if let Some((text, pattern)) = value.as_str().zip(schema["pattern"].as_str())
        && !Regex::new(pattern).is_ok_and(|pattern| pattern.is_match(text))
    {
        return Some(format!("{:.60} must match {pattern}", value.to_string()));
    }
    let (size, minimum, maximum, unit) = match value {
        Value::Number(number) => (number.as_f64()?, "minimum", "maximum", ""),
        Value::String(text) => (text.chars().count() as f64, "minLength", "maxLength", " characters"),
        Value::Array(items) => (items.len() as f64, "minItems", "maxItems", " items"),
        Value::Object(fields) => (fields.len() as f64, "minProperties", "maxProperties", " entries"),
        _ => return None,
    };
    match (schema[minimum].as_f64(), schema[maximum].as_f64()) {
        (Some(minimum), _) if size < minimum => Some(format!("it must be at least {minimum}{unit}, and is {size}")),
        (_, Some(maximum)) if size > maximum => Some(format!("it must be at most {maximum}{unit}, and is {size}")),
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
