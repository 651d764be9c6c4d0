//! Applies the parts of a pod template that work for a plain process, and warns of the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    path::Path,
};

use flexor_api::{ElasticJob, Pool};
use flexor_operator::pod::{NewPod, variables};
use serde_json::Value;

const LOOPBACK: &str = "127.0.0.1";

/// What the pod gets on top of this process's environment.
pub fn environment(job: &ElasticJob, pool: &Pool, new: &NewPod) -> BTreeMap<String, String> {
    let addresses = [flexor_api::env::POD_IP, "POD_IP", "NODE_IP"].map(|name| (name, LOOPBACK.into()));
    let mut all: BTreeMap<_, _> =
        variables(job, pool, new).into_iter().chain(addresses).map(|(name, value)| (name.into(), value)).collect();

    // All pods share this machine's cores and GPUs, as the workers of one torchrun would.
    if env::var_os("OMP_NUM_THREADS").is_none() && all["NODE_NUM"] != "1" {
        all.insert("OMP_NUM_THREADS".into(), "1".into());
    }
    if let Some((kind, count)) = job.spec.accelerator(pool) {
        let devices_of_same_vendor = |pool: &Pool| {
            let (_, count) = job.spec.accelerator(pool).filter(|(other, _)| other.vendor() == kind.vendor())?;
            Some(count as usize * pool.pods() as usize)
        };
        let earlier =
            job.spec.replica_specs.range(..new.pool.clone()).filter_map(|(_, pool)| devices_of_same_vendor(pool));
        let first = earlier.sum::<usize>() + count as usize * new.index as usize;
        let count = count as usize;
        let devices: Vec<_> = match env::var(&*kind.visible_devices) {
            Ok(listed) => listed.split(',').skip(first).take(count).map(String::from).collect(),
            Err(_) => (first..first + count).map(|device| device.to_string()).collect(),
        };
        all.insert(kind.visible_devices.to_string(), devices.join(","));
    }

    for variable in pool.template.main_container()["env"].as_array().into_iter().flatten() {
        let value = match variable.get("valueFrom") {
            None => Some(expand(variable["value"].as_str().unwrap_or_default(), &all)),
            Some(source) => field_ref_value(source, new.name.as_str()).map(String::from),
        };
        all.extend(variable["name"].as_str().map(String::from).zip(value));
    }
    all
}

/// The container's `workingDir`, if this machine has such a folder.
pub fn working_dir(pool: &Pool) -> Option<&Path> {
    pool.template.main_container()["workingDir"].as_str().map(Path::new).filter(|folder| folder.is_dir())
}

/// Replaces `$(NAME)` as the kubelet does: `$$` is a `$`, and an unknown name stays as it is.
pub fn expand(text: &str, variables: &BTreeMap<String, String>) -> String {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        expanded += before;
        let reference = after.strip_prefix('(').and_then(|after| after.split_once(')'));
        let (value, after) = match reference.and_then(|(name, after)| Some((variables.get(name)?, after))) {
            Some((value, after)) => (value.as_str(), after),
            None => ("$", after.strip_prefix('$').unwrap_or(after)),
        };
        expanded += value;
        rest = after;
    }
    expanded + rest
}

/// Logs what `job` asks for that has no effect here, unless `before` asked for the same.
pub fn warn_of_ignored_settings(job: &ElasticJob, before: Option<&ElasticJob>) {
    let known = before.map(ignored_settings).unwrap_or_default();
    ignored_settings(job).into_iter().filter(|note| !known.contains(note)).for_each(|note| tracing::warn!("{note}"));
}

fn ignored_settings(ElasticJob { spec, .. }: &ElasticJob) -> Vec<String> {
    let of_pools = spec.replica_specs.iter().filter_map(|(name, pool)| {
        let parts = Vec::from_iter(ignored_fields(pool)).join(", ");
        (!parts.is_empty()).then(|| format!("with no containers, these parts of pool {name} have no effect: {parts}"))
    });
    let has_priority = spec.priority.is_some() || spec.replica_specs.values().any(|pool| pool.priority.is_some());
    let fields = [
        (spec.topology_key.is_some(), "topologyKey", "all pods are on this machine"),
        (spec.queue.is_some(), "queue", "there is no scheduler"),
        (has_priority, "priority", "there is no scheduler"),
        (spec.ttl_seconds_after_finished.is_some(), "ttlSecondsAfterFinished", "nothing is left of a job that ends"),
    ];
    let ignored = fields.into_iter().filter(|(is_set, ..)| *is_set);
    of_pools.chain(ignored.map(|(_, field, why)| format!("{field} has no effect: {why}"))).collect()
}

fn ignored_fields(pool: &Pool) -> BTreeSet<String> {
    let spec = &pool.template.0["spec"];
    let main = pool.template.main_container();
    let keys = |value: &Value, supported: &[&str]| -> Vec<String> {
        value
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| key.clone())
            .filter(|key| !supported.contains(&key.as_str()))
            .collect()
    };
    let name = |value: &Value| value["name"].as_str().unwrap_or_default().to_owned();

    let mut parts = BTreeSet::from_iter(keys(spec, &["containers", "terminationGracePeriodSeconds", "restartPolicy"]));
    parts.extend(
        keys(main, &["name", "command", "args", "env"])
            .into_iter()
            .filter(|key| key != "workingDir" || working_dir(pool).is_none()),
    );
    let others = spec["containers"].as_array().into_iter().flatten().filter(|container| *container != main);
    parts.extend(others.map(|container| format!("the container {}", name(container))));
    let variables = main["env"].as_array().into_iter().flatten();
    let unknown = variables
        .filter(|variable| variable.get("valueFrom").is_some_and(|source| field_ref_value(source, "").is_none()));
    parts.extend(unknown.map(|variable| format!("the variable {}", name(variable))));
    parts
}

/// The value of a variable's `valueFrom`, for the few fields that a process has too.
fn field_ref_value<'a>(source: &Value, pod_name: &'a str) -> Option<&'a str> {
    match source["fieldRef"]["fieldPath"].as_str()? {
        "metadata.name" => Some(pod_name),
        "status.podIP" | "status.hostIP" => Some(LOOPBACK),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_expanded_as_the_kubelet_does() {
        let variables = BTreeMap::from([("A".to_owned(), "$(A)".to_owned())]);
        assert_eq!(expand("$(A) $$(A) $(B) $A $$ $(A", &variables), "$(A) $(A) $(B) $A $ $(A");
        assert_eq!(expand("-n$(A)-", &BTreeMap::from([("A".into(), "3".into())])), "-n3-");
    }
}
