"""Batches for PyTorch from a queue of shards."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ..runtime.group import new_host_group
from ._shards import Shard, Shards, _checked_integer

_NONE = object()


class ShardedDataset(IterableDataset[Any]):
    """Yields batches of `dataset`, through all the epochs of `shards`. No batch mixes records of two shards.

    A shard is finished when the batch after its last is requested, however far the loader's workers have read ahead. If
    you accumulate gradients, pass the `optimizer`: a shard is then finished only at the optimizer's next step.
    `options` are a DataLoader's, such as `num_workers` and `collate_fn`.

    With `lockstep` and a process group, all ranks get the same number of batches. A rank that has run out repeats its
    last batch.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        shards: Shards,
        batch_size: int,
        *,
        optimizer: Optimizer | None = None,
        lockstep: bool = True,
        **options: Any,
    ) -> None:
        if not options.get("in_order", True):
            raise ValueError("shards are finished in the order of their batches: leave `in_order` out")
        self._shards = shards
        self._optimizer = optimizer
        self._sampler = _Sampler(shards, _checked_integer("batch_size", batch_size))
        options.setdefault("persistent_workers", bool(options.get("num_workers")))
        self._loader = DataLoader(dataset, batch_sampler=self._sampler, **options)
        #: The unfinished shards whose batches have all been yielded.
        self._used: list[Shard] = []
        #: The shard of the latest batch, or None if that batch is a repeat.
        self.shard: Shard | None = None
        self._lockstep = lockstep
        self._batch_size = batch_size
        self._group: Any = None
        if optimizer is not None:
            optimizer.register_step_post_hook(lambda *_: self._finish_used())

    def __iter__(self) -> Iterator[Any]:
        own = self._own_batches()
        if not (self._lockstep and dist.is_initialized() and dist.get_world_size() > 1):
            yield from own
            return
        self._group = self._group or new_host_group()
        last = _NONE
        while True:
            batch = next(own, _NONE)
            self.shard = None if batch is _NONE else self.shard
            # Find a record of any rank that still has a batch. It is -1 if none has.
            record = torch.tensor([self.shard.start if self.shard else -1], device="cpu")
            dist.all_reduce(record, dist.ReduceOp.MAX, group=self._group)
            if record < 0:
                return
            if batch is _NONE:
                batch = self._batch_of(int(record)) if last is _NONE else last
            yield (last := batch)

    def _own_batches(self) -> Iterator[Any]:
        self._put_back_unused()
        while first := self._shards._take((), self._used, wait=True):
            self._sampler.first = first
            for batch in self._loader:
                self.shard, is_last = self._sampler.ahead.popleft()
                self._used += [self.shard] if is_last else []
                yield batch
                if self._optimizer is None:
                    self._finish_used()

    def _batch_of(self, record: int) -> Any:
        """A batch of copies of `record`, for a rank that has no earlier batch to repeat."""
        batches = [[record] * self._batch_size]
        loader = self._loader
        return next(iter(DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)))

    def _finish_used(self) -> None:
        if self._used:
            self._shards.finish(*self._used)
            self._used.clear()

    def _put_back_unused(self) -> None:
        """Put back the shards that an earlier loop still held at its `break`."""
        self._shards.close()
        self._used.clear()
        self._sampler.ahead.clear()


class _Sampler:
    """A batch sampler that ends when no shard is free. Waiting would hold up the batches that are already loading."""

    def __init__(self, shards: Shards, batch_size: int) -> None:
        self._shards = shards
        self._batch_size = batch_size
        self.first: Shard | None = None
        #: For each batch that is being loaded: its shard, and whether it is that shard's last.
        self.ahead: deque[tuple[Shard, bool]] = deque()

    def __iter__(self) -> Iterator[list[int]]:
        shard = self.first
        while shard:
            records = self._shards.records(shard)
            for start in range(0, len(records), self._batch_size):
                self.ahead.append((shard, start + self._batch_size >= len(records)))
                yield list(records[start : start + self._batch_size])
            shard = self._shards.take(wait=False)
