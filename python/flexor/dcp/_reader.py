"""`dcp.load`. DCP says which entries it wants, and the Checkpointer finds each rank's share of them."""

import io
import traceback
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from ..checkpoint import CheckpointError
from ..checkpoint.contents import Found, Targets
from ..checkpoint.restoring import differing_ranks_error
from ._outline import Outline
from ._storage import PathOrCheckpointer, StorageBase

#: A planner that overrides one of these wants tensors loaded somewhere other than its `state_dict`.
_TENSOR_METHODS = ("resolve_tensor", "lookup_tensor", "transform_tensor", "commit_tensor")


class Reader(StorageBase, StorageReader):
    """A `storage_reader` that loads from memory, else from a peer, else from storage. All ranks make one together.

    Args:
        path: As for a Writer.
        step: The checkpoint to load. Default: the latest that is not damaged.
    """

    def __init__(self, path: PathOrCheckpointer = None, *, step: int | None = None) -> None:
        super().__init__(path)
        self._wanted = step
        found = self.store.peek(step=step)
        #: The step to resume from, or None. A load may find damage and use an earlier step, so read it again
        #: afterwards.
        self.step = None if found is None else found.step

    def read_metadata(self) -> Metadata:
        try:
            return Outline(self._existing(self.store.peek(step=self._wanted)).contents).metadata()
        except CheckpointError as error:
            # `dcp.load` would swallow any Exception, and say only "metadata is None". CheckpointException is a
            # BaseException, so it gets through.
            rank = dist.get_rank() if dist.is_initialized() else 0
            raise CheckpointException(str(error), {rank: (error, traceback.extract_tb(error.__traceback__))}) from None

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        tensors = _tensors_of(planner)
        plain: dict[ReadItem, object] = {}

        def choose(found: Found) -> Targets:
            outline = Outline(found.contents)
            targets: Targets = []
            for item in plan.items:
                name = item.storage_index.fqn
                tensor = tensors.get(item.dest_index.fqn)
                saved = outline.leaves.get(name)
                if item.type == LoadItemType.BYTE_IO and name in outline.leaves:
                    if keys := outline.differing(name):
                        raise differing_ranks_error(keys, found.contents, found.step)
                    plain[item] = outline.allocated(saved, targets)
                elif isinstance(tensor, ShardedTensor):
                    raise CheckpointError(f"{name} is a ShardedTensor, which Flexor cannot load: use `fully_shard`")
                elif isinstance(saved, torch.Tensor) and tensor is not None and saved.shape == tensor.shape:
                    targets.append((outline.key_of(saved), tensor))
                else:
                    raise CheckpointError(
                        f"the checkpoint of step {found.step} lacks {name}, or has it in another shape: "
                        "go back to the state that saved it, or choose another `step`"
                    )
            return targets

        self.step = self._existing(self.store.read(choose, step=self._wanted)).step
        for item, value in plain.items():
            # A planner accepts values only as pickles. This pickle is safe: it is made here, from tensors and plain
            # values.
            torch.save(value, pickled := io.BytesIO())
            pickled.seek(0)
            planner.load_bytes(item, pickled)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _existing(self, found: Found | None) -> Found:
        if found is None:
            raise CheckpointError(f"{self.path} has no checkpoint: load only when the reader's `step` is not None")
        return found


def _tensors_of(planner: LoadPlanner) -> dict[str, torch.Tensor]:
    kind = type(planner)
    is_plain = all(getattr(kind, it, None) is getattr(DefaultLoadPlanner, it) for it in _TENSOR_METHODS)
    if not (isinstance(planner, DefaultLoadPlanner) and is_plain):
        raise CheckpointError(
            f"Flexor fills the state's own tensors, and cannot hand them to a {kind.__name__}: "
            "leave `planner` out, and make its changes to the state after you load"
        )
    return {name: leaf for name, leaf in planner.state_dict.items() if isinstance(leaf, torch.Tensor)}
