"""The base class of Writer and Reader. Scripts create many of those, so all with one path share a Checkpointer."""

import functools
import os

import torch.distributed as dist

from ..checkpoint import Checkpointer, CheckpointError
from ..checkpoint.paths import default_path, resolved_path

PathOrCheckpointer = str | os.PathLike[str] | Checkpointer | None


class StorageBase:
    def __init__(self, where: PathOrCheckpointer) -> None:
        if not isinstance(where, Checkpointer):
            group = dist.group.WORLD if dist.is_initialized() else None
            where = _shared(resolved_path(where or default_path()), group)
        self.path = where.path
        self._store: Checkpointer | None = where

    @property
    def store(self) -> Checkpointer:
        if self._store is None:
            raise CheckpointError(
                "Flexor's snapshots are taken in the worker's own process: "
                "leave out `async_stager`, or `async_checkpointer_type`"
            )
        return self._store

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None and resolved_path(checkpoint_id) != self.path:
            raise CheckpointError(
                f"`checkpoint_id` is {os.fspath(checkpoint_id)}, but Flexor keeps all steps in {self.path}: "
                "leave it out, and choose a checkpoint with `step`"
            )

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return "://" not in (text := os.fspath(checkpoint_id)) or text.startswith("s3://")

    def __getstate__(self) -> dict[str, object]:
        """`async_save` may pickle the writer for another process. That has nothing to write, so it gets no store."""
        return {**vars(self), "_store": None}


@functools.cache
def _shared(path: str, group: dist.ProcessGroup | None) -> Checkpointer:
    """A Checkpointer is of no use once its process group is destroyed, so a new group gets a new one."""
    return Checkpointer(path)
