"""Modules that a script puts into evaluation mode while it trains."""

import pytest
import torch
from torch import nn

from .toy import Crash, Toy

pytestmark = pytest.mark.usefixtures("keeper")


def toy_in(folder, steps=6):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)), nn.Linear(8, 1))
    return Toy(model, dataset=torch.rand(12, 2), steps=steps, checkpoint=folder, snapshot_every=1)


@pytest.mark.parametrize("was_training", [True, False])
def test_a_restart_keeps_a_mode_that_training_has_changed(tmp_path, restart, was_training):
    def script(name, crash=None):
        restart()
        toy = toy_in(tmp_path / name)
        toy.model[0].train(was_training)
        toy.train(crash, after_step=lambda index: index == 1 and toy.model[0].train(not was_training))
        return toy.model.state_dict()

    with pytest.raises(Crash):
        script("disturbed", crash=4)
    torch.testing.assert_close(script("disturbed"), script("calm"), rtol=0, atol=0)


def test_an_evaluation_in_the_last_step_does_not_reach_a_run_that_trains_on(tmp_path, restart):
    first = toy_in(tmp_path, steps=3)
    first.train(after_step=lambda index: [first.model[1].eval(), index == 2 and first.model.eval()])
    restart()
    longer = toy_in(tmp_path)
    assert longer.train() == [3, 4, 5]
    assert [each.training for each in longer.model] == [True, False]
