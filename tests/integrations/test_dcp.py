"""`flexor.dcp` under PyTorch's own `save`, `async_save` and `load`."""

import os
import pickle
import random
import signal
import subprocess
import sys

import flexor
import harness
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoint.stored import file_of, steps_in
from flexor.dcp import Reader, Writer
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from torch.testing import assert_close

from . import sharded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture
def path(tmp_path, keeper):
    return tmp_path / "saved"


def filled(value):
    return {"model": {"weight": torch.full((3, 2), float(value))}, "step": value}


def loaded(reader):
    dcp.load(state := filled(-1), storage_reader=reader)
    return state


def test_fsdp2_goes_from_three_ranks_to_two_past_a_damaged_checkpoint_and_exports(tmp_path):
    path = tmp_path / "saved"
    result = tmp_path / "result.pt"

    def launch(size, last):
        run = harness.flexor("run", f"--nproc-per-node={size}", sharded.__file__, path, last, result)
        assert run.returncode == 0, run.stderr
        return {**torch.load(result), "log": run.stderr}

    assert launch(3, last=3)["resumed"] is None
    assert steps_in(path) == [1, 2, 3] and harness.flexor("checkpoint", "verify", path).returncode == 0
    part = file_of(path, 3, "part-00001.safetensors")
    part.write_bytes(part.read_bytes()[:-1] + b"!")
    second = launch(2, last=6)

    assert second["resumed"] == 2 and "skipping the checkpoint of step 3" in second["log"]
    undisturbed = sharded.App()
    for step in range(1, 7):
        undisturbed.train(step)
    assert_close(second["weights"], dict(undisturbed.model.state_dict()))

    assert harness.flexor("checkpoint", "export", path, tmp_path / "out", "--key=app/model").returncode == 0
    assert_close(load_file(tmp_path / "out" / "model.safetensors"), second["weights"], rtol=0, atol=0)


def test_a_job_resumes_from_memory_after_a_resize_and_the_loss_of_a_pod(local, script, trail):
    source = """
        import time, flexor, torch, trail
        import torch.distributed.checkpoint as dcp

        flexor.init()
        state = {"weight": torch.zeros(1 << 16)}
        optimizer = torch.optim.SGD([state["weight"]], lr=1)
        if (reader := flexor.dcp.Reader()).step is not None:
            dcp.load(state, storage_reader=reader)
        for step in range((reader.step or 0) + 1, 10_000):
            state["weight"].grad = torch.full((1 << 16,), -1.0)
            optimizer.step()
            trail.record("step", step=step, weights=state["weight"].unique().tolist())
            dcp.async_save(state, storage_writer=flexor.dcp.Writer(step=step)).result()
            time.sleep(0.05)
    """
    spec = {"checkpoint": {"path": str(trail.folder / "saved")}}
    env = [{"name": "PYTHONPATH", "value": str(harness.SCRIPTS)}]
    job = local(harness.manifest(["python", script(source)], replicas=2, spec=spec, env=env))
    trail.steps_pass(first := trail.round(2), 3)
    job.scale(3)
    trail.steps_pass(second := trail.round(3, after=first), 5)
    os.kill(job.pods[second[0]["pod"]], signal.SIGKILL)
    trail.steps_pass(third := trail.round(3, after=second), 1)

    harness.wait_for(lambda: harness.reasons(job.status) == ["PodLost"], "the incident")
    for before, after, most_redone in ((first, second, 1), (second, third, 2)):
        reached = max(each["step"] for each in trail.events("step", round=before[0]["round"]))
        assert reached - most_redone < after[0]["step"] <= reached + 1
    assert all(each["weights"] == [each["step"]] for each in trail.events("step"))


def test_a_reader_says_at_which_step_to_resume_and_can_go_back(path):
    early = Reader(path)
    assert early.step is None
    with pytest.raises(dcp.CheckpointException, match="has no checkpoint: load only when"):
        loaded(early)

    for step in (0, 7):
        dcp.save(filled(step), storage_writer=(writer := Writer(path, step=step, persist=True)))
        writer.wait()
    assert Reader(path).step == 7
    assert (loaded(early)["step"], early.step) == (7, 7)
    assert_close(loaded(Reader(path, step=0)), filled(0))
    with pytest.raises(flexor.CheckpointError, match="no checkpoint of step 3"):
        Reader(path, step=3)


def test_damage_that_only_loading_meets_corrects_the_readers_step(path, keeper):
    def state(step):
        return {"early": torch.zeros(1), "weight": torch.full((5 << 20,), float(step)), "step": step}

    store = keeper.open(path)
    for step in (1, 2):
        dcp.save(state(step), storage_writer=Writer(store, step=step, persist=True))
        store.wait()
    keeper.lose_memory()
    with file_of(path, 2).open("r+b") as part:
        part.seek(10 << 20)
        part.write(b"!")

    reader = Reader(keeper.open(path))
    assert reader.step == 2
    dcp.load(found := state(-1), storage_reader=reader)
    assert reader.step == 1
    assert_close(found, state(1))


def test_writers_and_readers_of_one_path_share_a_checkpointer(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(path))
    assert Writer(path, step=1).store is Writer("saved/", step=2).store is Reader().store


@pytest.mark.parametrize("own_stager", [False, True])
def test_async_save_keeps_the_state_as_it_was_at_the_call(path, own_stager):
    stager = DefaultStager(StagingOptions(False, False, False, False)) if own_stager else None
    state = filled(1)
    future = dcp.async_save(state, storage_writer=Writer(path, step=1), async_stager=stager)
    state["model"]["weight"].zero_()
    future.result()
    assert_close(loaded(Reader(path)), filled(1))


def test_a_writer_in_another_process_ends_a_staged_save_and_refuses_any_other(path):
    writer = Writer(path, step=1)
    staged = writer.stage(filled(1))
    copy = pickle.loads(pickle.dumps(writer))
    dcp.save(staged, storage_writer=copy)
    with pytest.raises(dcp.CheckpointException, match="in the worker's own process"):
        dcp.save(filled(2), storage_writer=copy)
    assert_close(loaded(Reader(path)), filled(1))


def test_nested_state_comes_back_as_from_pytorchs_own_storage(path, tmp_path):
    def state(seed):
        tensor = torch.tensor([seed, 2 * seed])
        return {
            "a/b@c%2F.d": {"tied": tensor, "again": tensor, 3: tensor.bfloat16(), "empty": torch.zeros(0, 2)},
            "groups": [{"lr": seed / 2, "betas": (seed, 1), "names": ["x"] * seed}, {"lr": None}],
            "layers": [tensor + place for place in range(11)],
            "pair": (tensor - 1, "text" * seed),
            "keys": {"keys": seed, "of": "list"},
            "python": random.Random(seed).getstate(),
        }

    dcp.save(state(1), storage_writer=Writer(path, step=1))
    dcp.save(state(1), checkpoint_id=tmp_path / "pytorch")
    dcp.load(ours := state(2), storage_reader=Reader(path))
    dcp.load(theirs := state(2), checkpoint_id=tmp_path / "pytorch")
    assert repr(ours) == repr(theirs) == repr(state(1))
    names = dcp.FileSystemReader(tmp_path / "pytorch").read_metadata().planner_data
    assert Reader(path).read_metadata().planner_data == names


def test_part_of_a_checkpoint_loads_and_what_it_lacks_is_named(path):
    dcp.save({"app": {**filled(1), "other": torch.ones(2)}}, storage_writer=Writer(path, step=1))
    dcp.load(state := {"app": {"step": 0}}, storage_reader=Reader(path))
    assert state == {"app": {"step": 1}}
    assert_close(
        _load_state_dict_from_keys("app.model", storage_reader=Reader(path))["app"]["model"], filled(1)["model"]
    )

    state = {"app": {"other": torch.zeros(2), "new": torch.zeros(1)}}
    with pytest.raises(dcp.CheckpointException, match=r"Missing key .* app\.new"):
        dcp.load(state, storage_reader=Reader(path))
    dcp.load(state, storage_reader=Reader(path), planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert state["app"]["other"].tolist() == [1, 1]


def test_a_checkpointer_and_dcp_load_each_others_models(path, keeper):
    store = keeper.open(path)
    (first, second, third) = (nn.Linear(2, 2) for _ in range(3))
    dcp.save({"model": first, "epoch": 4}, storage_writer=Writer(store, step=1))
    assert store.load(state := {"model": second, "epoch": 0}) == 1 and state["epoch"] == 4
    store.save(2, {"model": second})
    dcp.load({"model": third}, storage_reader=Reader(store))
    assert_close(third.state_dict(), first.state_dict())


def test_weights_with_a_nan_do_not_displace_the_last_snapshot(path):
    dcp.save({**filled(1), "best_loss": torch.tensor(torch.nan)}, storage_writer=Writer(path, step=1))
    dcp.save(filled(torch.nan), storage_writer=Writer(path, step=2))
    dcp.save({"app": {"model": {"bias": torch.full((2,), torch.nan)}}}, storage_writer=Writer(path, step=3))
    assert Reader(path).step == 1


class Casting(dcp.DefaultSavePlanner):
    def transform_object(self, write_item, object):
        return object.half()


class Committing(dcp.DefaultLoadPlanner):
    def commit_tensor(self, read_item, tensor):
        tensor.neg_()


def test_what_would_be_ignored_or_pickled_is_refused(path):
    writer = Writer(path, step=1)
    dcp.save(filled(1), storage_writer=writer)
    with pytest.raises(dcp.CheckpointException, match="cannot follow a Casting"):
        dcp.save(filled(1), storage_writer=writer, planner=Casting())
    with pytest.raises(dcp.CheckpointException, match="cannot hand them to a Committing"):
        dcp.load(filled(1), storage_reader=Reader(path), planner=Committing())
    with pytest.raises(flexor.CheckpointError, match="keeps all steps in"):
        dcp.save(filled(1), storage_writer=writer, checkpoint_id=path / "step-1")
    with pytest.raises(dcp.CheckpointException, match="cannot save thing, which holds a Random"):
        dcp.save({"thing": random.Random()}, storage_writer=writer)
    with pytest.raises(dcp.CheckpointException, match=r"cannot save app\.model, a Linear that DCP would pickle"):
        dcp.save({"app": {"model": nn.Linear(1, 1)}}, storage_writer=writer)


def test_importing_flexor_imports_neither_pytorch_nor_transformers():
    code = "import flexor, sys; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
