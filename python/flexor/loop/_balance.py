"""When to deal the micro-batches differently. It has no clock: all ranks feed it the same numbers, and so agree."""

import math
import statistics
from collections.abc import Sequence

from ._assignment import Costs, Deal, even, weighted

#: A window of measurements has at least so many steps, and so much work on the slowest rank.
WINDOW_STEPS = 6
WINDOW_SECONDS = 0.5
#: Ranks whose costs are all within this factor are alike.
ALIKE = 1.15
#: A weighted deal must save this part of a step's time, by so many standard errors.
LEAST_GAIN = 0.03
CONFIDENCE = 3.0
#: A rank that has had no work for so many windows may have recovered, and is tried again.
MEMORY_WINDOWS = 200


class Balance:
    """Each window proposes a deal, and the next one tests it. So noise that suggests a deal cannot also confirm it."""

    def __init__(self, micro_batches: int, size: int, least: int = 0, teams: Sequence[range] = ()) -> None:
        """`micro_batches` are those of a whole step. `least` is the share below which no rank is pushed.

        The ranks of each of `teams` are dealt alike, so that a slow one among them stays in plain sight.
        """
        self._teams = teams
        self._micro_batches = micro_batches
        self._size = size
        self._least = least
        #: The costs behind the deal in use and the proposed one. None stands for the even deal.
        self._adopted: Costs | None = None
        self._proposed: Costs | None = None
        self._window: list[Sequence[float]] = []
        self._window_seconds = 0.0
        self._windows = 0
        #: For each rank that has been measured: its latest cost, and in which window.
        self._known: dict[int, tuple[float, int]] = {}

    def deal(self, micro_batches: int) -> Deal:
        """For a step that has so many."""
        return self._deal(micro_batches, self._adopted)

    def observe(self, costs: Sequence[float]) -> bool:
        """Take one step's seconds for a micro-batch on each rank, or 0 if unknown. Return whether the deal changes."""
        if not any(costs):
            return False
        costs = self._levelled(costs)
        self._window.append(costs)
        self._window_seconds += self.deal(self._micro_batches).seconds(costs)
        if len(self._window) < WINDOW_STEPS or self._window_seconds < WINDOW_SECONDS:
            return False

        typical = self._typical_costs()
        changes = self._is_proposal_better(typical)
        if changes:
            self._adopted = self._proposed
        self._proposed = None if max(typical) <= ALIKE * min(typical) else typical
        self._window = []
        self._window_seconds = 0.0
        self._windows = self._windows + 1
        return changes

    def reset(self) -> bool:
        """Go back to the even deal, and return whether that is a change."""
        changes = self._adopted is not None
        self._adopted = self._proposed = None
        return changes

    def _deal(self, micro_batches: int, costs: Costs | None) -> Deal:
        return even(micro_batches, self._size) if costs is None else weighted(micro_batches, costs, self._least)

    def _levelled(self, costs: Sequence[float]) -> Sequence[float]:
        levelled = list(costs)
        for team in self._teams:
            typical = statistics.median_low([costs[rank] for rank in team if costs[rank]] or [0.0])
            levelled[team.start : team.stop] = [typical] * len(team)
        return levelled

    def _typical_costs(self) -> Costs:
        """A rank of which nothing is known is taken to be as fast as any, so that it gets its chance."""
        for rank, column in enumerate(zip(*self._window, strict=True)):
            if measured := [cost for cost in column if cost]:
                self._known[rank] = statistics.median(measured), self._windows
        known = {rank: cost for rank, (cost, window) in self._known.items() if self._windows - window < MEMORY_WINDOWS}
        fastest = min(known.values())
        return tuple(known.get(rank, fastest) for rank in range(self._size))

    def _is_proposal_better(self, typical: Costs) -> bool:
        if self._proposed == self._adopted:
            return False
        current = self.deal(self._micro_batches)
        proposal = self._deal(self._micro_batches, self._proposed)
        steps = ([cost or usual for cost, usual in zip(costs, typical, strict=True)] for costs in self._window)
        gains = [math.log(current.seconds(costs) / proposal.seconds(costs)) for costs in steps]
        if self._proposed is None:  # The even deal need only be about as good.
            return statistics.fmean(gains) > -LEAST_GAIN / 2
        return statistics.fmean(gains) - CONFIDENCE * statistics.stdev(gains) / math.sqrt(len(gains)) > LEAST_GAIN
