"""What `exact=True` does: gradients are summed in the order of their micro-batches, whoever computed them."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.collectives import buckets, take_from, unflatten
from ._assignment import Assignment
from ._layout import Layout


def check(layout: Layout) -> None:
    if layout.partition:
        raise ValueError(
            "`exact=True` cannot work with tensor, pipeline or expert parallelism, whose sums follow the mesh: "
            "use a mesh of `data` alone, or leave `exact` out"
        )
    if layout.fsdp:
        raise ValueError(
            "`exact=True` cannot work with FSDP2, whose sums follow the number of ranks: use DDP, or leave `exact` out"
        )
    if layout.is_lockstep:
        raise ValueError(
            "`exact=True` cannot work with SyncBatchNorm or DDP's `static_graph`, whose sums follow the number of "
            "ranks: do without them, or leave `exact` out"
        )


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """CPU kernels split their sums by thread, and launchers choose the threads by the number of workers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def repeatable_kernels() -> Iterator[None]:
    """Use deterministic kernels. PyTorch raises for an operation that has none, unless the script set `warn_only`."""
    from .. import kernels  # Only a loop on a GPU pays for the import.

    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_benchmarking = torch.backends.cudnn.benchmark
    if not was_deterministic:
        torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        with kernels.deterministic():
            yield
    finally:
        torch.backends.cudnn.benchmark = was_benchmarking
        if not was_deterministic:
            torch.use_deterministic_algorithms(False)


class FirstUpdate:
    """One step's buffers. Each micro-batch starts from the step's initial values, and only the first's changes stay."""

    def __init__(self, layout: Layout, assignment: Assignment) -> None:
        self._layout = layout
        self._source = next(rank for rank, count in enumerate(assignment.turns[0]) if count)
        self._before = [each.clone() for each in self._buffers()]
        self._after = self._before

    def take(self, is_first: bool) -> None:
        if is_first:
            self._after = [each.clone() for each in self._buffers()]
        self._set(self._before)

    def finish(self) -> None:
        self._set(self._after)
        take_from(self._source, self._buffers())

    def _buffers(self) -> list[Tensor]:
        return [self._layout.model.get_buffer(name) for name in self._layout.saved_buffers]

    @torch.no_grad()
    def _set(self, values: list[Tensor]) -> None:
        for buffer, value in zip(self._buffers(), values, strict=True):
            buffer.copy_(value)


class OrderedSum:
    """One step's sum. Each rank owns a slice of it, to which it adds every micro-batch's gradient in turn.

    The collectives only move data, so their algorithms do not matter.
    """

    def __init__(self, parameters: list[Tensor], assignment: Assignment, rank: int) -> None:
        self._rank = rank
        self._size = len(assignment.shares)
        self._buckets = list(buckets(each for each in parameters if each.requires_grad))
        self._frozen = [each for each in parameters if not each.requires_grad]
        self._slices = [
            bucket[0].new_zeros(
                math.ceil(sum(each.numel() for each in bucket) / self._size),
                dtype=torch.promote_types(bucket[0].dtype, torch.float32),
            )
            for bucket in self._buckets
        ]
        self._turns = deque(assignment.turns)
        #: The gradients of this rank's micro-batches in the current turn.
        self._held: list[dict[Tensor, Tensor]] = []
        #: The parameters to which this rank has given a gradient.
        self.used: set[Tensor] = set()

    def take(self) -> None:
        """Take `.grad`, which is that of this rank's next micro-batch or of padding, and clear it."""
        if any(each.grad is not None for each in self._frozen):
            raise RuntimeError(
                "with `exact=True`, a parameter that was frozen when the step's batches began got a gradient: "
                "set `requires_grad` before `step.batches()`"
            )
        self._held.append({each: each.grad for bucket in self._buckets for each in bucket if each.grad is not None})
        self.used.update(self._held[-1])
        for parameter in self._held[-1]:
            parameter.grad = None
        self.end_turns()

    def end_turns(self) -> None:
        """Take part in each coming turn for which this rank has all its gradients."""
        while self._turns and (own := self._turns[0][self._rank]) <= len(self._held):
            self._add(self._turns.popleft(), self._held[:own])
            del self._held[:own]

    @torch.no_grad()
    def _add(self, turn: tuple[int, ...], held: list[dict[Tensor, Tensor]]) -> None:
        for bucket, total in zip(self._buckets, self._slices, strict=True):
            own = bucket[0].new_zeros(len(held), self._size * len(total))
            for flat, gradients in zip(own, held, strict=True):
                for parameter, part in zip(bucket, _parts(flat, bucket), strict=True):
                    if parameter in gradients:
                        part.copy_(gradients.pop(parameter))
            rows = own.view(len(own), self._size, len(total)).transpose(0, 1).flatten(0, 1)
            if self._size > 1:
                sent = rows.contiguous()
                rows = rows.new_empty(sum(turn), len(total))
                dist.all_to_all_single(rows, sent, list(turn), [len(own)] * self._size)
            for gradient in rows:
                total += gradient

    @torch.no_grad()
    def finish(self, factor: float) -> None:
        """Leave the sum, times `factor`, in each `.grad`."""
        for bucket, total in zip(self._buckets, self._slices, strict=True):
            flat = total.mul_(factor).to(bucket[0].dtype)
            if self._size > 1:
                own = flat
                flat = flat.new_empty(self._size * len(flat))
                dist.all_gather_into_tensor(flat, own)
            for parameter, part in zip(bucket, _parts(flat, bucket), strict=True):
                parameter.grad = torch.empty_like(parameter).copy_(part)


def _parts(padded: Tensor, bucket: list[Tensor]) -> Iterator[Tensor]:
    return unflatten(padded[: sum(each.numel() for each in bucket)], bucket)
