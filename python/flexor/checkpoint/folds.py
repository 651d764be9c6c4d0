"""Keeps a script's second run from taking the first one's result, when neither Checkpointer names a path."""

import inspect
import os
import sys
import weakref
from collections.abc import Iterable

from torch.optim import Optimizer

from .errors import CheckpointError

#: A path, and the file and the line that loaded from it.
_Site = tuple[str, str, int]

#: The optimizers of the runs that this process has finished.
_finished: dict[_Site, "weakref.WeakSet[Optimizer]"] = {}


class Fold:
    """A run is repeated when the same line loads new optimizers, after the last ones were saved and waited for.

    Another try after an exception has not waited, and an evaluation loads no optimizer or does so on another line.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._site: _Site | None = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def before_load(self, optimizers: Iterable[Optimizer]) -> None:
        if self._site is not None or not (loaded := weakref.WeakSet(optimizers)) or hasattr(sys, "ps1"):
            return
        site = self._path, *_caller()
        if site in _finished and _finished[site].isdisjoint(loaded):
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
        """The script saves again or has raised, so that `wait` was not its last."""
        if self._site is not None:
            _finished.pop(self._site, None)


def _caller() -> tuple[str, int]:
    """The line that called `load`, which has decorators."""
    frame = inspect.currentframe()
    while frame and frame.f_back:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("flexor", "torch", "contextlib"):
            break
        frame = frame.f_back
    return (os.path.abspath(frame.f_code.co_filename), frame.f_lineno) if frame else ("", 0)
