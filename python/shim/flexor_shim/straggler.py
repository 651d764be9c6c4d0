"""Straggler detection: samples how much of its time a worker is busy, and not waiting for others in a collective.

The results go to `agent/src/straggler.rs`.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from . import flight_recorder

#: A window closes once it has both.
_MIN_SAMPLES = 100
_MIN_STEPS = 3
#: How late NCCL's count of finished collectives is on average: half of its watchdog's period.
_LAG_S = 0.05


class BusyTimeSampler:
    def __init__(self, steps: Callable[[], int]) -> None:
        self._steps = steps
        self._first_step = 0
        self._samples = 0
        self._busy = 0

    def next_interval(self) -> float:
        """The seconds until the next sample. It is random, so that samples do not fall in step with training."""
        return os.urandom(1)[0] / 2550 if self._steps() else 1.0

    def sample(self) -> int | None:
        """Sample once. At the end of a window, return the percentage of its samples with no collective pending."""
        if not (steps := self._steps()) or (is_busy := _is_busy()) is None:
            self._first_step = steps
            return None
        self._samples += 1
        self._busy += is_busy
        if self._samples < _MIN_SAMPLES or steps < self._first_step + _MIN_STEPS:
            return None
        percent = 100 * self._busy // self._samples
        self._first_step = steps
        self._samples = 0
        self._busy = 0
        return percent


def _is_busy() -> bool | None:
    """Whether no collective is pending, or None if there has never been one.

    NCCL's count of finished collectives lags, so by that count a rank with short steps always has one pending. So what
    has begun by now is compared with what has finished a little later, which errs equally in both directions. CUDA's
    events would tell exactly, but a query may block, and may spoil the capture of a graph.
    """
    try:
        on_host = flight_recorder.counts(flight_recorder.GLOO)
        on_device = flight_recorder.counts(flight_recorder.NCCL)
    finally:
        time.sleep(_LAG_S)
    if not on_host and not on_device:
        return None
    if any(each.completed != each.begun for each in on_host.values()):
        return False
    pending = {group: each.begun for group, each in on_device.items() if each.completed != each.begun}
    later = flight_recorder.counts(flight_recorder.NCCL) if pending else {}
    # Sends and receives are numbered apart from collectives, so a count may also fall.
    return all(later[it].completed >= begun or later[it].completed == later[it].begun for it, begun in pending.items())
