//! `spec.checkpoint`, and the check that its path outlives the pods.

use std::path::{Component, Path, PathBuf};

use kube::KubeSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{ElasticJobSpec, Pool, Problem, Span, duration::AT_LEAST_A_SECOND};

/// The kinds of volume whose files are deleted with their pod.
const SHORT_LIVED: [&str; 2] = ["emptyDir", "ephemeral"];

/// Where a job's checkpoints go.
#[derive(KubeSchema, Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    /// A folder that every pod mounts, or s3://bucket/prefix. It is the default path of flexor.Checkpointer
    /// and flexor.Loop, and other scripts can read it from FLEXOR_CHECKPOINT_PATH. A job whose folder is on no
    /// volume, or on one that is deleted with its pod, is refused.
    #[schemars(length(min = 1, max = 4096))]
    pub path: String,

    /// How often the latest snapshot is written to storage, besides when the script asks. Default: 5m.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new(AT_LEAST_A_SECOND).message("set it to 1s or more"))]
    pub persist_every: Option<Span>,

    /// How many checkpoints storage keeps. Default: 3.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10_000))]
    pub keep: Option<u32>,

    /// Goes back to the checkpoint of this step, once: later restarts resume from what the job has saved
    /// since. Like any change to `checkpoint`, setting it on a running job replaces the pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resume_from: Option<u64>,
}

impl ElasticJobSpec {
    /// Why checkpoints would be lost with a pod on Kubernetes. The spec must be translated.
    pub fn checkpoint_path_problem(&self) -> Option<Problem> {
        let path = &self.checkpoint.as_ref()?.path;
        // The kubelet expands `$(NAME)`, so such a path is not known yet.
        if path.contains("://") || path.contains("$(") {
            return None;
        }
        let (name, location) =
            self.replica_specs.iter().find_map(|(name, pool)| Some((name, short_lived_location(pool, path)?)))?;
        let message = format!(
            "in pool {name}, {path} is {location}, so checkpoints would be lost with the pod. \
             Mount a volume there that all pods share, or give an s3:// address"
        );
        Some(Problem::at("spec.checkpoint.path", message))
    }
}

/// Describes where `path` is, if its files are deleted with the pod.
fn short_lived_location(pool: &Pool, path: &str) -> Option<String> {
    let main = pool.template.main_container();
    let mounts = main["volumeMounts"].as_array().into_iter().flatten();
    let mut mounts =
        mounts.filter_map(|mount| Some((resolve(Path::new(mount["mountPath"].as_str()?)), &mount["name"])));
    // A launcher may change the working folder, and without `workingDir` only the image knows that folder.
    let folder = main["workingDir"].as_str().filter(|_| pool.command_is_worker());
    let path = Path::new(folder.unwrap_or_default()).join(path);
    if path.is_relative() {
        return (!mounts.any(|(_, name)| short_lived_kind(pool, name).is_none()))
            .then(|| "on no volume that outlives the pod".into());
    }

    let path = resolve(&path);
    match mounts.filter(|(at, _)| path.starts_with(at)).max_by_key(|(at, _)| at.components().count()) {
        None => Some("on no volume".into()),
        Some((_, name)) => short_lived_kind(pool, name).map(|kind| format!("on the {kind} volume {name}")),
    }
}

fn short_lived_kind(pool: &Pool, name: &Value) -> Option<&'static str> {
    let volume = pool.template.0["spec"]["volumes"].as_array()?.iter().find(|volume| volume["name"] == *name)?;
    // Kubernetes makes an emptyDir of a volume that has nothing but a name.
    let is_bare = volume.as_object()?.values().filter(|field| !field.is_null()).count() == 1;
    SHORT_LIVED.into_iter().find(|kind| is_bare || !volume[kind].is_null())
}

/// `path` as an absolute path with no `..` in it.
fn resolve(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::ParentDir => _ = resolved.pop(),
            component => resolved.push(component),
        }
    }
    resolved
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_folder_is_refused_unless_it_may_be_on_a_volume_that_outlives_the_pod() {
        let cases = [
            // path, workingDir, mounts, the words of a refusal
            ("s3://bucket/a", None, vec![], None),
            ("/ckpt/a", None, vec![], Some("on no volume")),
            ("/ckpt/a", None, vec![("claim", "/ckpt/")], None),
            ("/ckpt-2/a", None, vec![("claim", "/ckpt")], Some("on no volume")),
            ("/ckpt/../a", None, vec![("claim", "/ckpt")], Some("on no volume")),
            ("/ckpt/a", None, vec![("scratch", "/ckpt")], Some("emptyDir volume \"scratch\"")),
            ("/ckpt/a", None, vec![("bare", "/ckpt")], Some("emptyDir")),
            ("/ckpt/a", None, vec![("own-claim", "/ckpt")], Some("ephemeral")),
            ("/ckpt/a/b", None, vec![("scratch", "/ckpt/a"), ("claim", "/ckpt")], Some("emptyDir")),
            ("/ckpt/a/b", None, vec![("claim", "/ckpt/a"), ("scratch", "/ckpt")], None),
            ("a", None, vec![("scratch", "/app")], Some("on no volume")),
            ("a", None, vec![("claim", "/app/a")], None),
            ("a", Some("/app"), vec![("claim", "/app/a")], None),
            ("a", Some("/other"), vec![("claim", "/app/a")], Some("on no volume")),
        ];
        let volumes = json!([
            {"name": "claim", "persistentVolumeClaim": {"claimName": "shared"}},
            {"name": "scratch", "emptyDir": {}},
            {"name": "own-claim", "ephemeral": {}},
            {"name": "bare"},
        ]);
        for case @ (path, folder, mounts, words) in &cases {
            let mounts = Vec::from_iter(mounts.iter().map(|(name, at)| json!({"name": name, "mountPath": at})));
            let main = json!({"command": ["python", "train.py"], "workingDir": folder, "volumeMounts": mounts});
            let pool = json!({"template": {"spec": {"containers": [main], "volumes": volumes}}});
            let spec = json!({"checkpoint": {"path": path}, "replicaSpecs": {"worker": pool}});
            let problem = serde_json::from_value::<ElasticJobSpec>(spec).unwrap().checkpoint_path_problem();
            assert_eq!(problem.is_some(), words.is_some(), "{case:?}");
            assert!(problem.zip(*words).is_none_or(|(problem, words)| problem.message.contains(words)), "{case:?}");
        }
    }
}
