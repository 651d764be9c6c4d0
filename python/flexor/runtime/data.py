"""The data of each step: which samples it has, how they are loaded, and the seeds that go with them.

All of it follows from the seed and the step. The number of ranks decides only who computes a micro-batch.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from .dataset_changes import Summary, summarize
from .seeding import Permutation, reseed

Collate = Callable[[list[Any]], Any]
#: What a loss is the mean over, such as a number of tokens.
Count = float | Tensor
#: Takes a model and a batch, and returns the mean loss, or the mean loss and its count.
LossOf = Callable[[Any, Any], Tensor | tuple[Tensor, Count]]


class Samples(Protocol):
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class MicroBatch:
    step: int
    #: Its index among the step's micro-batches, over all ranks.
    index: int
    samples: tuple[int, ...]
    #: Whether it repeats one that is counted elsewhere, only to take part in the model's collectives.
    is_padding: bool = False


@dataclass(frozen=True)
class Plan:
    """Which samples make up each micro-batch of each step.

    Checkpoints hold its fields, and a digest of its `repr`. So its name, and its fields' names and order, must stay.
    """

    dataset_length: int
    global_batch: int
    micro_batch: int
    seed: int
    shuffle: bool
    drop_last: bool

    def __post_init__(self) -> None:
        check_integer("global_batch", self.global_batch, minimum=1)
        check_integer("micro_batch", self.micro_batch, minimum=1)
        check_integer("seed", self.seed, minimum=0)
        if self.micro_batch > self.global_batch:
            raise ValueError(f"`micro_batch` is {self.micro_batch}: lower it to `global_batch`, {self.global_batch}")
        if self.dataset_length == 0:
            raise ValueError("`dataset` is empty: it needs at least one sample")
        if self.steps_per_epoch == 0:
            raise ValueError(
                f"`drop_last` drops all {self.dataset_length} samples, as `global_batch` is {self.global_batch}: "
                "lower `global_batch`, or leave `drop_last` out"
            )

    @property
    def steps_per_epoch(self) -> int:
        whole, remainder = divmod(self.dataset_length, self.global_batch)
        return whole + (remainder > 0 and not self.drop_last)

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def positions(self, step: int) -> range:
        """The positions of the step's samples in its epoch's order."""
        start = step % self.steps_per_epoch * self.global_batch
        return range(start, min(start + self.global_batch, self.dataset_length))

    def micro_batches(self, step: int) -> int:
        """How many the step has, over all ranks."""
        return len(self.positions(step)[:: self.micro_batch])

    def share(self, step: int, rank: int, size: int, at_least: int = 0) -> Sequence[MicroBatch]:
        """Every `size`th micro-batch from `rank` on, padded to a length of `at_least`."""
        count = self.micro_batches(step)
        indices = range(rank, max(count, at_least * size), size)
        return [self.micro_batch_at(step, index % count, is_padding=index >= count) for index in indices]

    def micro_batch_at(self, step: int, index: int, is_padding: bool = False) -> MicroBatch:
        part = self.positions(step)[index * self.micro_batch : (index + 1) * self.micro_batch]
        order = Permutation(self.dataset_length, self.seed, "order", self.epoch(step))
        samples = tuple(order[position] for position in part) if self.shuffle else tuple(part)
        return MicroBatch(step, index, samples, is_padding)


class MicroBatchDataset(Dataset[Any]):
    """The user's data set, indexed by micro-batch. A batch is the same in whichever process it is loaded."""

    def __init__(self, dataset: Samples, collate: Collate | None, seed: int) -> None:
        self._dataset = dataset
        self._collate = collate or default_collate
        self._seed = seed

    def __getitem__(self, micro_batch: MicroBatch) -> Any:
        reseed(self._seed, "load", micro_batch.step, micro_batch.index)
        if fetch_all := getattr(self._dataset, "__getitems__", None):
            return self._collate(fetch_all(list(micro_batch.samples)))
        return self._collate([self._dataset[index] for index in micro_batch.samples])

    def summary(self) -> Summary:
        """It changes when the script changes the data set or `collate`, as by `set_epoch`."""
        return summarize(dataset=self._dataset, collate_fn=self._collate)

    def loader(self, wanted: Iterable[MicroBatch], **options: Any) -> DataLoader[Any]:
        """Loads the `wanted` micro-batches in order, and draws nothing from the global generator to do so."""
        generator = torch.Generator()
        return DataLoader(self, batch_size=None, sampler=wanted, collate_fn=_unchanged, generator=generator, **options)


def seed_step(seed: int, step: int, device: torch.device) -> None:
    """Seed the global generators for the code before a step's micro-batches."""
    reseed(seed, "step", step, device=device)


def seed_micro_batch(seed: int, micro_batch: MicroBatch, device: torch.device) -> None:
    """Seed the global generators for a micro-batch's forward and backward pass."""
    reseed(seed, "compute", micro_batch.step, micro_batch.index, device=device)


def seed_update(seed: int, step: int, device: torch.device) -> None:
    """Seed the global generators for the code after a step's micro-batches."""
    reseed(seed, "update", step, device=device)


def length_of(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise TypeError("`dataset` is a DataLoader: pass its `.dataset`, and give Loop its `collate_fn` and `workers`")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"`dataset` is a {type(dataset).__name__}, whose samples cannot be assigned by index to any number of "
            "ranks: pass one that has `__len__` and `__getitem__`, and is not an IterableDataset"
        )
    return len(dataset)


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


def check_integer(name: str, value: object, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"`{name}` is {value!r}, and must be an int")
    if not minimum <= value < 2**63:
        raise ValueError(
            f"`{name}` is {value}, and must be {f'at least {minimum}' if value < minimum else 'below 2**63'}"
        )
    return value


def _unchanged(batch: Any) -> Any:
    return batch
