"""Refuses calls of PyTorch's that would hang or mislead inside a loop, before they do."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.nn.utils import clip_grad

from ..runtime import collectives
from ..runtime.resizable_group import COLLECTIVES, ResizableGroup


class CollectiveGuard:
    """Refuses a collective in every micro-batch when ranks have different numbers of them, which would hang."""

    def __init__(self) -> None:
        #: The current micro-batch's index among this rank's, or None while no code of the script's is working on one.
        self.position: int | None = None
        self._shares: tuple[int, ...] = ()
        self._first_position: int | None = None

    def begin(self, shares: tuple[int, ...]) -> None:
        """`shares` are how many micro-batches each rank runs in the step, with padding."""
        self._shares = shares
        self._first_position = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for owner, name in itertools.product((dist.ProcessGroup, ResizableGroup), COLLECTIVES):
                patches.enter_context(preceded(owner, name, self._check))
            yield

    def _check(self, group: dist.ProcessGroup, *_: object, **__: object) -> None:
        if self.position is None or group.size() != collectives.size():
            return
        if self._first_position is None:
            self._first_position = self.position
        fewest = min(self._shares)
        if self.position >= fewest and (fewest == 0 or self._first_position < self.position):
            raise RuntimeError(
                f"the script runs a collective in each micro-batch, and in this step ranks have from {fewest} to "
                f"{max(self._shares)} of them: move it after the batches. Or pass `balance=False` and "
                "`drop_last=True`, and have every size divide the micro-batches evenly"
            )


def no_clipping_by_stage() -> contextlib.AbstractContextManager[None]:
    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError(
            "PyTorch's `clip_grad_norm_` would take the norm of one pipeline stage: call `flexor.clip_grad_norm_`"
        )

    return preceded(clip_grad, "_get_total_norm", refuse)


@contextlib.contextmanager
def preceded(owner: object, name: str, check: Callable[..., None]) -> Iterator[None]:
    """Have `check` called with the arguments of each call of a function, just before it."""
    if (stored := vars(owner).get(name)) is None:
        yield
        return
    original = getattr(owner, name)

    @functools.wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, checked)
    try:
        yield
    finally:
        if vars(owner)[name] is checked:  # Two loops may end in any order.
            setattr(owner, name, stored)
