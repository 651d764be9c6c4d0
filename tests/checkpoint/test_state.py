"""What a state may hold, and what is said when it does not fit."""

import collections
import copy
import math
import random
from pathlib import Path

import flexor
import numpy as np
import pytest
import torch
from flexor.checkpoint.part import DTYPE_NAMES
from torch import nn
from torch.optim import lr_scheduler as lrs


@pytest.fixture(params=["memory", "storage", "streamed"])
def carry(request, keeper, tmp_path):
    """Save one state and load it into another, by each of the ways that bytes can take."""

    def carry(saved, target):
        store = keeper.open(tmp_path, max_memory=0 if request.param == "streamed" else None)
        store.save(7, saved, persist=request.param == "storage")
        store.wait()
        if request.param != "memory":
            keeper.lose_memory()
        assert keeper.open(tmp_path).load(target) == 7
        return target

    return carry


@pytest.fixture
def store(keeper, tmp_path):
    return keeper.open(tmp_path)


def bits(tensor):
    return tensor.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8).tolist()


def test_tensors_of_every_dtype_and_stride_come_back_in_place_to_the_bit(carry):
    def tensors(seed):
        torch.manual_seed(seed)
        raw = {str(it): torch.randint(2, (3, 8 * it.itemsize), dtype=torch.uint8).view(it) for it in DTYPE_NAMES}
        views = {"transposed": torch.rand(4, 5).T, "strided": torch.rand(9)[::2], "scalar": torch.rand(())}
        odd = {"empty": torch.rand(0, 3), "conjugate": torch.rand(3, dtype=torch.cfloat).conj()}
        names = {name: torch.rand(2) for name in ("a/b", "a%2Fb", "@values", "__metadata__", "é\n", "", 3)}
        return {**raw, **views, **odd, **names}

    saved = tensors(1)
    target = tensors(2)
    loaded = carry(saved, dict(target))
    assert all(loaded[key] is target[key] and bits(target[key]) == bits(saved[key]) for key in saved)


def test_plain_values_come_back_with_their_types(carry):
    values = {
        "numbers": [1, 2**70, -0.5, math.inf, True, None, 1j],
        "text": ["é\0", b"\xff", Path("a/b")],
        "containers": ((1, (2,)), {1: "a", (2, 3): {"b"}}, collections.Counter("aab"), collections.deque([1], 3)),
        "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])],
        "numpy": [np.float32(1.5), np.arange(3), np.zeros((0, 2)), np.str_("")],
        "default": collections.defaultdict(list, a=[1]),
        "random": random.Random(1).getstate(),
        "like a container": {"keys": [1], "of": "dict"},
    }
    assert repr(carry(values, dict.fromkeys(values))) == repr(values)


def training(make_optimizer, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad = False
    optimizer = make_optimizer([{"params": model[:3].parameters()}, {"params": model[3].parameters(), "lr": 0.2}])
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
    return {"model": model, "optimizer": optimizer, "nested": [{"scheduler": scheduler}], "rng": torch.Generator()}


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.rand(8, 4, generator=state["rng"])).square().mean().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["nested"][0]["scheduler"].step()
    return state


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    "make_optimizer",
    [torch.optim.AdamW, torch.optim.Adafactor, lambda groups: torch.optim.SGD(groups, 0.1, momentum=0.9)],
    ids=["adamw", "adafactor", "sgd"],
)
def test_training_goes_on_as_if_it_had_never_stopped(carry, make_optimizer, steps):
    resumed = train(carry(train(training(make_optimizer, 1), steps), training(make_optimizer, 2)), 3)
    undisturbed = train(training(make_optimizer, 1), steps + 3)
    torch.testing.assert_close(resumed["model"].state_dict(), undisturbed["model"].state_dict(), rtol=0, atol=0)
    assert resumed["model"][2].weight is resumed["model"][0].weight


class MasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        self.state["calls"] = torch.tensor(1)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["master"] = parameter.detach().float() + 1e-4


class Lookahead(torch.optim.Optimizer):
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.slow = self.slower = torch.zeros(2)

    def state_dict(self):
        return {"fast": self.optimizer.state_dict(), "slow": self.slow, "slower": self.slower}

    def load_state_dict(self, state):
        self.slow = state["slow"]
        self.slower = state["slower"]


def test_an_optimizers_own_dtypes_and_a_wrappers_own_state_come_back(carry):
    def make():
        model = nn.Linear(2, 2).bfloat16()
        wrapper = Lookahead(torch.optim.SGD(model.parameters()))
        return {"model": model, "optimizer": MasterWeights(model.parameters()), "wrapper": wrapper}

    saved = make()
    saved["optimizer"].step()
    saved["wrapper"].slow = torch.ones(2)
    ours, theirs = (
        [it["optimizer"].state_dict()["state"], it["wrapper"].slow, it["wrapper"].slower]
        for it in (carry(saved, make()), saved)
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class RampThen(lrs.LRScheduler):
    """It inherits PyTorch's `state_dict`, which has the other scheduler itself."""

    def __init__(self, optimizer, later):
        self.later = later
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < 2:
            return [base * (self.last_epoch + 1) / 2 for base in self.base_lrs]
        self.later.step()
        return self.later.get_last_lr()


@pytest.mark.parametrize(
    "around",
    [
        lambda optimizer, inner: inner,
        lambda optimizer, inner: RampThen(optimizer, inner),
        lambda optimizer, inner: lrs.SequentialLR(optimizer, [lrs.LinearLR(optimizer), inner], [1]),
        lambda optimizer, inner: lrs.ChainedScheduler([inner, lrs.ExponentialLR(optimizer, 0.9)]),
    ],
    ids=["own", "own twice", "sequential", "chained"],
)
def test_a_scheduler_in_a_scheduler_is_filled_in_place(store, around):
    def make():
        optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1)
        scheduler = around(optimizer, RampThen(optimizer, lrs.CosineAnnealingLR(optimizer, 20)))
        return {"optimizer": optimizer, "scheduler": scheduler}

    def rates(state):
        for _ in range(6):
            state["optimizer"].step()
            state["scheduler"].step()
            yield state["optimizer"].param_groups[0]["lr"]

    list(rates(saved := make()))
    store.save(1, saved)
    store.load(loaded := make())
    assert list(rates(loaded)) == list(rates(saved))


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


Pair = collections.namedtuple("Pair", ["left", "right"])


def test_the_objects_in_an_objects_state_are_filled_in_place(carry):
    def make(seed):
        inner = training(torch.optim.AdamW, seed)
        child = Holder(own=flexor.PerRank(seed), pair=Pair(seed, torch.tensor(seed)), plain=Pair(seed, 0))
        child.parent = Holder(inner=inner, children=(child,), sums=collections.defaultdict(int, a=torch.tensor(seed)))
        return inner, child

    (saved, first) = make(1)
    (loaded, child) = make(2)
    parent = child.parent
    train(saved, 2)
    carry({"parent": first.parent}, {"parent": parent})
    assert parent.children == (child,) and child.parent is parent and parent.inner == loaded
    assert (child.own.value, child.pair.right, child.plain.left, parent.sums["a"], parent.sums["b"]) == (1, 1, 1, 1, 0)
    torch.testing.assert_close(*(train(it, 3)["model"].state_dict() for it in (loaded, saved)), rtol=0, atol=0)


def test_an_object_whose_whole_state_is_another_object_gets_that_one_back(store):
    class Outer(Holder):
        def state_dict(self):
            return self.inner

        def load_state_dict(self, state):
            self.inner = state

    store.save(1, {"x": Outer(inner=Holder(count=3))})
    store.load({"x": (outer := Outer(inner=(inner := Holder(count=0))))})
    assert outer.inner is inner and inner.count == 3


def test_an_object_that_only_the_checkpoint_has_is_not_replaced_by_a_dict(store):
    store.save(1, {"outer": Holder(later=Holder(count=3))})
    with pytest.raises(flexor.CheckpointError, match=r"outer/later \(an object there and none here"):
        store.load({"outer": Holder(later=None)})


def test_modules_that_take_their_shapes_from_data_take_them_from_the_checkpoint(carry):
    def make():
        return nn.Sequential(nn.LazyLinear(3), torch.ao.quantization.PerChannelMinMaxObserver())

    (saved := make())(torch.rand(2, 4))
    torch.testing.assert_close(carry({"model": saved}, {"model": make()})["model"].state_dict(), saved.state_dict())


def test_the_optimizer_of_a_lazy_module_resumes(keeper, tmp_path):
    def make():
        model = nn.LazyLinear(3)
        return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}

    store = keeper.open(tmp_path)
    store.load(saved := make())
    saved["model"](torch.rand(4)).sum().backward()
    saved["optimizer"].step()
    store.save(1, saved)
    keeper.open(tmp_path).load(loaded := make())
    torch.testing.assert_close(*(it["optimizer"].state_dict()["state"] for it in (loaded, saved)))


def test_a_compiled_model_and_its_plain_form_load_each_other(carry):
    plain = nn.Sequential(nn.Linear(2, 2))
    compiled = torch.compile(nn.Sequential(torch.compile(nn.Linear(2, 2), backend="eager")), backend="eager")
    carry({"model": compiled}, {"model": plain})
    assert all(map(torch.equal, plain.parameters(), compiled.parameters()))


def test_a_state_that_changes_its_shape_between_saves_is_followed(store):
    for step in range(6):
        store.save(step, {"buffer": torch.full((1 + step * 50_000,), step), "log": list(range(step * 20_000))})
    state = {"buffer": torch.zeros(250_001, dtype=torch.int64), "log": []}
    assert store.load(state) == 5 and state["buffer"].unique().tolist() == [5] and len(state["log"]) == 100_000


def test_a_snapshot_is_of_the_moment_of_the_save(store):
    store.save(1, state := {"x": torch.ones(1000), "list": [1]})
    state["x"].zero_()
    state["list"].append(2)
    assert store.load(state) == 1 and state["x"].sum() == 1000 and state["list"] == [1]


def test_with_nothing_to_resume_load_changes_nothing(store):
    assert store.load(state := {"x": torch.ones(1), "y": 2}) is None and state == {"x": 1, "y": 2}


def test_a_model_alone_loads_from_a_checkpoint_of_more(store):
    store.save(1, saved := train(training(torch.optim.AdamW, 1), 1))
    store.load({"model": (model := training(torch.optim.AdamW, 2)["model"])})
    assert torch.equal(model[3].weight, saved["model"][3].weight)


def test_plain_entries_that_training_added_beside_tensors_come_back(store):
    stats = {"mean": torch.ones(2), "best": 0.5, 3: {"a": [1]}, "log": [torch.ones(1), 2, 3]}
    store.save(1, {"stats": stats, "left out": 1})
    store.load(state := {"stats": {"mean": torch.zeros(2), "log": [torch.zeros(1)]}})
    torch.testing.assert_close(state, {"stats": stats})


def test_a_changed_model_names_the_keys_that_differ_and_is_left_as_it_was(store):
    store.save(1, {"model": nn.ModuleDict({"kept": nn.Linear(2, 2), "gone": nn.PReLU(), "grown": nn.PReLU(2)})})
    model = nn.ModuleDict({"kept": nn.Linear(2, 2), "new": nn.PReLU(), "grown": nn.PReLU(3)})
    before = copy.deepcopy(model.state_dict())
    message = r"lacks model/new.weight\. It also has model/gone.weight\. .*model/grown.weight \(\[2\] there, \[3\] here"
    with pytest.raises(flexor.CheckpointError, match=message):
        store.load({"model": model})
    torch.testing.assert_close(model.state_dict(), before)


def test_a_parameter_that_only_the_optimizer_has_is_saved_with_it(carry):
    def make(value):
        model = nn.Linear(1, 1)
        temperature = nn.Parameter(torch.tensor(value))
        return temperature, {"model": model, "optimizer": torch.optim.SGD([*model.parameters(), temperature])}

    temperature, state = make(1.0)
    carry(make(2.0)[1], state)
    assert temperature == 2


@pytest.mark.parametrize("max_memory", [None, 0])
@pytest.mark.parametrize("is_frozen_at_first", [False, True])
@pytest.mark.parametrize("poison", [math.nan, -math.inf])
def test_the_infinities_that_a_parameter_is_built_with_are_no_divergence(
    keeper, tmp_path, max_memory, is_frozen_at_first, poison
):
    def resumed(step):
        model = nn.Linear(2, 4).requires_grad_(not is_frozen_at_first)
        model.bias.data[3] = -math.inf
        store = keeper.open(tmp_path, max_memory=max_memory)
        assert store.load({"model": model}) == step
        return store, model

    store, model = resumed(None)
    store.save(1, {"model": model})
    store.save(2, {"model": model.requires_grad_(True)})
    store.wait()
    store, model = resumed(2)
    store.save(3, {"model": model})
    store.wait()
    store, model = resumed(3)
    model.bias.data[0] = poison
    store.save(4, {"model": model})
    resumed(3)


def test_an_infinity_that_comes_before_the_first_save_is_divergence(store):
    store.load(state := {"model": nn.Linear(2, 2)})
    state["model"].bias.data[0] = -math.inf
    store.save(1, state)
    assert store.load(state) is None


def test_a_masked_array_keeps_its_mask_and_what_is_under_it(store):
    store.save(1, {"x": np.ma.masked_array([1, 2], [False, True])})
    store.load(loaded := {"x": None})
    assert (loaded["x"].tolist(), loaded["x"].data.tolist()) == ([1, None], [1, 2])


@pytest.mark.parametrize(
    ("step", "state", "message"),
    [
        (1, {"args": {"hook": print}}, "cannot save args, .* no pickles"),
        (1, {"x": torch.ones(2).to_sparse()}, "cannot keep x .* dense"),
        (1, {"x": torch.ones(2, device="meta")}, "cannot keep x .* with data"),
        (1, {1: torch.ones(1), "1": torch.ones(1)}, "both called 1"),
        (1, nn.Linear(1, 1), "state must be a dict"),
        (-1, {}, "from 0 up"),
    ],
)
def test_what_cannot_be_saved_is_refused_and_the_last_snapshot_stays(store, step, state, message):
    store.save(0, {"x": 5})
    with pytest.raises((flexor.CheckpointError, TypeError, ValueError), match=message):
        store.save(step, state)
    assert store.load(loaded := {"x": 0}) == 0 and loaded == {"x": 5}


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        (None, {}, "nowhere to keep"),
        ("gs://bucket/x", {}, "a folder, or s3://"),
        ("a", {"keep": 0}, "keep must be"),
        ("a", {"persist_every": 0}, "persist_every must be"),
    ],
)
def test_a_bad_argument_is_named(keeper, path, options, message):
    with pytest.raises((flexor.CheckpointError, ValueError), match=message):
        keeper.open(path, **options)
