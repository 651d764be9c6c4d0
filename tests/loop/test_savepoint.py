"""What goes back when a step's batches begin again, and what refuses to."""

import copy

import pytest
import torch
from flexor.loop._savepoint import Savepoint
from flexor.runtime.rejoin import CannotRecoverError
from torch import nn


class Codebook(nn.Module):
    """It changes itself in each way that real modules do in their forward pass."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("codes", torch.ones(1024, 512))
        self.register_buffer("cache", torch.zeros(1), persistent=False)
        self.usage = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.calls = 0
        self.seen = []

    def forward(self, batch):
        self.codes.data.mul_(0.5)
        self.usage.data.add_(1)
        self.cache = torch.ones(len(self.cache) + 1)
        self.calls += 1
        self.seen.append(len(batch))
        self.latest = batch
        return self.norm(batch)


class Meter:
    def __init__(self, **fields):
        vars(self).update(fields)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_models_buffers_and_attributes_go_back():
    model = Codebook()
    before = copy.deepcopy(model)
    savepoint = Savepoint()
    savepoint.take(model, {}, {})
    for _ in range(2):
        model(torch.randn(4, 2))
        savepoint.roll_back()
        torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
        assert (model.calls, model.seen, model.cache.tolist(), hasattr(model, "latest")) == (0, [], [0], False)


def test_every_kind_of_entry_in_state_goes_back_in_place():
    history = {"losses": [1.0]}
    meter = Meter(count=1, total=torch.ones(()))
    wrapper = Meter(updates=1, model=nn.BatchNorm1d(2))
    generator = torch.Generator().manual_seed(0)
    state = {"tokens": 1, "history": history, "meter": meter, "nested": [wrapper, 1], "generator": generator}
    savepoint = Savepoint()
    savepoint.take(nn.Identity(), state, {})
    for _ in range(2):
        state["tokens"] += 1
        state["new"] = True
        state["nested"][1] += 1
        history["losses"].append(2.0)
        meter.count += 1
        meter.total += 1
        wrapper.updates += 1
        wrapper.model(torch.randn(4, 2))
        drawn = torch.rand(2, generator=generator)
        savepoint.roll_back()
        assert (state["tokens"], "new" in state, state["nested"][1], history) == (1, False, 1, {"losses": [1.0]})
        assert (meter.count, meter.total, wrapper.updates, wrapper.model.num_batches_tracked) == (1, 1, 1, 0)
        assert torch.equal(drawn, torch.rand(2, generator=torch.Generator().manual_seed(0)))
    assert state["history"] is history


def test_batches_that_have_changed_a_trained_parameter_cannot_be_run_again():
    model = nn.Embedding(4, 8, max_norm=0.1)
    savepoint = Savepoint()
    savepoint.take(model, {}, {})
    model(torch.arange(4))
    with pytest.raises(CannotRecoverError, match=r"changed model\.weight"):
        savepoint.roll_back()


def test_ranks_that_change_other_entries_of_state_differ_in_their_hash():
    def hash_after(**changes):
        state = {"best": 1.0, "tokens": 0}
        savepoint = Savepoint()
        savepoint.take(nn.Identity(), state, {})
        savepoint.take(nn.Identity(), state | changes, {})
        return savepoint.changes

    assert hash_after(tokens=1) == hash_after(tokens=2) != hash_after(tokens=1, best=0.5) != hash_after()
