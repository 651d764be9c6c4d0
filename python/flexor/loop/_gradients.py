"""Turns the gradients of each rank's micro-batches into the step's."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ..runtime import collectives
from ..runtime.data import MicroBatch
from ..runtime.parallel.fsdp import UnusedParameters, reshard_after_evaluation, unreduced_in
from ..runtime.parallel.trainable import Trainable, reduced_by
from ._assignment import Assignment
from ._exact import FirstUpdate, OrderedSum
from ._layout import Layout


class Gradients:
    """In each step, all ranks call `begin`, `accumulating` and `collect` per micro-batch, `settle` and `finish`.

    DDP and FSDP2 reduce their own parameters, under the backward pass. The rest are reduced in `finish`.
    """

    def __init__(self, layout: Layout, exact: bool) -> None:
        self._layout = layout
        self._exact = exact
        self._trainable = Trainable(layout.model)
        self._unused = UnusedParameters([])
        self._ordered: OrderedSum | None = None
        self._buffers: FirstUpdate | None = None
        #: The wrappers that have nothing to train, and would wait for gradients in vain.
        self._idle: list[DistributedDataParallel] = []
        #: The DDP wrappers that have not been seen to reduce yet, and the count of collectives when the step began.
        self._unverified = [
            ddp for ddp in layout.ddp if layout.size > 1 and collectives.count_in(ddp.process_group, layout.device)
        ]
        self._collectives = 0
        self._hooks = reshard_after_evaluation(layout.fsdp)

    def begin(self, assignment: Assignment) -> None:
        layout = self._layout
        for parameter in layout.parameters:
            parameter.grad = None
        if self._trainable.follow():
            self._unused.close()
            self._unused = UnusedParameters(layout.fsdp)
            self._idle = [ddp for ddp in layout.ddp if not any(each.requires_grad for each in reduced_by(ddp))]
        if self._unverified:
            self._collectives = collectives.count()
        if self._exact:
            self._ordered = OrderedSum(layout.parameters, assignment, layout.rank)
            self._buffers = FirstUpdate(layout, assignment)

    @contextlib.contextmanager
    def accumulating(self, is_last: bool) -> Iterator[None]:
        """Surround a micro-batch's forward and backward pass."""
        reduces = not self._exact and (is_last or self._layout.is_lockstep)
        with contextlib.ExitStack() as stack:
            for ddp in self._idle if reduces else self._layout.ddp:
                stack.enter_context(ddp.no_sync())
            if not is_last and self._layout.partition and self._layout.partition.reduces_once:
                stack.enter_context(unreduced_in(self._layout.fsdp))
            yield

    def collect(self, micro_batch: MicroBatch) -> None:
        """After a micro-batch. With `exact`, this may wait for the other ranks."""
        if self._buffers:
            self._buffers.take(is_first=micro_batch.index == 0 and not micro_batch.is_padding)
        if self._ordered:
            self._ordered.take()

    def settle(self) -> list[bool]:
        """End this rank's part of the step, and say which of the whole model's parameters it gave a gradient."""
        if self._ordered:
            self._ordered.end_turns()
            return [each in self._ordered.used for each in self._layout.parameters]
        for ddp in self._layout.ddp:
            self._check_has_reduced(ddp)
        unused = self._unused.take_unused()
        used = [each.grad is not None and each not in unused for each in self._layout.parameters]
        if partition := self._layout.partition:
            indices = {partition.indices[each] for each in itertools.compress(self._layout.parameters, used)}
            return [index in indices for index in range(partition.parameter_count)]
        return used

    @torch.no_grad()
    def finish(self, used: list[bool], factor: float) -> None:
        """Leave the sum over all ranks, times `factor`, in the parameters that any rank `used`, and None elsewhere."""
        if self._ordered:
            self._ordered.finish(factor)
        if self._buffers:
            self._buffers.finish()
        for unit in self._layout.fsdp:
            unit.reshard()  # A unit that no backward pass reached would still expose its gathered parameters.
        if partition := self._layout.partition:
            used = [used[partition.indices[each]] for each in self._layout.parameters]
        averaged: list[Tensor] = []
        unreduced: list[Tensor] = []
        for parameter, is_used in zip(self._layout.parameters, used, strict=True):
            if not is_used:
                parameter.grad = None
            elif not self._ordered:
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = gradient
                (averaged if self._layout.is_averaged(parameter) else unreduced).append(gradient)
        self._ordered = None
        collectives.add_up(unreduced, self._layout.group)
        _multiply(unreduced, factor)
        _multiply(averaged, factor * self._layout.size)
        if self._layout.pipeline:
            self._layout.pipeline.add_up_shared()

    def close(self) -> None:
        self._unused.close()
        for hook in self._hooks:
            hook.remove()

    def _check_has_reduced(self, ddp: DistributedDataParallel) -> None:
        """DDP would say so only in the next step, after a snapshot of ranks that have drifted apart."""
        if hasattr(ddp, "reducer"):
            ddp.reducer._check_reducer_finalized()
        if ddp in self._unverified and any(each.grad is not None for each in reduced_by(ddp)):
            self._unverified.remove(ddp)
            if collectives.count() == self._collectives:
                raise RuntimeError(
                    "the loss came from no call of the DDP wrapper, so each rank would train alone: "
                    "call the wrapper, and not its `module` or a part of that"
                )


@contextlib.contextmanager
def muted(loss: Tensor) -> Iterator[None]:
    """Make a backward pass from `loss` give zero gradients. A weight of 0 would not, if the loss is 0/0."""
    nodes = set()
    pending = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            if not getattr(node, "serves_other_ranks", False):  # Experts also work on others' tokens, which count.
                pending.extend(following for following, _ in node.next_functions)
    with contextlib.ExitStack() as hooks:
        for node in nodes:
            hooks.enter_context(node.register_prehook(_zeros))
        yield


def _zeros(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if each is None else torch.zeros_like(each) for each in gradients)


def _multiply(gradients: list[Tensor], factor: float) -> None:
    if gradients and factor != 1:
        torch._foreach_mul_([each.to_local() if isinstance(each, DTensor) else each for each in gradients], factor)
