"""Flattens a user's state into tensors and plain values.

The keys do not depend on the number of ranks, or on wrappers such as DDP.
"""

import collections
import contextlib
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from . import values
from .errors import CheckpointError

#: "weights" are tensors from a module's `state_dict()`, which does not say which of them are parameters.
Role = Literal["trained", "buffer", "weights", "data"]

#: The attributes in which torch.compile and activation checkpointing keep the module that they wrap.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass
class PerRank:
    """State that differs from rank to rank, and may still be loaded at another number of ranks.

    Each rank loads what the same rank saved. A rank that did not exist at the save keeps its `value`.
    """

    value: Any


class Leaf(NamedTuple):
    tensor: torch.Tensor
    role: Role


class Flat:
    """One rank's state, as tensors and plain values by key."""

    def __init__(self, state: Mapping[str, Any], rank: int) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f'state must be a dict, such as {{"model": model}}, and is a {type(state).__name__}')
        self.tensors: dict[str, Leaf] = {}
        #: In JSON's types. A container of tensors has {"keys": [...], "of": "dict"} here, or "list" or "tuple".
        self.values: dict[str, Any] = {}
        #: For each tensor that is tied to an earlier one, that one's key.
        self.aliases: dict[str, str] = {}
        self.modules: dict[str, nn.Module] = {}
        self.optimizers: dict[str, Optimizer] = {}
        #: The parameters themselves, which a `state_dict()` does not have, by key.
        self.parameters: dict[str, torch.Tensor] = {}
        #: For each optimizer, the names of the parameters in each group.
        self.groups: dict[str, list[list[str]]] = {}
        #: The objects that are loaded in place, such as modules and schedulers.
        self.objects: dict[str, Any] = {}
        #: The keys of the objects that are inside another object's `state_dict()`.
        self.nested: list[str] = []
        #: The keys at which an object refers back to one that holds it.
        self.cycles: set[str] = set()
        #: The original of each container and plain value. A loaded value takes its type from that.
        self.templates: dict[str, Any] = {}
        #: For an object whose `state_dict()` returns another object: that object, by key and the outer one's `id`.
        self.wrapped: dict[tuple[str, int], Any] = {}
        self._holders: list[int] = []
        self._rank = rank
        self._names: dict[Hashable, str] = {}
        #: Keeps alive the named tensors that are not in `tensors`. If one were freed, another could get its identity.
        self._replaced: list[torch.Tensor] = []
        for name, item in state.items():
            self._add(join("", name), item)
        # A DTensor in a `state_dict()` cannot be matched with its parameter, which would be saved twice.
        self._has_detached_shards = bool(self.optimizers) and any(
            isinstance(tensor, DTensor) and role != "trained" for tensor, role in self.tensors.values()
        )
        # Add optimizers last, because their parameters are named by the modules. It loops because one optimizer's state
        # may hold another optimizer.
        while pending := [key for key in self.optimizers if key not in self.groups]:
            for key in pending:
                self._add_optimizer(key, self.optimizers[key])

    def parameters_of(self, optimizer: Optimizer) -> dict[str, torch.Tensor]:
        """The parameters that this rank keeps state for, by name, in the order of the optimizer's `state_dict`."""
        return self._named(optimizer, _parameters(local_optimizer(optimizer)))

    def _named(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        positions = {id(each): f"#{position}" for position, each in enumerate(_parameters(optimizer))}
        return {self._names.get(identity(it)) or positions[id(it)]: it for it in parameters}

    def _add(self, key: str, item: Any, role: Role = "data") -> None:
        if isinstance(item, torch.Tensor):
            self._add_tensor(key, item, "trained" if isinstance(item, nn.Parameter) else role)
        elif is_object(item):
            self._add_object(key, item)
        elif is_live(item):
            self.templates[key] = item
            self._add_container(key, item, role)
        else:
            self.templates[key] = item
            self.values[key] = values.encode(item, key)

    def _add_container(self, key: str, container: Any, role: Role) -> None:
        names = [name for name, _ in children(container)]
        kind = "dict" if isinstance(container, Mapping) else "list" if isinstance(container, list) else "tuple"
        self.values[key] = {"keys": values.encode(names, key), "of": kind}
        role = "weights" if hasattr(container, "_metadata") else role
        for name, child in children(container):
            self._add(join(key, name), child, role)

    def _add_object(self, key: str, item: Any) -> None:
        if self.objects.setdefault(key, item) is item and self._holders:
            self.nested.append(key)
        if id(item) in self._holders:
            self.cycles.add(key)
        elif isinstance(item, nn.Module):
            self._add_module(key, item)
        elif optimizer := as_optimizer(item):
            self.optimizers[key] = optimizer
        elif isinstance(item, PerRank):
            self._add(f"{key}/@{self._rank}", item.value)
        elif isinstance(item, torch.Generator):
            self._add_tensor(key, item.get_state(), "data")
        else:
            if (content := item.state_dict()) is item:
                raise CheckpointError(f"the state_dict() of {key} is the object itself: have it return a dict")
            if is_object(content):
                self.wrapped[key, id(item)] = content
            self._holders.append(id(item))
            self._add(key, content)
            self._holders.pop()

    def _add_tensor(self, key: str, tensor: torch.Tensor, role: Role) -> None:
        if key in self.tensors:
            raise CheckpointError(f"two entries of the state are both called {key}: rename one")
        if is_lazy(tensor):
            self._names.setdefault(identity(tensor), key)
            return
        if (first := self._names.setdefault(identity(tensor), key)) != key:
            self.aliases[key] = first
        if role == "trained" and isinstance(tensor, nn.Parameter):
            self.parameters[key] = tensor
        if isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements):
            summed = [Replicate() if each.is_partial() else each for each in tensor.placements]
            self._replaced.append(tensor)
            tensor = tensor.redistribute(placements=summed)
        self.tensors[key] = Leaf(tensor, role)

    def _add_module(self, key: str, module: nn.Module) -> None:
        module = unwrapped(module)
        self.modules[key] = module
        for name, item in module.state_dict(keep_vars=True).items():
            self._add(module_key(key, name), item, "buffer")

    def _add_optimizer(self, key: str, optimizer: Optimizer) -> None:
        inner = local_optimizer(optimizer)
        with without_stray_state(inner) as strays:
            saved = inner.state_dict()
        all_parameters = self._named(optimizer, _parameters(optimizer))
        names = {id(parameter): name for name, parameter in all_parameters.items()}
        self.groups[key] = [
            [names[id(it)] for it in group["params"] if id(it) in names] for group in optimizer.param_groups
        ]
        for name, parameter in all_parameters.items():
            if not name.startswith("#"):
                self.parameters.setdefault(name, parameter)
            elif not (is_lazy(parameter) or (isinstance(parameter, DTensor) and self._has_detached_shards)):
                self.parameters[f"{key}/parameters/{name}"] = parameter
                self.tensors[f"{key}/parameters/{name}"] = Leaf(parameter, "trained")

        states = dict(saved["state"])
        for position, name in enumerate(all_parameters if inner is optimizer else self.parameters_of(optimizer)):
            if (state := states.pop(position, None)) is not None and not (isinstance(state, dict) and not state):
                self._add(f"{key}/state/{name}", state, "trained")
        for parameter, state in strays.items():
            if state and id(parameter) not in names and (stray := self._names.get(identity(parameter))):
                self._add(f"{key}/state/{stray}", state, "trained")
        groups = [
            {name: it for name, it in group.items() if name not in PARAMETER_KEYS} for group in optimizer.param_groups
        ]
        others = {name: it for name, it in saved.items() if name not in ("state", "param_groups")}
        self._add(f"{key}/settings", {"param_groups": groups, **others, **({"state": states} if states else {})})


#: The entries of a parameter group that say which parameters it has.
PARAMETER_KEYS = ("params", "param_names")


def join(key: str, name: object) -> str:
    escaped = str(name).replace("%", "%25").replace("/", "%2F").replace("@", "%40")
    return f"{key}/{escaped}" if key else escaped


def ancestors(key: str) -> list[str]:
    return [key[:at] for at, letter in enumerate(key) if letter == "/"]


def is_per_rank(key: str) -> bool:
    """Whether the key is inside a `PerRank`, or is an `own_key`. Any other `@` in a key is escaped."""
    return "/@" in key


def own_key(key: str, rank: int) -> str:
    """The key under which a rank saves its own copy of an entry that differs from the first rank's."""
    return f"{key}/@={rank}"


def module_key(key: str, name: str) -> str:
    return join(key, _WRAPPERS.sub("", name) if "_mod" in name else name)


def identity(tensor: torch.Tensor) -> Hashable:
    """A value that is equal for tied tensors, and for a parameter and its entry in a `state_dict()`."""
    if isinstance(tensor, DTensor) or is_lazy(tensor) or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()


def children(item: Any) -> Iterable[tuple[Any, Any]]:
    return item.items() if isinstance(item, Mapping) else enumerate(item) if isinstance(item, (list, tuple)) else ()


def is_stateful(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def is_object(item: Any) -> bool:
    return isinstance(item, (torch.Generator, PerRank)) or is_stateful(item)


def is_live(item: Any) -> bool:
    """Whether it is, or contains, something that is loaded in place."""
    if isinstance(item, torch.Tensor) or is_object(item):
        return True
    return any(is_live(child) for _, child in children(item))


def unwrapped(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module.get_submodule("_orig_mod")
        elif "_fsdp_wrapped_module" in module._modules:
            raise CheckpointError("FullyShardedDataParallel hides which elements a rank has: use fully_shard")
        else:
            return module


def as_optimizer(item: Any) -> Optimizer | None:
    """The optimizer, unwrapped if Accelerate has wrapped it, or None if `item` is not a plain optimizer.

    Other wrappers may have state of their own, so they are saved as ordinary objects.
    """
    if not isinstance(item, Optimizer):
        return None
    if isinstance(inner := vars(item).get("optimizer"), Optimizer):
        return as_optimizer(inner) if type(item).__name__ == "AcceleratedOptimizer" else None
    return item


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer that has this rank's state. For a ZeroRedundancyOptimizer, that is its inner optimizer."""
    return as_optimizer(vars(optimizer).get("optim")) or optimizer


@contextlib.contextmanager
def without_stray_state(optimizer: Optimizer) -> Iterator[dict[torch.Tensor, Any]]:
    """Temporarily remove, and yield, the state of parameters that are in no group. `state_dict` fails on it."""
    whole = optimizer.state
    members = set(map(id, _parameters(optimizer)))
    strays = {it: state for it, state in whole.items() if id(it) not in members and isinstance(it, torch.Tensor)}
    if not strays:
        yield strays
        return
    optimizer.state = collections.defaultdict(dict, {it: state for it, state in whole.items() if it not in strays})
    try:
        yield strays
    finally:
        optimizer.state = whole


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
