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

from ..runtime.parallel.description import Backward
from ..runtime.parallel.loss_scale import drop_unless_finite
from ..runtime.plan import MicroBatch, Plan
from ..runtime.seeding import reseed
from ._gradients import Gradients, muted
from ._guards import CollectiveGuard
from ._layout import Layout
from ._loader import Dealer
from ._timer import Meter
from ._totals import Tally, Verdict, Votes

Count = float | Tensor
LossOf = Callable[[Any, Any], Tensor | tuple[Tensor, Count]]


@dataclass(frozen=True)
class Setting:
    """What the steps of a loop have in common."""

    plan: Plan
    layout: Layout
    gradients: Gradients
    scaler: GradScaler | None
    dealer: Dealer
    meter: Meter
    guard: CollectiveGuard
    vote: Callable[[int], Votes]
    #: Whether a step that is not finite is to leave no gradients.
    skips: bool


class Step:
    """One global batch. `Loop` makes these."""

    def __init__(self, setting: Setting, index: int, count_per_sample: int) -> None:
        deal = setting.dealer.deal(index)
        share = setting.dealer.share(index)
        #: The number of steps before this one.
        self.index = index
        #: The number of whole passes over the data set before this step.
        self.epoch = setting.plan.epoch(index)
        #: The indices in the data set of this rank's samples, in the order of its batches and without padding.
        self.samples = [sample for each in share if not each.is_padding for sample in each.samples]
        #: How many micro-batches each rank computes, without padding.
        self.shares = deal.shares

        self._setting = setting
        self._deal = deal
        self._share = share
        # The step's count is known only at its end. Dividing by a guess until then keeps fp16 gradients in range.
        self._expected_count = len(setting.plan.positions(index)) * count_per_sample
        self._tally = Tally(setting.plan.micro_batches(index), setting.layout.device)
        self._has_begun = False
        self._current: MicroBatch | None = None
        self._owes_backward = False
        self._verdict: Verdict | None = None

    @property
    def loss(self) -> float:
        """The mean loss of the global batch, the same on all ranks. It is 0 if all counts were."""
        return self._outcome("`step.loss` was read").loss

    @property
    def count(self) -> float:
        """The sum of the global batch's counts: its samples, or what `backward` was given."""
        return self._outcome("`step.count` was read").count

    @property
    def is_padding(self) -> bool:
        """Whether the current batch is a repeat that counts for nothing. Run it as any other, but do not log it."""
        return self._current is not None and self._current.is_padding

    def batches(self) -> Iterator[Any]:
        """Yield this rank's micro-batches, which may be none. At their end the gradients are the global mean."""
        setting = self._setting
        if setting.layout.pipeline:
            raise RuntimeError(
                "a pipeline interleaves its micro-batches, so it cannot yield them one by one: "
                "call `step.run(loss_of)`, which works under every strategy"
            )
        self._begin()
        for place, micro_batch in enumerate(self._share):
            is_whole = len(micro_batch.samples) == setting.plan.micro_batch
            with (
                setting.meter.lap(is_first=micro_batch is self._share[0], is_whole=is_whole),
                setting.gradients.accumulating(is_last=micro_batch is self._share[-1]),
            ):
                batch = self._load(micro_batch)
                self._current = micro_batch
                self._owes_backward = True
                setting.guard.place = place
                try:
                    yield batch
                finally:
                    setting.guard.place = None
                self._current = None
                if self._owes_backward:
                    raise RuntimeError(
                        f"a micro-batch of step {self.index} got no `step.backward(loss)`: call it once for each, "
                        "in place of `loss.backward()`, and with `count=0` for one that is not to count"
                    )
            setting.gradients.collect(micro_batch)
        self._end()

    def backward(self, loss: Tensor, count: Count | None = None) -> None:
        """Add the gradient of the current micro-batch, given its mean `loss`.

        `count` is what that is the mean of, such as tokens, and by default the samples. If it is 0, `loss` may be NaN.
        """
        if self._current is None or not self._owes_backward:
            raise RuntimeError(
                "`step.backward` has no micro-batch to apply to: call it once for each batch, inside "
                "`for batch in step.batches()`, with the sum of that batch's losses"
            )
        guard = self._setting.guard
        place = guard.place
        guard.place = None  # DDP's communication hooks run collectives of their own.
        self._weigh(self._current, loss, count)()
        guard.place = place
        self._owes_backward = False

    def run(self, loss_of: LossOf) -> float:
        """Do all micro-batches and return `self.loss`. `loss_of(model, batch)` gives a loss, or it and its count."""
        layout = self._setting.layout
        if layout.pipeline:
            self._begin()
            forwards = [functools.partial(self._forward, loss_of, each) for each in self._share]
            layout.pipeline.run(forwards, self._setting.gradients.accumulating)
            self._end()
        else:
            for batch in self.batches():
                self.backward(*_loss_and_count(loss_of(layout.model, batch)))
        return self.loss

    def _begin(self) -> None:
        if self._has_begun:
            raise RuntimeError(f"the batches of step {self.index} were asked for twice: go through them once")
        self._has_begun = True
        self._setting.gradients.begin(self._deal)
        least = self._setting.layout.least_share(sum(self.shares))
        self._setting.guard.begin(tuple(max(share, least) for share in self.shares))

    def _load(self, micro_batch: MicroBatch) -> Any:
        setting = self._setting
        batch = setting.dealer.next_batch(self.index)
        reseed(setting.plan.seed, "compute", self.index, micro_batch.index, device=setting.layout.device)
        return batch

    def _forward(self, loss_of: LossOf, micro_batch: MicroBatch) -> Backward:
        batch = self._load(micro_batch)
        self._current = micro_batch
        try:
            return self._weigh(micro_batch, *_loss_and_count(loss_of(self._setting.layout.model, batch)))
        finally:
            self._current = None

    def _weigh(self, micro_batch: MicroBatch, loss: Tensor, count: Count | None) -> Backward:
        """Count the loss, and return the backward pass of its part in the step's."""
        setting = self._setting
        division = self._setting.layout.division
        _check_loss(loss)
        count = len(micro_batch.samples) if count is None else _checked_count(count)
        weight = 0 if micro_batch.is_padding else count
        if weight and (division is None or division.reports_loss):
            self._tally.record(micro_batch.index, loss, weight)
        weighted = loss.to(torch.promote_types(loss.dtype, torch.float32)) * (weight / self._expected_count)
        if scaler := setting.layout.loss_scale or setting.scaler:
            weighted = scaler.scale(weighted)

        def backward() -> None:
            with setting.meter.backward(weighted), contextlib.nullcontext() if weight else muted(weighted):
                torch.autograd.backward(weighted)

        return backward

    def _end(self) -> None:
        setting = self._setting
        layout = self._setting.layout
        verdict = self._tally.share(setting.vote(self.index), setting.gradients.settle(), setting.meter.cost)
        setting.meter.end_step()
        setting.gradients.finish(verdict.used, self._expected_count / verdict.count if verdict.count else 1.0)
        if layout.loss_scale:
            layout.loss_scale.unscale_(layout.parameters)
        elif setting.skips and not (setting.scaler and setting.scaler.is_enabled()):
            drop_unless_finite(layout.parameters, layout.device, math.isfinite(verdict.loss))
        reseed(setting.plan.seed, "update", self.index, device=layout.device)
        self._verdict = verdict

    def _outcome(self, occasion: str) -> Verdict:
        if self._verdict is None:
            raise RuntimeError(
                f"{occasion} before the batches of step {self.index} were exhausted: "
                "first run `for batch in step.batches()` to its end, or call `step.run`, on every rank"
            )
        return self._verdict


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
