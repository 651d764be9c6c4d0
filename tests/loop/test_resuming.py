import math
import threading
import time

import flexor
import pytest
import torch
from flexor.checkpoint.keeper import Slot
from harness import wait_for

from .comparing import distance, global_batches
from .toy import Toy

NOISY = {"noisy": True, "by_tokens": True, "branches": True, "steps": 8}
#: How each case is wrapped on 3 ranks, up to step 4, and then on 2.
CASES = {
    "plain": ("plain", "plain", {"workers": 1}),
    "fsdp": ("fsdp", "fsdp", {}),
    "zero to fsdp": ("ddp zero", "fsdp", {}),
    "exact": ("ddp", "plain", {"exact": True}),
    "exact fp16": ("plain", "ddp", {"exact": True, "fp16": True}),
}


def launched(folder):
    before = {}
    after = {}
    for name, (first, second, options) in CASES.items():
        case = {**NOISY, **options, "checkpoint": folder / name}
        before[name] = {**case, "style": first, "stop": 4}
        after[name] = {**case, "style": second}
        after[f"{name} undisturbed"] = {**case, "style": "plain", "checkpoint": None}
    before["pause"] = {"run": "pause", "checkpoint": folder / "pause"}
    return {3: before, 2: after}


@pytest.fixture(scope="module")
def runs(results):
    return results[3], results[2]


@pytest.mark.parametrize("name", CASES)
def test_a_run_resumed_at_another_size_ends_as_an_undisturbed_one(runs, name):
    before = runs[0][name]
    after = runs[1][name]
    undisturbed = runs[1][f"{name} undisturbed"]
    steps = global_batches(before) + global_batches(after)
    assert list(map(sorted, steps)) == list(map(sorted, global_batches(undisturbed)))
    for result in after:
        assert result["first"] == 4
        assert distance(result, undisturbed[0]) <= (0 if "exact" in name else 2e-6)
        assert result["scales"] == undisturbed[0]["scales"][4:]


def test_resuming_loads_no_sample_of_a_finished_step(runs):
    assert all(result["loaded"] == result["seen"] for result in runs[1]["exact"])


def test_all_ranks_save_and_pause_when_one_is_asked_to(runs):
    saves = [("save", 3, False), "flush", "pause", ("save", 5, False), ("save", 7, True)]
    assert [result["calls"] for result in runs[0]["pause"]] == [[("open", 0), *saves, "close"]] * 3


def test_raising_steps_continues_and_a_finished_run_takes_no_step(tmp_path, restart):
    assert Toy(checkpoint=tmp_path, steps=2).train() == [0, 1]
    assert Toy(checkpoint=tmp_path, steps=5).train() == [2, 3, 4]
    restart()
    finished = Toy(checkpoint=tmp_path, steps=5)
    whole = Toy(steps=5)
    assert (finished.train(), whole.train()) == ([], [0, 1, 2, 3, 4])
    assert finished.model.weight.equal(whole.model.weight)


def test_the_path_defaults_to_the_jobs(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(tmp_path))
    Toy(steps=2).train()
    assert Toy(checkpoint=tmp_path).loop.finished_steps == 2


def test_plain_values_come_back_in_the_users_own_dict(tmp_path):
    state = {"best": math.inf}
    toy = Toy(checkpoint=tmp_path, state=state)
    for step in toy.loop:
        state["best"] = min(state["best"], step.run(toy.loss_of))
    Toy(checkpoint=tmp_path, state=(resumed := {"best": math.inf}))
    assert resumed == state and state["best"] < math.inf


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"global_batch": 6}, "global_batch was 4 and is now 6"),
        ({"dataset": torch.ones(9, 2)}, "dataset_length was 10 and is now 9"),
        ({"shuffle": False}, "shuffle was True and is now False"),
        ({"micro_batch": 1, "exact": True}, "micro_batch was 2 and is now 1"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(tmp_path, change, message):
    Toy(checkpoint=tmp_path).train()
    with pytest.raises(ValueError, match=message):
        Toy(checkpoint=tmp_path, **change)


def test_a_new_micro_batch_continues_with_a_warning(tmp_path):
    Toy(checkpoint=tmp_path, steps=2).train()
    with pytest.warns(UserWarning, match="other random numbers"):
        assert Toy(checkpoint=tmp_path, micro_batch=1).train() == [2]


@pytest.fixture
def saves(monkeypatch):
    steps = []
    save = flexor.Checkpointer.save

    def record(self, step, state, persist=False):
        steps.append(step)
        save(self, step, state, persist)

    monkeypatch.setattr(flexor.Checkpointer, "save", record)
    return steps


def test_nothing_is_saved_from_a_non_finite_loss_until_a_finite_one(tmp_path, saves):
    toy = Toy(checkpoint=tmp_path, steps=6, snapshot_every=1)
    with pytest.warns(UserWarning, match="has a loss that is not finite"):
        for step in toy.loop:
            for batch in step.batches():
                step.backward(toy.loss_of(toy.model, batch) + (math.inf if step.index in (1, 2, 5) else 0))
    assert saves == [1, 4, 5, 6]


def test_a_step_that_is_broken_off_does_not_count(tmp_path, saves):
    toy = Toy(checkpoint=tmp_path, snapshot_every=1)
    for step in toy.loop:
        step.run(toy.loss_of)
        if step.index == 1:
            break
    assert saves == [1, 1]


def test_a_snapshot_that_would_have_to_wait_is_put_off(tmp_path, monkeypatch, saves):
    has_memory = threading.Event()
    monkeypatch.setattr(Slot, "populate", lambda _: has_memory.wait(60))
    toy = Toy(checkpoint=tmp_path, steps=6)
    for step in toy.loop:
        if step.index == 3:
            has_memory.set()
            wait_for(lambda: not toy.loop._session._store.is_busy(), "the memory")
        step.run(toy.loss_of)
        toy.optimizer.step()
    assert saves in ([4, 6], [4, 5, 6])


def test_a_snapshot_is_not_put_off_beyond_the_timeout(tmp_path, monkeypatch):
    has_memory = threading.Event()
    store = flexor.Checkpointer(tmp_path, timeout=100)
    monkeypatch.setattr(Slot, "populate", lambda _: has_memory.wait(60))
    store.load({"x": torch.ones(1)})
    assert store.is_busy()
    monkeypatch.setattr("time.monotonic", lambda now=time.monotonic: now() + 101)
    assert not store.is_busy()
    has_memory.set()
    store.close()
