"""How a model is distributed over the ranks, and what the loop must do for that."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..runtime import collectives, resizable_group
from ..runtime.parallel.description import Parallelism, Partition
from ..runtime.parallel.trainable import reduced_by


class Layout:
    """Wrappers are found at any depth, so `torch.compile` and containers of several models need no care."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` is a {type(model).__name__}, and must be a torch.nn.Module")
        self.model = model
        descriptions = Parallelism.all_in(model)
        self.partition = next((each.partition for each in descriptions if each.partition), None)
        self.loss_scale = next((each.loss_scale for each in descriptions if each.loss_scale), None)
        self.pipeline = self.partition.pipeline if self.partition else None
        #: The ranks that get different samples, or None for all. `rank` and `size` count within it.
        self.group = self.partition.data_group if self.partition else None
        self.rank = collectives.rank(self.group)
        self.size = collectives.size(self.group)
        self.ddp = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
        self.fsdp: list[Any] = []
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # After a forward pass alone, it would show its gathered parameters.
                self.fsdp.append(module)
        self.parameters: list[Tensor] = list(model.parameters())
        if not self.parameters:
            raise ValueError("`model` has no parameters: pass the module that the optimizer trains")

        first = self.parameters[0]
        #: FSDP2 computes on its mesh's device, also when it keeps the parameters on the CPU.
        self.device = torch.device(first.device_mesh.device_type) if isinstance(first, DTensor) else first.device
        self._sharded: set[Tensor] = {each for each in self.parameters if isinstance(each, DTensor)}
        self._group_sizes: list[int] = []
        #: Whether each micro-batch runs collectives. DDP with a static graph cannot put them off to the last.
        self.is_lockstep = bool(self.fsdp) or any(
            isinstance(module, nn.SyncBatchNorm)
            or (isinstance(module, DistributedDataParallel) and module.static_graph)
            for module in model.modules()
        )
        #: The names of the buffers that a checkpoint holds.
        self.saved_buffers = _saved_buffers(model)
        self._buffers = self.saved_buffers if all(ddp.broadcast_buffers for ddp in self.ddp) else []
        #: Whether a slow rank keeps a micro-batch: DDP would give it padding, and rank 0's buffers need the updates.
        self.keeps_ranks_busy = bool(self.ddp or self._buffers)

    def follow_ranks(self) -> None:
        """After a recovery in place."""
        self.rank = collectives.rank(self.group)
        self.size = collectives.size(self.group)

    def min_share(self, micro_batches: int) -> int:
        """How many micro-batches each rank must run, in a step that has so many, for the collectives to match."""
        return math.ceil(micro_batches / self.size) if self.is_lockstep else min(1, len(self.ddp))

    def is_averaged(self, parameter: Tensor) -> bool:
        """Whether a wrapper averages its gradient over the ranks."""
        return parameter in self._sharded or any(parameter in reduced_by(ddp) for ddp in self.ddp)

    def align_parameters(self) -> None:
        """Give all ranks rank 0's initial parameters. DDP has done that for its own, and shards differ by design."""
        aligned = set(self._sharded)
        for ddp in self.ddp:
            aligned |= {each for name, each in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}
        collectives.take_from_rank_0((each for each in self.parameters if each not in aligned), self.group)

    @torch.no_grad()
    def align_buffers(self) -> None:
        """Give all ranks rank 0's buffers, as DDP does. A checkpoint then fits any number of ranks."""
        buffers = list(map(self.model.get_buffer, self._buffers))
        if not resizable_group.default():
            collectives.take_from_rank_0(buffers, self.group)
            return
        # A broadcast that a fault cuts short must leave no buffer half written.
        copies = [each.clone() for each in buffers]
        collectives.take_from_rank_0(copies, self.group)
        for buffer, aligned in zip(buffers, copies, strict=True):
            buffer.copy_(aligned)

    def choose_scaler(self, scaler: GradScaler | None) -> None:
        """The script's own scaler takes the place of the strategy's."""
        if self.loss_scale:
            self.loss_scale.is_in_use = True
        if scaler is None or not scaler.is_enabled():
            return
        if self.partition:
            raise ValueError(
                "the ranks of a divided model could disagree on a GradScaler's overflows: leave `scaler` out, "
                "and Loop scales the loss itself where the strategy's precision is fp16"
            )
        self.loss_scale = None

    def check(self, optimizer: Optimizer) -> None:
        """Refuse what would train wrongly."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"`optimizer` is a {type(optimizer).__name__}, and must be a torch.optim.Optimizer")
        self.check_groups(optimizer)
        if self.partition:
            self._check_is_alone(self.partition)
        elif any(ddp.process_group.size() != self.size for ddp in self.ddp) or not all(
            self._is_data_parallel(each) for each in self.parameters if isinstance(each, DTensor)
        ):
            raise ValueError(
                "Loop gives each rank other data: use only DDP or `fully_shard`, over all the ranks, "
                "or have `flexor.auto_accelerate` divide the model"
            )
        for name, module in self.model.named_modules(prefix="model"):
            if isinstance(module, FullyShardedDataParallel):
                raise TypeError(f"`{name}` is a FullyShardedDataParallel: use `fully_shard` in its place")
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                raise ValueError(f"`{name}` has sparse gradients, which Loop cannot reduce: set `sparse=False`")

    def check_groups(self, optimizer: Optimizer) -> None:
        """Refuse parameters that are in the optimizer and not in the model. It is cheap while no group changes size."""
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        if sizes == self._group_sizes:
            return
        self._group_sizes = sizes
        if strays := {each for group in optimizer.param_groups for each in group["params"]} - set(self.parameters):
            raise ValueError(
                f"{len(strays)} of the optimizer's parameters are not in `model`, and would be neither reduced nor "
                "saved: make the optimizer after `fully_shard`, and pass several modules as one nn.ModuleDict. "
                "A module that is to train later must be in it from the start"
            )

    def warn_of_running_statistics(self) -> None:
        for name, module in self.model.named_modules(prefix="model"):
            if module.training and getattr(module, "track_running_stats", False):
                warnings.warn(
                    f"`{name}` keeps running statistics, which depend on the number of ranks. "
                    "For the same model at any size, use GroupNorm or LayerNorm, or pass `exact=True`.",
                    stacklevel=3,
                )
                break

    def _check_is_alone(self, partition: Partition) -> None:
        if others := sum(each not in partition.indices for each in self.parameters):
            raise ValueError(
                f"{others} of the parameters of `model` lie outside what `auto_accelerate` has divided: "
                "give it the whole model, and pass Loop the one that it returns"
            )

    def _is_data_parallel(self, parameter: DTensor) -> bool:
        *outer, inner = parameter.placements
        is_fully_sharded = bool(self.fsdp) and inner.is_shard() and all(each.is_replicate() for each in outer)
        return is_fully_sharded and parameter.device_mesh.size() == self.size


def _saved_buffers(model: nn.Module) -> list[str]:
    """The buffers in the `state_dict`. They go by name, since a forward pass may replace them."""
    saved = {id(each) for each in model.state_dict(keep_vars=True).values()}
    return [name for name, buffer in model.named_buffers() if id(buffer) in saved]
