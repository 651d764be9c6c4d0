"""An ordinary DDP script whose one weight is the sum of all its batches, so a step lost or repeated shows in it."""

import argparse
import contextlib
import random
import re
import signal
import time

import torch
import torch._dynamo  # The optimizer imports it anyway. Up here, the standby need not trace its calls, which is slow.
import torch.distributed as dist
import trail

BATCH = 12

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10**9)
parser.add_argument("--save-seconds", type=float, default=0.0, help="between saves")
parser.add_argument("--write-seconds", type=float, default=0.0, help="between the two files of a save")
parser.add_argument("--handler-seconds", type=float, help="handle SIGTERM, and take this long")
parser.add_argument("--evaluate-seconds", type=float, default=0.0, help="of a planted evaluation")
parser.add_argument("--feast-mib", type=int, default=0, help="that the last rank needs for step 10")
parser.add_argument("--pause-seconds", type=float, default=0.05, help="after each step")
parser.add_argument("--work-seconds", type=float, default=0.0, help="in each step, which the ranks share")
args = parser.parse_args()


def on_sigterm(*_):
    trail.record("handler_begin")
    time.sleep(args.handler_seconds)
    trail.record("handler_end")
    raise SystemExit(0)


def save(step):
    """Two files and then a rename, as scripts do."""
    trail.record("save_begin", step=step)
    torch.save({"step": step, "model": model.state_dict()}, trail.FOLDER / "model.new")
    time.sleep(args.write_seconds)
    torch.save({"step": step}, trail.FOLDER / "extra.new")
    (trail.FOLDER / "model.new").replace(trail.FOLDER / "model.pt")
    trail.record("save_end", step=step)


def doze():
    trail.record("doze")
    trail.FOLDER.joinpath("alarm").read_text()  # A pipe, which the test opens to wake it.


def evaluate():
    """Nothing but its use of a processor shows that this is alive, since it holds the GIL."""
    trail.record("evaluate")
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, args.evaluate_seconds)
    with contextlib.suppress(KeyboardInterrupt):
        re.match("(a+)+b", "a" * 99)


if args.handler_seconds is not None:
    signal.signal(signal.SIGTERM, on_sigterm)
trail.record("start")
dist.init_process_group("gloo")
rank = dist.get_rank()
size = dist.get_world_size()

model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
torch.nn.init.zeros_(model.weight)
step = 0
if (trail.FOLDER / "model.pt").exists():
    state = torch.load(trail.FOLDER / "model.pt")
    model.load_state_dict(state["model"])
    step = state["step"]
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

saved_at = time.monotonic()
pause = args.pause_seconds + args.work_seconds / size
while step < args.steps:
    if trail.take("crash"):
        trail.record("crash")
        raise ValueError("a planted bug")
    if trail.take("stray"):
        trail.record("stray")
        dist.barrier()
    if trail.take("doze"):
        doze()
    if trail.take("evaluate"):
        evaluate()
    if trail.take("limp"):
        pause *= 3
    if args.feast_mib and (step, rank) == (9, size - 1):
        trail.record("feast")
        torch.ones(args.feast_mib << 18)
    dist.broadcast(finish := torch.tensor(int(trail.is_told_to_finish())), 0)
    if finish:
        break
    step += 1
    draw = random.Random(step)
    batch = torch.tensor([[draw.random()] for _ in range(BATCH)], dtype=torch.float64)
    optimizer.zero_grad()
    (-parallel(batch[rank::size]).sum() * size).backward()
    optimizer.step()
    trail.record("step", step=step)
    if rank == 0 and time.monotonic() - saved_at >= args.save_seconds:
        save(step)
        saved_at = time.monotonic()
    time.sleep(pause)

trail.record("done", step=step, weight=model.weight.item())
del parallel  # If it holds the last reference to the group, gloo can deadlock.
dist.destroy_process_group()
