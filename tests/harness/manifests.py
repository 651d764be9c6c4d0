"""Manifests with their verdicts, which `flexor validate` and a real API server must both reach."""

from . import manifest, pool_of, scale_plan
from .servers import with_servers

COMMAND = ["python", "train.py"]
SIDECAR = {"name": "log", "image": "busybox"}


def with_containers(*containers):
    return manifest(COMMAND, pod={"containers": list(containers)})


def with_pools(*names):
    return manifest(COMMAND, spec={"replicaSpecs": dict.fromkeys(names, pool_of(manifest(COMMAND)))})


def with_strategy(**fields):
    return manifest(COMMAND, spec={"strategy": {"version": 1, **fields}})


def in_dlrovers_terms(job):
    pool_of(job).update(
        restartCount=3, restartPolicy="Never", restartTimeout=60, autoScale=True, BatchScheduler="default"
    )
    job["spec"]["replicaSpecs"]["dlrover-master"] = {"template": {"spec": {"containers": [{"name": "main"}]}}}
    job["spec"].update(distributionStrategy="AllreduceStrategy", optimizeMode="single-job", brainService="brain:50001")
    job["spec"].update(
        envs={"a": {"name": "FOR_ALL", "value": "1"}}, enableDynamicSharding=True, enableElasticScheduling=True
    )
    return job


VALID = {
    "least": manifest(COMMAND),
    "quantities": manifest(COMMAND, resources={"limits": {"cpu": 0.5, "memory": "1Gi", "nvidia.com/gpu": 4}}),
    "times": manifest(COMMAND, spec={"heartbeatTimeout": "1m30s", "faultGrace": "0s", "resizeDeadline": "1.5h"}),
    "bounds": manifest(COMMAND, replicas=4, pool={"minReplicas": 4, "maxReplicas": 4, "launch": "worker"}),
    "checkpoint": manifest(
        COMMAND, spec={"checkpoint": {"path": "s3://a/b", "persistEvery": "1m", "keep": 1, "resumeFrom": 0}}
    ),
    "cures": manifest(
        COMMAND,
        pool={"spares": 1},
        spec={
            "failureRules": [{"exitCodes": [1, 255], "logPattern": r"(?i)xid \d+", "action": "AvoidNode"}],
            "resourceLimits": {"memory": "1.5Ti"},
        },
    ),
    "strategy": with_strategy(
        mesh={"data": "auto", "tensor": 2}, kernels=["moe"], alternatives=[{"pools": {"worker": {"layerSplit": [2]}}}]
    ),
    "hardware": manifest(
        COMMAND,
        pool={"deviceType": "H100-SXM"},
        spec={
            "topologyKey": "topology.kubernetes.io/zone",
            "accelerators": [{"resource": "a.io/b", "device": "b", "backend": "bccl", "visibleDevices": "B"}],
        },
    ),
    "brain": manifest(
        COMMAND,
        pool={"maxReplicas": 8, "autoScale": True},
        spec={
            "priority": -1,
            "workload": "gpt",
            "queue": {"scheduler": "Kueue", "name": "team"},
            "resourceLimits": {"cpu": "500m", "gpu": "8"},
        },
    ),
    "plan": scale_plan(
        replicaResourceSpecs={"worker": {"replicas": 2, "resource": {"cpu": 0.5, "memory": "1Gi"}}},
        migratePods=[
            {"name": "a", "id": 0, "type": "worker", "rankIndex": 0, "service": "a:1", "resource": {"cpu": 1}}
        ],
        psHosts=["a:1"],
    ),
    "nulls": manifest(COMMAND, spec={"maxRestarts": None}, pool={"launch": None}, env=None),
    "sidecar": with_containers(SIDECAR, {"name": "main", "image": "app", "command": COMMAND}),
    "one-container-of-any-name": with_containers({"name": "trainer", "image": "app", "command": COMMAND}),
    "two-pools": with_pools("a100", "h100"),
    "dlrover": in_dlrovers_terms(manifest(COMMAND)),
    "servers": with_servers(manifest(COMMAND), None, chief={}, evaluator={"replicas": 2}),
    "a-chief-with-no-servers": with_pools("chief", "worker"),
    "no-size": manifest(COMMAND, replicas=None, pool={"minReplicas": 2}),
    "size-zero": manifest(COMMAND, replicas=0, pool={"minReplicas": 2}),
}

#: Each with a word for the field and one for the cure, which both refusals must hold.
INVALID = {
    "no-command": (with_containers({"name": "main", "image": "app"}), "containers", "ENTRYPOINT"),
    "no-image": (with_containers({"name": "main", "command": COMMAND}), "containers", "set `image`"),
    "no-main": (with_containers(SIDECAR, {**SIDECAR, "name": "app"}), "containers", "`main`"),
    "no-containers": (with_containers(), "containers", "at least 1"),
    "no-pools": (with_pools(), "replicaSpecs", "add a pool"),
    "pool-name": (with_pools("Workers"), "replicaSpecs", "lower-case"),
    "servers-alone": (with_pools("ps"), "replicaSpecs", "give a pool `worker`"),
    "servers-and-others": (with_pools("ps", "worker", "a100"), "replicaSpecs", "no others"),
    "two-chiefs": (with_servers(manifest(COMMAND), chief={"replicas": 2}), "replicaSpecs", "one chief"),
    "two-tasks-a-pod": (with_servers(manifest(COMMAND, pool={"processesPerPod": 2})), "replicaSpecs", "one task"),
    "servers-with-a-strategy": (with_servers(with_strategy()), "spec", "for all-reduce jobs"),
    "all-reduce-with-servers": (with_servers(in_dlrovers_terms(manifest(COMMAND))), "spec", "allows none"),
    "no-servers": (manifest(COMMAND, spec={"distributionStrategy": "ParameterServerStrategy"}), "spec", "needs a pool"),
    "no-template": (manifest(COMMAND, pool={"template": None}), "replicaSpecs", "`template` is required"),
    "only-a-master": (with_pools("dlrover-master"), "replicaSpecs", "add a pool"),
    "crossed-bounds": (
        manifest(COMMAND, replicas=None, pool={"minReplicas": 3, "maxReplicas": 2}),
        "worker",
        "lower the one",
    ),
    "priority": (manifest(COMMAND, pool={"priority": "urgent"}), "priority", "high|low"),
    "text-replicas": (manifest(COMMAND, replicas="2"), "replicas", ""),
    "below-minimum": (manifest(COMMAND, replicas=1, pool={"minReplicas": 2}), "worker", "lower minReplicas"),
    "above-maximum": (manifest(COMMAND, replicas=3, pool={"maxReplicas": 2}), "worker", "raise maxReplicas"),
    "negative-restarts": (manifest(COMMAND, spec={"maxRestarts": -1}), "maxRestarts", "0"),
    "launch": (manifest(COMMAND, pool={"launch": "mpi"}), "launch", "launcher"),
    "time-without-unit": (manifest(COMMAND, spec={"startWait": "5"}), "startWait", "500ms"),
    "hasty-heartbeat": (manifest(COMMAND, spec={"heartbeatTimeout": "100ms"}), "heartbeatTimeout", "1s or more"),
    "hasty-persists": (
        manifest(COMMAND, spec={"checkpoint": {"path": "a", "persistEvery": "1ms"}}),
        "persistEvery",
        "1s or more",
    ),
    "keep-none": (manifest(COMMAND, spec={"checkpoint": {"path": "a", "keep": 0}}), "keep", "1"),
    "rule-for-nothing": (manifest(COMMAND, spec={"failureRules": [{"action": "Retry"}]}), "failureRules", "exitCodes"),
    "rule-pattern": (
        manifest(COMMAND, spec={"failureRules": [{"logPattern": "a(", "action": "Retry"}]}),
        "logPattern",
        "regex",
    ),
    "rule-code": (
        manifest(COMMAND, spec={"failureRules": [{"exitCodes": [256], "action": "Retry"}]}),
        "exitCodes",
        "255",
    ),
    "memory-unit": (manifest(COMMAND, spec={"resourceLimits": {"memory": "8GB"}}), "memory", "512Gi"),
    "half-a-gpu": (manifest(COMMAND, spec={"resourceLimits": {"gpu": "0.5"}}), "gpu", "whole number"),
    "scheduler": (manifest(COMMAND, spec={"queue": {"scheduler": "Slurm", "name": "a"}}), "scheduler", "Volcano"),
    "plan-misspelt": (scale_plan(removePod=[]), "removePod", "unknown field"),
    "strategy-version": (with_strategy(version=2), "version", "1"),
    "strategy-key": (with_strategy(mesh={"tensors": 2}), "tensors", "unknown field"),
    "strategy-degree": (with_strategy(mesh={"data": "all"}), "data", "auto"),
    "strategy-zero": (with_strategy(mesh={"tensor": 0}), "tensor", "1"),
    "two-strategies": (
        manifest(COMMAND, spec={"strategy": {"version": 1}, "strategyFrom": {"file": "a"}}),
        "spec",
        "give the strategy once",
    ),
    "strategy-from-nowhere": (manifest(COMMAND, spec={"strategyFrom": {}}), "strategyFrom", "`configMap`"),
    "device-type": (manifest(COMMAND, pool={"deviceType": "A 800"}), "deviceType", "match"),
    "misspelt-field": (manifest(COMMAND, spec={"maxRestart": 1}), "maxRestart", "unknown field"),
    "misspelt-in-template": (manifest(COMMAND, resource={}), "resource", "unknown field"),
    "number-in-env": (manifest(COMMAND, env=[{"name": "A", "value": 1}]), "value", "string"),
    "long-name": (manifest(COMMAND, name="j" * 64), "metadata.name", "63"),
    "capital-name": (manifest(COMMAND, name="Job"), "metadata.name", "lower"),
}
