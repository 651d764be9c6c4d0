"""Tells a `break` from an exception. A generator gets the same GeneratorExit for both."""

import dis
import gc
import inspect
import os
import threading
import weakref
from collections.abc import Generator
from types import FrameType, TracebackType
from typing import Any


def _opcodes(*names: str) -> set[int]:
    return {dis.opmap[name] for name in names if name in dis.opmap}


#: The instructions with which `break` and `return` drop a loop's iterator. Neither can raise.
_DROPS = _opcodes("POP_TOP", "POP_ITER", "END_FOR")
#: Here `islice` or `zip` drops it at its own end, but another iterator may also have raised.
_ADVANCES = _opcodes("FOR_ITER")
_RETURNS = _opcodes("RETURN_VALUE", "RETURN_CONST")

_Steps = Generator[Any, None, None]


def is_deliberate(frame: FrameType | None) -> bool:
    """Whether the generator that `frame` is closing was dropped by the script's choice.

    Generators that pass the steps on, such as a progress bar's, are being closed themselves, and are looked past.
    """
    while frame is not None:
        if _opcode(frame) in _DROPS or frame.f_code is _close_deliberately.__code__:
            return True
        if _opcode(frame) in _ADVANCES:
            return not _is_raising(frame)
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return False
        frame = frame.f_back
    return False


def close_at_exit(steps: "weakref.ref[_Steps]") -> None:
    """A variable may hold the iterator through a `break`, as `bar = tqdm(enumerate(loop))` does."""
    if threading.current_thread() is not threading.main_thread() or (script := inspect.currentframe()) is None:
        return
    while script.f_back is not None:
        script = script.f_back
    pid = os.getpid()

    def close() -> None:
        if os.getpid() != pid:
            return
        if _opcode(script) in _RETURNS:
            _close_deliberately(steps)
        elif (generator := steps()) is not None:
            generator.close()

    # Unlike those of `atexit`, it runs while a save can still start its threads.
    vars(threading)["_register_atexit"](close)


def _close_deliberately(steps: "weakref.ref[_Steps]") -> None:
    if (generator := steps()) is not None:
        generator.close()


def _opcode(frame: FrameType) -> int:
    return frame.f_code.co_code[frame.f_lasti]


def _is_raising(frame: FrameType) -> bool:
    """An exception gets its traceback before the frame lets go of anything."""
    traces = (each for each in gc.get_referrers(frame) if isinstance(each, TracebackType))
    return any(each.tb_frame is frame and each.tb_lasti == frame.f_lasti for each in traces)
