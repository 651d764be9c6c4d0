"""Which rank computes which micro-batch of a step."""

import functools
import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

#: The most micro-batches that a rank computes in one turn. With `exact`, it holds a gradient for each.
LONGEST_TURN = 4

#: The seconds that each rank takes for a micro-batch.
Costs = tuple[float, ...]


@dataclass(frozen=True)
class Assignment:
    """Micro-batches are numbered turn by turn, and within a turn rank by rank. A turn takes all ranks about as long."""

    #: For each turn, how many micro-batches each rank computes in it.
    turns: tuple[tuple[int, ...], ...]

    @functools.cached_property
    def shares(self) -> tuple[int, ...]:
        """How many micro-batches each rank computes."""
        return tuple(map(sum, zip(*self.turns, strict=True)))

    def indices(self, rank: int) -> list[int]:
        indices: list[int] = []
        assigned = 0
        for turn in self.turns:
            first = assigned + sum(turn[:rank])
            indices += range(first, first + turn[rank])
            assigned += sum(turn)
        return indices

    def seconds(self, costs: Sequence[float]) -> float:
        """The slowest rank's time."""
        return max(share * cost for share, cost in zip(self.shares, costs, strict=True))


@functools.lru_cache(maxsize=8)
def even(micro_batches: int, size: int) -> Assignment:
    """Each rank gets every `size`th micro-batch."""
    firsts = range(0, micro_batches, size)
    return Assignment(tuple(tuple(int(first + rank < micro_batches) for rank in range(size)) for first in firsts))


@functools.lru_cache(maxsize=8)
def weighted(micro_batches: int, costs: Costs, minimum: int = 0) -> Assignment:
    """The assignment in which the slowest rank is done soonest, of those that give each rank `minimum` or more."""
    if micro_batches <= minimum * len(costs):
        return even(micro_batches, len(costs))
    # Micro-batches are alike, so it is optimal to give each to the rank that would finish it first.
    shares = [minimum] * len(costs)
    finishes = sorted(((minimum + 1) * cost, rank) for rank, cost in enumerate(costs))
    for _ in range(micro_batches - sum(shares)):
        _, rank = finishes[0]
        shares[rank] += 1
        heapq.heapreplace(finishes, ((shares[rank] + 1) * costs[rank], rank))

    turns = max(min(filter(None, shares)), math.ceil(max(shares) / LONGEST_TURN))
    return Assignment(
        tuple(tuple(share * (at + 1) // turns - share * at // turns for share in shares) for at in range(turns))
    )
