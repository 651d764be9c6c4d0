"""DDP on shards, with a model whose weights count how often each record has been trained on."""

import argparse
import os
import time

import flexor
import torch
import trail
from flexor.shards.torch import ShardedDataset

parser = argparse.ArgumentParser()
parser.add_argument("--records", type=int, default=200)
parser.add_argument("--poison", type=int, default=-1, help="the record that cannot be read")
parser.add_argument("--skip-poisoned", action="store_true")
args = parser.parse_args()


class Records(torch.utils.data.Dataset):
    def __getitem__(self, index):
        if index == args.poison:
            raise ValueError("a record is bad")
        return index


world = flexor.init()
counts = torch.zeros(args.records, dtype=torch.int64)
shards = flexor.Shards(args.records, 10, epochs=2, shuffle=True, skip_poisoned=args.skip_poisoned)
store, state = flexor.Checkpointer(trail.FOLDER / "checkpoints"), {"counts": counts, "shards": shards}
step = store.load(state) or 0

batches = iter(ShardedDataset(Records(), shards, 4, num_workers=1))
while True:
    batch, update = next(batches, None), torch.zeros_like(counts)
    if batch is not None:
        update[batch] = 1
    torch.distributed.all_reduce(update)
    if not update.any():
        break
    counts += update
    step += 1
    trail.record("step", step=step)
    if step % 5 == 0:
        store.save(step, state)
    if trail.take("crash"):
        os._exit(1)
    time.sleep(0.05)
trail.record("done", counts=counts.tolist())
