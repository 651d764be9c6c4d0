"""Fills tensors from a snapshot, reading only the rows that they need."""

import contextlib
import ctypes
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch

from . import boxes
from .boxes import Box
from .contents import Contents, Summary
from .errors import DamagedError
from .keeper import Keeper, Slot
from .part import read_summaries
from .uploading import Uploader
from .writing import CHUNK_BYTES, SMALL_BYTES, is_plain, memory_of

#: How many bytes to request from the keeper at once. It fetches the next batch while this one is copied to the GPU.
_BATCH_BYTES = 512 << 20


class Transfer(NamedTuple):
    """Some rows of a piece, and where the wanted elements among them go."""

    #: The rows' offset in their part, and their size in bytes.
    start: int
    size: int
    dtype: torch.dtype
    rows: Box
    wanted: Box
    target: torch.Tensor

    @property
    def is_bytewise(self) -> bool:
        return self.wanted == self.rows and self.target.dtype == self.dtype and is_plain(self.target)


class Reader:
    """Reads the snapshot that has been selected at the keeper.

    `pod` lists the ranks that share this keeper. They all read the parts in the same order, starting with the part of
    the pod's first rank. So one fetch serves all of them, and different pods start at different peers.
    """

    def __init__(self, keeper: Keeper, pod: list[int]) -> None:
        self._keeper = keeper
        self._pod = pod

    def summaries(self, rank: int) -> tuple[Summary, Summary]:
        def read(start: int, size: int) -> bytes:
            self._keeper.ask("read", rank=rank, ranges=[[start, start + size]])  # It refuses a range past the end.
            self._keeper.read_into(data := memoryview(bytearray(size)))
            return data.tobytes()

        return read_summaries(rank, read)

    def fill(self, targets: list[tuple[str, torch.Tensor]], contents: Contents) -> None:
        by_part = transfers_by_part(targets, contents)
        # A mirror is a copy of the part in the keeper's memory. For a single rank on a CPU, reading straight into the
        # tensors is faster than allocating one.
        wants_mirror = len(self._pod) > 1 or any(tensor.is_cuda for _, tensor in targets)
        with contextlib.closing(Uploader()) as uploader:
            for rank in sorted(by_part, key=lambda rank: (rank < self._pod[0], rank)):
                for batch in _batches(by_part[rank]):
                    reply = self._keeper.ask("map", rank=rank, ranges=_ranges(batch), wants_mirror=wants_mirror)
                    if slot := reply.get("slot"):
                        _copy(slot, batch, uploader)
                    else:
                        self._receive(rank, batch)
                uploader.wait()  # The keeper may free this part's memory once it is asked for another.
        torch.autograd.graph.increment_version([boxes.local(tensor) for _, tensor in targets])

    def _receive(self, rank: int, transfers: list[Transfer]) -> None:
        self._keeper.ask("read", rank=rank, ranges=[[it.start, it.start + it.size] for it in transfers])
        for transfer in transfers:
            if transfer.is_bytewise and transfer.target.is_cpu:
                self._keeper.read_into(memory_of(transfer.target))
            else:
                staged = torch.empty(transfer.rows.shape, dtype=transfer.dtype, device="cpu")
                self._keeper.read_into(memory_of(staged))
                transfer.target.copy_(_select(staged, transfer))


def fill_from_part(part: torch.Tensor, targets: list[tuple[str, torch.Tensor]], contents: Contents) -> None:
    """Fill tensors from the bytes of a snapshot's only part."""
    for transfer in transfers_by_part(targets, contents).get(0, ()):
        rows = part[transfer.start : transfer.start + transfer.size].view(transfer.dtype).view(transfer.rows.shape)
        transfer.target.copy_(_select(rows, transfer))


def transfers_by_part(targets: list[tuple[str, torch.Tensor]], contents: Contents) -> dict[int, list[Transfer]]:
    by_part: dict[int, list[Transfer]] = {}
    for key, tensor in targets:
        local = boxes.local(tensor)
        saved = contents.tensor(key)
        for box, corner in boxes.held(tensor, key).items():
            missing = box.volume
            for rank, start, piece, wanted in contents.overlaps(saved, box) if saved else ():
                assert saved
                target = local if wanted.shape == local.shape else local[wanted.moved(box.at, corner).slices]
                transfer = _narrowed(start, saved.dtype, piece, wanted, target)
                by_part.setdefault(rank, []).extend(_chunks(transfer) if transfer.size > CHUNK_BYTES else [transfer])
                missing -= wanted.volume
            if missing > 0:
                raise DamagedError(f"it lacks {missing} elements of {key}")
    return by_part


def _copy(slot: Slot, transfers: list[Transfer], uploader: Uploader) -> None:
    uploads: dict[torch.device, list[tuple[int, torch.Tensor]]] = {}
    for transfer in transfers:
        start, size, dtype, rows, _, target = transfer
        if start + size > len(slot.memory):
            raise DamagedError(f"a part has no byte {start + size}")
        if target.is_cpu and size <= SMALL_BYTES and transfer.is_bytewise:
            ctypes.memmove(target.data_ptr(), slot.address + start, size)
        elif target.is_cuda and transfer.is_bytewise:
            uploads.setdefault(target.device, []).append((start, target))
        else:
            source = _select(slot.bytes[start : start + size].view(dtype).view(rows.shape), transfer)
            target.copy_(source.clone() if target.is_cuda else source)  # It may span two pinned pieces.
    for copies in uploads.values():
        uploader.upload(slot, copies)


def _batches(transfers: list[Transfer]) -> Iterator[list[Transfer]]:
    batch: list[Transfer] = []
    size = 0
    for transfer in sorted(transfers, key=operator.attrgetter("start")):
        if size >= _BATCH_BYTES:
            yield batch
            batch = []
            size = 0
        batch.append(transfer)
        size += transfer.size
    yield batch


def _ranges(transfers: list[Transfer]) -> list[list[int]]:
    """The byte ranges that the transfers read, with adjacent ranges merged."""
    ranges: list[list[int]] = []
    for transfer in transfers:
        if ranges and transfer.start <= ranges[-1][1]:
            ranges[-1][1] = max(ranges[-1][1], transfer.start + transfer.size)
        else:
            ranges.append([transfer.start, transfer.start + transfer.size])
    return ranges


def _chunks(transfer: Transfer) -> Iterator[Transfer]:
    start, size, dtype, rows, wanted, target = transfer
    count = wanted.shape[0]
    stride = max(CHUNK_BYTES * count // size, 1)
    for first in range(0, count, stride):
        chunk = wanted.rows(first, min(first + stride, count))
        yield _narrowed(start, dtype, rows, chunk, target[first : first + stride])


def _narrowed(start: int, dtype: torch.dtype, piece: Box, wanted: Box, target: torch.Tensor) -> Transfer:
    """The transfer of only those rows of `piece` that `wanted` touches."""
    if wanted != piece:
        first = wanted.at[0] - piece.at[0]
        start += first * math.prod(piece.shape[1:]) * dtype.itemsize
        piece = piece.rows(first, first + wanted.shape[0])
    return Transfer(start, piece.volume * dtype.itemsize, dtype, piece, wanted, target)


def _select(rows: torch.Tensor, transfer: Transfer) -> torch.Tensor:
    if transfer.wanted == transfer.rows:
        return rows
    return rows[transfer.wanted.moved(transfer.rows.at, (0,) * rows.ndim).slices]
