"""DDP on shards, with a model whose weights count how often each record has been trained on."""

import argparse
import os
import time

import flexor
import torch
import trail
from flexor.shards.torch import ShardedDataset

parser = argparse.ArgumentParser()
parser.add_argument("--records", type=int, default=210)
parser.add_argument("--poison", type=int, default=-1, help="the record that kills the process that reads it")
parser.add_argument("--skip-poisoned", action="store_true")
args = parser.parse_args()


class Records(torch.utils.data.Dataset):
    def __getitem__(self, index):
        if index == args.poison:
            os.abort()
        return index


def as_list(indices):
    """A tensor is fetched from the loader's process. If that dies meanwhile, PyTorch may raise a bare EOFError."""
    return indices


world = flexor.init()
counts = torch.nn.Embedding.from_pretrained(torch.zeros(args.records, 1), freeze=False)
model = torch.nn.parallel.DistributedDataParallel(counts)
optimizer = torch.optim.SGD(counts.parameters(), lr=1)
shards = flexor.Shards(args.records, 10, epochs=2, shuffle=True, skip_poisoned=args.skip_poisoned)
store = flexor.Checkpointer(trail.FOLDER / "checkpoints")
state = {"model": model, "shards": shards}
resumed = store.load(state) or 0

batches = ShardedDataset(Records(), shards, 4, num_workers=1, collate_fn=as_list)
for step, batch in enumerate(batches, resumed + 1):
    (-model(torch.tensor(batch)).sum() * world.size * (batches.shard is not None)).backward()
    optimizer.step()
    optimizer.zero_grad()
    trail.record("step", step=step)
    store.save(step, state)
    if trail.take("crash"):
        os._exit(1)
    time.sleep(0.03)
trail.record("done", counts=counts.weight.round().int().flatten().tolist())
