"""Resumes a Trainer, and between its steps takes snapshots and pauses."""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import Trainer

from ..checkpoint import Checkpointer, values
from ..runtime import collectives
from ..runtime.agent import LoopChannel, round_layout
from ..runtime.attributes.saved import Attributes
from ..runtime.cadence import Cadence
from ..runtime.divergence import Divergence
from ..runtime.runs.run import Run
from ..runtime.signals import Signal, poll
from ..runtime.weight_averages import AverageGuard
from . import _record
from ._batches import Shares, plan_for
from ._callback_state import Counters

_log = logging.getLogger("flexor")
_CURE_OF_AVERAGE = "make it a frozen submodule of the model, as in `model.average = copy.requires_grad_(False)`"


class _Totals(NamedTuple):
    """Sums over the ranks, but for the losses, which are their means."""

    pause: float
    skip_snapshot: float
    step_loss: float
    unlogged_loss: float
    unlogged_flos: float


class _Ending(NamedTuple):
    """What a Trainer forgets between two calls of `train`. It keeps its model, its optimizer and its scaler."""

    record: _record.Record
    scheduler: dict[str, Any]
    rates: list[Any]


class Progress:
    """One call of `train`. All but `add_loss` and `close` is collective."""

    def __init__(
        self,
        trainer: Trainer,
        run: Run,
        store: Checkpointer,
        may_load: bool,
        cadence: Cadence,
        global_batch: int | None,
    ) -> None:
        args = trainer.args
        self._trainer = trainer
        self._store = store
        self._cadence = cadence
        self._run = run
        self._may_load = may_load
        self._earlier: _Ending | None = vars(trainer)["_flexor_ending"] if run.is_continuation else None
        self._per_worker = args.per_device_train_batch_size * args.gradient_accumulation_steps
        plan = plan_for(trainer, self._default_global_batch() if global_batch is None else global_batch)
        self.shares = Shares(plan, args.process_index, args.world_size)
        #: What `resume` found.
        self.record: _record.Record | None = None
        #: Whether the loss divides by `num_items_in_batch`, once a micro-batch has shown that.
        self.uses_count: bool | None = None
        self._line: LoopChannel | None = None
        self._averages: AverageGuard | None = None
        self._counters = Counters(trainer)
        self._attributes = Attributes()
        self._first_step = 0
        self._step_loss = torch.zeros((), device=args.device)
        self._divergence = Divergence("Lower the learning rate, or check that step's samples")
        #: Whether training had ended before a restart. A callback's stop holds for the job in which it came.
        self.is_over = False

    @property
    def is_stopped(self) -> bool:
        """Whether training is short of its limit."""
        return self._trainer.state.global_step < self._trainer.state.max_steps

    def resume(self) -> None:
        state = self._state(None)
        if self._may_load and (step := self._store.load(state)) is not None:
            self._restore(state["trainer"])
            self._run.resume(state["trainer"], step)
            self._resume_attributes(step)
        elif self._earlier:
            self._restore(self._earlier.record)
            state["scheduler"].load_state_dict(self._earlier.scheduler)
            for group, rate in zip(state["optimizer"].param_groups, self._earlier.rates, strict=False):
                group["lr"] = rate
        if self.record is not None:
            self.is_over = not self.is_stopped or bool(poll(Signal.STOP.when(self._run.was_stopped)))
        self._line = LoopChannel(self._first_step, self._trainer.state.max_steps)
        self._averages = AverageGuard(state["model"], state["optimizer"], lambda: state["model"], _CURE_OF_AVERAGE)

    def add_loss(self, loss: torch.Tensor) -> None:
        self._step_loss += loss.sum()

    def before_step(self) -> None:
        """By now the last step's logging, evaluation and end of epoch are done, so a restart skips none of them."""
        self._begin()
        if self._line is None or (step := self._trainer.state.global_step) == self._first_step:
            return
        is_due = self._cadence.is_due(step, time.monotonic(), self._store.is_busy)
        totals = self._add_up(self._line.wants_pause(), not is_due)
        if (totals.pause or not totals.skip_snapshot) and not self._divergence.is_suspected:
            self._snapshot(totals)
        if totals.pause:
            self._store.flush()
            self._line.pause()

    def finish(self) -> None:
        totals = self._add_up()
        self._divergence.check_result(self._trainer.state.global_step, self._parameters())
        record = self._snapshot(totals, is_final=True)
        state = self._state(record)
        rates = [group["lr"] for group in state["optimizer"].param_groups]
        vars(self._trainer)["_flexor_ending"] = _Ending(record, state["scheduler"].state_dict(), rates)
        self._store.wait(timeout=math.inf)  # The pods may hold the only copy.
        self._trainer._tr_loss.fill_(totals.unlogged_loss)  # Or `train_loss` would end with this rank's alone.

    def close(self) -> None:
        if self._line is not None:
            self._line.close()

    def _restore(self, record: _record.Record) -> None:
        self._check_continues(record["plan"])
        _record.restore(self._trainer, record)
        self.record = record
        self.shares.position = record["position"]
        self._first_step = self._trainer.state.global_step
        if not self._earlier or record is not self._earlier.record:  # The script may have changed the loss between.
            self.uses_count = record.get("uses_count")

    def _resume_attributes(self, step: int) -> None:
        found = self._run.found_at(self._store, step)
        if found and (saved := found.contents.values.get("counters")):
            self._counters.resume(values.decode(saved))
        self._attributes.load(self._store, found)

    def _begin(self) -> None:
        """It acts once, after the callbacks have set themselves and the model up."""
        assert self._trainer.model is not None
        self._counters.begin()
        self._attributes.begin(self._trainer.model)

    def _default_global_batch(self) -> int:
        """What the Trainer would use at the job's full size when training began."""
        if self._may_load and (found := self._run.found) and (saved := found.contents.values.get("batch")):
            batch = values.decode(saved)
            if batch["per_worker"] == self._per_worker:
                return int(batch["global"])
        if self._earlier:
            return int(self._earlier.record["plan"]["global_batch"])
        args = self._trainer.args
        workers = max(_most_workers(), args.world_size)
        if workers != args.world_size and args.process_index == 0:
            _log.warning("flexor: the global batch is %d, as for all %d workers", self._per_worker * workers, workers)
        return int(self._per_worker * workers)

    def _add_up(self, pause: bool = False, skip_snapshot: bool = False) -> _Totals:
        trainer = self._trainer
        size = trainer.args.world_size
        step = trainer.state.global_step
        losses = float(self._step_loss) / size, float(trainer._tr_loss) / size
        mine = _Totals(pause, skip_snapshot, *losses, trainer.current_flos)
        collectives.add_up([row := torch.tensor(mine, dtype=torch.float32, device=trainer.args.device)])
        totals = _Totals(*row.tolist())
        self._step_loss.zero_()
        if step > self._run.finished_steps:
            self._divergence.observe(step, math.isfinite(totals.step_loss), self._parameters())
            self._run.advance(step, totals.step_loss)
            self._attributes.end_step()
            if self._averages:
                self._averages.observe()
        return totals

    def _parameters(self) -> Iterator[torch.Tensor]:
        assert self._trainer.model is not None
        return self._trainer.model.parameters()

    def _snapshot(self, totals: _Totals, is_final: bool = False) -> _record.Record:
        trainer = self._trainer
        began = time.monotonic()
        record = _record.take(trainer, totals.unlogged_loss, totals.unlogged_flos)
        record.update(
            plan=dataclasses.asdict(self.shares.plan), position=self.shares.position, uses_count=self.uses_count
        )
        record.update(self._run.record(is_final, is_stopped=is_final and self.is_stopped))
        self._begin()
        state = self._state(record) | self._attributes.entry()
        counters = self._counters.text()
        if trainer.args.process_index == 0:  # The first rank's stand for all, at any size.
            state["counters"] = counters
        self._store.save(trainer.state.global_step, state, persist=is_final)
        self._cadence.record(began, time.monotonic())
        return record

    def _state(self, record: _record.Record | None) -> dict[str, Any]:
        trainer = self._trainer
        state = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "batch": {"global": self.shares.plan.global_batch, "per_worker": self._per_worker},
            "trainer": record,
        }
        return {key: item for key, item in state.items() if item is not None or key == "trainer"}

    def _check_continues(self, saved: dict[str, Any]) -> None:
        """The size of a micro-batch is free to change: steps keep their samples."""
        plan = dataclasses.asdict(self.shares.plan)
        changed = [name for name in plan if name != "micro_batch" and saved[name] != plan[name]]
        if changed:
            changes = "; ".join(f"{name} was {saved[name]} and is now {plan[name]}" for name in changed)
            raise ValueError(
                f"the checkpoint at {self._store.path} is of another training run: {changes}. "
                "Restore these values to continue it, or give `make_elastic` a new `checkpoint` path"
            )


def _most_workers() -> int:
    """How many the job asks for, however many have come to this round."""
    sizes = round_layout().get("sizes", {"pools": [], "unit": 1})
    pods: list[int] = []
    for pool in sizes["pools"]:
        known = pool["processes"] or [int(os.environ.get("LOCAL_WORLD_SIZE", 1))]
        pods += (known + known[:1] * pool["most"])[: pool["most"]]
    return sum(pods[: len(pods) - len(pods) % sizes["unit"]])
