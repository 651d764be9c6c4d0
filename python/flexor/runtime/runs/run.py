"""One training run of a script: its phase, its place among the script's runs, and what its checkpoints record of it.

`placement.py` gives a run its path among the earlier runs of this process. `lookup.py` then corrects that path by what
storage holds, since a restarted script may skip runs.
"""

import contextlib
import dataclasses
import enum
import logging
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import collectives
from ..signals import from_rank_0
from . import fingerprint, job, traits
from .identity import Identity, Record

#: The path of snapshots that have no storage.
MEMORY = "memory://loop"

#: The runs that this process has placed, oldest first.
history: list["Run"] = []

_log = logging.getLogger("flexor")


class Phase(enum.Enum):
    MADE = enum.auto()
    TRAINING = enum.auto()
    RAISED = enum.auto()
    DIVERGED = enum.auto()
    FINISHED = enum.auto()


@dataclasses.dataclass
class Location:
    """How a run came by its path. The runs at one `base` take it, then `run-2` below it, then `run-3` and so on."""

    #: The path that the script gave, or the default. It differs from `base` only in a timestamp.
    given: str | None = None
    base: str | None = None
    #: The run's number among those at `base`, from 1.
    number: int = 1
    #: Whether the script named no path, so that only the order of its runs decides their numbers.
    is_numbered: bool = False

    def path_at(self, number: int) -> str | None:
        return self.base if number == 1 else f"{self.base}/run-{number}"


class Run:
    """One Loop, or one call of a Trainer's `train`. It keeps none of the script's objects alive.

    Making one is collective.

    Args:
        owner: The optimizer, or the Trainer.
        plan: What decides the samples of each step.
        settings: What else decides the result, such as the learning rate.
        limit: Where training ends, in any unit.
        label: A digest that tells it from the script's other runs, and is the same after a restart.
        rate: The initial learning rate.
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
        self.modules = weakref.WeakSet(each for each in model.modules() if each._parameters)
        self.owner = weakref.ref(owner)
        self.plan = plan
        self.settings = settings
        self.limit = limit
        self.initial_weights = fingerprint.of_weights(model)
        own_traits = traits.collect(model, self.initial_weights) if collectives.rank() == 0 else {}
        self.identity = Identity(label, rate, from_rank_0(own_traits))

        #: None if there is nowhere to save.
        self.path: str | None = None
        self.location = Location()
        #: The earlier run of the same owner whose steps it counts on from.
        self.continued: Run | None = None
        #: The `outcome` of the run that finished before this one.
        self.previous_outcome: str | None = None
        #: Whether it must start again if that outcome changes.
        self.depends_on_previous = False
        #: Why it may not train: its path holds another run's result.
        self.refusal: str | None = None

        self.phase = Phase.MADE
        self.finished_steps = 0
        #: The latest step and its loss, as a cheap stand-in for the weights.
        self.outcome: str | None = None
        #: Whether the script had ended this run short of its limit, before a restart.
        self.was_stopped = False
        #: Whether it has finished short of its limit, in this process.
        self.is_cut_short = False
        #: A digest of its samples. It is taken only in an interactive session, where a cell may be run again.
        self.data_digest: str | None = None

    @property
    def is_left_unstored(self) -> bool:
        """Whether it is the script's last run, and has ended with no final checkpoint."""
        return self.phase is Phase.RAISED and self.path not in (None, MEMORY) and history[-1:] == [self]

    def resume(self, saved: Record, finished_steps: int) -> None:
        """Take over what a loaded checkpoint records."""
        self.finished_steps = finished_steps
        self.outcome = saved.get("ending")
        self.was_stopped = self.limit <= saved.get("limit", self.limit) and job.is_current(saved.get("stopped_in"))
        if "rate" not in saved:
            return
        if saved["is_final"] and not saved["stopped_in"] and self.limit <= saved["limit"]:
            if not job.is_current(saved["job"]) and (difference := self._difference_from(saved)):
                self.refusal = self.refusal or (
                    f"{difference} would take its result with no step of its own: give this one a new checkpoint path"
                )
        elif not self.identity.has_compatible_rate(saved):
            warn(
                "the run at %s goes on with its saved learning rate, which began at %g, and not with %g. "
                "To change it, set it in the optimizer's groups and the scheduler after the load",
                self.path,
                saved["rate"],
                self.identity.rate,
            )

    def check_may_train(self) -> None:
        if self.refusal:
            raise ValueError(self.refusal)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Surround training, so that the script's later runs know how this one ended."""
        self.check_may_train()
        self.phase = Phase.TRAINING
        try:
            yield
        except FloatingPointError:
            self.phase = Phase.DIVERGED
            raise
        finally:
            if self.phase is Phase.TRAINING:
                self.phase = Phase.RAISED

    def advance(self, finished_steps: int, loss: float) -> None:
        self.finished_steps = finished_steps
        self.outcome = f"{finished_steps} {loss}"

    def record(self, is_final: bool = False, is_stopped: bool = False) -> dict[str, Any]:
        """What a checkpoint stores of the run. The keys are a stored format."""
        return {
            "job": job.name(),
            "launch": job.launch(),
            "limit": self.limit,
            "stopped_in": job.name() if is_stopped else None,
            **self.identity.record(),
            "is_final": is_final,
            "ending": self.outcome,
            "after": self.previous_outcome,
        }

    def finish(self, is_stopped: bool, dataset: object) -> None:
        self.phase = Phase.FINISHED
        self.is_cut_short = is_stopped
        if self.path and _is_interactive():
            self.data_digest = fingerprint.of_data(dataset)

    def seed_position(self) -> tuple[int | str, ...]:
        """Seeds the code after the run. It does not depend on how many of the steps this process has taken."""
        first = self
        while first.continued:
            first = first.continued
        return "end", self.finished_steps, (first.path or "").removeprefix(first.location.base or "")

    def _difference_from(self, saved: Record) -> str | None:
        """How another job's finished run at this path differs from this one, as the first half of a message."""
        if not self.identity.has_compatible_rate(saved):
            return (
                f"a run with a learning rate of {saved['rate']:g} has finished at {self.path}, "
                f"and this one, with {self.identity.rate:g},"
            )
        for name in self.identity.conflicts(saved):
            if self.location.is_numbered or name.startswith(traits.SETTING):  # A named path says which trial it is.
                return f"a run with another value of {name} has finished at {self.path}, and this one"
        return None


def latest_at(path: str | None) -> Run | None:
    """The latest run of this process that has that path."""
    return next((each for each in reversed(history) if each.path == path), None)


def warn(message: str, *arguments: object) -> None:
    """Log a decision that all ranks have made alike. Only rank 0 does."""
    if collectives.rank() == 0:
        _log.warning(f"flexor: {message}", *arguments)


def _is_interactive() -> bool:
    """Python's prompt and IPython both set `ps1`."""
    return hasattr(sys, "ps1") and not job.has_agent()
