"""Measures what only a worker can see: the size of its batches, and the utilization of its GPUs."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from . import nvml

#: The batch is the median of this many steps, so that prefetching or an evaluation does not count.
_COUNTED_STEPS = 3
#: GPUs are sampled once a second, and the mean of this many samples is reported.
_GPU_SAMPLES = 5


class BatchSizeCounter:
    """Counts the samples that DataLoaders yield in the steps after the first."""

    def __init__(self) -> None:
        self._samples = 0
        self._steps: list[int] = []

    def hook(self, module: ModuleType) -> None:
        if iterator := getattr(module, "_BaseDataLoaderIter", None):
            iterator.__next__ = self._counting(iterator.__next__)

    def step_ends(self) -> int | None:
        """Return the samples of a typical step. It does so only once, and not at all if there were none."""
        if len(self._steps) > _COUNTED_STEPS:
            return None
        self._steps.append(self._samples)
        self._samples = 0
        if len(self._steps) > _COUNTED_STEPS:
            return sorted(self._steps[1:])[_COUNTED_STEPS // 2] or None
        return None

    def _counting(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        @functools.wraps(fetch)
        def counted(iterator: Any) -> Any:
            batch = fetch(iterator)
            if len(self._steps) <= _COUNTED_STEPS:
                with contextlib.suppress(Exception):  # A batch may be anything.
                    self._samples += _length(batch)
            return batch

        return counted


class GpuSampler:
    """Asks NVML for the utilization of all GPUs that the container sees."""

    def __init__(self) -> None:
        self._due = 0.0
        self._percents: list[int] = []

    def sample(self) -> int | None:
        """Take a sample, if one is due. Once there are enough, return their mean as a percentage."""
        cuda = sys.modules.get("torch.cuda")
        if time.monotonic() < self._due or cuda is None or not cuda.is_initialized():
            return None
        self._due = time.monotonic() + 1
        if percents := _utilizations():
            self._percents.append(sum(percents) // len(percents))
        if len(self._percents) < _GPU_SAMPLES:
            return None
        mean = sum(self._percents) // _GPU_SAMPLES
        self._percents = []
        return mean


def _utilizations() -> list[int]:
    """For each GPU that answers: the percentage of NVML's last sampling period in which a kernel ran."""
    import ctypes

    if (library := nvml.library()) is None:
        return []
    count = ctypes.c_uint()
    handle = ctypes.c_void_p()
    rates = (ctypes.c_uint * 2)()
    percents = []
    library.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        is_missing = library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        if not is_missing and not library.nvmlDeviceGetUtilizationRates(handle, rates):
            percents.append(rates[0])
    return percents


def _length(batch: object) -> int:
    """The first dimension of its first tensor."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, (list, tuple)):
        return next(filter(None, map(_length, batch)), 0)
    return int(next(iter(getattr(batch, "shape", ())), 0))
