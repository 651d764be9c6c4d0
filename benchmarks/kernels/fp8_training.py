"""Trains examples/moe twice at once, from the same weights: with its experts as they are, and in FP8."""

import argparse
import json
import multiprocessing
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import flexor
import torch
from flexor import kernels

EXAMPLE = Path(__file__).parents[2] / "examples/moe"
KERNELS = ("moe", "moe_fp8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", choices=["cpu", "gpu"], default="gpu", help="the example's")
    parser.add_argument("--steps", type=int, default=120)
    options = parser.parse_args()
    flags = [f"--preset={options.preset}", f"--steps={options.steps}", f"--log-every={options.steps}"]
    with multiprocessing.get_context("spawn").Pool(len(KERNELS), maxtasksperchild=1) as pool:
        plain, fp8 = map(torch.tensor, pool.starmap(train, [(name, flags) for name in KERNELS]))
    for name, losses in zip(KERNELS, (plain, fp8), strict=True):
        print(f"{name:8} loss {losses[0]:.4f} to {losses[-1]:.4f}")
    distances = (fp8 / plain - 1).abs()
    tenth = distances[-max(options.steps // 10, 1) :]
    print(f"Apart: {distances[-1]:.2%} at the end, {tenth.max():.2%} in the last tenth, {distances.max():.2%} at most.")


def train(kernel: str, flags: list[str]) -> list[float]:
    """Each step's loss."""
    accelerate = flexor.auto_accelerate

    def swap_and_accelerate(model: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
        kernels.swap_in(model, [kernel])
        return accelerate(model, *arguments, **options)

    sys.path.insert(0, str(EXAMPLE))
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(flexor, "auto_accelerate", swap_and_accelerate):
        curve = Path(folder, "curve")
        sys.argv = ["train.py", *flags, f"--curve={curve}"]
        try:
            runpy.run_path(str(EXAMPLE / "train.py"), run_name="__main__")
        except SystemExit as refusal:  # which the pool would wait for without end
            raise RuntimeError(refusal) from None
        return [json.loads(line)["loss"] for line in curve.read_text().splitlines()]


if __name__ == "__main__":
    main()
