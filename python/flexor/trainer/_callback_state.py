"""Carries the numbers that a script's own callbacks keep, such as a best loss and a patience, over a restart.

The rules differ on purpose from those for a model's attributes in `runtime/attributes`. A callback keeps containers
too, saves them as JSON, and all ranks get rank 0's. A module keeps only numbers and tensors, and each rank its own.
"""

import collections
import itertools
import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from ..checkpoint import values
from ..runtime.attributes.mutation import MUTABLE, filled, is_plain_tensor, version_of
from ._record import named_callbacks

#: The most numbers in an attribute that is kept, unless it is a plain list.
_MAX_NUMBERS = 4096
_CONTAINERS = (list, tuple, set, collections.deque)
_DICTS = (dict, collections.defaultdict, collections.Counter)


class _Unsaved(NamedTuple):
    """An attribute that is not kept, with a count that changes when it is changed in place."""

    value: object
    changes: int

    def is_same_as(self, earlier: "_Unsaved | None") -> bool:
        return earlier is not None and self.value is earlier.value and self.changes == earlier.changes


class CallbackState:
    """The numbers, small tensors and containers of those that have changed since the first step began.

    What a callback sets before that is its configuration, or belongs to the process. So do most flags. A callback
    that has also changed anything else keeps nothing, since its numbers may not fit the rest after a restart.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        #: By callback and attribute, as they were loaded.
        self._saved: dict[str, dict[str, Any]] = {}
        self._initial: dict[str, dict[str, Any]] | None = None
        self._unsaved: dict[str, dict[str, _Unsaved]] = {}
        self._warned: set[str] = set()

    def resume(self, text: str) -> None:
        self._saved = json.loads(text)

    def begin(self) -> None:
        """Call it before each step. A callback may reset itself as training begins, so only then is it filled."""
        if self._initial is not None:
            return
        self._initial = {name: _numbers_in(attributes) for name, attributes in self._callbacks()}
        self._unsaved = {name: _unsaved_in(attributes) for name, attributes in self._callbacks()}
        for name, attributes in self._callbacks():
            uses = collections.Counter(map(id, attributes.values()))
            for key, value in self._saved.get(name, {}).items():
                # A container that several attributes share cannot be filled in place for each.
                is_shared = uses[id(attributes.get(key))] > 1
                attributes[key] = filled(None if is_shared else attributes.get(key), self._decoded(value))

    def to_json(self) -> str:
        self.begin()
        assert self._initial is not None
        changed: dict[str, dict[str, Any]] = {}
        for name, attributes in self._callbacks():
            initial = self._initial.get(name, {})
            numbers = {key: it for key, it in _numbers_in(attributes).items() if it != initial.get(key)}
            if numbers and self._has_only_numbers(name, attributes):
                changed[name] = numbers
        return json.dumps(changed)

    def _has_only_numbers(self, name: str, attributes: dict[str, Any]) -> bool:
        before = self._unsaved.get(name, {})
        keys = [key for key, it in _unsaved_in(attributes).items() if not it.is_same_as(before.get(key))]
        if keys and name not in self._warned and self._trainer.args.process_index == 0:
            self._warned.add(name)
            warnings.warn(
                f"The callback {name.split()[0]} changes `{keys[0]}`, which cannot be kept, so a restart begins it "
                "anew. To keep its state, make it an `ExportableState`.",
                stacklevel=1,
            )
        return not keys

    def _decoded(self, encoded: Any) -> Any:
        def tensor_of(item: tuple[Any, ...]) -> Tensor:
            _, elements, dtype, is_on_host = item
            return torch.tensor(elements, dtype=dtype, device="cpu" if is_on_host else self._trainer.args.device)

        return _replaced(values.decode(encoded), lambda it: type(it) is tuple and it[:1] == ("tensor",), tensor_of)

    def _callbacks(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((name, getattr(it, "__dict__", {})) for name, it in named_callbacks(self._trainer, _is_scripts_own))


def _is_scripts_own(callback: object) -> bool:
    """One that exports its state is saved through that."""
    is_built_in = type(callback).__module__.startswith(("transformers.", "flexor."))
    return not (is_built_in or isinstance(callback, ExportableState))


def _numbers_in(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copies of the attributes that can be kept, in JSON's types."""

    def plain(tensor: Tensor) -> tuple[Any, ...]:
        return "tensor", tensor.tolist(), tensor.dtype, tensor.is_cpu

    lists = {key: list(it) for key, it in attributes.items() if _is_list_of_numbers(it)}
    kept = {key: it for key, it in attributes.items() if key not in lists and _is_kept(it)}
    return lists | {key: values.encode(_replaced(it, torch.is_tensor, plain), key) for key, it in kept.items()}


def _replaced(item: Any, is_wanted: Callable[[Any], bool], replace: Callable[[Any], Any]) -> Any:
    if is_wanted(item):
        return replace(item)
    if isinstance(item, dict):
        copy = item.copy()
        dict.update(copy, {key: _replaced(it, is_wanted, replace) for key, it in item.items()})
        return copy
    if type(item) not in _CONTAINERS:
        return item
    items = [_replaced(each, is_wanted, replace) for each in item]
    return collections.deque(items, item.maxlen) if type(item) is collections.deque else type(item)(items)


def _unsaved_in(attributes: dict[str, Any]) -> dict[str, _Unsaved]:
    def changes(it: object) -> int:
        if isinstance(it, Tensor):
            return version_of(it)
        return len(it) if isinstance(it, MUTABLE) else 0

    unsaved = {key: it for key, it in attributes.items() if not (_is_kept(it) or isinstance(it, bool | None))}
    return {key: _Unsaved(it, changes(it)) for key, it in unsaved.items()}


def _is_kept(item: object) -> bool:
    if _is_list_of_numbers(item):
        return True
    pending = [item]
    room = _MAX_NUMBERS
    while pending and room >= 0:
        each: Any = pending.pop()
        if is_plain_tensor(each):
            room -= each.numel() - 1
        elif type(each) in _CONTAINERS or _is_plain_dict(each):
            room -= len(each)
            pending += itertools.islice(each.values() if isinstance(each, dict) else each, _MAX_NUMBERS)
        elif isinstance(each, bool) or not isinstance(each, int | float | numpy.integer | numpy.floating):
            return False
    return room >= 0


def _is_list_of_numbers(item: object) -> bool:
    return type(item) is list and all(issubclass(it, int | float) and it is not bool for it in set(map(type, item)))


def _is_plain_dict(item: Any) -> bool:
    is_plain = type(item) in _DICTS and getattr(item, "default_factory", None) in (None, int, float, list)
    return is_plain and all(isinstance(key, str | int) for key in item)
