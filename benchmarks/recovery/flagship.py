"""Trains examples/moe on one worker: undisturbed, then with that worker killed five times under each launcher.

A kill costs the time from SIGKILL to the end of the next worker's first step. Both launchers run the same script, and
under torchrun too the keeper of its snapshots stores the latest one when the worker dies.

On a CPU, and with --exact, each loss must be the undisturbed run's to the bit. Otherwise our attention's backward pass
adds in no fixed order. So a second undisturbed run shows how far rounding alone moves the curve, and the last tenth of
a curve must be within --tolerance. It exits with 1 if a curve is not, or if a kill did not fire.
"""

import argparse
import math
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch
from killing import ENVIRONMENT, TORCHRUN, Run, find_executable, spread

SCRIPT = Path(__file__).resolve().parents[2] / "examples" / "moe" / "train.py"
KILLS = 5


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

    seconds = {}
    strays = []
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
    if args.steps < (minimum := 10 * (KILLS + 1)):
        parser.error(f"--steps must be at least {minimum}, to leave room between the kills")
    args.flexor = find_executable(parser, args.flexor)
    return args


def train(script: list[str], args: argparse.Namespace, folder: Path, deadline: float, twice: bool) -> Iterator[Run]:
    """Yield each run as it ends. The undisturbed ones save nothing."""
    for name in ["undisturbed", "undisturbed again"][: 1 + twice]:
        with Run(name, [sys.executable, *script], folder, deadline) as run:
            run.finish(args.steps)
        yield run
    for name, launcher in {"flexor run": [args.flexor, "run"], "torchrun": TORCHRUN}.items():
        flags = [f"--max-restarts={KILLS}", "--local-addr=127.0.0.1"]
        saved = folder / name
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
    points = run.points
    step_seconds = statistics.median(late.time - early.time for early, late in pairwise(points))
    cells = [run.name, f"{points[0].loss:.4f}", f"{points[-1].loss:.4f}"]
    cells += ["", ""] if run is reference else [f"{100 * gap:.2g}%" for gap in differences(run, reference)]
    cells += [f"{1e3 * step_seconds:.0f}", str(len(run.kills))]
    seconds = [kill.seconds for kill in run.kills]
    redone = [kill.steps_redone for kill in run.kills]
    cells += [spread(seconds, 2), spread(redone, 0)] if run.kills else ["", ""]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
