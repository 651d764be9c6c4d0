"""Finds a run's own checkpoints in storage. After a restart they may be at another path than the run was given."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...checkpoint import Checkpointer, CheckpointError, values
from ...checkpoint.contents import Found
from .. import collectives
from ..signals import from_rank_0
from . import job, timestamps
from .identity import AmbiguousRunError, Record
from .run import Run, latest_at, warn

#: The entries of a record that identify its run.
_IDENTIFYING = ("job", "launch", "limit", "label", "rate", "size", "marks", "is_final", "after")


class OwnCheckpoints(NamedTuple):
    store: Checkpointer
    latest: Found | None
    #: Whether the run must start again, because the run that it builds on now has another result.
    is_outdated: bool


def open_checkpoints(run: Run, key: str) -> OwnCheckpoints:
    """Open the run's checkpoints for saving, and move `run.path` to them. It is collective.

    `key` is the entry of a checkpoint's state that holds `Run.record`.
    """
    location = run.location
    if not location.is_numbered and location.number == 1 and job.is_restart_in_job():
        _return_to_dated_path(run, key)
    while True:
        with contextlib.ExitStack() as cleanup:
            store = cleanup.enter_context(contextlib.closing(Checkpointer(run.path, will_save=True)))
            latest = store.peek()
            saved = _record_in(latest, key)
            if not (skipped := _paths_to_skip(run, saved, key)):
                cleanup.pop_all()
                return OwnCheckpoints(store, latest, _is_outdated(run, saved))
        location.number += skipped
        run.path = location.path_at(location.number)


def _return_to_dated_path(run: Run, key: str) -> None:
    """A path with a timestamp is different at each start, so this job's run may be in a folder beside it."""
    folders = from_rank_0(timestamps.earlier_folders(run.path or "") if collectives.rank() == 0 else [])
    records = {folder: _record_at(folder, key) for folder in folders if not latest_at(folder)}
    records = {folder: it for folder, it in records.items() if it.get("launch") == job.launch()}
    if (own := run.identity.own_among(records)) is None:
        return
    warn("this job began the run at %s, so it goes on there, and not at %s", own, run.path)
    run.path = own
    run.location.base = own


def _paths_to_skip(run: Run, saved: Record, key: str) -> int:
    """A script that skips its finished runs after a restart reaches their paths with a later run."""
    if not run.location.is_numbered or "label" not in saved:
        return 0
    trains_on = run.identity.matches(saved) and (not saved["is_final"] or run.limit > saved["limit"])
    if job.is_current(saved["job"]) and saved.get("launch", job.launch()) < job.launch() and not trains_on:
        warn("%s is the path of an earlier call of torchrun, so this run takes the next", run.path)
        return 1
    try:
        skipped = run.identity.runs_to_skip(saved, lambda: list(_later_records(run, key)))
    except AmbiguousRunError:
        raise ValueError(
            f"this job's run at {run.path} had other data, other settings or another `output_dir`, and "
            "Flexor cannot tell whether this is that run or a later one. Give each of the script's runs a "
            "`checkpoint` path of its own, and that path to the one that it belongs to"
        ) from None
    if skipped:
        path = run.location.path_at(run.location.number + skipped)
        warn("%s is of a run that the script has skipped, so this one takes %s", run.path, path)
    return skipped


def _later_records(run: Run, key: str) -> Iterator[Record]:
    for number in itertools.count(run.location.number + 1):
        record = _record_at(run.location.path_at(number), key)
        if "label" not in record:
            return
        yield record


def _is_outdated(run: Run, saved: Record) -> bool:
    if not run.depends_on_previous or saved.get("after") in (None, run.previous_outcome):
        return False
    warn("the run at %s starts again, since an earlier one now has another result", run.path)
    return True


def _record_at(path: str | None, key: str) -> Record:
    """The record at another run's path. It is empty if that is damaged, which is not this run's concern."""
    with contextlib.closing(Checkpointer(path)) as store:
        try:
            return _record_in(store.peek(), key)
        except CheckpointError:
            return {}


def _record_in(found: Found | None, key: str) -> Record:
    """The dict at `key` is stored as one value or, if it holds an object such as a scaler, entry by entry."""
    stored = found.contents.values if found else {}
    if "keys" not in stored.get(key, {}):
        record: Record = values.decode(stored.get(key)) or {}
        return record
    return {name: values.decode(stored[f"{key}/{name}"]) for name in _IDENTIFYING if f"{key}/{name}" in stored}
