"""After a resize, finds which rank owns each parameter's optimizer state.

In optimizers such as Muon, only one rank keeps the state of a parameter.

Only the optimizer knows the new owners, so a load gives the state to every rank. If a step then changes one rank's copy
and not another's, the unchanged copy is dropped. Otherwise the copies would differ between ranks, and the next resize
would be refused.
"""

from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from .ranks import Ranks
from .state import Flat, local_optimizer


class _Copy(NamedTuple):
    optimizer: Optimizer
    parameter: torch.Tensor
    #: The entries of its state as they were loaded, each with its version, which counts changes in place.
    loaded: list[tuple[Any, int]]

    def is_untouched(self) -> bool:
        now = _entries(self.optimizer, self.parameter)
        return len(now) == len(self.loaded) and all(
            a is b and before == after for (a, before), (b, after) in zip(self.loaded, now, strict=True)
        )


class Ownership:
    def __init__(self) -> None:
        self._copies: dict[str, _Copy] = {}
        self._is_pending = False

    def after_load(self, flat: Flat, is_resized: bool) -> None:
        loaded = set(map(id, flat.optimizers.values()))
        self._copies = {key: copy for key, copy in self._copies.items() if id(copy.optimizer) not in loaded}
        self._is_pending |= is_resized
        for key, optimizer in flat.optimizers.items() if is_resized else ():
            # PyTorch's optimizers have no owners. They also leave state unchanged if this rank has no gradient.
            if local_optimizer(optimizer) is optimizer and not type(optimizer).__module__.startswith("torch."):
                for name, parameter in flat.parameters.items():
                    if entries := _entries(optimizer, parameter):
                        self._copies[f"{key}/state/{name}"] = _Copy(optimizer, parameter, entries)

    def agree_again(self) -> None:
        """Have all ranks compare at the next save, since a new one cannot know whether the others still would."""
        self._is_pending = True

    def drop_unowned(self, ranks: Ranks) -> None:
        """Drop the copies that other ranks own. It is collective until some rank has updated each parameter's state."""
        if not self._is_pending:
            return
        untouched = {key for key, copy in self._copies.items() if copy.is_untouched()}
        mine = self._copies.keys() - untouched, untouched
        stepped, waiting = ranks.combine(mine, lambda a, b: (a[0] | b[0], a[1] | b[1]))
        for key in untouched & stepped:
            self._copies[key].optimizer.state.pop(self._copies[key].parameter, None)
        self._copies = {key: self._copies[key] for key in untouched - stepped}
        self._is_pending = bool(waiting - stepped)


def _entries(optimizer: Optimizer, parameter: torch.Tensor) -> list[tuple[Any, int]]:
    leaves = tree_leaves(optimizer.state.get(parameter, {}))
    return [(it, it._version if isinstance(it, torch.Tensor) and not it.is_inference() else 0) for it in leaves]
