//! Builds a pod from the user's template. It adds to the template, and replaces only `command` and `restartPolicy`,
//! the memory once that has proved too little, and what a ScalePlan says.

use std::time::Duration;

use flexor_api::{
    AGENT_DIR, ElasticJob, ElasticJobSpec, Pool, StrategySource, env, labels,
    quantity::{self, Amounts},
};
use flexor_rendezvous::PodName;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

const CREDENTIALS_DIR: &str = "/.flexor-credentials";
const STRATEGY_DIR: &str = "/.flexor-strategy";
const SHARED_MEMORY: &str = "/dev/shm";
/// The user of Flexor's image.
const NOBODY: u32 = 65532;

/// A pod that is to be made.
#[derive(Clone, Debug, PartialEq)]
pub struct NewPod {
    /// Its name, which is DLRover's: `<job>-edljob-<pool>-<id>`.
    pub name: PodName,
    /// The name of its pool.
    pub pool: String,
    /// Its id within the job.
    pub id: u64,
    /// Its place within the pool.
    pub index: u32,
    /// The nodes that it is to avoid.
    pub avoids: Vec<String>,
    /// Its main container's limit in bytes, if that is above the template's.
    pub memory: Option<u64>,
    /// The processors that it asks for, in thousandths, if that is above its pool's.
    pub millicores: Option<u64>,
    /// The node that the brain would like it on.
    pub prefers: Option<String>,
    /// Its main container's requests and limits, where they are not its pool's.
    pub resources: Amounts,
}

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

/// A digest of all in the spec that a pod of `pool` is built from, apart from the pool's size.
pub fn revision(job: &ElasticJob, pool: &Pool) -> String {
    let ElasticJobSpec { checkpoint, strategy, strategy_from, accelerators, .. } = &job.spec;
    let mut parts = json!([pool.template, pool.processes_per_pod, pool.launch, checkpoint]);
    // These count only where they are used, or an upgrade would replace the pods of every job. An edit of
    // `strategy` needs no new pods, but having one does: older agents would not pass it on.
    let rare = json!([strategy.as_ref().map(|_| true), strategy_from, pool.device_type, accelerators]);
    if rare != json!([null, null, null, null]) {
        list(&mut parts).push(rare);
    }
    fingerprint(&parts)
}

/// A digest of `parts`, in 16 hexadecimal digits.
pub fn fingerprint(parts: &Value) -> String {
    hex::encode(&digest(&SHA256, parts.to_string().as_bytes()).as_ref()[..8])
}

/// The variables that a pod's main container gets, less its addresses and paths. The first seven are DLRover's.
pub fn variables(job: &ElasticJob, pool: &Pool, pod: &NewPod) -> Vec<(&'static str, String)> {
    // Beside parameter servers only the workers are counted, and each pool has ranks of its own.
    let counted = job.spec.replica_specs.iter().filter(|(name, _)| !job.spec.has_servers() || *name == "worker");
    let pods = counted.clone().map(|(_, pool)| pool.replicas).sum::<u32>().to_string();
    let earlier_pools: u32 = counted.filter(|(name, _)| **name < pod.pool).map(|(_, pool)| pool.replicas).sum();
    let always = [
        ("NODE_NUM", pods.clone()),
        ("WORKER_NUM", pods),
        ("NODE_RANK", (earlier_pools + pod.index).to_string()),
        ("NODE_ID", pod.id.to_string()),
        ("NODE_TYPE", pod.pool.clone()),
        ("ELASTIC_JOB_NAME", job.name_any()),
        ("POD_NAME", pod.name.to_string()),
        (env::POD_NAME, pod.name.to_string()),
        (env::JOB_NAME, job.name_any()),
        (env::JOB_UID, job.uid().unwrap_or_default()),
        (env::GRACE_SECONDS, pool.template.grace().as_secs().to_string()),
        (env::DEVICE_TYPE, pool.device_type.as_ref().unwrap_or(&pod.pool).clone()),
    ];
    let of_accelerator = job.spec.accelerator(pool).into_iter().flat_map(|(kind, count)| {
        let always = [
            (env::ACCELERATORS, count.to_string()),
            (env::VENDOR, kind.vendor().into()),
            (env::DEVICE, kind.device.to_string()),
            (env::BACKEND, kind.backend.to_string()),
            (env::VISIBLE_DEVICES_VARIABLE, kind.visible_devices.to_string()),
        ];
        always.into_iter().chain(kind.module.as_ref().map(|module| (env::DEVICE_MODULE, module.to_string())))
    });
    let strategy_file = |source: &StrategySource| match source.config_map() {
        Some((_, key)) => Some(format!("{STRATEGY_DIR}/{key}")),
        None => source.file.clone(),
    };
    let checkpoint = job.spec.checkpoint.as_ref();
    let sometimes = [
        pool.processes_per_pod.map(|count| (env::PROCESSES, count.to_string())),
        job.spec.strategy_from.as_ref().and_then(strategy_file).map(|file| (env::STRATEGY_FROM, file)),
        job.spec.strategy.as_ref().map(|_| (env::STRATEGY_FROM, String::new())),
        checkpoint.map(|it| (env::CHECKPOINT_PATH, it.path.clone())),
        checkpoint
            .and_then(|it| Some((env::PERSIST_SECONDS, Duration::from(it.persist_every?).as_secs_f64().to_string()))),
        checkpoint.and_then(|it| Some((env::CHECKPOINT_KEEP, it.keep?.to_string()))),
        checkpoint.and_then(|it| Some((env::RESUME_FROM, it.resume_from?.to_string()))),
    ];
    always.into_iter().chain(of_accelerator).chain(sometimes.into_iter().flatten()).collect()
}

/// Tells the agent what the command of `pool` is.
pub fn launch_flag(job: &ElasticJob, pool: &Pool) -> &'static str {
    match pool.command_is_worker() {
        _ if job.spec.has_servers() => "--launch=task",
        true => "--launch=worker",
        false => "--launch=launcher",
    }
}

/// The Secret with the job's credentials. The UID keeps it apart from the user's, and from an earlier job's.
pub fn secret_name(job: &ElasticJob) -> String {
    format!("{}-flexor-{:.8}", job.name_any(), job.uid().unwrap_or_default())
}

/// Makes an object the job's. It does not block the job's deletion, which would need rights over its finalizers.
pub fn owner_reference(job: &ElasticJob) -> Option<OwnerReference> {
    job.controller_owner_ref(&()).map(|owner| OwnerReference { block_owner_deletion: None, ..owner })
}

pub fn build(job: &ElasticJob, pool: &Pool, new: &NewPod, agent: &AgentImage) -> Value {
    let metadata = metadata(job, pool, new);
    let pool = &mut pool.clone();
    pool.template.set_resources(&new.resources);
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pool.template.0["spec"]});

    let spec = &mut pod["spec"];
    // A container that restarted in place would rejoin with no diagnosis, and could never let the job end.
    spec["restartPolicy"] = "Never".into();
    avoid(spec, &new.avoids);
    if let Some(class) = pool.priority_class(new.index).filter(|_| spec["priorityClassName"].is_null()) {
        spec["priorityClassName"] = class.into();
    }
    if let Some(node) = &new.prefers {
        let field = json!({"key": "metadata.name", "operator": "In", "values": [node]});
        let preferred = &mut spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
        list(preferred).push(json!({"weight": 100, "preference": {"matchFields": [field]}}));
    }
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
    let installer = installer(spec, pool, agent);
    list(&mut spec["initContainers"]).insert(0, installer);
    for name in &agent.pull_secrets {
        let (secrets, secret) = (list(&mut spec["imagePullSecrets"]), json!({"name": name}));
        if !secrets.contains(&secret) {
            secrets.push(secret);
        }
    }

    let mut volumes = vec![
        ("flexor-agent", AGENT_DIR, json!({"emptyDir": {}})),
        (
            "flexor-credentials",
            CREDENTIALS_DIR,
            json!({"secret": {"secretName": secret_name(job), "defaultMode": 0o444}}),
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
    wrap(&mut spec["containers"][pool.template.main_index()], job, pool, new);
    pod
}

fn metadata(job: &ElasticJob, pool: &Pool, new: &NewPod) -> Value {
    let mut metadata = Some(pool.template.0["metadata"].clone()).filter(Value::is_object).unwrap_or(json!({}));
    metadata["name"] = new.name.as_str().into();
    metadata["namespace"] = job.namespace().into();
    list(&mut metadata["ownerReferences"]).push(json!(owner_reference(job)));
    metadata["annotations"][labels::REVISION] = revision(job, pool).into();
    if !new.avoids.is_empty() {
        metadata["annotations"][labels::AVOIDS] = new.avoids.join(",").into();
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

/// A node must meet any one of the terms, so each of the user's gets every exclusion. A field takes one value only.
fn avoid(spec: &mut Value, nodes: &[String]) {
    for node in nodes {
        let required = &mut spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let terms = list(&mut required["nodeSelectorTerms"]);
        terms.resize(terms.len().max(1), json!({}));
        for term in terms {
            list(&mut term["matchFields"]).push(json!({"key": "metadata.name", "operator": "NotIn", "values": [node]}));
        }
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
fn wrap(main: &mut Value, job: &ElasticJob, pool: &Pool, new: &NewPod) {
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

fn list(value: &mut Value) -> &mut Vec<Value> {
    if !value.is_array() {
        *value = json!([]);
    }
    value.as_array_mut().expect("it is an array")
}

#[cfg(test)]
mod tests {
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
            avoids: vec!["bad".into()],
            memory: Some(3000),
            millicores: Some(600),
            prefers: None,
            resources: Amounts::new(),
        };
        let agent =
            AgentImage { name: "flexor".into(), pull_policy: "Never".into(), pull_secrets: vec!["ours".into()] };

        let pod = build(&job, &job.spec.replica_specs["worker"], &new, &agent);

        let (spec, main) = (&pod["spec"], &pod["spec"]["containers"][1]);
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
