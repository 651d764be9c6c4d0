"""Gives each Loop or Trainer of a script its own checkpoints, and the same ones at every start of the script."""

import contextlib
import enum
import itertools
import logging
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from ...checkpoint import Checkpointer, CheckpointError, default_path, values
from ...checkpoint.checkpointer import Found, resolved_path
from .. import collectives
from ..signals import from_rank_0
from . import timestamps, traits
from .fingerprint import of_weights
from .identity import Ambiguous, Identity, Record, is_restart_in_job, is_this_job, job

#: Where snapshots go that have no storage.
MEMORY = "memory://loop"

_log = logging.getLogger("flexor")
_runs: list["Run"] = []


class Phase(enum.Enum):
    MADE = enum.auto()
    TRAINING = enum.auto()
    RAISED = enum.auto()
    DIVERGED = enum.auto()
    FINISHED = enum.auto()


class Run:
    """One Loop, or one call of a Trainer's `train`. It keeps none of the script's objects alive.

    Args:
        owner: The optimizer, or the Trainer.
        plan: What decides the samples of each step.
        settings: What else decides the result, such as the learning rate.
        limit: Where training ends, in any unit.
        label: What tells it from the script's other runs, and is the same after a restart.
        rate: The learning rate, which does so too, unless the script scales it by the number of ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        owner: object,
        plan: object,
        settings: object,
        limit: float,
        label: int,
        rate: float,
    ) -> None:
        #: None if there is nowhere to save.
        self.path: str | None = None
        self.phase = Phase.MADE
        #: The latest checkpoint, as `open` saw it.
        self.found: Found | None = None
        self.finished_steps = 0
        #: Whether the script had ended this run before a restart, short of its limit.
        self.was_stopped = False

        self._modules = weakref.WeakSet(each for each in model.modules() if each._parameters)
        self._owner = weakref.ref(owner)
        self._plan = plan
        self._settings = settings
        self._limit = limit
        self._weights = of_weights(model)
        marks = traits.take(model, self._weights) if collectives.rank() == 0 else {}
        self._identity = Identity(label, rate, from_rank_0(marks))
        self._data: str | None = None
        self._base: str | None = None
        #: The path that the script gave. It differs from `_base` only in the time that it names.
        self._given: str | None = None
        #: Its place among the runs at `_base`, from 1.
        self._number = 1
        #: The earlier run that it continues.
        self._continued: Run | None = None
        self._is_cut_short = False
        #: The latest step and its loss, which stand for the weights. `_after` is that of the run before this one.
        self._ending: str | None = None
        self._after: str | None = None
        self._builds_on_earlier = False
        self._is_rival = False
        #: Why the run that another job has finished at its path is not this one.
        self._other_result: str | None = None
        #: Whether its path is one of several that the script's runs take in turn.
        self._is_numbered = False

    @property
    def is_continuation(self) -> bool:
        """Whether it goes on from where an earlier run of its owner ended, until it has a checkpoint of its own."""
        return self._continued is not None

    @property
    def is_left_unstored(self) -> bool:
        """Whether it is the script's last, and has ended with no final checkpoint."""
        return self.phase is Phase.RAISED and self.path not in (None, MEMORY) and _runs[-1:] == [self]

    def choose_path(
        self, named: str | os.PathLike[str] | None, fallback: str | None, sample_data: Callable[[], str]
    ) -> None:
        """It is the `named` path, the job's or the `fallback`, or for a later run a folder below that."""
        base = named or default_path() or fallback
        self._given = resolved_path(base) if base else None
        first = from_rank_0(self._given)  # Ranks read their clocks at different moments.
        if first and self._given and timestamps.parts_around_now(first) == timestamps.parts_around_now(self._given):
            self._given = first
        self._base = base = next((each._base for each in _runs if each._given == self._given), self._given)
        self._is_numbered = not named and (bool(default_path()) or base == MEMORY)
        near = [each for each in reversed(_runs) if base in (each._base, each.path)]
        latest = [each for each in near if not base or each is _latest_at(each.path)]
        own = next((each for each in latest if each._owner() is self._owner()), None)
        if own and self._continues(own):
            self._take_free_path()
            self._go_on_from(own)
        elif earlier := next((each for each in latest if self._repeats(each, sample_data)), None):
            self._take_place_of(earlier)
        elif named and latest:
            self._share_named_path(latest[0])
        else:
            self._take_free_path()
        _runs.append(self)

    def open(self, kind: type[Checkpointer], key: str) -> tuple[Checkpointer, bool]:
        """Its checkpoints, and whether to load the latest. `key` is the entry of the state that holds `record`."""
        if not self._is_numbered and self._number == 1 and is_restart_in_job():
            self._return_to_dated_path(kind, key)
        while True:
            with contextlib.ExitStack() as cleanup:
                store = cleanup.enter_context(contextlib.closing(kind(self.path, will_save=True)))
                self.found = store.peek()
                saved = _record_in(self.found, key)
                number = self._own_number(saved, kind, key)
                if number == self._number:
                    cleanup.pop_all()
                    return store, not self._is_outdated(saved)
            self._number = number
            self.path = self._path_at(number)

    def found_at(self, store: Checkpointer, step: int) -> Found | None:
        """The checkpoint that was loaded. It is the one that `open` saw, unless that has turned out to be damaged."""
        return self.found if self.found and self.found.step == step else store.peek(step=step)

    def resume(self, saved: Record, finished_steps: int) -> None:
        self.finished_steps = finished_steps
        self._ending = saved.get("ending")
        self.was_stopped = self._limit <= saved.get("limit", self._limit) and is_this_job(saved.get("stopped_in"))
        if "rate" not in saved:
            return
        identity = self._identity
        has_rate = identity.has_rate_of(saved) or identity.has_rate_of(saved, is_scaled=True)
        if saved["is_final"] and not saved["stopped_in"] and self._limit <= saved["limit"]:
            if not is_this_job(saved["job"]):
                self._other_result = self._difference_from(saved, has_rate)
        elif not has_rate and collectives.rank() == 0:
            _log.warning(
                "flexor: the run at %s goes on with its saved learning rate, which began at %g, and not with %g. "
                "To change it, set it in the optimizer's groups and the scheduler after the load",
                *(self.path, saved["rate"], identity.rate),
            )

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        if self._is_rival:
            raise ValueError(
                f"this script has already finished another run at {self.path}, whose result this one would take for "
                "its own: give each a `checkpoint` path of its own, or leave `checkpoint` out"
            )
        if self._other_result:
            raise ValueError(
                f"{self._other_result} would take its result with no step of its own: "
                "give this one a new checkpoint path"
            )
        self.phase = Phase.TRAINING
        try:
            yield
        except FloatingPointError:
            self.phase = Phase.DIVERGED
            raise
        finally:
            self.found = None
            if self.phase is Phase.TRAINING:
                self.phase = Phase.RAISED

    def advance(self, finished_steps: int, loss: float) -> None:
        self.finished_steps = finished_steps
        self._ending = f"{finished_steps} {loss}"

    def record(self, is_final: bool = False, is_stopped: bool = False) -> dict[str, Any]:
        return {
            "job": job(),
            "launch": _launch(),
            "limit": self._limit,
            "stopped_in": job() if is_stopped else None,
            **self._identity.record(),
            "is_final": is_final,
            "ending": self._ending,
            "after": self._after,
        }

    def finish(self, is_stopped: bool, sample_data: Callable[[], str]) -> None:
        self.phase = Phase.FINISHED
        self._is_cut_short = is_stopped
        if self.path and _is_interactive():
            self._data = sample_data()

    def seed_position(self) -> tuple[int | str, ...]:
        """For the random numbers after it, which must not depend on how many steps this process has taken."""
        first = self
        while first._continued:
            first = first._continued
        return "end", self.finished_steps, (first.path or "").removeprefix(first._base or "")

    def _continues(self, earlier: "Run") -> bool:
        return earlier.phase is Phase.FINISHED and self._plan == earlier._plan and self._goes_beyond(earlier)

    def _goes_beyond(self, earlier: "Run") -> bool:
        return self._limit > earlier._limit or (earlier._is_cut_short and self._limit == earlier._limit)

    def _repeats(self, earlier: "Run", sample_data: Callable[[], str]) -> bool:
        """Whether this is another try of `earlier`, or the same cell of a notebook run again."""
        has_same_owner = self._owner() is earlier._owner()
        starts_alike = (self._weights, self._settings) == (earlier._weights, earlier._settings)
        match earlier.phase:
            case Phase.MADE:
                return has_same_owner and self._plan == earlier._plan
            case Phase.RAISED:
                is_new_try = starts_alike and self._identity.may_be_try_of(earlier._identity)
                return has_same_owner or (is_new_try and self._base is not None)
            case Phase.DIVERGED:
                return has_same_owner
            case Phase.FINISHED if earlier._data:
                return self._plan == earlier._plan and starts_alike and sample_data() == earlier._data
            case _:
                return False

    def _share_named_path(self, earlier: "Run") -> None:
        """A further stage of the same model saves below it. Any other run loads what is there."""
        self.path = self._base
        if earlier.phase is not Phase.FINISHED or self._plan != earlier._plan:
            return  # Loading refuses another plan, and says what has changed.
        if self._goes_beyond(earlier) and not self._modules.isdisjoint(earlier._modules):
            self._take_free_path()
            return
        # In a job, a restart would give the earlier run this one's state.
        is_raised = self._limit > earlier._limit and self._identity.rate == earlier._identity.rate
        self._is_rival = not is_raised or "FLEXOR_JOB_UID" in os.environ

    def _go_on_from(self, earlier: "Run") -> None:
        self.finished_steps = earlier.finished_steps
        self._continued = earlier
        self._ending = earlier._ending

    def _take_place_of(self, earlier: "Run") -> None:
        self.path = earlier.path
        self._number = earlier._number
        self._identity = earlier._identity
        self._after = earlier._after
        self._builds_on_earlier = earlier._builds_on_earlier
        if earlier._continued and self._owner() is earlier._owner():
            self._go_on_from(earlier._continued)

    def _take_free_path(self) -> None:
        if self._base is None:
            return
        siblings = [each for each in _runs if each._base == self._base]
        numbers = itertools.count(max((each._number for each in siblings), default=1))
        self._number = next(number for number in numbers if not _latest_at(self._path_at(number)))
        self.path = self._path_at(self._number)
        finished = [each for each in siblings if each.phase is Phase.FINISHED]
        sources = [each for each in finished if not self._modules.isdisjoint(each._modules)]
        if finished:
            self._after = (sources or finished)[-1]._ending
            self._builds_on_earlier = bool(sources or os.environ.get("FLEXOR_RESUME_FROM"))
        if self.path != self._base and self._base != MEMORY and collectives.rank() == 0:
            _log.warning(
                "flexor: %s is an earlier run's of this script, so this one saves to %s", self._base, self.path
            )

    def _path_at(self, number: int) -> str | None:
        return self._base if number == 1 else f"{self._base}/run-{number}"

    def _return_to_dated_path(self, kind: type[Checkpointer], key: str) -> None:
        """A path with the time in it is another at each start, so this job's run may be beside it."""
        folders = from_rank_0(timestamps.earlier_folders(self.path or "") if collectives.rank() == 0 else [])
        records = {folder: _record_at(folder, kind, key) for folder in folders if not _latest_at(folder)}
        records = {folder: it for folder, it in records.items() if it.get("launch") == _launch()}
        if (own := self._identity.own_among(records)) is None:
            return
        if collectives.rank() == 0:
            _log.warning("flexor: this job began the run at %s, so it goes on there, and not at %s", own, self.path)
        self.path = self._base = own

    def _own_number(self, saved: Record, kind: type[Checkpointer], key: str) -> int:
        """A script that skips its finished runs after a restart comes to their paths with a later run."""
        if not self._is_numbered or "label" not in saved:
            return self._number
        trains_on = self._identity.matches(saved) and (not saved["is_final"] or self._limit > saved["limit"])
        if is_this_job(saved["job"]) and saved.get("launch", _launch()) < _launch() and not trains_on:
            if collectives.rank() == 0:
                _log.warning(
                    "flexor: %s is the path of an earlier call of torchrun, so this run takes the next", self.path
                )
            return self._number + 1
        try:
            passed = self._identity.runs_to_pass(saved, lambda: list(self._later_records(kind, key)))
        except Ambiguous:
            raise ValueError(
                f"this job's run at {self.path} had other data, other settings or another `output_dir`, and "
                "Flexor cannot tell whether this is that run or a later one. Give each of the script's runs a "
                "`checkpoint` path of its own, and that path to the one that it belongs to"
            ) from None
        if passed and collectives.rank() == 0:
            path = self._path_at(self._number + passed)
            _log.warning("flexor: %s is of a run that the script has skipped, so this one takes %s", self.path, path)
        return self._number + passed

    def _later_records(self, kind: type[Checkpointer], key: str) -> Iterator[Record]:
        for number in itertools.count(self._number + 1):
            record = _record_at(self._path_at(number), kind, key)
            if "label" not in record:
                return
            yield record

    def _difference_from(self, saved: Record, has_rate: bool) -> str | None:
        if not has_rate:
            return (
                f"a run with a learning rate of {saved['rate']:g} has finished at {self.path}, "
                f"and this one, with {self._identity.rate:g},"
            )
        for name in self._identity.conflicts(saved):
            if self._is_numbered or name.startswith(traits.SETTING):  # A named path says which trial it is.
                return f"a run with another value of {name} has finished at {self.path}, and this one"
        return None

    def _is_outdated(self, saved: Record) -> bool:
        if not self._builds_on_earlier or saved.get("after") in (None, self._after):
            return False
        if collectives.rank() == 0:
            _log.warning("flexor: the run at %s starts again, since an earlier one now has another result", self.path)
        return True


def has_agent() -> bool:
    return "FLEXOR_WORKER_CHANNEL" in os.environ


def _latest_at(path: str | None) -> Run | None:
    return next((each for each in reversed(_runs) if each.path == path), None)


def _record_at(path: str | None, kind: type[Checkpointer], key: str) -> Record:
    """That of a neighbour, whose damage is not this run's concern."""
    with contextlib.closing(kind(path)) as store:
        try:
            return _record_in(store.peek(), key)
        except CheckpointError:
            return {}


def _record_in(found: Found | None, key: str) -> Record:
    """The plain entries of the checkpoint's dict at `key`."""
    stored = found.contents.values if found else {}
    if "keys" not in stored.get(key, {}):
        record: Record = values.decode(stored.get(key)) or {}
        return record
    names = ("job", "launch", "limit", "label", "rate", "size", "marks", "is_final", "after")
    return {name: values.decode(stored[f"{key}/{name}"]) for name in names if f"{key}/{name}" in stored}


def _is_interactive() -> bool:
    """Python's prompt and IPython both set `ps1`."""
    return hasattr(sys, "ps1") and not has_agent()


def _launch() -> int:
    return int(os.environ.get("FLEXOR_LAUNCH", 0))
