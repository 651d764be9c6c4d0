"""A worker that runs many searches in one launch: `searching.py FOLDER`. It leaves its results there."""

import contextlib
import io
import os
import random
import sys
from pathlib import Path
from unittest import mock

import flexor
import numpy
import torch
import torch.distributed as dist
from flexor import strategy
from flexor.accelerate._grid import gather
from flexor.accelerate.search import choose
from flexor.accelerate.search._memory import budget
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

MIB = 1 << 20
DATA = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(8, width)
        self.down = nn.Linear(width, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, width=6, splits=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(4))
        if splits:
            self.flexor_architecture = {
                "layers": "blocks",
                "tensor": {"blocks.*.up": "columns", "blocks.*.down": "rows"},
            }

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def build(device="cpu", **options):
    torch.manual_seed(0)
    with torch.device(device):
        return Net(**options)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)


def mean_square(model, batch):
    return model(batch).square().mean()


def has_tensor_groups(model):
    weight = model.blocks[0].up.weight
    return isinstance(weight, DTensor) and "tensor" in weight.device_mesh.mesh_dim_names


def train(model, optimizer):
    for step in flexor.Loop(model, optimizer, DATA, global_batch=8, micro_batch=2, steps=2):
        step.run(mean_square)
        optimizer.step()
    return torch.cat([(it.full_tensor() if isinstance(it, DTensor) else it).flatten() for it in model.parameters()])


def search(file, make_model=build, loss_of=mean_square, make_optimizer=adamw):
    """Search, train with the winner, and train a new model with the winner's file."""
    batch = DATA[:2] if loss_of else None
    searched = train(
        *flexor.auto_accelerate(
            make_model(), make_optimizer, loss_of=loss_of, sample_batch=batch, save_strategy_to_file=file
        )
    )
    dist.barrier()
    loaded = train(*flexor.auto_accelerate(make_model(), make_optimizer, load_strategy=file))
    return {"searched": searched.detach(), "loaded": loaded.detach(), "document": strategy.fit(file).document}


def memory(size):
    return mock.patch("flexor.accelerate.search._memory.budget", return_value=size)


def tensor_wins(file):
    """In two pods of two, on a clock by which a micro-batch takes 1 s, or with tensor groups 0.25 s."""
    clock = mock.Mock(**{"perf_counter.return_value": 0.0})

    def loss_of(model, batch):
        clock.perf_counter.return_value += 0.25 if has_tensor_groups(model) else 1.0
        return mean_square(model, batch)

    pods = {"LOCAL_WORLD_SIZE": "2", "GROUP_RANK": str(dist.get_rank() // 2)}
    with mock.patch.dict(os.environ, pods), mock.patch("flexor.accelerate.search._dry_run.time", clock):
        return search(file, lambda: build(splits=True), loss_of)


class Hoard(torch.autograd.Function):
    """Keeps 200 MiB for the backward pass. They are never touched, so Linux would grant any number of them."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.empty(200 * MIB, dtype=torch.uint8))
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        assert ctx.saved_tensors
        return gradient


def one_rank_runs_out(file):
    """On rank 2 alone, the activations of two blocks fit and those of three do not."""
    refusals = []

    def hoard(_module, _inputs, output):
        try:
            return Hoard.apply(output) if dist.get_rank() == 2 else output
        except RuntimeError as error:
            refusals.append(str(error))
            raise

    def make_model():
        model = build()
        for block in model.blocks:
            block.up.register_forward_hook(hoard)
        return model

    with memory(512 * MIB):
        result = search(file, make_model)
    torch.empty(1024 * MIB, dtype=torch.uint8)  # The limit is gone.
    return {**result, "refusals": refusals}


def one_rank_fails_to_set_up(file):
    """Under the first form, rank 1 fails while the others are already in their first step."""
    calls = []

    def make_optimizer(parameters):
        calls.append(parameters[0].device.type)
        if dist.get_rank() == 1 and calls == ["meta", "cpu"]:
            raise KeyError("planted")
        return adamw(parameters)

    return search(file, make_optimizer=make_optimizer)


def on_meta(file):
    return search(file, lambda: build("meta"))


def by_estimate(file):
    return search(file, loss_of=None)


def by_estimate_in_little_memory(file):
    """The weights take 272 KiB."""
    with memory(640 << 10):
        return search(file, lambda: build("meta", width=1024), loss_of=None)


def unlike_devices(file):
    """Rank 1 measures an accelerator, and the others the host."""
    accelerator = mock.Mock(**{"mem_get_info.return_value": (1000, 1000)})
    with mock.patch("torch.get_device_module", return_value=accelerator):
        own = budget(torch.device("cuda" if dist.get_rank() == 1 else "cpu"))
    return {"budgets": gather(own)}


def nothing_fits(file):
    with memory(1 << 10):
        return search(file)


def broken_loss(file):
    return search(file, loss_of=lambda model, batch: model(batch).no_such_method())


def loss_of_the_original(file):
    model = build()
    return search(file, lambda: model, lambda _, batch: mean_square(model, batch))


def half_a_sample(file):
    return flexor.auto_accelerate(build(), adamw, loss_of=mean_square)


def untouched(file):
    """With dropout, running statistics, gradients, and an optimizer that takes the script's own model's parameters."""
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    mean_square(model, DATA).backward()
    batch = {"x": DATA[:2].clone()}
    steps = []
    seen = []

    def loss_of(model_copy, batch):
        if not seen and isinstance(model_copy, DistributedDataParallel):
            seen.append(model_copy.module[0].weight.detach().clone())
        return mean_square(model_copy, batch.pop("x").mul_(random.random() + numpy.random.rand())), 2

    def state():
        tensors = [*model.state_dict().values(), *(it.grad for it in model.parameters()), *batch.values()]
        generators = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1:3]
        groups = dist.group.WORLD.group_name, len(dist.distributed_c10d._world.pg_map)
        return repr(([each.tolist() for each in tensors], generators, groups, type(model), len(steps)))

    before = state()
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        document = choose(model, lambda _: adamw(model.parameters()), loss_of=loss_of, sample_batch=batch)
        after = state()
        adamw([nn.Parameter(torch.ones(1))]).step()
    return {
        "before": before,
        "after": after,
        "document": document,
        "steps": len(steps),
        "had_the_weights": seen[0].equal(model[0].weight),
    }


CASES = (
    *(tensor_wins, one_rank_runs_out, one_rank_fails_to_set_up, on_meta, by_estimate, by_estimate_in_little_memory),
    *(nothing_fits, broken_loss, loss_of_the_original, half_a_sample, untouched, unlike_devices),
)


def main(folder):
    mock.patch.multiple("flexor.accelerate.search._dry_run", MIN_STEPS=1, MAX_STEPS=2).start()
    world = flexor.init()
    results = {}
    for case in CASES:
        with contextlib.redirect_stderr(io.StringIO()) as log:
            try:
                result = case(Path(folder, f"{case.__name__}.yaml"))
            except (strategy.StrategyError, TypeError) as error:
                result = {"error": str(error)}
        results[case.__name__] = {**result, "log": log.getvalue()}
    torch.save(results, Path(folder, f"{world.rank}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
