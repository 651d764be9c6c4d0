"""Finds the schedulers and optimizers that steer a loop's training, and that the script has left out of its state."""

import gc
import weakref
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..checkpoint.state import PerRank, is_stateful
from ..runtime import script
from ..runtime.attributes.saved import PlainScheduler, ambiguous_schedulers
from ._custom_schedulers import attributes_behind_rates, set_up_flags

#: How the key of such a scheduler begins in a checkpoint.
PREFIX = "loop's "


def holders_of_optimizers(state: Mapping[str, Any]) -> list[Any]:
    """The objects that have one of the state's optimizers as an attribute. Only the garbage collector knows them."""
    held = _held_by(state)
    targets = [each for each in held.values() if isinstance(each, Optimizer)]
    referrers = [*gc.get_referrers(*targets), *(each for each in held.values() if not isinstance(each, Optimizer))]
    # An object may refer to an optimizer through its `__dict__`, which takes a second search. Each search walks the
    # whole heap, so skip that one where possible.
    known = {id(getattr(each, "__dict__", each)) for each in held.values()}
    attributes = [each for each in referrers if type(each) is dict and id(each) not in known and "__name__" not in each]
    if attributes:
        referrers += gc.get_referrers(*attributes)
    wanted = set(map(id, targets))
    found = {id(each): each for each in referrers if isinstance(getattr(each, "__dict__", None), dict)}
    return [each for each in found.values() if not wanted.isdisjoint(map(id, vars(each).values()))]


def schedulers(state: Mapping[str, Any], holders: list[Any]) -> dict[str, Any]:
    """The schedulers with a `state_dict` that `state` does not hold, under keys that a restart gives them again."""
    held = _held_by(state)
    found = [each for each in holders if _is_scheduler(each) and is_stateful(each)]
    inner = {key for each in found for key in _held_by(vars(each)) if key != id(each)}
    named: dict[str, Any] = {}
    for scheduler in found:
        if id(scheduler) in held or id(scheduler) in inner:
            continue
        if (key := PREFIX + type(scheduler).__name__) in named:
            raise ambiguous_schedulers(scheduler)
        named[key] = scheduler
    return named


def plain_schedulers(state: Mapping[str, Any], holders: list[Any]) -> list[PlainScheduler]:
    """The schedulers whose state is in attributes that no snapshot has, as (name, scheduler, attribute names)."""
    held = _held_by(state)
    positions = {id(each): position for position, each in enumerate(optimizers(state))}
    found: list[PlainScheduler] = []
    # For each class and optimizer, the settings that tell its schedulers apart.
    seen: dict[str, list[str]] = {}
    for holder in sorted(holders, key=_settings_of):
        owned = [positions[id(each)] for each in vars(holder).values() if id(each) in positions]
        if owned and (names := _unsaved_attributes(holder, is_held=id(holder) in held)):
            kind = f"{type(holder).__name__} of optimizer {min(owned)}"
            seen.setdefault(kind, []).append(settings := _settings_of(holder))
            found.append((f"{kind} #{seen[kind].index(settings) + 1}", holder, names))
    known = held.keys() | set(map(id, holders))
    for frame in script.frames():  # Some are given the optimizer at each call, and do not hold it.
        for name, item in script.variables(frame).items():
            if id(item) not in known and type(item).__dictoffset__ and (names := attributes_behind_rates(item)):
                known.add(id(item))
                found.append((f"{type(item).__name__} in {name}", item, names))
    return [(name, item, set(names) - set_up_flags(item)) for name, item, names in found]


def is_held_by(state: Mapping[str, Any], item: object) -> bool:
    return id(item) in _held_by(state)


def optimizers(state: Mapping[str, Any]) -> list[Optimizer]:
    """The optimizers in `state`, at any depth."""
    return [each for each in _held_by(state).values() if isinstance(each, Optimizer)]


class OptimizerGuard:
    """A hook on every optimizer's step. It refuses a second optimizer whose work a restart or a resize would change."""

    def __init__(self, parameters: Iterable[Tensor], state: Callable[[], Mapping[str, Any]], size: int) -> None:
        self._parameters = set(parameters)
        self._size = size
        self._state = state
        #: The loop's current step.
        self.step = 0
        self._first_seen: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._accepted: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._made_in_training: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def record_new(self, optimizer: Optimizer, *_: object, **__: object) -> None:
        self._made_in_training.add(optimizer)

    def review_step(self, has_own_stepped: bool) -> bool:
        """Whether there is a new optimizer that the next step may refuse.

        A restart from a snapshot that is taken before that step would never create the optimizer.
        """
        new = [each for each in self._made_in_training if self._first_seen.get(each) == self.step]
        held = _held_by(self._state()) if new else {}
        unsaved = [each for each in new if id(each) not in held]
        for optimizer in () if has_own_stepped else unsaved:
            if any(each in self._parameters for group in optimizer.param_groups for each in group["params"]):
                raise RuntimeError(
                    f"in step {self.step} an optimizer that training has made stepped in place of the loop's, "
                    "and a restart would go on without it: end the loop there, and make a second Loop with the new one"
                )
        return bool(unsaved)

    def __call__(self, optimizer: Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling() or optimizer in self._accepted:
            return
        if self._first_seen.setdefault(optimizer, self.step) == self.step:
            return
        state = self._state()
        second = f"a second optimizer, of the class {type(optimizer).__name__},"
        trained = (each for group in optimizer.param_groups for each in group["params"] if each.grad is not None)
        outside = {each for each in trained if isinstance(each, nn.Parameter)} - self._parameters
        is_saved = id(optimizer) in _held_by(state)
        if outside and (not is_saved or (self._size > 1 and not outside.isdisjoint(_unreduced_in(state)))):
            raise RuntimeError(
                f"{second} trains parameters that are not in `model`, so their gradients are not reduced over the "
                "ranks: pass all models to Loop as one `nn.ModuleDict`, and that optimizer in `state`. "
                "If each rank is to train its own, put both in `state` as `flexor.PerRank`"
            )
        if not is_saved and any(it and each in self._parameters for each, it in optimizer.state.items()):
            raise RuntimeError(
                f"{second} trains the model and would lose its state at a restart: "
                'pass it to Loop, as in `state={"second": optimizer}`'
            )
        self._accepted.add(optimizer)


def _unsaved_attributes(holder: Any, is_held: bool) -> Set[str]:
    names = attributes_behind_rates(holder)
    if not (names or _is_scheduler(holder)):
        return names
    if not is_stateful(holder):
        return names | set(vars(holder) if _is_scheduler(holder) else ())
    if names and (is_held or _is_scheduler(holder)):  # A wrapper's `state_dict` may be just its optimizer's.
        saved = holder.state_dict()
        numbers = {name for name, value in vars(holder).items() if isinstance(value, int | float)}
        return names & numbers - set(saved if isinstance(saved, Mapping) else ())
    return names


def _settings_of(holder: object) -> str:
    return repr([each for each in vars(holder).values() if isinstance(each, int | float | str)])


def _unreduced_in(item: object) -> list[Tensor]:
    """The parameters of the modules in a state, but for those that DDP, FSDP2 or PerRank takes care of."""
    if isinstance(item, Mapping | list | tuple):
        return [
            each for child in (item.values() if isinstance(item, Mapping) else item) for each in _unreduced_in(child)
        ]
    if not isinstance(item, nn.Module) or any(isinstance(each, DistributedDataParallel) for each in item.modules()):
        return []
    return [each for each in item.parameters() if not isinstance(each, DTensor)]


def _is_scheduler(item: object) -> bool:
    """Not all schedulers have PyTorch's base class. An object with `step` that also holds a model is a trainer."""
    if isinstance(item, LRScheduler):
        return True
    if isinstance(item, Optimizer | nn.Module) or not callable(getattr(type(item), "step", None)):
        return False
    return hasattr(item, "__dict__") and not _has_model(vars(item))


def _has_model(attributes: dict[str, Any]) -> bool:
    return any(isinstance(each, nn.Module) for each in attributes.values())


def _held_by(root: object) -> dict[int, Any]:
    """The objects with state in `root`, at any depth, by their `id`."""
    held: dict[int, Any] = {}
    pending = [root]
    while pending:
        item = pending.pop()
        if id(item) in held or isinstance(item, nn.Module | Tensor | type):
            continue
        if isinstance(item, Mapping):
            pending += item.values()
        elif isinstance(item, list | tuple):
            pending += item
        elif is_stateful(item) or isinstance(item, PerRank):
            pending += [it for name, it in getattr(item, "__dict__", {}).items() if name != "state"]
        else:
            continue
        held[id(item)] = item
    return held
