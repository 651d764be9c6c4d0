"""Runs a step's micro-batches through the stages, on the 1F1B schedule (one forward pass, one backward pass).

It does not use `torch.distributed.pipelining`, whose stages have buffers of fixed shapes and compute the loss from an
output and a target. Here micro-batches differ in size and length, and the script computes the loss. Only the order of
the passes is the same.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..checkpoint.boxes import local
from ..runtime.parallel.description import Accumulating, Backward, Forward
from ._link import Activations, run_and_wait
from ._stage import Stage


class Pipeline:
    """This rank's stage, with the methods that Loop calls."""

    def __init__(self, stage: Stage, model: nn.Module) -> None:
        self._stage = stage
        self._shared = [(model.get_parameter(name), stages) for name, stages in stage.shared.items()]

    def run(self, forwards: Sequence[Forward], accumulating: Accumulating) -> None:
        stage = self._stage
        micro_batches = [_MicroBatch(self._stage, forward) for forward in forwards]
        sends: list[dist.P2POp] = []
        unfinished = []
        was_forward = True
        for is_forward, index in order(len(micro_batches), later_stages=stage.count - 1 - stage.index):
            # When the direction changes, two neighbours send to each other. NCCL would deadlock unless each puts its
            # send and its receive in one batch.
            if sends and is_forward == was_forward:
                unfinished += dist.batch_isend_irecv(sends)
                sends = []
            micro_batch = micro_batches[index]
            was_forward = is_forward
            run_and_wait(sends + (micro_batch.input_receives() if is_forward else micro_batch.gradient_receives()))
            if is_forward:
                sends = micro_batch.forward()
            else:
                with accumulating(micro_batch is micro_batches[-1]):
                    sends = micro_batch.backward()
        run_and_wait(sends)
        for work in unfinished:
            work.wait()
        stage.link.flush()

    @torch.no_grad()
    def add_up_shared(self) -> None:
        """Sum the gradients of parameters that are on several stages.

        Each stage adds them in the same order, so that the copies stay bitwise equal.
        """
        link = self._stage.link
        here = self._stage.index
        for parameter, stages in self._shared:
            if parameter.grad is None or not (own := local(parameter.grad)).numel():
                continue
            parts = {stage: own if stage == here else link.buffer_like(own) for stage in stages}
            others = [stage for stage in stages if stage != here]
            run_and_wait([op for it in others for op in (*link.sends([own], it), *link.receives([parts[it]], it))])
            own.copy_(functools.reduce(torch.add, (part.to(own.device) for part in parts.values())))


def order(micro_batches: int, later_stages: int) -> Iterator[tuple[bool, int]]:
    """Yield `(is_forward, micro_batch)` for each pass. A stage runs one forward pass ahead for each later stage."""
    for turn in range(micro_batches + later_stages):
        if turn < micro_batches:
            yield True, turn
        if turn >= later_stages:
            yield False, turn - later_stages


class _MicroBatch:
    """One micro-batch on this stage. Run a pass after its receives have completed. It returns its sends."""

    def __init__(self, stage: Stage, forward: Forward) -> None:
        self._stage = stage
        self._link = stage.link
        self._forward = forward
        self._arrived: Activations | None = None
        self._result: Activations | Backward | None = None
        self._gradients: list[Tensor] = []

    def input_receives(self) -> list[dist.P2POp]:
        if self._stage.index == 0:
            return []
        self._arrived = self._link.receive_header()
        return self._link.receives(self._arrived.tensors, self._stage.index - 1)

    def forward(self) -> list[dist.P2POp]:
        for tensor in self._arrived.tensors if self._arrived else ():
            tensor.requires_grad_()
        self._result = self._stage.run(self._forward, self._arrived)
        if not isinstance(self._result, Activations):
            return []
        self._link.send_header(self._result)
        return self._link.sends(self._result.tensors, self._stage.index + 1)

    def gradient_receives(self) -> list[dist.P2POp]:
        if isinstance(self._result, Activations):
            self._gradients = [self._link.buffer_like(each) for each in self._result.tensors]
        return self._link.receives(self._gradients, self._stage.index + 1)

    def backward(self) -> list[dist.P2POp]:
        if isinstance(self._result, Activations):
            pairs = zip(self._result.tensors, self._gradients, strict=True)
            if trained := {tensor: gradient.to(tensor.device) for tensor, gradient in pairs if tensor.requires_grad}:
                torch.autograd.backward([*trained], [*trained.values()])
        elif self._result:
            self._result()
        inputs = self._arrived.tensors if self._arrived else []
        self._arrived = None
        self._result = None
        self._gradients = []
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in inputs]
        return self._link.sends(gradients, self._stage.index - 1)
