"""Copies a rank's part into the keeper's memory. If no memory is available, streams it to storage instead."""

import ctypes
import time
from collections.abc import Callable, Iterator

import torch

from . import pinning
from .keeper import Keeper, Slot
from .part import Header

#: The most bytes that are staged in a temporary buffer at once.
CHUNK_BYTES = 16 << 20
#: Up to this size, making a view of a slot takes longer than `memmove` does.
SMALL_BYTES = 128 << 10

_RETRY_SECONDS = 2
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

#: The views of a slot that one piece is copied to, and the piece's source tensor.
_Copy = tuple[list[torch.Tensor], torch.Tensor]


class Copier:
    """Fills slots. Whatever the script launches on a GPU after a copy runs after the copy has read its sources."""

    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        #: The peak size of the clones on each device. The allocator keeps that memory cached for the side stream.
        self._cloned: dict[torch.device, int] = {}

    def copy(self, slot: Slot, header: Header, values: bytes, sources: list[torch.Tensor]) -> Callable[[], None] | None:
        """Fill `slot`. If a side stream is still copying, return a function that waits for it."""
        slot.populate()
        if slot.cache.get("header") is not header:
            slot.cache.update(header=header, targets={})
        slot.memory[: len(header.bytes)] = header.bytes
        slot.memory[header.values_start : header.part_size] = values

        gpu = next((source.device for source in sources if source.is_cuda), None)
        overlaps = self._overlap and gpu is not None and pinning.pin(slot, gpu)
        async_copies: dict[torch.device, list[_Copy]] = {}
        for start, size, source in zip(header.starts, header.sizes, sources, strict=True):
            if size <= SMALL_BYTES and source.is_cpu and is_plain(source) and source.nbytes == size:
                ctypes.memmove(slot.address + start, source.data_ptr(), size)
            elif size and source.is_cuda and overlaps:
                async_copies.setdefault(source.device, []).append((_targets(slot, start, size, source), source))
            elif size:
                _copy(_targets(slot, start, size, source), source, non_blocking=False)
        if not async_copies:
            return None

        for device in async_copies.keys() - self._streams.keys():
            self._streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        events = []
        for device, pairs in async_copies.items():
            cloned = self._cloned.get(device, 0)
            spare_bytes = _spare_bytes(device, cloned)
            wanted_bytes = sum(source.nbytes for _, source in pairs)
            self._cloned[device] = max(cloned, min(wanted_bytes, spare_bytes))
            events.append(copy_on_side_stream(self._streams[device], pairs, spare_bytes))
            if wanted_bytes > spare_bytes:
                # The script's stream has to wait for this copy anyway. Wait here too, because a loop chooses its
                # snapshot interval from how long `save` takes.
                torch.cuda.current_stream(device).synchronize()

        def wait() -> None:
            for event in events:
                event.synchronize()
            async_copies.clear()  # Only now may the allocator give the sources' memory to another stream's tensor.

        return wait


def copy_on_side_stream(side: torch.cuda.Stream, pairs: list[_Copy], spare_bytes: int) -> torch.cuda.Event:
    """Copy on a side stream, and return the event that marks the end.

    The script's stream waits until every source has been read. To shorten that wait, the sources that fit in
    `spare_bytes` are cloned on the device, and the clones are copied to the host afterwards.

    It is safe to free the clones on return. The allocator reuses their memory only for later work on the side stream,
    and if it runs short it synchronises the device before it takes that memory back.
    """
    script = torch.cuda.current_stream(side.device)
    side.wait_stream(script)
    with torch.cuda.stream(side):
        clones: list[_Copy] = []
        for targets, source in pairs:
            if source.nbytes <= spare_bytes:
                try:
                    clones.append((targets, source.clone(memory_format=torch.contiguous_format)))
                    spare_bytes -= source.nbytes
                    continue
                except torch.OutOfMemoryError:
                    spare_bytes = 0
            _copy(targets, source, non_blocking=True)
        script.wait_stream(side)
        for targets, clone in clones:
            _copy(targets, clone, non_blocking=True)
    event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
    event.record(side)
    return event


def stream(keeper: Keeper, header: Header, values: bytes, sources: list[torch.Tensor], retry_seconds: float) -> bool:
    """Send a part straight to storage, retrying for `retry_seconds`. Return whether it was stored."""
    deadline = time.monotonic() + retry_seconds
    while True:
        keeper.tell("stream", may_retry=time.monotonic() < deadline)
        keeper.send(header.bytes)
        for source in sources:
            for chunk in chunks(source):
                dense = chunk.resolve_conj().to("cpu").contiguous()
                keeper.send(memory_of(dense))
        keeper.send(values)
        if (reply := keeper.reply()["reply"]) != "pending":
            return bool(reply == "done")
        time.sleep(_RETRY_SECONDS)


def first_non_finite(header: Header, sources: list[torch.Tensor]) -> str | None:
    """The key of the first tensor that shows divergence, if any. The keeper checks parts in its memory itself."""
    for piece, source in zip(header.pieces, sources, strict=True):
        for chunk in chunks(source) if piece.trained and source.itemsize > 1 else ():
            if chunk.isnan().any() or (piece.finite and chunk.isinf().any()):
                return piece.key
    return None


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its elements can be copied as raw bytes from `data_ptr()`."""
    return type(tensor) in _PLAIN_TYPES and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU, which the caller keeps alive."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def _targets(slot: Slot, start: int, size: int, source: torch.Tensor) -> list[torch.Tensor]:
    """The views of the slot to copy `source` to.

    That is one view with its shape and dtype. If a copy from a GPU would span pinned pieces, it is one view of bytes
    for each piece.
    """
    known: dict[tuple[int, bool], list[torch.Tensor]] = slot.cache["targets"]
    if (targets := known.get((start, source.is_cuda))) is None:
        region = slot.bytes[start : start + size]
        cuts = pinning.cuts(start, size) if source.is_cuda else [size]
        targets = (
            list(region.split_with_sizes(cuts)) if len(cuts) > 1 else [region.view(source.dtype).view(source.shape)]
        )
        known[start, source.is_cuda] = targets
    return targets


def _copy(targets: list[torch.Tensor], source: torch.Tensor, non_blocking: bool) -> None:
    if len(targets) == 1:
        targets[0].copy_(source, non_blocking)
        return
    flat = source.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)
    for target, piece in zip(targets, flat.split_with_sizes([it.nbytes for it in targets]), strict=True):
        target.copy_(piece, non_blocking)


def chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if tensor.nbytes > CHUNK_BYTES:
        rows = CHUNK_BYTES // tensor[0].nbytes
        for chunk in tensor.split(rows) if rows else tensor.unbind():  # type: ignore[no-untyped-call]
            yield from chunks(chunk)
    elif tensor.nbytes:
        yield tensor


def _spare_bytes(device: torch.device, cloned: int) -> int:
    """Half of the GPU memory that is free at the script's peak. The rest is for NCCL and other allocators."""
    free, _ = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.max_memory_allocated(device)
    # Memory that is cached for the script's stream cannot be used by the side stream.
    return (free + min(cached, cloned)) // 2
