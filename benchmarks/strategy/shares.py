"""Trains on two pools under `flexor local`, one at half speed, and compares even and weighted shares with the ideal.

The slow pool computes each micro-batch twice, once on a copy of the model. The ideal is the sum of what the ranks
compute on their own, with no exchange of gradients and no optimizer. Each pool has one worker, which wants a free core.
On a busy machine, `--sleep` stands in for devices: a tiny model, and a fixed wait for each pass.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import flexor
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

#: How many times each pool computes a micro-batch.
POOLS = {"fast": 1, "slow": 2}
STYLES = ("plain", "ddp", "exact")
WIDTH = 128
TOKENS = 256
MICRO_BATCH = 8
MICRO_BATCHES = 12
#: Left out of the timing. Loop needs 13 steps to settle on its shares.
WARM_UP_STEPS = 20


class Run(NamedTuple):
    samples_per_second: float
    shares: tuple[int, ...]
    weights: Tensor


class Trainee:
    def __init__(self, device: torch.device) -> None:
        self._sleep = float(os.environ["SLEEP_S"])
        torch.manual_seed(0)
        layers = [layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
        self.model = nn.Sequential(*layers).to(device)
        self.data = torch.randn(2 * MICRO_BATCH * MICRO_BATCHES, 1 if self._sleep else TOKENS, WIDTH)
        self._copies = [copy.deepcopy(self.model) for _ in range(int(os.environ["REPEATS"]) - 1)]

    def loss_of(self, model: nn.Module, batch: Tensor) -> Tensor:
        time.sleep(self._sleep * (1 + len(self._copies)))
        for each in self._copies:
            nn.functional.mse_loss(each(batch), batch).backward()
        return nn.functional.mse_loss(model(batch), batch)


def ideal(device: torch.device, seconds: float = 3.0) -> float:
    """Samples a second."""
    trainee = Trainee(device)
    samples = 0
    dist.barrier()
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        loss = trainee.loss_of(trainee.model, trainee.data[:MICRO_BATCH].to(device))
        loss.backward()
        loss.item()
        samples += MICRO_BATCH
    dist.all_reduce(rate := torch.tensor(samples / elapsed, device=device))
    return rate.item()


def train(device: torch.device, style: str, balance: bool, steps: int) -> Run:
    trainee = Trainee(device)
    model = DistributedDataParallel(trainee.model) if style == "ddp" else trainee.model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    global_batch = MICRO_BATCH * MICRO_BATCHES
    loop = flexor.Loop(
        model,
        optimizer,
        trainee.data,
        global_batch=global_batch,
        micro_batch=MICRO_BATCH,
        steps=WARM_UP_STEPS + steps,
        exact=style == "exact",
        balance=balance,
        snapshot_every=10**9,
    )
    for step in loop:
        if step.index == WARM_UP_STEPS:
            began = time.perf_counter()
        step.run(trainee.loss_of)
        optimizer.step()
    rate = steps * global_batch / (time.perf_counter() - began)
    return Run(rate, step.shares, nn.utils.parameters_to_vector(model.parameters()).detach())


def work(styles: list[str], steps: int, report: Path) -> None:
    warnings.filterwarnings("ignore", "Loop has nowhere to save")
    world = flexor.init()
    lines = [
        "| model | ideal, samples/s | even | weighted | shares | greatest difference of a weight |",
        "|---|--:|--:|--:|---|--:|",
    ]
    ideal(world.device, seconds=1.0)
    for style in styles:
        before = ideal(world.device)
        even, weighted = (train(world.device, style, balance, steps) for balance in (False, True))
        best = (before + ideal(world.device)) / 2
        lines.append(
            f"| {style} | {best:.0f} | {even.samples_per_second / best:.1%} | {weighted.samples_per_second / best:.1%} "
            f"| {weighted.shares} | {(even.weights - weighted.weights).abs().max():.1e} |"
        )
    if world.rank == 0:
        report.write_text("\n".join(lines))


def manifest(command: list[str], sleep: float) -> dict[str, Any]:
    def pool(repeats: int) -> dict[str, Any]:
        variables = {"REPEATS": repeats, "SLEEP_S": sleep, "OMP_NUM_THREADS": 1}
        env = [{"name": name, "value": str(value)} for name, value in variables.items()]
        main = {"name": "main", "image": "none", "command": command, "env": env}
        return {"replicas": 1, "template": {"spec": {"containers": [main]}}}

    return {
        "apiVersion": "elastic.iml.github.io/v1alpha1",
        "kind": "ElasticJob",
        "metadata": {"name": "shares"},
        "spec": {"maxRestarts": 0, "replicaSpecs": {name: pool(repeats) for name, repeats in POOLS.items()}},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--styles", nargs="+", choices=STYLES, default=STYLES)
    parser.add_argument("--steps", type=int, default=50, help="timed steps of each run")
    parser.add_argument("--sleep", type=float, default=0.0, metavar="SECONDS", help="for each pass, in place of work")
    parser.add_argument("--report", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.report:
        work(arguments.styles, arguments.steps, arguments.report)
        return
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job.json")
        report = Path(folder, "report.md")
        command = [sys.executable, str(Path(__file__).resolve()), *sys.argv[1:], f"--report={report}"]
        job.write_text(json.dumps(manifest(command, arguments.sleep)))
        subprocess.run([Path(sys.executable).with_name("flexor"), "local", job], stdout=sys.stderr, check=True)
        print(report.read_text())


if __name__ == "__main__":
    main()
