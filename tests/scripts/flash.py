"""`trainer.py`, on the sampler and the Flash Checkpoint of DLRover's own package."""

import sys
import time

import torch
import torch.distributed as dist
import trail
from dlrover.python.common.multi_process import SharedDict, SharedLock, SharedQueue
from dlrover.trainer.torch.elastic.sampler import ElasticDistributedSampler
from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

BATCH = 12
SAMPLES = int(sys.argv[1])


def serve_once_built(kind, last_attribute):
    """DLRover serves these before it has built them, and drops what comes in between. Its saver then never starts."""
    serve = kind._sync

    def wait_and_serve(shared):
        while not hasattr(shared, last_attribute):
            time.sleep(0.01)
        serve(shared)

    kind._sync = wait_and_serve


serve_once_built(SharedQueue, "_queue")
serve_once_built(SharedDict, "_shared_queue")
serve_once_built(SharedLock, "_id")

dist.init_process_group("gloo")
micro_batch = BATCH // dist.get_world_size()
data = torch.arange(SAMPLES)
sampler = ElasticDistributedSampler(data, shuffle=True)
store = DdpCheckpointer(str(trail.FOLDER / "flash"))
state = store.load_checkpoint() or {"step": 0, "counts": torch.zeros(SAMPLES)}
if "sampler" in state:
    sampler.load_state_dict(state["sampler"])
step = state["step"]
counts = state["counts"].clone()
optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0)

for batch in torch.utils.data.DataLoader(data, batch_size=micro_batch, sampler=sampler):
    if trail.take("crash"):
        trail.record("crash")
        raise ValueError("a planted bug")
    dist.all_reduce(seen := torch.bincount(batch, minlength=SAMPLES))
    counts += seen
    optimizer.step()
    step += 1
    trail.record("step", step=step)
    if step % 5 == 0:
        state = {"step": step, "counts": counts, "sampler": sampler.state_dict(step, micro_batch)}
        store.save_checkpoint(step, state, storage_type=StorageType.DISK)
    time.sleep(0.1)

trail.record("done", counts=sorted(set(counts.tolist())))
