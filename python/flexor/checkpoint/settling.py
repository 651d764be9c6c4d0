"""The ranks agree on the last snapshot's outcome: replicated, failed, or dropped because it is not finite."""

import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from .background import Background
from .errors import CheckpointError
from .history import Latest
from .keeper import Keeper
from .ranks import Ranks

#: How long a rank waits for its keeper before it runs a collective, which is the only way to notice that another rank
#: died.
_KEEPER_POLL_MS = 50
#: The most snapshots that a keeper keeps in memory because they are waiting for storage.
_MAX_PINS = 4
#: After this many snapshots in a row that are not finite, training is assumed to have diverged.
_MAX_POISONED = 3


class Settlement(NamedTuple):
    """What the ranks agree on before a save. The keeper's "reserve" request has these fields."""

    #: Identifies the next snapshot.
    stamp: int
    #: The stamp of the last snapshot, if it is complete and replicated.
    whole: int | None
    #: The stamps of the snapshots that are on their way to storage.
    pins: list[int]
    needs_plan: bool


class LastSnapshot:
    """Tracks the last snapshot.

    A snapshot is poisoned if a trained tensor in it is not finite. The keepers find that out after `save` has returned,
    and drop the snapshot.
    """

    def __init__(self, keeper: Keeper, ranks: Ranks, background: Background, latest: Latest, timeout: float) -> None:
        #: The last snapshot's stamp, or 0 if there has been no save since the last load.
        self.stamp = 0
        self._keeper = keeper
        self._ranks = ranks
        self._background = background
        self._latest = latest
        #: With no load, only this tells the keepers which of their earlier snapshots to keep.
        self._inherited = latest.whole or None
        self._timeout = timeout
        #: Why this rank's part is poisoned, and whether any rank's is.
        self._poison: str | None = None
        self._is_poisoned = False
        #: The steps of the saves since the last one that is known to be finite.
        self._unconfirmed_steps: list[int] = []

    def settle(self, step: int = 0, is_changed: bool = False) -> Settlement:
        """Wait until every rank's part has been checked and replicated, or has failed. It is collective.

        Before a save, `step` is the one to be saved, and `is_changed` says that this rank's state needs a new plan.
        """
        self._ranks.check_world()
        self._background.join()
        deadline = time.monotonic() + self._timeout
        while True:
            mine = self._keeper.ask("settle", max_wait_ms=_KEEPER_POLL_MS)
            poisoned, why = mine["poison"] or (None, None)
            self._poison = why if poisoned == self.stamp else None
            flags = [not mine["settled"], not mine["ok"], time.monotonic() > deadline, is_changed, bool(self._poison)]
            proposal = [mine["stamp"], *mine["pins"]] if self._ranks.rank == 0 else []
            numbers = self._ranks.greatest(
                [*map(int, flags), step, -step, *proposal, *[0] * (1 + _MAX_PINS - len(proposal))]
            )
            is_busy, has_failed, is_late, needs_plan, is_poisoned, highest, lowest, stamp, *pins = numbers
            if highest != -lowest:
                raise CheckpointError(f"one rank is at step {-lowest} and one at {highest}: all must save together")
            if not is_busy:
                self._is_poisoned = bool(is_poisoned)
                whole = self.stamp if self.stamp and not has_failed else None
                self._latest.whole = whole or self._latest.whole
                return Settlement(
                    stamp, whole if self.stamp else self._inherited, [pin for pin in pins if pin], bool(needs_plan)
                )
            if is_late:
                raise CheckpointError("the last snapshot is still being written: check the storage, or raise `timeout`")

    def check_is_finite(self) -> None:
        if self._is_poisoned:
            self._refuse("the last snapshot was dropped")

    def check_for_divergence(self, step: int, find_poison: Callable[[], str | None]) -> None:
        """Refuse the save of `step` if it is poisoned, and several before it were. It is collective."""
        if not self._is_poisoned:
            self._unconfirmed_steps.clear()
        elif (count := len(self._unconfirmed_steps)) >= _MAX_POISONED and any(self._ranks.each(find_poison)):
            self._refuse(f"the last {count} snapshots were dropped, all since step {self._unconfirmed_steps[0]}")
        self._unconfirmed_steps.append(step)

    def _refuse(self, what: str) -> NoReturn:
        why = next(filter(None, self._ranks.each(lambda: self._poison)))
        raise CheckpointError(
            f"{what} ({why}). Training has diverged: `load` the last finite snapshot, or mend the cause"
        )
