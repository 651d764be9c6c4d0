"""A session of training: it resumes, commits steps, takes snapshots, and pauses for a planned stop.

An adapter, such as Loop or the Trainer, owns the training loop and says what its state is. It calls a session so:

    open, resume, begin                     once
    vote, commit, between_steps             for each step
    finish, hand_back                       after the last step
    release or close                        in any case
    disconnect, parcel, reconnect           in a recovery in place

All ranks make the same calls. `vote`, `track_attributes`, `release` and `close` are local, and the rest collective.
"""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..checkpoint import Checkpointer, live
from ..checkpoint.checkpointer import continuing, history_of
from ..checkpoint.contents import Found
from ..checkpoint.history import History
from .agent import LoopChannel, round_layout
from .attributes import saved as saved_attributes
from .attributes.saved import PlainScheduler, SavedAttributes
from .cadence import OVERHEAD, RARE_OVERHEAD, Cadence
from .data import Plan
from .divergence import Divergence
from .rejoin import Parcel
from .resizable_group import script
from .runs.lookup import open_checkpoints
from .runs.run import Run, warn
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
        #: After a recovery in place, there is none until the next snapshot.
        self._store: Checkpointer | None = None
        #: What outlasts each store. It is None if the run cannot save.
        self._history: History | None = None
        #: What to resume from.
        self._source: Checkpointer | live.LiveCopy | None = None
        #: Whether the last snapshot has lost a copy with some rank.
        self._owes_snapshot = False
        self._channel: LoopChannel | None = None
        self._averages: AverageGuard | None = None

    @property
    def finished_steps(self) -> int:
        """Including those before a restart."""
        return self.run.finished_steps

    @property
    def can_save(self) -> bool:
        return self._history is not None

    def open(self) -> None:
        """Find the run's checkpoints, once it has been given a path."""
        if self.run.path:
            own = open_checkpoints(self.run, self._conventions.key)
            self._store = own.store
            self._history = history_of(own.store)
            self._source = None if own.is_outdated else own.store
            self.checkpoint = None if own.is_outdated else own.latest

    def open_parcel(self, parcel: Parcel, total_steps: int) -> None:
        """For a joiner, in place of `open`: take the run over from a peer's `parcel`."""
        step, peers_total, self.run.path, self.run.location, self.run.identity = parcel.description
        if peers_total != total_steps:
            raise ValueError(f"steps is {peers_total} on the running ranks and {total_steps} here: make it the same")
        self._source = live.LiveCopy(step, parcel.pieces[0])
        self._history = self._source.history

    def resume(self, state: State, plan: Plan, may_change: Collection[str]) -> bool:
        """Fill `state` from the latest checkpoint, and return whether there was one. See `check_plan` for the rest."""
        if self._source is None or (step := self._source.load(state)) is None:
            self.checkpoint = None
            return False
        record = state[self._conventions.key]
        self.check_plan(plan, record["plan"], may_change)
        self.run.resume(record, step)
        if self.checkpoint is None or self.checkpoint.step != step:  # The latest has turned out to be damaged.
            self.checkpoint = self._source.peek(step=step)
        self._attributes.load(self._source, self.checkpoint)
        return True

    def load_more(self, state: State) -> None:
        """Fill further entries from the checkpoint that was resumed. Call it before the first step."""
        assert self._source is not None
        self._source.load(state, step=self.finished_steps)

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

    def begin(
        self,
        total_steps: int,
        model: nn.Module,
        optimizer: Optimizer,
        saved: Callable[[], object],
        channel: LoopChannel | None = None,
        obstacle: str | None = None,
    ) -> None:
        """Tell the agent that training begins. From now on, a planned stop waits for `between_steps`.

        `saved` returns what snapshots hold. A running average of the weights that is not in there is refused.
        An adapter that recovers in place brings its own `channel`, and tells the agent itself. Any other may name the
        `obstacle` to that.
        """
        self.run.check_may_train()  # An adapter may have resumed only after it entered `Run.training`.
        self._channel = channel or LoopChannel()
        script.is_setting_up = False
        if channel is None and script.is_resizable:
            obstacle = obstacle or "only a Loop recovers in place"
            warn("a fault or a resize will restart the workers, because %s", obstacle)
        if channel is None:
            self._channel.begin(self.finished_steps, total_steps, {"refused": obstacle} if obstacle else None)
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
        is_busy = self._store.is_busy if self._store else lambda: False
        is_due = self.can_save and (
            self._owes_snapshot or self._cadence.is_due(finished_steps, time.monotonic(), is_busy)
        )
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
        self._save(capture, self.run.record(is_final=True, is_stopped=is_stopped), persist=True)
        if self._store is not None:
            self._store.wait(timeout=math.inf)  # The pods may hold the only copy.
        self.close()

    def hand_back(self, is_stopped: bool, dataset: object, seed: int, device: torch.device) -> None:
        """Mark the run as finished, and seed the code after it, which is then the same with or without restarts."""
        self.run.finish(is_stopped, dataset)
        reseed(seed, *self.run.seed_position(), device=device)

    def expect_restarts(self, are_likely: bool) -> None:
        """For an adapter that recovers in place. Snapshots are rare while the loss of a pod would need none."""
        pools = round_layout().get("sizes", {}).get("pools", [])
        has_spare_pod = int(os.environ["GROUP_WORLD_SIZE"]) > max(1, sum(pool["minimum"] for pool in pools))
        self._cadence.set_overhead(RARE_OVERHEAD if has_spare_pod and not are_likely else OVERHEAD, time.monotonic())

    def disconnect(self) -> int:
        """Leave the round's keepers, and return the stamp of the last snapshot that is known to be whole."""
        store = self._store
        self._store = None
        self._source = None
        if store is not None:
            store.close()
        return self._history.latest.whole if self._history else 0

    def parcel(self, capture: Capture, total_steps: int) -> Parcel:
        """What a snapshot would hold now, for a joiner's `open_parcel`. It is local."""
        assert self._history is not None
        run = self.run
        pieces = live.pieces_of(capture(run.record()) | self._attributes.entry(), self._history)
        return Parcel((self.finished_steps, total_steps, run.path, run.location, run.identity), pieces)

    def differing_entries(self) -> list[str]:
        """The script's keys in which the ranks differed at the last snapshot. A lost rank has taken its own along."""
        ours = (self._conventions.key, saved_attributes.KEY)
        keys = self._history.latest.differing if self._history else []
        return [key for key in keys if key.partition("/")[0] not in ours]

    def reconnect(self, whole_snapshot: int, has_lost_a_rank: bool) -> None:
        """Go on in a new round, whose keepers the next snapshot meets. It is local."""
        assert self._history is not None
        self._history.latest.whole = whole_snapshot
        self._source = None
        self._owes_snapshot = has_lost_a_rank

    def release(self) -> None:
        """Let planned stops go ahead, and let go of the script's objects. It never waits."""
        if self._channel is not None:
            self._channel.close()
        self._channel = None
        self.checkpoint = None
        self._store = None
        self._source = None
        self._history = None
        self._averages = None
        self._attributes = SavedAttributes()

    def close(self) -> None:
        """`release`, and wait for a snapshot that is still being copied."""
        store = self._store
        self.release()
        if store is not None:
            store.close()

    def _save(self, capture: Capture, record: dict[str, Any], persist: bool) -> None:
        if self._history is None:
            return
        if self._store is None:
            assert self.run.path is not None
            self._store = continuing(self.run.path, self._history)
        self._owes_snapshot = False
        began = time.monotonic()
        state = capture(record) | self._attributes.entry()
        self._store.save(self.finished_steps, state, persist=persist)
        self._cadence.record(began, time.monotonic())

    def _number_of(self, finished_steps: int) -> int:
        """What messages call the latest of that many steps."""
        return finished_steps - 1 + self._conventions.first_step_number
