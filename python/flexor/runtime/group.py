"""Makes, aborts and destroys all of Flexor's process groups. A resizable one connects in `membership.py`.

Making a group is collective: all ranks must ask for the same groups in the same order. Those that are cached belong to
the default group under which they were made, so a new default group gets new ones.
"""

import atexit
import contextlib
import functools
import os
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.rendezvous import rendezvous

from . import accelerator, agent, resizable_group
from .membership import backends_of, disconnect_gloo
from .runs.job import has_agent

_LAZY_INIT = "TORCH_GLOO_LAZY_INIT"


def configure(device: torch.device, backend: str, timeout: timedelta | None, resizable: bool = False) -> None:
    """Make the default group from torchrun's variables or, without them, a group of one. An existing group is kept."""
    resizable_group.script.is_resizable |= resizable and has_agent()
    if not dist.is_initialized():
        if os.environ.get("FLEXOR_CROSS_VENDOR") == "1":
            _join_across_vendors(device, timeout)
        elif resizable and has_agent() and device.type == "cpu" and "RANK" in os.environ:
            _join_resizable(timeout or dist.constants.default_pg_timeout)
        elif "RANK" in os.environ or "WORLD_SIZE" in os.environ:
            _join(backend, timeout)
        else:
            _make_group_of_one(backend, timeout)
    _keep_until_exit(dist.group.WORLD)


def new_host_group(timeout: timedelta | None = None) -> dist.ProcessGroup:
    """A new gloo group of all ranks, whose messages never wait for a device. `timeout` defaults to PyTorch's."""
    if world := resizable_group.default():
        return resizable_group.new_host_group(world, timeout)
    with _lazy_connections():
        group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
    return group


def new_world_group() -> dist.ProcessGroup:
    """A new group with the ranks, backends and timeouts of the default group."""
    group: dist.ProcessGroup = dist.new_group()
    _inherit_timeouts(group)
    return group


def signal_group() -> dist.ProcessGroup:
    """A host group only for signals, so that a rank which leaves the loop early cannot read a gradient as one."""
    return _signal_group(dist.group.WORLD)


@contextlib.contextmanager
def signal_timeout(timeout: timedelta) -> Iterator[None]:
    """Use `timeout` for the signal group inside the block. A failure breaks that group, so it is then replaced."""
    backend: Any = signal_group()._get_backend(torch.device("cpu"))
    usual = backend.options._timeout
    backend._set_default_timeout(timeout)
    try:
        yield
    except RuntimeError:
        _signal_group.cache_clear()
        raise
    finally:
        backend._set_default_timeout(usual)


def device_mesh(device_type: str, **sizes: int) -> DeviceMesh:
    """A mesh with these named dimensions. PyTorch never frees a mesh's groups, so each shape is made only once."""
    return _device_mesh(dist.group.WORLD, device_type, **sizes)


def pipeline_host_group(stages: int) -> dist.ProcessGroup:
    """A gloo group of the ranks in this rank's pipeline, one for each stage."""
    return _pipeline_host_group(dist.group.WORLD, stages)


def all_groups() -> list[dist.ProcessGroup]:
    """All groups that exist in this process, including the script's own."""
    return list(dist.distributed_c10d._world.pg_map)


@contextlib.contextmanager
def as_default(group: dist.ProcessGroup) -> Iterator[None]:
    """Make `group` the default group inside the block."""
    previous = dist.group.WORLD
    dist.group.WORLD = group
    try:
        yield
    finally:
        dist.group.WORLD = previous


def abort(group: dist.ProcessGroup) -> None:
    """Make the group's pending and future collectives raise."""
    disconnect_gloo(group)
    for backend in backends_of(group):
        if backend.name() != "gloo":
            backend.abort()


def destroy(group: dist.ProcessGroup) -> None:
    disconnect_gloo(group)  # Caches keep the group object alive, and its sockets would stay open with it.
    dist.destroy_process_group(group)


def _join(backend: str, timeout: timedelta | None, **options: Any) -> None:
    has_nccl = backend.endswith(":nccl")
    # torchrun sets this to 1, with which the watchdog aborts a failed collective before it ends the process. The
    # collective then returns no error, and the script has half a second to apply and save a wrong result. With
    # PyTorch's default of 3, the watchdog only ends the process.
    if has_nccl and os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") == "1":
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
    if not has_nccl:
        dist.init_process_group(backend, timeout=timeout, **options)
        return
    # A group takes one timeout, and the default for two backends is gloo's, which is three times NCCL's.
    with _lazy_connections():  # Beside NCCL, gloo may never be used.
        dist.init_process_group(backend, timeout=timeout or dist.constants.default_pg_nccl_timeout, **options)
    if timeout is not None:
        return
    world: Any = dist.group.WORLD
    world._get_backend(torch.device("cpu"))._set_default_timeout(dist.constants.default_pg_timeout)


def _join_resizable(timeout: timedelta) -> None:
    world = resizable_group.new_default(timeout)
    dist.Backend.register_backend(resizable_group.BACKEND, lambda *_: world, devices=["cpu"])
    store = dist.HashStore()  # type: ignore[attr-defined]
    _join(resizable_group.BACKEND, timeout, store=store, rank=world.rank(), world_size=world.size())
    resizable_group.register(world)
    resizable_group.script.on_new_round += [_signal_group.cache_clear, agent.round_layout.cache_clear]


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
    """Keep the group alive until exit, to avoid a deadlock.

    Gloo's threads need the GIL to release a finished collective, and freeing a group joins those threads.

    A DDP model that outlives `destroy_process_group` would free the group with the GIL held, and hang. So this
    function's cache keeps the group. At exit, a short sleep lets the threads take the GIL while they still can.
    """
    atexit.register(time.sleep, 0.02)


@functools.cache
def _signal_group(_world: dist.ProcessGroup | None) -> dist.ProcessGroup:
    group = new_host_group()
    if not resizable_group.default():
        _inherit_timeouts(group)
    return group


@functools.cache
def _device_mesh(_world: dist.ProcessGroup, device_type: str, **sizes: int) -> DeviceMesh:
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        _inherit_timeouts(group)
    return mesh


@functools.cache
def _pipeline_host_group(world: dist.ProcessGroup, stages: int) -> dist.ProcessGroup:
    width = world.size() // stages
    pipelines = [list(range(first, world.size(), width)) for first in range(width)]
    groups: list[dist.ProcessGroup] = [dist.new_group(ranks, backend="gloo") for ranks in pipelines]
    ours = groups[world.rank() % width]
    _inherit_timeouts(ours)
    return ours


def _inherit_timeouts(group: dist.ProcessGroup) -> None:
    """Give a new group the default group's timeouts. PyTorch gives it 30 minutes, also for NCCL."""
    world = dist.group.WORLD
    assert world is not None
    for device in set(group._device_types) & set(world._device_types):
        ours: Any = group._get_backend(device)
        theirs: Any = world._get_backend(device)
        if {ours.name(), theirs.name()} <= {"gloo", "nccl"}:
            ours._set_default_timeout(theirs.options._timeout)


@contextlib.contextmanager
def _lazy_connections() -> Iterator[None]:
    """A gloo group that is made inside the block opens each socket at its first use, and not one to every rank at once.

    The variable is set only meanwhile, so the script's own groups are as they would be without Flexor.
    """
    if _LAZY_INIT in os.environ:
        yield
        return
    os.environ[_LAZY_INIT] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY_INIT]
