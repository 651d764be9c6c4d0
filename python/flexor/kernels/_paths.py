"""Which implementation an op takes, and the record of it."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from . import _library

PathName = Literal["torch", "cuda", "hopper"]
HALVES = (torch.bfloat16, torch.float16)


class Path(NamedTuple):
    """How an op ran."""

    name: PathName
    """``"torch"`` is plain PyTorch, ``"cuda"`` our kernels for any card, and ``"hopper"`` our wgmma kernels."""
    reason: str


_last: dict[str, Path] = {}
_limit: PathName = "hopper"
_deterministic = False


def last_path(op: str) -> Path:
    """How the latest call of the function named ``op`` ran in this process, under ``torch.compile`` too."""
    if op not in _last:
        raise ValueError(f"`op` is {op!r}, which has not run. These have: {sorted(_last)}")
    return _last[op]


@contextlib.contextmanager
def limit_path(name: PathName) -> Iterator[None]:
    """Keeps every op in this process to the named path or a plainer one, to compare them or to rule one out."""
    global _limit
    if name not in get_args(PathName):
        raise ValueError(f"`name` is {name!r}, and must be one of {get_args(PathName)}")
    previous = _limit
    _limit = name
    try:
        yield
    finally:
        _limit = previous


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Makes our kernels repeat to the bit, as ``torch.use_deterministic_algorithms`` does, and leaves PyTorch's alone.

    It holds for the whole process, and must cover both passes.
    """
    global _deterministic
    previous = _deterministic
    _deterministic = True
    try:
        yield
    finally:
        _deterministic = previous


def must_repeat() -> bool:
    return _deterministic or torch.are_deterministic_algorithms_enabled()


def choose(
    op: str,
    data: Tensor,
    dtypes: tuple[torch.dtype, ...] = HALVES,
    *,
    obstacle: str | None = None,
    has_hopper: bool = False,
) -> PathName:
    """Picks and records the best path for an op whose kernels take ``dtypes``, unless it names an ``obstacle``."""
    path = best_path(data.device, data.dtype, dtypes, obstacle, has_hopper, _limit)
    record(op, path)
    return path.name


def limit() -> PathName:
    return _limit


def record(op: str, path: Path) -> None:
    _last[op] = path


def best_path(
    device: torch.device,
    dtype: torch.dtype,
    dtypes: tuple[torch.dtype, ...],
    obstacle: str | None,
    has_hopper: bool,
    limit: PathName,
) -> Path:
    capability = capability_of(device)
    if capability is None:
        return Path("torch", f"the tensors are on {device.type}, not on an NVIDIA GPU")
    if capability < (8, 0):
        return Path("torch", "the kernels need compute capability 8.0")
    if dtype not in dtypes:
        return Path("torch", f"there is no kernel for {dtype}")
    if limit == "torch":
        return Path("torch", "limit_path is in force")
    if reason := obstacle or _missing_tools(capability):
        return Path("torch", reason)
    if not has_hopper:
        return Path("cuda", "the kernel takes these arguments")
    if capability != (9, 0):
        return Path("cuda", "wgmma needs compute capability 9.0")
    if limit == "cuda":
        return Path("cuda", "limit_path is in force")
    return Path("hopper", "the kernel takes these arguments")


@functools.cache
def capability_of(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and torch.version.cuda else None


@functools.cache
def _missing_tools(capability: tuple[int, int]) -> str | None:
    try:
        failure = _library.compile_error(capability)
    except OSError as error:
        reason = f"the kernels' library did not load ({error}); `make kernels` builds it"
    else:
        if failure is None:
            return None
        reason = f"NVRTC is missing or too old for this card ({failure}); FLEXOR_NVRTC chooses another"
    warnings.warn(f"flexor.kernels runs as plain PyTorch, because {reason}", stacklevel=2)
    return reason
