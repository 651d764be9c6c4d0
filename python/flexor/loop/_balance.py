"""Decides when to reassign micro-batches by speed. It has no clock: all ranks give it the same numbers, and agree."""

import math
import statistics
from collections.abc import Sequence

from ._assignment import Assignment, Costs, even, weighted

#: A window of measurements has at least this many steps, and this much work on the slowest rank.
WINDOW_STEPS = 6
WINDOW_SECONDS = 0.5
#: Ranks whose costs are all within this factor are alike.
ALIKE = 1.15
#: A weighted assignment must save this part of a step's time, by this many standard errors.
MIN_GAIN = 0.03
CONFIDENCE = 3.0
#: A rank that has had no work for this many windows may have recovered, and is tried again.
MEMORY_WINDOWS = 200


class Balance:
    """One window of steps proposes an assignment and the next tests it, so one burst of noise cannot change it."""

    def __init__(self, micro_batches: int, size: int, minimum: int = 0, pools: Sequence[range] = ()) -> None:
        """`micro_batches` are those of a whole step. `minimum` is the share below which no rank is pushed.

        The ranks of each of `pools` get equal shares, so that a straggler among them can still be detected.
        """
        self._pools = pools
        self._micro_batches = micro_batches
        self._size = size
        self._least = minimum
        #: The costs behind the assignment in use and the proposed one. None stands for the even assignment.
        self._adopted: Costs | None = None
        self._proposed: Costs | None = None
        self._window: list[Sequence[float]] = []
        self._window_seconds = 0.0
        self._windows = 0
        #: For each rank that has been measured: its latest cost, and in which window.
        self._known: dict[int, tuple[float, int]] = {}

    def assignment(self, micro_batches: int) -> Assignment:
        """The assignment in force, for a step that has that many micro-batches."""
        return self._assignment(micro_batches, self._adopted)

    def observe(self, costs: Sequence[float]) -> bool:
        """Take each rank's seconds for a micro-batch in one step, or 0 if unknown. Return whether the shares change."""
        if not any(costs):
            return False
        costs = self._pool_medians(costs)
        self._window.append(costs)
        self._window_seconds += self.assignment(self._micro_batches).seconds(costs)
        if len(self._window) < WINDOW_STEPS or self._window_seconds < WINDOW_SECONDS:
            return False

        typical = self._typical_costs()
        changes = self._is_proposal_better(typical)
        if changes:
            self._adopted = self._proposed
        self._proposed = None if max(typical) <= ALIKE * min(typical) else typical
        self._window = []
        self._window_seconds = 0.0
        self._windows += 1
        return changes

    def reset(self) -> bool:
        """Go back to the even assignment, and return whether that is a change."""
        changes = self._adopted is not None
        self._adopted = None
        self._proposed = None
        return changes

    def _assignment(self, micro_batches: int, costs: Costs | None) -> Assignment:
        return even(micro_batches, self._size) if costs is None else weighted(micro_batches, costs, self._least)

    def _pool_medians(self, costs: Sequence[float]) -> Sequence[float]:
        medians = list(costs)
        for pool in self._pools:
            typical = statistics.median_low([costs[rank] for rank in pool if costs[rank]] or [0.0])
            medians[pool.start : pool.stop] = [typical] * len(pool)
        return medians

    def _typical_costs(self) -> Costs:
        """A rank with no recent measurement is assumed to be as fast as the fastest, so that it is given work."""
        for rank, column in enumerate(zip(*self._window, strict=True)):
            if measured := [cost for cost in column if cost]:
                self._known[rank] = statistics.median(measured), self._windows
        known = {rank: cost for rank, (cost, window) in self._known.items() if self._windows - window < MEMORY_WINDOWS}
        fastest = min(known.values())
        return tuple(known.get(rank, fastest) for rank in range(self._size))

    def _is_proposal_better(self, typical: Costs) -> bool:
        if self._proposed == self._adopted:
            return False
        current = self.assignment(self._micro_batches)
        proposal = self._assignment(self._micro_batches, self._proposed)
        steps = ([cost or usual for cost, usual in zip(costs, typical, strict=True)] for costs in self._window)
        gains = [math.log(current.seconds(costs) / proposal.seconds(costs)) for costs in steps]
        if self._proposed is None:  # The even assignment need only be about as good.
            return statistics.fmean(gains) > -MIN_GAIN / 2
        return statistics.fmean(gains) - CONFIDENCE * statistics.stdev(gains) / math.sqrt(len(gains)) > MIN_GAIN
