"""What a script does to `state`, to other models and to its settings, and a restart after that."""

import contextlib
import copy

import flexor
import pytest
import torch
from flexor.loop._unsaved import OptimizerGuard
from torch import nn

from .toy import Crash, Toy

pytestmark = pytest.mark.usefixtures("keeper")


def test_containers_that_training_changes_stay_the_scripts_own_and_its_settings_are_untouched(tmp_path, restart):
    def script(limit, crash):
        seen = []
        inner = []
        settings = {"limit": limit}
        state = {"seen": seen, "outer": {"inner": inner}, "settings": settings}
        toy = Toy(steps=5, state=state, checkpoint=tmp_path, snapshot_every=1)
        toy.train(crash, after_step=lambda index: (seen.append(index), inner.append(index)))
        return seen, inner, settings, state

    for crash in (2, 3):
        with pytest.raises(Crash):
            script(1, crash)
        restart()
    seen, inner, settings, state = script(2, None)
    assert seen == inner == [0, 1, 2, 3, 4] and state["seen"] is seen and settings == {"limit": 2}


def test_tensors_that_join_the_state_in_training_come_back_after_each_restart(tmp_path, restart):
    def script(crash):
        state = {}
        toy = Toy(steps=5, state=state, checkpoint=tmp_path, snapshot_every=1)
        toy.train(crash, after_step=lambda index: index or state.update(best=copy.deepcopy(toy.model.state_dict())))
        return state

    for crash in (2, 3):
        with pytest.raises(Crash):
            script(crash)
        restart()
    resumed = script(None)
    restart()
    (first := Toy(steps=1, checkpoint=tmp_path / "first")).train()
    torch.testing.assert_close(dict(resumed["best"]), dict(first.model.state_dict()), rtol=0, atol=0)


def test_a_module_that_joins_the_state_in_training_is_refused(tmp_path):
    state = {}
    toy = Toy(state=state, checkpoint=tmp_path, snapshot_every=1)
    with pytest.raises(RuntimeError, match="got the entry 'average' during training"):
        toy.train(after_step=lambda _: state.update(average=copy.deepcopy(toy.model)))


@pytest.mark.parametrize(
    ("saved", "size", "is_refused"), [("", 1, True), ("plain", 1, False), ("plain", 2, True), ("per rank", 2, False)]
)
def test_a_second_model_that_would_be_lost_or_train_alone_is_refused(saved, size, is_refused):
    critic = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(critic.parameters())
    critic(torch.ones(2)).backward()
    both = {"critic": critic, "second": optimizer}
    state = {"": {}, "plain": both, "per rank": {"own": flexor.PerRank(both)}}[saved]
    guard = OptimizerGuard([], lambda: state, size)
    guard(optimizer)
    guard.step = 1
    with pytest.raises(RuntimeError, match="ModuleDict") if is_refused else contextlib.nullcontext():
        guard(optimizer)


def test_a_finished_run_is_not_the_result_of_one_with_another_rate(tmp_path, restart, caplog):
    def script(rate, steps):
        restart()
        model = nn.Linear(2, 1)
        return Toy(model, optimizer=torch.optim.SGD(model.parameters(), rate), steps=steps, checkpoint=tmp_path).train()

    script(0.1, 3)
    assert script(0.1, 3) == []
    with pytest.raises(ValueError, match=r"learning rate of 0\.1 has finished .* with 0\.01"):
        script(0.01, 3)
    assert script(0.01, 4) == [3] and "began at 0.1, and not with 0.01" in caplog.text


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_an_optimizer_that_takes_the_loops_place_is_refused_at_every_start(tmp_path, restart, kind):
    for _ in range(2):
        restart()
        toy = Toy(steps=6, checkpoint=tmp_path, snapshot_every=1)
        with pytest.raises(RuntimeError, match="in place of the loop's"):
            for step in toy.loop:
                if step.index == 2:
                    toy.optimizer = kind(toy.model.parameters())
                toy.take(step)


def test_no_restart_gets_past_the_making_of_a_second_optimizer_that_is_refused(tmp_path, restart):
    for _ in range(2):
        restart()
        toy = Toy(steps=6, checkpoint=tmp_path, snapshot_every=1)
        others = []
        with pytest.raises(RuntimeError, match="would lose its state"):
            for step in toy.loop:
                toy.take(step)
                others += [torch.optim.AdamW(toy.model.parameters())] * (step.index == 2)
                for each in others:
                    each.step()


def test_an_optimizer_that_is_made_anew_in_each_step_does_not_stop_snapshots(tmp_path, restart):
    toy = Toy(steps=9, checkpoint=tmp_path, snapshot_every=1)
    kept = {}

    def adapt(_):
        kept["inner"] = torch.optim.AdamW(toy.model.parameters())
        kept["inner"].step()

    with pytest.raises(Crash):
        toy.train(crash=6, after_step=adapt)
    restart()
    assert Toy(steps=9, checkpoint=tmp_path).loop.finished_steps >= 5
