"""A worker that saves one model in every layout, and loads what each layout of an earlier launch saved into each."""

import json
import sys
from pathlib import Path

import flexor
import regrouping
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Model(nn.Module):
    """Its sizes divide by few numbers of ranks, and its largest tensor is large enough to be cut."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1001, 18)
        self.head = nn.Linear(18, 1001, bias=False)
        self.up = nn.Linear(18, 12)
        self.down = nn.Linear(12, 18)
        self.gain = nn.Parameter(torch.rand(1))
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.rand(18))

    def forward(self, tokens):
        return self.head(self.down(self.up(self.embedding(tokens) + self.shift).tanh())) * self.gain


def fsdp_over_tensor_parallel(model):
    parallelize_module(model, grid["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return fully_shard(model, mesh=grid["outer"])


world = flexor.init()
line = init_device_mesh("cpu", (world.size,))
LAYOUTS = {
    "plain": lambda model: model,
    "ddp": nn.parallel.DistributedDataParallel,
    "zero": nn.parallel.DistributedDataParallel,
    "fsdp": lambda model: fully_shard(model, mesh=line),
}
if world.size == 4:
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    LAYOUTS |= {"hsdp": lambda model: fully_shard(model, mesh=grid), "fsdp+tensor": fsdp_over_tensor_parallel}


def make(layout, seed):
    torch.manual_seed(seed)
    model = LAYOUTS[layout](Model().double())
    settings = {"lr": 0.01, "foreach": False}
    optimizer = (
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **settings)
        if layout == "zero"
        else torch.optim.AdamW(model.parameters(), **settings)
    )
    table = torch.rand(7, 5)
    if layout not in ("plain", "ddp"):
        placements = {"hsdp": [Shard(1), Shard(1)], "fsdp+tensor": [Replicate(), Shard(0)]}.get(layout, [Shard(1)])
        table = distribute_tensor(table, grid if len(placements) == 2 else line, placements)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    own = flexor.PerRank(f"{seed} of rank {world.rank}")
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "table": table, "own": own}


def train(state, steps):
    """Every rank takes the same batch, so that no layout changes the result."""
    for step in steps:
        tokens = torch.arange(step, 1001, 50)
        nn.functional.cross_entropy(state["model"](tokens), tokens.flip(0)).backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
    return state


def elements(state):
    tensors = [*state["model"].parameters(), *state["model"].buffers(), state["table"]]
    return torch.cat([(it.full_tensor() if isinstance(it, DTensor) else it).detach().flatten() for it in tensors])


folder = Path(sys.argv[1])
results = []
undisturbed = elements(train(make("plain", 0), range(4)))
for layout in LAYOUTS:
    store = flexor.Checkpointer(folder / f"{layout} on {world.size}")
    store.save(2, train(make(layout, 0), range(2)), persist=True)
    store.wait()
    store.close()
for path in sorted(folder.glob("* on *")):
    store = flexor.Checkpointer(path)
    for layout in LAYOUTS:
        step = store.load(state := make(layout, 1))
        error = (elements(train(state, range(step, 4))) - undisturbed).abs().max().item()
        dist.all_gather_object(owns := [None] * world.size, state["own"].value)
        results.append({"from": path.name, "into": f"{layout} on {world.size}", "error": error, "owns": owns})
    store.close()

REGROUPED = {
    "zero": {"optimizer_of": lambda groups: ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.05)},
    "fsdp": {"wrap": lambda model: fully_shard(model, mesh=line)},
    "zero in buckets": {
        "optimizer_of": lambda groups: ZeroRedundancyOptimizer(
            groups, torch.optim.AdamW, lr=0.05, parameters_as_bucket_view=True
        )
    },
}
# Each launch resumes where the last one ended, and each layout where the last layout did.
regrouped = []
for options in list(REGROUPED.values())[: 3 if world.size == 3 else 2]:
    store = flexor.Checkpointer(folder / "regrouped")
    step = store.load(state := regrouping.make(len(list(folder.glob("regrouped/step*"))), **options)) or 0
    store.save(step + 1, regrouping.train(state, regrouping.unfreeze, [step]), persist=True)
    store.wait()
    store.close()
    expected = regrouping.train(regrouping.make(0), regrouping.unfreeze, range(step + 1))
    regrouped.append([step, (regrouping.weights(state) - regrouping.weights(expected)).abs().max().item()])
if world.rank == 0:
    (folder / f"regrouped {world.size}.json").write_text(json.dumps(regrouped))
    (folder / f"{world.size}.json").write_text(json.dumps(results))
