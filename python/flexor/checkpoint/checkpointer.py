"""The steps of a save and of a load, and what the ranks agree on between them."""

import contextlib
import gc
import logging
import operator
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, NoReturn

import torch

from .. import strategy
from ..runtime import agent
from . import agreement, boxes, pinning, rerun_guard, restoring, writing
from .contents import Contents, gather_contents
from .errors import CheckpointError, DamagedError
from .history import History
from .keeper import PROTOCOL, Keeper, Message
from .plan import Plan, expected_size, signature
from .ranks import Ranks
from .reading import Reader
from .state import Flat

#: How long a rank waits for its keeper before it looks for the other ranks, whose death only a collective shows.
_PATIENCE_MS = 50
#: The same while it waits for storage.
_WAIT_PATIENCE_MS = 500
#: The most snapshots that a keeper holds back for storage.
_MAX_PINS = 4
#: How long pinning is put off after a load, unless a save is in sight. It would slow the first step's allocations.
_FIRST_STEP_SECONDS = 1.5
#: After so many snapshots in a row that are not finite, training is taken to have diverged.
_MOST_POISONED = 3

_log = logging.getLogger("flexor")


def default_path() -> str | None:
    """The job's `spec.checkpoint.path`."""
    return os.environ.get("FLEXOR_CHECKPOINT_PATH") or None


#: Tensors to fill, each with its key in the checkpoint.
Targets = list[tuple[str, torch.Tensor]]


class Found(NamedTuple):
    """A checkpoint's step, and what its headers say."""

    step: int
    contents: Contents


class _Turn(NamedTuple):
    """What the ranks agree on before a save."""

    stamp: int
    #: The last snapshot, if it is whole and replicated.
    whole: int | None
    #: The snapshots that are on their way to storage.
    pins: list[int]
    needs_plan: bool


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A few objects for each tensor would set off full collections, which take 0.1 s and more in a large script."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Checkpointer:
    """Saves training state to memory that outlives the workers, to a peer's memory and to storage, and loads it back.

    Every rank makes one, and calls each method but `is_busy` at the same point. A state is a nested dict of tensors,
    modules, optimizers, objects with `state_dict` and `load_state_dict`, and plain values.

    Args:
        path: A folder that all ranks share, or `s3://bucket/prefix`. Default: the job's `checkpoint.path`.
        keep: How many checkpoints storage keeps. Default: the job's `checkpoint.keep`, else 3.
        persist_every: The seconds between persists that nobody asks for. Default: the job's, else 300.
        max_memory: The most bytes of snapshots in one pod. Default: what its memory limit leaves.
        timeout: The seconds to wait for other ranks, peers or storage.
        will_save: Make sure now, and not at the first save, that no other job is using `path`.
        overlap: Copy from a GPU under the next step, through as much of its memory as is spare.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        keep: int | None = None,
        persist_every: float | None = None,
        max_memory: int | None = None,
        timeout: float = 1800,
        will_save: bool = False,
        overlap: bool = True,
    ) -> None:
        self.path = resolved_path(path or default_path())
        settings = _settings(self.path, keep, persist_every, max_memory, timeout)
        self._ranks = Ranks(timeout)
        self._keeper = Keeper(timeout)
        self._timeout = timeout
        self._copier = writing.Copier(overlap)
        self._plan: Plan | None = None
        self._history = History()
        self._background: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._is_save_in_sight = threading.Event()
        self._saves = 0
        self._last = 0
        self._busy_until = 0.0
        #: Why this rank's part of the last snapshot was dropped as not finite, and whether any rank's was.
        self._poison: str | None = None
        self._is_poisoned = False
        #: The steps of the saves since the last that was finite.
        self._doubted_steps: list[int] = []
        self._leads_a_loop = will_save
        self._fold = None if path else rerun_guard.Fold(self.path)

        options = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
        hello = {"version": PROTOCOL, "path": self.path, "options": options, "rank": self._ranks.rank}
        welcomes: list[Message] = self._ranks.each(lambda: {**self._keeper.ask("hello", **hello), "path": self.path})
        if len(paths := {welcome["path"] for welcome in welcomes}) > 1:
            raise CheckpointError(f"the ranks give different paths ({' and '.join(sorted(paths)[:2])}): give all one")
        members = [welcome["member"] for welcome in welcomes]
        self._reader = Reader(
            self._keeper, [rank for rank, it in enumerate(members) if it == members[self._ranks.rank]]
        )
        self._keeper.ask(
            "join",
            members=list({member["address"]: member for member in members}.values()),
            secret=welcomes[0]["secret"],
            epoch=max(welcome["clock"] for welcome in welcomes),
            parts=self._ranks.size,
            settings=settings,
            will_save=will_save,
        )
        self._owns_path = False
        if will_save:
            try:
                self._own_path(is_at_start=True)
            except CheckpointError:
                self.close()
                raise

    @torch.no_grad()
    @_without_collections()
    def load(self, state: MutableMapping[str, Any], *, step: int | None = None) -> int | None:
        """Fill `state` in place from the latest checkpoint, or from that of `step`, and return its step.

        It returns None only when there is nothing to resume. A damaged checkpoint gives way to the one before it,
        with a warning, and if all are damaged it raises.
        """
        self._settle()
        flat = Flat(state, self._ranks.rank)
        if self._fold and step is None:
            self._fold.before_load(flat.optimizers.values())
        self._history.changes.before_load(flat)
        size: int | None = None

        def restore(found: Found) -> None:
            nonlocal size
            size = self._restore(state, flat, found)

        if found := self._first_sound(step, restore):
            self._keeper.ask("resumed")
        self._history.origins.after_load(flat, found.contents if found else None)
        self._plan = None
        self._last = 0
        if size is None:
            flat = Flat(state, self._ranks.rank) if found else flat
            self._plan = Plan(flat, self._ranks, self._history)
            size = expected_size(flat, self._plan, self._ranks)
        self._busy_until = time.monotonic() + self._timeout
        self._is_save_in_sight.clear()
        self._in_background(self._preparation(flat, size))
        return None if found is None else found.step

    def peek(self, *, step: int | None = None) -> Found | None:
        """What `load` would try first. It reads no tensor, so `load` may yet find damage and take an earlier one."""
        self._settle()
        return self._first_sound(step, lambda found: None)

    @torch.no_grad()
    @_without_collections()
    def read(self, choose: Callable[[Found], Targets], *, step: int | None = None) -> Found | None:
        """`load` for adapters: it fills the tensors that `choose` names, which must have the stored shapes."""
        self._settle()

        def fill(found: Found) -> None:
            self._ranks.each(lambda: self._reader.fill(_loadable(choose(found), found), found.contents))

        if found := self._first_sound(step, fill):
            self._keeper.ask("resumed")
            self._last = 0
        return found

    @torch.no_grad()
    @_without_collections()
    def save(self, step: int, state: Mapping[str, Any], persist: bool = False) -> None:
        """Copy `state` to memory as the snapshot of `step`. With `persist`, it goes on to storage in the background.

        It first waits until the last snapshot is replicated. The script may change anything once it returns.
        """
        if not 0 <= (step := operator.index(step)) < 1 << 53:
            raise ValueError(f"step must be a count of steps, from 0 up, and is {step}")
        if self._fold:
            self._fold.reopen()
        report_end = agent.begin_save(step if self._leads_a_loop else None)
        try:
            self._history.ownership.drop_unowned(self._ranks)
            self._save(step, Flat(state, self._ranks.rank), persist, report_end)
        except BaseException:
            report_end(False)
            raise
        self._busy_until = time.monotonic() + self._timeout

    def is_busy(self) -> bool:
        """Whether a save would have to wait for this rank's last one, or for its memory. One rank may ask alone.

        After `timeout` it says no, so that a save is tried, and reports what is stuck.
        """
        self._is_save_in_sight.set()
        if time.monotonic() > self._busy_until:
            return False
        if self._background is not None and self._background.is_alive():
            return True
        return self._failure is None and not self._keeper.ask("settle", patience_ms=0)["settled"]

    def flush(self) -> None:
        """Wait until the last snapshot is whole in memory, and replicated."""
        self._settle()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every persist that was asked for is durable, or raise why one is not.

        Storage that fails is tried again for `timeout` seconds, by default the Checkpointer's.
        """
        self._settle()
        deadline = time.monotonic() + (self._timeout if timeout is None else timeout)

        def is_pending() -> bool:
            why = self._keeper.ask("wait", patience_ms=_WAIT_PATIENCE_MS).get("why")
            if why and time.monotonic() > deadline:
                raise CheckpointError(why)
            return bool(why)

        try:
            while self._ranks.first(is_pending):
                pass
            if self._is_poisoned:
                self._refuse_poison("the last snapshot was dropped")
        except CheckpointError:
            with contextlib.suppress(CheckpointError):
                self._keeper.ask("forgive")  # What to do about it is now the script's to decide.
            raise
        if self._fold:
            self._fold.finish()

    def close(self) -> None:
        """Let go of the keeper. Its snapshots stay, and persists go on."""
        try:
            self._join_background()
        finally:
            self._keeper.close()

    def _own_path(self, is_at_start: bool) -> None:
        """Raise if another run has the path. While storage does not answer, each save asks again."""
        reply = self._ranks.first(lambda: self._keeper.ask("own", is_at_start=is_at_start))
        self._owns_path = reply["reply"] == "done"

    def _check_for_divergence(self, step: int, find_poison: Callable[[], str | None]) -> None:
        if not self._is_poisoned:
            self._doubted_steps.clear()
        elif (count := len(self._doubted_steps)) >= _MOST_POISONED and any(self._ranks.each(find_poison)):
            self._refuse_poison(f"the last {count} snapshots were dropped, all since step {self._doubted_steps[0]}")
        self._doubted_steps.append(step)

    def _refuse_poison(self, what: str) -> NoReturn:
        why = next(filter(None, self._ranks.each(lambda: self._poison)))
        raise CheckpointError(
            f"{what} ({why}). Training has diverged: `load` the last finite snapshot, or mend the cause"
        )

    def _save(self, step: int, flat: Flat, persist: bool, report_end: Callable[[bool], None]) -> None:
        turn = self._settle(step, is_changed=self._plan is None or self._plan.signature != signature(flat))
        if not self._owns_path:
            self._own_path(is_at_start=False)
        if turn.needs_plan or self._plan is None:
            self._plan = Plan(flat, self._ranks, self._history)
        self._plan.review(flat, thoroughly=persist)
        header, values = self._plan.frame(flat)
        sources = self._plan.sources(flat)
        self._check_for_divergence(step, lambda: writing.first_poisoned(header, sources))
        self._last = turn.stamp
        self._saves += 1
        wanted = {"step": step, "bytes": header.part_size, "persist": persist, "strategy": strategy.in_force()}
        room = self._keeper.ask("reserve", **turn._asdict(), **wanted, is_common=self._plan.is_common)

        def seal() -> None:
            self._keeper.ask("seal")
            report_end(True)

        if room["reply"] == "memory":
            pending = self._copier.copy(room["slot"], header, values, sources)
            work = [pending, seal] if pending else []
            if not pending:
                seal()
            if self._saves == 1:
                work.append(self._preparation(flat, header.part_size))
            self._in_background(*work)
        elif room["reply"] == "skip":
            report_end(False)
        elif key := writing.first_poisoned(header, sources):
            self._keeper.ask("poisoned", key=key)
            report_end(False)
        else:
            patience = self._timeout if persist else 0
            report_end(writing.stream(self._keeper, header, values, sources, patience))

    def _first_sound(self, step: int | None, attempt: Callable[[Found], None]) -> Found | None:
        """The latest checkpoint in which `attempt` meets no damage."""
        damage = []
        for origin in self._ranks.first(lambda: self._keeper.ask("find", step=step)["origins"]):
            try:
                attempt(found := self._select(origin))
                return found
            except DamagedError as error:
                damage.append(str(error))
                if self._ranks.rank == 0:
                    _log.warning("flexor: skipping the checkpoint of step %d: %s", origin["step"], error)
        if damage:
            raise CheckpointError(
                f"every checkpoint in {self.path} is damaged: {'; '.join(damage)}. "
                "Restore one, or to start from zero remove that folder"
            )
        return None

    def _select(self, origin: Message) -> Found:
        ranks = self._ranks
        parts = ranks.each(lambda: self._keeper.ask("select", origin=origin)["parts"])[0]
        return Found(int(origin["step"]), gather_contents(parts, self._reader.summaries, ranks))

    def _restore(self, state: MutableMapping[str, Any], flat: Flat, found: Found) -> int | None:
        """Returns the size of this rank's next part, if that can be told without a plan. All ranks agree on whether."""
        ranks = self._ranks
        replay = self._history.changes.replay(flat, found.contents)
        restoration = restoring.Restoration(state, flat, found.contents, replay, ranks.rank)
        is_all_used = restoring.check(restoration.findings, found.contents, found.step, ranks)

        def fill() -> None:
            for key, tensor in restoration.targets:
                agreement.check_storable(key, tensor)
            self._reader.fill(restoration.targets, found.contents)

        ranks.each(fill)
        restoration.finish()
        self._history.changes.after_load(replay)
        self._history.infinities.after_load(flat, found.contents)
        sizes = found.contents.sizes
        self._history.ownership.after_load(flat, is_resized=len(sizes) != ranks.size)
        return sizes[ranks.rank] if is_all_used and len(sizes) == ranks.size else None

    def _settle(self, step: int = 0, is_changed: bool = False) -> _Turn:
        """Wait until every rank's last part is checked and replicated, or is known not to be."""
        self._ranks.check_world()
        self._join_background()
        deadline = time.monotonic() + self._timeout
        while True:
            mine = self._keeper.ask("settle", patience_ms=_PATIENCE_MS)
            poisoned, why = mine["poison"] or (None, None)
            self._poison = why if poisoned == self._last else None
            doubts = [not mine["settled"], not mine["ok"], time.monotonic() > deadline, is_changed, bool(self._poison)]
            offer = [mine["stamp"], *mine["pins"]] if self._ranks.rank == 0 else []
            numbers = self._ranks.greatest(
                [*map(int, doubts), step, -step, *offer, *[0] * (1 + _MAX_PINS - len(offer))]
            )
            is_busy, has_failed, is_late, needs_plan, is_poisoned, highest, lowest, stamp, *pins = numbers
            if highest != -lowest:
                raise CheckpointError(f"one rank is at step {-lowest} and one at {highest}: all must save together")
            if not is_busy:
                self._is_poisoned = bool(is_poisoned)
                whole = self._last if self._last and not has_failed else None
                return _Turn(stamp, whole, [pin for pin in pins if pin], bool(needs_plan))
            if is_late:
                raise CheckpointError("the last snapshot is still being written: check the storage, or raise `timeout`")

    def _preparation(self, flat: Flat, size: int) -> Callable[[], None]:
        """The work of making a slot ready, which takes several times as long as a copy into it."""
        devices = (boxes.local(leaf.tensor).device for leaf in flat.tensors.values())
        gpu = next((device for device in devices if device.type == "cuda"), None)

        def prepare() -> None:
            if slot := self._keeper.ask("prepare", bytes=size).get("slot"):
                slot.populate()
            if slot and gpu:
                self._is_save_in_sight.wait(_FIRST_STEP_SECONDS)
                pinning.pin(slot, gpu)

        return prepare

    def _in_background(self, *work: Callable[[], None]) -> None:
        """Until `_join_background`, the keeper's connection is the thread's. The interpreter's exit waits for it."""

        def run() -> None:
            try:
                for each in work:
                    each()
            except BaseException as error:
                self._failure = error

        if work:
            self._background = threading.Thread(target=run, name="flexor-snapshot")
            self._background.start()

    def _join_background(self) -> None:
        self._is_save_in_sight.set()
        if self._background is not None:
            self._background.join()
        failure = self._failure
        self._background = None
        self._failure = None
        if failure is not None:
            raise failure


def _loadable(targets: Targets, found: Found) -> Targets:
    contents = found.contents
    saved = ((it.key, tensor) for key, tensor in targets if (it := contents.tensor(key)))
    if keys := {key for key, tensor in saved if not contents.is_loadable(key, boxes.held(tensor, key))}:
        raise restoring.refusal_of_differing(keys, contents, found.step)
    return targets


def resolved_path(path: str | os.PathLike[str] | None) -> str:
    if not path:
        raise CheckpointError("there is nowhere to keep checkpoints: give a path, or set the job's checkpoint.path")
    text = os.fspath(path)
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))


def _settings(path: str, keep: int | None, every: float | None, max_memory: int | None, timeout: float) -> Message:
    """The arguments, with the job's settings for those that are left out."""
    keep = int(os.environ.get("FLEXOR_CHECKPOINT_KEEP", 3)) if keep is None else operator.index(keep)
    every = float(os.environ.get("FLEXOR_PERSIST_SECONDS", 300)) if every is None else every
    if not 1 <= keep <= 10_000:
        raise ValueError(f"keep must be from 1 to 10000, and is {keep}")
    if not every > 0:
        raise ValueError(f"persist_every must be a positive number of seconds, and is {every}")
    if max_memory is not None and max_memory < 0:
        raise ValueError(f"max_memory must be a number of bytes, and is {max_memory}")

    rewind = None
    if (step := os.environ.get("FLEXOR_RESUME_FROM")) and default_path() and path == resolved_path(default_path()):
        job = os.environ.get("FLEXOR_JOB_UID", "")
        if job.startswith("local-"):  # Each `flexor local` has a new UID, and a rerun must not go back again.
            job = f"local/{os.environ.get('FLEXOR_JOB_NAME', '')}"
        rewind = {"step": int(step), "job": job}
    limit = None if max_memory is None else int(max_memory)
    return {
        "keep": keep,
        "persist_every_ms": int(min(every, 1e9) * 1000),
        "timeout_ms": int(min(timeout, 1e9) * 1000),
        "max_memory": limit,
        "rewind": rewind,
    }
