"""An ordinary DDP script with steps of 50 ms, which logs the time of each and saves after each."""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

folder = Path(sys.argv[1])
node = sys.argv[2]
checkpoint = folder / "checkpoint.pt"

dist.init_process_group("gloo", timeout=timedelta(seconds=10))
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
if checkpoint.exists():
    model.load_state_dict(torch.load(checkpoint))
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())

with (folder / "steps").open("a", buffering=1) as log:
    while True:
        time.sleep(0.05)
        optimizer.zero_grad()
        parallel(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
        log.write(f"{time.time()} {node} {os.getpid()} {dist.get_world_size()} 0\n")
        if dist.get_rank() == 0:
            torch.save(model.state_dict(), checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)
