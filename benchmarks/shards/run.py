"""Times an epoch with one of three workers four times slower, by shards and by an even split, and the queue itself."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import flexor
import psutil
import torch.distributed as dist

RECORDS = 12_000
SHARD_SIZE = 50
RECORD_SECONDS = 0.001
SLOWDOWNS = (1, 1, 4)
REPEATS = 3
DEALT = 100_000


def slowest(work: Callable[[], object]) -> float:
    """The seconds from when all ranks begin `work` until the last has ended."""
    dist.barrier()
    began = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - began


def be_a_worker() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    agent = psutil.Process(int(os.environ["FLEXOR_EXECUTABLE"].split("/")[2]))

    def train(ranges: Iterable[tuple[int, int]]) -> None:
        for start, stop in ranges:
            time.sleep((stop - start) * RECORD_SECONDS * SLOWDOWNS[rank])

    def by_shards(name: str) -> float:
        shards = flexor.Shards(RECORDS, SHARD_SIZE, shuffle=True, name=name)
        return slowest(lambda: train(shard[1:] for shard in shards))

    def deal(records: int) -> tuple[float, float]:
        shards = flexor.Shards(records, 1, shuffle=True, name=f"of {records}")
        seconds = slowest(lambda: sum(1 for _ in itertools.islice(shards, DEALT)))
        return shards.progress().finished / seconds, agent.memory_info().rss / 2**20

    own = [(start, start + SHARD_SIZE) for start in range(0, RECORDS, SHARD_SIZE)][rank :: len(SLOWDOWNS)]
    result = {
        "even": statistics.median(slowest(lambda: train(own)) for _ in range(REPEATS)),
        "shards": statistics.median(by_shards(f"epoch {number}") for number in range(REPEATS)),
        "queue": {records: deal(records) for records in (10**6, 10**9, 10**12)},
    }
    if rank == 0:
        print(json.dumps(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flexor", default=Path(sys.executable).with_name("flexor"))
    command = [parser.parse_args().flexor, "run", f"--nproc-per-node={len(SLOWDOWNS)}", __file__]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1])
    ideal = RECORDS * RECORD_SECONDS / sum(1 / slowdown for slowdown in SLOWDOWNS)
    print(f"an epoch, whose ideal is {ideal:.2f} s")
    for name, key in (("an even split", "even"), ("shards", "shards")):
        print(f"  {name:<14}{result[key]:6.2f} s {result[key] / ideal:6.2f}x")
    print(f"the queue, with {len(SLOWDOWNS)} workers that each take and finish {DEALT:,} shards")
    for records, (rate, mebibytes) in result["queue"].items():
        print(f"  of {int(records):>17,}: {rate:7,.0f} a second, the agent has {mebibytes:.1f} MiB")


if __name__ == "__main__":
    be_a_worker() if "RANK" in os.environ else main()
