"""Process groups to throw away. A rank that fails inside a collective's sequence spoils these, and never the job's."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from ...world import inherit_timeouts

#: How often a rank looks whether another has failed. To wait for that would hold up the store's other users.
_LOOK_EVERY_S = 0.1
_CULPRIT = "flexor/culprit"


class Sandbox:
    """Make, use and close it on all ranks. After an attempt that has failed on any, close it."""

    def __init__(self) -> None:
        self._outside = set(_world.pg_map)
        self._world: dist.ProcessGroup = dist.new_group()
        inherit_timeouts(self._world)
        self._store = self._world.get_group_store()

    @contextlib.contextmanager
    def as_world(self) -> Iterator[None]:
        """Be the default group, so that all groups which the block makes are the sandbox's too."""
        real = dist.group.WORLD
        dist.group.WORLD = self._world
        try:
            yield
        finally:
            dist.group.WORLD = real
            # Meshes of one shape are equal whatever their groups, so DTensor would hand ours to later tensors.
            _clear_sharding_prop_cache()  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises on one rank, the collectives in which the others wait for it raise too.

        Make all groups beforehand: nothing releases a rank that waits for a peer to join one.
        """
        is_over = threading.Event()
        (watcher := threading.Thread(target=self._watch, args=[is_over], name="flexor-search", daemon=True)).start()
        try:
            yield
        except Exception:
            self._store.compare_set(_CULPRIT, "", str(dist.get_rank()))
            raise
        finally:
            is_over.set()
            watcher.join()

    def culprit(self) -> int:
        """After an attempt that has failed, the rank on which it did so first."""
        return int(self._store.get(_CULPRIT))

    def close(self) -> None:
        for group in self._groups():
            _disconnect_gloo(group)  # Caches keep the group itself alive.
            dist.destroy_process_group(group)

    def _groups(self) -> list[dist.ProcessGroup]:
        return [group for group in list(_world.pg_map) if group not in self._outside]

    def _watch(self, is_over: threading.Event) -> None:
        is_last_look = False
        while not is_last_look:
            is_last_look = is_over.wait(_LOOK_EVERY_S)
            if self._store.check([_CULPRIT]):
                for group in self._groups():
                    _abort(group)
                return


def _abort(group: dist.ProcessGroup) -> None:
    """Make the group's pending and future collectives raise."""
    _disconnect_gloo(group)
    for backend in _backends(group):
        if backend.name() != "gloo":
            backend.abort()


def _disconnect_gloo(group: dist.ProcessGroup) -> None:
    """Gloo has no abort, but closes all its connections when a receive over one that is still open times out."""
    peers = set(range(group.size())) - {group.rank()}
    for backend, peer in itertools.product(_backends(group), peers):
        if backend.name() == "gloo":
            with contextlib.suppress(RuntimeError):
                backend.recv([torch.empty(1)], peer, 0).wait(timedelta(milliseconds=1))


def _backends(group: dist.ProcessGroup) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]
