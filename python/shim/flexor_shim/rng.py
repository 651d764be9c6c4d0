"""Keeps the global random generators as a cold start would have them."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .imports import Watcher

#: What seeding each generator changes. For numpy and PyTorch a draw changes it too.
_STATES: dict[str, Callable[[Any], object]] = {
    "random": lambda module: module.getstate()[1][:-1],
    "numpy.random": lambda module: [bytes(module.get_state()[1]), module.get_state()[2]],
    "torch": lambda module: module.get_rng_state().tolist(),
}


class RngWatch:
    """Notices an import that seeds a generator, or draws from one."""

    def __init__(self) -> None:
        self._states: dict[str, object] = {}
        random.seed()
        random.random()  # After its first draw, the next few hundred move only its position.
        self._position = random.getstate()[1][-1]
        self._watcher = Watcher(dict.fromkeys(_STATES, self._record_state))
        self._watcher.install()

    def finish(self) -> str | None:
        """The module of a generator that has been seeded or used, apart from a few draws from `random`."""
        sys.meta_path.remove(self._watcher)
        return next((name for name, state in self._states.items() if _STATES[name](sys.modules[name]) != state), None)

    def has_drawn(self) -> bool:
        return bool(random.getstate()[1][-1] != self._position)

    def _record_state(self, module: ModuleType) -> None:
        self._states[module.__name__] = _STATES[module.__name__](module)


def reseed() -> None:
    """Reseed numpy and PyTorch, or every rank would repeat the standby's numbers. `random` reseeds itself in a fork."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
