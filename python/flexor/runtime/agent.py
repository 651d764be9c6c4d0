"""What the package and the pod's agent tell each other, so that resizes come right. With no agent it does nothing."""

import contextlib
import functools
import json
import os
import select
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

#: Longer than the agent ever pauses a worker, so that it runs out only when the agent is frozen.
_PAUSE_TIMEOUT_S = 5.0
_PLEASE_PAUSE, _GO_ON = b"?", b"!"

loop_channel: "LoopChannel | None" = None


class LoopChannel:
    """A training loop's line to the agent. While it is open, a planned stop waits for `pause`."""

    def __init__(self, first_step: int, total_steps: int | None = None) -> None:
        global loop_channel
        self._socket = _connect()
        self._first_step, self._is_wanted = first_step, False
        if self._socket is not None:
            loop_channel = self
            _tell(self._socket, "loop_begin", first_step=first_step, total_steps=total_steps)

    def wants_pause(self) -> bool:
        """Whether a planned stop is waiting. It does not block."""
        self._is_wanted |= _PLEASE_PAUSE in self._receive(0)
        return self._is_wanted

    def pause(self) -> None:
        """Stand still between two steps, with the last one saved. This returns only if no stop comes."""
        _tell(self._socket, "loop_pause")
        while (heard := self._receive(_PAUSE_TIMEOUT_S)) and _GO_ON not in heard:
            pass
        self._is_wanted = heard.endswith(_PLEASE_PAUSE)

    def close(self) -> None:
        global loop_channel
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # A data loader's forks have the socket too.
            self._socket.close()
        self._socket, loop_channel = None, None if loop_channel is self else loop_channel

    def report_snapshot(self, step: int) -> None:
        _tell(self._socket, "loop_snapshot", steps=max(step - self._first_step, 0))

    def _receive(self, timeout: float) -> bytes:
        if self._socket is not None:
            (arrivals := select.poll()).register(self._socket, select.POLLIN)
            with contextlib.suppress(OSError):
                return self._socket.recv(64) if arrivals.poll(1000 * timeout) else b""
        return b""


def begin_save(step: int | None) -> Callable[[bool], None]:
    """Say that a save begins, and return the function that says whether it succeeded.

    `step` is None for a save that a running Loop would not resume from.
    """
    if line := loop_channel:
        return lambda ok: line.report_snapshot(step) if ok and step is not None else None
    if hooks := sys.modules.get("flexor_shim.hooks"):
        end: Callable[[bool], None] = hooks.begin_save(collective=True)
        return end
    return lambda ok: None


@functools.cache
def round_layout() -> dict[str, Any]:
    """What the agent says of the round as a whole. See `crates/rendezvous/src/round_layout.rs`."""
    path = os.environ.get("FLEXOR_ROUND_LAYOUT_FILE")
    return json.loads(Path(path).read_text()) if path else {}


def announce_strategy(document: object) -> None:
    """Have later rounds take only sizes that it fits."""
    if connection := _connect():
        with connection:
            _tell(connection, "strategy", document=document)


def _connect() -> socket.socket | None:
    if not (address := os.environ.get("FLEXOR_WORKER_CHANNEL")):
        return None
    number, local_rank, path = address.split(":", 2)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_PAUSE_TIMEOUT_S)
    with contextlib.suppress(OSError):
        connection.connect(path)
    _tell(connection, "hello", round=int(number), local_rank=int(local_rank))
    return connection


def _tell(connection: socket.socket | None, event: str, **fields: object) -> None:
    if connection is not None:
        with contextlib.suppress(OSError):
            connection.sendall(json.dumps({"event": event, **fields}).encode() + b"\n", socket.MSG_NOSIGNAL)
