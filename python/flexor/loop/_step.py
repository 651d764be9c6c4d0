"""One optimizer step, as the script sees it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ..runtime.data import Count, LossOf, MicroBatch, Plan, seed_micro_batch, seed_update
from ..runtime.membership import GroupAbortedError
from ..runtime.parallel.description import Backward
from ..runtime.parallel.loss_scale import drop_unless_finite
from ..runtime.resizable_group import swallowing_errors
from ..runtime.session import Vote
from ._gradients import Gradients, muted
from ._guards import CollectiveGuard
from ._in_place import InPlace
from ._layout import Layout
from ._loader import BatchLoader
from ._timer import MicroBatchTimer
from ._totals import StepResult, StepTotals


@dataclass
class StepContext:
    """What the steps of a loop have in common. A recovery in place replaces the gradients, the loader and the timer."""

    plan: Plan
    layout: Layout
    gradients: Gradients
    scaler: GradScaler | None
    loader: BatchLoader
    timer: MicroBatchTimer
    guard: CollectiveGuard
    #: Gives this rank's vote for when that many steps are finished.
    vote: Callable[[int], Vote]
    #: Whether a step that is not finite is to leave no gradients.
    skips: bool
    in_place: InPlace | None


class Step:
    """One global batch. `Loop` makes these."""

    def __init__(self, context: StepContext, index: int, count_per_sample: int) -> None:
        #: The number of steps before this one.
        self.index = index
        #: The number of whole passes over the data set before this step.
        self.epoch = context.plan.epoch(index)
        #: How often the batches have begun again, after a fault in a resizable job.
        self.retries = 0

        self._context = context
        self._assign()
        # The step's count is known only at its end. Dividing by a guess until then keeps fp16 gradients in range.
        self._expected_count = len(context.plan.positions(index)) * count_per_sample
        self._has_begun = False
        self._current: MicroBatch | None = None
        self._needs_backward = False
        self._result: StepResult | None = None

    @property
    def loss(self) -> float:
        """The mean loss of the global batch, the same on all ranks. It is 0 if all counts were."""
        return self._result_for("`step.loss` was read").loss

    @property
    def count(self) -> float:
        """The sum of the global batch's counts: its samples, or what `backward` was given."""
        return self._result_for("`step.count` was read").count

    @property
    def is_padding(self) -> bool:
        """Whether the current batch is a repeat that counts for nothing. Run it as any other, but do not log it."""
        return self._current is not None and self._current.is_padding

    def batches(self) -> Iterator[Any]:
        """Yield this rank's micro-batches, which may be none. At their end the gradients are the global mean.

        After a fault in a resizable job it begins again, with this rank's new share, and `retries` rises.
        """
        context = self._context
        if context.layout.pipeline:
            raise RuntimeError(
                "a pipeline interleaves its micro-batches, so it cannot yield them one by one: "
                "call `step.run(loss_of)`, which works under every strategy"
            )
        self._claim()
        if context.in_place is None:
            yield from self._attempt()
            self._result = self._end()
        else:
            yield from self._attempt_until_committed(context.in_place)

    def backward(self, loss: Tensor, count: Count | None = None) -> None:
        """Add the gradient of the current micro-batch, given its mean `loss`.

        `count` is how many items the loss is the mean of, such as tokens. The default is the number of samples. If it
        is 0, `loss` may be NaN.
        """
        if self._current is None or not self._needs_backward:
            raise RuntimeError(
                "`step.backward` has no micro-batch to apply to: call it once for each batch, inside "
                "`for batch in step.batches()`, with the sum of that batch's losses"
            )
        guard = self._context.guard
        position = guard.position
        guard.position = None  # DDP's communication hooks run collectives of their own.
        self._weigh(self._current, loss, count)()
        guard.position = position
        self._needs_backward = False

    def run(self, loss_of: LossOf) -> float:
        """Do all micro-batches and return `self.loss`. `loss_of(model, batch)` gives a loss, or it and its count."""
        layout = self._context.layout
        if layout.pipeline:
            self._claim()
            self._begin()
            forwards = [functools.partial(self._forward, loss_of, each) for each in self._share]
            layout.pipeline.run(forwards, self._context.gradients.accumulating)
            self._result = self._end()
        else:
            for batch in self.batches():
                self.backward(*_loss_and_count(loss_of(layout.model, batch)))
        return self.loss

    def _attempt_until_committed(self, in_place: InPlace) -> Iterator[Any]:
        in_place.begin_batches()
        while True:
            result = None
            has_yielded = False
            try:
                in_place.check()
                has_yielded = True
                yield from self._attempt()
                result = self._end()
                in_place.commit()
                break
            except GroupAbortedError:
                pass
            if in_place.recover_batches(is_prepared=result is not None):
                break
            self.retries += has_yielded
            self._assign()
        self._result = result

    def _attempt(self) -> Iterator[Any]:
        context = self._context
        self._begin()
        for position, micro_batch in enumerate(self._share):
            is_whole = len(micro_batch.samples) == context.plan.micro_batch
            with (
                context.timer.micro_batch(is_first=micro_batch is self._share[0], is_whole=is_whole),
                context.gradients.accumulating(is_last=micro_batch is self._share[-1]),
            ):
                batch = self._load(micro_batch)
                self._current = micro_batch
                self._needs_backward = True
                context.guard.position = position
                try:
                    # The script's code cannot be interrupted, so it finishes a micro-batch that is in vain.
                    with swallowing_errors() if context.in_place else contextlib.nullcontext():
                        yield batch
                finally:
                    context.guard.position = None
                self._current = None
                if context.in_place:
                    context.in_place.check()
                if self._needs_backward:
                    raise RuntimeError(
                        f"a micro-batch of step {self.index} got no `step.backward(loss)`: call it once for each, "
                        "in place of `loss.backward()`, and with `count=0` for one that is not to count"
                    )
            context.gradients.collect(micro_batch)

    def _assign(self) -> None:
        context = self._context
        self._assignment = context.loader.assignment(self.index)
        self._share = context.loader.share(self.index)
        self._asks_to_stop = False
        self._totals = StepTotals(context.plan.micro_batches(self.index), context.layout.device)
        #: The indices in the data set of this rank's samples, in the order of its batches and without padding.
        self.samples = [sample for each in self._share if not each.is_padding for sample in each.samples]
        #: How many micro-batches each rank computes, without padding.
        self.shares = self._assignment.shares

    def _claim(self) -> None:
        if self._has_begun:
            raise RuntimeError(f"the batches of step {self.index} were asked for twice: go through them once")
        self._has_begun = True

    def _begin(self) -> None:
        self._context.gradients.begin(self._assignment)
        minimum = self._context.layout.min_share(sum(self.shares))
        self._context.guard.begin(tuple(max(share, minimum) for share in self.shares))

    def _load(self, micro_batch: MicroBatch) -> Any:
        context = self._context
        batch = context.loader.next_batch(self.index)
        seed_micro_batch(context.plan.seed, micro_batch, context.layout.device)
        return batch

    def _forward(self, loss_of: LossOf, micro_batch: MicroBatch) -> Backward:
        batch = self._load(micro_batch)
        self._current = micro_batch
        try:
            return self._weigh(micro_batch, *_loss_and_count(loss_of(self._context.layout.model, batch)))
        finally:
            self._current = None

    def _weigh(self, micro_batch: MicroBatch, loss: Tensor, count: Count | None) -> Backward:
        """Record the loss, and return a function that runs its backward pass, weighted by its share of the step."""
        context = self._context
        partition = self._context.layout.partition
        _check_loss(loss)
        count = len(micro_batch.samples) if count is None else _checked_count(count)
        weight = 0 if micro_batch.is_padding else count
        if weight and (partition is None or partition.reports_loss):
            self._totals.record(micro_batch.index, loss, weight)
        weighted = loss.to(torch.promote_types(loss.dtype, torch.float32)) * (weight / self._expected_count)
        if scaler := context.layout.loss_scale or context.scaler:
            weighted = scaler.scale(weighted)

        def backward() -> None:
            with context.timer.backward(weighted), contextlib.nullcontext() if weight else muted(weighted):
                torch.autograd.backward(weighted)

        return backward

    def _end(self) -> StepResult:
        context = self._context
        layout = self._context.layout
        vote = context.vote(self.index + 1)
        used = context.gradients.settle()
        result = self._totals.reduce(vote, not context.timer.allows_balancing, used, context.timer.cost)
        context.timer.end_step()
        context.gradients.finish(result.used, self._expected_count / result.count if result.count else 1.0)
        if layout.loss_scale:
            layout.loss_scale.unscale_(layout.parameters)
        elif context.skips and not (context.scaler and context.scaler.is_enabled()):
            drop_unless_finite(layout.parameters, layout.device, math.isfinite(result.loss))
        seed_update(context.plan.seed, self.index, layout.device)
        return result

    def _result_for(self, occasion: str) -> StepResult:
        """The result, or an error which says that `occasion` came too early."""
        if self._result is None:
            raise RuntimeError(
                f"{occasion} before the batches of step {self.index} were exhausted: "
                "first run `for batch in step.batches()` to its end, or call `step.run`, on every rank"
            )
        return self._result


def _loss_and_count(result: Tensor | tuple[Tensor, Count]) -> tuple[Tensor, Count | None]:
    return result if isinstance(result, tuple) else (result, None)


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"`loss` is a {type(loss).__name__}, and must be a tensor: the micro-batch's mean loss")
    if loss.numel() != 1:
        raise ValueError(f"`loss` has shape {list(loss.shape)}, and must be one number: pass its mean")
    if not loss.requires_grad:
        raise ValueError("`loss` has no gradient: compute it from the model, outside `torch.no_grad`")


def _checked_count(count: Count) -> float:
    if isinstance(count, Tensor) and count.numel() != 1:
        raise ValueError(f"`count` has shape {list(count.shape)}, and must be one number: pass its sum")
    if not 0 <= (value := float(count)) < math.inf:
        raise ValueError(f"`count` is {value}, and must be finite and at least 0")
    return value
