"""A test copies this beside a script from the manual, which imports it. It disturbs training at exact steps."""

import itertools
import os
import signal
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook


def inject(kill_at, await_resize_at=None):
    """Kill rank 1 in round 1, and hold round 2 for the test to resize it. Steps count from the round's start."""
    steps = itertools.count(1)

    def after_step(*_):
        step = next(steps)
        round_number = os.environ["FLEXOR_ROUND"]
        if round_number == "1" and step == kill_at and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        if round_number == "2" and await_resize_at and step >= await_resize_at:
            Path("awaits-resize").touch()
            time.sleep(0.5)  # A loop stops only between steps, so it must keep taking them.

    register_optimizer_step_post_hook(after_step)
