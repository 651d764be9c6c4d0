"""The errors of checkpoints, and parts of their messages."""

from collections.abc import Collection

ADVICE_ON_DIFFERING = (
    "To change that number, make it the same on all ranks, make a shard a DTensor, or wrap it in flexor.PerRank, "
    "with which an added rank keeps its own"
)


class CheckpointError(RuntimeError):
    """A checkpoint cannot be saved or loaded."""


class DamagedError(CheckpointError):
    """A checkpoint is corrupt or incomplete. An earlier one may still load."""


def short_list(items: Collection[str]) -> str:
    """The first few items, sorted and joined for a message."""
    shown = sorted(items)[:8]
    return ", ".join(shown) + (f" and {len(items) - len(shown)} more" if len(items) > len(shown) else "")
