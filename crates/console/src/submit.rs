//! Builds an ElasticJob from the flags of `flexor submit`, and creates it.

use std::{path::Path, str::FromStr};

use flexor_api::{
    ElasticJob, Problem, PythonCommand, PythonTarget,
    manifest::{self, Document},
    quantity,
};
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use crate::{Cluster, Error};

/// A job, as `flexor submit` describes it.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "the flags' help says it")]
pub struct Submission {
    pub name: Option<String>,
    pub image: String,
    pub replicas: Replicas,
    pub gpus: Option<u32>,
    pub cpu: Option<String>,
    pub memory: Option<String>,
    pub env: Vec<String>,
    pub volumes: Vec<String>,
    pub checkpoint: Option<String>,
    pub command: Vec<String>,
}

/// `4`, or `2:8` for a size that the brain chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Replicas {
    min: u32,
    max: Option<u32>,
}

impl FromStr for Replicas {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = match text.split_once(':') {
            Some((min, max)) => min.parse().ok().zip(max.parse().ok().map(Some)),
            None => text.parse().ok().zip(Some(None)),
        };
        let parsed = parsed.filter(|&(min, max)| min > 0 && max.is_none_or(|max| min <= max));
        parsed.map(|(min, max)| Self { min, max }).ok_or("write a number of pods, or the least and the most, as in 2:8")
    }
}

impl Submission {
    /// The manifest, which the API server would accept.
    pub fn manifest(&self) -> Result<ElasticJob, Error> {
        let pairs =
            |flag: &str, form: &str, texts: &[String], separator: char| -> Result<Vec<(String, String)>, Error> {
                let split = |text: &String| {
                    text.split_once(separator).filter(|it| !it.0.is_empty()).map(|(a, b)| (a.into(), b.into()))
                };
                let refusal = |text| Error::Refused(format!("write {flag} as {form}, and not as {text:?}"));
                texts.iter().map(|text| split(text).ok_or_else(|| refusal(text))).collect()
            };
        let variables = pairs("--env", "NAME=VALUE", &self.env, '=')?;
        let claims = pairs("--volume", "CLAIM:/FOLDER", &self.volumes, ':')?;
        let mut limits = Map::from_iter(self.gpus.map(|count| ("nvidia.com/gpu".into(), count.into())));
        for (name, amount) in [("cpu", &self.cpu), ("memory", &self.memory)] {
            let Some(amount) = amount.as_deref().map(Value::from) else { continue };
            if quantity::thousandths(&amount).is_none_or(|it| it == 0) {
                return Err(Error::Refused(format!("{amount} is no amount of {name}: write one like 4, 500m or 8Gi")));
            }
            limits.insert(name.into(), amount);
        }

        let main = json!({
            "name": "main",
            "image": self.image,
            "command": Vec::from_iter(self.command.iter().map(|word| literal(word))),
            "env": list(variables.iter().map(|(name, value)| json!({"name": name, "value": literal(value)}))),
            "resources": (!limits.is_empty()).then(|| json!({"limits": limits})),
            "volumeMounts": list(claims.iter().zip(0..).map(|((_, at), it)| json!({"name": volume(it), "mountPath": at}))),
        });
        let claim = |((claim, _), it): (&(String, String), u32)| json!({"name": volume(it), "persistentVolumeClaim": {"claimName": claim}});
        let pod = json!({"containers": [main], "volumes": list(claims.iter().zip(0..).map(claim))});
        let Replicas { min, max } = self.replicas;
        let pool =
            json!({"replicas": min, "minReplicas": max.and(Some(min)), "maxReplicas": max, "template": {"spec": pod}});
        let job = json!({
            "apiVersion": "elastic.iml.github.io/v1alpha1",
            "kind": "ElasticJob",
            "metadata": {"name": self.name.clone().unwrap_or_else(|| name_for(&self.command))},
            "spec": {"checkpoint": self.checkpoint.as_ref().map(|path| json!({"path": path})), "replicaSpecs": {"worker": pool}},
        });
        match manifest::parse(&job.to_string()).map_err(|error| Error::Refused(error.to_string()))?.pop() {
            Some(Document::Job(job)) => match job.spec.checkpoint_path_problem() {
                Some(problem) => Err(Error::Refused(format!("{problem}. --volume mounts one"))),
                None => Ok(*job),
            },
            Some(Document::Refused(problems)) => Err(Error::Refused(Problem::list(&problems))),
            _ => unreachable!("its kind is ElasticJob"),
        }
    }
}

impl Cluster {
    /// Returns the job as it is stored. It never replaces one of the same name.
    pub async fn submit(&self, job: &ElasticJob) -> Result<ElasticJob, Error> {
        match self.api().create(&Default::default(), job).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                let name = job.name_any();
                Err(Error::Refused(format!("there is a job {name} already: give this one a --name, or delete that")))
            }
            result => result.map_err(Error::api("submit the job")),
        }
    }
}

/// Escapes `text` for the kubelet, which expands `$(NAME)` and turns `$$` into `$`.
fn literal(text: &str) -> String {
    if text.contains("$(") || text.contains("$$") { text.replace('$', "$$") } else { text.into() }
}

fn list(items: impl Iterator<Item = Value>) -> Option<Vec<Value>> {
    Some(Vec::from_iter(items)).filter(|items| !items.is_empty())
}

fn volume(number: u32) -> String {
    format!("volume-{number}")
}

/// A name for the job, taken from its script or module.
fn name_for(command: &[String]) -> String {
    let module = PythonCommand::parse(command).and_then(|python| match python.target {
        PythonTarget::Module(module) => module.rsplit('.').next(),
        _ => None,
    });
    let script = command.iter().find(|word| word.ends_with(".py")).and_then(|it| Path::new(it).file_stem()?.to_str());
    let name = script.or(module).unwrap_or_default().to_ascii_lowercase();
    let words = name.split(|it: char| !it.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let name = format!("{:.40}", Vec::from_iter(words).join("-"));
    if name.is_empty() { "job".into() } else { name.trim_end_matches('-').into() }
}
