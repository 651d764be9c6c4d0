"""Each kind of parallelism comes through a fault with the weights of one undisturbed process on the CPU."""

import json
from collections.abc import Callable
from typing import Any

import pytest
import torch
from harness import Trail, manifest, reasons
from harness.processes import LocalJob
from torch.testing import assert_close

from .jobs import IS_ON_GLOO, SCRIPTS, assert_ran_on_the_backend, lose_a_pod_for_good
from .scripts import divided

STRATEGIES = {
    "ddp": ("gpt", {}),
    "fsdp2": ("gpt", {"sharding": "fsdp"}),
    "tensor": ("gpt", {"mesh": {"tensor": 2}}),
    "pipeline": ("gpt", {"mesh": {"pipeline": 2}, "layerSplit": [2, 2]}),
    "expert": ("mixtral", {"mesh": {"expert": 2}}),
    "moe_layer": ("routed", {"mesh": {"expert": 2}}),
}
#: Only in 16 bits do the experts run on our kernels.
IN_BF16 = {
    "swiglu": ("swiglu", {"mesh": {"expert": 2}, "precision": "bf16"}),
    "clamped": ("clamped", {"mesh": {"expert": 2}, "precision": "bf16", "sharding": "fsdp"}),
}


@pytest.fixture
def start(local, trail):
    def start(name, fault, replicas=1, pool=None, options=None, **spec):
        kind, strategy = (STRATEGIES | IN_BF16)[name]
        command = ["python", SCRIPTS / "divided.py", kind, json.dumps(strategy), fault, json.dumps(options or {})]
        spec["checkpoint"] = {"path": str(trail.folder / "saved")}
        return local(manifest(command, replicas=replicas, pool=pool or {"processesPerPod": 2}, spec=spec))

    return start


def undisturbed(kind: str, **options: Any) -> dict[str, Any]:
    model = divided.build(kind)
    with pytest.warns(UserWarning, match="nowhere to save"):
        return divided.train(
            model, divided.models.make_optimizer(model.parameters()), torch.nn.utils.clip_grad_norm_, **options
        )


def assert_trained_as_one_process_does(job, trail, name, **options):
    expected = undisturbed(STRATEGIES[name][0], **options)

    assert job.code() == 0 and len(trail.events("fault")) == 1
    assert_ran_on_the_backend(trail)
    ranks = [torch.load(trail.folder / f"{each['rank']}.pt") for each in trail.events("done")]
    assert {name for rank in ranks for name in rank["weights"]} == expected["weights"].keys()
    # The last workers may be of a later round, in which a replacement has joined.
    after_the_fault = [each["step"] for each in trail.events("forward") if each["round"] > trail.wait("fault")["round"]]
    assert 0 < min(after_the_fault) <= divided.FAULT_STEP, "it resumes from a snapshot"
    for rank in ranks:
        assert rank["losses"] == pytest.approx({step: expected["losses"][step] for step in rank["losses"]}, rel=1e-5)
        assert_close(rank["weights"], {name: expected["weights"][name] for name in rank["weights"]}, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_rank_is_killed_in_the_middle_of_a_step(start, trail, name):
    job = start(name, "die")
    assert_trained_as_one_process_does(job, trail, name)
    [incident] = job.status["incidents"]
    assert incident["reason"] == "WorkerFailed" and "rank 1 was killed" in incident["message"]


def test_a_pipeline_may_begin_with_a_step_of_one_micro_batch(start, trail):
    """So it does after a restart at an epoch's short last step."""
    options = {"micro_batch": divided.models.BATCHES["global_batch"]}
    job = start("pipeline", "die", options=options)
    assert_trained_as_one_process_does(job, trail, "pipeline", **options)


@pytest.mark.parametrize("name", IN_BF16)
def test_a_divided_moe_layer_comes_through_a_kill_in_bf16(
    start: Callable[..., LocalJob], trail: Trail, name: str
) -> None:
    """Each parameter's change is compared, since a few steps move it too little for a tolerance on its value."""
    job = start(name, "die")
    kind = IN_BF16[name][0]
    initial = divided.build(kind).state_dict()
    expected = undisturbed(kind)

    assert job.code() == 0 and reasons(job.status) == ["WorkerFailed"] and len(trail.events("fault")) == 1
    assert_ran_on_the_backend(trail)
    path = "torch" if IS_ON_GLOO else "hopper" if torch.cuda.get_device_capability() == (9, 0) else "cuda"
    assert [(each["held"], each["paths"]) for each in trail.events("experts")] == [(2, [path, path])] * 2
    for rank in (torch.load(trail.folder / f"{index}.pt") for index in range(2)):
        assert rank["losses"] == pytest.approx({step: expected["losses"][step] for step in rank["losses"]}, rel=1e-2)
        for key, weight in expected["weights"].items():
            assert (rank["weights"][key] - weight).norm() <= 0.05 * (weight - initial[key]).norm(), key


def test_shards_of_three_pods_go_on_in_two(start, trail):
    job = start("fsdp2", "doze", replicas=3, pool={"minReplicas": 2}, maxRestarts=0)
    lose_a_pod_for_good(job, trail.wait("fault")["pod"])
    assert_trained_as_one_process_does(job, trail, "fsdp2")
    assert reasons(job.status) == ["PodLost"] and trail.events("forward", size=2)


def test_a_stage_that_spins_in_a_receive_does_not_hide_a_hang(start, trail):
    job = start("pipeline", "doze", hangTimeout="3s")
    assert_trained_as_one_process_does(job, trail, "pipeline")
    [incident] = job.status["incidents"]
    assert incident["reason"] == "WorkerHung" and " in doze" in incident["message"]
    # Gloo keeps no record of a batch of receives, and does not spin in one.
    assert IS_ON_GLOO or "the others wait for rank 1" in incident["message"]


def test_a_trainer_is_killed_with_its_gradients_computed(local, trail, tmp_path):
    from integrations import trainers

    spec = {"checkpoint": {"path": str(trail.folder / "saved")}}
    job = local(manifest(["python", SCRIPTS / "hugging.py"], replicas=2, spec=spec))
    plain = trainers.make(
        tmp_path, per_device_train_batch_size=trainers.GLOBAL_BATCH, train_sampling_strategy="sequential"
    )
    plain.train()

    assert job.code() == 0 and reasons(job.status) == ["WorkerFailed"] and trail.events("fault")
    assert_ran_on_the_backend(trail)
    assert 0 < trail.events("resumed")[-1]["step"] <= 4
    disturbed = torch.load(trail.folder / "outcome.pt", map_location="cpu")
    assert_close(disturbed, trainers.outcome(plain), rtol=1e-4, atol=1e-5)
