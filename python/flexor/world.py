"""`flexor.init`, which selects the device and joins the process group."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from .runtime import accelerator, group, resizable_group


@dataclass(frozen=True)
class World:
    """This worker's rank and device. In a resizable script, `rank` and `size` follow the current round."""

    rank: int
    size: int
    local_rank: int
    device: torch.device


def init(timeout: timedelta | None = None, *, resizable: bool = False) -> World:
    """Join the group that torchrun's variables describe or, without them, make a group of one.

    In a pod, the device and the backend follow from the accelerator that it asks for.
    A group that already exists is kept. `timeout` bounds each collective, and defaults to PyTorch's for its backend.
    The script may destroy the group at its end, or leave it.

    With `resizable`, the workers in a Loop outlive a fault or a resize, and go on with another rank and size. The
    script must then read those from the result each time, and not keep them in variables of its own.
    """
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device, backend = accelerator.choose(local_rank)
    group.configure(device, backend, timeout, resizable)
    world = World(dist.get_rank(), dist.get_world_size(), local_rank, device)
    if resizable_group.default():
        resizable_group.script.on_new_round.append(
            lambda: vars(world).update(rank=dist.get_rank(), size=dist.get_world_size())
        )
    return world
