"""Argument checks and casts. They run first, so that every path accepts and refuses the same arguments."""

from typing import NoReturn

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...] = FLOATS,
    beside: Tensor | None = None,
) -> None:
    """Raises unless ``tensor`` fits. A word in ``shape`` stands for any size. ``beside`` gives the device."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"`{name}` is a {type(tensor).__name__}, and must be a tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"`{name}` has dtype {tensor.dtype}: convert it to {' or '.join(map(str, dtypes))}")
    if not _fits(tensor.shape, shape):
        raise ValueError(f"`{name}` has shape {list(tensor.shape)}, and must have [{', '.join(map(str, shape))}]")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"`{name}` is on {tensor.device}: move it to {beside.device}, where the other tensors are")
    # PyTorch would take the tangent of a custom op's result for zero.
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise NotImplementedError(f"`{name}` has a forward-mode tangent, which would be lost: use reverse mode")


def check_count(name: str, value: int, most: int, why: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"`{name}` is a {type(value).__name__}, and must be an int")
    if not 1 <= value <= most:
        raise ValueError(f"`{name}` is {value}, and must be from 1 to {most}{why}")


def check_share(name: str, value: float) -> None:
    if not isinstance(value, int | float):
        raise TypeError(f"`{name}` is a {type(value).__name__}, and must be a bool or a number from 0 to 1")
    if not 0 <= value <= 1:
        raise ValueError(f"`{name}` is {value}, and must be from 0 to 1")


def refuse_mixed_types(found: str, weight: Tensor, x: Tensor) -> NoReturn:
    """Raises for a weight and tokens whose types differ, even after autocast. ``found`` begins the message."""
    convert = "convert one to the other's type"
    if torch.float64 in (weight.dtype, x.dtype):
        raise TypeError(f"{found}, and a product needs one type: {convert}")
    half = weight.dtype if x.dtype == torch.float32 else x.dtype
    raise TypeError(
        f"{found}. A product needs one type, and autocast is off: "
        f'call this within `torch.autocast("{x.device.type}", {half})`, or {convert}'
    )


def refuse_second_derivative(name: str, backward: CustomOpDef) -> None:
    """Makes the backward op of the function ``name`` raise when it is itself differentiated."""

    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(
            f"`{name}` has no second derivative, and a gradient that it gave under create_graph=True is "
            "being differentiated: detach that gradient or, if the loss needs it, write this layer in plain PyTorch"
        )

    backward.register_autograd(refuse)


def autocast(tensor: Tensor) -> Tensor:
    """Casts the tensor as the current autocast would for a matrix product."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOATS[:3] or tensor.is_meta:
        return tensor
    device = "cuda" if tensor.is_cuda else tensor.device.type  # the first test is cheaper
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that sums and weights are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _fits(found: torch.Size, shape: tuple[int | str, ...]) -> bool:
    if len(found) != len(shape):
        return False
    for place, wanted in enumerate(shape):  # noqa: SIM110 (a generator takes twice as long, at every small call)
        if not isinstance(wanted, str) and found[place] != wanted:
            return False
    return True
