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


def stage(steps, crash=None):
    """It ends with a save whether or not it has taken a step."""
    state = new_state()
    taken = []
    with contextlib.closing(flexor.Checkpointer()) as store:
        for step in range((loaded := store.load(state) or 0) + 1, steps + 1):
            if step == crash:
                raise MemoryError
            store.save(step, state, persist=True)
            store.wait()
            taken.append(step)
        store.save(max(steps, loaded), state, persist=True)
        store.wait()
    return taken


def test_a_second_call_that_gets_no_further_is_refused_at_its_end():
    assert stage(steps=2) == [1, 2]
    assert stage(steps=3) == [3]
    with pytest.raises(flexor.CheckpointError, match="a path of its own"):
        stage(steps=3)


def test_a_restart_between_two_calls_does_not_let_the_second_pass():
    outcomes = []
    for start in range(2):
        rerun_guard._finished.clear()
        try:
            outcomes.append(stage(steps=2))
            if start:
                outcomes.append(stage(steps=2))
        except flexor.CheckpointError:
            outcomes.append("refused")
    assert outcomes == [[1, 2], [], "refused"]


def test_two_finished_stages_pass_after_a_restart():
    taken = []
    for _start in range(2):
        rerun_guard._finished.clear()
        taken.append(stage(steps=2))
        taken.append(stage(steps=4))
    assert taken == [[1, 2], [3, 4], [], []]


def test_a_retry_resumes_when_the_load_is_in_the_line_of_the_for():
    for attempt in range(2):
        with contextlib.suppress(MemoryError):
            taken = stage(steps=3, crash=None if attempt else 3)
    assert taken == [3]
