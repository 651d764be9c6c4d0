//! Reads manifests and strategy files: YAML or JSON, with one document or several.
//!
//! Errors are returned. A key with an empty value is no error on Kubernetes, so it is logged as a warning.

mod outline;
mod syntax;

use std::{
    collections::BTreeSet,
    mem,
    path::Path,
    sync::{Mutex, PoisonError},
};

use kube::Resource;
use serde_json::Value;

use self::outline::Outline;
pub use self::syntax::SyntaxError;
use crate::{ElasticJob, Problem, ScalePlan, Strategy, text, validate};

/// One object in a manifest file.
#[derive(Debug)]
pub enum Document {
    /// An ElasticJob that the API server would accept.
    Job(Box<ElasticJob>),
    /// A ScalePlan that the API server would accept.
    Plan(Box<ScalePlan>),
    /// A strategy that is valid by itself. It may still not fit a given job.
    Strategy(Box<Strategy>),
    /// An ElasticJob, a ScalePlan or a strategy that Flexor would refuse.
    Refused(Vec<Problem>),
    /// A ConfigMap, which may hold the strategy of a job in the same file.
    ConfigMap(Value),
    /// An object of another kind, which is not checked.
    Other {
        /// Its `kind`.
        kind: String,
    },
}

/// Why a file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// It cannot be read as text.
    #[error(transparent)]
    Text(#[from] text::Error),
    /// It is neither YAML nor JSON.
    #[error("it is not valid YAML or JSON: {0}")]
    Syntax(#[from] SyntaxError),
    /// It should hold a strategy, and holds none.
    #[error("it holds no strategy: write one, beginning with `version: 1`")]
    NoStrategy,
    /// It should hold one strategy, and holds this many.
    #[error("it must hold one strategy, and holds {0}. Those for other sizes go under `alternatives`")]
    SeveralStrategies(usize),
    /// Its strategy is invalid.
    #[error("{}", Problem::list(.0))]
    Strategy(Vec<Problem>),
}

/// Reads and checks every object in the file at `path`, or on standard input for `-`.
pub fn read(path: &Path) -> Result<Vec<Document>, Error> {
    parse_named(&text::read(path)?, &name_of(path))
}

/// Checks every object in `text`.
pub fn parse(text: &str) -> Result<Vec<Document>, Error> {
    parse_named(text, "the manifest")
}

/// Reads the one strategy in the file at `path`, or on standard input for `-`. Kubernetes objects are skipped.
pub fn read_strategy(path: &Path) -> Result<Strategy, Error> {
    parse_strategy(&text::read(path)?, &name_of(path))
}

/// The strategy that `job` takes from a ConfigMap, if that ConfigMap is among `documents`.
pub fn strategy_from_config_map(job: &ElasticJob, documents: &[Document]) -> Option<Result<Strategy, Error>> {
    let (name, key) = job.spec.strategy_from.as_ref()?.config_map()?;
    let data = documents.iter().find_map(|document| match document {
        Document::ConfigMap(object) if object["metadata"]["name"] == name => Some(&object["data"]),
        _ => None,
    })?;
    let Some(text) = data[key].as_str() else {
        let problem = Problem::at("key", format!("ConfigMap {name} has no {key}: name one that it has"));
        return Some(Err(Error::Strategy(vec![problem])));
    };
    // `kubectl create configmap --from-file` keeps a file's byte order mark.
    Some(parse_strategy(text.trim_start_matches('\u{feff}'), &format!("{key} of ConfigMap {name}")))
}

fn name_of(path: &Path) -> String {
    if path == "-" { "standard input".into() } else { path.display().to_string() }
}

fn parse_named(text: &str, file_name: &str) -> Result<Vec<Document>, Error> {
    let (values, outlines): (Vec<_>, Vec<_>) = objects(text)?.into_iter().unzip();
    let mut documents = Vec::from_iter(values.into_iter().map(classify));
    for (index, outline) in outlines.iter().enumerate() {
        if let Document::Job(job) = &documents[index] {
            let problems = strategy_problems(job, &documents);
            if !problems.is_empty() {
                documents[index] = Document::Refused(problems);
            }
        }
        match &mut documents[index] {
            Document::ConfigMap(_) | Document::Other { .. } => {}
            Document::Job(_) | Document::Plan(_) | Document::Strategy(_) => warn_of_empty_values(outline, file_name),
            Document::Refused(problems) => outline.locate(problems),
        }
    }
    Ok(documents)
}

/// What is wrong with the job's strategy, whether that is inline or in a ConfigMap among `documents`.
fn strategy_problems(job: &ElasticJob, documents: &[Document]) -> Vec<Problem> {
    let mut spec = job.spec.clone();
    spec.translate();
    let mut problems = spec.strategy_problems();
    let in_config_map = match strategy_from_config_map(job, documents) {
        Some(Ok(strategy)) => spec.check_strategy(&strategy),
        Some(Err(error)) => vec![Problem::at("", format!("in its ConfigMap, {error}"))],
        None => Vec::new(),
    };
    problems.extend(in_config_map.into_iter().map(|problem| Problem::at("spec.strategyFrom", problem)));
    problems
}

fn parse_strategy(text: &str, file_name: &str) -> Result<Strategy, Error> {
    let mut found = objects(text)?;
    found.retain(|(value, _)| !value.is_object() || is_strategy(value));
    if found.len() > 1 {
        return Err(Error::SeveralStrategies(found.len()));
    }
    let (value, outline) = found.pop().ok_or(Error::NoStrategy)?;
    match Strategy::from_value(value) {
        Ok(strategy) => {
            warn_of_empty_values(&outline, file_name);
            Ok(strategy)
        }
        Err(mut problems) => {
            outline.locate(&mut problems);
            Err(Error::Strategy(problems))
        }
    }
}

/// The documents in `text` that are not empty, with a `List` replaced by its items.
fn objects(text: &str) -> Result<Vec<(Value, Outline)>, Error> {
    let values = syntax::parse(text)?;
    let mut outlines = Outline::of_maps(text).into_iter();
    let mut objects = Vec::new();
    for mut value in values.into_iter().filter(|value| !value.is_null()) {
        let outline = if value.is_object() { outlines.next().unwrap_or_default() } else { Outline::default() };
        match (value["kind"] == "List", value.get_mut("items")) {
            (true, Some(Value::Array(items))) => objects.extend(mem::take(items).into_iter().zip(outline.into_items())),
            _ => objects.push((value, outline)),
        }
    }
    Ok(objects)
}

/// Only the keys count, so that an invalid strategy is still refused as a strategy.
fn is_strategy(object: &Value) -> bool {
    let has = |key| object.get(key).is_some();
    !has("apiVersion") && (has("version") || !["kind", "metadata", "spec"].into_iter().any(has))
}

fn classify(mut object: Value) -> Document {
    if object.is_object() && is_strategy(&object) {
        return Strategy::from_value(object).map_or_else(Document::Refused, |it| Document::Strategy(it.into()));
    }
    let is_our_group = object["apiVersion"].as_str().is_some_and(|it| it.starts_with(&*ElasticJob::group(&())));
    let is_our_kind = |kind: &str| validate::KINDS.iter().any(|ours| kind.eq_ignore_ascii_case(ours));
    match object["kind"].as_str().filter(|kind| !is_our_group && !is_our_kind(kind)) {
        Some("ConfigMap") => return Document::ConfigMap(object),
        Some(kind) => return Document::Other { kind: kind.into() },
        None => {}
    }
    let problems = validate::object(&mut object);
    if !problems.is_empty() {
        return Document::Refused(problems);
    }
    let document = match object["kind"] == "ScalePlan" {
        true => serde_json::from_value(object).map(Document::Plan),
        false => serde_json::from_value(object).map(Document::Job),
    };
    match document {
        // The CRD cannot check this, because its rules do not see labels.
        Ok(Document::Plan(plan)) if plan.job_name().is_none() => {
            let advice = format!("it is required unless the label {} names the job: add it", crate::labels::JOB);
            Document::Refused(vec![Problem::at("spec.ownerJob", advice)])
        }
        Ok(document) => document,
        Err(error) => Document::Refused(vec![Problem::at("", error)]),
    }
}

/// Each warning is logged once, because agents and `flexor local` read the same file many times.
fn warn_of_empty_values(outline: &Outline, file_name: &str) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

    for (field, line) in outline.empty_values() {
        let warning = format!(
            "{file_name}, line {line}: `{field}` is empty, so it counts as not set: give it a value, or remove it"
        );
        if LOGGED.lock().unwrap_or_else(PoisonError::into_inner).insert(warning.clone()) {
            tracing::warn!("{warning}");
        }
    }
}
