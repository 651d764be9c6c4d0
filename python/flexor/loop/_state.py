"""How far a loop has come, and the snapshots that carry that over a restart."""

import dataclasses
import gc
import math
import time
import warnings
from typing import Any
from urllib.parse import unquote

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ..checkpoint import Checkpointer, values
from ..checkpoint.contents import Contents
from ..checkpoint.state import OF_LAYOUT, join
from ..runtime import collectives
from ..runtime.attributes.saved import Attributes
from ..runtime.cadence import Cadence
from ..runtime.divergence import Divergence
from ..runtime.plan import Plan
from ..runtime.runs.run import Run
from ..runtime.signals import Signal, poll
from ..runtime.weight_averages import AverageGuard
from . import _unsaved
from ._layout import Layout
from ._modes import Modes
from ._totals import Verdict
from ._user_state import Entries

OWN_KEYS = ("model", "optimizer", "loop")
_CURE = (
    "Check that step's samples, or lower the learning rate after making the Loop, which loads the saved one. "
    'To pass over bad batches, give `on_divergence="skip"`'
)
_CURE_OF_AVERAGE = 'pass it to Loop, as in `state={"average": average}`'


class Progress:
    """All that changes it is collective. Without a path it saves nothing."""

    def __init__(
        self,
        layout: Layout,
        optimizer: Optimizer,
        scaler: GradScaler | None,
        extras: dict[str, Any],
        plan: Plan,
        cadence: Cadence,
        run: Run,
    ) -> None:
        if not isinstance(extras, dict):
            raise TypeError(
                f'`state` is a {type(extras).__name__}, and must be a dict, as in {{"scheduler": scheduler}}'
            )
        if taken := [key for key in OWN_KEYS if key in extras]:
            raise ValueError(f"`state` has the key {taken[0]!r}, under which Loop saves its own: rename or remove it")
        self._layout = layout
        self._optimizer = optimizer
        self._scaler = scaler
        self._extras = extras
        self._plan = plan
        self._cadence = cadence
        self._run = run
        self._entries = Entries(extras)
        self._attributes = Attributes()
        self.modes = Modes(layout.model)
        self._store: Checkpointer | None = None
        self._divergence = Divergence(_CURE)
        #: The schedulers that the script has left out of its state.
        self._schedulers: dict[str, Any] = {}
        self._had_schedule = False
        self._has_plain_scheduler = False
        self._averages: AverageGuard | None = None
        self._loaded: _Loaded | None = None
        #: The latest step's ratio, as a guess at the next one's.
        self.count_per_sample = 1

    @property
    def finished_steps(self) -> int:
        return self._run.finished_steps

    def resume(self, exact: bool) -> bool:
        """Open the run's checkpoints, and load the latest if there is one."""
        run = self._run
        store, may_load = run.open(Checkpointer, "loop")
        state = self.state()
        step = store.load(state) if may_load else None
        if step is not None:
            own = state["loop"]
            _check_continues(self._plan, own["plan"], exact, store.path)
            self._entries.resume(own, state)
            self.modes.resume(own.get("modes", {}))
            self.count_per_sample = own["count_per_sample"]
            if self._layout.loss_scale:
                self._layout.loss_scale.load_state_dict(own.get("loss_scale", {}))
            run.resume(own, step)
            self._attributes.load(store, run.found_at(store, step))
            self._loaded = _Loaded(set(state), settings_of(self._optimizer))
        self._store = store
        return step is not None

    def begin(self) -> None:
        """Take in what the script has made since it made the loop, such as a scheduler that needed `loop.steps`."""
        self.modes.begin()
        if self._store is None:
            return
        holders = _unsaved.holders_of_optimizers(self.state())
        self._schedulers = _unsaved.schedulers(self.state(), holders)
        self._had_schedule = self._has_schedule()
        self._entries.begin()
        self._averages = AverageGuard(self._layout.model, self._optimizer, self.state, _CURE_OF_AVERAGE)
        if self._loaded:
            self._load_late_entries(self._store, self._loaded)
        plain = _unsaved.plain_schedulers(self.state(), holders)
        self._has_plain_scheduler = bool(plain)
        restored = self._attributes.begin(self._layout.model, plain)
        if self._loaded and any(name in restored for name, *_ in plain):
            self._restore_settings(self._loaded)

    def advance(self, verdict: Verdict) -> None:
        step = self.finished_steps
        if verdict.count:
            self.count_per_sample = max(1, round(verdict.count / len(self._plan.positions(step))))
        self._divergence.observe(step, math.isfinite(verdict.loss), self._layout.parameters)
        self._run.advance(step + 1, verdict.loss)
        self._attributes.end_step()
        if self._store is not None and not self._had_schedule and self._has_schedule():
            self._check_new_schedule(step)
        if self._averages:
            self._averages.observe()

    def is_snapshot_due(self, finished_steps: int) -> bool:
        return self._store is not None and self._cadence.is_due(finished_steps, time.monotonic(), self._store.is_busy)

    def snapshot(self) -> None:
        if not self._divergence.is_suspected:
            self._save(self._run.record(), persist=False)

    def flush(self) -> None:
        if self._store is not None:
            self._store.flush()

    def finish(self, is_stopped: bool) -> None:
        self._divergence.check_result(self.finished_steps - 1, self._layout.parameters)
        if self._store is not None:
            self._save(self._run.record(is_final=True, is_stopped=is_stopped), persist=True)
            self._store.wait(timeout=math.inf)  # The pods may hold the only copy.
            self._store.close()

    def release(self) -> None:
        """Let go of the script's objects. A `step` that outlives its loop would keep their schedulers in sight."""
        has_scheduler = bool(self._schedulers) or self._had_schedule or self._has_plain_scheduler
        self._schedulers = {}
        self._extras = {}
        self._entries = Entries({})
        self._attributes = Attributes()
        self._store = self._averages = None
        if has_scheduler:
            gc.collect()  # The next loop's search would find it by way of garbage too.

    def state(self) -> dict[str, Any]:
        own = {"plan": dataclasses.asdict(self._plan), "count_per_sample": self.count_per_sample}
        if self._scaler:
            own["scaler"] = self._scaler
        if self._layout.loss_scale:  # As plain values, which a run in another precision need not have.
            own["loss_scale"] = self._layout.loss_scale.state_dict()
        ours = {"model": self._layout.model, "optimizer": self._optimizer, "loop": own}
        return {**ours, **self._extras, **self._schedulers}

    def _save(self, record: dict[str, Any], persist: bool) -> None:
        if self._store is None:
            return
        began = time.monotonic()
        state = self.state()
        state.update(self._attributes.entry())
        state["loop"].update(record | self._entries.record())
        if modes := self.modes.record(record["is_final"]):
            state["loop"]["modes"] = modes
        self._store.save(self.finished_steps, state, persist=persist)
        self._cadence.record(began, time.monotonic())

    def _load_late_entries(self, store: Checkpointer, loaded: "_Loaded") -> None:
        found = self._run.found_at(store, self.finished_steps)
        assert found is not None
        stored = {key.partition("/")[0] for key in (*found.contents.values, *found.contents.tensors)}
        late = {key: item for key, item in self.state().items() if key not in loaded.keys}
        if (new := [key for key in late if join("", key) not in stored]) and collectives.rank() == 0:
            warnings.warn(f"The checkpoint lacks {', '.join(map(str, new))}, which starts anew.", stacklevel=4)
        # A value that the script first set during training comes back too.
        known = {join("", key) for key in (*loaded.keys, *late)}
        plain = {unquote(key): None for key in _plain_entries(found.contents) if key not in known}
        plain |= {key: None for key in self._entries.added if join("", key) not in known}
        wanted = plain | {key: item for key, item in late.items() if key not in new}
        if not poll(Signal.LOAD.when(wanted)):
            return
        # An optimizer's parameters are saved under the names that their modules give them.
        has_optimizer = any(each is not self._optimizer for each in _unsaved.optimizers(wanted))
        early = {key: item for key, item in self.state().items() if key in loaded.keys}
        filled = {key: item for key, item in early.items() if has_optimizer and isinstance(item, nn.Module)} | wanted
        store.load(filled, step=self.finished_steps)
        self._extras.update({key: filled[key] for key in wanted if key not in self._schedulers})
        if wanted.keys() - plain.keys():
            self._restore_settings(loaded)

    def _restore_settings(self, loaded: "_Loaded") -> None:
        """Making a scheduler sets the rates to those of its first step."""
        for group, settings in zip(self._optimizer.param_groups, loaded.settings, strict=False):
            group.update(settings)

    def _has_schedule(self) -> bool:
        """PyTorch's schedulers leave this mark."""
        return "initial_lr" in self._optimizer.param_groups[0]

    def _check_new_schedule(self, step: int) -> None:
        self._had_schedule = True
        state = self.state()
        holders = _unsaved.holders_of_optimizers(state)
        is_plain_one_new = not self._has_plain_scheduler and _unsaved.plain_schedulers(state, holders)
        if is_plain_one_new or _unsaved.schedulers(state, holders):
            raise RuntimeError(
                f"a scheduler was made in step {step}, and a restart after that step would go on without it: "
                "make it before the loop. SequentialLR can put off its start"
            )


@dataclasses.dataclass(frozen=True)
class _Loaded:
    #: Those of the state that was filled.
    keys: set[str]
    #: Those of the optimizer's groups.
    settings: list[dict[str, Any]]


def _plain_entries(contents: Contents) -> list[str]:
    """The script's entries that hold no tensor, and that this rank can load."""
    keys = [key for key, value in contents.values.items() if "/" not in key and not values.lists_keys(value)]
    return [key for key in keys if contents.is_loadable(key) and not key.startswith(_unsaved.PREFIX)]


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [{name: it for name, it in group.items() if name not in OF_LAYOUT} for group in optimizer.param_groups]


def _check_continues(plan: Plan, stored: dict[str, Any], exact: bool, path: str) -> None:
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
