"""Pools of different hardware in one job."""

import json
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from flexor.runtime.accelerator import across_vendors
from harness import SCRIPTS, condition, manifest, pool_of
from harness.processes import signal_tree

TELLER = ["python", SCRIPTS / "teller.py"]
ALL_REDUCE = """
import torch, torch.distributed as dist, flexor
world = flexor.init()
dist.all_reduce(total := torch.ones(()))
print(f"{dist.get_backend()} on {world.device} counts {int(total)}")
"""


def asking_for(resource, count, command=TELLER, **fields):
    return pool_of(manifest(command, resources={"limits": {resource: count}}, **fields))


def job_of(spec=None, **pools):
    return manifest([], spec={"replicaSpecs": pools, **(spec or {})})


def flexor_variables(worker, *names):
    return [worker["env"].get(f"FLEXOR_{name}") for name in names]


def test_each_pool_gets_its_mesh_its_devices_and_a_hostfile_that_follows_the_round(local, trail):
    pools = {
        "a": asking_for("nvidia.com/gpu", 2, pool={"deviceType": "A800"}),
        "b": asking_for("example.com/chip", 1, replicas=2, pool={"minReplicas": 1}),
    }
    meshes = {"a": {"mesh": {"tensor": 2}, "layerSplit": [7]}, "b": {"layerSplit": [5]}}
    chip = {"resource": "example.com/chip", "device": "chip", "backend": "cccl", "visibleDevices": "CHIPS"}
    spec = {"strategy": {"version": 1, "layers": 12, "pools": meshes}, "accelerators": [chip]}
    job = local(job_of(spec, **pools), gated=True)

    first = trail.round(4)
    assert [
        flexor_variables(it, "DEVICE_TYPE", "DEVICE", "TENSOR_PARALLEL_SIZE", "DATA_PARALLEL_SIZE") for it in first[1:3]
    ] == [
        ["A800", "cuda", "2", "1"],
        ["b", "chip", "1", "2"],
    ]
    everywhere = ["DEVICE_TYPES", "PROCESS_MESHES", "LAYER_SPLIT", "PIPELINE_PARALLEL_SIZE", "CROSS_VENDOR", "BACKEND"]
    assert all(
        flexor_variables(it, *everywhere) == ["A800 b", "2 1 1 1 1 1 1 1 2 1", "7 5", "2", "1", "gloo"] for it in first
    )
    assert [it["env"]["CHIPS"] for it in first[2:]] == ["0", "1"]
    assert first[0]["hostfile"] == "127.0.0.1 slots=2 type=A800\n" + "127.0.0.1 slots=1 type=b\n" * 2

    with job.newcomers_held():
        signal_tree(job.pods[first[2]["pod"]], signal.SIGKILL)
        second = trail.round(3, after=first)
    assert second[0]["hostfile"].count("type=b") == 1 and flexor_variables(second[0], "PROCESS_MESHES") == [
        "2 1 1 1 1 1 1 1 1 1"
    ]


def test_a_build_of_pytorch_without_the_backend_is_named_with_advice(local, script):
    job = local(job_of({"maxRestarts": 0}, worker=asking_for("gpu.intel.com/xe", 1, ["python", script(ALL_REDUCE)])))
    assert job.code() == 1
    assert "has no xccl backend: install an XPU build" in condition(job.status, "Failed")["message"]


def test_pools_of_two_vendors_meet_on_gloo_when_one_lacks_flagcx(local, script):
    command = ["python", script(ALL_REDUCE)]
    folder = script("raise AssertionError('imported')", "one/flagcx.py").parent
    pools = {
        "amd": asking_for("amd.com/gpu", 1, command, env=[{"name": "PYTHONPATH", "value": str(folder)}]),
        "nvidia": asking_for("nvidia.com/gpu", 1, command),
    }
    job = local(job_of(**pools))
    assert job.code() == 0 and job.log.count("gloo on") == job.log.count("counts 2") == 2


@pytest.mark.parametrize(
    ("other", "backend"),
    [
        (["cuda", None, False], "cpu:gloo,cuda:nccl"),
        (["cuda", "amd.com", True], "cpu:gloo,cuda:flagcx"),
        (["cuda", "amd.com", False], "gloo"),
        (["cpu", None, False], "gloo"),
    ],
)
def test_a_gpu_rank_takes_the_best_backend_that_the_other_has_too(other, backend, script, monkeypatch, recwarn):
    monkeypatch.syspath_prepend(script("", "flagcx.py").parent)
    monkeypatch.setenv("FLEXOR_VENDOR", "nvidia.com")
    (store := dist.HashStore()).append("offers", json.dumps(other) + "\n")
    store.add("heard", 1)
    assert across_vendors(torch.device("cuda"), store, 2) == backend
    assert bool(sys.modules.pop("flagcx", None)) == ("flagcx" in backend) and len(recwarn) == (backend == "gloo")
