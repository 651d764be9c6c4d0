"""Times a few training steps of one candidate, on a copy of the model."""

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

from ...runtime.data import LossOf, move
from ...runtime.parallel.fsdp import unreduced_in
from ...runtime.seeding import reseed
from .._apply import apply
from .._grid import Grid
from .._sharding import Sharder
from ._candidates import Candidate
from ._isolation import protected
from ._model_copy import ModelCopy

#: A step has this many micro-batches for each rank of the round, under every candidate.
MICRO_BATCHES = 2
#: The first step creates the optimizer's state, and the second creates DDP's final buckets.
WARM_UP_STEPS = 2
#: Timing ends after `MAX_STEPS`. It ends sooner once there are `MIN_STEPS` and `ENOUGH_SECONDS` have passed.
MIN_STEPS = 3
MAX_STEPS = 10
ENOUGH_SECONDS = 0.5


@dataclass(frozen=True)
class DryRun:
    model: nn.Module
    make_copy: Callable[[], ModelCopy]
    loss_of: LossOf
    #: The same on all ranks, as the ranks of a tensor group need.
    batch: Any
    device: torch.device
    find_unused_parameters: bool

    def make_groups(self, candidate: Candidate, has_experts: bool) -> None:
        """Create the process groups that `apply` will need. A Grid otherwise creates each at its first use."""
        grid = self._grid(candidate)
        if Sharder(candidate.strategy(dist.get_world_size()), grid).uses_fsdp:
            _ = grid.fsdp, grid.data_group
        if grid.divides_model and has_experts:
            _ = grid.fsdp_of_experts

    def rate(self, candidate: Candidate) -> float:
        """The throughput of all ranks together, in micro-batches a second. All ranks get the same number."""
        ranks = dist.get_world_size()
        model_copy = self.make_copy()
        strategy = candidate.strategy(ranks)
        model, optimizer = apply(
            model_copy.model if model_copy.model.training else model_copy.model.train(),
            model_copy.make_optimizer,
            strategy,
            init_weights=model_copy.init_weights,
            find_unused_parameters=self.find_unused_parameters,
        )
        reseed("search", device=self.device)  # The ranks of a tensor group need the same random numbers.
        reduces_once = Sharder(strategy, self._grid(candidate)).reduces_once

        def step() -> float:
            began = time.perf_counter()
            for left in reversed(range(MICRO_BATCHES * candidate.tensor)):
                with _accumulating(model, is_last=not left, reduces_once=reduces_once):
                    result = self.loss_of(model, move(copy.deepcopy(self.batch), self.device))
                    torch.autograd.backward(result[0] if isinstance(result, tuple) else result)
            optimizer.step()
            optimizer.zero_grad()
            torch.get_device_module(self.device).synchronize()
            slowest = torch.tensor(time.perf_counter() - began, device=self.device)
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            return slowest.item()

        # Run backward passes on this thread. DTensor's caches are per thread, and those of autograd's threads could not
        # be cleared.
        with protected(self.model), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            for _ in range(WARM_UP_STEPS):
                step()
            seconds = [step() for _ in range(MIN_STEPS)]
            while len(seconds) < MAX_STEPS and sum(seconds) < ENOUGH_SECONDS:
                seconds.append(step())
        return MICRO_BATCHES * ranks / statistics.median(seconds)

    def _grid(self, candidate: Candidate) -> Grid:
        return Grid(candidate.mesh(dist.get_world_size()), candidate.sharding, self.device)


def _accumulating(model: nn.Module, is_last: bool, reduces_once: bool) -> contextlib.AbstractContextManager[None]:
    """Reduce gradients in the same micro-batches as Loop would."""
    if isinstance(model, DistributedDataParallel) and not is_last:
        return model.no_sync()
    if reduces_once and not is_last:
        return unreduced_in([each for each in model.modules() if isinstance(each, FSDPModule)])
    return contextlib.nullcontext()
