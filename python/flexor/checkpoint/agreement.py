"""Finds which ranks have each entry of the state, and checks that their shards cover every tensor.

Each rank groups its tensors by dtype and shape, and sends each group's keys as one `Common` list. So the data that is
exchanged grows with the number of ranks times the number of shapes. `PerRank` entries are not exchanged at all.
"""

import functools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from . import boxes
from .boxes import Box, Index
from .errors import CheckpointError
from .part import DTYPE_NAMES
from .ranks import Common, Ranks
from .state import Flat, is_per_rank


class Holding(NamedTuple):
    """The boxes that one rank has of some tensors, which all have the same dtype and shape."""

    keys: Common[list[str]]
    dtype: torch.dtype
    whole: Index
    boxes: tuple[Box, ...]


class Listing(NamedTuple):
    """One rank's description of its state."""

    rank: int
    tensors: list[Holding]
    aliases: Common[list[str]]
    values: Common[list[str]]
    #: The entries of `values` that list a container's keys.
    containers: Common[dict[str, Any]]


class Placement(NamedTuple):
    """Which ranks have a tensor."""

    first: int
    dtype: torch.dtype
    whole: Index
    #: For each box, the ranks that have it, in order.
    holders: dict[Box, tuple[int, ...]]
    #: Whether all of those ranks have the same dtype and shape as the first.
    is_uniform: bool


class Inventory:
    """Which ranks have each entry of the state. The constructor checks that the shards cover each tensor."""

    def __init__(self, listings: list[Listing]) -> None:
        self.tensors = _placements(listings)
        #: The ranks that have each alias, and each value.
        self.aliases = _holders(listing.aliases for listing in listings)
        self.values = _holders(listing.values for listing in listings)
        #: For each key whose kind (tensor or value), dtype or shape differs between ranks: the first rank that has it.
        self.mismatched = {
            key: min(placement.first, *self.values.get(key, (placement.first,)))
            for key, placement in self.tensors.items()
            if not placement.is_uniform or key in self.values
        }
        #: For each dict whose keys differ between ranks, as they do between pipeline stages: a value that lists the
        #: keys of all ranks.
        self.unions = _unions(listings)


def take_inventory(flat: Flat, ranks: Ranks) -> Inventory:
    """It is collective. The result includes this rank's `PerRank` tensors, but not those of other ranks."""
    own: dict[str, Placement] = {}

    def list_shared() -> Listing:
        own.update(_placements([list_entries(flat, ranks.rank, per_rank=True)]))
        return list_entries(flat, ranks.rank, per_rank=False)

    inventory = Inventory(ranks.each(list_shared))
    inventory.tensors |= own
    return inventory


def list_entries(flat: Flat, rank: int, per_rank: bool) -> Listing:
    """Describe either the entries that are `PerRank`, or all the others."""
    kinds: dict[tuple[str, torch.dtype, Index, tuple[Box, ...]], list[str]] = {}
    for key in _filter_keys(flat.tensors, per_rank):
        tensor = flat.tensors[key].tensor
        check_storable(key, tensor)
        if key not in flat.aliases:
            # Also group by top-level entry: under ZeRO, ranks have the same model but different optimizer state.
            entry = key.partition("/")[0] if "/" in key else ""
            kinds.setdefault((entry, tensor.dtype, tensor.shape, tuple(boxes.held(tensor, key))), []).append(key)

    values = _filter_keys(flat.values, per_rank)
    containers = {key: it for key in values if isinstance(it := flat.values[key], dict) and "keys" in it}
    return Listing(
        rank,
        [Holding(Common.of(keys), dtype, tuple(whole), held) for (_, dtype, whole, held), keys in kinds.items()],
        Common.of(_filter_keys(flat.aliases, per_rank)),
        Common.of(values),
        Common.of(containers),
    )


def check_storable(key: str, tensor: torch.Tensor) -> None:
    if tensor.is_meta or tensor.layout != torch.strided or tensor.dtype not in DTYPE_NAMES:
        kind = f"{tensor.dtype}, {tensor.layout}, on {tensor.device}"
        raise CheckpointError(f"cannot keep {key} ({kind}): make it a dense tensor with data, of a common dtype")


def _filter_keys(keys: Iterable[str], per_rank: bool) -> list[str]:
    return [key for key in keys if is_per_rank(key) == per_rank]


def _placements(listings: list[Listing]) -> dict[str, Placement]:
    kinds: dict[tuple[Common[list[str]], torch.dtype, Index], list[tuple[int, Holding]]] = {}
    for theirs in listings:
        for holding in theirs.tensors:
            kinds.setdefault(holding[:3], []).append((theirs.rank, holding))
    members = list(kinds.values())
    memberships: dict[str, tuple[int, ...]] = {}
    for index, (keys, _, _) in enumerate(kinds):
        for key in keys.value:
            memberships[key] = (*memberships.get(key, ()), index)

    # Tensors that are listed under the same kinds have the same placement.
    known: dict[tuple[int, ...], Placement] = {}
    for key, indices in memberships.items():
        if indices not in known:
            known[indices] = _placement(key, [member for index in indices for member in members[index]])
    return {key: known[indices] for key, indices in memberships.items()}


def _placement(key: str, holdings: list[tuple[int, Holding]]) -> Placement:
    holdings.sort(key=lambda it: it[0])
    first_rank, first = holdings[0]
    is_uniform = all((first.dtype, first.whole) == (it.dtype, it.whole) for _, it in holdings)
    holders: dict[Box, list[int]] = {}
    for rank, holding in holdings:
        if not is_uniform and sum(box.volume for box in holding.boxes) < boxes.whole(holding.whole).volume:
            raise CheckpointError(
                f"{key} is a DTensor whose dtype or shape differs between ranks: "
                "give each mesh's its own key, or pass the whole tensor's shape to DTensor.from_local"
            )
        for box in holding.boxes:
            holders.setdefault(box, []).append(rank)
    if sum(box.volume for box in holders) < boxes.whole(first.whole).volume:
        raise CheckpointError(f"some shards of {key} are in no rank's state: have all of its mesh's ranks save it")
    return Placement(first_rank, first.dtype, first.whole, {box: tuple(it) for box, it in holders.items()}, is_uniform)


def _holders(keys_by_rank: Iterable[Common[list[str]]]) -> dict[str, tuple[int, ...]]:
    ranks_by_list: dict[Common[list[str]], list[int]] = {}
    for rank, keys in enumerate(keys_by_rank):
        ranks_by_list.setdefault(keys, []).append(rank)
    lists: dict[str, list[Common[list[str]]]] = {}
    for keys in ranks_by_list:
        for key in keys.value:
            lists.setdefault(key, []).append(keys)
    ranks_of = functools.cache(lambda *each: tuple(sorted(rank for keys in each for rank in ranks_by_list[keys])))
    return {key: ranks_of(*each) for key, each in lists.items()}


def _unions(listings: list[Listing]) -> dict[str, Any]:
    known: dict[str, Any] = {}
    names: dict[str, dict[str, Any]] = {}
    for theirs in dict.fromkeys(listing.containers for listing in listings):
        for key, container in theirs.value.items():
            if (first := known.setdefault(key, container)) == container or {first["of"], container["of"]} != {"dict"}:
                continue
            names.setdefault(key, {}).update((json.dumps(it), it) for it in (*first["keys"], *container["keys"]))
    return {key: {"keys": list(found.values()), "of": "dict", "split": True} for key, found in names.items()}
