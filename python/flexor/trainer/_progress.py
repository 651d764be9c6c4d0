"""What a Trainer saves in a snapshot, how it puts that back, and what it does between two steps."""

import dataclasses
import functools
import logging
import os
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Trainer

from ..checkpoint import values
from ..runtime import collectives
from ..runtime.agent import round_layout
from ..runtime.session import Conventions, Session, State, Vote
from . import _record
from ._batches import Shares, plan_for
from ._callback_state import CallbackState

CONVENTIONS = Conventions(
    key="trainer",
    first_step_number=1,
    new_path_advice="give `make_elastic` a new `checkpoint` path",
    divergence_advice="Lower the learning rate, or check that step's samples",
    average_advice="make it a frozen submodule of the model, as in `model.average = copy.requires_grad_(False)`",
)
#: Steps keep their samples with another size of micro-batch.
_MAY_CHANGE = ("micro_batch",)
#: The attribute of a Trainer that holds its `_Carryover`.
_CARRYOVER = "_flexor_carryover"

_log = logging.getLogger("flexor")


class Progress:
    """Drives the session of one call of `train`. All methods but `add_loss` are collective."""

    def __init__(self, trainer: Trainer, session: Session, global_batch: int | None) -> None:
        args = trainer.args
        self._trainer = trainer
        self._session = session
        self._earlier: _Carryover | None = vars(trainer)[_CARRYOVER] if session.run.continued else None
        self._per_worker = args.per_device_train_batch_size * args.gradient_accumulation_steps
        plan = plan_for(trainer, self._default_global_batch() if global_batch is None else global_batch)
        self.shares = Shares(plan, args.process_index, args.world_size)
        #: What `resume` found.
        self.record: _record.Record | None = None
        #: Whether the loss divides by `num_items_in_batch`, once a micro-batch has shown that.
        self.uses_count: bool | None = None
        #: Whether training had ended before a restart. A callback's stop holds for the rest of its job.
        self.is_over = False
        self._callbacks = CallbackState(trainer)
        self._first_step = 0
        self._step_loss = torch.zeros((), device=args.device)

    @property
    def is_stopped(self) -> bool:
        """Whether training is short of its limit."""
        return self._trainer.state.global_step < self._trainer.state.max_steps

    def resume(self) -> None:
        """Go on from the latest checkpoint, else from this Trainer's last call of `train`, and begin the session."""
        session = self._session
        state = self._state(None)
        if session.resume(state, self.shares.plan, _MAY_CHANGE):
            record = state[CONVENTIONS.key]
            self._restore(record)
            self.uses_count = record.get("uses_count")
            if counters := self._saved_value("counters"):
                self._callbacks.resume(counters)
        elif self._earlier:  # `uses_count` is found out again, since the script may have changed the loss.
            session.check_plan(self.shares.plan, self._earlier.record["plan"], _MAY_CHANGE)
            self._restore(self._earlier.record)
            state["scheduler"].load_state_dict(self._earlier.scheduler)
            for group, rate in zip(state["optimizer"].param_groups, self._earlier.rates, strict=False):
                group["lr"] = rate
        if self.record is not None:
            self.is_over = not self.is_stopped or session.is_stopped()
        session.begin(self._trainer.state.max_steps, state["model"], state["optimizer"], lambda: state["model"])

    def add_loss(self, loss: torch.Tensor) -> None:
        self._step_loss += loss.sum()

    def before_step(self) -> None:
        """By now the last step's logging, evaluation and end of epoch are done, so a restart skips none of them."""
        self._begin_tracking()
        if (step := self._trainer.state.global_step) == self._first_step:
            return
        totals = self._commit(self._session.vote(step))
        vote = Vote(pause=bool(totals.pause), skip_snapshot=bool(totals.skip_snapshot))
        self._session.between_steps(vote, functools.partial(self._capture, totals))

    def finish(self) -> None:
        trainer = self._trainer
        self._begin_tracking()
        totals = self._commit(Vote(pause=False, skip_snapshot=False))
        self._session.finish(functools.partial(self._capture, totals), self._model.parameters(), self.is_stopped)
        state = self._state(None)
        rates = [group["lr"] for group in state["optimizer"].param_groups]
        vars(trainer)[_CARRYOVER] = _Carryover(self._take_record(totals), state["scheduler"].state_dict(), rates)
        trainer._tr_loss.fill_(totals.unlogged_loss)  # Otherwise `train_loss` would end with this rank's alone.

    @property
    def _model(self) -> nn.Module:
        assert self._trainer.model is not None
        return self._trainer.model

    def _restore(self, record: _record.Record) -> None:
        _record.restore(self._trainer, record)
        self.record = record
        self.shares.position = record["position"]
        self._first_step = self._trainer.state.global_step

    def _begin_tracking(self) -> None:
        """Only the first call acts. It comes after the callbacks have set up themselves and the model."""
        self._callbacks.begin()
        self._session.track_attributes(self._model)

    def _default_global_batch(self) -> int:
        """What the Trainer would use at the job's full size when training began."""
        if (batch := self._saved_value("batch")) and batch["per_worker"] == self._per_worker:
            return int(batch["global"])
        if self._earlier:
            return int(self._earlier.record["plan"]["global_batch"])
        args = self._trainer.args
        workers = max(_max_workers(), args.world_size)
        if workers != args.world_size and args.process_index == 0:
            _log.warning("flexor: the global batch is %d, as for all %d workers", self._per_worker * workers, workers)
        return int(self._per_worker * workers)

    def _saved_value(self, key: str) -> Any:
        """A plain value in the session's checkpoint, or None."""
        checkpoint = self._session.checkpoint
        return values.decode(checkpoint.contents.values.get(key)) if checkpoint else None

    def _commit(self, vote: Vote) -> "_Totals":
        """Add up the ranks' votes and losses, and commit the latest step unless that is done."""
        trainer = self._trainer
        size = trainer.args.world_size
        mine = _Totals(
            pause=vote.pause,
            skip_snapshot=vote.skip_snapshot,
            step_loss=float(self._step_loss) / size,
            unlogged_loss=float(trainer._tr_loss) / size,
            unlogged_flos=trainer.current_flos,
        )
        row = torch.tensor(mine, dtype=torch.float32, device=trainer.args.device)
        collectives.add_up([row])
        totals = _Totals(*row.tolist())
        self._step_loss.zero_()
        if (step := trainer.state.global_step) > self._session.finished_steps:
            self._session.commit(step, totals.step_loss, self._model.parameters())
        return totals

    def _capture(self, totals: "_Totals", run_record: dict[str, Any]) -> State:
        state = self._state(self._take_record(totals) | run_record)
        counters = self._callbacks.to_json()
        if self._trainer.args.process_index == 0:  # All ranks load the first rank's, at any size.
            state["counters"] = counters
        return state

    def _take_record(self, totals: "_Totals") -> _record.Record:
        return {
            **_record.take(self._trainer, totals.unlogged_loss, totals.unlogged_flos),
            "plan": dataclasses.asdict(self.shares.plan),
            "position": self.shares.position,
            "uses_count": self.uses_count,
        }

    def _state(self, record: _record.Record | None) -> State:
        trainer = self._trainer
        state = {
            "model": trainer.model,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "batch": {"global": self.shares.plan.global_batch, "per_worker": self._per_worker},
        }
        return {key: item for key, item in state.items() if item is not None} | {CONVENTIONS.key: record}


class _Totals(NamedTuple):
    """Sums over the ranks. The losses are means."""

    pause: float
    skip_snapshot: float
    step_loss: float
    unlogged_loss: float
    unlogged_flos: float


class _Carryover(NamedTuple):
    """What a Trainer forgets between two calls of `train`. It keeps its model, its optimizer and its scaler."""

    record: _record.Record
    scheduler: dict[str, Any]
    rates: list[Any]


def _max_workers() -> int:
    """How many workers the job asks for, however many have come to this round."""
    sizes = round_layout().get("sizes", {"pools": [], "unit": 1})
    pods: list[int] = []
    for pool in sizes["pools"]:
        known = pool["processes"] or [int(os.environ.get("LOCAL_WORLD_SIZE", 1))]
        pods += (known + known[:1] * pool["maximum"])[: pool["maximum"]]
    return sum(pods[: len(pods) - len(pods) % sizes["unit"]])
