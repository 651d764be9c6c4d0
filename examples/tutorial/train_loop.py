# train_loop.py: the same model and data, trained by flexor.Loop.
import os
import sys
import time

import flexor
import torch
from torch import nn

world = flexor.init()  # Joins the process group, and chooses the device.

torch.manual_seed(0)
inputs = torch.randn(4096, 8)
targets = inputs.sin().sum(dim=1, keepdim=True)
dataset = torch.utils.data.TensorDataset(inputs, targets)
model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)).to(world.device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

# Making the loop loads the latest checkpoint, if there is one.
loop = flexor.Loop(model, optimizer, dataset, global_batch=64, micro_batch=16, steps=int(sys.argv[1]), exact=True)
print(f"rank {world.rank} of {world.size} (pid {os.getpid()}) starts after step {loop.finished_steps}\n", end="")

for step in loop:
    for x, y in step.batches():  # This rank's share of the 64 samples.
        step.backward(nn.functional.mse_loss(model(x), y))
    optimizer.step()
    time.sleep(0.05)  # Stands in for a real model's work.

    if world.rank == 0 and (step.index + 1) % 100 == 0:
        print(f"step {step.index + 1}  loss {step.loss:.4f}")

if world.rank == 0:
    print(f"final loss {nn.functional.mse_loss(model.cpu()(inputs), targets).item():.6f}")
