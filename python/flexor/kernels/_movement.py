"""Moving tokens into a sorted buffer and back."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import check, refuse_second_derivative, wide
from ._library import launch
from ._paths import HALVES, choose
from ._routing import Routing, check_routing, size_obstacle


def permute(x: Tensor, routing: Routing) -> Tensor:
    """Copies each token of ``x`` [tokens, width] to the rows of its slots. Padding rows are zeros."""
    check("x", x, ("tokens", "width"))
    tokens, _ = check_routing(routing, x)
    check("x", x, (tokens, "width"))
    out: Tensor = permute_op(x, routing.index_map, routing.row_slots)
    return out


def finalize(x: Tensor, routing: Routing, *, weighted: bool = True) -> Tensor:
    """Sums each token's rows of ``x`` [rows, width] in float32, times the routing's weights if ``weighted``."""
    check("x", x, ("rows", "width"))
    _, rows = check_routing(routing, x)
    check("x", x, (rows, "width"))
    weights = routing.weights.to(wide(x.dtype)) if weighted else None
    out: Tensor = finalize_op(x, routing.index_map, routing.row_slots, weights)
    return out


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """``x[index]``, with zeros where the index is out of range."""
    padded = torch.cat([x, x.new_zeros(1, *x.shape[1:])])
    return padded[index.where((index >= 0) & (index < len(x)), len(x))]


def gather_scales(scales: Tensor, index: Tensor, divisor: int, *, native: bool) -> Tensor:
    """``scales[:, index // divisor]``, with zeros where the index is -1."""
    if not native:
        return take_rows(scales.T, index // divisor).T.contiguous()
    out = scales.new_empty(scales.shape[0], index.shape[0])
    launch("gather_scales", scales.contiguous(), index.contiguous(), divisor, out)
    return out


@torch.library.custom_op("flexor::permute", mutates_args=())
def permute_op(x: Tensor, index_map: Tensor, row_slots: Tensor) -> Tensor:
    top_k = index_map.shape[1]
    if choose("permute", x, (*HALVES, torch.float8_e4m3fn), obstacle=size_obstacle(top_k)) == "torch":
        bits = x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x
        return take_rows(bits, row_slots // top_k).view(x.dtype).contiguous()
    out = _permute_output(x, index_map, row_slots)
    launch("permute", x.contiguous(), index_map.contiguous(), row_slots.contiguous(), out)
    return out


def sum_slots(x: Tensor, index_map: Tensor, row_slots: Tensor, weights: Tensor | None) -> Tensor:
    """The body of ``finalize_op``. Other ops call it directly, which saves a dispatch."""
    if choose("finalize", x, obstacle=size_obstacle(index_map.shape[1])) == "torch":
        parts = take_rows(x, index_map).to(wide(x.dtype))
        if weights is not None:
            parts *= weights.where(index_map >= 0, 0)[..., None]
        return parts.sum(1).to(x.dtype).contiguous()
    out = _finalize_output(x, index_map)
    launch("finalize", x.contiguous(), index_map.contiguous(), None if weights is None else weights.contiguous(), out)
    return out


finalize_op = torch.library.custom_op("flexor::finalize", sum_slots, mutates_args=())


@torch.library.custom_op("flexor::finalize_backward", mutates_args=())
def _finalize_backward(
    grad: Tensor, x: Tensor, index_map: Tensor, row_slots: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    inputs = [tensor.contiguous() for tensor in (grad, x, index_map, row_slots, weights)]
    if choose("finalize_backward", x, obstacle=size_obstacle(index_map.shape[1])) == "torch":
        grad, x, index_map, row_slots, weights = inputs
        grad = grad.to(weights.dtype)
        grad_x = take_rows(grad, row_slots // index_map.shape[1]) * take_rows(weights.view(-1, 1), row_slots)
        return grad_x.to(x.dtype), (take_rows(x, index_map) * grad[:, None]).sum(2).where(index_map >= 0, 0)
    outputs = _finalize_gradients(*inputs)
    launch("finalize_backward", *inputs, *outputs)
    return outputs


def _permute_output(x: Tensor, index_map: Tensor, row_slots: Tensor) -> Tensor:
    return x.new_empty(row_slots.shape[0], x.shape[1])


def _finalize_output(x: Tensor, index_map: Tensor, *_: object) -> Tensor:
    return x.new_empty(index_map.shape[0], x.shape[1])


def _finalize_gradients(
    grad: Tensor, x: Tensor, index_map: Tensor, row_slots: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _save_permute(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _differentiate_permute(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return finalize_op(grad, *ctx.saved_tensors, None), None, None


def _save_finalize(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, index_map, row_slots, weights = inputs
    ctx.save_for_backward(None if weights is None else x, index_map, row_slots, weights)


def _differentiate_finalize(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, index_map, row_slots, weights = ctx.saved_tensors
    if weights is None:
        return permute_op(grad, index_map, row_slots), None, None, None
    grad_x, grad_weights = _finalize_backward(grad, x, index_map, row_slots, weights)
    return grad_x, None, None, grad_weights


permute_op.register_fake(_permute_output)
finalize_op.register_fake(_finalize_output)
_finalize_backward.register_fake(_finalize_gradients)
permute_op.register_autograd(_differentiate_permute, setup_context=_save_permute)
finalize_op.register_autograd(_differentiate_finalize, setup_context=_save_finalize)
refuse_second_derivative("finalize", _finalize_backward)
