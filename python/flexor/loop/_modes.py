"""Follows which modules a script puts into evaluation mode or back while it trains, so that a restart can repeat it."""

from collections.abc import Mapping

from torch import nn

from ..checkpoint.state import module_key, unwrapped
from ..runtime.signals import gather


class Modes:
    """It compares only between steps, so an evaluation that ends in `train()` is not recorded."""

    def __init__(self, model: nn.Module) -> None:
        # The dot makes the name of a wrapper's inner module that of the wrapper.
        modules = unwrapped(model).named_modules()
        self._modules = {module_key("model", f"{name}."): module for name, module in modules}
        self._initial: dict[str, bool] = {}
        self._seen: list[bool] = []
        #: The modes that training has changed, on all ranks that have the module.
        self._changed: dict[str, bool] = {}
        #: `_changed` as it was when the latest step began.
        self._before_step: dict[str, bool] = {}

    def resume(self, record: Mapping[str, bool]) -> None:
        self._changed = dict(record)
        self._before_step = self._changed

    def begin(self) -> None:
        """The script may have set modes of its own since it made the loop."""
        self._initial = {name: module.training for name, module in self._modules.items()}
        for name in self._changed.keys() & self._modules.keys():
            self._modules[name].training = self._changed[name]
        self._seen = self._current()

    def has_changed(self) -> bool:
        return self._current() != self._seen

    def end_step(self, has_any_changed: bool) -> None:
        """It is collective if any rank's modes have changed."""
        self._before_step = self._changed
        if not has_any_changed:
            return
        self._seen = self._current()
        mine = {name: (module.training, self._initial[name]) for name, module in self._modules.items()}
        modes: dict[str, set[tuple[bool, bool]]] = {}
        for theirs in gather(mine):
            for name, pair in theirs.items():
                modes.setdefault(name, set()).add(pair)
        agreed = {name: pairs.pop() for name, pairs in modes.items() if len(pairs) == 1}
        self._changed = {name: now for name, (now, initial) in agreed.items() if now != initial}

    def record(self, is_final: bool) -> dict[str, bool]:
        """The last step may end in an evaluation. A run that continues from it must not start in that mode."""
        return self._before_step if is_final else self._changed

    def _current(self) -> list[bool]:
        return [module.training for module in self._modules.values()]
