"""When to take a snapshot."""

from typing import Literal

from ._plan import check_integer

#: The share of the training time that snapshots may add.
OVERHEAD = 0.02
#: How much unspent allowance is kept, so that one slow snapshot among cheap ones makes no gap.
RESERVE_SECONDS = 0.2
#: Snapshots take turns in two slots. The first in each also sets its memory up, and says little about the next.
UNTIMED = 2


class Cadence:
    """With "auto", training earns an allowance of time, and snapshots are taken while they have not overdrawn it."""

    def __init__(self, every: int | Literal["auto"]) -> None:
        if isinstance(every, str) and every != "auto":
            raise ValueError(f'`snapshot_every` is {every!r}, and must be "auto" or a number of steps')
        self._every = None if every == "auto" else check_integer("snapshot_every", every, least=1)
        self._balance, self._taken = 0.0, 0
        self._last_ended: float | None = None

    def is_due(self, finished_steps: int, now: float) -> bool:
        return finished_steps % self._every == 0 if self._every else self._allowance(now) >= 0

    def record(self, began: float, ended: float) -> None:
        self._taken += 1
        if self._taken > UNTIMED:
            self._balance = min(self._allowance(began) - (ended - began), RESERVE_SECONDS)
        self._last_ended = ended

    def _allowance(self, now: float) -> float:
        return 0.0 if self._last_ended is None else self._balance + OVERHEAD * (now - self._last_ended)
