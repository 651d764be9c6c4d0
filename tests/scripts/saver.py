"""`trainer.py` on flexor.Checkpointer. It saves after every step, and every rank's part is needed to load."""

import argparse
import os
import random
import signal
import time

import flexor
import torch
import torch._dynamo  # As in `trainer.py`.
import torch.distributed as dist
import trail

BATCH = 12

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--ballast-mib", type=int, default=1, help="state whose every element is the step")
parser.add_argument("--frozen-mib", type=int, default=0, help="state that no step changes")
parser.add_argument("--evaluation-mib", type=int, help="what it takes for a moment, when told to evaluate")
parser.add_argument("--max-memory-mib", type=int)
args = parser.parse_args()


def die_once_the_others_have_saved(*_):
    while trail.count("saved", step=step, round=int(os.environ["FLEXOR_ROUND"])) < world.size - 1:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def evaluate():
    outputs = []
    for _ in range(30):
        outputs.append(torch.ones(args.evaluation_mib // 30 << 18))
        time.sleep(0.05)
    trail.record("evaluated")


world = flexor.init()
weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
ballast = torch.zeros(args.ballast_mib << 8, 1024)
optimizer = torch.optim.SGD([weight], lr=1.0)
state = {"weight": weight, "optimizer": optimizer, "ballast": ballast}
frozen = torch.arange(args.frozen_mib << 18, dtype=torch.int32)
if args.frozen_mib:
    state["frozen"] = frozen.clone()
store = flexor.Checkpointer(max_memory=args.max_memory_mib and args.max_memory_mib << 20)
step = store.load(state) or 0
assert ballast.min() == ballast.max() == step and torch.equal(state.get("frozen", frozen), frozen)
trail.record("loaded", step=step, package=flexor.__file__)

while step < args.steps:
    dist.broadcast(orders := torch.tensor([trail.is_told_to_finish(), trail.take("persist")]).int(), 0)
    if orders[0]:
        break
    step += 1
    draw = random.Random(step)
    batch = torch.tensor([draw.random() for _ in range(BATCH)], dtype=torch.float64)
    weight.grad = -batch[world.rank :: world.size].sum()
    dist.all_reduce(weight.grad)
    optimizer.step()
    ballast.fill_(step)
    trail.record("step", step=step)

    if trail.take("die-in-save"):  # Once the ranks have agreed on the snapshot, and before this one has its part.
        trail.record("die-in-save", step=step)
        flexor.checkpoint.writing.Copier.copy = die_once_the_others_have_saved
    store.save(step, state, persist=bool(orders[1]))
    trail.record("saved", step=step, persist=bool(orders[1]))
    if trail.take("evaluate"):
        evaluate()
    time.sleep(0.05)

trail.record("done", step=step, weight=weight.item())
