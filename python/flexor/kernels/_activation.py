"""SwiGLU on its own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from ._arguments import check, refuse_second_derivative, wide
from ._library import launch
from ._paths import choose


def swiglu(x: Tensor, *, gate_first: bool = True) -> Tensor:
    """``up * silu(gate)`` of ``x`` [rows, 2 * width], in float32.

    Hugging Face's models have the gate in the first half of a row, and TensorRT-LLM's in the second.
    """
    check("x", x, ("rows", "2 * width"))
    if x.shape[1] % 2:
        raise ValueError(f"`x` has {x.shape[1]} columns, and must have an even number: a gate half and an up half")
    out: Tensor = _swiglu(x, gate_first)
    return out


def plain_swiglu(x: Tensor, gate_first: bool) -> Tensor:
    """Returns the result before it is rounded."""
    gate, up = _halves(x, gate_first)
    return silu(gate) * up


def plain_swiglu_backward(grad: Tensor, x: Tensor, gate_first: bool) -> Tensor:
    gate, up = _halves(x, gate_first)
    sigmoid = gate.sigmoid()
    halves = [grad * up * sigmoid * (1 + gate * (1 - sigmoid)), grad * gate * sigmoid]
    return torch.cat(halves if gate_first else halves[::-1], 1).to(x.dtype).contiguous()


def _halves(x: Tensor, gate_first: bool) -> tuple[Tensor, Tensor]:
    first, second = x.to(wide(x.dtype)).tensor_split(2, dim=1)
    return (first, second) if gate_first else (second, first)


@torch.library.custom_op("flexor::swiglu", mutates_args=())
def _swiglu(x: Tensor, gate_first: bool) -> Tensor:
    if choose("swiglu", x) == "torch":
        return plain_swiglu(x, gate_first).to(x.dtype).contiguous()
    out = _output(x, gate_first)
    launch("swiglu", x.contiguous(), None, gate_first, out)
    return out


@torch.library.custom_op("flexor::swiglu_backward", mutates_args=())
def _swiglu_backward(grad: Tensor, x: Tensor, gate_first: bool) -> Tensor:
    if choose("swiglu_backward", x) == "torch":
        return plain_swiglu_backward(grad, x, gate_first)
    out = x.new_empty(x.shape)
    launch("swiglu_backward", grad.contiguous(), x.contiguous(), gate_first, out)
    return out


def _output(x: Tensor, gate_first: bool) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // 2)


def _save(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.gate_first = inputs[1]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _swiglu_backward(grad, *ctx.saved_tensors, ctx.gate_first), None


_swiglu.register_fake(_output)
_swiglu_backward.register_fake(lambda grad, x, gate_first: x.new_empty(x.shape))
_swiglu.register_autograd(_differentiate, setup_context=_save)
refuse_second_derivative("swiglu", _swiglu_backward)
