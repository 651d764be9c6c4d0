"""Keeps a script's second run from taking the first one's result, when neither Checkpointer names a path."""

import os
import pathlib
import sys
import weakref
import zlib
from collections.abc import Iterable
from types import FrameType

from torch.optim import Optimizer

from ..runtime import script
from .errors import CheckpointError

#: The optimizers of the runs that this process has finished, by their path and the calls that loaded them.
_finished: dict[str, "weakref.WeakSet[Optimizer]"] = {}


class Fold:
    """A run is repeated when the same calls load new optimizers, after the last ones were waited for.

    An evaluation loads no optimizer, or does so by another call.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._site: str | None = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def before_load(self, optimizers: Iterable[Optimizer]) -> None:
        if self._site is not None or not (loaded := weakref.WeakSet(optimizers)) or hasattr(sys, "ps1"):
            return
        frames = list(script.callers())
        site = repr([self._path, *((each.f_code.co_filename, each.f_lineno) for each in frames)])
        note = _note_of(site)
        is_repeated = site in _finished and _finished[site].isdisjoint(loaded) and not any(map(_retries, frames))
        if is_repeated or (note and note.exists()):
            if note:
                note.touch()
            raise CheckpointError(
                f"this script has already trained another model to its end at {self._path}, and this load would take "
                "that result: give each Checkpointer a path of its own. To go on from that run, pass its path"
            )
        self._site = site
        self._optimizers = loaded

    def finish(self) -> None:
        if self._site is not None:
            _finished[self._site] = self._optimizers

    def reopen(self) -> None:
        """The script saves again, so that `wait` was not its last."""
        if self._site is not None:
            _finished.pop(self._site, None)


def _retries(frame: FrameType) -> bool:
    nodes = script.nodes_around(frame)
    return any(script.is_retry(each, nodes) for each in nodes)


def _note_of(site: str) -> pathlib.Path | None:
    """A file that makes a refusal last as long as the agent. A restarted script may skip the run that it finished."""
    keeper = os.environ.get("FLEXOR_KEEPER")
    return pathlib.Path(keeper).with_name(f"refused-{zlib.crc32(os.fsencode(site))}") if keeper else None
