"""Carries the numbers that a script's own callbacks keep, such as a best loss and a patience, over a restart."""

import collections
import json
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from transformers import Trainer
from transformers.trainer_callback import ExportableState

from ._record import named_callbacks


class _Other(NamedTuple):
    """An attribute that is not kept, with a count that changes when it is changed in place."""

    value: object
    changes: int

    def is_same_as(self, earlier: "_Other | None") -> bool:
        return earlier is not None and self.value is earlier.value and self.changes == earlier.changes


class Counters:
    """Those attributes that are numbers or lists of numbers, and that have changed since the first step began.

    What a callback sets before that is its configuration, or belongs to the process. So do most flags. A callback
    that has also changed anything else keeps nothing, since its numbers may not fit the rest after a restart.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        #: By callback and attribute, as they were loaded.
        self._saved: dict[str, dict[str, Any]] = {}
        self._initial: dict[str, dict[str, Any]] | None = None
        self._others: dict[str, dict[str, _Other]] = {}
        self._warned: set[str] = set()

    def resume(self, text: str) -> None:
        self._saved = json.loads(text)

    def begin(self) -> None:
        """Call it before each step. A callback may reset itself as training begins, so only then is it filled."""
        if self._initial is not None:
            return
        self._initial = {name: _numbers_in(attributes) for name, attributes in self._callbacks()}
        self._others = {name: _others_in(attributes) for name, attributes in self._callbacks()}
        for name, attributes in self._callbacks():
            for key, value in self._saved.get(name, {}).items():
                if type(attributes.get(key)) is type(value) is list:
                    attributes[key][:] = value  # The script may hold the list too.
                else:
                    attributes[key] = value

    def text(self) -> str:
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
        before = self._others.get(name, {})
        keys = [key for key, it in _others_in(attributes).items() if not it.is_same_as(before.get(key))]
        if keys and name not in self._warned and self._trainer.args.process_index == 0:
            self._warned.add(name)
            warnings.warn(
                f"The callback {name.split()[0]} changes `{keys[0]}`, which is no number, so a restart begins it anew. "
                "To keep its state, make it an `ExportableState`.",
                stacklevel=1,
            )
        return not keys

    def _callbacks(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return ((name, getattr(it, "__dict__", {})) for name, it in named_callbacks(self._trainer, _is_scripts_own))


def _is_scripts_own(callback: object) -> bool:
    """One that exports its state is saved through that."""
    is_built_in = type(callback).__module__.startswith(("transformers.", "flexor."))
    return not (is_built_in or isinstance(callback, ExportableState))


def _numbers_in(attributes: dict[str, Any]) -> dict[str, Any]:
    numbers = {key: it for key, it in attributes.items() if _is_number(it)}
    return numbers | {key: list(it) for key, it in attributes.items() if type(it) is list and all(map(_is_number, it))}


def _others_in(attributes: dict[str, Any]) -> dict[str, _Other]:
    def changes(it: object) -> int:
        if isinstance(it, Tensor):
            return 0 if it.is_inference() else it._version
        return len(it) if isinstance(it, list | dict | set | collections.deque) else 0

    numbers = _numbers_in(attributes)
    others = {key: it for key, it in attributes.items() if key not in numbers and not isinstance(it, bool | None)}
    return {key: _Other(it, changes(it)) for key, it in others.items()}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
