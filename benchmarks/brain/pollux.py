"""Replays the Pollux benchmark's workloads under Flexor's policy and under Tiresias."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

FLEXOR = Path(sys.executable).with_name("flexor")
SETUPS = {"2 s": [], "30 s": ["--resize=30s"], "2 s, steps unknown": ["--no-total-steps"]}
FIGURES = ("mean_completion_s", "p99_completion_s", "gpu_hours")


def simulate(workload: Path, flags: list[str]) -> list[float]:
    files = [f"--workload={workload}", f"--profiles={workload.parents[1] / 'traces'}"]
    report = json.loads(subprocess.check_output([FLEXOR, "simulate", "--json", *files, *flags]))
    return [report[figure] for figure in FIGURES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="simulator/ of petuum/adaptdl, on its branch osdi21-artifact")
    folder = parser.parse_args().folder
    if not (workloads := sorted(folder.glob("workloads*/workload-*.csv"))):
        parser.error(f"{folder} has no workloads/workload-N.csv")

    print("Mean completion, then as a ratio to Tiresias: that, p99 completion and GPU-hours.\n")
    print(f"{'':32}{'Tiresias':>9}", *(f"{name:>26}" for name in SETUPS))
    for workload in workloads:
        peer = simulate(workload, ["--policy=tiresias"])
        cells = []
        for flags in SETUPS.values():
            ours = simulate(workload, flags)
            ratios = " ".join(f"{own / other:.2f}x" for own, other in zip(ours, peer, strict=True))
            cells.append(f"{ours[0]:6.0f} s {ratios}")
        print(f"{f'{workload.parent.name}/{workload.stem}':32}{peer[0]:7.0f} s", *cells)


if __name__ == "__main__":
    main()
