# train.py: an ordinary DDP script. It knows nothing of Flexor.
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS = int(sys.argv[1])
CHECKPOINT = Path(os.environ.get("FLEXOR_CHECKPOINT_PATH", "checkpoints/plain")) / "latest.pt"


def train(rank: int, size: int) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(4096, 8)
    targets = inputs.sin().sum(dim=1, keepdim=True)
    model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    finished = 0
    if CHECKPOINT.exists():
        saved = torch.load(CHECKPOINT)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        finished = saved["step"]
    print(f"rank {rank} of {size} (pid {os.getpid()}) starts after step {finished}\n", end="")

    parallel = nn.parallel.DistributedDataParallel(model)
    for step in range(finished + 1, STEPS + 1):
        torch.manual_seed(step * size + rank)
        batch = torch.randint(len(inputs), (32,))
        loss = nn.functional.mse_loss(parallel(inputs[batch]), targets[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        time.sleep(0.05)  # Stands in for a real model's work, so that you have time to interfere.

        if rank == 0 and step % 100 == 0:
            print(f"step {step}  loss {loss.item():.4f}")
        if rank == 0 and step % 20 == 0:
            # Write a new file and rename it, so that a kill cannot leave half a checkpoint.
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            CHECKPOINT.parent.mkdir(parents=True, exist_ok=True)
            torch.save(state, CHECKPOINT.with_suffix(".new"))
            CHECKPOINT.with_suffix(".new").replace(CHECKPOINT)

    if rank == 0:
        print(f"final loss {nn.functional.mse_loss(model(inputs), targets).item():.6f}")


dist.init_process_group("gloo")
train(dist.get_rank(), dist.get_world_size())
dist.destroy_process_group()
