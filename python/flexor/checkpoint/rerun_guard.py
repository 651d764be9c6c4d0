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


class RerunGuard:
    """Refuses a load of new optimizers from the call site of an earlier run that has ended with `wait`.

    That is what the second fold of a cross-validation does. An evaluation loads no optimizer, or does so elsewhere.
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
        refusal = _refusal_file(site)
        is_repeated = site in _finished and _finished[site].isdisjoint(loaded) and not any(map(_retries, frames))
        if is_repeated or (refusal and refusal.exists()):
            if refusal:
                refusal.touch()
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
        """The script saves again, so its last `wait` was not the end of the run."""
        if self._site is not None:
            _finished.pop(self._site, None)


def _retries(frame: FrameType) -> bool:
    nodes = script.nodes_around(frame)
    return any(script.is_retry(each, nodes) for each in nodes)


def _refusal_file(site: str) -> pathlib.Path | None:
    """A file that makes a refusal last as long as the agent. A restarted script may skip the run that it finished."""
    keeper = os.environ.get("FLEXOR_KEEPER")
    return pathlib.Path(keeper).with_name(f"refused-{zlib.crc32(os.fsencode(site))}") if keeper else None
