"""One GPT with 109 MB of weights and Adam's state, trained as each system would have it. `goodput.py` runs this."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from model import GPT, VOCABULARY
from torch.nn.parallel import DistributedDataParallel

NODES = 3
MICRO_BATCH = 2
CONTEXT = 64
#: For a collective whose peer has gone silent.
PATIENCE = timedelta(seconds=10)

system = sys.argv[1]
folder = Path(sys.argv[2])
node = sys.argv[3]
save_every = int(sys.argv[4])
torch.manual_seed(0)
model = GPT(CONTEXT, width=384, layers=5)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
data = torch.randint(VOCABULARY, (6000, CONTEXT + 1))


def loss_of(module: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(module(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def any_batch() -> torch.Tensor:
    return data[torch.randint(len(data), (MICRO_BATCH,))]


@contextlib.contextmanager
def logged() -> Iterator[dict[str, int]]:
    """Log a step, if the block says its `index` and its `micro_batches` on all nodes."""
    began = time.time()
    step = {}
    yield step
    if step:
        with (folder / "steps").open("a") as log:
            log.write(f"{node} {step['index']} {step['micro_batches']} {began} {time.time()}\n")


def state(step: int) -> dict[str, Any]:
    return {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}


def resume(saved: dict[str, Any] | None) -> int:
    if not saved:
        return 0
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return int(saved["step"])


def plain_steps(first: int) -> Iterator[int]:
    """Train with DDP, and yield the count of steps whenever a save is due."""
    parallel = DistributedDataParallel(model)
    for index in itertools.count(first):
        with logged() as step:
            loss_of(parallel, any_batch()).backward()
            optimizer.step()
            optimizer.zero_grad()
            step |= {"index": index, "micro_batches": dist.get_world_size()}
        if (index + 1) % save_every == 0:
            yield index + 1


def under_flexor() -> None:
    import flexor

    flexor.init(resizable=True)
    sizes = {"global_batch": NODES * MICRO_BATCH, "micro_batch": MICRO_BATCH, "steps": 10**6}
    for turn in flexor.Loop(model, optimizer, data, **sizes, checkpoint=folder / "saved"):
        with logged() as step:
            turn.run(loss_of)
            optimizer.step()
            optimizer.zero_grad()
            step |= {"index": turn.index, "micro_batches": NODES}


def under_torchrun() -> None:
    dist.init_process_group("gloo", timeout=PATIENCE)
    path = folder / "saved.pt"
    for done in plain_steps(resume(torch.load(path) if path.exists() else None)):
        if dist.get_rank() == 0:
            torch.save(state(done), path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)


def under_dlrover() -> None:
    from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

    dist.init_process_group("gloo", timeout=PATIENCE)
    store = DdpCheckpointer(str(folder / "saved"))
    for done in plain_steps(resume(store.load_checkpoint())):
        # A new node has nothing in memory, so all go back to what is on disk. That is written in the background.
        store.save_checkpoint(done, state(done), storage_type=StorageType.DISK)


def under_torchft() -> None:
    import torchft

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=PATIENCE),
        state_dict=lambda: state(0),
        load_state_dict=resume,
        min_replica_size=NODES - 1,
        replica_id=node,
        timeout=PATIENCE,
        store_addr="127.0.0.1",
        store_port=store.port,
        rank=0,
        world_size=1,
        hostname="127.0.0.1",
    )
    # Its DDP wrapper fails an assertion when a peer dies during an all-reduce, so the gradients go as one buffer.
    parameters = list(model.parameters())
    guarded = torchft.Optimizer(manager, optimizer)
    gradients = torch.zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, part in zip(parameters, gradients.split([it.numel() for it in parameters]), strict=True):
        parameter.grad = part.view_as(parameter)
    while True:
        with logged() as step:
            index = manager.current_step()
            guarded.zero_grad(set_to_none=False)
            loss_of(model, any_batch()).backward()
            manager.allreduce(gradients).wait()
            guarded.step()
            if manager.current_step() == index + 1:
                step |= {"index": index, "micro_batches": manager.num_participants()}


def die_when_told() -> None:
    while True:
        with contextlib.suppress(FileNotFoundError):
            (folder / f"kill.{node}").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.1)


threading.Thread(target=die_when_told, daemon=True).start()
{"flexor": under_flexor, "torchrun": under_torchrun, "dlrover": under_dlrover, "torchft": under_torchft}[system]()
