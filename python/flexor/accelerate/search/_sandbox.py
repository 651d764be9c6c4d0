"""Throwaway process groups for dry runs. A rank that fails between two collectives breaks these, and not the job's."""

import contextlib
import threading
from collections.abc import Iterator

import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

from ...runtime import group

#: How often a rank checks whether another has failed. A blocking wait would hold up the store's other users.
_POLL_SECONDS = 0.1
_FAILED_RANK_KEY = "flexor/culprit"


class Sandbox:
    """Create, use and close it on all ranks. If an attempt fails on any rank, close it."""

    def __init__(self) -> None:
        self._outside = set(group.all_groups())
        self._world = group.new_world_group()
        self._store = self._world.get_group_store()

    @contextlib.contextmanager
    def as_world(self) -> Iterator[None]:
        """Make the sandbox the default group, so that all groups created in the block belong to it too."""
        try:
            with group.as_default(self._world):
                yield
        finally:
            # Meshes of the same shape compare equal even with different groups, so DTensor's cache would give the
            # sandbox's meshes to later tensors.
            _clear_sharding_prop_cache()  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises on one rank, the other ranks' pending collectives raise too.

        Create all groups beforehand: a rank that is waiting for a peer to join a group cannot be interrupted.
        """
        is_over = threading.Event()
        (watcher := threading.Thread(target=self._watch, args=[is_over], name="flexor-search", daemon=True)).start()
        try:
            yield
        except Exception:
            self._store.compare_set(_FAILED_RANK_KEY, "", str(dist.get_rank()))
            raise
        finally:
            is_over.set()
            watcher.join()

    def first_failed_rank(self) -> int:
        """The rank that failed first. Call it only after a failed attempt."""
        return int(self._store.get(_FAILED_RANK_KEY))

    def close(self) -> None:
        for each in self._groups():
            group.destroy(each)

    def _groups(self) -> list[dist.ProcessGroup]:
        return [each for each in group.all_groups() if each not in self._outside]

    def _watch(self, is_over: threading.Event) -> None:
        is_last_poll = False
        while not is_last_poll:
            is_last_poll = is_over.wait(_POLL_SECONDS)
            if self._store.check([_FAILED_RANK_KEY]):
                for each in self._groups():
                    group.abort(each)
                return
