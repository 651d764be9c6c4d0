"""Detects and repeats changes in place, for all code that tracks a script's objects."""

from collections import deque
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ...checkpoint.part import DTYPE_NAMES

#: The containers that `filled` can fill in place.
MUTABLE = (list, dict, set, deque)


def filled(target: Any, source: Any) -> Any:
    """Fill `target` in place with the contents of `source`, and return it. If they do not fit, return `source`."""
    if target is source or type(target) is not type(source):
        return source
    if isinstance(target, Tensor) and (target.shape, target.dtype) == (source.shape, source.dtype):
        target.detach().copy_(source)
        return target
    if not isinstance(target, MUTABLE):
        return source
    if isinstance(target, list) and len(target) == len(set(map(id, target))) == len(source):
        source = list(map(filled, target, source))
    if isinstance(target, dict):
        own = {key: target.pop(key) for key in list(target)}
        # One container under several keys, as from `dict.fromkeys`, can take only one's contents.
        owners = {id(item): key for key, item in own.items()}
        for key, item in source.items():
            target[key] = filled(own[key], item) if key in own and owners[id(own[key])] == key else item
        return target
    target.clear()
    (target.update if isinstance(target, set) else target.extend)(source)
    return target


def is_plain_tensor(item: Any) -> bool:
    """Whether it is an ordinary dense tensor whose elements can be read and saved.

    FSDP frees the storage under a view of a parameter, and a tensor that escapes from `torch.func` has none.
    """
    if type(item) is not Tensor or item.is_meta or item.is_nested or item.layout != torch.strided or item.has_names():
        return False
    try:
        return item.dtype in DTYPE_NAMES and 0 < item.nbytes <= item.untyped_storage().nbytes()
    except NotImplementedError:
        return False


def version_of(tensor: Tensor) -> int:
    """A count that rises with each change in place. It is 0 for a tensor that keeps none."""
    return 0 if is_lazy(tensor) or tensor.is_inference() else tensor._version
