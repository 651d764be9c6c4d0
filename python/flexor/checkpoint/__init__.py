"""Checkpoints that go to memory first, and load at any size."""

from .checkpointer import Checkpointer
from .errors import CheckpointError
from .paths import default_path
from .state import PerRank

__all__ = ["CheckpointError", "Checkpointer", "PerRank", "default_path"]
