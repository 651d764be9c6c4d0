"""Hands this rank its micro-batches, step by step, under whichever deal is in force."""

import itertools
import logging
from collections.abc import Generator, Sequence
from typing import Any

from .. import strategy
from ..runtime import agent
from ..runtime.data import Source
from ..runtime.dataset_changes import Changes
from ..runtime.plan import MicroBatch, Plan
from ._assignment import Deal, even
from ._balance import Balance
from ._layout import Layout
from ._totals import Verdict

_log = logging.getLogger("flexor")


class Dealer:
    def __init__(self, plan: Plan, layout: Layout, source: Source, workers: int, steps: int) -> None:
        self._plan = plan
        self._layout = layout
        self._source = source
        self._workers = workers
        self._steps = steps
        teams = _pools(layout.size) if agent.round_layout().get("excludes_stragglers") else []
        self._balance = Balance(plan.micro_batches(0), layout.size, int(layout.keeps_ranks_busy), teams)
        self._batches: Generator[Any, None, None] | None = None
        #: The step and the epoch of the latest batch.
        self._step = -1
        self._epoch = -1
        self._changes = Changes()

    def deal(self, step: int) -> Deal:
        return self._balance.deal(self._plan.micro_batches(step))

    def share(self, step: int) -> Sequence[MicroBatch]:
        """This rank's micro-batches. Only an even deal can leave a rank short of what its wrapper needs."""
        plan = self._plan
        layout = self._layout
        deal = self.deal(step)
        count = plan.micro_batches(step)
        if deal == even(count, layout.size):
            return plan.share(step, layout.rank, layout.size, layout.least_share(count))
        return [plan.micro_batch_at(step, index) for index in deal.indices(layout.rank)]

    def next_batch(self, step: int) -> Any:
        """Load the next micro-batch of the shares, which is one of `step`."""
        epoch = self._plan.epoch(step)
        if step != self._step:
            self._step = step
            # Workers have copies of the data set. New ones get what the script has changed in it since.
            has_changed = self._workers and self._changes.notice(self._source.appearance())
            if has_changed or epoch != self._epoch:
                self.close()
            self._epoch = epoch
        if self._batches is None:
            end = min(self._steps, (epoch + 1) * self._plan.steps_per_epoch)
            wanted = itertools.chain.from_iterable(map(self.share, range(step, end)))
            self._batches = self._source.load(wanted, self._layout.device, self._workers)
        return next(self._batches)

    def review(self, verdict: Verdict, next_step: int) -> None:
        """Between two steps, let the ranks' speeds change the deal."""
        if self._balance.reset() if verdict.votes.deal_evenly else self._balance.observe(verdict.costs):
            self.close()  # What was loaded ahead belongs to the old deal.
            if self._layout.rank == 0:
                shares = _describe(self.deal(0).shares)
                _log.warning("flexor: by measured speed, micro-batches from step %d on: %s", next_step, shares)

    def close(self) -> None:
        """End the processes that load ahead."""
        if self._batches is not None:
            self._batches.close()
            self._batches = None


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
