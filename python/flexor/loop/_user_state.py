"""Follows what a script does to the entries of a loop's `state` while it trains, so that a restart can repeat it."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..checkpoint.state import PerRank, is_live, is_stateful
from ..runtime.attributes.mutation import MUTABLE, filled


class UserState:
    """A load fills a container in place if training has changed it, since the script may also hold it in a variable.

    A container that training has not changed is not filled. It may hold the script's settings, which a checkpoint must
    not overwrite.
    """

    def __init__(self, extras: dict[str, Any]) -> None:
        self._extras = extras
        #: The containers of plain values, with how they looked at first.
        self._given = {key: (it, repr(it)) for key, it in extras.items() if isinstance(it, MUTABLE) and not is_live(it)}
        self._changed: set[str] = set()
        #: The keys that there were when iteration began.
        self._early: set[str] | None = None
        #: Those that training had added before a restart.
        self.added: list[str] = []

    def begin(self) -> None:
        self._early = set(self._extras)

    def record(self) -> dict[str, Any]:
        kept = {key: given for key, given in self._given.items() if self._extras.get(key) is given[0]}
        self._changed = {key for key, (it, first) in kept.items() if key in self._changed or repr(it) != first}
        added = {key: it for key, it in self._extras.items() if self._early is not None and key not in self._early}
        for key, item in added.items():
            if _has_object(item):
                raise RuntimeError(
                    f"`state` got the entry {key!r} during training, and a restart could not make such an object "
                    "again: add it before the loop, or keep a copy of its `state_dict()` in its place"
                )
        record = {"changed": sorted(self._changed, key=str), "added": [key for key in added if is_live(added[key])]}
        return {name: keys for name, keys in record.items() if keys}

    def resume(self, record: Mapping[str, Any], loaded: Mapping[str, Any]) -> None:
        self._changed = self._given.keys() & set(record.get("changed", ()))
        self.added = list(record.get("added", ()))
        for key, item in self._extras.items():
            self._extras[key] = filled(item, loaded[key]) if key in self._changed else loaded[key]


def _has_object(item: object) -> bool:
    if isinstance(item, Mapping):
        return any(map(_has_object, item.values()))
    if isinstance(item, list | tuple):
        return any(map(_has_object, item))
    return not isinstance(item, PerRank) and (isinstance(item, nn.Module) or is_stateful(item))
