"""A layer of SwiGLU experts as one op, whose kernels apply the activation.

The router's weight is applied to the activation, not to the experts' outputs. Its gradient then follows from the
activation's, so the backward pass needs only the tokens and the preactivation: no permuted copy, and no outputs.
"""

from typing import Any

import torch
from torch import Tensor

from ._library import aligned
from ._movement import finalize_op, gather_scales
from ._paths import choose
from ._products import PRODUCTS, CudaProducts, RowGradients, TorchProducts, kept_rows
from ._routing import Routing, too_many


def fused_experts(x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, routing: Routing, keep: int) -> Tensor:
    """Widths are multiples of 8. ``keep`` is that of :func:`kept_rows`."""
    out: Tensor = _experts(x, weights, gate_up, down, routing.index_map, routing.row_slots, routing.offsets, keep)[0]
    return out


def _products(
    op: str, x: Tensor, weights: Tensor, index_map: Tensor, row_slots: Tensor, offsets: Tensor
) -> TorchProducts:
    path = choose(op, x, obstacle=too_many(index_map.shape[1]), has_hopper=True)
    row_weights = gather_scales(weights.reshape(1, -1), row_slots, 1, native=path != "torch")[0]
    return PRODUCTS[path](index_map.contiguous(), row_slots.contiguous(), offsets.contiguous(), row_weights)


@torch.library.custom_op("flexor::experts", mutates_args=())
def _experts(
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    index_map: Tensor,
    row_slots: Tensor,
    offsets: Tensor,
    keep: int,
) -> tuple[Tensor, Tensor]:
    """The result, and the first rows of the preactivation."""
    products = _products("moe", x, weights, index_map, row_slots, offsets)
    x, gate_up = aligned(x), aligned(gate_up)
    rows, kept = len(row_slots), kept_rows(row_slots, keep)
    activation, preactivation = x.new_empty(rows, down.shape[2]), x.new_empty(0, gate_up.shape[1])
    if kept < rows:
        products.within(kept, rows).activate(x, gate_up, activation[kept:])
    if kept:
        preactivation = products.within(0, kept).activate(x, gate_up, activation[:kept])
    results = products.project(activation, aligned(down), transposed=True)
    return finalize_op(results, index_map, row_slots, None), preactivation


@_experts.register_fake
def _(
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    index_map: Tensor,
    row_slots: Tensor,
    offsets: Tensor,
    keep: int,
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(kept_rows(row_slots, keep), gate_up.shape[1])


@torch.library.custom_op("flexor::experts_backward", mutates_args=())
def _experts_backward(
    grad: Tensor,
    needs: list[bool],
    preactivation: Tensor,
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    index_map: Tensor,
    row_slots: Tensor,
    offsets: Tensor,
) -> list[Tensor]:
    """The gradients of those of ``x``, ``weights``, ``gate_up`` and ``down`` that ``needs`` asks for."""
    products = _products("moe_backward", x, weights, index_map, row_slots, offsets)
    grad, x, gate_up, down, preactivation = map(aligned, (grad, x, gate_up, down, preactivation))
    grad_preactivation, activation, shares = _row_gradients(products, grad, preactivation, x, gate_up, down)
    grads = {}
    if needs[3]:
        grads[3] = products.weight_gradient(grad, activation, tokens_first=True)
    del activation
    if needs[2]:
        grads[2] = products.weight_gradient(x, grad_preactivation, tokens_first=False)
    if needs[1]:
        native = isinstance(products, CudaProducts)
        grads[1] = gather_scales(shares.sum(1)[None], index_map.flatten(), 1, native=native).view(weights.shape)
    if needs[0]:
        rows = products.project(grad_preactivation, gate_up, transposed=False)
        grads[0] = finalize_op(rows, index_map, row_slots, None)
    return [grads[place] for place in sorted(grads)]


def _row_gradients(
    products: TorchProducts, grad: Tensor, preactivation: Tensor, x: Tensor, gate_up: Tensor, down: Tensor
) -> RowGradients:
    """The rows that ``preactivation`` lacks are computed again."""
    gradient, activation, shares = products.new_gradients(down)
    rows, kept = len(gradient), len(preactivation)
    for start, stop in ((0, kept), (kept, rows)):
        if start < stop:
            part, out = products.within(start, stop), (gradient[start:stop], activation[start:stop], shares[start:stop])
            part.differentiate(grad, down, preactivation if start < kept else part.activate(x, gate_up, out[1]), out)
    return gradient, activation, shares


@_experts_backward.register_fake
def _(grad: Tensor, needs: list[bool], preactivation: Tensor, *inputs: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, needed in zip(inputs, needs, strict=False) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1], *inputs[:-1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    grads = iter(_experts_backward(grad, list(ctx.needs_input_grad[:4]), *ctx.saved_tensors))
    return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


_experts.register_autograd(_differentiate, setup_context=_save)
