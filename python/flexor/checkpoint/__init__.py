"""Checkpoints that are saved to memory first, and can be loaded at any number of ranks."""

from .checkpointer import Checkpointer
from .errors import CheckpointError
from .paths import default_path
from .state import PerRank

__all__ = ["CheckpointError", "Checkpointer", "PerRank", "default_path"]
