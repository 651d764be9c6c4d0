"""What the standby knows of particular libraries, so that the usual stack can be imported ahead."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Collection, Iterator
from types import ModuleType

from .forks import fork
from .imports import Watcher

#: Native code's reads of variables cannot be traced. It is assumed to read these, and any with its package's prefix.
NATIVE_PREFIXES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO", "BLIS_", "DNNL_", "ONEDNN_", "NPY_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "GLOG_", "TF_", "XLA_"),
)
#: These are read when a process group is made.
READ_LATER = ("TORCH_NCCL_", "TORCH_DISABLE_SHARE_RDZV")

#: Set while the standby imports, to keep libraries from starting what a fork would lose.
FORK_SAFE_VARIABLES = {
    # `torch.cuda.is_available()` asks NVML, and not CUDA.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # pyarrow's jemalloc starts no thread. jemalloc turns that thread off in any fork.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
}

#: PyTorch imports this at the first optimizer or DDP, and it takes as long as PyTorch itself.
IMPORTED_LATER = {"torch": "torch._dynamo"}

#: These set `rank_zero_only.rank` as they are imported, and keep the rank nowhere else.
READS_RANK: dict[str, Callable[[ModuleType], int]] = {
    "lightning.fabric.utilities.rank_zero": lambda module: module._get_rank() or 0,
    "lightning_fabric.utilities.rank_zero": lambda module: module._get_rank() or 0,
    "torchmetrics.utilities.prints": lambda _: int(os.environ.get("LOCAL_RANK", 0)),
}


def finish_import(modules: Collection[str]) -> None:
    """In a worker, do the part of these modules' import that differs between workers."""
    for name, rank_of in READS_RANK.items():
        if name in modules:
            sys.modules[name].rank_zero_only.rank = rank_of(sys.modules[name])


def fill_caches(modules: Collection[str]) -> None:
    """In the standby, do what the first `torch.compile` would do in every worker: hash PyTorch's and Triton's files."""
    if "torch._inductor.codecache" in modules:
        for module, function in ("torch._inductor.codecache", "torch_key"), ("triton.runtime.cache", "triton_key"):
            with contextlib.suppress(Exception):
                getattr(sys.modules[module], function)()


@contextlib.contextmanager
def counting_gpus_in_a_fork() -> Iterator[None]:
    """Have PyTorch ask NVML in a fork, since NVML starts a thread of the driver's in the process that asks."""
    originals: dict[ModuleType, Callable[[], int]] = {}

    def hook(cuda: ModuleType) -> None:
        if count := getattr(cuda, "_device_count_nvml", None):
            originals[cuda] = count
            vars(cuda)["_device_count_nvml"] = functools.partial(_count_in_a_fork, count)

    watcher = Watcher({"torch.cuda": hook})
    watcher.install()
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)
        for cuda, count in originals.items():
            vars(cuda)["_device_count_nvml"] = count


def _count_in_a_fork(count: Callable[[], int]) -> int:
    """A count below 0 means that NVML cannot tell."""
    os.environ.get("CUDA_VISIBLE_DEVICES")  # The fork's read of it is not traced.
    if (pid := fork()) == 0:
        code = 0
        try:
            code = count() + 1
        finally:
            os._exit(code)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) - 1
