"""`flexor.Checkpointer`: the steps of a save and of a load."""

import contextlib
import gc
import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from .. import strategy
from ..runtime import agent
from . import boxes, joining, restoring, writing
from .background import Background
from .contents import Found, Targets
from .errors import CheckpointError
from .finding import Finder
from .history import History
from .keeper import Keeper
from .paths import default_path, resolved_path
from .plan import Plan, expected_size, signature
from .ranks import Ranks
from .reading import Reader
from .rerun_guard import RerunGuard
from .settling import LastSnapshot
from .state import Flat

#: How long a rank waits for storage before it runs a collective, which is the only way to notice that another rank
#: died.
_STORAGE_POLL_MS = 500


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause garbage collection.

    The objects that are created for each tensor would trigger full collections, which take 0.1 s or more in a large
    script.
    """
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
        persist_every: The seconds between automatic persists. Default: the job's, else 300.
        max_memory: The most bytes of snapshots in one pod. Default: what its memory limit leaves.
        timeout: The seconds to wait for other ranks, peers or storage.
        will_save: Make sure now, and not at the first save, that no other job is using `path`.
        overlap: Copy from a GPU while the next step runs, using the GPU's spare memory as a buffer.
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
        settings = joining.keeper_settings(self.path, keep, persist_every, max_memory, timeout)
        self._ranks = Ranks(timeout)
        self._keeper = Keeper(timeout)
        self._timeout = timeout
        self._copier = writing.Copier(overlap)
        self._background = Background(self._keeper)
        self._plan: Plan | None = None
        self._remember(History())
        self._saves = 0
        self._busy_until = 0.0
        #: Whether a training loop would resume from these snapshots. If so, the agent counts them as progress.
        self._saves_count_as_progress = will_save
        self._rerun_guard = None if path else RerunGuard(self.path)

        pod = joining.join(self._keeper, self._ranks, self.path, settings, will_save)
        self._reader = Reader(self._keeper, pod)
        self._finder = Finder(self.path, self._keeper, self._ranks, self._reader)
        self._owns_path = False
        if will_save:
            try:
                self._claim_path(is_at_start=True)
            except CheckpointError:
                self.close()
                raise

    @torch.no_grad()
    @_gc_paused()
    def load(self, state: MutableMapping[str, Any], *, step: int | None = None) -> int | None:
        """Fill `state` in place from the latest checkpoint, or from that of `step`, and return its step.

        It returns None only when there is nothing to resume. If a checkpoint is damaged, it warns and tries the one
        before. If all are damaged, it raises.
        """
        self._last.settle()
        flat = Flat(state, self._ranks.rank)
        if self._rerun_guard and step is None:
            self._rerun_guard.before_load(flat.optimizers.values())
        self._history.changes.before_load(flat)
        size: int | None = None

        def restore(found: Found) -> None:
            nonlocal size
            size = self._restore(state, flat, found)

        if found := self._finder.latest_intact(step, restore):
            self._keeper.ask("resumed")
            if self._rerun_guard:
                self._rerun_guard.after_load(found.step)
        self._history.loaded_values.after_load(flat, found.contents if found else None)
        self._plan = None
        self._last.stamp = 0
        if size is None:
            flat = Flat(state, self._ranks.rank) if found else flat
            self._plan = Plan(flat, self._ranks, self._history)
            size = expected_size(flat, self._plan, self._ranks)
        self._busy_until = time.monotonic() + self._timeout
        self._background.save_is_expected.clear()
        self._background.start(self._background.preparation(flat, size))
        return None if found is None else found.step

    def peek(self, *, step: int | None = None) -> Found | None:
        """The checkpoint that `load` would try first.

        It reads no tensors, so `load` may still find damage and take an earlier checkpoint.
        """
        self._last.settle()
        return self._finder.latest_intact(step, lambda found: None)

    @torch.no_grad()
    @_gc_paused()
    def read(self, choose: Callable[[Found], Targets], *, step: int | None = None) -> Found | None:
        """`load` for adapters: it fills the tensors that `choose` names, which must have the stored shapes."""
        self._last.settle()

        def fill(found: Found) -> None:
            self._ranks.each(lambda: self._reader.fill(_loadable(choose(found), found), found.contents))

        if found := self._finder.latest_intact(step, fill):
            self._keeper.ask("resumed")
            self._last.stamp = 0
        return found

    @torch.no_grad()
    @_gc_paused()
    def save(self, step: int, state: Mapping[str, Any], persist: bool = False) -> None:
        """Copy `state` to memory as the snapshot of `step`. With `persist`, it goes on to storage in the background.

        It first waits until the last snapshot is replicated. The script may change anything once it returns.
        """
        if not 0 <= (step := operator.index(step)) < 1 << 53:
            raise ValueError(f"step must be a count of steps, from 0 up, and is {step}")
        if self._rerun_guard:
            self._rerun_guard.before_save(step)
        report_end = agent.begin_save(step if self._saves_count_as_progress else None)
        try:
            self._history.ownership.drop_unowned(self._ranks)
            self._save(step, Flat(state, self._ranks.rank), persist, report_end)
        except BaseException:
            report_end(False)
            raise
        self._busy_until = time.monotonic() + self._timeout

    def is_busy(self) -> bool:
        """Whether a save would have to wait for this rank's last save, or for its memory. It is not collective.

        After `timeout` it returns False, so that the caller tries a save, which then reports what is stuck.
        """
        self._background.save_is_expected.set()
        if time.monotonic() > self._busy_until:
            return False
        if self._background.is_running:
            return True
        return not self._background.has_failed and not self._keeper.ask("settle", max_wait_ms=0)["settled"]

    def flush(self) -> None:
        """Wait until the last snapshot is complete in memory, and replicated."""
        self._last.settle()

    def wait(self, timeout: float | None = None) -> None:
        """Wait until every requested persist is durable. If one fails, raise an error with the reason.

        Failed writes are retried for `timeout` seconds. The default is the Checkpointer's `timeout`.
        """
        self._last.settle()
        deadline = time.monotonic() + (self._timeout if timeout is None else timeout)

        def is_pending() -> bool:
            why = self._keeper.ask("wait", max_wait_ms=_STORAGE_POLL_MS).get("why")
            if why and time.monotonic() > deadline:
                raise CheckpointError(why)
            return bool(why)

        try:
            while self._ranks.first(is_pending):
                pass
            self._last.check_is_finite()
        except CheckpointError:
            with contextlib.suppress(CheckpointError):
                self._keeper.ask("acknowledge_failure")  # The script gets the error, and decides what to do about it.
            raise
        if self._rerun_guard:
            self._rerun_guard.finish()

    def close(self) -> None:
        """Disconnect from the keeper. It keeps its snapshots, and finishes its persists."""
        try:
            self._background.join()
        finally:
            self._keeper.close()

    def _remember(self, history: History) -> None:
        self._history = history
        self._last = LastSnapshot(self._keeper, self._ranks, self._background, history.latest, self._timeout)

    def _claim_path(self, is_at_start: bool) -> None:
        """Raise if another run owns the path. If storage does not answer, each save tries again until it does."""
        reply = self._ranks.first(lambda: self._keeper.ask("own", is_at_start=is_at_start))
        self._owns_path = reply["reply"] == "done"

    def _save(self, step: int, flat: Flat, persist: bool, report_end: Callable[[bool], None]) -> None:
        settlement = self._last.settle(step, is_changed=self._plan is None or self._plan.signature != signature(flat))
        if not self._owns_path:
            self._claim_path(is_at_start=False)
        if settlement.needs_plan or self._plan is None:
            self._plan = Plan(flat, self._ranks, self._history)
        self._plan.review(flat, thoroughly=persist)
        self._history.latest.differing = self._plan.differing
        header, values = self._plan.frame(flat)
        sources = self._plan.sources(flat)
        self._last.check_for_divergence(step, lambda: writing.first_non_finite(header, sources))
        self._last.stamp = settlement.stamp
        self._saves += 1
        wanted = {"step": step, "bytes": header.part_size, "persist": persist, "strategy": strategy.in_force()}
        reservation = self._keeper.ask("reserve", **settlement._asdict(), **wanted, is_common=self._plan.is_common)

        def seal() -> None:
            self._keeper.ask("seal")
            report_end(True)

        if reservation["reply"] == "memory":
            pending = self._copier.copy(reservation["slot"], header, values, sources)
            work = [pending, seal] if pending else []
            if not pending:
                seal()
            if self._saves == 1:
                work.append(self._background.preparation(flat, header.part_size))
            self._background.start(*work)
        elif reservation["reply"] == "skip":
            report_end(False)
        elif key := writing.first_non_finite(header, sources):
            self._keeper.ask("non_finite", key=key)
            report_end(False)
        else:
            retry_seconds = self._timeout if persist else 0
            report_end(writing.stream(self._keeper, header, values, sources, retry_seconds))

    def _restore(self, state: MutableMapping[str, Any], flat: Flat, found: Found) -> int | None:
        """Fill `state`, and return the size of this rank's next part.

        If that size is unknown without a new Plan, all ranks return None.
        """
        ranks = self._ranks
        is_all_used = restoring.restore(state, flat, found, self._history, ranks, self._reader.fill)
        sizes = found.contents.sizes
        return sizes[ranks.rank] if is_all_used and len(sizes) == ranks.size else None


def history_of(store: Checkpointer) -> History:
    return store._history


def continuing(path: str, history: History) -> Checkpointer:
    """A Checkpointer for ranks that go on in a new round with the state that they have. It is collective.

    Unlike one that will load, it does not fail if storage is away: the state is then only here.
    """
    store = Checkpointer(path)
    history.ownership.agree_again()
    store._remember(history)
    store._saves_count_as_progress = True
    return store


def _loadable(targets: Targets, found: Found) -> Targets:
    contents = found.contents
    saved = ((it.key, tensor) for key, tensor in targets if (it := contents.tensor(key)))
    if keys := {key for key, tensor in saved if not contents.is_loadable(key, boxes.held(tensor, key))}:
        raise restoring.differing_ranks_error(keys, contents, found.step)
    return targets
