"""What Flexor needs to know of a model to divide it."""

import dataclasses
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from ..strategy import StrategyError
from . import _transformers

#: The attribute in which a model describes itself, as a dict of `Architecture`'s fields.
ATTRIBUTE = "flexor_architecture"


@dataclass(frozen=True)
class Architecture:
    """Modules are named as in `named_modules`. In a name, `*` matches any one component."""

    #: The ModuleList or Sequential of layers. Each takes the hidden state as its first argument, and returns it.
    layers: str | None = None
    #: The modules that only the first stage of a pipeline needs.
    first: Sequence[str] = ()
    #: The modules that only the last stage needs.
    last: Sequence[str] = ()
    #: How tensor parallelism splits each module. The others stay whole.
    tensor: Mapping[str, str] = field(default_factory=dict)
    heads: int | None = None
    key_value_heads: int | None = None
    #: The modules that hold a layer's experts, stacked along the first dimension of each parameter of their own.
    experts: Sequence[str] = ()


def architecture_of(model: nn.Module) -> Architecture:
    """The model's own description, with defaults from transformers and from Flexor's layers."""
    own = getattr(model, ATTRIBUTE, {})
    known = [each.name for each in dataclasses.fields(Architecture)]
    if not isinstance(own, Mapping):
        raise StrategyError(f"`{ATTRIBUTE}` is a {type(own).__name__}, and must be a dict of {', '.join(known)}")
    if unknown := [key for key in own if key not in known]:
        raise StrategyError(f"`{ATTRIBUTE}` has the unknown key {unknown[0]!r}: its keys are {', '.join(known)}")
    lists = {key: [own[key]] for key in ("first", "last", "experts") if isinstance(own.get(key), str)}
    stated = Architecture(**{**own, **lists})
    for pattern in filter(None, [stated.layers, *stated.first, *stated.last, *stated.tensor, *stated.experts]):
        if not find(model, [pattern]):
            raise StrategyError(f"`{ATTRIBUTE}` names {pattern!r}, and {type(model).__name__} has no such module")
    if stated.layers and not _is_stack(dict(model.named_modules()).get(stated.layers)):
        raise StrategyError(f"`{ATTRIBUTE}` has {stated.layers!r} for `layers`: name one ModuleList or Sequential")
    described = _transformers.describe(model)
    ours = [name for name, module in model.named_modules() if is_our_moe(module)]
    described["experts"] = [*described.get("experts", ()), *ours]
    return Architecture(**{**described, **own, **lists})


def is_our_moe(module: nn.Module) -> bool:
    """Whether it is a `kernels.MoE`. It avoids importing the kernels for a model that does not use them."""
    kernels = sys.modules.get("flexor.kernels")
    return kernels is not None and isinstance(module, kernels.MoE)


def find(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Module]:
    """The modules that any of the patterns names."""
    return {name: module for name, module in model.named_modules() if any(matches(name, it) for it in patterns)}


def matches(name: str, pattern: str) -> bool:
    if not name:  # the model itself
        return not pattern
    parts = name.split(".")
    wanted = pattern.split(".")
    return len(parts) == len(wanted) and all(it in ("*", part) for part, it in zip(parts, wanted, strict=True))


def layers_of(model: nn.Module, architecture: Architecture) -> dict[str, nn.Module]:
    """The units of sharding, recomputation and compilation.

    If the model does not name them, they are the children of its outermost ModuleLists and Sequentials.
    """
    if architecture.layers:
        return find(model, [f"{architecture.layers}.*"])
    return dict(_guess_layers(model, ""))


def self_contained(model: nn.Module, layers: Mapping[str, nn.Module]) -> list[str]:
    """The layers that share no parameter with the rest of the model."""
    uses = Counter(each for _, each in model.named_parameters(remove_duplicate=False))
    inside = {
        name: Counter(it for _, it in layer.named_parameters(remove_duplicate=False)) for name, layer in layers.items()
    }
    return [name for name, own in inside.items() if all(uses[each] == count for each, count in own.items())]


def _guess_layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    children = {
        prefix + name: child for name, child in module.named_children() if next(child.parameters(), None) is not None
    }
    is_repeated = len({type(child) for child in children.values()}) == 1
    is_stack = len(children) > 1 and (isinstance(module, nn.Sequential) or (_is_stack(module) and is_repeated))
    for name, child in children.items():
        if is_stack and type(child).forward is not nn.Module.forward:
            yield name, child
        else:
            yield from _guess_layers(child, f"{name}.")


def _is_stack(module: nn.Module | None) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)
