"""The connection to the keeper, which owns the snapshots' memory and talks to peers and storage.

Under `flexor run` the keeper is in the agent. Elsewhere each process starts its own.
The other end is `crates/checkpoint/src/keeper/worker_protocol.rs`.
"""

import atexit
import ctypes
import functools
import json
import mmap
import os
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..runtime.executable import find_executable
from .errors import CheckpointError, DamagedError

PROTOCOL = 2
_HUGE_PAGE = 2 << 20
_POPULATE_BYTES = 16 << 20
_MADV_POPULATE_WRITE = 23
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000

Message = dict[str, Any]


class Slot:
    """A block of the keeper's shared memory, mapped into this process."""

    def __init__(self, fd: int, size: int) -> None:
        # Huge pages are only used at an address that is a multiple of their size. `mmap.mmap` cannot ask for one, so
        # reserve a larger range and map the slot inside it.
        reserved = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        first = ctypes.addressof(ctypes.c_char.from_buffer(reserved))
        offset = -first % _HUGE_PAGE
        self.address = first + offset
        _map_at(self.address, size, fd)
        reserved.madvise(mmap.MADV_DONTFORK)  # Otherwise each forked data loader would keep it mapped.
        self.memory = memoryview(reserved)[offset : offset + size]
        self.bytes = torch.frombuffer(self.memory, dtype=torch.uint8)
        #: What the code that fills the slot has derived from it, such as views and whether it is pinned.
        self.cache: dict[str, Any] = {}
        self._is_populated = False

    def populate(self) -> None:
        """Map all pages for writing now, to avoid a page fault for each.

        Reading does not need this: one read fault maps many pages.
        """
        if not self._is_populated:
            self._is_populated = True
            # Call it through ctypes, which releases the GIL. Before Linux 5.14 it fails, which only makes the first
            # write slower. Work in pieces, because the script's threads cannot map memory during a call.
            for at in range(0, len(self.memory), _POPULATE_BYTES):
                size = min(_POPULATE_BYTES, len(self.memory) - at)
                _libc().madvise(ctypes.c_void_p(self.address + at), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)


class Keeper:
    def __init__(self, timeout: float) -> None:
        self._slots: dict[int, Slot] = {}
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(timeout)
        self._unread = 0
        with self._closing_on_error():
            self._socket.connect(os.environ.get("FLEXOR_KEEPER") or _start_own_keeper(os.getpid()))

    def ask(self, request: str, **fields: Any) -> Message:
        """Send a request, and return the reply. If the reply comes with shared memory, its "slot" is a Slot."""
        self.tell(request, **fields)
        return self.reply()

    def tell(self, request: str, **fields: Any) -> None:
        text = json.dumps({"request": request, **fields}).encode()
        self.send(struct.pack("<I", len(text)) + text)

    def send(self, data: bytes | memoryview) -> None:
        with self._closing_on_error():
            self._socket.sendall(data, socket.MSG_NOSIGNAL)

    def reply(self) -> Message:
        [size] = struct.unpack("<I", self._fill(memoryview(bytearray(4))))
        reply: Message = json.loads(self._fill(memoryview(bytearray(size))).tobytes())
        if reply["reply"] == "failed":
            raise (DamagedError if reply["damaged"] else CheckpointError)(reply["message"])
        # Drop the slots that the keeper has freed. Their pages stay in use while they are pinned here.
        if "alive" in reply:
            self._slots = {number: self._slots[number] for number in reply["alive"] if number in self._slots}
        if reply["reply"] == "memory":
            reply["slot"] = self._map(reply["id"], reply["capacity"])
        return reply

    def read_into(self, target: memoryview) -> None:
        """Take the next bytes of a `read` request's data."""
        while target:
            self._unread = self._unread or self.reply()["bytes"]
            size = min(self._unread, len(target))
            self._fill(target[:size])
            target = target[size:]
            self._unread -= size

    def close(self) -> None:
        self._slots.clear()
        self._socket.close()

    def _map(self, number: int, capacity: int) -> Slot:
        with self._closing_on_error():
            _, [fd], _, _ = socket.recv_fds(self._socket, 1, 1)
        try:
            if number not in self._slots:
                self._slots[number] = Slot(fd, capacity)
            return self._slots[number]
        finally:
            os.close(fd)

    def _fill(self, target: memoryview) -> memoryview:
        rest = target
        with self._closing_on_error():
            while rest:
                if not (count := self._socket.recv_into(rest)):
                    raise ConnectionResetError("it has gone")
                rest = rest[count:]
        return target

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._socket.close()  # Half a message may be left on it.
            if isinstance(error, TimeoutError):
                raise CheckpointError(
                    "storage or a peer has not answered in time: check them, or raise `timeout`"
                ) from None
            if isinstance(error, OSError):
                raise CheckpointError(f"the connection to Flexor's keeper of checkpoints is closed: {error}") from None
            raise


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    return libc


def _map_at(address: int, size: int, fd: int) -> None:
    if _libc().mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) != address:
        raise CheckpointError(f"cannot map a snapshot of {size} bytes: {os.strerror(ctypes.get_errno())}")


@functools.cache
def _start_own_keeper(owner: int) -> str:
    """Start a keeper that persists what it has when the process `owner` ends, and return its socket."""
    if (executable := find_executable()) is None:
        raise CheckpointError("checkpoints need the `flexor` executable: put it on PATH, or start with `flexor run`")
    path = os.path.join(
        tempfile.mkdtemp(prefix="flexor-", dir="/tmp" if len(tempfile.gettempdir()) > 70 else None), "s"
    )
    command = [executable, "checkpoint", "keep", path, "--peer", os.environ.get("MASTER_ADDR", "127.0.0.1")]
    ours, theirs = socket.socketpair()
    with theirs:
        # In its own session, the keeper survives Ctrl-C and torchrun's signal to the worker's process group.
        process = subprocess.Popen(command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True)
    if not ours.recv(1):
        raise CheckpointError(f"`{executable} checkpoint keep` has failed, for the reason that it gave above")

    def finish() -> None:
        if os.getpid() == owner:
            ours.shutdown(socket.SHUT_WR)
            if process.wait():
                sys.stdout.flush()
                os._exit(1)  # The last snapshot is lost. An exit handler has no other way to set the exit code.

    atexit.register(finish)
    os.register_at_fork(after_in_child=ours.close)
    return path
