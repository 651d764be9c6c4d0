"""Trains examples/moe on one worker: undisturbed, then with that worker killed five times under each launcher.

A kill costs the time from SIGKILL to the end of the next worker's first step. Both launchers run the same script, and
under torchrun too the keeper of its snapshots stores the latest one when the worker dies.

On a CPU, and with --exact, each loss must be the undisturbed run's to the bit. Otherwise our attention's backward pass
adds in no fixed order. So a second undisturbed run shows how far rounding alone moves the curve, and the last tenth of
a curve must be within --tolerance. It exits with 1 if a curve is not, or if a kill did not fire.
"""

import argparse
import contextlib
import json
import math
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

SCRIPT = Path(__file__).resolve().parents[2] / "examples" / "moe" / "train.py"
KILLS = 5
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # Or torchrun's next worker would find the last one's keys.
}


class Point(NamedTuple):
    """A line of the script's --curve."""

    step: int
    loss: float
    workers: int
    time: float
    pid: int


class Kill(NamedTuple):
    seconds: float
    steps_redone: int


class Run:
    """The script under one launcher. Leaving its `with` ends whatever is left of it."""

    def __init__(self, name: str, command: Sequence[str], folder: Path, deadline: float) -> None:
        self.name, self._deadline = name, deadline
        self._curve, self.log = folder / f"{name}.jsonl", folder / f"{name}.log"
        self._curve.touch()
        self.kills: list[Kill] = []
        print(f"training: {name}", file=sys.stderr, flush=True)
        with self.log.open("w") as log:
            self._process = subprocess.Popen([*command, f"--curve={self._curve}"], stdout=log, stderr=log)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.poll() is None:
            root = psutil.Process(self._process.pid)
            for process in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()

    @property
    def points(self) -> list[Point]:
        """Steps that were redone are there each time."""
        return [Point(**json.loads(line)) for line in self._curve.read_text().split("\n")[:-1]]

    def kill_after(self, step: int) -> None:
        self._wait(lambda: any(each.step >= step for each in self.points[-1:]), f"step {step}")
        victim, began = self.points[-1].pid, time.time()
        try:
            os.kill(victim, signal.SIGKILL)
        except ProcessLookupError:
            raise self._failure(f"the worker had gone before the kill after step {step}") from None
        self._wait(lambda: self.points[-1].pid != victim, f"a new worker's step after the kill at step {step}")
        last, first = next(pair for pair in pairwise(self.points) if pair[0].pid == victim != pair[1].pid)
        if psutil.pid_exists(victim):
            raise self._failure(f"the worker outlived the kill after step {step}")
        self.kills.append(Kill(first.time - began, last.step + 1 - first.step))

    def finish(self, steps: int) -> None:
        self._wait(lambda: self._process.poll() is not None, "the end")
        if self._process.returncode:
            raise self._failure(f"it exited with {self._process.returncode}")
        if {each.step for each in self.points} != set(range(1, steps + 1)):
            raise self._failure(f"it did not take all of its {steps} steps")
        if (workers := len({each.pid for each in self.points})) != len(self.kills) + 1:
            raise self._failure(f"{workers} workers trained, with {len(self.kills)} kills")

    def _wait(self, condition: Callable[[], bool], what: str) -> None:
        while True:
            has_ended = self._process.poll() is not None
            if condition():
                return
            if has_ended:
                raise self._failure(f"it exited with {self._process.returncode} before {what}")
            if time.monotonic() > self._deadline:
                raise self._failure(f"--limit-seconds ran out before {what}")
            time.sleep(0.02)

    def _failure(self, what: str) -> SystemExit:
        tail = self.log.read_text(errors="replace")[-4000:]
        return SystemExit(f"{tail}\n{self.name}: {what}. The end of its log is above. Its kills: {self.kills}")


def main() -> None:
    args = parse_arguments()
    deadline = time.monotonic() + args.limit_seconds
    has_gpu = torch.cuda.is_available()
    os.environ.update(ENVIRONMENT, FLEXOR_EXECUTABLE=args.flexor)
    if not has_gpu:
        os.environ["OMP_NUM_THREADS"] = "1"
    is_exact = args.exact or not has_gpu
    script = [str(SCRIPT), f"--preset={'gpu' if has_gpu else 'cpu'}", f"--steps={args.steps}"]
    script += ["--exact"] if args.exact else []
    print(f"{torch.cuda.get_device_name() if has_gpu else 'CPU'}, {os.cpu_count()} cores, torch {torch.__version__}")

    seconds, strays = {}, []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        runs = train(script, args, Path(scratch), deadline, twice=not is_exact)
        reference = next(runs)
        lines = reference.log.read_text(errors="replace").splitlines()
        print(*(line for line in lines if " parameters on " in line or " takes the " in line), sep="\n")
        print("A difference is the greatest from the undisturbed loss of the same step. Times are medians (ranges).\n")
        print("| | first loss | last loss | difference | in the last tenth | ms a step | kills ", end="")
        print(f"| fault to next step, s | steps redone |\n|---{'|--:' * 8}|\n{row(reference, reference)}", flush=True)
        for run in runs:
            print(row(run, reference), flush=True)
            if run.kills:
                seconds[run.name] = statistics.median(kill.seconds for kill in run.kills)
                overall, at_end = differences(run, reference)
                if not (overall == 0 if is_exact else at_end <= args.tolerance):
                    strays.append(run.name)

    print(f"\nFault to next step, torchrun over flexor run: {seconds['torchrun'] / seconds['flexor run']:.1f}x")
    bound = "to the bit" if is_exact else f"within {args.tolerance:.1%}"
    if strays:
        raise SystemExit(f"Not on the undisturbed loss curve {bound}: {', '.join(strays)}.")
    print(f"Every kill fired, and both runs end on the undisturbed loss curve {bound}.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--flexor", help="the executable (default: the one on PATH, or beside this Python)")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--exact", action="store_true", help="train with deterministic kernels: PyTorch's attention")
    parser.add_argument("--tolerance", type=float, default=0.01, help="a share of the loss (default: %(default)s)")
    parser.add_argument("--limit-seconds", type=float, default=600, help="for all runs together (default: %(default)s)")
    args = parser.parse_args()
    if args.steps < (least := 10 * (KILLS + 1)):
        parser.error(f"--steps must be at least {least}, to leave room between the kills")
    beside_python = Path(sys.executable).with_name("flexor")
    found = shutil.which(args.flexor) if args.flexor else shutil.which("flexor") or shutil.which(beside_python)
    if not found:
        parser.error(f"found no executable {args.flexor or 'flexor'}: name one with --flexor")
    args.flexor = os.path.abspath(found)
    return args


def train(script: list[str], args: argparse.Namespace, folder: Path, deadline: float, twice: bool) -> Iterator[Run]:
    """Yield each run as it ends. The undisturbed ones save nothing."""
    for name in ["undisturbed", "undisturbed again"][: 1 + twice]:
        with Run(name, [sys.executable, *script], folder, deadline) as run:
            run.finish(args.steps)
        yield run
    for name, launcher in {"flexor run": [args.flexor, "run"], "torchrun": TORCHRUN}.items():
        flags, saved = [f"--max-restarts={KILLS}", "--local-addr=127.0.0.1"], folder / name
        with Run(name, [*launcher, *flags, *script, f"--checkpoint={saved}"], folder, deadline) as run:
            for kill in range(1, KILLS + 1):
                run.kill_after(kill * args.steps // (KILLS + 1))
            run.finish(args.steps)
        shutil.rmtree(saved, ignore_errors=True)
        yield run


def differences(run: Run, reference: Run) -> tuple[float, float]:
    """The greatest, as a share of the loss: over all steps, and over the last tenth. Infinite if either diverged."""
    losses = {each.step: each.loss for each in reference.points}
    gaps = [(each.step, abs(each.loss / losses[each.step] - 1)) for each in run.points]
    if not all(math.isfinite(gap) for _, gap in gaps):
        return math.inf, math.inf
    return max(gap for _, gap in gaps), max(gap for step, gap in gaps if step > 0.9 * len(losses))


def row(run: Run, reference: Run) -> str:
    def spread(values: list[float], digits: int) -> str:
        return "{1:.{0}f} ({2:.{0}f}-{3:.{0}f})".format(digits, statistics.median(values), min(values), max(values))

    points = run.points
    step_seconds = statistics.median(late.time - early.time for early, late in pairwise(points))
    cells = [run.name, f"{points[0].loss:.4f}", f"{points[-1].loss:.4f}"]
    cells += ["", ""] if run is reference else [f"{100 * gap:.2g}%" for gap in differences(run, reference)]
    cells += [f"{1e3 * step_seconds:.0f}", str(len(run.kills))]
    seconds, redone = [kill.seconds for kill in run.kills], [kill.steps_redone for kill in run.kills]
    cells += [spread(seconds, 2), spread(redone, 0)] if run.kills else ["", ""]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
