"""Adds up all that the ranks must agree on in a step, in one small collective."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime import collectives
from ..runtime.session import Vote


@dataclass(frozen=True)
class StepResult:
    """It is the same on all ranks."""

    loss: float
    count: float
    vote: Vote
    #: Whether any rank rules out shares by speed.
    needs_even_shares: bool
    #: For each parameter, whether any rank gave it a gradient.
    used: list[bool]
    #: Each rank's seconds for a micro-batch in the step before, or 0 if it timed none.
    costs: list[float]


class StepTotals:
    """Each micro-batch has a column that one rank fills, so the totals do not depend on the order of the sum."""

    def __init__(self, micro_batches: int, device: torch.device) -> None:
        self._losses = torch.zeros(micro_batches, dtype=torch.float64, device=device)
        self._counts = [0.0] * micro_batches

    def record(self, index: int, loss: Tensor, count: float) -> None:
        self._losses[index] = loss.detach().reshape(())
        self._counts[index] = count

    def reduce(self, vote: Vote, needs_even_shares: bool, used: Sequence[bool], cost: float) -> StepResult:
        """Combine this rank's values with those of the others. It is collective."""
        costs = [0.0] * collectives.size()
        costs[collectives.rank()] = cost
        on_host = [*self._counts, *vote, needs_even_shares, *used, *costs]
        row = torch.cat([self._losses, self._losses.new_tensor(on_host)])
        collectives.add_up([row])

        sums = iter(row.tolist())
        losses = list(itertools.islice(sums, len(self._counts)))
        counts = list(itertools.islice(sums, len(self._counts)))
        count = math.fsum(counts)
        return StepResult(
            loss=sum(loss * weight for loss, weight in zip(losses, counts, strict=True)) / count if count else 0.0,
            count=count,
            vote=Vote(*(next(sums) > 0 for _ in vote)),
            needs_even_shares=next(sums) > 0,
            used=[next(sums) > 0 for _ in used],
            costs=list(sums),
        )
