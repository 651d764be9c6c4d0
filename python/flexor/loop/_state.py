"""What a Loop saves in a snapshot, and how it puts that back."""

import dataclasses
import gc
import warnings
from typing import Any
from urllib.parse import unquote

from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ..checkpoint import values
from ..checkpoint.contents import Contents
from ..checkpoint.state import PARAMETER_KEYS, join
from ..runtime import collectives
from ..runtime.data import Plan
from ..runtime.session import Conventions, Session, State
from ..runtime.signals import Signal, poll
from . import _unsaved
from ._layout import Layout
from ._modes import Modes
from ._user_state import UserState

CONVENTIONS = Conventions(
    key="loop",
    first_step_number=0,
    new_path_advice="give `checkpoint` a new path",
    divergence_advice=(
        "Check that step's samples, or lower the learning rate after making the Loop, which loads the saved one. "
        'To pass over bad batches, give `on_divergence="skip"`'
    ),
    average_advice='pass it to Loop, as in `state={"average": average}`',
)
_OWN_KEYS = ("model", "optimizer", CONVENTIONS.key)


class LoopState:
    """The model, the optimizer, the script's `state`, and the schedulers that the script has left out of that."""

    def __init__(
        self,
        session: Session,
        layout: Layout,
        optimizer: Optimizer,
        scaler: GradScaler | None,
        extras: dict[str, Any],
        plan: Plan,
    ) -> None:
        if not isinstance(extras, dict):
            raise TypeError(
                f'`state` is a {type(extras).__name__}, and must be a dict, as in {{"scheduler": scheduler}}'
            )
        if taken := [key for key in _OWN_KEYS if key in extras]:
            raise ValueError(f"`state` has the key {taken[0]!r}, under which Loop saves its own: rename or remove it")
        self.modes = Modes(layout.model)
        #: The latest step's count divided by its samples, as an estimate for the next step.
        self.count_per_sample = 1
        self._session = session
        self._layout = layout
        self._optimizer = optimizer
        self._scaler = scaler
        self._extras = extras
        self._plan = plan
        self._user_state = UserState(extras)
        #: The schedulers that the script has left out of its state.
        self._schedulers: dict[str, Any] = {}
        self._had_schedule = False
        self._has_plain_scheduler = False
        self._loaded: _Loaded | None = None

    def current(self) -> State:
        own = {"plan": dataclasses.asdict(self._plan), "count_per_sample": self.count_per_sample}
        if self._scaler:
            own["scaler"] = self._scaler
        if self._layout.loss_scale:  # As plain values, which a run in another precision need not have.
            own["loss_scale"] = self._layout.loss_scale.state_dict()
        ours = {"model": self._layout.model, "optimizer": self._optimizer, CONVENTIONS.key: own}
        return {**ours, **self._extras, **self._schedulers}

    def script_entries(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The script's own `state`, and the schedulers that it has left out."""
        return self._extras, self._schedulers

    def capture(self, record: dict[str, Any]) -> State:
        """The state for a snapshot, with the run's `record` in it."""
        state = self.current()
        own = state[CONVENTIONS.key]
        own.update(record | self._user_state.record())
        if modes := self.modes.record(record["is_final"]):
            own["modes"] = modes
        return state

    def resume(self, keeps_micro_batch: bool) -> bool:
        """Load the latest checkpoint, and return whether there was one. It is collective."""
        state = self.current()
        if not self._session.resume(state, self._plan, may_change=() if keeps_micro_batch else ("micro_batch",)):
            return False
        own = state[CONVENTIONS.key]
        if (before := own["plan"]["micro_batch"]) != self._plan.micro_batch:
            warnings.warn(
                f"micro_batch was {before} and is now {self._plan.micro_batch}: "
                "steps keep their samples, but get other random numbers.",
                stacklevel=3,
            )
        self._user_state.resume(own, state)
        self.modes.resume(own.get("modes", {}))
        self.count_per_sample = own["count_per_sample"]
        if self._layout.loss_scale:
            self._layout.loss_scale.load_state_dict(own.get("loss_scale", {}))
        self._loaded = _Loaded(set(state), settings_of(self._optimizer))
        return True

    def begin(self) -> None:
        """Take in what the script has made since it made the loop, such as a scheduler that needed `loop.steps`.

        It is collective.
        """
        self.modes.begin()
        if not self._session.can_save:
            return
        holders = _unsaved.holders_of_optimizers(self.current())
        self._schedulers = _unsaved.schedulers(self.current(), holders)
        self._had_schedule = self._has_schedule()
        self._user_state.begin()
        if self._loaded:
            self._load_late_entries(self._loaded)
        plain = _unsaved.plain_schedulers(self.current(), holders)
        self._has_plain_scheduler = bool(plain)
        restored = self._session.track_attributes(self._layout.model, plain)
        if self._loaded:
            # A scheduler that existed at the load has not reset the rates since, and the script may have set a rate on
            # purpose.
            early = {key: item for key, item in self.current().items() if key in self._loaded.keys}
            if any(name in restored and not _unsaved.is_held_by(early, item) for name, item, _ in plain):
                self._restore_settings(self._loaded)

    def end_step(self, step: int, count: float) -> None:
        if count:
            self.count_per_sample = max(1, round(count / len(self._plan.positions(step))))
        if self._session.can_save and not self._had_schedule and self._has_schedule():
            self._check_new_schedule(step)

    def release(self) -> None:
        """Let go of the script's objects. A `step` that outlives its loop would otherwise keep its schedulers alive."""
        has_scheduler = bool(self._schedulers) or self._had_schedule or self._has_plain_scheduler
        self._schedulers = {}
        self._extras = {}
        self._user_state = UserState({})
        self._session.release()
        if has_scheduler:
            gc.collect()  # The next loop's search for schedulers would also find one that is garbage.

    def _load_late_entries(self, loaded: "_Loaded") -> None:
        """Load the entries and schedulers that the script has added since it made the loop."""
        assert self._session.checkpoint is not None
        contents = self._session.checkpoint.contents
        stored = {key.partition("/")[0] for key in (*contents.values, *contents.tensors)}
        late = {key: item for key, item in self.current().items() if key not in loaded.keys}
        if (new := [key for key in late if join("", key) not in stored]) and collectives.rank() == 0:
            warnings.warn(f"The checkpoint lacks {', '.join(map(str, new))}, which starts anew.", stacklevel=4)
        # A value that the script first set during training comes back too.
        known = {join("", key) for key in (*loaded.keys, *late)}
        plain = {unquote(key): None for key in _plain_entries(contents) if key not in known}
        plain |= {key: None for key in self._user_state.added if join("", key) not in known}
        wanted = plain | {key: item for key, item in late.items() if key not in new}
        if not poll(Signal.LOAD.when(wanted)):
            return
        # An optimizer's parameters are saved under the names that their modules give them.
        has_optimizer = any(each is not self._optimizer for each in _unsaved.optimizers(wanted))
        early = {key: item for key, item in self.current().items() if key in loaded.keys}
        filled = {key: item for key, item in early.items() if has_optimizer and isinstance(item, nn.Module)} | wanted
        self._session.load_more(filled)
        self._extras.update({key: filled[key] for key in wanted if key not in self._schedulers})
        if wanted.keys() - plain.keys():
            self._restore_settings(loaded)

    def _restore_settings(self, loaded: "_Loaded") -> None:
        """Making a scheduler has reset the learning rates to those of its first step."""
        for group, settings in zip(self._optimizer.param_groups, loaded.settings, strict=False):
            group.update(settings)

    def _has_schedule(self) -> bool:
        """PyTorch's schedulers add this key to their optimizer's groups."""
        return "initial_lr" in self._optimizer.param_groups[0]

    def _check_new_schedule(self, step: int) -> None:
        self._had_schedule = True
        state = self.current()
        holders = _unsaved.holders_of_optimizers(state)
        is_plain_one_new = not self._has_plain_scheduler and _unsaved.plain_schedulers(state, holders)
        if is_plain_one_new or _unsaved.schedulers(state, holders):
            raise RuntimeError(
                f"a scheduler was made in step {step}, and a restart after that step would go on without it: "
                "make it before the loop. SequentialLR can put off its start"
            )


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Each parameter group's settings, without its parameters."""
    return [{name: it for name, it in group.items() if name not in PARAMETER_KEYS} for group in optimizer.param_groups]


@dataclasses.dataclass(frozen=True)
class _Loaded:
    """How things stood right after the load."""

    #: The keys of the state that was filled.
    keys: set[str]
    #: The settings of the optimizer's groups.
    settings: list[dict[str, Any]]


def _plain_entries(contents: Contents) -> list[str]:
    """The script's entries that hold no tensor, and that this rank can load."""
    keys = [key for key, value in contents.values.items() if "/" not in key and not values.lists_keys(value)]
    return [key for key in keys if contents.is_loadable(key) and not key.startswith(_unsaved.PREFIX)]
