"""Which elements of a whole tensor a rank holds."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate

from .errors import CheckpointError

Index = tuple[int, ...]


class Box(NamedTuple):
    """A rectangular block of a tensor: the index of its first element (its corner), and its shape."""

    at: Index
    shape: Index

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.at, self.shape, strict=True))

    def rows(self, start: int, stop: int) -> "Box":
        """Rows `start` to `stop` of this box. Both are relative to the box's first row."""
        return Box((self.at[0] + start, *self.at[1:]), (stop - start, *self.shape[1:])) if self.shape else self

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.at, other.at))
        stops = (min(ours.stop, theirs.stop) for ours, theirs in zip(self.slices, other.slices, strict=True))
        shape = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, shape) if all(size > 0 for size in shape) else None

    def moved(self, corner: Index, to: Index) -> "Box":
        """This box, shifted by the offset that takes `corner` to `to`."""
        return Box(tuple(at - old + new for at, old, new in zip(self.at, corner, to, strict=True)), self.shape)


class Cut(NamedTuple):
    """How one axis of a mesh shards a tensor, for one rank."""

    dim: int
    stripes: int
    chunks: int
    coordinate: int


def whole(shape: Index) -> Box:
    return Box((0,) * len(shape), tuple(shape))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard, or a plain tensor itself. The result shares its memory only under `torch.no_grad`."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def held(tensor: torch.Tensor, key: str) -> Mapping[Box, Index]:
    """The boxes of the whole tensor that this rank has, each with its corner in the `local` tensor."""
    if not isinstance(tensor, DTensor):
        return _unsharded(tensor.shape)
    mesh = tensor.device_mesh
    if (coordinates := mesh.get_coordinate()) is None:
        return {}
    for placement in tensor.placements:
        if not isinstance(placement, Replicate) and not hasattr(placement, "dim"):
            raise CheckpointError(f"{key} is placed as {placement}: redistribute it to Shard or Replicate")

    # With FSDP2 on top of tensor parallelism, a dimension has `split_factor` stripes, and each is sharded separately.
    cuts = tuple(
        Cut(placement.dim, getattr(placement, "split_factor", 1), mesh.size(axis), coordinates[axis])
        for axis, placement in enumerate(tensor.placements)
        if hasattr(placement, "dim")
    )
    shape, found = shard(tensor.shape, cuts)
    if shape != local(tensor).shape:
        raise CheckpointError(
            f"the shard of {key} has the shape {tuple(local(tensor).shape)}, which is not what {tensor.placements} "
            f"give for {tuple(tensor.shape)}: pass the whole tensor's shape and stride to DTensor.from_local"
        )
    return found


@functools.lru_cache(4096)
def shard(shape: Index, cuts: tuple[Cut, ...]) -> tuple[Index, Mapping[Box, Index]]:
    """The shape of the local shard under `cuts`, and its boxes, each with its corner in the shard."""
    runs = [[range(size)] for size in shape]
    for dim, stripes, chunks, index in cuts:
        striped = (_chunk(runs[dim], stripes, stripe) for stripe in range(stripes))
        runs[dim] = [run for stripe in striped for run in _chunk(stripe, chunks, index)]
    placed = [zip(each, itertools.accumulate(map(len, each), initial=0), strict=False) for each in runs]
    found = {
        Box(tuple(run.start for run, _ in sides), tuple(len(run) for run, _ in sides)): tuple(at for _, at in sides)
        for sides in itertools.product(*placed)
    }
    return tuple(sum(map(len, each)) for each in runs), found


@functools.lru_cache(4096)
def _unsharded(shape: Index) -> Mapping[Box, Index]:
    return {whole(shape): (0,) * len(shape)} if math.prod(shape) else {}


def _chunk(runs: list[range], chunks: int, index: int) -> list[range]:
    """The indices in `runs` that `torch.chunk` would put in chunk number `index`."""
    size = -(-sum(map(len, runs)) // chunks)
    start = index * size
    stop = (index + 1) * size
    found = []
    for run in runs:
        found.append(run[max(start, 0) : max(stop, 0)])
        start -= len(run)
        stop -= len(run)
    return [run for run in found if run]
