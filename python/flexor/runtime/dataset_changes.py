"""Notices that a script has changed a data set, of which the loader's processes have older copies."""

import warnings
from collections.abc import Mapping
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from .attributes.mutation import version_of

#: How deep a summary goes into objects, how many it visits, and the longest container that it opens.
_DEPTH = 5
_OBJECTS = 256
_ITEMS = 32
#: After so many steps in a row with new workers, the script is told why.
_STEPS_TO_WARN = 3

#: By the path of each attribute, a value that changes when the attribute does.
Summary = dict[str, object]

_PLAIN = (Number, str, bytes, type(None))


class ChangeDetector:
    """Compares each step's summary with the one before, and warns if it keeps changing."""

    def __init__(self) -> None:
        self._last: Summary | None = None
        self._in_a_row = 0
        self._has_warned = False

    def has_changed(self, current: Summary) -> bool:
        last = current if self._last is None else self._last
        self._last = current
        self._in_a_row = 0 if current == last else self._in_a_row + 1
        if self._in_a_row == _STEPS_TO_WARN and not self._has_warned:
            self._has_warned = True
            name = next(
                name for name in current | last if (name, current.get(name)) not in last.items() or name not in current
            )
            warnings.warn(
                f"The loader's workers start again at every step, which is slow, because `{name}` changes. "
                "If loading does not need it, keep it in an object that the data set and `collate_fn` do not hold.",
                stacklevel=1,
            )
        return self._in_a_row > 0


def summarize(**objects: object) -> Summary:
    """A stamp for each attribute of the `objects`, and of the data sets and transforms that they hold."""
    summary: Summary = {}
    seen: set[int] = set()
    level = objects
    for _ in range(_DEPTH):
        below: dict[str, object] = {}
        for name, item in level.items():
            if isinstance(item, _PLAIN):
                summary[name] = item
            elif id(item) not in seen:
                seen.add(id(item))
                summary[name] = _stamp(item)
                if len(seen) <= _OBJECTS:
                    below.update({name + suffix: part for suffix, part in _parts(item).items()})
        level = below
    return summary


def _stamp(item: Any) -> object:
    if isinstance(item, Tensor):
        return id(item), version_of(item)
    return id(item), len(item) if isinstance(item, list | dict | set) else 0


def _parts(item: Any) -> dict[str, object]:
    if isinstance(item, list | tuple | dict):
        pairs = item.items() if isinstance(item, Mapping) else enumerate(item)
        return {} if len(item) > _ITEMS else {f"[{key!r}]": part for key, part in pairs}
    if isinstance(item, MethodType):
        return {".__self__": item.__self__}
    if isinstance(item, Tensor | type | ModuleType | FunctionType):
        return {}
    return {f".{name}": part for name, part in getattr(item, "__dict__", {}).items()}
