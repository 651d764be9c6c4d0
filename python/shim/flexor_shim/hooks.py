"""Tells the agent what an unchanged script does: its steps, its saves, its imports and its last exception."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import signal
import sys
from collections.abc import Callable
from types import ModuleType, TracebackType
from typing import Any

from . import agent, exits, imports, settings, watchdog
from .straggler import BusyTimeSampler
from .usage import BatchSizeCounter


class StepCounter:
    """Counts one step for each turn of the training loop, however many optimizers step in it.

    One optimizer leads, and only its steps count. Another takes over when it steps twice with no step of the leader.
    """

    def __init__(self) -> None:
        self.count = 0
        #: The count when the current round began, or None between two rounds.
        self.earlier: int | None = 0
        self.follows_a_save = False
        self._leader: int | None = None
        self._others: set[int] = set()
        self._is_in_step = False

    def before(self, optimizer: object, *_: object) -> None:
        if _is_compiling():
            return
        self._is_in_step = True
        if self.follows_a_save:
            self.follows_a_save = False
            agent.send_and_wait("step_begin")

    def after(self, optimizer: object, *_: object) -> None:
        # An optimizer that wraps another, or calls its base class, ends twice for one step.
        if _is_compiling() or not self._is_in_step:
            return
        self._is_in_step = False
        if self._leader in (None, id(optimizer)) or id(optimizer) in self._others:
            self._leader = id(optimizer)
            self._others.clear()
            self.count += 1
            if self.count == 1:  # Below a wrapper, only a step shows which process trains.
                watchdog.start(BusyTimeSampler(lambda: self.count))
            if self.earlier is not None:
                agent.send_nowait("step_end", steps=self.count - self.earlier)
            if samples := _batch_size.step_ends():
                agent.send("batch_size", samples=samples)
        else:
            self._others.add(id(optimizer))


def install() -> None:
    """Hook PyTorch as it is imported. Nothing is reported before `start`."""
    _watcher.install()
    sys.excepthook = functools.partial(_report_exception, sys.excepthook)


def start() -> None:
    """Begin to report to the agent that the environment names."""
    agent.start()
    settings.note_start()
    if not _is_worker():
        return  # A process that the worker started: its imports and exceptions are not the worker's.

    watchdog.start(BusyTimeSampler(lambda: _steps.count))
    at_start = dict(os.environ)

    def report_import(module: str) -> None:
        # Later imports do not delay a restart's first step.
        if _steps.count == 0:
            env = imports.changes(at_start, os.environ)
            agent.send("import", target=module, env=env, follows_code=True, changed_settings=settings.changed())

    _watcher.on_import = report_import
    os.register_at_fork(after_in_child=lambda: setattr(_watcher, "on_import", None))
    exits.watch(lambda code: agent.send("exiting", code=code))


def begin_save(collective: bool) -> Callable[[bool], None]:
    """Report that a save begins, and return the function that reports whether it succeeded."""

    def report_end(ok: bool) -> None:
        _steps.follows_a_save = True
        agent.send("save_end", collective=collective, ok=ok)

    agent.send_and_wait("save_begin", collective=collective)
    return report_end


def suspend_step_reports() -> None:
    _steps.earlier = None


def restart_step_reports() -> None:
    """For a worker that goes on in another round, whose steps are counted from 0."""
    _steps.earlier = _steps.count


def _is_worker() -> bool:
    return os.getsid(0) == os.getpid()


def _report_exception(
    next_hook: Callable[..., object], kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if _is_worker():
        # PyTorch's SIGCHLD handler raises when a data loader's process ends, which would replace this exception.
        # A script that calls this hook itself goes on, and keeps its handler.
        if getattr(sys, "last_value", None) is error:
            with contextlib.suppress(Exception):
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        _watcher.on_import = None
        import traceback

        text = "".join(traceback.format_exception(kind, error, trace))[-8192:]
        agent.send("raised", traceback=text.encode(errors="replace").decode())
    next_hook(kind, error, trace)


def _is_compiling() -> bool:
    compiler = getattr(sys.modules["torch"], "compiler", None)
    return hasattr(compiler, "is_compiling") and compiler.is_compiling()  # type: ignore[union-attr]


def _hook_optimizers(module: ModuleType) -> None:
    if hasattr(module, "register_optimizer_step_post_hook"):
        module.register_optimizer_step_pre_hook(_steps.before)
        module.register_optimizer_step_post_hook(_steps.after)


def _hook_saves(*names: str, collective: bool = False) -> Callable[[ModuleType], None]:
    def hook(module: ModuleType) -> None:
        for name in filter(functools.partial(hasattr, module), names):
            setattr(module, name, _reporting(getattr(module, name), collective))

    return hook


def _reporting(save: Callable[..., Any], collective: bool) -> Callable[..., Any]:
    @functools.wraps(save)
    def reported_save(*args: Any, **kwargs: Any) -> Any:
        if not _is_checkpoint(args[1] if len(args) > 1 else kwargs.get("f")):
            return save(*args, **kwargs)
        report_end = begin_save(collective)
        try:
            result = save(*args, **kwargs)
        except BaseException:
            report_end(False)
            raise
        future = getattr(result, "upload_completion", result)
        if hasattr(future, "add_done_callback"):
            future.add_done_callback(lambda done: report_end(not done.cancelled() and not done.exception()))
        else:
            report_end(True)
        return result

    return reported_save


def _is_checkpoint(target: object) -> bool:
    """Pickling a tensor calls `torch.save` too, and so may a data set that caches its samples."""
    data = sys.modules.get("torch.utils.data")
    return not isinstance(target, io.BytesIO) and (data is None or data.get_worker_info() is None)


_steps = StepCounter()
_batch_size = BatchSizeCounter()
_watcher = imports.Watcher(
    {
        "torch.optim.optimizer": _hook_optimizers,
        "torch.utils.data.dataloader": _batch_size.hook,
        "torch.serialization": _hook_saves("save"),
        "safetensors.torch": _hook_saves("save_file"),
        # Lightning has `torch.save` write to memory, and then writes that out.
        "lightning.fabric.utilities.cloud_io": _hook_saves("_atomic_save"),
        "lightning_fabric.utilities.cloud_io": _hook_saves("_atomic_save"),
        "torch.distributed.checkpoint.state_dict_saver": _hook_saves(
            "save", "async_save", "save_state_dict", collective=True
        ),
    }
)
