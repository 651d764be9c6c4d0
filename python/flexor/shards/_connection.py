"""The connection to the queue. The other end is `crates/shards/src/wire.rs`."""

import contextlib
import functools
import json
import os
import secrets
import socket
import subprocess
import time
from typing import Any

from ..runtime.executable import find_executable

PROTOCOL = 1
_PEER_TIMEOUT_S = 10
_RETRY_S = 0.2

Message = dict[str, Any]


class ShardError(RuntimeError):
    """The queue cannot be reached, or refuses a request."""


class PoisonedShardError(ShardError):
    """One shard keeps failing. Uncaught, this ends the job with no restart."""


def seat() -> Message | None:
    """This worker's round and rank in an all-reduce job, whose workers all start and end together."""
    if os.environ.get("FLEXOR_SHARDS") and "FLEXOR_ROUND" in os.environ:
        return {"round": int(os.environ["FLEXOR_ROUND"]), "rank": int(os.environ["RANK"])}
    return None


def task_type() -> str | None:
    """This process's role in a parameter-server job."""
    role: str | None = json.loads(os.environ.get("TF_CONFIG") or "{}").get("task", {}).get("type")
    return role


class QueueConnection:
    """A connection to the queue. When it ends, the queue takes back the shards that it holds.

    In a parameter-server job the workers outlive the chief's queue. There it reconnects, and sends the `opening`
    requests again.
    """

    def __init__(self, opening: list[Message], timeout: float) -> None:
        self._opening = opening
        self._timeout = timeout
        self._seat = seat()
        self._socket: socket.socket | None = None
        self._is_busy = False

    def ask(self, request: str, **fields: Any) -> Message:
        if self._is_busy:  # A signal handler has interrupted a request, perhaps in order to save.
            with contextlib.closing(QueueConnection(self._opening, self._timeout)) as spare:
                return spare.ask(request, **fields)
        self._is_busy = True
        try:
            return self._exchange_with_retries({"request": request, **fields})
        finally:
            self._is_busy = False

    def close(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # A data loader's forks have the socket too.
            self._replies.close()
            self._socket.close()
        self._socket = None

    def _exchange_with_retries(self, message: Message) -> Message:
        deadline = None
        while True:
            try:
                if self._socket is None:
                    self._connect()
                return self._exchange(message)
            except OSError as error:
                deadline = deadline or time.monotonic() + self._timeout
                if self._seat is not None:
                    raise ShardError(f"the queue of shards has gone with the pod of rank 0: {error}") from None
                if time.monotonic() > deadline:
                    advice = "see whether the chief runs, or raise `timeout`"
                    raise ShardError(f"the queue of shards is out of reach ({error}): {advice}") from None
                time.sleep(_RETRY_S)

    def _connect(self) -> None:
        host, port, key = _find_queue()
        connection = socket.create_connection((host, port), _PEER_TIMEOUT_S)
        self._socket = connection
        self._replies = connection.makefile("rb")
        connection.settimeout(None)  # A shard may take long to come. Keepalives detect a dead peer.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, _PEER_TIMEOUT_S // 2),
            (socket.TCP_KEEPINTVL, 1),
            (socket.TCP_USER_TIMEOUT, 1000 * _PEER_TIMEOUT_S),
        ):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        try:
            self._exchange({"version": PROTOCOL, "key": key, "seat": self._seat})
            for message in self._opening:
                self._exchange(message)
        except ShardError:
            self.close()
            raise

    def _exchange(self, message: Message) -> Message:
        assert self._socket is not None
        text = json.dumps(message).encode() + b"\n"
        try:
            self._socket.sendall(text, socket.MSG_NOSIGNAL)
            if not (line := self._replies.readline()).endswith(b"\n"):
                raise ConnectionResetError("it has hung up")
        except BaseException:  # Otherwise the next request would read this request's reply.
            self.close()
            raise
        reply: Message = json.loads(line)
        if reply["reply"] == "refused":
            raise (PoisonedShardError if reply["is_poisoned"] else ShardError)(reply["message"])
        return reply


def _find_queue() -> tuple[str, int, str]:
    if address := os.environ.get("FLEXOR_SHARDS"):
        host, _, port = address.rpartition(":")
        return host.strip("[]"), int(port), os.environ["FLEXOR_SHARDS_KEY"]
    if os.environ.get("WORLD_SIZE", "1") != "1" or task_type() not in (None, "chief"):
        raise ShardError(
            "processes share a queue of shards through Flexor's agent: start them with `flexor run`, or as an "
            "ElasticJob under an operator of this release"
        )
    return _start_own_queue()[:3]


@functools.cache
def _start_own_queue() -> tuple[str, int, str, "subprocess.Popen[bytes]"]:
    """Start a queue for this process alone. It exits when its standard input closes, as this process ends."""
    if (executable := find_executable()) is None:
        raise ShardError("shards need the `flexor` executable: put it on PATH, or start with `flexor run`")
    key = secrets.token_hex(16)
    pipe = subprocess.PIPE
    variables = {**os.environ, "FLEXOR_SHARDS_KEY": key}
    process = subprocess.Popen([executable, "shards"], stdin=pipe, stdout=pipe, env=variables, start_new_session=True)
    if process.stdin is None or process.stdout is None or not (port := process.stdout.readline()):
        raise ShardError(f"`{executable} shards` has failed, for the reason that it gave above")
    os.register_at_fork(after_in_child=process.stdin.close)
    return "127.0.0.1", int(port), key, process
