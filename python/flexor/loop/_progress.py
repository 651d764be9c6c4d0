"""How far a loop has come, and the snapshots that carry that over a restart."""

import dataclasses
import math
import os
import time
import warnings
from typing import Any

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ..checkpoint import Checkpointer
from . import _collectives as collectives
from ._cadence import Cadence
from ._layout import Layout
from ._plan import Plan
from ._tally import Verdict

OWN_KEYS = ("model", "optimizer", "loop")


class Progress:
    """`resume`, `snapshot`, `flush` and `finish` are collective. Without a path they do nothing."""

    def __init__(
        self,
        layout: Layout,
        optimizer: Optimizer,
        scaler: GradScaler | None,
        extras: dict[str, Any],
        plan: Plan,
        cadence: Cadence,
    ) -> None:
        if not isinstance(extras, dict):
            raise TypeError(
                f'`state` is a {type(extras).__name__}, and must be a dict, as in {{"scheduler": scheduler}}'
            )
        if taken := [key for key in OWN_KEYS if key in extras]:
            raise ValueError(f"`state` has the key {taken[0]!r}, under which Loop saves its own: rename or remove it")
        self._layout, self._optimizer, self._scaler, self._extras = layout, optimizer, scaler, extras
        self._plan, self._cadence = plan, cadence
        self._store: Checkpointer | None = None
        self._is_finite = True
        self.finished_steps = 0
        #: The latest step's ratio, as a guess at the next one's.
        self.count_per_sample = 1

    def resume(self, path: str | os.PathLike[str], exact: bool) -> bool:
        """Open the checkpoints at `path`, and load the latest if there is one."""
        store, state = Checkpointer(path, will_save=True), self._state()
        step = store.load(state)
        if step is not None:
            _check_continues(self._plan, state["loop"]["plan"], exact, path)
            self._extras.update({key: state[key] for key in self._extras})
            self.finished_steps, self.count_per_sample = step, state["loop"]["count_per_sample"]
            if self._layout.loss_scale:
                self._layout.loss_scale.load_state_dict(state["loop"].get("loss_scale", {}))
        self._store = store
        return step is not None

    def advance(self, verdict: Verdict) -> None:
        if verdict.count:
            self.count_per_sample = max(1, round(verdict.count / len(self._plan.positions(self.finished_steps))))
        was_finite, self._is_finite = self._is_finite, math.isfinite(verdict.loss)
        if was_finite and not self._is_finite and self._store is not None and collectives.rank() == 0:
            warnings.warn(
                f"Step {self.finished_steps} has a loss of {verdict.loss}: nothing is saved until one is finite.",
                stacklevel=3,
            )
        self.finished_steps += 1

    def is_snapshot_due(self, finished_steps: int) -> bool:
        return self._store is not None and self._cadence.is_due(finished_steps, time.monotonic(), self._store.is_busy)

    def snapshot(self, persist: bool = False) -> None:
        if self._store is not None and self._is_finite:
            began = time.monotonic()
            self._store.save(self.finished_steps, self._state(), persist=persist)
            self._cadence.record(began, time.monotonic())

    def flush(self) -> None:
        if self._store is not None:
            self._store.flush()

    def finish(self) -> None:
        if self._store is not None:
            self.snapshot(persist=True)
            self._store.wait()
            self._store.close()

    def _state(self) -> dict[str, Any]:
        own = {"plan": dataclasses.asdict(self._plan), "count_per_sample": self.count_per_sample}
        if self._scaler:
            own["scaler"] = self._scaler
        if self._layout.loss_scale:  # As plain values, which a run in another precision need not have.
            own["loss_scale"] = self._layout.loss_scale.state_dict()
        return {"model": self._layout.model, "optimizer": self._optimizer, "loop": own, **self._extras}


def _check_continues(plan: Plan, stored: dict[str, Any], exact: bool, path: str | os.PathLike[str]) -> None:
    changes = {
        name: f"{name} was {stored[name]} and is now {value}"
        for name, value in dataclasses.asdict(plan).items()
        if stored[name] != value
    }
    if changes.keys() == {"micro_batch"} and not exact:
        warnings.warn(
            f"{changes['micro_batch']}: steps keep their samples, but get other random numbers.", stacklevel=4
        )
    elif changes:
        raise ValueError(
            f"the checkpoint at {path} is of another training run: {'; '.join(changes.values())}. "
            "Restore these values to continue it, or give `checkpoint` a new path"
        )
