"""Tells all ranks what any of them has decided between two steps. It runs on the host, and waits for no device."""

import contextlib
import enum
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from . import collectives
from .group import signal_group, signal_timeout

T = TypeVar("T")

#: Gloo's all-reduce goes round a ring, so its time grows with the ranks. Above this many, ranks exchange in pairs.
RING_RANKS = 8


class Signal(enum.IntFlag):
    """One bit that a rank can raise for all."""

    STOP = enum.auto()
    END_EPOCH = enum.auto()
    #: A parameter is NaN.
    NAN = enum.auto()
    #: This rank has finished the step, or has left the loop without finishing it.
    FINISHED = enum.auto()
    LEFT = enum.auto()
    #: This rank has more state to load.
    LOAD = enum.auto()
    #: A module of this rank's has been put into evaluation mode, or back.
    MODES = enum.auto()
    #: An optimizer that no checkpoint holds has taken its first step.
    NEW_OPTIMIZER = enum.auto()

    def when(self, condition: object) -> "Signal":
        return self if condition else Signal(0)


def poll(mine: Signal, timeout: timedelta | None = None) -> Signal:
    """The union of all ranks' signals. It is collective. `timeout` defaults to that of the default group."""
    return Signal(union(mine, timeout))


def union(mine: int, timeout: timedelta | None = None) -> int:
    """The bitwise or of all ranks' numbers. No rank returns before all have called it."""
    if collectives.is_alone():
        return mine
    with contextlib.nullcontext() if timeout is None else signal_timeout(timeout):
        return _exchange(mine, signal_group())


def gather(mine: T) -> list[T]:
    """Each rank's object, by way of the host whatever the default group's backend is."""
    gathered = [mine] * collectives.size()
    if not collectives.is_alone():
        dist.all_gather_object(gathered, mine, signal_group())
    return gathered


def from_rank_0(mine: T) -> T:
    box = [mine]
    if not collectives.is_alone():
        dist.broadcast_object_list(box, 0, signal_group(), torch.device("cpu"))
    return box[0]


def _exchange(mine: int, group: dist.ProcessGroup) -> int:
    rank = group.rank()
    size = group.size()
    known = torch.tensor([int(mine)], device="cpu")
    if size <= RING_RANKS:
        group.allreduce(known, dist.ReduceOp.BOR).wait()
        return int(known)
    group.barrier().wait()  # The agent sees a wait for a late rank only if it is in a collective.
    received = torch.empty_like(known)
    for level in range((size - 1).bit_length()):
        sent = group.send([known], (rank + 2**level) % size, level)
        group.recv([received], (rank - 2**level) % size, level).wait()
        sent.wait()
        known |= received
    return int(known)
