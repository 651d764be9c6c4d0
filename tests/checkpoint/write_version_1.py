"""What wrote `version-1`, on two ranks. A new version of the format gets a folder and a test of its own."""

import sys

import flexor
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

flexor.init()
model = nn.Sequential(nn.Embedding.from_pretrained(torch.arange(15.0).view(5, 3), False), nn.Linear(3, 5, bias=False))
model[1].weight = model[0].weight
optimizer = torch.optim.SGD(fully_shard(model).parameters(), lr=0.5, momentum=0.9)
model[0].weight.grad = torch.ones_like(model[0].weight)
optimizer.step()

half = torch.tensor([1.5, -2], dtype=torch.bfloat16)
notes = {"best": (7, float("inf")), 1: b"\0"}
flexor.Checkpointer(sys.argv[1]).save(42, {"model": model, "optimizer": optimizer, "half": half, "notes": notes})
