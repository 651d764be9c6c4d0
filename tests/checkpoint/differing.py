"""A worker whose ranks differ in every way. Each launch resumes what the last one saved, and says what came of it."""

import json
import sys
from pathlib import Path

import flexor
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from flexor.checkpoint import replicas
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, init_device_mesh

world = flexor.init()
rank = world.rank
folder = Path(sys.argv[1])
launch = int(sys.argv[2])
replicas._WHOLE_BYTES = 64 << 10  # So that small tensors are sampled.
results = {}


class Sampler:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def __repr__(self):
        return repr(self.state)


class Owned(torch.optim.Optimizer):
    """Momentum SGD in which one rank updates each parameter, and sends it to the others."""

    def __init__(self, parameters, size):
        super().__init__(parameters, {})
        self.size = size

    @torch.no_grad()
    def step(self):
        for place, parameter in enumerate(self.param_groups[0]["params"]):
            state = self.state[parameter]
            if place % self.size == rank % self.size:
                parameter -= 0.02 * state.setdefault("speed", torch.zeros_like(parameter)).mul_(0.9).add_(parameter)
            if self.size > 1:
                dist.broadcast(parameter, place % self.size)


def noise(seed, size=1 << 16):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def norm(own):
    module = nn.BatchNorm1d(4)
    module.running_mean += own
    return module


def one_element(own):
    tensor = torch.ones(1 << 16)
    tensor[-300] += own
    return tensor


def replicated(own):
    return DTensor.from_local(noise(own), mesh, [Replicate()])


def shown(item):
    if isinstance(item, DTensor):
        item = item.to_local()
    if isinstance(item, nn.Module | torch.optim.Optimizer):
        item = item.state_dict()
    if isinstance(item, torch.Generator):
        item = item.get_state()
    if isinstance(item, set):
        item = sorted(item)
    if isinstance(item, dict):
        return {key: shown(child) for key, child in item.items()}
    return item.tolist() if isinstance(item, torch.Tensor) else repr(item)


mesh = init_device_mesh("cpu", (world.size,))
#: Each makes what differs with `own`. A state to be loaded is made with -1.
KINDS = {
    "weights": lambda own: nn.Parameter(noise(own + 1)),
    "one element": one_element,
    "order": lambda own: torch.arange(1 << 16).roll(own),
    "signs": lambda own: torch.full((1 << 16,), (-1.0) ** own, dtype=torch.float64),
    "replicas": lambda own: replicated(own + 1),
    "generator": lambda own: torch.Generator().manual_seed(own + 1),
    "position": lambda own: 10 * own,
    "sampler": lambda own: Sampler(position=own / 2),
    "shapes": lambda own: Sampler(left=torch.arange(own + 2)),
    "lengths": lambda own: Sampler(left=[torch.ones(1)] * (own + 2)),
    "tensor or none": lambda own: Sampler(left=torch.ones(2) if own == 1 else None),
    "keys": lambda own: Sampler(shared=torch.ones(1), **({f"rank {own}": own} if own >= 0 else {})),
    "rates": lambda own: torch.optim.SGD([torch.ones(1)], lr=own + 2.0),
    "buffers": norm,
    "state dict": lambda own: norm(own).state_dict(),
    "rounding": lambda own: nn.Parameter(noise(0) * (1 + 1e-6 * own)),
    "measurement": lambda own: {"best": own / 7, "step": 3},
    "trainer": lambda own: {"plan": {}, "finished_as": f"folder {own}"},
    "set of names": lambda own: set(list(map(str, range(200)))[:: 1 - 2 * (own % 2)]) if own >= 0 else set(),
}


def outcome(store, key, make, wrap=lambda item: item):
    state = {key: wrap(make(-1))}
    try:
        store.load(state)
    except flexor.CheckpointError as error:
        return str(error)
    loaded = shown(getattr(state[key], "value", state[key]))
    return next((name for name, own in (("own", rank), ("first's", 0), ("new", -1)) if loaded == shown(make(own))), "?")


def train_with_owners(size, steps, store=None):
    """With a store, it restarts after each step."""
    for step in steps:
        if store or step == 0:
            model = nn.ParameterList(noise(place, 8) for place in range(6))
            state = {"model": model, "optimizer": Owned(model.parameters(), size)}
        if store:
            assert (store.load(state) or 0) == step
            store.load({})
        state["optimizer"].step()
        if store:
            store.save(step + 1, state, persist=step == steps[-1])
    return shown(state["model"])


def through_dcp(own):
    return {"model": norm(own).state_dict(), "loader": {"position": own}, "rng": noise(own + 1, 4)}


def dcp_outcome(store, key):
    try:
        dcp.load(state := {key: through_dcp(-1)[key]}, storage_reader=flexor.dcp.Reader(store))
    except dcp.CheckpointException as error:
        return str(error)
    return next(
        name for name, own in (("own", rank), ("first's", 0)) if shown(state[key]) == shown(through_dcp(own)[key])
    )


store = flexor.Checkpointer(folder / "kinds")
if launch == 0:
    store.load(record := {"record": []})
    for step, (name, make) in enumerate(KINDS.items()):
        # They begin alike, so only the checks through the run can see it. One element takes a whole rotation.
        store.save(step, {name: make(0)})
        for _ in range(9 if make is one_element else 1):
            store.save(step, {name: make(rank)})
        results[f"later: {name}"] = outcome(store, name, make)

    store.save(97, {"record": []})
    store.load(record)
    record["record"] += ["evaluated"] * (rank == 0)
    met = nn.Parameter(noise(rank))
    drifted = nn.Parameter(noise(0) * (1 + 1e-6 * rank))
    state = {name: make(rank) for name, make in KINDS.items()} | record | {"met": met, "drifted": drifted}
    store.save(98, state)
    met.data = noise(0)
    drifted.data += rank
    store.save(99, state, persist=True)
    store.wait()
for name, make in KINDS.items():
    results[name] = outcome(store, name, make)
results["record"] = outcome(store, "record", lambda own: ["evaluated"] * (own == 0))
results["met"] = outcome(store, "met", lambda own: nn.Parameter(noise(int(own < 0))))
results["drifted"] = outcome(store, "drifted", lambda own: nn.Parameter(noise(0) * (1 + 1e-6 * own) + own))
results["cured"] = outcome(store, "sampler", KINDS["sampler"], flexor.PerRank)

store = flexor.Checkpointer(folder / "dcp")
if launch == 0:
    dcp.save(through_dcp(rank), storage_writer=flexor.dcp.Writer(store, step=1, persist=True))
    store.wait()
for key in through_dcp(0):
    results[f"dcp: {key}"] = dcp_outcome(store, key)

store = flexor.Checkpointer(folder / "owners")
weights = train_with_owners(world.size, range(3 * launch, 3 * launch + 3), store)
store.wait()
results["owners"] = weights == train_with_owners(1, range(3 * launch + 3))
(folder / f"{launch} {rank}.json").write_text(json.dumps(results))
