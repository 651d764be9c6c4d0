"""`flexor.init`, which selects the device and joins the process group."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from .runtime import accelerator, group


@dataclass(frozen=True)
class World:
    """This worker's rank and device in the current round."""

    rank: int
    size: int
    local_rank: int
    device: torch.device


def init(timeout: timedelta | None = None) -> World:
    """Join the group that torchrun's variables describe or, without them, make a group of one.

    In a pod, the device and the backend follow from the accelerator that it asks for.
    A group that already exists is kept. `timeout` bounds each collective, and defaults to PyTorch's for its backend.
    The script may destroy the group at its end, or leave it.
    """
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    device, backend = accelerator.choose(local_rank)
    group.configure(device, backend, timeout)
    return World(dist.get_rank(), dist.get_world_size(), local_rank, device)
