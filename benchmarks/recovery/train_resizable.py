"""The model of `train.py` in a resizable Loop. A micro-batch takes 50 ms, and each of three ranks has one."""

import os
import sys
import time
from pathlib import Path

import flexor
import torch

folder = Path(sys.argv[1])
node = sys.argv[2]

world = flexor.init(resizable=True)
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(2400, 64)
sizes = {"global_batch": 24, "micro_batch": 8, "steps": 10**6}

with (folder / "steps").open("a", buffering=1) as log:
    for step in flexor.Loop(parallel, optimizer, data, **sizes, checkpoint=folder / "saved"):
        for batch in step.batches():
            time.sleep(0.05)
            step.backward(parallel(batch).square().mean())
        optimizer.step()
        log.write(f"{time.time()} {node} {os.getpid()} {world.size} {os.environ['FLEXOR_ROUND']}\n")
