"""Loads this rank's micro-batches, step by step, under the assignment that is in force."""

import itertools
import logging
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from .. import strategy
from ..runtime import agent
from ..runtime.data import MicroBatch, MicroBatchDataset, Plan, move
from ..runtime.dataset_changes import ChangeDetector
from ._assignment import Assignment, even
from ._balance import Balance
from ._layout import Layout
from ._totals import StepResult

_log = logging.getLogger("flexor")


class BatchLoader:
    def __init__(self, plan: Plan, layout: Layout, dataset: MicroBatchDataset, workers: int, steps: int) -> None:
        self._plan = plan
        self._layout = layout
        self._dataset = dataset
        self._workers = workers
        self._steps = steps
        pools = _pools(layout.size) if agent.round_layout().get("excludes_stragglers") else []
        self._balance = Balance(plan.micro_batches(0), layout.size, int(layout.keeps_ranks_busy), pools)
        self._batches: Generator[Any, None, None] | None = None
        #: The step and the epoch of the latest batch.
        self._step = -1
        self._epoch = -1
        self._changes = ChangeDetector()

    def assignment(self, step: int) -> Assignment:
        return self._balance.assignment(self._plan.micro_batches(step))

    def share(self, step: int) -> Sequence[MicroBatch]:
        """This rank's micro-batches. Only an even assignment can leave a rank so few that it needs padding."""
        plan = self._plan
        layout = self._layout
        assignment = self.assignment(step)
        count = plan.micro_batches(step)
        if assignment == even(count, layout.size):
            return plan.share(step, layout.rank, layout.size, layout.min_share(count))
        return [plan.micro_batch_at(step, index) for index in assignment.indices(layout.rank)]

    def next_batch(self, step: int) -> Any:
        """This rank's next micro-batch, on its device. It must be one of `step`."""
        epoch = self._plan.epoch(step)
        if step != self._step:
            self._step = step
            # Workers have copies of the data set. New ones get what the script has changed in it since.
            has_changed = self._workers and self._changes.has_changed(self._dataset.summary())
            if has_changed or epoch != self._epoch:
                self.close()
            self._epoch = epoch
        if self._batches is None:
            end = min(self._steps, (epoch + 1) * self._plan.steps_per_epoch)
            self._batches = self._load(itertools.chain.from_iterable(map(self.share, range(step, end))))
        return next(self._batches)

    def rebalance(self, result: StepResult, next_step: int) -> None:
        """Between two steps, let the ranks' speeds change the assignment."""
        if self._balance.reset() if result.needs_even_shares else self._balance.observe(result.costs):
            self.close()  # What was loaded ahead belongs to the old assignment.
            if self._layout.rank == 0:
                shares = _describe(self.assignment(0).shares)
                _log.warning("flexor: by measured speed, micro-batches from step %d on: %s", next_step, shares)

    def close(self) -> None:
        """End the processes that load ahead."""
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _load(self, wanted: Iterable[MicroBatch]) -> Generator[Any, None, None]:
        device = self._layout.device
        pin_memory = self._workers > 0 and device.type != "cpu"
        for batch in self._dataset.loader(wanted, num_workers=self._workers, pin_memory=pin_memory):
            yield batch if device.type == "cpu" else move(batch, device)


def _pools(size: int) -> list[range]:
    """Each pool's part of the `size` ranks that take different data."""
    pools = strategy.pools()
    ranks = sum(pool.ranks for pool in pools)
    return [range(pool.first_rank * size // ranks, (pool.first_rank + pool.ranks) * size // ranks) for pool in pools]


def _describe(shares: Sequence[int]) -> str:
    parts = []
    for share, run in itertools.groupby(range(len(shares)), key=shares.__getitem__):
        first, *others = run
        parts.append(f"{share} each on ranks {first}-{others[-1]}" if others else f"{share} on rank {first}")
    return ", ".join(parts)
