"""Where checkpoints are kept."""

import os

from .errors import CheckpointError


def default_path() -> str | None:
    """The job's `spec.checkpoint.path`."""
    return os.environ.get("FLEXOR_CHECKPOINT_PATH") or None


def resolved_path(path: str | os.PathLike[str] | None) -> str:
    """Normalise a path to an absolute folder, or to an address without a trailing slash."""
    if not path:
        raise CheckpointError("there is nowhere to keep checkpoints: give a path, or set the job's checkpoint.path")
    text = os.fspath(path)
    return text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text))
