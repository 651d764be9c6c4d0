"""Calls into the flexor-kernels library, as ``flexor_kernels.h`` declares it."""

import ctypes
import functools
import pathlib
import struct
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

LIBRARY = pathlib.Path(__file__).with_name("libflexor_kernels.so")

_DTYPES = {
    dtype: code
    for code, dtype in enumerate(
        [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int32, torch.uint8]
    )
}
_DTYPES[torch.bool] = _DTYPES[torch.uint8]
_STREAM = struct.Struct("QiI")
_TENSORS = [struct.Struct(f"Qiiq{rank}q{32 - 8 * rank}x{rank}q{32 - 8 * rank}x") for rank in range(5)]
_BAD_ARGUMENT = 1


class Panels(NamedTuple):
    """An operand of the FP8 products: E4M3 [panels, lines, 128], and float32 [panels, lines]."""

    data: Tensor
    scales: Tensor


#: A ``bytes`` argument is a packed struct of the C header.
_Argument = Tensor | Panels | bytes | float | None


def launch(op: str, first: Tensor | Panels, *rest: _Argument) -> None:
    """Queues ``flexor_OP`` on the current stream of its first argument's device."""
    library = load()
    stream = stream_of(first if isinstance(first, Tensor) else first.data)
    status = getattr(library, f"flexor_{op}")(_STREAM.pack(*stream), _encode(first), *map(_encode, rest))
    if status:
        error = ValueError if status == _BAD_ARGUMENT else RuntimeError
        raise error(f"{op}: {library.flexor_last_error().decode()}")


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy of it if it is strided or does not start on a 16-byte boundary."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def stream_of(tensor: Tensor) -> tuple[int, int, int]:
    """The fields of a ``FlexorStream``."""
    device = tensor.get_device()
    return torch._C._cuda_getCurrentRawStream(device), device, 0


@functools.cache
def load() -> ctypes.CDLL:
    """The library, set to compile with the NVRTC that came with PyTorch. Raises OSError if it is missing."""
    library = ctypes.CDLL(str(LIBRARY))
    library.flexor_last_error.restype = ctypes.c_char_p
    major = (torch.version.cuda or "*").split(".")[0]
    for folder in sys.path:
        for nvrtc in pathlib.Path(folder).glob(f"nvidia/*/lib/libnvrtc.so.{major}"):
            if library.flexor_load_nvrtc(bytes(nvrtc)) == 0:
                return library
    return library  # The first compilation looks for the system's.


def compile_error(capability: tuple[int, int]) -> str | None:
    """Compiles a small kernel for such a card, and returns NVRTC's error or None. This needs no GPU."""
    library = load()
    stream = _STREAM.pack(0, -1, 10 * capability[0] + capability[1])
    x, out = (_TENSORS[2].pack(256, -1, _DTYPES[torch.bfloat16], 2, 1, width, width, 1) for width in (16, 8))
    status = library.flexor_swiglu(stream, x, None, _encode(True), out)
    if status == 0:
        return None
    message = " ".join(library.flexor_last_error().decode().split())
    if status == _BAD_ARGUMENT:  # not the compiler's fault, so no reason to give up on the kernels quietly
        raise RuntimeError(f"{LIBRARY} refused a trial kernel: {message}. `make kernels` builds one for this package")
    return message


def _encode(value: _Argument) -> Any:
    if value is None:
        return None
    if isinstance(value, Tensor):
        rank = value.dim()
        header = value.data_ptr(), value.get_device(), _DTYPES[value.dtype], rank
        return _TENSORS[rank].pack(*header, *value.shape, *value.stride())
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return value if isinstance(value, bytes) else _encode(value.data) + _encode(value.scales)
