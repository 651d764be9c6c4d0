"""Pins a slot's memory, so that a GPU can copy to it asynchronously.

A process cannot launch kernels while CUDA pins memory for it, so a slot is pinned in small pieces. One copy cannot span
two pieces.
"""

import logging
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch

from .keeper import Slot

PIECE_BYTES = 64 << 20
#: The pause between two pieces, which lets a waiting kernel launch get to the driver.
_PAUSE_SECONDS = 0.0005
_PORTABLE = 1


def pin(slot: Slot, device: torch.device) -> bool:
    """Return whether `slot` is pinned now."""
    if "pinned" not in slot.cache:
        pieces: list[int] = []
        release = weakref.finalize(slot, _unregister, pieces)
        release.atexit = False
        # Use a throwaway thread. CUDA keeps a failure as the thread's last error, and would report it for the script's
        # next kernel.
        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(_register, slot, device, pieces).result()
        slot.cache["pinned"] = not error
        if error:
            release()
            logging.getLogger("flexor").warning("flexor: CUDA cannot pin memory (error %d), so saves block", error)
    return bool(slot.cache["pinned"])


def cuts(start: int, size: int) -> list[int]:
    """The sizes of the copies that fill `size` bytes of a slot from `start` on."""
    first = min(size, PIECE_BYTES - start % PIECE_BYTES)
    whole, last = divmod(size - first, PIECE_BYTES)
    return [first, *[PIECE_BYTES] * whole, *([last] if last else [])]


def _register(slot: Slot, device: torch.device, pieces: list[int]) -> int:
    """Add the address of each piece that is pinned to `pieces`, and return CUDA's error."""
    torch.cuda.set_device(device)
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
    address = slot.address
    for size in cuts(0, len(slot.memory)):
        if error := int(runtime.cudaHostRegister(address, size, _PORTABLE)):
            return error
        pieces.append(address)
        address += size
        time.sleep(_PAUSE_SECONDS)
    return 0


def _unregister(pieces: list[int]) -> None:
    for address in pieces:
        torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]
