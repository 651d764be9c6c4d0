"""Carries the numbers that a script's own callbacks keep, such as a best loss and a patience, over a restart."""

import collections
import json
from collections.abc import Iterator
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import ExportableState


class Counters:
    """Those attributes that are numbers or lists of numbers, and that have changed since the first step began.

    What a callback sets before that is its configuration, or belongs to the process. So do most flags.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        #: By callback and attribute, as they were loaded.
        self._saved: dict[str, dict[str, Any]] = {}
        self._initial: dict[str, dict[str, Any]] | None = None

    def resume(self, text: str) -> None:
        self._saved = json.loads(text)

    def begin(self) -> None:
        """Call it before each step. A callback may reset itself as training begins, so only then is it filled."""
        if self._initial is not None:
            return
        self._initial = {name: _numbers_in(attributes) for name, attributes in self._callbacks()}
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
            for key, value in _numbers_in(attributes).items():
                if value != initial.get(key):
                    changed.setdefault(name, {})[key] = value
        return json.dumps(changed)

    def _callbacks(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each is named by its class and its place among those of that class."""
        seen: collections.Counter[str] = collections.Counter()
        for callback in self._trainer.callback_handler.callbacks:
            kind = type(callback)
            if not (isinstance(callback, ExportableState) or kind.__module__.startswith(("transformers.", "flexor."))):
                seen[kind.__name__] += 1
                yield f"{kind.__name__} {seen[kind.__name__]}", getattr(callback, "__dict__", {})


def _numbers_in(attributes: dict[str, Any]) -> dict[str, Any]:
    numbers = {key: it for key, it in attributes.items() if _is_number(it)}
    return numbers | {key: list(it) for key, it in attributes.items() if type(it) is list and all(map(_is_number, it))}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
