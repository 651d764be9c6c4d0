"""Short digests that tell two runs of a script apart. Checkpoints hold them, so their values must not change."""

import hashlib
import itertools
import os
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...checkpoint.boxes import local
from .. import collectives
from ..seeding import derive, reseed

#: How many parameters or samples are looked at, and how many elements of each parameter.
_SAMPLES = 32
_ELEMENTS = 16
#: How deep a data set's attributes are inspected.
_DEPTH = 5
#: The longest list of names that is read whole, so that its order makes no difference.
_NAMES = 1_000_000


@torch.no_grad()
def of_weights(model: nn.Module) -> str:
    parameters = [each for each in model.parameters() if not (is_lazy(each) or each.is_meta) and each.requires_grad]
    parts = [local(parameters[index]).detach() for index in _sample_indices(len(parameters))]
    return _digest([part.reshape(-1)[:_ELEMENTS] for part in parts])


def of_data(dataset: Any) -> str:
    """A digest of some samples. It seeds the global generators, so that augmentation makes no difference."""
    reseed("fingerprint")
    indices = _sample_indices(len(dataset))
    fetch_all = getattr(dataset, "__getitems__", None)
    return _digest(fetch_all(indices) if fetch_all else [dataset[index] for index in indices])


def label(dataset: object, *settings: object, device: torch.device) -> int:
    """Rank 0's digest of `settings`, and of the arrays and lists in a data set. It loads no sample.

    It must be the same at every start of a script, so it leaves out lone attributes, which may be a size or a time,
    and folders and orders, which may be temporary or come from a set.
    """
    number = torch.tensor([derive(repr(settings), repr(_contents(dataset, _DEPTH))) >> 1], device=device)
    collectives.take_from_rank_0([number])
    return int(number)


def _contents(item: Any, depth: int) -> list[str]:
    if type(item) is Tensor and not item.is_meta:
        return [_digest(item[_sample_indices(len(item))] if item.ndim and item.layout == torch.strided else item.shape)]
    if type(item).__name__ == "ndarray" and item.ndim and not item.dtype.hasobject:
        return [hashlib.blake2b(item[_sample_indices(len(item))].tobytes(), digest_size=8).hexdigest()]
    if not depth or isinstance(item, type | nn.Module) or callable(item):
        return []
    if isinstance(item, list | tuple | range):
        parts = [item[index] for index in _sample_indices(len(item))]
        if 0 < len(item) <= _NAMES and all(isinstance(each, str | os.PathLike) for each in parts):
            return [str(sum(zlib.crc32(_name_of(each).encode(errors="replace")) for each in item))]
        plain = [_name_of(each) for each in parts if isinstance(each, int | float | str | os.PathLike)]
    else:
        attributes = item if isinstance(item, dict) else getattr(item, "__dict__", {})
        parts = list(itertools.islice(attributes.values(), _SAMPLES))
        plain = []
    return sorted(plain + [digest for each in parts for digest in _contents(each, depth - 1)])


def _name_of(item: object) -> str:
    return str(item)[-255:].rpartition("/")[2]


def _sample_indices(length: int) -> list[int]:
    """Evenly spaced indices below `length`, including the first and the last."""
    return sorted({index * (length - 1) // (_SAMPLES - 1) for index in range(_SAMPLES)}) if length else []


def _digest(value: Any) -> str:
    if isinstance(value, Mapping):
        text = str([(key, _digest(item)) for key, item in value.items()])
    elif isinstance(value, list | tuple):
        text = str([_digest(item) for item in value])
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        text = str(value.reshape(-1)[:: max(1, value.numel() // 1024)].tolist())
    else:
        text = repr(value)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
