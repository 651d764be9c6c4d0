"""Finds the state whose copies differ between ranks.

When several ranks have a copy of a tensor, each saves a share of it. If the copies differed, the snapshot would be a
mix of them.

A replica group is a set of ranks that have the same entries. At each save, each member hashes its values and a sample
of its tensors. One sum over all ranks then shows whether every group agrees. The keys are compared one by one only if
some group does not.
"""

import json
import logging
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from . import boxes, checksums
from .agreement import Inventory
from .boxes import Box
from .contents import Contents
from .errors import ADVICE_ON_DIFFERING, short_list
from .ranks import Ranks
from .state import Flat, ancestors
from .writing import chunks

#: At each save, a group's smallest tensors are compared in full, up to this total size.
_WHOLE_BYTES = 4 << 20
#: The other tensors are compared a sample at a time. The number of saves (turns) that cover them is chosen so that a
#: sample is about half of `_WHOLE_BYTES`, but it is at most this.
_MAX_TURNS = 255
#: Copies of a weight that differ by less than this fraction of their norm differ only by rounding, as happens on
#: different kinds of device. The key is the element size in bytes.
_ROUNDING = {2: 1e-2, 4: 1e-4, 8: 1e-10}
_SKETCH = 31
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_log = logging.getLogger("flexor")

ReplicaGroup = tuple[int, ...]
#: For each key that differs between ranks: whether it is portable, which means that all ranks may load the first rank's
#: copy after a resize.
Differing = dict[str, bool]


class _Replica(NamedTuple):
    key: str
    #: Where it is in the local tensor.
    local_box: Box
    #: How many saves it takes to compare all of it.
    turns: int


class _Range(NamedTuple):
    """The elementwise minimum and maximum of a tensor's sketches in a group, and the distance that rounding allows."""

    low: list[float]
    high: list[float]
    tolerance: float

    def widened(self, other: "_Range") -> "_Range":
        low = list(map(min, self.low, other.low))
        return _Range(low, list(map(max, self.high, other.high)), min(self.tolerance, other.tolerance))


class LoadedValues:
    """The plain values as the last load left them. They show which values only the first rank updates."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._was_equal: Callable[[str], bool] = lambda key: False
        self._reported: set[str] = set()

    def after_load(self, flat: Flat, contents: Contents | None) -> None:
        self._values = contents.values if contents else flat.values
        differing = contents.differing if contents else None
        self._was_equal = lambda key: differing is not None and differing.get(key, True)

    def origin_text(self, key: str, value: Any, is_first: bool) -> str | None:
        """A text to compare between ranks, or None if the value is known not to qualify.

        The texts are equal if all ranks began with the same value, and only the first rank has changed it since.
        """
        if key not in self._values:
            return None
        origin = json.dumps(self._values[key])
        if not is_first and origin != json.dumps(value):
            return None
        return "" if self._was_equal(key) else origin

    def report(self, differing: Differing) -> None:
        if keys := {key for key, is_portable in differing.items() if not is_portable} - self._reported:
            self._reported |= keys
            _log.warning(
                "flexor: the ranks differ in %s. Each saves its own, which loads only at this number of ranks. %s",
                short_list(keys),
                ADVICE_ON_DIFFERING,
            )


class Replicas:
    """Compares the copies at each save. It is valid for as long as one Plan is."""

    def __init__(self, flat: Flat, inventory: Inventory, ranks: Ranks, loaded_values: LoadedValues) -> None:
        self._ranks = ranks
        self._loaded_values = loaded_values
        self._mismatched = dict.fromkeys(inventory.mismatched, False)
        self._tensors = _tensor_groups(flat, inventory) if ranks.size > 1 else {}
        self._values: dict[ReplicaGroup, list[str]] = {}
        for key in sorted(flat.values.keys() & inventory.values.keys() - inventory.mismatched.keys()):
            if len(group := inventory.values[key]) > 1:
                self._values.setdefault(group, []).append(key)
        #: The tensors that differ. It is the same on all ranks.
        self._differing: Differing = {}
        self._drifting: set[str] = set()
        self._turn = 0
        self._next_recheck = 0

    def differing(self, flat: Flat, values: dict[str, Any], thoroughly: bool) -> Differing:
        """Find the keys that differ between ranks. It is collective.

        The first call compares every element, and so does any call with `thoroughly`.
        """
        if self._ranks.size == 1:
            return {}
        thoroughly = self._turn == 0 or thoroughly
        self._turn += 1
        unportable = {key for key, is_portable in self._differing.items() if not is_portable}
        mine = [
            self._term(
                (group, checksums.of_text(json.dumps([values[key] for key in keys])))
                for group, keys in self._values.items()
            ),
            self._term(self._checksums(flat, lambda key: key not in self._differing, thoroughly)),
            self._term(self._checksums(flat, unportable.__contains__, whole=False) if unportable else ()),
            int(thoroughly),
        ]
        values_sum, tensors_sum, unportable_sum, is_thorough = self._ranks.combine(
            mine, lambda a, b: list(map(operator.add, a, b))
        )

        # Tensors that differed may become equal again, as under local SGD. But equal samples do not prove that, so
        # compare them in full.
        may_agree_again = unportable and (is_thorough or (not unportable_sum and self._turn >= self._next_recheck))
        if tensors_sum or may_agree_again:
            self._differing = {}
            self._classify(flat, self._unequal_tensors(flat))
            if may_agree_again and not all(self._differing.values()):
                self._next_recheck = self._turn + _MAX_TURNS
        elif self._drifting:
            self._classify(flat, self._drifting)
        differing = self._differing | (self._unequal_values(flat, values) if values_sum else {}) | self._mismatched
        if self._ranks.rank == 0:
            self._loaded_values.report(differing)
        return differing

    def _term(self, digests: Iterable[tuple[ReplicaGroup, bytes]]) -> int:
        """This rank's term of a sum over all ranks.

        The sum is zero if every group agrees. Otherwise it is zero only by a hash collision.
        """
        total = 0
        for group, digest in digests:
            number = int.from_bytes(checksums.of_text(f"{group} {digest.hex()}"), "little")
            total += number * (1 - len(group) if self._ranks.rank == group[0] else 1)
        return total

    def _checksums(
        self, flat: Flat, is_wanted: Callable[[str], bool], whole: bool
    ) -> Iterator[tuple[ReplicaGroup, bytes]]:
        def samples(replicas: list[_Replica]) -> Iterator[torch.Tensor]:
            for replica in replicas:
                if not is_wanted(replica.key):
                    continue
                if replica.turns > 1 and not whole:
                    yield from checksums.sample(_elements(flat, replica), self._turn, replica.turns)
                else:
                    yield _elements(flat, replica)

        return ((group, checksums.of_tensors(samples(replicas))) for group, replicas in self._tensors.items())

    def _unequal_tensors(self, flat: Flat) -> set[str]:
        digests = {
            group: [checksums.of_tensors([_elements(flat, it)]) for it in replicas]
            for group, replicas in self._tensors.items()
        }
        unequal = _unequal_indices(digests, self._ranks)
        return {replicas[index].key for group, replicas in self._tensors.items() for index in unequal[group]}

    def _classify(self, flat: Flat, keys: set[str]) -> None:
        """Tell all ranks which tensors differ, and agree on which of those are portable."""
        portable: Differing = {}
        ranges: dict[tuple[str, int], _Range] = {}
        for group, replicas in self._tensors.items():
            for replica in (it for it in replicas if it.key in keys):
                tensor, role = flat.tensors[replica.key]
                if _is_buffer(flat, replica.key):
                    portable[replica.key] = True
                elif role != "data" and tensor.is_floating_point() and tensor.itemsize in _ROUNDING:
                    portable[replica.key] = True
                    ranges.setdefault((replica.key, group[0]), _sketch(_elements(flat, replica)))
                else:
                    portable[replica.key] = False

        def merge(a: tuple[Differing, dict[Any, _Range]], b: tuple[Differing, dict[Any, _Range]]) -> Any:
            return _merged(a[0], b[0], operator.and_), _merged(a[1], b[1], _Range.widened)

        portable, ranges = self._ranks.combine((portable, ranges), merge)
        for (key, _), (low, high, tolerance) in ranges.items():
            portable[key] &= math.dist(low, high) <= tolerance
        self._differing |= portable
        self._drifting = {key for key, _ in ranges if portable[key]}

    def _unequal_values(self, flat: Flat, values: dict[str, Any]) -> Differing:
        """Find the plain values that differ, and whether each is portable.

        A value is portable if it is outside any object, and either only its floats differ (a measurement) or only the
        first rank updates it (a record).
        """
        rank = self._ranks.rank

        def digests(key: str, is_first: bool) -> Iterator[bytes]:
            value = values[key]
            is_bare = flat.objects.keys().isdisjoint([key, *ancestors(key)])
            origin_text = self._loaded_values.origin_text(key, value, is_first) if is_bare else None
            origin_text = "" if is_bare and _is_run_record(flat, key) else origin_text
            yield checksums.of_text(json.dumps(value))
            yield checksums.of_text(json.dumps(_without_floats(value)) if is_bare else f"rank {rank}")
            yield checksums.of_text(f"rank {rank}" if origin_text is None else origin_text)

        mine = {
            group: [digest for key in keys for digest in digests(key, rank == group[0])]
            for group, keys in self._values.items()
        }
        unequal = _unequal_indices(mine, self._ranks)
        return {
            key: not {3 * index + 1, 3 * index + 2} <= unequal[group]
            for group, keys in self._values.items()
            for index, key in enumerate(keys)
            if 3 * index in unequal[group]
        }


def _tensor_groups(flat: Flat, inventory: Inventory) -> dict[ReplicaGroup, list[_Replica]]:
    found: dict[ReplicaGroup, list[tuple[str, Box]]] = {}
    for key in sorted(flat.tensors.keys() - flat.aliases.keys() - inventory.mismatched.keys()):
        for box, corner in sorted(boxes.held(flat.tensors[key].tensor, key).items()):
            if len(group := inventory.tensors[key].holders[box]) > 1:
                found.setdefault(group, []).append((key, Box(corner, box.shape)))

    def order(member: tuple[str, Box]) -> tuple[bool, int]:
        """Weights sort last, so they are sampled.

        If they differ they tend to differ everywhere, which a sample shows.
        """
        tensor, role = flat.tensors[member[0]]
        return role in ("trained", "weights"), member[1].volume * tensor.itemsize

    groups = {}
    for group, members in found.items():
        whole = set()
        room = _WHOLE_BYTES
        sampled = 0
        for (_, size), member in sorted((order(it), it) for it in members):
            if size <= room:
                room -= size
                whole.add(member)
            else:
                sampled += size
        # The number is odd, so that a sample does not always hit the same columns.
        turns = min(2 * sampled // _WHOLE_BYTES | 1, _MAX_TURNS)
        groups[group] = [_Replica(*member, turns=1 if member in whole else turns) for member in members]
    return groups


def _elements(flat: Flat, replica: _Replica) -> torch.Tensor:
    tensor = boxes.local(flat.tensors[replica.key].tensor)
    return tensor if replica.local_box.shape == tensor.shape else tensor[replica.local_box.slices]


def _unequal_indices(digests: dict[ReplicaGroup, list[bytes]], ranks: Ranks) -> dict[ReplicaGroup, set[int]]:
    """For each group, the indices at which its members' lists differ. Only one list per group crosses each link."""

    def compare(a: tuple[bytes, set[int]], b: tuple[bytes, set[int]]) -> tuple[bytes, set[int]]:
        size = checksums.BYTES
        starts = range(0, len(a[0]), size) if a[0] != b[0] else ()
        return a[0], a[1] | b[1] | {at // size for at in starts if a[0][at : at + size] != b[0][at : at + size]}

    mine = {group: (b"".join(each), set[int]()) for group, each in digests.items()}
    merged = ranks.combine(mine, lambda a, b: _merged(a, b, compare))
    return {group: merged[group][1] for group in digests}


def _merged(a: dict[Any, Any], b: dict[Any, Any], merge: Callable[[Any, Any], Any]) -> dict[Any, Any]:
    return a | {key: merge(a[key], it) if key in a else it for key, it in b.items()}


def _is_buffer(flat: Flat, key: str) -> bool:
    """Whether the tensor is probably a buffer. DDP overwrites every rank's buffers with the first rank's.

    A `state_dict()` does not say which entries are buffers, so for those it guesses from the shape and the name.
    """
    tensor, role = flat.tensors[key]
    if key in flat.parameters:
        return False
    return role == "buffer" or (role == "weights" and tensor.ndim < 2) or key.endswith(_STATISTICS)


def _is_run_record(flat: Flat, key: str) -> bool:
    """Whether the key is in the entry that Loop or the Trainer saves for itself.

    Those entries hold logs and folder names, which may differ between ranks, but no state that a rank needs back.
    """
    entry = key.partition("/")[0]
    return entry in ("loop", "trainer") and isinstance(record := flat.templates.get(entry), dict) and "plan" in record


def _sketch(tensor: torch.Tensor) -> _Range:
    """A small summary of a tensor: `_SKETCH` sums, each over every `_SKETCH`th element.

    The distance between two sketches is about the distance between the two tensors.
    """
    dtype = torch.float64 if tensor.itemsize == 8 else torch.float32
    sums = torch.zeros(_SKETCH + 1, dtype=dtype, device=tensor.device)
    for chunk in chunks(tensor):
        elements = chunk.reshape(-1).to(dtype).nan_to_num(0, 0, 0)
        padded = torch.nn.functional.pad(elements, (0, -len(elements) % _SKETCH))
        sums[1:] += padded.view(-1, _SKETCH).sum(0)
        sums[0] += torch.linalg.vector_norm(elements).square()
    square, *sketch = sums.tolist()
    return _Range(sketch, sketch, _ROUNDING[tensor.itemsize] * math.sqrt(square))


def _without_floats(value: Any) -> Any:
    match value:
        case float() | {"float": _} | {"scalar": ["<f2" | "<f4" | "<f8", *_]}:
            return 0.0
        case list():
            return [_without_floats(item) for item in value]
        case dict():
            return {tag: _without_floats(content) for tag, content in value.items()}
    return value
