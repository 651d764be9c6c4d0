"""`dcp.save` and `dcp.async_save`. DCP supplies the state, and the Checkpointer decides which rank writes what."""

import logging
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from ..checkpoint import CheckpointError, PerRank
from ..checkpoint.state import is_live, is_stateful
from ._storage import PathOrCheckpointer, StorageBase

#: `stage` returns a dict with only this key, instead of a copy of the state.
_STAGED = "flexor: staged"

_log = logging.getLogger("flexor")


class Writer(StorageBase, StorageWriter, AsyncStager):
    """A `storage_writer` that takes a snapshot in memory, which is replicated and persisted in the background.

    Every rank makes one at the same point. After the first for a path, that costs nothing.

    Args:
        path: The one place for all steps, as for a Checkpointer, or a Checkpointer with settings of your own.
        step: The number of finished steps. To use a writer again, set its `step`.
        persist: Send this snapshot on to storage at once.
    """

    _synchronize_after_execute = False

    def __init__(self, path: PathOrCheckpointer = None, *, step: int, persist: bool = False) -> None:
        super().__init__(path)
        self.step = step
        self.persist = persist

    def wait(self) -> None:
        """Wait until every requested persist is durable, or raise the reason for a failure. Call it on all ranks."""
        self.store.wait()

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Take the snapshot as `async_save`'s staging copy. Its thread then has nothing left to write."""
        self._save(state_dict)
        return {_STAGED: True}

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return SavePlan([], planner_data={})  # Otherwise each save would gather and check an unused plan.

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        if type(planner) is not DefaultSavePlanner:
            raise CheckpointError(
                f"Flexor plans its own snapshots, and cannot follow a {type(planner).__name__}: "
                "leave `planner` out, and make its changes to the state before you save"
            )
        if _STAGED not in planner.state_dict:
            state = planner.state_dict
            try:
                self._save(unflatten_state_dict(state, planner.mappings) if planner.mappings else state)
            except CheckpointError as error:
                # Log it now. DCP raises only once all ranks are done, and the others may be waiting for this rank.
                _log.error("flexor: %s", error)
                raise
        done: Future[list[WriteResult]] = Future()
        done.set_result([])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        pass

    def close(self) -> None:
        pass

    def _save(self, state: Mapping[str, Any]) -> None:
        leaves, paths = flatten_state_dict(dict(state))
        for name, leaf in leaves.items():
            _check(name, leaf)
            # A state dict does not say which tensors are weights, so guess. A snapshot with a NaN in its weights must
            # not replace the last good one.
            is_weight = "model" in paths[name] and isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
            # Parameters must also be equal on all ranks. So vectors are not marked: they may be BatchNorm's statistics,
            # which differ between ranks under DDP.
            if is_weight and (leaf.ndim > 1 or paths[name][-1] == "model"):
                leaves[name] = nn.Parameter(leaf.detach(), requires_grad=False)
        self.store.save(self.step, _with_models_marked(unflatten_state_dict(leaves, paths)), persist=self.persist)


def _with_models_marked(item: Any, name: object = None) -> Any:
    """`item`, with each dict called "model" marked so that a Checkpointer treats it as a module's state dict."""
    if isinstance(item, list):
        return [_with_models_marked(child, name) for child in item]
    if not (isinstance(item, dict) and is_live(item)):
        return item
    if name != "model":
        return {key: _with_models_marked(child, key) for key, child in item.items()}
    marked = OrderedDict(item)
    vars(marked)["_metadata"] = {}
    return marked


def _check(name: str, leaf: object) -> None:
    """Refuse entries that a Checkpointer could save, but `dcp.load` could not load."""
    if isinstance(leaf, ShardedTensor):
        raise CheckpointError(f"{name} is a ShardedTensor, which Flexor cannot save: use `fully_shard` or DTensors")
    if isinstance(leaf, torch.Generator | PerRank) or is_stateful(leaf):
        raise CheckpointError(
            f"cannot save {name}, a {type(leaf).__name__} that DCP would pickle: put its state there instead. "
            "DCP calls `state_dict` only on the entries at the top"
        )
