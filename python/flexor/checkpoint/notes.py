"""Metadata about a rank's state, stored in its part's header. docs/checkpoint-format.md defines the fields."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from .state import is_per_rank


@dataclass(frozen=True)
class Notes:
    """Each field is a list of keys, or a dict by key. The first release wrote none of them."""

    #: For each parameter, whether it requires a gradient.
    trains: dict[str, bool] = field(default_factory=dict)
    #: The group index of each optimizer's parameters, in order. The keys are those of the parameters' optimizer state.
    groups: dict[str, int] = field(default_factory=dict)
    #: What training has changed since the script built the state. An entry is a key of `trains` or of `groups`, an
    #: optimizer's key (its number of groups changed), or the key of an optimizer's whole state (all of its parameters
    #: count as changed).
    changed: list[str] = field(default_factory=list)
    #: For each scheduler with one function per group, such as LambdaLR: the position of each current function among
    #: those that it was built with.
    functions: dict[str, list[int | None]] = field(default_factory=dict)
    #: The objects that are inside another's `state_dict()`.
    objects: list[str] = field(default_factory=list)
    #: For each tensor or value that differs between ranks: whether all ranks may load the first rank's copy after a
    #: resize.
    differing: dict[str, bool] = field(default_factory=dict)
    #: For each parameter that was built with infinities, how many.
    infinities: dict[str, int] = field(default_factory=dict)
    #: The optimizer state that other ranks have and this one lacks, though it has the parameter.
    stateless: list[str] = field(default_factory=list)
    #: For each dict whose keys differ between ranks, this rank's.
    keys: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Notes":
        return cls(**{it.name: fields[it.name] for it in dataclasses.fields(cls) if it.name in fields})

    def to_json(self) -> dict[str, Any]:
        return {name: content for name, content in vars(self).items() if content}

    def only(self, per_rank: bool) -> "Notes":
        """Either the notes that only this rank needs, or all the others."""
        chosen: dict[str, Any] = {}
        for name, content in self.to_json().items():
            keys = [key for key in content if (name in ("stateless", "keys") or is_per_rank(key)) == per_rank]
            chosen[name] = {key: content[key] for key in keys} if isinstance(content, dict) else keys
        return Notes(**chosen)
