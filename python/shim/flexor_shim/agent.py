"""The connection to the agent that all of a process's hooks share. It is opened on first use, and anew in a fork."""

from __future__ import annotations

import contextlib
import os

from . import worker_channel
from .worker_channel import Connection, WorkerMessage

_address: str | None = None
_connection: Connection | None = None
#: Keeps the connection open through the interpreter's slow teardown, until the process has really gone.
_duplicate_fd = -1


def start() -> None:
    """Report from now on to the agent that the environment names. Until then, every message is dropped."""
    global _address
    _address = os.environ[worker_channel.ADDRESS_VARIABLE]
    os.register_at_fork(after_in_child=_forget_parents_connection)


def send(kind: WorkerMessage, /, **fields: object) -> None:
    if connection := _shared_connection():
        connection.send(kind, **fields)


def send_nowait(kind: WorkerMessage, /, **fields: object) -> None:
    """Send a message that a later one makes up for, or drop it if the agent is behind in reading."""
    if connection := _shared_connection():
        connection.send_nowait(kind, **fields)


def send_and_wait(kind: WorkerMessage, /, **fields: object) -> None:
    """Send a message, and wait until the agent says to proceed.

    Each such message gets one answer, and all answers are alike. So threads and signal handlers may wait at once with
    no lock, and it does not matter which of them takes which answer.
    """
    if connection := _shared_connection():
        connection.send(kind, **fields)
        connection.receive()


def new_connection() -> Connection | None:
    """A connection for a thread that reads messages of its own."""
    return worker_channel.connect(_address)


def _shared_connection() -> Connection | None:
    global _connection, _duplicate_fd
    if _connection is None and (connection := new_connection()):
        with contextlib.suppress(OSError):
            _duplicate_fd = os.dup(connection.fileno())
        _connection = connection
    return _connection


def _forget_parents_connection() -> None:
    global _connection, _duplicate_fd
    if _connection is not None:
        _connection.close()
        with contextlib.suppress(OSError):
            os.close(_duplicate_fd)
    _connection = None
    _duplicate_fd = -1
