"""One worker's part in a health check: matrix products and all-reduces whose exact results are known.

It prints the microseconds of its best attempt. The other end is `agent/src/health_check.rs`.
"""

from __future__ import annotations

import datetime
import importlib
import os
import sys
import time
from typing import Any, NoReturn

from . import nvml

_ATTEMPTS = 5
_PRODUCTS = 10
_TIMEOUT = datetime.timedelta(seconds=60)


def run() -> NoReturn:
    try:
        print(round(_best_seconds() * 1e6), flush=True)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def _best_seconds() -> float:
    torch = importlib.import_module("torch")
    dist = importlib.import_module("torch.distributed")
    device, backend = _choose_device(torch)
    side = 256 if device == "cpu" else 4096
    elements = 1 << 18 if device == "cpu" else 1 << 26
    dist.init_process_group(backend, timeout=_TIMEOUT)
    rank = dist.get_rank()
    size = dist.get_world_size()

    # Small integers, whose sums are exact in any order and precision.
    matrix = (torch.arange(side * side, device=device) % 7 - 3).float().view(side, side)
    row_sums = (matrix.long() * matrix.long().sum(1)).sum(1)
    times = []
    for _ in range(_ATTEMPTS):
        began = time.perf_counter()
        if not all(torch.equal((matrix @ matrix).long().sum(1), row_sums) for _ in range(_PRODUCTS)):
            raise ArithmeticError(f"a matrix product on {device} came out wrong")
        dist.all_reduce(values := torch.full((elements,), rank + 1.0, device=device))
        if not values.eq(size * (size + 1) // 2).all():
            raise ArithmeticError(f"an all-reduce over {backend} came out wrong")
        times.append(time.perf_counter() - began)
    dist.barrier()
    return min(times)


def _choose_device(torch: Any) -> tuple[str, str]:
    """The device that the script would train on, and its backend. A missing GPU fails the check."""
    if module := os.environ.get("FLEXOR_DEVICE_MODULE"):
        importlib.import_module(module)
    asked = [(os.environ["FLEXOR_DEVICE"], os.environ["FLEXOR_BACKEND"])] if "FLEXOR_VENDOR" in os.environ else []
    for kind, backend in asked or [("cuda", "nccl"), ("xpu", "xccl")]:
        if (devices := getattr(torch, kind, None)) and devices.is_available():
            devices.set_device(int(os.environ["LOCAL_RANK"]) % devices.device_count())
            return kind, backend

    job = os.environ.get("FLEXOR_JOB_UID")
    # `flexor local` may try a manifest for GPUs on a machine that has none.
    if asked and not (job or "").startswith("local"):
        raise RuntimeError(f"this pod asks for {asked[0][0]} devices, and PyTorch finds none")
    are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if job is None and torch.version.cuda and not are_hidden and nvml.has_driver():
        raise RuntimeError(
            "this node runs NVIDIA's driver, and PyTorch finds no GPU: to train on its CPUs, set CUDA_VISIBLE_DEVICES="
        )
    return "cpu", "gloo"
