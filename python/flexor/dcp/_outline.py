"""Presents a checkpoint's contents as DCP expects them: with its names, and split into its entries."""

import functools
from typing import Any
from urllib.parse import unquote

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.utils._pytree import tree_map_only

from ..checkpoint import values
from ..checkpoint.contents import Contents, Targets
from ..checkpoint.state import join

#: Keys, split at their slashes.
Tree = dict[str, "Tree"]


class Outline:
    """The saved state, with tensors on the meta device, flattened by DCP's own rule."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._keys: dict[torch.Tensor, str] = {}
        tree: Tree = {}
        for key in (*contents.values, *contents.tensors, *contents.aliases):
            branch = tree
            for name in key.split("/"):
                branch = branch.setdefault(name, {})
        self.leaves, self._paths = flatten_state_dict({unquote(it): self._rebuilt(it, tree[it]) for it in tree})

    def metadata(self) -> Metadata:
        return Metadata({name: _described(leaf) for name, leaf in self.leaves.items()}, planner_data=self._paths)

    def key_of(self, tensor: torch.Tensor) -> str:
        return self._keys[tensor]

    def differing(self, name: str) -> set[str]:
        """The keys of a leaf's plain values that differed between ranks, and that this rank cannot load."""
        key = functools.reduce(join, self._paths[name], "")
        related = (it for it in self._contents.differing if f"{key}/".startswith(f"{it}/") or it.startswith(f"{key}/"))
        return {it for it in related if not self._contents.is_loadable(it)}

    def allocated(self, leaf: object, targets: Targets) -> Any:
        """`leaf` with real tensors, which are added to `targets`. DCP treats a tuple of tensors as one value."""

        def allocate(tensor: torch.Tensor) -> torch.Tensor:
            targets.append((self.key_of(tensor), real := torch.empty_like(tensor, device="cpu")))
            return real

        return tree_map_only(torch.Tensor, allocate, leaf)

    def _rebuilt(self, key: str, below: Tree) -> Any:
        if stored := self._contents.tensor(key):
            tensor = torch.empty(stored.whole, dtype=stored.dtype, device="meta")
            self._keys[tensor] = key
            return tensor
        saved = self._contents.values.get(key)
        if not below:
            return values.decode(saved)
        items = {unquote(name): self._rebuilt(f"{key}/{name}", branch) for name, branch in below.items()}
        kind = saved.get("of") if isinstance(saved, dict) else None
        if kind in ("list", "tuple"):
            return (list if kind == "list" else tuple)(items[position] for position in sorted(items, key=int))
        return items


def _described(leaf: object) -> STORAGE_TYPES:
    if not isinstance(leaf, torch.Tensor):
        return BytesStorageMetadata()
    whole = ChunkStorageMetadata(torch.Size([0] * leaf.ndim), leaf.shape)
    return TensorStorageMetadata(TensorProperties(leaf.dtype), leaf.shape, [whole])
