"""Finds how much memory a rank may use, and limits a dry run to that."""

import contextlib
import ctypes
import gc
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from .._grid import gather

#: The fraction of the free memory that a dry run may use. The rest is for longer batches and for fragmentation.
USABLE_FRACTION = 0.9

#: For cgroup v2 and v1: the mount point, the files with the limit and the usage, and the entry of memory.stat with the
#: reclaimable cache.
_CONTROL_GROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}
#: Out-of-memory messages from the allocators and libraries that have no exception type for it.
_OUT_OF_MEMORY_TEXT = re.compile(
    r"out of memory|can.?t allocate memory|cannot allocate memory|bad_alloc|ALLOC_FAILED", re.IGNORECASE
)

#: Parameters of glibc's `mallopt`, and the highest mmap threshold that glibc would choose by itself.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_MMAP_THRESHOLD = 32 << 20


def budget(device: torch.device) -> int:
    """This rank's share of its device's usable memory. It is collective, even if ranks have different device types."""
    node = Path("/proc/sys/kernel/random/boot_id").read_text()
    on_node = gather(node).count(node)
    in_pod = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type != "cpu":
        accelerator = torch.get_device_module(device)
        accelerator.empty_cache()
        return int(USABLE_FRACTION * accelerator.mem_get_info(device)[0])
    shares = [_bytes_in("/proc/meminfo", "MemAvailable") / on_node, *(it / in_pod for it in room_in_control_groups())]
    return int(USABLE_FRACTION * min(shares))


def room_in_control_groups(root: Path = Path("/")) -> Iterator[int]:
    """The bytes that are left under each limit on this process, such as its container's."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _CONTROL_GROUPS:
            mount, limit, usage, cache = _CONTROL_GROUPS[controller]
            own = Path(path.lstrip("/"))
            for folder in (root / mount / it for it in (own, *own.parents)):
                # A cgroup may not be visible, or its limit may be "max".
                with contextlib.suppress(OSError, ValueError):
                    statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    used = int((folder / usage).read_text()) - int(statistics.get(cache, 0))
                    yield max(int((folder / limit).read_text()) - used, 0)


@contextlib.contextmanager
def capped(device: torch.device, size: int) -> Iterator[None]:
    """If the block allocates more than `size` bytes, raise an error that `is_out_of_memory` recognises."""
    with _capped_on_host(size) if device.type == "cpu" else _capped_on_accelerator(device, size):
        yield


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(_OUT_OF_MEMORY_TEXT.search(str(error)))


def release(device: torch.device) -> None:
    """Free what a dry run has left. That takes a collection, since wrappers and their hooks form reference cycles."""
    gc.collect()
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


@contextlib.contextmanager
def _capped_on_host(size: int) -> Iterator[None]:
    """Make allocations over the limit fail at once.

    Linux would otherwise grant them and later kill the process, or often the whole container.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = _bytes_in("/proc/self/status", "VmData") + size
    resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))
    try:
        with _tensors_off_the_heap():
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


@contextlib.contextmanager
def _tensors_off_the_heap() -> Iterator[None]:
    """Have malloc use mmap for large blocks, so that freeing them returns the memory.

    Heap memory that one dry run freed would stay resident, and the next could use it on top of its limit.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
    mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    try:
        yield
    finally:
        # Once set, the thresholds no longer adapt. Set them to the values that large tensors would have led to.
        mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_MMAP_THRESHOLD)


@contextlib.contextmanager
def _capped_on_accelerator(device: torch.device, size: int) -> Iterator[None]:
    accelerator = torch.get_device_module(device)
    accelerator.reset_peak_memory_stats(device)
    before = accelerator.memory_allocated(device)
    yield
    if (peak := accelerator.max_memory_allocated(device) - before) > size:
        raise MemoryError(f"it took {peak} bytes, of {size} usable ones")


def _bytes_in(path: str, key: str) -> int:
    """Read an entry of a /proc file that counts in KiB, and return it in bytes."""
    entries = dict(line.split(":", 1) for line in Path(path).read_text().splitlines())
    return int(entries[key].split()[0]) << 10
