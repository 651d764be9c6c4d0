"""This process's part in one round of a resizable job: its rank, its connections, and the collectives under way.

Gloo cannot abort, and an operation that is in mid-transfer when its peer freezes never ends. So nothing waits for gloo
itself. Each operation has a `Pending` of ours, which either gloo or `abort` completes.
"""

import contextlib
import enum
import itertools
import socket
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store

T = TypeVar("T")

CPU = torch.device("cpu")
#: No send has it. Gloo ends the process if a receive meets a larger message.
_UNUSED_TAG = 2**31 - 1


class GroupAbortedError(RuntimeError):
    """A collective cannot finish. `agent/src/failure.rs` knows the first words of the message."""

    def __init__(self, cause: str | None) -> None:
        super().__init__("the process group has lost a member" + (f": {cause}" if cause else ""))


class Presence(enum.Enum):
    CONNECTED = enum.auto()
    #: The others train, or wait, while this process sets the script up. It must manage without them.
    JOINING = enum.auto()
    #: The others have come further in the script, and wait for this process there.
    CATCHING_UP = enum.auto()


class Pending:
    """An operation's outcome. The first call of `complete` decides it."""

    def __init__(self, on_done: Callable[[bool], None] = lambda is_ok: None) -> None:
        self.is_ok = False
        self.done = threading.Event()
        self._on_done = [on_done]

    def complete(self, is_ok: bool) -> None:
        try:
            on_done = self._on_done.pop()
        except IndexError:
            return
        self.is_ok = is_ok
        self.done.set()
        on_done(is_ok)


class Membership:
    """`env` has torchrun's variables for the round. Only `abort` may be called from another thread."""

    def __init__(self, env: Mapping[str, str], presence: Presence = Presence.CONNECTED) -> None:
        self.env = dict(env)
        self.rank = int(env["RANK"])
        self.size = int(env["WORLD_SIZE"])
        self.presence = presence
        self.is_aborted = False
        #: What a collective raised, if that came before any order to abort.
        self.error: str | None = None
        self.store: Store | None = None
        #: The gloo groups that are connected, by name.
        self.groups: dict[str, dist.ProcessGroup] = {}
        self._names = itertools.count()
        self._changed = threading.Condition()
        #: The operations that gloo, or one of our threads, is still working on.
        self._running: set[Pending] = set()
        #: The one among them that makes a group, and holds none of `groups`.
        self._connecting: Pending | None = None

    def new_group_name(self) -> str:
        """Ranks that ask in the same order get the same names."""
        return f"host-{next(self._names)}"

    def connect(self, name: str, timeout: timedelta, connect_timeout: timedelta | None = None) -> dist.ProcessGroup:
        """The gloo group of all ranks with that name. The first call for a name is collective."""
        if name not in self.groups:
            self.groups[name] = self._wait_for(lambda: self._new_group(name, timeout, connect_timeout or timeout))
        return self.groups[name]

    def follow(self, work: dist.Work, pending: Pending) -> None:
        """Complete `pending` when `work` ends. Sends and receives have no future, so a thread waits for those."""
        self._add(pending)
        try:
            future = work.get_future()
        except RuntimeError:
            threading.Thread(target=self._finish, args=(work.wait, pending), daemon=True).start()
        else:
            future.add_done_callback(lambda done: self._finish(done.wait, pending))

    def abort(self, error: str | None = None) -> None:
        """Make all pending and future collectives fail at once."""
        with self._changed:
            if not self.is_aborted:
                self.error = error
            self.is_aborted = True
            running = list(self._running)
        for pending in running:
            pending.complete(False)

    def close(self) -> None:
        """Abort, and close the connections, which makes the peers' collectives fail too."""
        self.abort()
        for group in self.groups.values():
            disconnect_gloo(group)
        threading.Thread(target=self._free, name="flexor-free-group", daemon=True).start()

    def _new_group(self, name: str, timeout: timedelta, connect_timeout: timedelta) -> dist.ProcessGroup:
        if self.store is None:
            is_served = self.env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            is_host = self.rank == 0 and not is_served
            host = self.env["MASTER_ADDR"]
            port = int(self.env["MASTER_PORT"])
            if is_served:  # It has listened since before the round, so a refusal is final. PyTorch would keep trying.
                socket.create_connection((host, port), connect_timeout.total_seconds()).close()
            options = {"timeout": connect_timeout, "wait_for_workers": False, "multi_tenant": True}
            self.store = dist.TCPStore(host, port, is_master=is_host, **options)  # type: ignore[attr-defined,arg-type]
            self.store.set_timeout(timeout)
        store = PrefixStore(f"flexor/{name}", self.store)
        backend: Any = dist.ProcessGroupGloo(store, self.rank, self.size, connect_timeout)
        backend._set_default_timeout(timeout)
        group = dist.ProcessGroup(store, self.rank, self.size)
        group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        group._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, backend)
        group._set_group_name(name)  # type: ignore[arg-type]
        return group

    def _wait_for(self, call: Callable[[], T]) -> T:
        """Make a call that cannot be interrupted in a thread, which an abort leaves behind."""
        if self.is_aborted:
            raise GroupAbortedError(self.error)
        results: list[T] = []
        pending = Pending()
        self._connecting = pending
        self._add(pending)
        threading.Thread(target=self._finish, args=(lambda: results.append(call()), pending), daemon=True).start()
        pending.done.wait()
        if not pending.is_ok:
            raise GroupAbortedError(self.error)
        return results[0]

    def _add(self, pending: Pending) -> None:
        with self._changed:
            self._running.add(pending)
            is_aborted = self.is_aborted
        if is_aborted:
            pending.complete(False)

    def _finish(self, wait: Callable[[], object], pending: Pending) -> None:
        try:
            wait()
        except Exception as error:
            self.abort(f"{type(error).__name__}: {error}")
        pending.complete(not self.is_aborted)
        with self._changed:
            self._running.discard(pending)
            self._changed.notify_all()

    def _free(self) -> None:
        """Freeing a gloo group waits for its threads, so this thread holds the groups until those are idle."""
        with self._changed:
            self._changed.wait_for(lambda: self._running <= {self._connecting})
        self.groups.clear()
        self.store = None


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def disconnect_gloo(group: dist.ProcessGroup) -> None:
    """Gloo has no abort, but closes all its connections when a receive over one that is still open times out."""
    peers = set(range(group.size())) - {group.rank()}
    for backend, peer in itertools.product(backends_of(group), peers):
        if backend.name() == "gloo":
            with contextlib.suppress(RuntimeError):
                backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
