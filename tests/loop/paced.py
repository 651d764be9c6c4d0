"""A worker like `cases.py`, whose ranks differ in speed.

Their clocks are made up, so that a busy machine changes nothing. A micro-batch moves a rank's clock on by its cost,
and an exchange of gradients by a wait that would drown all costs if it were counted.
"""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cases
import flexor
import torch
import torch.distributed as dist
from training import sample_loss

WAIT = 100.0


def paced(world, costs, later=None, gathers=False, **options):
    """Train with `costs` for each rank, and from step 20 on with the `later` ones."""
    clock = SimpleNamespace(now=0.0)
    shares = []

    def wait(*_):
        clock.now += WAIT

    def loss_of(model, batch):
        clock.now += (later if later and len(shares) > 20 else costs)[world.rank]
        if gathers:
            dist.all_reduce(torch.zeros(1))
        return sample_loss(model, batch)

    def backward(loss, backward=torch.autograd.backward):
        backward(loss)
        wait()

    def exchange(*arguments, exchange=dist.all_to_all_single):
        exchange(*arguments)
        wait()

    class Loop(flexor.Loop):
        def __iter__(self):
            for step in super().__iter__():
                shares.append(step.shares)
                yield step

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch("flexor.loop._timer.time", SimpleNamespace(perf_counter=lambda: clock.now)))
        patches.enter_context(mock.patch("flexor.Loop", Loop))
        patches.enter_context(mock.patch("cases.sample_loss", loss_of))
        patches.enter_context(mock.patch("torch.distributed.all_to_all_single", exchange))
        if "ddp" in options["style"]:
            patches.enter_context(mock.patch("torch.autograd.backward", backward))
        return {**cases.train(world, **options), "shares": shares}


if __name__ == "__main__":
    cases.paced = paced
    cases.main(*map(Path, sys.argv[1:]))
