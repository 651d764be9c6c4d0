"""The example's GPT, tiny and with dropout, on `flexor.Loop`. It leaves its last weights in the trail's `weights.pt`.

With `--gated` it waits after as many steps as the trail's file `allowed` says, until the test raises that number or
says to finish. So a test has all the time it needs, and the number of steps is still fixed.
"""

import argparse
import sys
import time
from pathlib import Path

import flexor
import torch
import trail
from flexor.runtime import agent
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import TensorDataset

# On a cluster, the example is copied beside this file.
HERE = Path(__file__).parent
sys.path[1:1] = [str(HERE / "gpt"), str(HERE.parent.parent / "examples" / "gpt")]

from model import GPT  # noqa: E402
from train import read_text  # noqa: E402
from train_loop import loss_of  # noqa: E402

CONTEXT = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--style", choices=["plain", "ddp", "fsdp"], default="plain")
parser.add_argument("--exact", action="store_true")
parser.add_argument("--gated", action="store_true")
parser.add_argument("--samples", type=int, default=800, help="in an epoch, of which a step takes 8")
parser.add_argument("--epochs", type=int, default=1)
args = parser.parse_args()


def may_begin(step):
    allowed = trail.FOLDER / "allowed"
    if not args.gated or trail.is_told_to_finish() or (allowed.exists() and step.index < int(allowed.read_text())):
        return True
    return agent.loop_channel.wants_pause()  # A planned stop waits for the end of this step.


world = flexor.init()
sequences = read_text(None, CONTEXT).unfold(0, CONTEXT + 1, CONTEXT)[: args.samples]
torch.manual_seed(0)
model = gpt = GPT(CONTEXT, width=16, layers=1, dropout=0.1).to(world.device)
if args.style == "ddp":
    model = nn.parallel.DistributedDataParallel(gpt)
elif args.style == "fsdp":
    for unit in (*gpt.blocks, gpt):
        fully_shard(unit)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=True)  # Unfused, it is slow on DTensors.
warmup = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=20)

loop = flexor.Loop(
    model,
    optimizer,
    TensorDataset(torch.arange(args.samples), sequences),
    global_batch=8,
    micro_batch=3,
    epochs=args.epochs,
    snapshot_every=1,
    state={"warmup": warmup},
    exact=args.exact,
)
trail.record("resume", step=loop.finished_steps)
for step in loop:
    while not may_begin(step):
        time.sleep(0.01)
    began = time.monotonic()
    samples = []
    for ids, batch in step.batches():
        step.backward(loss_of(model, batch))
        samples += [] if step.is_padding else ids.tolist()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    warmup.step()
    seconds = time.monotonic() - began
    trail.record("step", step=step.index + 1, epoch=step.epoch, samples=samples, loss=step.loss, seconds=seconds)

weights = {name: it.full_tensor() if isinstance(it, DTensor) else it for name, it in gpt.state_dict().items()}
if world.rank == 0:
    torch.save(weights, trail.FOLDER / "weights.pt")
trail.record("done", step=loop.finished_steps)
