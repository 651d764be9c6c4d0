"""Each rank changes one element of a tensor that all began with, and has that back after the last rank's death."""

import os
import signal

import card
import flexor
import torch
import trail
from divided import doze

card.share()
world = flexor.init()
torch.manual_seed(0)
state = {name: torch.rand(3 << 20, device=world.device) for name in ("shared", "own")}
expected = {name: tensor.clone() for name, tensor in state.items()}
expected["own"][world.rank << 20] = -1

store = flexor.Checkpointer()
if store.load(state) is None:
    state["own"][world.rank << 20] = -1
    store.save(1, state, persist=True)
    store.wait()
    if world.rank == world.size - 1:
        trail.record("fault")
        os.kill(os.getpid(), signal.SIGKILL)
    doze()
torch.distributed.all_reduce(torch.ones(1, device=world.device))
torch.testing.assert_close(state, expected, rtol=0, atol=0)
trail.record("done", used_nccl=card.used_nccl())
