"""A layer of experts in block-scaled FP8, as one op.

As in the 16-bit layer, the router's weight is applied to the activation, and the preactivation is kept. So are the
weights in FP8, laid out for the backward pass, unless anything is to be computed again.
"""

import warnings

import torch
from torch import Tensor

from ._arguments import FLOATS
from ._form import ExpertForm, from_numbers, to_numbers
from ._fp8_products import HopperFp8, Projection, SimulatedFp8, new_weight_panels
from ._layer import differentiate_layer, needed_like, products_on, sum_shares
from ._library import Panels, aligned
from ._movement import sum_slots
from ._paths import Path, choose, last_path, limit, record
from ._products import WHOLE, kept_rows
from ._routing import Routing, size_obstacle


def fp8_layer(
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
    tensors = x, weights, gate_up, down, bias
    if not (torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)):
        keep = 0
    out: Tensor = _experts_fp8(*tensors, routing.index_map, routing.row_slots, routing.offsets, to_numbers(form), keep)[
        0
    ]
    return out


def _products(
    op: str,
    x: Tensor,
    weights: Tensor,
    stacks: tuple[Tensor, Tensor],
    maps: tuple[Tensor, Tensor, Tensor],
    form: ExpertForm,
) -> SimulatedFp8:
    obstacle = size_obstacle(maps[0].shape[1])
    if any(stack.dtype not in FLOATS[:3] for stack in stacks):
        obstacle = "there is no kernel for weights in torch.float64"
    if choose(op, x, obstacle=obstacle, has_hopper=True) == "hopper":
        return HopperFp8(products_on("hopper", weights, *maps, form))
    reason = f"{last_path(op).reason}, so PyTorch simulates the FP8 products"
    record(op, Path("torch", reason))
    if x.is_cuda and limit() != "torch":
        warnings.warn(f'`precision="fp8"` is slower than 16 bits, because {reason}', stacklevel=1)
    return SimulatedFp8(products_on("torch", weights, *maps, form))


@torch.library.custom_op("flexor::experts_fp8", mutates_args=())
def _experts_fp8(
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
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the first rows of the preactivation, and both weights' panels for the backward pass."""
    form = from_numbers(numbers)
    products = _products("moe", x, weights, (gate_up, down), (index_map, row_slots, offsets), form)
    preactivation, gate_up_panels, activation = _first_product(products, x, gate_up, bias, keep == WHOLE, activate=True)
    assert activation is not None
    results, down_panels, _ = products.forward(
        activation, aligned(down), None, x.dtype, keep=keep == WHOLE, activate=False
    )
    del activation
    if keep:
        products.plain.clear_padding(preactivation)
    if keep != WHOLE:
        preactivation = preactivation[: kept_rows(row_slots, keep)].clone()
    return (
        sum_slots(results, index_map, row_slots, None),
        preactivation,
        *_packed(gate_up_panels),
        *_packed(down_panels),
    )


@_experts_fp8.register_fake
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
) -> tuple[Tensor, ...]:
    form = from_numbers(numbers)
    first, second = (stack if form.transposed else stack.mT for stack in (gate_up, down))
    preactivation = x.new_empty(kept_rows(row_slots, keep), first.shape[2])
    panels = (tensor for stack in (first, second) for tensor in _packed(new_weight_panels(stack, keep == WHOLE)))
    return x.new_empty(x.shape), preactivation, *panels


@torch.library.custom_op("flexor::experts_fp8_backward", mutates_args=())
def _experts_fp8_backward(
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
    products = _products("moe_backward", x, weights, (gate_up, down), (index_map, row_slots, offsets), form)
    preactivation, *panels = map(aligned, kept)
    gate_up_panels = _unpacked(*panels[:2])
    down_panels = _unpacked(*panels[2:])
    if not len(down_panels.data):
        later = type(products)(products.plain.within(len(preactivation), len(row_slots)))
        rest, gate_up_panels, _ = _first_product(later, x, gate_up, bias, needs[0], activate=False)
        preactivation = torch.cat([preactivation, rest]) if len(preactivation) else rest
        del rest
        down_panels = products.weights_for(aligned(down), forward=False, backward=True)[1]

    def weight_gradient(outputs: Panels, inputs: Panels, stack: Tensor) -> Tensor:
        left, right = (inputs, outputs) if form.transposed else (outputs, inputs)
        return products.weight_gradient(left, right, stack.dtype, right_in_blocks=not form.transposed)

    grad_rows, grad_columns = products.quantize_tokens(aligned(grad), by_columns=needs[3])
    grad_activation = products.project(grad_rows, down_panels, None, x.dtype)
    del grad_rows, down_panels
    inner = products.differentiate(grad_activation, preactivation, has_bias=needs[4])
    del grad_activation, preactivation
    grads = {} if inner.bias is None else {4: inner.bias}
    if needs[3]:
        grads[3] = weight_gradient(grad_columns, inner.activation, down)
    del grad_columns
    if needs[2]:
        tokens = products.quantize(aligned(x), tokens=True, by_rows=False, by_columns=True, in_blocks=True).by_columns
        grads[2] = weight_gradient(inner.preactivation.by_columns, tokens, gate_up)
        del tokens
    if needs[1]:
        grads[1] = sum_shares(products.plain, inner.shares)
    if needs[0]:
        rows = products.project(inner.preactivation.by_rows, gate_up_panels, None, x.dtype)
        grads[0] = sum_slots(rows, index_map, row_slots, None)
    return [grads[place] for place in sorted(grads)]


def _packed(panels: Panels) -> tuple[Tensor, Tensor]:
    """Views the data as bytes: tools such as ``opcheck`` do arithmetic on results, which FP8 lacks."""
    return panels.data.view(torch.uint8), panels.scales


def _unpacked(data: Tensor, scales: Tensor) -> Panels:
    return Panels(data.view(torch.float8_e4m3fn), scales)


def _first_product(
    products: SimulatedFp8, x: Tensor, gate_up: Tensor, bias: Tensor | None, keep: bool, *, activate: bool
) -> Projection:
    rows = products.quantize_tokens(aligned(x), by_columns=False).by_rows
    bias = None if bias is None else aligned(bias)
    return products.forward(rows, aligned(gate_up), bias, x.dtype, keep=keep, activate=activate)


_experts_fp8_backward.register_fake(needed_like)
differentiate_layer(_experts_fp8, _experts_fp8_backward)
