"""Loads micro-batches, in this process or ahead of time in others, with the same result."""

import copy
import dataclasses
from collections.abc import Callable, Generator, Iterable, Mapping, MutableMapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from .dataset_changes import appearance
from .plan import MicroBatch
from .seeding import reseed

Collate = Callable[[list[Any]], Any]


class Samples(Protocol):
    def __getitem__(self, index: int, /) -> Any: ...


def length_of(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise TypeError("`dataset` is a DataLoader: pass its `.dataset`, and give Loop its `collate_fn` and `workers`")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"`dataset` is a {type(dataset).__name__}, whose samples cannot be dealt out by index to any number of "
            "ranks: pass one that has `__len__` and `__getitem__`, and is not an IterableDataset"
        )
    return len(dataset)


class Source(Dataset[Any]):
    """The user's data set, indexed by micro-batch."""

    def __init__(self, dataset: Samples, collate: Collate | None, seed: int) -> None:
        self._dataset = dataset
        self._collate = collate or default_collate
        self._seed = seed

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        reseed(self._seed, "load", micro_batch.step, micro_batch.index)
        if fetch_all := getattr(self._dataset, "__getitems__", None):
            return self._collate(fetch_all(list(micro_batch.samples)))
        return self._collate([self._dataset[index] for index in micro_batch.samples])

    def appearance(self) -> dict[str, object]:
        """It changes when the script changes the data set or `collate`, as by `set_epoch`."""
        return appearance(dataset=self._dataset, collate_fn=self._collate)

    def load(self, wanted: Iterable[MicroBatch], device: torch.device, workers: int) -> Generator[Any, None, None]:
        """Yield the batches in order, on `device`. Closing the generator ends the workers."""
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=wanted,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=workers > 0 and device.type != "cpu",
            generator=torch.Generator(),
        )
        for batch in loader:
            yield batch if device.type == "cpu" else move(batch, device)


def move(batch: Any, device: torch.device) -> Any:
    """`batch` with its tensors on `device`."""
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=True)
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, Mapping):
        moved = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        moved.update({key: move(value, device) for key, value in batch.items()})
        return moved
    if isinstance(batch, list | tuple):
        return getattr(batch, "_make", type(batch))(move(value, device) for value in batch)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        names = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: move(getattr(batch, name), device) for name in names})
    return batch


def _unchanged(batch: Any) -> Any:
    return batch
