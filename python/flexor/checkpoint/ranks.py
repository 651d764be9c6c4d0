"""Collectives among the ranks of one Checkpointer.

They use their own process group, so they do not use the GPU or interleave with training's collectives.

Objects go up a binomial tree to rank 0 and are merged on the way, and the result comes back down. So a rank talks to at
most log2(size) others, and what many ranks have in common crosses each link once.
"""

import functools
import operator
import pickle
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar, Generic, TypeVar

import torch
import torch.distributed as dist

from ..runtime.group import new_host_group
from .errors import CheckpointError, DamagedError

T = TypeVar("T")


class Common(Generic[T]):
    """An immutable value that many ranks may have. Equal values are interned, so a message carries each once."""

    _known: ClassVar["weakref.WeakValueDictionary[bytes, Common[Any]]"] = weakref.WeakValueDictionary()

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    @staticmethod
    def of(value: T) -> "Common[T]":
        return Common._intern(pickle.dumps(value))

    @functools.cached_property
    def value(self) -> T:
        value: T = pickle.loads(self._pickled)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return Common._intern, (self._pickled,)

    @staticmethod
    def _intern(pickled: bytes) -> "Common[Any]":
        return Common._known.setdefault(pickled, Common(pickled))


class Ranks:
    """Collectives over Python objects. The constructor is collective."""

    def __init__(self, timeout: float) -> None:
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if is_distributed else 0
        self.size = dist.get_world_size() if is_distributed else 1
        self._group = new_host_group(timedelta(seconds=timeout)) if self.size > 1 else None

    @classmethod
    def alone(cls) -> "Ranks":
        """For work that this rank does as if it were the only one."""
        ranks = cls.__new__(cls)
        ranks.rank = 0
        ranks.size = 1
        ranks._group = None
        return ranks

    def check_world(self) -> None:
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() != self.size:
            raise CheckpointError("this Checkpointer is older than the process group: make it after `flexor.init()`")

    def combine(self, mine: T, merge: Callable[[T, T], T]) -> T:
        """All ranks' values, reduced with `merge` in rank order."""
        if self.size == 1:
            return mine
        below = children(self.rank, self.size)
        for child in below:
            mine = merge(mine, pickle.loads(self._receive(child)))
        message = bytearray(pickle.dumps(mine))
        if self.rank:
            parent = self.rank & (self.rank - 1)
            self._send(message, parent)
            message = self._receive(parent)
        for child in reversed(below):
            self._send(message, child)
        return pickle.loads(message) if self.rank else mine

    def gather(self, mine: T) -> list[T]:
        """Each rank's value, in rank order."""
        return self.combine([mine], operator.add)

    def greatest(self, numbers: list[int]) -> list[int]:
        """The elementwise maximum over the ranks."""
        if self.size == 1:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self._group)
        return tensor.tolist()

    def each(self, work: Callable[[], T]) -> list[T]:
        """What `work` returns on each rank. If it raises a CheckpointError on one, all raise it."""
        outcome: T | CheckpointError
        try:
            outcome = work()
        except CheckpointError as error:
            outcome = error
        results = []
        outcomes = self.gather(outcome)
        # Raise any other error before a DamagedError, which would make the caller try an earlier checkpoint.
        for theirs in sorted(outcomes, key=lambda it: isinstance(it, DamagedError)):
            if isinstance(theirs, CheckpointError):
                raise theirs
            results.append(theirs)
        return results

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 only. All ranks get its result, or its CheckpointError."""
        return self.each(lambda: [work()] if self.rank == 0 else [])[0][0]

    def _send(self, message: bytearray, to: int) -> None:
        dist.send(torch.tensor([len(message)], dtype=torch.int64, device="cpu"), to, self._group)
        dist.send(torch.frombuffer(message, dtype=torch.uint8), to, self._group)

    def _receive(self, source: int) -> bytearray:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        dist.recv(size, source, self._group)
        message = bytearray(int(size))
        dist.recv(torch.frombuffer(message, dtype=torch.uint8), source, self._group)
        return message


def children(rank: int, size: int) -> list[int]:
    """The children of `rank` in the tree. Each child's subtree has all the ranks from it up to the next child."""
    reach = min(rank & -rank or size, size - rank)
    return [rank + (1 << level) for level in range((reach - 1).bit_length())]
