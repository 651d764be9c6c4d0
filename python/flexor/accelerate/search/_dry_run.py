"""Times a few training steps of one form, on a copy of the model."""

import contextlib
import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from ...loop._step import LossOf
from ...runtime.data import move
from ...runtime.parallel.fsdp import unreduced_in
from ...runtime.seeding import reseed
from .._apply import apply
from .._grid import Grid
from .._sharding import Sharder
from ._candidates import Form
from ._isolation import out_of_reach
from ._model_copy import Twin

#: A step has this many micro-batches for each rank of the round, under every form.
MICRO_BATCHES = 2
#: The first step makes the optimizer's state, and the second DDP's final buckets.
WARM_UP_STEPS = 2
#: Timing ends after the most steps, or after the fewest once they have taken so long.
FEWEST_STEPS = 3
MOST_STEPS = 10
ENOUGH_SECONDS = 0.5


@dataclass(frozen=True)
class DryRun:
    model: nn.Module
    make_twin: Callable[[], Twin]
    loss_of: LossOf
    #: The same on all ranks, as the ranks of a tensor group need.
    batch: Any
    device: torch.device
    find_unused_parameters: bool

    def make_groups(self, form: Form, has_experts: bool) -> None:
        """Make now those that `apply` would make on its way. A grid makes each at its first use."""
        grid = self._grid(form)
        if Sharder(form.strategy(dist.get_world_size()), grid).uses_fsdp:
            _ = grid.fsdp, grid.data_group
        if grid.divides_model and has_experts:
            _ = grid.fsdp_of_experts

    def rate(self, form: Form) -> float:
        """The micro-batches a second of the whole round. All ranks get the same number."""
        ranks = dist.get_world_size()
        twin = self.make_twin()
        strategy = form.strategy(ranks)
        model, optimizer = apply(
            twin.model if twin.model.training else twin.model.train(),
            twin.make_optimizer,
            strategy,
            init_weights=twin.init_weights,
            find_unused_parameters=self.find_unused_parameters,
        )
        reseed("search", device=self.device)  # The ranks of a tensor group must draw alike.
        reduces_once = Sharder(strategy, self._grid(form)).reduces_once

        def step() -> float:
            began = time.perf_counter()
            for left in reversed(range(MICRO_BATCHES * form.tensor)):
                with _accumulating(model, is_last=not left, reduces_once=reduces_once):
                    result = self.loss_of(model, move(copy.deepcopy(self.batch), self.device))
                    torch.autograd.backward(result[0] if isinstance(result, tuple) else result)
            optimizer.step()
            optimizer.zero_grad()
            torch.get_device_module(self.device).synchronize()
            slowest = torch.tensor(time.perf_counter() - began, device=self.device)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            return slowest.item()

        # DTensor has caches for each thread, and those of autograd's own threads could not be cleared.
        with out_of_reach(self.model), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            for _ in range(WARM_UP_STEPS):
                step()
            seconds = [step() for _ in range(FEWEST_STEPS)]
            while len(seconds) < MOST_STEPS and sum(seconds) < ENOUGH_SECONDS:
                seconds.append(step())
        return MICRO_BATCHES * ranks / statistics.median(seconds)

    def _grid(self, form: Form) -> Grid:
        return Grid(form.mesh(dist.get_world_size()), form.sharding, self.device)


def _accumulating(model: nn.Module, is_last: bool, reduces_once: bool) -> contextlib.AbstractContextManager[None]:
    """Reduce gradients when Loop would."""
    if isinstance(model, DistributedDataParallel) and not is_last:
        return model.no_sync()
    if reduces_once and not is_last:
        return unreduced_in([each for each in model.modules() if isinstance(each, FSDPModule)])
    return contextlib.nullcontext()
