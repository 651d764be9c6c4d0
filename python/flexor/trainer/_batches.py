"""The Trainer's training data, assigned to the ranks as in a Loop."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from accelerate.utils import send_to_device  # type: ignore[import-untyped, unused-ignore]
from transformers import Trainer
from transformers.utils.import_utils import is_datasets_available

from ..runtime.data import MicroBatch, MicroBatchDataset, Plan, length_of
from ..runtime.dataset_changes import ChangeDetector


def plan_for(trainer: Trainer, global_batch: int) -> Plan:
    args = trainer.args
    return Plan(
        dataset_length=length_of(trainer.train_dataset),
        global_batch=global_batch,
        micro_batch=args.per_device_train_batch_size,
        seed=args.seed if args.data_seed is None else args.data_seed,
        shuffle=args.train_sampling_strategy == "random",
        drop_last=args.dataloader_drop_last,
    )


class Shares:
    """This rank's micro-batches. The Trainer runs equally many on each rank in each step, so some may be padding."""

    def __init__(self, plan: Plan, rank: int, size: int) -> None:
        self.plan = plan
        self._rank = rank
        self._size = size
        self.per_step = math.ceil(plan.micro_batches(0) / size)
        #: The plan's next step. It is ahead of the Trainer's count once a callback has cut an epoch short.
        self.position = 0

    @property
    def epoch(self) -> int:
        return self.plan.epoch(self.position)

    def rest_of_epoch(self) -> range:
        return range(self.position, (self.epoch + 1) * self.plan.steps_per_epoch)

    def of(self, step: int) -> Sequence[MicroBatch]:
        return self.plan.share(step, self._rank, self._size, at_least=self.per_step)

    def __iter__(self) -> Iterator[MicroBatch]:
        return (micro_batch for step in self.rest_of_epoch() for micro_batch in self.of(step))


class Batches:
    """Stands in for the Trainer's DataLoader. It has the length of a whole epoch, and yields what is left of one."""

    def __init__(self, trainer: Trainer, shares: Shares) -> None:
        args = trainer.args
        self._shares = shares
        self._device = args.device
        self._non_blocking = trainer.accelerator.non_blocking
        self.dataset, collate = _without_unused_columns(trainer)
        self._micro_batches = MicroBatchDataset(self.dataset, collate, shares.plan.seed)
        self._make_loader = functools.partial(
            self._micro_batches.loader,
            shares,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=args.dataloader_persistent_workers,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            prefetch_factor=args.dataloader_prefetch_factor,
        )
        self._loader = self._make_loader()
        self._changes = ChangeDetector()

    def __len__(self) -> int:
        return self._shares.plan.steps_per_epoch * self._shares.per_step

    def __iter__(self) -> Iterator[Any]:
        """On the device, as from Accelerate's loader: a subclass's `training_step` need not move them itself."""
        batches: Iterator[Any] | None = None
        for _ in self._shares.rest_of_epoch():
            if self._loader.num_workers and self._changes.has_changed(self._micro_batches.summary()):
                self._loader = self._make_loader()
                batches = None
            if batches is None:
                batches = iter(self._loader)
            for batch in itertools.islice(batches, self._shares.per_step):
                yield send_to_device(batch, self._device, non_blocking=self._non_blocking)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
            self._loader = self._make_loader()  # Persistent workers would keep their copies.


def emptied(batch: Mapping[str, Any]) -> dict[str, Any]:
    """`batch` with no rows in its tensors, for counting its labels or tokens."""
    return {name: it[:0] if isinstance(it, torch.Tensor) and it.ndim else it for name, it in batch.items()}


def _without_unused_columns(trainer: Trainer) -> tuple[Any, Any]:
    """The data set and the collator, as the Trainer would use them."""
    dataset = trainer.train_dataset
    collate = trainer.data_collator
    if is_datasets_available():
        import datasets  # type: ignore[import-not-found, import-untyped, unused-ignore]

        if isinstance(dataset, datasets.Dataset):
            return trainer._remove_unused_columns(dataset, description="Training"), collate
    return dataset, trainer._get_collator_with_removed_columns(collate, description="Training")
