"""Collectives over many tensors at once. All ranks pass like tensors, and a lone process needs no group."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import resizable_group

#: The most that is copied for one collective. A larger tensor goes alone, in place.
BUCKET_BYTES = 32 << 20


def rank(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else 0


def size(group: dist.ProcessGroup | None = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else 1


def is_alone(group: dist.ProcessGroup | None = None) -> bool:
    """Whether there is nobody to agree with: there is one rank, or this one is a joiner that has yet to come in."""
    return size(group) == 1 or resizable_group.is_joining()


def count() -> int:
    """How many collectives this rank has begun, in all backends that count them.

    A group's own count covers only its main backend. In an NCCL group, Python objects are sent through gloo.
    """
    groups = dist.distributed_c10d._world.pg_map
    return sum(count_in(group, device) or 0 for group in groups for device in group._device_types)


def count_in(group: dist.ProcessGroup, device: torch.device) -> int | None:
    """None if the group's backend for `device` does not count its collectives."""
    try:
        backend: Any = group._get_backend(device)
        return int(backend._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):
        return None


def add_up(tensors: Iterable[Tensor], group: dist.ProcessGroup | None = None) -> None:
    """Replace each tensor with its sum over the ranks."""
    _in_place(lambda flat: dist.all_reduce(flat, group=group), tensors, group)


def take_from_rank_0(tensors: Iterable[Tensor], group: dist.ProcessGroup | None = None) -> None:
    take_from(0, tensors, group)


def take_from(source: int, tensors: Iterable[Tensor], group: dist.ProcessGroup | None = None) -> None:
    _in_place(lambda flat: dist.broadcast(flat.view(torch.uint8), group=group, group_src=source), tensors, group)


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group tensors of one dtype and device."""
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.dtype, tensor.device].append(tensor)
    for kind in kinds.values():
        bucket: list[Tensor] = []
        filled = 0
        for tensor in kind:
            if bucket and filled + tensor.nbytes > BUCKET_BYTES:
                yield bucket
                bucket = []
                filled = 0
            bucket.append(tensor)
            filled += tensor.nbytes
        yield bucket


def unflatten(flat: Tensor, like: list[Tensor]) -> Iterator[Tensor]:
    for part, tensor in zip(flat.split_with_sizes([tensor.numel() for tensor in like]), like, strict=True):
        yield part.view(tensor.shape)


@torch.no_grad()
def _in_place(
    collective: Callable[[Tensor], object], tensors: Iterable[Tensor], group: dist.ProcessGroup | None
) -> None:
    if is_alone(group):
        return
    for bucket in buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            collective(bucket[0].view(-1))
            continue
        collective(flat := torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, part in zip(bucket, unflatten(flat, bucket), strict=True):
            tensor.copy_(part)
