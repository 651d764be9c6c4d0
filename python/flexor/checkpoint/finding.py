"""Finds the latest checkpoint that is not damaged."""

import logging
from collections.abc import Callable

from .contents import Found, gather_contents
from .errors import CheckpointError, DamagedError
from .keeper import Keeper, Message
from .ranks import Ranks
from .reading import Reader

_log = logging.getLogger("flexor")


class Finder:
    def __init__(self, path: str, keeper: Keeper, ranks: Ranks, reader: Reader) -> None:
        self._path = path
        self._keeper = keeper
        self._ranks = ranks
        self._reader = reader

    def latest_intact(self, step: int | None, attempt: Callable[[Found], None]) -> Found | None:
        """The latest checkpoint, or that of `step`, for which `attempt` raises no DamagedError. It is collective."""
        damage = []
        for origin in self._ranks.first(lambda: self._keeper.ask("find", step=step)["origins"]):
            try:
                attempt(found := self._select(origin))
                return found
            except DamagedError as error:
                damage.append(str(error))
                if self._ranks.rank == 0:
                    _log.warning("flexor: skipping the checkpoint of step %d: %s", origin["step"], error)
        if damage:
            raise CheckpointError(
                f"every checkpoint in {self._path} is damaged: {'; '.join(damage)}. "
                "Restore one, or to start from zero remove that folder"
            )
        return None

    def _select(self, origin: Message) -> Found:
        parts = self._ranks.each(lambda: self._keeper.ask("select", origin=origin)["parts"])[0]
        return Found(int(origin["step"]), gather_contents(parts, self._reader.summaries, self._ranks))
