"""A loop that ends early: by `stop`, by `break`, or because it has diverged."""

import itertools
import math

import flexor
import harness
import pytest
import torch
from checkpoint.stored import steps_in
from flexor.runtime.divergence import PATIENCE

from .toy import Toy

LEAVING = {
    "stop on one rank": ({"how": "stop", "ranks": [1]}, 3),
    "stop on one of many ranks": ({"how": "stop", "ranks": [2], "ring": 1}, 3),
    "break on one rank": ({"how": "break", "ranks": [0]}, 3),
    "break before the batches": ({"how": "break first", "ranks": [0, 1, 2]}, 2),
}


def launched(folder):
    return {3: {name: {"run": "leave", "checkpoint": folder / name, **case} for name, (case, _) in LEAVING.items()}}


@pytest.mark.parametrize("name", LEAVING)
def test_all_ranks_end_at_one_step_and_it_is_saved(results, name):
    _, steps = LEAVING[name]
    assert all(result["steps"] == (steps, steps) and result["is_same"] for result in results[3][name])


def by_stop(toy):
    for step in toy.loop:
        toy.take(step)
        if step.index == 2:
            toy.loop.stop()


def by_break(toy):
    for step in toy.loop:
        toy.take(step)
        if step.index == 2:
            break


def by_break_before_the_update(toy):
    for step in toy.loop:
        step.run(toy.loss_of)
        if step.index == 3:
            break
        toy.optimizer.step()


def by_return_through_a_progress_bar(toy):
    def bar(steps):
        try:
            for step in steps:  # noqa: UP028
                yield step
        finally:
            pass

    for index, step in enumerate(bar(toy.loop)):
        toy.take(step)
        if index == 2:
            return step.loss
    return None


@pytest.mark.usefixtures("keeper")
@pytest.mark.parametrize("end", [by_stop, by_break, by_break_before_the_update, by_return_through_a_progress_bar])
def test_an_early_end_is_stored_and_holds_for_the_rest_of_the_job(tmp_path, monkeypatch, restart, end):
    options = {"checkpoint": tmp_path, "steps": 6, "snapshot_every": 1 if end is by_break_before_the_update else 2}
    monkeypatch.setenv("FLEXOR_JOB_UID", "a job")
    end(first := Toy(**options))
    assert steps_in(tmp_path)[-1] == 3
    for _ in range(2):
        restart()
        assert (again := Toy(**options)).train() == []
        assert again.model.weight.equal(first.model.weight)
    restart()
    monkeypatch.setenv("FLEXOR_JOB_UID", "the next job")
    assert Toy(**options).train() == [3, 4, 5]


@pytest.mark.usefixtures("keeper")
def test_under_a_bare_launcher_a_stop_holds_through_restarts_and_not_for_the_next_launch(
    tmp_path, monkeypatch, restart
):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    by_stop(Toy(checkpoint=tmp_path, steps=4))
    for restarts, steps in (("1", []), ("0", [3])):
        restart()
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts)
        assert Toy(checkpoint=tmp_path, steps=4).train() == steps


@pytest.mark.usefixtures("keeper")
def test_an_exception_is_not_taken_for_a_break(tmp_path):
    toy = Toy(checkpoint=tmp_path, snapshot_every=1)
    with pytest.raises(ZeroDivisionError):
        for step in toy.loop:
            toy.take(step)
            print(1 / (1 - step.index))
    assert flexor.Checkpointer(tmp_path).peek().step == 1


def raising_after_two(steps):
    for index, step in enumerate(steps):
        print(1 / (2 - index))
        yield step


@pytest.mark.usefixtures("keeper")
@pytest.mark.parametrize(
    "wrap", [raising_after_two, lambda loop: itertools.islice(map(lambda it: [it][it.index // 2], loop), 3)]
)
def test_an_exception_in_what_wraps_the_loop_is_not_taken_for_its_end(tmp_path, monkeypatch, restart, wrap):
    monkeypatch.setenv("FLEXOR_JOB_UID", "a job")
    toy = Toy(checkpoint=tmp_path, snapshot_every=1)
    with pytest.raises((ZeroDivisionError, IndexError)):
        for step in wrap(toy.loop):
            toy.take(step)
    restart()
    assert Toy(checkpoint=tmp_path).train() == [2]


def test_an_end_that_the_loop_cannot_see_is_named_with_its_cure(tmp_path):
    (script := tmp_path / "script.py").write_text(f"""
import flexor, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
options = dict(global_batch=2, micro_batch=1, steps=9, snapshot_every=2, checkpoint={str(tmp_path / "saved")!r})
steps = enumerate(flexor.Loop(model, optimizer, torch.ones(2, 1), **options))
for index, step in steps:
    step.run(lambda model, batch: model(batch).sum())
    optimizer.step()
    if index == 2:
        break
""")
    log = harness.flexor("run", script).stderr
    assert "left its loop in step 2" in log and "`loop.stop()`" in log and "Error" not in log, log
    assert steps_in(tmp_path / "saved") == [2]


def test_the_end_waits_for_storage_however_long_it_fails(tmp_path, outage):
    toy = Toy(checkpoint=tmp_path / "saved", snapshot_every=9)
    outage(tmp_path / "saved")
    toy.train()
    assert steps_in(tmp_path / "saved") == [3]


def train(toy, bad, spoil=lambda loss: loss * math.nan):
    for step in toy.loop:
        for batch in step.batches():
            loss = toy.loss_of(toy.model, batch)
            step.backward(spoil(loss) if step.index in bad else loss)
        toy.optimizer.step()


def test_a_loss_that_spoils_the_parameters_fails_at_once_and_names_its_step():
    toy = Toy(steps=150)
    with pytest.raises(FloatingPointError, match="diverged at step 50"):
        train(toy, range(50, 150))
    assert toy.loop.finished_steps == 50


@pytest.mark.parametrize(("steps", "reached"), [(150, 50 + PATIENCE - 1), (54, 54)])
def test_a_loss_that_stays_nan_fails_though_its_steps_are_skipped(steps, reached):
    toy = Toy(steps=steps, on_divergence="skip")
    with pytest.raises(FloatingPointError, match="diverged at step 50"):
        train(toy, range(50, 150))
    assert toy.loop.finished_steps == reached


def nan_gradient(loss):
    return loss + (loss * 0).sqrt()


def test_a_last_step_that_spoils_the_parameters_fails_though_its_loss_is_finite():
    with pytest.raises(FloatingPointError, match="diverged at step 2: parameters are NaN"):
        train(Toy(), [2], nan_gradient)


@pytest.mark.parametrize("spoil", [nan_gradient, lambda loss: loss * math.nan])
def test_skipped_bad_batches_change_nothing(spoil):
    toy = Toy(steps=40, on_divergence="skip")
    expected = Toy(steps=40)
    train(toy, range(1, 40, 2), spoil)
    for step in expected.loop:
        step.run(expected.loss_of)
        if step.index % 2 == 0:
            expected.optimizer.step()
    assert toy.model.weight.equal(expected.model.weight)


def test_a_scalers_skipped_steps_are_no_divergence():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    toy = Toy(steps=40, scaler=scaler)
    for step in toy.loop:
        with torch.autocast("cpu", torch.float16):
            step.run(toy.loss_of)
        scaler.step(toy.optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0 ** (40 - PATIENCE) and toy.model.weight.isfinite().all()
