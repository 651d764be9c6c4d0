"""Times the pause of a save, and a load from memory, beside a bare copy and PyTorch's own savers. Run it under
`flexor run`, as `make bench-checkpoints` does.

The bare copy is one `copy_` for each tensor, to or from shared memory whose pages are all in place.
"""

import argparse
import functools
import mmap
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import flexor
import psutil
import torch
import torch.distributed.checkpoint as dcp

MIB = 1 << 20
#: Stands for the training before a save, in which the agent prepares and checks its slots.
SECONDS_PER_GIB_BETWEEN = 5.0

State = dict[str, torch.Tensor]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def copy_all(targets: State, sources: State) -> None:
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(sources[name])


def shared_like(state: State, size: int) -> State:
    memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.float32).fill_(1)
    return dict(zip(state, memory.split([tensor.numel() for tensor in state.values()]), strict=True))


def slots_mib() -> float:
    files = Path(f"/proc/{os.getppid()}/fd").iterdir()
    return sum(file.stat().st_size for file in files if "flexor-snapshot" in os.readlink(file)) / MIB


def private_mib() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / MIB


def measure(mib: int, tensors: int, repeats: int, peers: bool, folder: Path) -> dict[str, float]:
    elements = mib * MIB // 4 // tensors
    state: State = {f"layer.{index}": torch.nn.Parameter(torch.rand(elements)) for index in range(tensors)}
    shared = shared_like(state, 4 * elements * tensors)
    times = {}
    pause = functools.partial(time.sleep, max(0.3, SECONDS_PER_GIB_BETWEEN * mib / 1024))
    slots_before = slots_mib()
    private_before = private_mib()

    def record(name: str, work: Callable[[], object]) -> None:
        times.setdefault(name, []).append(seconds(work))

    store = flexor.Checkpointer(folder / "flexor")
    store.load(state)
    for step in range(repeats + 1):
        pause()
        record("bare copy", lambda: copy_all(shared, state))
        record("save" if step else "first save", functools.partial(store.save, step, state, persist=step == repeats))
    store.wait()
    memory = {"snapshots, MiB": slots_mib() - slots_before, "added to the worker, MiB": private_mib() - private_before}

    for _ in range(repeats):
        store.close()
        store = flexor.Checkpointer(folder / "flexor")  # As in a restarted worker, nothing is mapped yet.
        pause()
        record("bare copy back", lambda: copy_all(state, shared))
        state["layer.0"].data.zero_()
        record("load from memory", functools.partial(store.load, state))
        assert torch.equal(state["layer.0"], shared["layer.0"])
    store.close()

    writer = dcp.FileSystemWriter(folder / "dcp", cache_staged_state_dict=True)
    writer.state_dict_cache = shared  # Or it makes its own, which needs a GPU.
    for _ in range(3 if peers else 0):
        began = time.perf_counter()
        future = dcp.async_save(state, storage_writer=writer)
        times.setdefault("dcp.async_save, tuned", []).append(time.perf_counter() - began)
        future.result()
    for _ in range(3 if peers else 0):
        record("torch.save", lambda: torch.save(state, folder / "state.pt"))
    return {**{f"{name}, ms": 1000 * statistics.median(values) for name, values in times.items()}, **memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--tensors", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    flexor.init()
    with tempfile.TemporaryDirectory() as folder:
        figures = measure(args.mib, args.tensors, args.repeats, not args.no_peers, Path(folder))

    print(f"{args.mib} MiB in {args.tensors} tensors, {torch.get_num_threads()} threads")
    for name, value in figures.items():
        bare = figures["bare copy back, ms" if name.startswith(("load", "bare copy back")) else "bare copy, ms"]
        print(f"  {name:28}{value:9.1f}" + (f"{value / bare:8.2f}x" if name.endswith("ms") else ""))


if __name__ == "__main__":
    main()
