"""A worker's end of the channel to its agent. The other end, `agent/src/worker_channel.rs`, describes each message.

The shim links to this file, so it must keep to the standard library and to Python 3.9, and import nothing of Flexor's.

Each message is one JSON object in one packet, which the kernel keeps whole. So threads and signal handlers can share a
connection with no lock. Training never fails because of the channel: nothing here raises, or waits for more than
`TIMEOUT_S` at a time.
"""

from __future__ import annotations

import contextlib
import enum
import json
import os
import select
import socket
from typing import Any, Literal

#: The agent sets it to `WORKER:SOCKET`. `WORKER` names the process that the agent started, for its whole life.
ADDRESS_VARIABLE = "FLEXOR_WORKER_CHANNEL"
#: Longer than the agent ever delays an answer, so that it runs out only when the agent is frozen.
TIMEOUT_S = 5.0
_MAX_MESSAGE_BYTES = 65536

WorkerMessage = Literal[
    "hello",
    "step_begin",
    "step_end",
    "save_begin",
    "save_end",
    "loop_begin",
    "loop_snapshot",
    "loop_paused",
    "parked",
    "joiner_ready",
    "needs_restart",
    "watchdog_ready",
    "stack_sample",
    "xid",
    "busy_time",
    "batch_size",
    "gpu_utilization",
    "import",
    "import_mismatch",
    "strategy",
    "raised",
    "exiting",
]


class AgentMessage(enum.Enum):
    PROCEED = "proceed"
    PAUSE = "pause"
    ABORT = "abort"
    JOIN = "join"
    SAMPLE_STACK = "sample_stack"


class Connection:
    """One connection to the agent. The agent answers on the connection that a message came from."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected

    def send(self, kind: WorkerMessage, /, **fields: object) -> None:
        """Send a message. This waits only if the agent has hundreds of others unread."""
        with contextlib.suppress(OSError):
            self._socket.send(_encode(kind, fields), socket.MSG_NOSIGNAL)

    def send_nowait(self, kind: WorkerMessage, /, **fields: object) -> None:
        """Send a message that a later one makes up for, or drop it if the agent is behind in reading."""
        with contextlib.suppress(OSError):
            os.write(self.fileno(), _encode(kind, fields))  # A socket with a timeout is non-blocking underneath.

    def receive(self) -> AgentMessage | None:
        """Wait for the next message. None means that none came in time, or that the connection has closed."""
        message = self.receive_with_fields()
        return message[0] if message else None

    def receive_with_fields(self, waits: bool = False) -> tuple[AgentMessage, dict[str, Any]] | None:
        """A thread that only listens `waits` for as long as the connection is open."""
        while waits and not self.poll(TIMEOUT_S):
            pass
        try:
            fields = json.loads(self._socket.recv(_MAX_MESSAGE_BYTES))
            return AgentMessage(fields["type"]), fields
        except (OSError, ValueError):
            return None

    def receive_pending(self) -> list[AgentMessage]:
        """The messages that have already come. Only a connection's one reader may call this."""
        messages = []
        while self.poll(0) and (message := self.receive()):
            messages.append(message)
        return messages

    def poll(self, timeout_s: float) -> bool:
        """Wait until a message has come or the connection has closed. False means that neither has happened."""
        poller = select.poll()
        try:
            poller.register(self._socket, select.POLLIN)
            return bool(poller.poll(1000 * timeout_s))
        except (OSError, ValueError):
            return True

    def fileno(self) -> int:
        return self._socket.fileno()

    def shut_down(self) -> None:
        """End the connection, even if forks of this process still have it open."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        """Close this process's copy of the connection."""
        with contextlib.suppress(OSError):
            self._socket.close()


def connect(address: str | None) -> Connection | None:
    """Connect to the agent at `address`. None means that there is no agent, or that it cannot be reached."""
    worker, _, path = (address or "").partition(":")
    if not worker.isdecimal():
        return None
    with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
        connected = on_failure.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connected.settimeout(TIMEOUT_S)
        connected.connect(path)
        connected.send(_encode("hello", {"worker": int(worker)}), socket.MSG_NOSIGNAL)
        on_failure.pop_all()
        return Connection(connected)
    return None


def _encode(kind: WorkerMessage, fields: dict[str, object]) -> bytes:
    return json.dumps({"type": kind, **fields}).encode()
