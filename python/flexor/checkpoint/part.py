"""One rank's part of a snapshot: a safetensors file, in memory as in storage. docs/checkpoint-format.md defines it."""

import itertools
import json
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .boxes import Box, Index
from .contents import Kind, Summary, summarize
from .errors import CheckpointError, DamagedError
from .exporting import Export
from .notes import Notes
from .state import is_per_rank

VERSION = 1
#: The tensor of bytes that holds the plain values, as JSON.
VALUES = "@values"

_NAMES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64", "bool": "BOOL"},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"},
}
DTYPE_NAMES: dict[torch.dtype, str] = {getattr(torch, it): name for it, name in _NAMES.items() if hasattr(torch, it)}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class Piece(NamedTuple):
    """A box of one tensor."""

    key: str
    box: Box
    dtype: torch.dtype
    whole: Index
    trained: bool
    #: Whether an infinity in it means that training has diverged. A NaN means that in any `trained` piece.
    finite: bool = False

    @property
    def size(self) -> int:
        return self.box.volume * self.dtype.itemsize


class Header:
    """The start of a part. The pieces follow it, and the values come last.

    safetensors allows no padding between tensors, so the widest pieces must come first to keep each aligned.
    """

    def __init__(
        self, pieces: list[Piece], aliases: dict[str, str], export: Export, notes: Notes, values_size: int
    ) -> None:
        entries: dict[str, Any] = {}
        piece_infos = {}
        self.pieces = pieces
        self.sizes = [piece.size for piece in pieces]
        *offsets, end = itertools.accumulate(self.sizes, initial=0)
        for (key, box, dtype, whole, trained, finite), offset, size in zip(pieces, offsets, self.sizes, strict=True):
            name = f"{key}@{len(entries)}" if key in entries or key == "__metadata__" else key
            entries[name] = _entry(DTYPE_NAMES[dtype], box.shape, offset, size)
            piece_infos[name] = {"key": key, "whole": whole, "at": box.at, "trained": trained}
            if finite:
                piece_infos[name]["finite"] = True
        entries[VALUES] = _entry("U8", (values_size,), end, values_size)
        ours = {"version": VERSION, "pieces": piece_infos, "aliases": aliases, "files": export.files, **notes.to_json()}
        if export.layouts or export.refusals:
            ours.update(layouts=export.layouts, refusals=export.refusals)
        text = _compact({"__metadata__": {"flexor": _compact(ours)}, **entries}).encode()
        text += b" " * (-(8 + len(text)) % 64)

        self.bytes = struct.pack("<Q", len(text)) + text
        #: Where each piece begins in the part.
        self.starts = [len(self.bytes) + offset for offset in offsets]
        self.values_start = len(self.bytes) + end
        self.values_size = values_size
        self.part_size = self.values_start + values_size


def read_summaries(rank: int, read: Callable[[int, int], bytes]) -> tuple[Summary, Summary]:
    """Summarise a part: first its entries for all ranks, then those for its own rank alone.

    `read` takes an offset and a size.
    """
    try:
        [size] = struct.unpack("<Q", read(0, 8))
        entries = json.loads(read(8, size))
        ours = json.loads(entries["__metadata__"]["flexor"])
        if ours["version"] > VERSION:
            raise CheckpointError(f"the checkpoint has format version {ours['version']}: upgrade Flexor")
        data = 8 + size
        start, stop = entries[VALUES]["data_offsets"]
        values = json.loads(read(data + start, stop - start))
        aliases = ours["aliases"]
        notes = Notes.from_json(ours)

        tied = {same for key, same in aliases.items() if not is_per_rank(key)}
        sides: dict[bool, dict[tuple[str, Index, Index, Index], list[tuple[str, int]]]] = {False: {}, True: {}}
        for name, piece_info in ours["pieces"].items():
            entry = entries[name]
            key = piece_info["key"]
            kind = entry["dtype"], tuple(piece_info["whole"]), tuple(piece_info["at"]), tuple(entry["shape"])
            side = sides[is_per_rank(key) and key not in tied]
            side.setdefault(kind, []).append((key, data + entry["data_offsets"][0]))

        def summary(per_rank: bool) -> Summary:
            return summarize(
                rank,
                data + stop,
                {Kind(_DTYPES[dtype], *rest): like for (dtype, *rest), like in sides[per_rank].items()},
                {key: same for key, same in aliases.items() if is_per_rank(key) == per_rank},
                {key: value for key, value in values.items() if is_per_rank(key) == per_rank},
                notes.only(per_rank),
            )

        return summary(per_rank=False), summary(per_rank=True)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise DamagedError(f"the header of part {rank} cannot be read: {error!r}") from None


def encode_values(values: dict[str, Any]) -> bytes:
    return _compact(values).encode()


def _entry(dtype: str, shape: Index, start: int, size: int) -> dict[str, Any]:
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), check_circular=False)
