"""Random nested states come back to the bit, and in place."""

import collections
import math
import random

import flexor
import numpy as np
import pytest
import torch
from flexor.checkpoint.part import DTYPE_NAMES
from torch import nn

NAMES = ["a", "b/c", "%2F", "@0", "@=1", "é", "", "state", "settings", "keys", "#0", 7, (1, 2), None]
Pair = collections.namedtuple("Pair", ["left", "right"])


class Holder:
    def __init__(self, content):
        self.content = content

    def state_dict(self):
        return {"content": self.content}

    def load_state_dict(self, state):
        self.content = state["content"]


class Maker:
    """`form` decides what a script builds, and `content` what it holds and what training does to it."""

    def __init__(self, form, content):
        self.form = random.Random(form)
        self.content = random.Random(content)
        self.tensors = []
        self.trainings = []

    def state(self):
        return {f"entry {index}": self.item(3) for index in range(self.form.randint(1, 4))}

    def item(self, depth):
        leaves = [self.tensor, self.tensor, self.tied, self.value, self.generator, self.training]
        if not depth or self.form.random() < 0.3:
            return self.form.choice(leaves)()
        items = [self.item(depth - 1) for _ in range(self.form.randint(0, 4))]
        named = dict(zip(self.form.sample(NAMES, len(items)), items, strict=True))
        containers = [items, tuple(items), named, collections.OrderedDict(named), Holder(named), Holder(Pair(items, 1))]
        return self.form.choice([*containers, flexor.PerRank(items)])

    def tensor(self):
        dtype = self.form.choice(list(DTYPE_NAMES))
        shape = [self.form.choice([0, 1, 2, 3, 5, 40]) for _ in range(self.form.randint(0, 3))]
        data = [self.content.randrange(2 if dtype == torch.bool else 256) for _ in range(8)]
        count = math.prod(shape) * dtype.itemsize
        tensor = (
            torch.tensor(data, dtype=torch.uint8).repeat(count // 8 + 1).view(dtype)[: math.prod(shape)].view(shape)
        )
        self.tensors.append(tensor.permute(self.form.sample(range(len(shape)), len(shape))))
        return self.tensors[-1]

    def tied(self):
        return self.form.choice(self.tensors) if self.tensors else None

    def value(self):
        number = self.content.random()
        plain = [number, -math.inf, 2**70, None, str(number), b"\0", {1, "a"}, [], {}, np.full(2, number), 1j]
        return self.content.choice([*plain, {"keys": [number], "of": "dict"}, (number, [plain[:5]])])

    def generator(self):
        return torch.Generator().manual_seed(self.content.getrandbits(32))

    def training(self):
        torch.manual_seed(self.content.getrandbits(32))
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        kind = self.form.choice([torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD])
        optimizer = kind([{"params": model[0].parameters()}, {"params": model[1].parameters()}])
        self.trainings.append((model, optimizer))
        return dict(self.form.sample([("model", model), ("optimizer", optimizer)], 2))

    def train(self):
        for model, optimizer in self.trainings * self.content.randint(0, 3):
            parameter = self.content.choice(list(model.parameters()))
            parameter.requires_grad_(self.content.random() < 0.5)
            groups = optimizer.param_groups
            if all(parameter is not it for group in groups for it in group["params"]):
                optimizer.add_param_group({"params": [parameter], "lr": self.content.random()})
            elif len(groups) > 1 and self.content.random() < 0.5:
                del groups[self.content.randrange(len(groups))]
            model(torch.rand(3, 2, requires_grad=True)).square().sum().backward()
            optimizer.step()

    def optimizers(self):
        """Each parameter's flag, group and state."""
        return [
            (
                it.requires_grad,
                [any(it is each for each in group["params"]) for group in optimizer.param_groups],
                described(optimizer.state.get(it, {})),
            )
            for model, optimizer in self.trainings
            for it in model.parameters()
        ]


def described(item):
    match item:
        case torch.Tensor():
            data = item.detach().clone(memory_format=torch.contiguous_format).as_strided((item.numel(),), (1,))
            return item.dtype, item.shape, data.view(torch.uint8).numpy().tobytes()
        case torch.Generator():
            return described(item.get_state())
        case torch.optim.Optimizer():
            return [{**group, "params": len(group["params"])} for group in item.param_groups]
        case nn.Module() | Holder():
            return type(item), described(item.state_dict())
        case flexor.PerRank():
            return "per rank", described(item.value)
        case dict():
            return type(item), [(name, described(child)) for name, child in item.items()]
        case list() | tuple():
            return type(item), [described(child) for child in item]
    return item if isinstance(item, set) else repr(item)


@pytest.mark.parametrize("way", ["memory", "streamed"])
def test_a_random_state_comes_back_to_the_bit_and_in_place(keeper, tmp_path, way):
    for seed in range(60) if way == "memory" else range(60, 70):
        saver = Maker(seed, f"saved {seed}")
        loader = Maker(seed, f"loaded {seed}")
        saved = saver.state()
        loaded = loader.state()
        store = keeper.open(tmp_path / str(seed), max_memory=0 if way == "streamed" else None)
        if seed % 2:
            store.load(saved)
        for step in (1, 2):
            saver.train()
            store.save(step, saved)
        store.wait()

        assert keeper.open(tmp_path / str(seed)).load(loaded) == 2, seed
        assert described(loaded) == described(saved), seed
        assert described(loader.tensors) == described(saver.tensors), seed
        assert loader.optimizers() == saver.optimizers(), seed
