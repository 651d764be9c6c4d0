"""All that the ranks must agree on in a step, in one small collective."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime import collectives


class Votes(NamedTuple):
    """One rank's wishes or, in a `Verdict`, whether any rank has them."""

    pause: bool
    skip_snapshot: bool
    deal_evenly: bool


@dataclass(frozen=True)
class Verdict:
    loss: float
    count: float
    votes: Votes
    used: list[bool]
    #: Each rank's seconds for a micro-batch in the step before, or 0 if it timed none.
    costs: list[float]


class Tally:
    """Each micro-batch has a column that one rank fills, so the totals do not depend on the order of the sum."""

    def __init__(self, micro_batches: int, device: torch.device) -> None:
        self._losses = torch.zeros(micro_batches, dtype=torch.float64, device=device)
        self._counts = [0.0] * micro_batches

    def record(self, index: int, loss: Tensor, count: float) -> None:
        self._losses[index] = loss.detach().reshape(())
        self._counts[index] = count

    def share(self, votes: Votes, used: Sequence[bool], cost: float) -> Verdict:
        columns = len(self._counts)
        costs = [0.0] * collectives.size()
        costs[collectives.rank()] = cost
        row = torch.cat([self._losses, self._losses.new_tensor([*self._counts, *votes, *used, *costs])])
        collectives.add_up([row])
        values = row.tolist()
        costs = values[-len(costs) :]
        values = values[: -len(costs)]
        losses = values[:columns]
        counts = values[columns : 2 * columns]
        flags = [value > 0 for value in values[2 * columns :]]
        count = math.fsum(counts)
        loss = sum(loss * weight for loss, weight in zip(losses, counts, strict=True)) / count if count else 0.0
        return Verdict(loss, count, Votes(*flags[: len(votes)]), flags[len(votes) :], costs)
