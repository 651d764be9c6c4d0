//! Builds a pod from the user's template.
//!
//! The template is added to. Only `command` and `restartPolicy` are replaced, and the resources if an OOM kill, a
//! ScalePlan or the brain has changed them.

use flexor_api::{AGENT_DIR, ElasticJob, Pool, StrategySource, env, labels, quantity};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    new_pod::NewPod,
    ownership::{object_name, owner_reference},
    revision::revision,
    worker_env::{STRATEGY_DIR, variables},
};

const CREDENTIALS_DIR: &str = "/.flexor-credentials";
const SHARED_MEMORY: &str = "/dev/shm";
/// The user of Flexor's image.
const NOBODY: u32 = 65532;

/// The image that the init container copies the agent from.
#[derive(Clone, Debug)]
pub struct AgentImage {
    /// Its reference.
    pub name: String,
    /// Its `imagePullPolicy`.
    pub pull_policy: String,
    /// Secrets for pulling it, which must exist in each job's namespace.
    pub pull_secrets: Vec<String>,
}

/// The flag that tells the agent whether the command of `pool` is a worker, a launcher or a task.
pub fn launch_flag(job: &ElasticJob, pool: &Pool) -> &'static str {
    match pool.command_is_worker() {
        _ if job.spec.is_parameter_server_job() => "--launch=task",
        true => "--launch=worker",
        false => "--launch=launcher",
    }
}

/// The pod, as JSON for the API server. `job` has the sizes and resources that are in force.
pub fn build(job: &ElasticJob, pool: &Pool, new: &NewPod, agent: &AgentImage) -> Value {
    let metadata = metadata(job, pool, new);
    let pool = &mut pool.clone();
    pool.template.set_resources(&new.resources);
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pool.template.0["spec"]});

    let spec = &mut pod["spec"];
    // A container that restarted in place would rejoin with no diagnosis, and could never let the job end.
    spec["restartPolicy"] = "Never".into();
    avoid_nodes(spec, &new.avoided_nodes);
    if let Some(class) = pool.priority_class(new.index).filter(|_| spec["priorityClassName"].is_null()) {
        spec["priorityClassName"] = class.into();
    }
    if let Some(node) = &new.preferred_node {
        prefer_node(spec, node);
    }
    raise_resources(spec, pool, new);
    let installer = installer(spec, pool, agent);
    list(&mut spec["initContainers"]).insert(0, installer);
    for name in &agent.pull_secrets {
        let secrets = list(&mut spec["imagePullSecrets"]);
        let secret = json!({"name": name});
        if !secrets.contains(&secret) {
            secrets.push(secret);
        }
    }

    add_volumes(spec, job, pool);
    wrap_command(&mut spec["containers"][pool.template.main_index()], job, pool, new);
    pod
}

fn metadata(job: &ElasticJob, pool: &Pool, new: &NewPod) -> Value {
    let mut metadata = Some(pool.template.0["metadata"].clone()).filter(Value::is_object).unwrap_or(json!({}));
    metadata["name"] = new.name.as_str().into();
    metadata["namespace"] = job.namespace().into();
    list(&mut metadata["ownerReferences"]).push(json!(owner_reference(job)));
    metadata["annotations"][labels::REVISION] = revision(job, pool).into();
    if !new.avoided_nodes.is_empty() {
        metadata["annotations"][labels::AVOIDS] = new.avoided_nodes.join(",").into();
    }
    for (label, value) in [
        (labels::JOB, job.name_any()),
        (labels::POOL, new.pool.clone()),
        (labels::ID, new.id.to_string()),
        (labels::INDEX, new.index.to_string()),
        (labels::MANAGED_BY, labels::MANAGER.into()),
    ] {
        metadata["labels"][label] = value.into();
    }
    metadata
}

/// Keeps the pod off `nodes`.
///
/// A node needs to meet only one term, so each of the user's terms gets every exclusion. `matchFields` takes a single
/// value, so each node needs its own entry.
fn avoid_nodes(spec: &mut Value, nodes: &[String]) {
    for node in nodes {
        let required = &mut spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let terms = list(&mut required["nodeSelectorTerms"]);
        terms.resize(terms.len().max(1), json!({}));
        for term in terms {
            list(&mut term["matchFields"]).push(json!({"key": "metadata.name", "operator": "NotIn", "values": [node]}));
        }
    }
}

fn prefer_node(spec: &mut Value, node: &str) {
    let field = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    let preferred = &mut spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
    list(preferred).push(json!({"weight": 100, "preference": {"matchFields": [field]}}));
}

/// Applies the memory after an OOM kill, and the CPU of an enlarged parameter server.
fn raise_resources(spec: &mut Value, pool: &Pool, new: &NewPod) {
    if let Some((raised, limit)) = new.memory.zip(pool.template.memory()).filter(|(raised, limit)| raised > limit) {
        let resources = &mut spec["containers"][pool.template.main_index()]["resources"];
        resources["limits"]["memory"] = quantity::of_bytes(raised);
        if let Some(request) = resources.pointer("/requests/memory").and_then(quantity::bytes) {
            resources["requests"]["memory"] = quantity::of_bytes(request.min(limit) + raised.saturating_sub(limit));
        }
    }
    if let Some(millicores) = new.millicores {
        let resources = &mut spec["containers"][pool.template.main_index()]["resources"];
        resources["requests"]["cpu"] = format!("{millicores}m").into();
        if let Some(limit) =
            resources.pointer_mut("/limits/cpu").filter(|it| quantity::thousandths(it) < Some(millicores))
        {
            *limit = format!("{millicores}m").into();
        }
    }
}

fn add_volumes(spec: &mut Value, job: &ElasticJob, pool: &Pool) {
    let mut volumes = vec![
        ("flexor-agent", AGENT_DIR, json!({"emptyDir": {}})),
        (
            "flexor-credentials",
            CREDENTIALS_DIR,
            json!({"secret": {"secretName": object_name(job), "defaultMode": 0o444}}),
        ),
    ];
    if let Some((name, _)) = job.spec.strategy_from.as_ref().and_then(StrategySource::config_map) {
        volumes.push(("flexor-strategy", STRATEGY_DIR, json!({"configMap": {"name": name}})));
    }
    let mut mounts = pool.template.main_container()["volumeMounts"].as_array().into_iter().flatten();
    let is_shared_memory =
        |mount: &Value| mount["mountPath"].as_str().is_some_and(|at| at.trim_end_matches('/') == SHARED_MEMORY);
    if !mounts.any(is_shared_memory) && spec["hostIPC"] != true {
        // With no sizeLimit it is as large as the pod's memory limit. The runtime's default is 64 MB.
        volumes.push(("flexor-shm", SHARED_MEMORY, json!({"emptyDir": {"medium": "Memory"}})));
    }
    for (name, path, mut volume) in volumes {
        volume["name"] = name.into();
        list(&mut spec["volumes"]).push(volume);
        let main = &mut spec["containers"][pool.template.main_index()];
        list(&mut main["volumeMounts"]).push(json!({"name": name, "mountPath": path}));
    }
}

/// The init container that copies the agent in. It meets the restricted Pod Security level.
fn installer(spec: &Value, pool: &Pool, agent: &AgentImage) -> Value {
    let mut installer = json!({
        "name": "flexor-install",
        "image": agent.name,
        "imagePullPolicy": agent.pull_policy,
        "command": ["/flexor", "install", AGENT_DIR],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "flexor-agent", "mountPath": AGENT_DIR}],
        "securityContext": {
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    if spec["securityContext"]["runAsUser"] == 0 {
        installer["securityContext"]["runAsUser"] = NOBODY.into();
    }
    // It runs before the main container, so the same amounts add nothing to the pod's total. They also keep its
    // quality of service, and satisfy any quota or LimitRange that the main container does.
    for kind in ["requests", "limits"] {
        for resource in ["cpu", "memory", "ephemeral-storage"] {
            if let Some(amount) = pool.template.main_container()["resources"][kind].get(resource) {
                installer["resources"][kind][resource] = amount.clone();
            }
        }
    }
    installer
}

/// Makes the agent the main container's first process.
fn wrap_command(main: &mut Value, job: &ElasticJob, pool: &Pool, new: &NewPod) {
    let agent = format!("{AGENT_DIR}/flexor");
    list(&mut main["command"]).splice(..0, [&agent, "agent", launch_flag(job, pool), "--"].map(Value::from));
    if main["terminationMessagePolicy"].is_null() {
        main["terminationMessagePolicy"] = "FallbackToLogsOnError".into();
    }

    let paths = [(env::SCRATCH_DIR, AGENT_DIR.into()), (env::CREDENTIALS_DIR, CREDENTIALS_DIR.into())];
    let values =
        variables(job, pool, new).into_iter().chain(paths).map(|(name, value)| json!({"name": name, "value": value}));
    let addresses = [
        (env::POD_IP, "status.podIP"),
        ("POD_IP", "status.podIP"),
        ("NODE_IP", "status.hostIP"),
        (env::NODE_NAME, "spec.nodeName"),
    ];
    let addresses =
        addresses.map(|(name, field)| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}));
    // Ours come first, so that the user's can refer to them. One that the user sets stays the user's.
    let theirs = list(&mut main["env"]);
    let ours: Vec<_> =
        values.chain(addresses).filter(|ours| theirs.iter().all(|their| their["name"] != ours["name"])).collect();
    theirs.splice(..0, ours);
}

/// `value` as an array. Anything else, such as a missing field, is replaced by an empty one.
fn list(value: &mut Value) -> &mut Vec<Value> {
    if !value.is_array() {
        *value = json!([]);
    }
    value.as_array_mut().expect("it is an array")
}

#[cfg(test)]
mod tests {
    use flexor_api::quantity::Amounts;

    use super::*;

    #[test]
    fn the_users_template_is_added_to_and_not_overwritten() {
        let template = json!({
            "metadata": {"labels": {"team": "nlp"}},
            "spec": {
                "imagePullSecrets": [{"name": "theirs"}],
                "initContainers": [{"name": "fetch"}],
                "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
                    "nodeSelectorTerms": [{"matchExpressions": ["east"]}, {"matchExpressions": ["west"]}],
                }}},
                "containers": [{"name": "log"}, {
                    "name": "main", "command": ["python"], "args": ["train.py"],
                    "env": [{"name": "NODE_NUM", "value": "9"}],
                    "resources": {"limits": {"cpu": 0.5, "memory": "2k", "nvidia.com/gpu": 2}, "requests": {"memory": 500}},
                    "volumeMounts": [{"name": "own", "mountPath": "/dev/shm/"}],
                }],
            },
        });
        let job: ElasticJob = serde_json::from_value(json!({
            "metadata": {"name": "gpt", "uid": "0123456789"},
            "spec": {"replicaSpecs": {"worker": {"replicas": 2, "template": template}}},
        }))
        .unwrap();
        let new = NewPod {
            name: "gpt-edljob-worker-5".into(),
            pool: "worker".into(),
            id: 5,
            index: 1,
            avoided_nodes: vec!["bad".into()],
            memory: Some(3000),
            millicores: Some(600),
            preferred_node: None,
            resources: Amounts::new(),
        };
        let agent =
            AgentImage { name: "flexor".into(), pull_policy: "Never".into(), pull_secrets: vec!["ours".into()] };

        let pod = build(&job, &job.spec.replica_specs["worker"], &new, &agent);

        let spec = &pod["spec"];
        let main = &pod["spec"]["containers"][1];
        let variable = |name| {
            main["env"].as_array().unwrap().iter().filter(move |each| each["name"] == name).map(|each| &each["value"])
        };
        assert_eq!(pod["metadata"]["labels"]["team"], "nlp");
        assert_eq!(spec["containers"][0], json!({"name": "log"}));
        assert_eq!(spec["imagePullSecrets"], json!([{"name": "theirs"}, {"name": "ours"}]));
        assert_eq!(spec["initContainers"][0]["resources"]["limits"], json!({"cpu": 0.5, "memory": "2k"}));
        assert_eq!(
            [&main["resources"]["requests"]["memory"], &main["resources"]["limits"]["memory"]],
            ["1500", "3000"]
        );
        assert_eq!([&main["resources"]["requests"]["cpu"], &main["resources"]["limits"]["cpu"]], ["600m"; 2]);
        assert_eq!(["east", "west", "bad"].map(|word| spec["affinity"].to_string().matches(word).count()), [1, 1, 2]);
        assert_eq!(spec["initContainers"][1]["name"], "fetch");
        assert_eq!(main["command"], json!(["/.flexor/flexor", "agent", "--launch=worker", "--", "python"]));
        assert_eq!(main["args"], json!(["train.py"]));
        assert!(variable("NODE_NUM").eq(["9"]) && variable(env::ACCELERATORS).eq(["2"]));
        assert!(!spec["volumes"].to_string().contains("flexor-shm"));
    }
}
