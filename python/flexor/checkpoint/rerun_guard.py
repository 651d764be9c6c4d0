"""Stops a script's second run from loading the first run's result, when both use the default checkpoint path."""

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
    #: Whether it has saved a step other than the one that it loaded, in this process or before a restart.
    has_trained: bool = False


#: The runs that this process has finished.
_finished: dict[Site, _Run] = {}


class RerunGuard:
    """Refuses to load into new optimizers from the call site of an earlier run that has ended with `wait`.

    The second fold of a cross-validation would do that. An evaluation is not refused: it loads no optimizer, or loads
    from another call site. If the same `load` line is reached through different callers, the run may be a further stage
    of training. It is then refused only if it ends without having trained.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._site: Site | None = None
        self._run = _Run(weakref.WeakSet())
        self._loaded_step: int | None = None
        #: Whether another run was loaded by the same line, and has trained and finished.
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
        """A save shows that the run is not finished, even if the script has called `wait` before."""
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
    """Whether the innermost loop around the load is a retry loop.

    Outer loops are ignored: a retry loop around a loop over folds does not make the folds one run.
    """
    for frame in frames:
        nodes = script.nodes_around(frame)
        for node in reversed(nodes):
            if isinstance(node, ast.For) and frame.f_lineno <= (node.iter.end_lineno or 0):
                continue  # The load is in this loop's `in` expression, so the loop does not repeat it.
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
    """The file whose existence records that `event` happened at `site`, or None without an agent.

    It is beside the agent's keeper socket, so it survives a restart of the workers. That is needed because a restarted
    script may skip a finished run, or pass through it without training.
    """
    keeper = os.environ.get("FLEXOR_KEEPER")
    return pathlib.Path(keeper).with_name(f"{event}-{zlib.crc32(os.fsencode(repr(site)))}") if keeper else None
