"""Introduces the ranks' keepers to each other, and gives them a Checkpointer's settings."""

import operator
import os

from .errors import CheckpointError
from .keeper import PROTOCOL, Keeper, Message
from .paths import default_path, resolved_path
from .ranks import Ranks


def join(keeper: Keeper, ranks: Ranks, path: str, settings: Message, will_save: bool) -> list[int]:
    """Return the ranks that share this rank's keeper. It is collective."""
    options = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    hello = {"version": PROTOCOL, "path": path, "options": options, "rank": ranks.rank}
    replies: list[Message] = ranks.each(lambda: {**keeper.ask("hello", **hello), "path": path})
    if len(paths := {reply["path"] for reply in replies}) > 1:
        raise CheckpointError(f"the ranks give different paths ({' and '.join(sorted(paths)[:2])}): give all one")
    members = [reply["member"] for reply in replies]
    keeper.ask(
        "join",
        members=list({member["address"]: member for member in members}.values()),
        secret=replies[0]["secret"],
        epoch=max(reply["clock"] for reply in replies),
        parts=ranks.size,
        settings=settings,
        will_save=will_save,
    )
    return [rank for rank, member in enumerate(members) if member == members[ranks.rank]]


def keeper_settings(
    path: str, keep: int | None, every: float | None, max_memory: int | None, timeout: float
) -> Message:
    """Validate a Checkpointer's arguments, and fill in the missing ones from the job's settings."""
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
        # Each `flexor local` gets a new UID, so use the job's name: a rerun must not rewind a second time.
        if job.startswith("local-"):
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
