"""Keeps a script's second run from taking the first one's result, when neither Checkpointer names a path."""

import ast
import dataclasses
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


@dataclasses.dataclass
class _Run:
    optimizers: "weakref.WeakSet[Optimizer]"
    #: Whether it has saved another step than the one that it loaded, in this process or before a restart.
    has_trained: bool = False


#: The runs that this process has finished.
_finished: dict[Site, _Run] = {}


class RerunGuard:
    """Refuses a load of new optimizers from the call site of an earlier run that has ended with `wait`.

    That is what the second fold of a cross-validation does. An evaluation loads no optimizer, or does so elsewhere.
    A function that is called from a second line may be a further stage, so it is refused only if it gets no further.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._site: Site | None = None
        self._run = _Run(weakref.WeakSet())
        self._loaded_step: int | None = None
        #: Whether another run has trained and finished after the same line loaded it.
        self._follows_another = False

    def before_load(self, optimizers: Iterable[Optimizer]) -> None:
        if self._site is not None or not (loaded := weakref.WeakSet(optimizers)) or hasattr(sys, "ps1"):
            return
        frames = list(script.callers())
        site = (self._path, *((each.f_code.co_filename, each.f_lineno) for each in frames))
        is_repeated = site in _finished and _finished[site].optimizers.isdisjoint(loaded) and not _is_retrying(frames)
        if is_repeated or _has_marker("refused", site):
            raise _refuse(site)
        self._site = site
        self._run = _Run(loaded, has_trained=_has_marker("trained", site))
        same_line = [run for other, run in _finished.items() if other != site and other[:2] == site[:2]]
        self._follows_another = any(run.has_trained and run.optimizers.isdisjoint(loaded) for run in same_line)

    def before_save(self, step: int) -> None:
        """The script's last `wait`, if there was one, was then not the end of the run."""
        if self._site is None:
            return
        _finished.pop(self._site, None)
        if step != self._loaded_step and not self._run.has_trained:
            self._run.has_trained = True
            _write_marker("trained", self._site)

    def after_load(self, step: int) -> None:
        self._loaded_step = step

    def finish(self) -> None:
        if self._site is None:
            return
        if self._follows_another and not self._run.has_trained:
            raise _refuse(self._site)
        _finished[self._site] = self._run


def _refuse(site: Site) -> CheckpointError:
    _write_marker("refused", site)
    return CheckpointError(
        f"this script has already trained another model to its end at {site[0]}, and this load would take "
        "that result: give each Checkpointer a path of its own. To go on from that run, pass its path"
    )


def _is_retrying(frames: list[FrameType]) -> bool:
    """Whether the innermost loop is a retry. One around a loop over folds does not make those the same run."""
    for frame in frames:
        nodes = script.nodes_around(frame)
        for node in reversed(nodes):
            if isinstance(node, ast.For) and frame.f_lineno <= (node.iter.end_lineno or 0):
                continue  # The load gives this loop its range, and is not repeated by it.
            if loops := [node] if isinstance(node, ast.For | ast.While) else getattr(node, "generators", []):
                return script.is_retry(loops[-1], nodes)
    return False


def _write_marker(event: str, site: Site) -> None:
    if file := _marker_file(event, site):
        file.touch()


def _has_marker(event: str, site: Site) -> bool:
    file = _marker_file(event, site)
    return file is not None and file.exists()


def _marker_file(event: str, site: Site) -> pathlib.Path | None:
    """A file that lasts as long as the agent, since a restarted script may skip or pass the run that it finished."""
    keeper = os.environ.get("FLEXOR_KEEPER")
    return pathlib.Path(keeper).with_name(f"{event}-{zlib.crc32(os.fsencode(repr(site)))}") if keeper else None
