"""When to take a snapshot."""

import math
from collections.abc import Callable
from typing import Literal

from .data import check_integer

#: The share of the training time that snapshots may add.
OVERHEAD = 0.02
#: The same where the job can lose a pod and go on in place, so that only the loss of all needs a snapshot.
RARE_OVERHEAD = 0.002
#: The most unspent allowance that is kept.
RESERVE_SECONDS = 0.2
#: Snapshots take turns in two slots. The first in each also sets its memory up, so its time is not counted.
UNCHARGED = 2
#: Over about this many snapshots a slow one's time is averaged. Otherwise a long gap with no snapshot would follow it.
SPREAD = 8


class Cadence:
    """With "auto", training earns an allowance of time, and snapshots are taken while they have not overdrawn it."""

    def __init__(self, every: int | Literal["auto"]) -> None:
        if isinstance(every, str) and every != "auto":
            raise ValueError(f'`snapshot_every` is {every!r}, and must be "auto" or a number of steps')
        self._every = None if every == "auto" else check_integer("snapshot_every", every, minimum=1)
        self._overhead = OVERHEAD
        self._balance = 0.0
        self._usual_cost = math.inf
        self._taken = 0
        self._last_ended: float | None = None

    def is_due(self, finished_steps: int, now: float, would_wait: Callable[[], bool] = lambda: False) -> bool:
        """With "auto", a snapshot that `would_wait` for the last one is put off."""
        return finished_steps % self._every == 0 if self._every else self._allowance(now) >= 0 and not would_wait()

    def set_overhead(self, overhead: float, now: float) -> None:
        """It counts from `now`, so that a higher one brings no burst of snapshots for the time before."""
        if overhead != self._overhead and self._last_ended is not None:
            self._balance = min(self._allowance(now), 0.0)
            self._last_ended = now
        self._overhead = overhead

    def record(self, began: float, ended: float) -> None:
        """Charge a snapshot's time to the allowance."""
        if self._taken <= UNCHARGED:
            self._usual_cost = min(self._usual_cost, ended - began)
        else:
            self._usual_cost += (ended - began - self._usual_cost) / SPREAD
        if self._taken >= UNCHARGED:
            self._balance = min(self._allowance(began) - self._usual_cost, RESERVE_SECONDS)
        self._taken += 1
        self._last_ended = ended

    def _allowance(self, now: float) -> float:
        return 0.0 if self._last_ended is None else self._balance + self._overhead * (now - self._last_ended)
