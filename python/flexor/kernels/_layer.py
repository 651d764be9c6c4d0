"""A layer of experts as one op, whose kernels apply the activation.

The router's weight is applied to the activation, not to the experts' outputs. Its gradient then follows from the
activation's, so the backward pass needs only the tokens and the preactivation: no permuted copy, and no outputs.
"""

from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from ._arguments import refuse_second_derivative
from ._form import ExpertForm, from_numbers, to_numbers
from ._library import aligned
from ._movement import gather_scales, sum_slots
from ._paths import PathName, choose
from ._products import PRODUCTS, CudaProducts, RowGradients, TorchProducts, kept_rows
from ._routing import Routing, size_obstacle

# A layer's op takes this many tensors that may have gradients, then three maps, the form's numbers and `keep`.
_DIFFERENTIABLE = 5
_TENSORS = _DIFFERENTIABLE + 3


def layer(
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    routing: Routing,
    form: ExpertForm,
    keep: int,
) -> Tensor:
    """Widths are multiples of 8. ``keep`` is that of :func:`kept_rows`."""
    maps = routing.index_map, routing.row_slots, routing.offsets
    out: Tensor = _experts(x, weights, gate_up, down, bias, *maps, to_numbers(form), keep)[0]
    return out


def products_on(
    path: PathName, weights: Tensor, index_map: Tensor, row_slots: Tensor, offsets: Tensor, form: ExpertForm
) -> TorchProducts:
    row_weights = gather_scales(weights.reshape(1, -1), row_slots, 1, native=path != "torch")[0]
    return PRODUCTS[path](index_map.contiguous(), row_slots.contiguous(), offsets.contiguous(), row_weights, form)


def sum_shares(products: TorchProducts, shares: Tensor) -> Tensor:
    """Returns the gradient of the router's weights."""
    index_map = products.index_map
    native = isinstance(products, CudaProducts)
    return gather_scales(shares.sum(1)[None], index_map.flatten(), 1, native=native).view(index_map.shape)


def needed_like(grad: Tensor, needs: list[bool], kept: list[Tensor], *inputs: Any) -> list[Tensor]:
    """Returns empty tensors in the shapes of a backward op's results."""
    return [tensor.new_empty(tensor.shape) for tensor, needed in zip(inputs, needs, strict=False) if needed]


def differentiate_layer(forward: CustomOpDef, backward: CustomOpDef) -> None:
    """``forward`` gives the result and what to keep. ``backward`` takes that, and the same inputs except ``keep``."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs[:_TENSORS], *output[1:])
        ctx.form = inputs[_TENSORS]
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        needs = list(ctx.needs_input_grad[:_DIFFERENTIABLE])
        grads = iter(backward(grad, needs, list(saved[_TENSORS:]), *saved[:_TENSORS], ctx.form))
        return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)

    forward.register_autograd(differentiate, setup_context=save)
    refuse_second_derivative("moe", backward)


@torch.library.custom_op("flexor::experts", mutates_args=())
def _experts(
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    index_map: Tensor,
    row_slots: Tensor,
    offsets: Tensor,
    numbers: list[float],
    keep: int,
) -> tuple[Tensor, Tensor]:
    """The result, and the first rows of the preactivation."""
    form = from_numbers(numbers)
    path = choose("moe", x, obstacle=size_obstacle(index_map.shape[1]), has_hopper=True)
    products = products_on(path, weights, index_map, row_slots, offsets, form)
    x = aligned(x)
    gate_up = aligned(gate_up)
    bias = None if bias is None else aligned(bias)
    rows = len(row_slots)
    kept = kept_rows(row_slots, keep)
    inner = down.shape[1 if form.transposed else 2]
    activated = x.new_empty(rows, inner)
    preactivation = x.new_empty(0, 2 * inner)
    if kept < rows:
        products.within(kept, rows).activate(x, gate_up, bias, activated[kept:])
    if kept:
        preactivation = products.within(0, kept).activate(x, gate_up, bias, activated[:kept])
    results = products.project(activated, aligned(down), transposed=not form.transposed)
    return sum_slots(results, index_map, row_slots, None), preactivation


@_experts.register_fake
def _(
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    index_map: Tensor,
    row_slots: Tensor,
    offsets: Tensor,
    numbers: list[float],
    keep: int,
) -> tuple[Tensor, Tensor]:
    form = from_numbers(numbers)
    return x.new_empty(x.shape), x.new_empty(kept_rows(row_slots, keep), gate_up.shape[2 if form.transposed else 1])


@torch.library.custom_op("flexor::experts_backward", mutates_args=())
def _experts_backward(
    grad: Tensor,
    needs: list[bool],
    kept: list[Tensor],
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    bias: Tensor | None,
    index_map: Tensor,
    row_slots: Tensor,
    offsets: Tensor,
    numbers: list[float],
) -> list[Tensor]:
    """The gradients of those of ``x``, ``weights``, ``gate_up``, ``down`` and ``bias`` that ``needs`` asks for."""
    form = from_numbers(numbers)
    path = choose("moe_backward", x, obstacle=size_obstacle(index_map.shape[1]), has_hopper=True)
    products = products_on(path, weights, index_map, row_slots, offsets, form)
    grad, x, gate_up, down, preactivation = map(aligned, (grad, x, gate_up, down, *kept))
    bias = None if bias is None else aligned(bias)
    grad_preactivation, activated, shares = _row_gradients(products, grad, preactivation, x, gate_up, down, bias)
    grads = {}
    if needs[3]:
        grads[3] = products.weight_gradient(grad, activated, tokens_first=not form.transposed)
    del activated
    if needs[2]:
        grads[2] = products.weight_gradient(x, grad_preactivation, tokens_first=form.transposed)
    if needs[4]:
        grads[4] = products.bias_gradient(grad_preactivation)
    if needs[1]:
        grads[1] = sum_shares(products, shares)
    if needs[0]:
        rows = products.project(grad_preactivation, gate_up, transposed=form.transposed)
        grads[0] = sum_slots(rows, index_map, row_slots, None)
    return [grads[place] for place in sorted(grads)]


def _row_gradients(
    products: TorchProducts,
    grad: Tensor,
    preactivation: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    bias: Tensor | None,
) -> RowGradients:
    """The rows that ``preactivation`` lacks are computed again."""
    gradient, activation, shares = products.new_gradients(x, preactivation.shape[1] // 2)
    rows = len(gradient)
    kept = len(preactivation)
    for start, stop in ((0, kept), (kept, rows)):
        if start < stop:
            part = products.within(start, stop)
            out = gradient[start:stop], activation[start:stop], shares[start:stop]
            own = preactivation if start < kept else part.activate(x, gate_up, bias, out[1])
            part.differentiate(grad, down, own, out)
    return gradient, activation, shares


_experts_backward.register_fake(needed_like)
differentiate_layer(_experts, _experts_backward)
