"""A resizable Loop whose model and `state` show any micro-batch that counts twice. It trains until told to finish.

A worker dies at one of `POINTS` when the test plants that name for its pod.
"""

import argparse
import contextlib
import os
import signal
import time

import flexor
import torch
import torch.distributed as dist
from flexor.checkpoint import Checkpointer
from flexor.loop._in_place import InPlace
from flexor.runtime import rejoin
from torch import nn

#: Where a fault can strike: before or after a call.
POINTS = {
    "before-commit": (InPlace, "commit"),
    "after-commit": (InPlace, "commit"),
    "before-step-end": (InPlace, "end_step"),
    "after-step-end": (InPlace, "end_step"),
    "before-snapshot": (Checkpointer, "save"),
    "after-snapshot": (Checkpointer, "save"),
    "before-meeting": (rejoin.Rejoiner, "_meet"),
    "after-meeting": (rejoin.Rejoiner, "_meet"),
    "before-sending": (rejoin.Rejoiner, "_send_parcel"),
    "before-receiving": (rejoin.Rejoiner, "_receive_parcel"),
    "before-settling": (InPlace, "settle"),
    "after-settling": (InPlace, "settle"),
}


class Net(nn.Module):
    def __init__(self, has_statistics):
        super().__init__()
        norm = nn.BatchNorm1d(16) if has_statistics else nn.LayerNorm(16)
        self.layers = nn.Sequential(nn.Linear(8, 16), norm, nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, batch):
        return (self.layers(batch).squeeze(1) - batch.sum(1).sin()).square().mean()


def train(style, exact, steps, on_step=lambda loop, step, state: None, on_batch=lambda: None, **options):
    """Return the model's tensors and the loop's `state`."""
    torch.manual_seed(0)
    data = torch.randn(1000, 8)
    net = Net(has_statistics=exact)
    model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-4) if style == "ddp" else net
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    state = {"begun": 0, "attempts": 0, "ended": [0], "sum": torch.zeros(())}
    loop = flexor.Loop(
        model, optimizer, data, global_batch=20, micro_batch=4, steps=steps, state=state, exact=exact, **options
    )
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    for step in loop:
        state["begun"] += 1
        before = state["attempts"]
        for batch in step.batches():
            if state["attempts"] == before:
                state["attempts"] += 1
                state["sum"] += 1
            assert state["sum"] == state["attempts"] == state["begun"]
            loss = model(batch)
            on_batch()
            step.backward(loss)
        optimizer.step()
        decay.step()
        state["ended"][0] += 1
        on_step(loop, step, state)
    return net.state_dict(), state


def plant(name, owner, method):
    original = getattr(owner, method)

    def with_fault(*args, **kwargs):
        if name.startswith("before"):
            die_if_told(name)
        result = original(*args, **kwargs)
        if name.startswith("after"):
            die_if_told(name)
        return result

    setattr(owner, method, with_fault)


def die_if_told(name):
    if trail.take(name):
        trail.record("fault", name=name)
        os.kill(os.getpid(), signal.SIGKILL)


def on_batch():
    die_if_told("in-batch")
    time.sleep(args.sleep)


def on_step(loop, step, state):
    assert (world.rank, world.size) == (dist.get_rank(), dist.get_world_size())
    trail.record("step", step=step.index + 1, retries=step.retries)
    if trail.take("corrupt"):
        state["ended"].append("stray")
    if trail.take("evaluate"):
        time.sleep(3)
        trail.record("evaluated")
    while (trail.FOLDER / "rest").exists():
        time.sleep(0.1)
    if args.reports:
        dist.all_reduce(count := torch.ones(()))
        assert count == world.size
    if trail.is_told_to_finish():
        loop.stop()


if __name__ == "__main__":
    import trail

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--style", choices=["plain", "ddp"], default="ddp")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--sleep", type=float, default=0.01, help="the seconds that a micro-batch takes")
    parser.add_argument("--snapshot-every", type=int, default=5)
    parser.add_argument("--reports", action="store_true", help="run collectives before the loop and in each step")
    args = parser.parse_args()

    for point, place in POINTS.items():
        plant(point, *place)
    world = flexor.init(resizable=True)
    trail.record("start")
    dist.barrier()
    with contextlib.suppress(FileNotFoundError):
        if os.environ.get("FLEXOR_JOINING") and (trail.FOLDER / "refuse-joiners").stat():
            raise ValueError("no joiners")
    if args.reports:
        dist.broadcast_object_list([0])
    weights, state = train(args.style, args.exact, 10**9, on_step, on_batch, snapshot_every=args.snapshot_every)
    if world.rank == 0:
        torch.save((weights, state), trail.FOLDER / "result.pt")
    trail.record("done", step=state["begun"])
