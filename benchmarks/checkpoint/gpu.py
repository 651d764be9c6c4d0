"""Times what a snapshot adds to a training step on a GPU, beside tuned `dcp.async_save`. Run it under `flexor run`.

The state is a stack of linear layers with Adam. Steps with and without a save alternate, and each is timed from the
start of the save to the end of the optimizer's step. Steps that are not timed go on until the saver has
finished in the background, since a card at its power limit swings its clock for a while after any rest.
Steps vary by several percent even so, which takes many repeats to average out.
"""

import argparse
import random
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import flexor
import torch
import torch.distributed.checkpoint as dcp

WIDTH = 4096


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=22, help="each has 192 MiB of state")
    parser.add_argument("--step-seconds", type=float, default=0.3, help="at least")
    parser.add_argument("--repeats", type=int, default=60, help="of a snapshot")
    parser.add_argument("--peer-repeats", type=int, default=9, help="of dcp.async_save, which writes for seconds")
    args = parser.parse_args()
    if min(args.repeats, args.peer_repeats) < 2:
        parser.error("a standard error takes at least 2 repeats")
    warnings.simplefilter("ignore", UserWarning)
    device = flexor.init().device
    if device.type != "cuda":
        parser.error("this needs a GPU: cpu.py has the figures for a CPU")

    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(args.layers))).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6, fused=True)
    batch = torch.randn(8192, WIDTH, device=device)
    passes = 1

    def step(save: Callable[[], object] = lambda: None) -> tuple[float, float]:
        """The seconds of the call to `save`, and of all."""
        began = time.perf_counter()
        save()
        pause = time.perf_counter() - began
        for _ in range(passes):
            with torch.autocast("cuda", torch.bfloat16):
                model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        return pause, time.perf_counter() - began

    chance = random.Random(0)

    def measure(name: str, repeats: int, save: Callable[[], object], settle: Callable[[], object]) -> float:
        """Prints what a save adds, and returns the mean."""
        rows = []
        with ThreadPoolExecutor(1) as thread:
            for _ in range(2 + repeats):
                rows.append((step()[1], *step(save)))
                settled = thread.submit(settle)
                step()
                while not settled.done() or chance.random() < 0.3:  # so as not to fall in step with the swings
                    step()
                settled.result()
        plain, pauses, saving = 1000 * torch.tensor(rows[2:]).T
        added = saving - plain
        figures = plain.mean(), added.mean(), added.std() / repeats**0.5, pauses.mean()
        print(f"{name:16}", *(f"{figure:11.1f}" for figure in figures), sep="", flush=True)
        return added.mean().item()

    while min(step()[1], step()[1]) < args.step_seconds:
        passes += 1
    size = 3 * sum(parameter.nbytes for parameter in model.parameters()) / (1 << 30)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {size:.1f} GiB of state; means, in ms")
    print(f"{'':16}", *(f"{column:>11}" for column in ("a step", "added", "its error", "in save")), sep="")
    with tempfile.TemporaryDirectory() as folder:
        store = flexor.Checkpointer(f"{folder}/flexor")
        state = {"model": model, "optimizer": optimizer}
        ours = measure("flexor", args.repeats, lambda: store.save(1, state), store.flush)
        store.save(2, state, persist=True)
        store.wait()

        writer = dcp.FileSystemWriter(f"{folder}/dcp", cache_staged_state_dict=True)
        futures = []
        theirs = measure(
            "dcp.async_save",
            args.peer_repeats,
            lambda: futures.append(dcp.async_save(state, storage_writer=writer)),
            lambda: futures.pop().result(),
        )
    print(f"Flexor adds {ours / theirs:.3f} of what dcp.async_save adds")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
