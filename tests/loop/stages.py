"""Two loops with no path. One rank stops the first, and is killed in the second. Argument: a folder for the results."""

import os
import signal
import sys
from pathlib import Path

import flexor
import torch
from toy import Toy

world = flexor.init()
folder = Path(sys.argv[1])
is_restart = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"

first = Toy(steps=9)
steps = []
for step in first.loop:
    first.take(step)
    steps.append(step.index)
    if step.index == 2 and world.rank == 1:
        first.loop.stop()

second = Toy(steps=6, seed=1, snapshot_every=1, state=(state := {}))
for step in second.loop:
    if step.index == 4 and world.rank == 1 and not is_restart:
        os.kill(os.getpid(), signal.SIGKILL)
    second.take(step)
    if world.rank == 0:
        state["taken"] = state.get("taken", 0) + 1
    steps.append(step.index)
torch.save({**state, "steps": steps, "weights": [first.model.weight, second.model.weight]}, folder / f"{world.rank}.pt")
