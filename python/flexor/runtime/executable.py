"""Finds the `flexor` executable, which keeps checkpoints and reads strategies."""

import os
import shutil
import sys


def find_executable() -> str | None:
    """The executable of this worker's agent, else the one beside this Python, else one on PATH."""
    agents = os.environ.get("FLEXOR_EXECUTABLE", "")
    return (
        shutil.which(agents) or shutil.which("flexor", path=os.path.dirname(sys.executable)) or shutil.which("flexor")
    )
