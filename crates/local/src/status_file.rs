//! Writes the file that `--status-file` names.

use std::{collections::BTreeMap, fs, io, path::Path};

use flexor_api::ElasticJob;
use flexor_operator::job::LiveJob;
use flexor_rendezvous::PodName;
use serde_json::json;

use crate::pod::Pod;

/// Replaces the file atomically. It can be read as an ElasticJob, and also has the process id of each pod.
pub fn write(path: &Path, job: &ElasticJob, live: &LiveJob, pods: &BTreeMap<PodName, Pod>) -> io::Result<()> {
    let pids: BTreeMap<_, _> = pods.iter().filter_map(|(name, pod)| Some((name, pod.pid?.as_raw()))).collect();
    let staged = path.with_added_extension("new");
    let metadata = json!({"name": job.metadata.name, "namespace": "local"});
    let state = json!({"metadata": metadata, "spec": job.spec, "status": live.status(), "pods": pids});
    fs::write(&staged, format!("{state:#}\n"))
        .and_then(|()| fs::rename(&staged, path))
        .map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))
}
