"""A running average of the weights is saved or refused, and no other copy of them is taken for one."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from .toy import Crash, Toy

pytestmark = pytest.mark.usefixtures("keeper")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def toy_in(folder, steps=40, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 8)).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return Toy(model, optimizer=optimizer, steps=steps, checkpoint=folder, snapshot_every=1, **options)


def of_pytorch(model, **options):
    average = AveragedModel(model, **options)
    return average, lambda _: average.update_parameters(model)


def of_tensors(model, is_due=lambda index: True, dtype=torch.float32, weight=0.001):
    tensors = [each.detach().to(dtype, copy=True) for each in model.parameters()]

    def update(index):
        if is_due(index):
            for mine, theirs in zip(tensors, model.parameters(), strict=True):
                mine.data.lerp_(theirs.data.to(dtype), weight)

    return tensors, update


def rebound(model, is_due=lambda index: True):
    tensors = {name: each.detach().clone() for name, each in model.named_parameters()}

    def update(index):
        for name, each in model.named_parameters() if is_due(index) else ():
            tensors[name] = 0.99 * tensors[name] + 0.01 * each.detach()

    return tensors, update


AVERAGES = {
    "new tensors each time": rebound,
    "new tensors every tenth step": lambda model: rebound(model, lambda index: index % 10 == 0),
    "equal weights": of_pytorch,
    "exponential": lambda model: of_pytorch(model, multi_avg_fn=get_ema_multi_avg_fn(0.999)),
    "bare tensors": of_tensors,
    "in half precision": lambda model: of_tensors(model, dtype=torch.bfloat16, weight=0.1),
    "every tenth step": lambda model: of_tensors(model, lambda index: index % 10 == 0),
    "from a late step": lambda model: of_tensors(model, lambda index: index > 45),
}


@pytest.mark.parametrize("kind", AVERAGES)
def test_an_average_that_is_left_out_of_the_state_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("flexor.runtime.weight_averages._SEARCH_EVERY", 40)
    toy = toy_in(tmp_path, steps=50)
    _, update = AVERAGES[kind](toy.model)
    with pytest.raises(RuntimeError, match=r"running average of the weights .* `state="):
        toy.train(after_step=update)


@pytest.mark.parametrize("kind", ["exponential", "bare tensors", "new tensors each time"])
def test_an_average_in_the_state_is_the_same_after_a_restart(tmp_path, restart, kind):
    def script(folder, crash=None):
        restart()
        toy = toy_in(tmp_path / folder, steps=20, state=(state := {}))
        state["average"], update = AVERAGES[kind](toy.model)
        toy.train(crash, after_step=update)
        return state["average"].state_dict() if kind == "exponential" else state["average"]

    with pytest.raises(Crash):
        script("disturbed", crash=10)
    torch.testing.assert_close(script("disturbed"), script("calm"), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["teacher", "copy", "half copy", "late copy", "tuned copy", "freed"])
def test_other_copies_of_the_weights_are_left_alone(tmp_path, kind):
    toy = toy_in(tmp_path)
    other = copy.deepcopy(toy.model).to(torch.bfloat16 if kind == "half copy" else torch.float32)
    queue = [copy.deepcopy(toy.model.state_dict()) for _ in range(2)]
    if kind == "freed":
        other[2].weight.untyped_storage().resize_(0)

    def update(_):
        queue.append(copy.deepcopy(toy.model.state_dict()))
        late = queue.pop(0)
        if "copy" in kind:
            other.load_state_dict(late if kind == "late copy" else queue[-1])
        if kind == "tuned copy":
            loss = toy.loss_of(other, torch.rand(2, 2, device=DEVICE))
            other[2].weight.data -= 0.1 * torch.autograd.grad(loss, other[2].weight)[0]

    toy.train(after_step=update)
    assert toy.loop.finished_steps == 40
