"""Joins the process group."""

import atexit
import functools
import os
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from .runtime import accelerator
from .runtime.group import lazy_connections


@dataclass(frozen=True)
class World:
    """This worker's place in the round."""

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
    if not dist.is_initialized():
        if os.environ.get("FLEXOR_CROSS_VENDOR") == "1":
            _join_across_vendors(device, timeout)
        elif "RANK" in os.environ or "WORLD_SIZE" in os.environ:
            _join(backend, timeout)
        else:
            _make_group_of_one(backend, timeout)
    _keep_until_exit(dist.group.WORLD)
    return World(dist.get_rank(), dist.get_world_size(), local_rank, device)


def inherit_timeouts(group: dist.ProcessGroup) -> None:
    """Give a new group the default group's timeouts. PyTorch gives it 30 minutes, also for NCCL."""
    world = dist.group.WORLD
    assert world is not None
    for device in set(group._device_types) & set(world._device_types):
        ours: Any = group._get_backend(device)
        theirs: Any = world._get_backend(device)
        if {ours.name(), theirs.name()} <= {"gloo", "nccl"}:
            ours._set_default_timeout(theirs.options._timeout)


def _join(backend: str, timeout: timedelta | None, **place: Any) -> None:
    has_nccl = backend.endswith(":nccl")
    # With torchrun's 1, the watchdog aborts a failed collective before it ends the process. That collective returns
    # no error, and the script has half a second to apply and save its garbage. PyTorch's own 3 only ends the process.
    if has_nccl and os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "1":
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
    if not has_nccl:
        dist.init_process_group(backend, timeout=timeout, **place)
        return
    # A group takes one timeout, and the default for two backends is gloo's, which is three times NCCL's.
    with lazy_connections():  # Beside NCCL, gloo may never be used.
        dist.init_process_group(backend, timeout=timeout or dist.constants.default_pg_nccl_timeout, **place)
    if timeout is not None:
        return
    world: Any = dist.group.WORLD
    world._get_backend(torch.device("cpu"))._set_default_timeout(dist.constants.default_pg_timeout)


def _join_across_vendors(device: torch.device, timeout: timedelta | None) -> None:
    store, rank, size = next(rendezvous("env://", timeout=timeout or dist.constants.default_pg_timeout))
    backend = accelerator.across_vendors(device, PrefixStore("flexor/backend", store), size)
    _join(backend, timeout, store=store, rank=rank, world_size=size)


def _make_group_of_one(backend: str, timeout: timedelta | None) -> None:
    # Even alone, gloo would look the host's name up and listen on that address.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()  # type: ignore[attr-defined]
    _join(backend, timeout, store=store, rank=0, world_size=1)


@functools.cache
def _keep_until_exit(group: dist.ProcessGroup) -> None:
    """Gloo's threads need the GIL to let go of a finished collective, and freeing a group joins them.

    A DDP model that outlives `destroy_process_group` would do that with the GIL held, and hang. So the cache keeps the
    group, and the threads get a moment with the GIL while the interpreter still hands it out.
    """
    atexit.register(time.sleep, 0.02)
