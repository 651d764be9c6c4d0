"""What `auto_accelerate` tells the loop about a model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch.distributed as dist
from torch import Tensor, nn

from .loss_scale import LossScale

#: A micro-batch's backward pass from its loss.
Backward = Callable[[], None]
#: Loads the next micro-batch and computes its loss.
Forward = Callable[[], Backward]
#: Surrounds a backward pass, given whether it is the step's last.
Accumulating = Callable[[bool], AbstractContextManager[None]]

_ATTRIBUTE = "_flexor_parallelism"


class Pipeline(Protocol):
    def run(self, forwards: Sequence[Forward], accumulating: Accumulating) -> None:
        """Do this stage's part of each micro-batch. The forward passes begin in order."""

    def add_up_shared(self) -> None:
        """Give each parameter that several stages hold the sum of their gradients."""


@dataclass(frozen=True)
class Partition:
    """How a model is divided by tensor, pipeline or expert parallelism."""

    #: The ranks that get different samples, and otherwise do as this one does.
    data_group: dist.ProcessGroup
    #: Whether this rank reports the loss for all ranks that work on its samples.
    reports_loss: bool
    #: The index of each of this rank's parameters among the whole model's `parameter_count`.
    indices: Mapping[Tensor, int]
    parameter_count: int
    #: Whether FSDP2 is to keep parameters gathered, and gradients unreduced, until a step's last backward pass.
    reduces_once: bool
    pipeline: Pipeline | None


@dataclass(frozen=True)
class Parallelism:
    """`auto_accelerate` attaches one to the model that it returns."""

    partition: Partition | None = None
    loss_scale: LossScale | None = None

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    @staticmethod
    def of(model: nn.Module) -> "Parallelism":
        if not (descriptions := Parallelism.all_in(model)):
            raise ValueError("`model` has no strategy: pass the one that `auto_accelerate` returned")
        return descriptions[0]

    @staticmethod
    def all_in(model: nn.Module) -> list["Parallelism"]:
        return [vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)]
