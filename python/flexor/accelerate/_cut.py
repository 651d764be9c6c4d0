"""Cuts one pipeline stage out of a model. The model's own `forward` still runs on every stage.

The modules of other stages are replaced by stand-ins. The stand-in just before this stage's layers returns the received
activations, and the one just after them ends the pass. So each stage computes its own masks and positions, and they
need not be sent.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..strategy import Strategy, StrategyError
from ._architecture import ATTRIBUTE, Architecture, find, self_contained

T = TypeVar("T")


def check(model: nn.Module, architecture: Architecture, layers: Mapping[str, nn.Module], strategy: Strategy) -> None:
    stages = strategy.mesh.pipeline if strategy.mesh else 1
    kind = type(model).__name__
    if (split := strategy.layer_split) and (len(split) != stages or min(split) < 1):
        raise StrategyError(f"layerSplit is {list(split)}, and must give each of the {stages} stages a layer or more")
    if stages == 1:
        return
    if not architecture.layers:
        raise StrategyError(
            f"mesh.pipeline is {stages}, and nothing says where to cut a {kind}: "
            f"give it a `{ATTRIBUTE}` with `layers`, or set mesh.pipeline to 1"
        )
    if sharing := sorted(layers.keys() - self_contained(model, layers)):
        raise StrategyError(f"`{sharing[0]}` shares parameters with the rest of {kind}: set mesh.pipeline to 1")
    if len(layers) < stages:
        raise StrategyError(f"mesh.pipeline is {stages}, and {kind} has {len(layers)} layers: each stage needs one")
    for name in find(model, [*architecture.first, *architecture.last]):
        if f"{architecture.layers}.".startswith(f"{name}.") or name.startswith(f"{architecture.layers}."):
            raise StrategyError(f"`{name}` overlaps the layers, so it can be in neither `first` nor `last`")


class OuterModules:
    """Which stages hold the modules outside the layers, such as the embedding and the head.

    A stage also keeps a module from the other end of the model if that is tied to one that it needs. The weight then
    has the same names on each stage as in the whole model, and so does its optimizer state in a checkpoint.
    """

    def __init__(self, model: nn.Module, architecture: Architecture, stages: int) -> None:
        first = find(model, architecture.first)
        last = find(model, architecture.last)
        needs = {name: {0} for name in first} | {name: {stages - 1} for name in last}
        inside = tuple(f"{name}." for name in (*needs, architecture.layers))
        outside = {it for name, it in model.named_parameters(remove_duplicate=False) if not name.startswith(inside)}
        owns = {name: set(module.parameters()) for name, module in (first | last).items()}

        needed_on = self._stages_of_parameters(needs, owns, outside, stages)
        #: The stages that keep each module of `first` and `last`.
        self.stages_of = {name: needs[name].union(*(needed_on[each] for each in owns[name])) for name in needs}
        holders = self._stages_of_parameters(self.stages_of, owns, outside, stages)
        #: For each parameter that is on several stages, those stages.
        self.shared = {name: sorted(holders[it]) for name, it in model.named_parameters() if len(holders[it]) > 1}

    @staticmethod
    def _stages_of_parameters(
        places: Mapping[str, set[int]], owns: Mapping[str, set[T]], everywhere: set[T], stages: int
    ) -> dict[T, set[int]]:
        """The stages of each parameter, given those of each module."""
        found = defaultdict(set, {each: set(range(stages)) for each in everywhere})
        for name, parameters in owns.items():
            for each in parameters:
                found[each] |= places[name]
        return found


class StandIn(nn.Module):
    """Replaces a module of another stage. It has no parameters, but exposes that module's other attributes."""

    def __init__(self, module: nn.Module, act: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_absent=module.to("meta"), _act=act)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_act"](*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{type(vars(self)['_absent']).__name__} on another stage"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        return getattr(vars(self)["_absent"], name)


def shape_only(module: nn.Module, dtype: torch.dtype | None, device: torch.device) -> StandIn:
    """A stand-in whose outputs have the right shape and dtype. They are NaN, so any use of their values shows."""

    def blank(like: Tensor) -> Tensor:
        return torch.full_like(like, math.nan if like.is_floating_point() else 0, device=device)

    def act(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
        with torch.no_grad():
            return tree_map_only(Tensor, blank, module(*args, **kwargs))

    stand_in = StandIn(module, act)
    module.to(dtype=dtype)
    return stand_in
