"""A session of training: it resumes, commits steps, takes snapshots, and pauses for a planned stop.

An adapter, such as Loop or the Trainer, owns the training loop and says what its state is. It calls a session so:

    open, resume, begin                     once
    vote, commit, between_steps             for each step
    finish, hand_back                       after the last step
    release or close                        in any case

All ranks make the same calls. `vote`, `track_attributes`, `release` and `close` are local, and the rest collective.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..checkpoint import Checkpointer
from ..checkpoint.contents import Found
from .agent import LoopChannel
from .attributes.saved import PlainScheduler, SavedAttributes
from .cadence import Cadence
from .data import Plan
from .divergence import Divergence
from .runs.lookup import open_checkpoints
from .runs.run import Run
from .seeding import reseed
from .signals import Signal, poll
from .weight_averages import AverageGuard

State = dict[str, Any]
#: Returns the state to save. It is given `Run.record`, whose entries it must add to the dict at `Conventions.key`.
Capture = Callable[[dict[str, Any]], State]


@dataclasses.dataclass(frozen=True)
class Conventions:
    """What differs between adapters, in checkpoints and in messages."""

    #: The entry of the state that holds the adapter's own record: a dict, with the fields of the Plan under "plan".
    #: It is "loop" or "trainer". `checkpoint/replicas.py` knows that rank 0's copy of these stands for all.
    key: str
    #: The number by which the adapter's users know the first step: 0 or 1.
    first_step_number: int
    #: What to tell a user whose checkpoint has another plan, whose run has diverged, or whose average is not saved.
    new_path_advice: str
    divergence_advice: str
    average_advice: str


class Vote(NamedTuple):
    """What to do after a step. The ranks' votes are combined field by field: a field is true if it is on any rank.

    The adapter combines them, in a collective that it runs in each step anyway.
    """

    #: A planned stop, such as a resize, is waiting for this step to end.
    pause: bool
    skip_snapshot: bool

    @property
    def needs_snapshot(self) -> bool:
        return self.pause or not self.skip_snapshot


class Session:
    """Takes one run from its latest checkpoint to its end. If the run has no path, it loads and saves nothing."""

    def __init__(self, run: Run, conventions: Conventions, snapshot_every: int | Literal["auto"]) -> None:
        self.run = run
        #: After `open`, the checkpoint that `resume` will try first. After `resume`, the one that it loaded.
        self.checkpoint: Found | None = None
        self._conventions = conventions
        self._cadence = Cadence(snapshot_every)
        self._divergence = Divergence(conventions.divergence_advice)
        self._attributes = SavedAttributes()
        self._store: Checkpointer | None = None
        self._may_load = False
        self._channel: LoopChannel | None = None
        self._averages: AverageGuard | None = None

    @property
    def finished_steps(self) -> int:
        """Including those before a restart."""
        return self.run.finished_steps

    @property
    def can_save(self) -> bool:
        return self._store is not None

    def open(self) -> None:
        """Find the run's checkpoints, once it has been given a path."""
        if self.run.path:
            own = open_checkpoints(self.run, self._conventions.key)
            self._store = own.store
            self._may_load = not own.is_outdated
            self.checkpoint = own.latest if self._may_load else None

    def resume(self, state: State, plan: Plan, may_change: Collection[str]) -> bool:
        """Fill `state` from the latest checkpoint, and return whether there was one. See `check_plan` for the rest."""
        if self._store is None or not self._may_load or (step := self._store.load(state)) is None:
            self.checkpoint = None
            return False
        record = state[self._conventions.key]
        self.check_plan(plan, record["plan"], may_change)
        self.run.resume(record, step)
        if self.checkpoint is None or self.checkpoint.step != step:  # The latest has turned out to be damaged.
            self.checkpoint = self._store.peek(step=step)
        self._attributes.load(self._store, self.checkpoint)
        return True

    def load_more(self, state: State) -> None:
        """Fill further entries from the checkpoint that was resumed. Call it before the first step."""
        assert self._store is not None
        self._store.load(state, step=self.finished_steps)

    def check_plan(self, plan: Plan, saved: Mapping[str, Any], may_change: Collection[str]) -> None:
        """Refuse to go on from a run whose plan differed in a field that is not one of `may_change`."""
        changes = [
            f"{name} was {saved[name]} and is now {value}"
            for name, value in dataclasses.asdict(plan).items()
            if name not in may_change and saved[name] != value
        ]
        if changes:
            raise ValueError(
                f"the checkpoint at {self.run.path} is of another training run: {'; '.join(changes)}. "
                f"Restore these values to continue it, or {self._conventions.new_path_advice}"
            )

    def begin(self, total_steps: int, model: nn.Module, optimizer: Optimizer, saved: Callable[[], object]) -> None:
        """Tell the agent that training begins. From now on, a planned stop waits for `between_steps`.

        `saved` returns what snapshots hold. A running average of the weights that is not in there is refused.
        """
        self.run.check_may_train()  # An adapter may have resumed only after it entered `Run.training`.
        self._channel = LoopChannel(self.finished_steps, total_steps)
        if self.can_save:
            self._averages = AverageGuard(model, optimizer, saved, self._conventions.average_advice)

    def track_attributes(self, model: nn.Module, schedulers: Sequence[PlainScheduler] = ()) -> set[str]:
        """Restore the attributes that training had changed, track them from now on, and return their owners' names.

        Call it once the script has set the model up, and before the first step. Later calls do nothing.
        """
        return self._attributes.begin(model, schedulers)

    def is_stopped(self, wants_stop: bool = False) -> bool:
        """Whether to take no step: any rank `wants_stop`, or the script had stopped this run earlier in the job."""
        return bool(poll(Signal.STOP.when(wants_stop or self.run.was_stopped)))

    def vote(self, finished_steps: int) -> Vote:
        """This rank's vote on what to do once that many steps are finished. It does not block."""
        assert self._channel is not None
        store = self._store
        is_due = store is not None and self._cadence.is_due(finished_steps, time.monotonic(), store.is_busy)
        return Vote(pause=self._channel.wants_pause(), skip_snapshot=not is_due)

    def before_update(self) -> None:
        """Call it when the gradients are ready, if the script may run the model again before `commit`. It is local."""
        self._attributes.before_update()

    def commit(self, finished_steps: int, loss: float, parameters: Iterable[Tensor]) -> None:
        """Count a step that the optimizer has applied. `loss` is the global batch's, and the same on all ranks."""
        self._divergence.observe(self._number_of(finished_steps), math.isfinite(loss), parameters)
        self.run.advance(finished_steps, loss)
        self._attributes.end_step()
        if self._averages:
            self._averages.observe()

    def between_steps(self, vote: Vote, capture: Capture) -> None:
        """Act on the combined `vote`: take a snapshot, and pause. A pause returns only if the stop is called off."""
        assert self._channel is not None
        if vote.needs_snapshot and not self._divergence.is_suspected:
            self._save(capture, self.run.record(), persist=False)
        if vote.pause:
            if self._store is not None:
                self._store.flush()
            self._channel.pause()

    def finish(self, capture: Capture, parameters: Iterable[Tensor], is_stopped: bool) -> None:
        """Save the result, and wait until it is in storage. `is_stopped` says that the run is short of its limit."""
        self._divergence.check_result(self._number_of(self.finished_steps), parameters)
        if self._store is not None:
            self._save(capture, self.run.record(is_final=True, is_stopped=is_stopped), persist=True)
            self._store.wait(timeout=math.inf)  # The pods may hold the only copy.
        self.close()

    def hand_back(self, is_stopped: bool, dataset: object, seed: int, device: torch.device) -> None:
        """Mark the run as finished, and seed the code after it, which is then the same with or without restarts."""
        self.run.finish(is_stopped, dataset)
        reseed(seed, *self.run.seed_position(), device=device)

    def release(self) -> None:
        """Let planned stops go ahead, and let go of the script's objects. It never waits."""
        if self._channel is not None:
            self._channel.close()
        self._channel = None
        self.checkpoint = None
        self._store = None
        self._averages = None
        self._attributes = SavedAttributes()

    def close(self) -> None:
        """`release`, and wait for a snapshot that is still being copied."""
        store = self._store
        self.release()
        if store is not None:
            store.close()

    def _save(self, capture: Capture, record: dict[str, Any], persist: bool) -> None:
        if self._store is None:
            return
        began = time.monotonic()
        state = capture(record) | self._attributes.entry()
        self._store.save(self.finished_steps, state, persist=persist)
        self._cadence.record(began, time.monotonic())

    def _number_of(self, finished_steps: int) -> int:
        """What messages call the latest of that many steps."""
        return finished_steps - 1 + self._conventions.first_step_number
