"""Resumes a Trainer, and between its steps takes snapshots and pauses."""

import dataclasses
import os
import time
import warnings
from typing import Any, NamedTuple

import torch
from transformers import Trainer

from .._agent import Line
from ..checkpoint import Checkpointer, values
from ..loop import _collectives as collectives
from ..loop._cadence import Cadence
from . import _record
from ._batches import Shares, plan_for


class _Totals(NamedTuple):
    """Sums over the ranks, but for the loss, which is their mean."""

    pause: float
    skip_snapshot: float
    not_finite: float
    unlogged_loss: float
    unlogged_flos: float


class Progress:
    """One call of `train`. All but `add_loss` and `close` is collective."""

    def __init__(self, trainer: Trainer, store: Checkpointer, cadence: Cadence, global_batch: int | None) -> None:
        args = trainer.args
        self._trainer, self._store, self._cadence = trainer, store, cadence
        self._per_worker = args.per_device_train_batch_size * args.gradient_accumulation_steps
        plan = plan_for(trainer, self._default_global_batch() if global_batch is None else global_batch)
        self.shares = Shares(plan, args.process_index, args.world_size)
        #: What `resume` found.
        self.record: _record.Record | None = None
        self._line: Line | None = None
        self._first_step = 0
        self._step_loss = torch.zeros((), device=args.device)
        self._was_finite = True

    @property
    def is_over(self) -> bool:
        """Whether training had ended before a restart. A callback's stop holds for the job in which it came."""
        state = self._trainer.state
        stopped_in = self.record and self.record["stopped_in"]
        return state.global_step >= state.max_steps or bool(stopped_in and stopped_in == _job())

    def resume(self) -> None:
        state = self._state(None)
        if (step := self._store.load(state)) is not None:
            self.record = record = state["trainer"]
            self._check_continues(record["plan"])
            _record.restore(self._trainer, record)
            self._first_step, self.shares.position = step, record["position"]
        self._line = Line(self._first_step, self._trainer.state.max_steps)

    def add_loss(self, loss: torch.Tensor) -> None:
        self._step_loss += loss.sum()

    def before_step(self) -> None:
        """By now the last step's logging, evaluation and end of epoch are done, so a restart skips none of them."""
        if self._line is None or (step := self._trainer.state.global_step) == self._first_step:
            return
        is_due = self._cadence.is_due(step, time.monotonic(), self._store.is_busy)
        totals = self._add_up(self._line.wants_pause(), not is_due)
        if totals.pause or not totals.skip_snapshot:
            self._snapshot(totals)
        if totals.pause:
            self._store.flush()
            self._line.pause()

    def finish(self) -> None:
        state, totals = self._trainer.state, self._add_up()
        self._snapshot(totals, persist=True, stopped_in=_job() if state.global_step < state.max_steps else None)
        self._store.wait()
        self._trainer._tr_loss.fill_(totals.unlogged_loss)  # Or `train_loss` would end with this rank's alone.

    def close(self) -> None:
        if self._line is not None:
            self._line.close()

    def _default_global_batch(self) -> int:
        """What the Trainer would use at the size at which training began."""
        if (found := self._store.peek()) and (saved := found.contents.values.get("batch")):
            batch = values.decode(saved)
            if batch["per_worker"] == self._per_worker:
                return int(batch["global"])
        return self._per_worker * int(self._trainer.args.world_size)

    def _add_up(self, pause: bool = False, skip_snapshot: bool = False) -> _Totals:
        trainer = self._trainer
        loss, is_finite = float(trainer._tr_loss) / trainer.args.world_size, bool(self._step_loss.isfinite())
        mine = _Totals(pause, skip_snapshot, not is_finite, loss, trainer.current_flos)
        collectives.add_up([row := torch.tensor(mine, dtype=torch.float32, device=trainer.args.device)])
        totals = _Totals(*row.tolist())
        self._step_loss.zero_()
        if totals.not_finite and self._was_finite and trainer.is_world_process_zero():
            step = trainer.state.global_step
            warnings.warn(f"Step {step} has a loss that is not finite: nothing is saved until one is.", stacklevel=1)
        self._was_finite = not totals.not_finite
        return totals

    def _snapshot(self, totals: _Totals, persist: bool = False, stopped_in: str | None = None) -> None:
        if totals.not_finite:
            return
        trainer, began = self._trainer, time.monotonic()
        record = _record.take(trainer, totals.unlogged_loss, totals.unlogged_flos)
        record.update(plan=dataclasses.asdict(self.shares.plan), position=self.shares.position, stopped_in=stopped_in)
        self._store.save(trainer.state.global_step, self._state(record), persist=persist)
        self._cadence.record(began, time.monotonic())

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


def _job() -> str | None:
    """Every run of `flexor local` has the same UID, and a folder of its own with a random name."""
    uid = os.environ.get("FLEXOR_JOB_UID")
    return os.path.basename(os.environ.get("FLEXOR_CREDENTIALS_DIR", "")) if uid == "local" else uid
