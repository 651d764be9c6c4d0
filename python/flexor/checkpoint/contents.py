"""What a snapshot holds, put together from a summary of each part.

Under FSDP every part has a piece of every tensor. With 1,000 ranks, a list of all pieces would take gigabytes on each
rank. So a summary groups pieces by `Kind` and has one `Common` list of keys for each group. A single piece is looked up
only when a rank needs it.
"""

import array
import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, KeysView
from typing import Any, NamedTuple

import torch

from .boxes import Box, Index
from .notes import Notes
from .ranks import Common, Ranks
from .state import own_key

#: Tensors to fill, each with its key in the checkpoint.
Targets = list[tuple[str, torch.Tensor]]


class Kind(NamedTuple):
    """The dtype, whole shape and box that several pieces have in common."""

    dtype: torch.dtype
    whole: Index
    at: Index
    shape: Index


class Summary(NamedTuple):
    """What one part holds: either its entries for all ranks, or those for its own rank alone."""

    rank: int
    #: The size of the whole part.
    size: int
    keys: dict[Kind, Common[list[str]]]
    #: Where each piece begins in the part, in the order of `keys`, as compressed differences.
    starts: bytes
    aliases: dict[str, str]
    values: dict[str, Any]
    notes: Common[Notes]


class Saved(NamedTuple):
    """A tensor in a snapshot."""

    #: The key that its data is stored under. For a tied tensor, that is another tensor's key.
    key: str
    dtype: torch.dtype
    whole: Index


class Overlap(NamedTuple):
    """A piece in the part of `rank`, and those of its elements that are wanted."""

    rank: int
    start: int
    box: Box
    wanted: Box


class Contents:
    """The keys, shapes and plain values of a snapshot, and where each tensor's pieces are."""

    def __init__(self, summaries: Iterable[Summary], rank: int = 0, size: int = 1) -> None:
        """`rank` is the rank that loads, and `size` is the current number of ranks."""
        #: For each tied tensor, the key that its data is stored under.
        self.aliases: dict[str, str] = {}
        self.values: dict[str, Any] = {}
        #: The size of each part.
        self.sizes: dict[int, int] = {}
        notes: list[tuple[int, Common[Notes]]] = []
        groups: dict[tuple[Common[list[str]], torch.dtype, Index], _TensorGroup] = {}
        for summary in summaries:
            self.aliases |= summary.aliases
            self.values |= summary.values
            self.sizes[summary.rank] = summary.size
            notes.append((summary.rank, summary.notes))
            part = _Part(summary.rank, summary.starts)
            first = 0
            for (dtype, whole, at, shape), keys in summary.keys.items():
                if (group := groups.get((keys, dtype, whole))) is None:
                    group = _TensorGroup(dtype, whole)
                    groups[keys, dtype, whole] = group
                group.members.append((part, first, Box(at, shape)))
                first += len(keys.value)

        #: The notes of all parts, without duplicates.
        self.notes = [it.value for it in dict.fromkeys(it for _, it in notes)]
        #: The notes of this rank's part. It is empty if the number of ranks has changed since the save.
        self.own_notes = [it.value for part, it in notes if part == rank and len(self.sizes) == size]
        self._places: dict[str, list[tuple[_TensorGroup, int]]] = {}
        for (keys, _, _), group in groups.items():
            for position, key in enumerate(keys.value):
                self._places.setdefault(key, []).append((group, position))

        #: For each key that differed between ranks: whether all ranks may load the first rank's copy.
        self.differing = {key: it for notes in self.notes for key, it in notes.differing.items()}
        #: The keys of `differing` that this rank had.
        self.own = {key for part, it in notes if part == rank for key in it.value.differing}
        self._rank = rank
        self._is_same_size = len(self.sizes) == size
        self._own_places: dict[str, list[tuple[_TensorGroup, int]]] = {}
        if self.differing:
            self._adopt_own()

    @property
    def tensors(self) -> KeysView[str]:
        """The keys of the stored tensors, without aliases."""
        return self._places.keys()

    def tensor(self, key: str) -> Saved | None:
        key = key if key in self._places else self.aliases.get(key, key)
        if not (places := self._places.get(key)):
            return None
        group, _ = self._own_places.get(key, places)[0]
        return Saved(key, group.dtype, group.whole)

    def overlaps(self, saved: Saved, box: Box) -> Iterator[Overlap]:
        own = self._own_places.get(saved.key)
        for group, position in own if own and self._has_own(own, box) else self._places[saved.key]:
            for part, first, piece, wanted in group.overlaps(box):
                yield Overlap(part.rank, part.starts[first + position], piece, wanted)

    def is_loadable(self, key: str, held: Iterable[Box] = ()) -> bool:
        """An entry that differed between ranks loads only on the same rank, at the same size, into the same boxes."""
        if self.differing.get(key, True):
            return True
        places = self._own_places.get(key) or self._places.get(key, [])
        return self._is_same_size and key in self.own and all(self._has_own(places, box) for box in held)

    def _has_own(self, places: list[tuple["_TensorGroup", int]], box: Box) -> bool:
        return any(part.rank == self._rank and piece == box for it, _ in places for part, _, piece in it.members)

    def _adopt_own(self) -> None:
        """For keys that differed between ranks, use this rank's saved copy instead of the first rank's."""
        for key in self.own:
            if self.differing[key] and not self._is_same_size:
                continue
            if (own := own_key(key, self._rank)) in self._places:
                self._own_places[key] = self._places[own]
                self._places.setdefault(key, self._places[own])
                self.values.pop(key, None)
            elif own in self.values:
                self.values[key] = self.values[own]
                self._places.pop(key, None)
        self._places = {key: it for key, it in self._places.items() if "/@=" not in key}
        self.values = {key: it for key, it in self.values.items() if "/@=" not in key}


class Found(NamedTuple):
    """A checkpoint's step, and what its headers say."""

    step: int
    contents: Contents


def gather_contents(parts: int, read: Callable[[int], tuple[Summary, Summary]], ranks: Ranks) -> Contents:
    """Read the parts' headers, and share them among the ranks.

    Each rank reads some of the headers, including that of its own part. It does not share their `PerRank` entries.
    """
    own: list[Summary] = []

    def read_mine() -> list[Summary]:
        summaries = [read(part) for part in range(ranks.rank, parts, ranks.size)]
        own.extend(private for _, private in summaries)
        return [public for public, _ in summaries]

    return Contents(itertools.chain(*ranks.each(read_mine), own), ranks.rank, ranks.size)


def summarize(
    rank: int,
    size: int,
    pieces: dict[Kind, list[tuple[str, int]]],
    aliases: dict[str, str],
    values: dict[str, Any],
    notes: Notes | None = None,
) -> Summary:
    """`pieces` has each piece's key and its offset in the part."""
    keys = {kind: Common.of([key for key, _ in like]) for kind, like in pieces.items()}
    starts = [start for like in pieces.values() for _, start in like]
    differences = array.array("q", map(operator.sub, starts, [0, *starts]))
    return Summary(rank, size, keys, zlib.compress(differences, 1), aliases, values, Common.of(notes or Notes()))


class _Part:
    def __init__(self, rank: int, compressed: bytes) -> None:
        self.rank = rank
        self._compressed = compressed

    @functools.cached_property
    def starts(self) -> "array.array[int]":
        return array.array("q", itertools.accumulate(array.array("q", zlib.decompress(self._compressed))))


class _TensorGroup:
    """Tensors that have the same dtype and shape, and are split into the same boxes in the same parts."""

    def __init__(self, dtype: torch.dtype, whole: Index) -> None:
        self.dtype = dtype
        self.whole = whole
        #: For each part: the part, the index in its `starts` of the first tensor's piece, and the box that it has of
        #: every tensor in the group.
        self.members: list[tuple[_Part, int, Box]] = []
        self._overlaps: dict[Box, list[tuple[_Part, int, Box, Box]]] = {}

    def overlaps(self, box: Box) -> list[tuple[_Part, int, Box, Box]]:
        if (found := self._overlaps.get(box)) is None:
            found = [
                (part, first, piece, wanted)
                for part, first, piece in self.members
                if (wanted := box if box == piece else box.overlap(piece))
            ]
            self._overlaps[box] = found
        return found
