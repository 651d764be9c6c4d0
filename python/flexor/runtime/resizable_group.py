"""A process group that keeps its identity from round to round, while its members change.

DDP, optimizers and scripts hold on to the default group. So it is an object of ours, which passes each collective on to
a gloo group of the current `Membership`.
"""

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from .membership import CPU, GroupAbortedError, Membership, Pending, Presence

#: The methods of a process group that all its ranks call.
COLLECTIVES = (
    "allreduce",
    "allreduce_coalesced",
    "allgather",
    "allgather_coalesced",
    "allgather_into_tensor_coalesced",
    "_allgather_base",
    "alltoall",
    "alltoall_base",
    "barrier",
    "broadcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_tensor_coalesced",
    "_reduce_scatter_base",
    "scatter",
)
_POINT_TO_POINT = ("send", "recv", "recv_anysource")
#: The methods of DDP that exchange parameters and buffers, and no gradients.
_DDP_EXCHANGES = ("__init__", "_sync_buffers")
BACKEND = "flexor"
_DEFAULT_NAME = "0"
#: How long the ranks of a round that goes on in place may take to connect. All are waiting for it.
_REJOIN_TIMEOUT = timedelta(seconds=30)


class ResizableGroup(dist.ProcessGroup):
    """All ranks of `membership`. It connects at its first collective."""

    def __init__(self, membership: Membership, name: str, timeout: timedelta) -> None:
        super().__init__(membership.rank, membership.size)  # type: ignore[call-arg]
        self.membership = membership
        self.timeout = timeout
        #: A thread that connects cannot be interrupted, so after an abort it lives on for a few times this long.
        self.connect_timeout: timedelta | None = None
        self._name = name

    def rank(self) -> int:
        return self.membership.rank

    def size(self) -> int:
        return self.membership.size

    def name(self) -> str:
        return BACKEND  # For "gloo", DDP would look for a backend that C++ knows of.

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._name

    # C++ calls these names.
    getRank = rank
    getSize = size
    getBackendName = name

    @property
    def group_name(self) -> str:  # type: ignore[override]
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        return [CPU]

    def _get_backend(self, device: torch.device) -> Any:
        if self.membership.presence is not Presence.CONNECTED:
            raise GroupAbortedError("this rank is not connected")
        return self.connect()._get_backend(device)

    def connect(self) -> dist.ProcessGroup:
        return self.membership.connect(self._name, self.timeout, self.connect_timeout)

    def _run(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dist.Work:
        membership = self.membership
        work = _Work(membership, [it for it in tree_leaves(args[:1]) if isinstance(it, torch.Tensor)])
        is_the_scripts = not script.swallows_errors and not _is_called_by_flexor_or_ddp()
        is_needed_to_set_up = is_the_scripts and script.is_setting_up and method != "barrier"
        script.has_collectives_outside_batches |= is_the_scripts and not script.is_setting_up
        script.sets_up_with_collectives |= is_needed_to_set_up
        if membership.presence is Presence.JOINING and not is_needed_to_set_up:
            _act_as_if_all_were_alike(method, args)
            work.pending.complete(True)
        elif membership.is_aborted or membership.presence is not Presence.CONNECTED:
            work.pending.complete(False)
        else:
            self._start(method, args, kwargs, work.pending)
        return work

    def _start(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], pending: Pending) -> None:
        try:
            started = getattr(self.connect(), method)(*args, **kwargs)
        except RuntimeError as error:
            # A collective raises here only for its arguments. A send or a receive also does for a closed connection.
            if method not in _POINT_TO_POINT and not isinstance(error, GroupAbortedError):
                raise
            self.membership.abort(f"{type(error).__name__}: {error}")
            pending.complete(False)
        else:
            self.membership.follow(started, pending)


class Script:
    """What the script has asked for, and what it has done that bears on recovery in place."""

    def __init__(self) -> None:
        self.is_resizable = False
        #: Whether its first Loop has yet to begin. A joiner runs that part of the script alone.
        self.is_setting_up = True
        self.sets_up_with_collectives = False
        #: A fault that meets one of those, as in an evaluation, ends in a restart.
        self.has_collectives_outside_batches = False
        self.has_host_groups = False
        #: Whether a collective that fails returns all the same, with a wrong result that will be thrown away.
        self.swallows_errors = False
        self.on_new_round: list[Callable[[], None]] = []

    @property
    def has_own_groups(self) -> bool:
        """Whether it has made groups, which would not follow a change of members."""
        return self.has_host_groups or dist.distributed_c10d._world.group_count > 1


script = Script()


def new_default(timeout: timedelta) -> ResizableGroup:
    """The group that torchrun's variables describe, for `BACKEND` to return. A joiner's is connected to nobody."""
    is_joining = os.environ.get("FLEXOR_JOINING") == "1"
    membership = Membership(os.environ, Presence.JOINING if is_joining else Presence.CONNECTED)
    group = ResizableGroup(membership, _DEFAULT_NAME, timeout)
    if not is_joining:
        group.connect()
    return group


def default() -> ResizableGroup | None:
    """The default group, if it is resizable."""
    world = dist.group.WORLD
    return world if isinstance(world, ResizableGroup) else None


def is_joining() -> bool:
    return (world := default()) is not None and world.membership.presence is Presence.JOINING


def new_host_group(world: ResizableGroup, timeout: timedelta | None) -> ResizableGroup:
    """Another group of all ranks, which lasts for this round."""
    is_ours = _is_called_by_flexor_or_ddp()
    script.has_host_groups |= not is_ours
    group = ResizableGroup(world.membership, world.membership.new_group_name(), timeout or world.timeout)
    group.connect_timeout = world.connect_timeout if is_ours else None
    register(group)
    return group


def switch(world: ResizableGroup, membership: Membership) -> None:
    """Move the default group, and this process's variables, to another round. It is collective."""
    registry = dist.distributed_c10d._world
    for group in [it for it in registry.pg_map if isinstance(it, ResizableGroup) and it is not world]:
        del registry.pg_map[group]
        del registry.pg_group_ranks[group]
        del registry.pg_backend_config[group]
    world.membership = membership
    world.connect_timeout = _REJOIN_TIMEOUT
    os.environ.update(membership.env)
    os.environ.pop("FLEXOR_JOINING", None)
    for callback in script.on_new_round:
        callback()
    try:
        world.connect()
    finally:
        register(world)


def register(group: ResizableGroup) -> None:
    """Tell `torch.distributed` of the group's ranks. The groups that a script makes from it are plain gloo groups."""
    registry = dist.distributed_c10d._world
    store = group.membership.store or dist.HashStore()  # type: ignore[attr-defined]
    registry.pg_map[group] = dist.Backend("gloo"), PrefixStore("default_pg", store)
    registry.pg_backend_config[group] = "cpu:gloo"
    registry.pg_group_ranks[group] = {rank: rank for rank in range(group.size())}


@contextlib.contextmanager
def swallowing_errors() -> Iterator[None]:
    script.swallows_errors = True
    try:
        yield
    finally:
        script.swallows_errors = False


class _Work(dist.Work):
    def __init__(self, membership: Membership, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._membership = membership
        self._outputs = outputs
        self._swallows = script.swallows_errors
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        self._future = future
        swallows = self._swallows

        def resolve(is_ok: bool) -> None:
            if is_ok or swallows:
                future.set_result(outputs)
            else:
                future.set_exception(GroupAbortedError(membership.error))  # type: ignore[arg-type]

        self.pending = Pending(resolve)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.pending.done.wait(timeout.total_seconds() if timeout else None):
            raise RuntimeError(f"a collective has not finished in {timeout}")
        if not (self.pending.is_ok or (self._swallows and script.swallows_errors)):
            raise GroupAbortedError(self._membership.error)
        return True

    def is_completed(self) -> bool:
        return self.pending.done.is_set()

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        return self._future

    def result(self) -> list[torch.Tensor]:
        return self._outputs


def _is_called_by_flexor_or_ddp() -> bool:
    """A joiner can do without the collectives of Loop and of `_DDP_EXCHANGES`, since it is then sent the state."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        is_ddp = module == DistributedDataParallel.__module__ and frame.f_code.co_name in _DDP_EXCHANGES
        if is_ddp or module.startswith("flexor.loop."):
            return True
        frame = frame.f_back
    return False


@torch.no_grad()
def _act_as_if_all_were_alike(method: str, args: tuple[Any, ...]) -> None:
    """DDP's constructor gathers the ranks' numbers of parameters. Its broadcasts need change nothing."""
    if method == "allgather":
        for outputs, own in zip(args[0], args[1], strict=True):
            for output in outputs:
                output.copy_(own)


def _passed_on(method: str) -> Callable[..., dist.Work]:
    # Unlike `torch.compiler.disable`, this does not import the compiler until it is called.
    @torch._compile._disable_dynamo
    def call(group: ResizableGroup, *args: Any, **kwargs: Any) -> dist.Work:
        return group._run(method, args, kwargs)

    return call


for _method in (*COLLECTIVES, *_POINT_TO_POINT):
    setattr(ResizableGroup, _method, _passed_on(_method))
