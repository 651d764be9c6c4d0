"""A script that makes several Checkpointers and names no path."""

import contextlib

import flexor
import pytest
import torch
from flexor.checkpoint import rerun_guard

pytestmark = pytest.mark.usefixtures("keeper")


@pytest.fixture(autouse=True)
def _job(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXOR_CHECKPOINT_PATH", str(tmp_path))


def new_state():
    model = torch.nn.Linear(2, 1)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}


def train(state, path=None, steps=3, crash=None):
    with contextlib.closing(flexor.Checkpointer(path)) as store:
        taken = list(range((store.load(state) or 0) + 1, steps + 1))
        for step in taken:
            if step == crash:
                raise MemoryError
            store.save(step, state, persist=step == steps)
            store.wait()
    return taken


def test_a_second_fold_is_refused_the_first_ones_result_and_trains_with_a_path(tmp_path):
    outcomes = []
    for fold in ("first", "second", "second after a restart that skips the first"):
        if "restart" in fold:
            rerun_guard._finished.clear()
        try:
            outcomes.append(train(new_state()))
        except flexor.CheckpointError as error:
            outcomes.append("a path of its own" in str(error))
    assert outcomes == [[1, 2, 3], True, True]
    assert train(new_state(), tmp_path / "second") == [1, 2, 3]
    assert train(new_state(), tmp_path, steps=4) == [4]


def test_another_try_a_further_stage_and_an_evaluation_load_it():
    crashes = [3, None]
    while True:
        try:
            taken = train(state := new_state(), crash=crashes.pop(0))
            break
        except MemoryError:
            continue
    assert taken == [3]
    assert train(state, steps=4) == [4]
    assert train(new_state(), steps=4) == []


def test_folds_are_refused_also_when_the_whole_script_retries():
    outcomes = []
    with pytest.raises(flexor.CheckpointError, match="a path of its own"):
        for _attempt in range(3):
            for _fold in range(2):
                outcomes.append(train(new_state()))
    assert outcomes == [[1, 2, 3]]


def test_a_second_call_that_saves_nothing_is_refused_at_its_end():
    def fold(steps):
        state = new_state()
        with contextlib.closing(flexor.Checkpointer()) as store:
            taken = list(range((store.load(state) or 0) + 1, steps + 1))
            for step in taken:
                store.save(step, state, persist=step == steps)
            store.wait()
        return taken

    assert fold(steps=2) == [1, 2]
    assert fold(steps=3) == [3]
    with pytest.raises(flexor.CheckpointError, match="a path of its own"):
        fold(steps=3)
