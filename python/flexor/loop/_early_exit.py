"""Finds out whether a script left its loop by `break` or by an exception. A generator gets GeneratorExit for both."""

import atexit
import dis
import inspect
import logging
import weakref
from collections.abc import Generator
from types import FrameType
from typing import Any

from ..runtime import collectives
from ..runtime.runs.run import Run

#: The instructions with which `break` and `return` drop a loop's iterator. Neither can raise.
_DROPS = {dis.opmap[name] for name in ("POP_TOP", "POP_ITER") if name in dis.opmap}
_RETURNS = {dis.opmap[name] for name in ("RETURN_VALUE", "RETURN_CONST") if name in dis.opmap}

_log = logging.getLogger("flexor")


def is_deliberate(frame: FrameType | None) -> bool:
    """Whether the generator that `frame` is closing was dropped by `break` or `return`.

    Generators that pass the steps on, such as a progress bar's, are being closed themselves, and are looked past.
    """
    while frame is not None:
        if frame.f_code.co_code[frame.f_lasti] in _DROPS:
            return True
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return False
        frame = frame.f_back
    return False


def check_at_exit(steps: "weakref.ref[Generator[Any, None, None]]", run: Run) -> None:
    """Log an error at exit if the script succeeds although its last loop never finished.

    Nothing is saved in that case, because it would not be safe. `islice` drops a loop in the same way at its end and on
    an error. A variable that holds the iterator hides a `break`. And the script may have changed the model since.
    """
    if (script := inspect.currentframe()) is None:
        return
    while script.f_back is not None:
        script = script.f_back
    is_first = collectives.rank() == 0

    def check() -> None:
        if (generator := steps()) is not None and not generator.gi_running:  # type: ignore[attr-defined]
            generator.close()
        if is_first and run.is_left_unstored and script.f_code.co_code[script.f_lasti] in _RETURNS:
            _log.error(
                "flexor: the script left its loop in step %d by an exception or in a way that the loop cannot see, so "
                "%s lacks the steps since the last snapshot. To end early, call `loop.stop()`",
                *(run.finished_steps, run.path),
            )

    atexit.register(check)
