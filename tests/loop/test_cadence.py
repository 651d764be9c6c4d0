from itertools import pairwise

import pytest
from flexor.runtime.cadence import Cadence


def snapshots(cadence, step_seconds, costs, steps=1000):
    """The steps after which a snapshot is taken, on a virtual clock. The last of `costs` repeats."""
    now = 0.0
    taken = []
    for step in range(1, steps + 1):
        now += step_seconds
        if cadence.is_due(step, now):
            cost = costs[min(len(taken), len(costs) - 1)]
            cadence.record(now, now + cost)
            now += cost
            taken.append(step)
    return taken


@pytest.mark.parametrize("step_seconds", [0.05, 1, 60])
def test_cheap_snapshots_are_taken_at_every_step(step_seconds):
    assert len(snapshots(Cadence("auto"), step_seconds, [0.019 * step_seconds])) == 1000


@pytest.mark.parametrize("cost", [0.03, 0.1, 0.5])
def test_dear_snapshots_add_two_percent(cost):
    assert len(snapshots(Cadence("auto"), 1, [cost])) * cost == pytest.approx(20, abs=3 * cost)


def test_neither_slow_first_snapshots_nor_a_later_hiccup_makes_a_gap():
    assert len(snapshots(Cadence("auto"), 1, [5, 5, *[0.001] * 50, 0.15, 0.001])) == 1000


def test_snapshots_of_uneven_cost_come_evenly_and_add_two_percent():
    costs = [0.04, 0.04, 0.4, *[0.04, 0.04, 0.04, 0.04, 0.4] * 100]
    taken = snapshots(Cadence("auto"), 1, costs)
    assert max(later - earlier for earlier, later in pairwise(taken)) <= 7  # The dear ones' own share is 20 steps.
    assert sum(costs[: len(taken)]) == pytest.approx(20, rel=0.1)


def test_auto_does_not_wait_for_the_last_snapshot():
    assert not Cadence("auto").is_due(4, 0, would_wait=lambda: True)


def test_a_number_of_steps_ignores_the_cost():
    assert snapshots(Cadence(4), 1, [10], steps=12) == [4, 8, 12]
    assert Cadence(4).is_due(4, 0, would_wait=lambda: True)
