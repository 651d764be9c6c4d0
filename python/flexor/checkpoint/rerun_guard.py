"""Keeps a script's second run from taking the first one's result, when neither Checkpointer names a path."""

import ast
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

#: A checkpoint path, and then the file and line of each call that led to a load, the innermost first.
Site = tuple[object, ...]

#: The optimizers of the runs that this process has finished.
_finished: dict[Site, "weakref.WeakSet[Optimizer]"] = {}


class RerunGuard:
    """Refuses a load of new optimizers from the call site of an earlier run that has ended with `wait`.

    That is what the second fold of a cross-validation does. An evaluation loads no optimizer, or does so elsewhere.
    A function that is called from a second line may be a further stage, so it is refused only if it saves nothing.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._site: Site | None = None
        #: Whether another run has finished after the same line loaded it, and this one has yet to save.
        self._may_repeat = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def before_load(self, optimizers: Iterable[Optimizer]) -> None:
        if self._site is not None or not (loaded := weakref.WeakSet(optimizers)) or hasattr(sys, "ps1"):
            return
        frames = list(script.callers())
        site = (self._path, *((each.f_code.co_filename, each.f_lineno) for each in frames))
        refusal = _refusal_file(site)
        is_repeated = site in _finished and _finished[site].isdisjoint(loaded) and not _is_retrying(frames)
        if is_repeated or (refusal and refusal.exists()):
            raise _refuse(site)
        self._site = site
        self._optimizers = loaded
        same_load = [optimizers for other, optimizers in _finished.items() if other != site and other[:2] == site[:2]]
        self._may_repeat = any(each.isdisjoint(loaded) for each in same_load)

    def finish(self) -> None:
        if self._site is None:
            return
        if self._may_repeat:
            raise _refuse(self._site)
        _finished[self._site] = self._optimizers

    def reopen(self) -> None:
        """The script saves again, so its last `wait` was not the end of the run."""
        self._may_repeat = False
        if self._site is not None:
            _finished.pop(self._site, None)


def _refuse(site: Site) -> CheckpointError:
    if refusal := _refusal_file(site):
        refusal.touch()
    return CheckpointError(
        f"this script has already trained another model to its end at {site[0]}, and this load would take "
        "that result: give each Checkpointer a path of its own. To go on from that run, pass its path"
    )


def _is_retrying(frames: list[FrameType]) -> bool:
    """Whether the innermost loop is a retry. One around a loop over folds does not make those the same run."""
    for frame in frames:
        nodes = script.nodes_around(frame)
        for node in reversed(nodes):
            if loops := [node] if isinstance(node, ast.For | ast.While) else getattr(node, "generators", []):
                return script.is_retry(loops[-1], nodes)
    return False


def _refusal_file(site: Site) -> pathlib.Path | None:
    """A file that makes a refusal last as long as the agent. A restarted script may skip the run that it finished."""
    keeper = os.environ.get("FLEXOR_KEEPER")
    return pathlib.Path(keeper).with_name(f"refused-{zlib.crc32(os.fsencode(repr(site)))}") if keeper else None
