"""Keeps a new pod's Python from starting, and so the pod from joining, during `LocalJob.newcomers_held`."""

import contextlib
import os
import time
from pathlib import Path

with contextlib.suppress(FileNotFoundError):
    while os.environ["POD_NAME"] not in Path(os.environ["TRAIL"], "admitted").read_text().split():
        time.sleep(0.05)
