"""A layer of gated experts: its arguments, and what comes before and after its op."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._arguments import FLOATS, autocast, check, check_share, refuse_mixed_types, wide
from ._form import SWIGLU, ExpertForm, check_form
from ._fp8_layer import fp8_layer
from ._layer import layer
from ._products import GEMM_ALIGN, WHOLE
from ._routing import Routing, check_routing, route

Precision = Literal["fp8"] | None


def moe(
    x: Tensor,
    router_logits: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int,
    *,
    form: ExpertForm = SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    precision: Precision = None,
    recompute: float = False,
) -> Tensor:
    """Runs each token through its ``top_k`` experts, and sums the results by their renormalised softmax scores.

    ``x`` is [tokens, hidden] and ``router_logits`` [tokens, experts]. The other arguments are as in
    :func:`apply_experts`, which together with :func:`route` gives other ways to route.
    """
    check_form(form)
    check("x", x, ("tokens", "hidden"))
    _check_layout(form, gate_up, down, x.shape[1])
    check("gate_up", gate_up, _stack_shape(form, "experts", "2 * inner", x.shape[1]), beside=x)
    check("router_logits", router_logits, (x.shape[0], gate_up.shape[0]), beside=x)
    return apply_experts(
        x,
        route(router_logits, top_k),
        gate_up,
        down,
        form=form,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        precision=precision,
        recompute=recompute,
    )


def apply_experts(
    x: Tensor,
    routing: Routing,
    gate_up: Tensor,
    down: Tensor,
    *,
    form: ExpertForm = SWIGLU,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    precision: Precision = None,
    recompute: float = False,
) -> Tensor:
    """Runs ``x`` [tokens, hidden] through the routing's local experts, and sums the results by its weights.

    ``gate_up`` is [local experts, 2 * inner, hidden], gate first, and ``down`` [local experts, hidden, inner], unless
    ``form`` lays them out otherwise. Their biases are [local experts, 2 * inner] and [local experts, hidden].
    ``last_path("moe")`` tells how it ran.

    With ``precision="fp8"``, the operands of all six products are rounded to block-scaled E4M3, and the weights may
    have another type than ``x``. Off Hopper, PyTorch simulates this, which is slower than 16 bits.

    ``recompute``, from 0 to 1, is the share of the preactivation that the backward pass computes again, and that is
    not kept for it. With True, only the inputs are kept.
    """
    check_form(form)
    check_precision(precision)
    check_share("recompute", recompute)
    x = autocast(x)
    if precision is None:  # FP8 is made straight from the master weights
        gate_up = autocast(gate_up)
        down = autocast(down)
    check("x", x, ("tokens", "hidden"))
    tokens, _ = check_routing(routing, x)
    check("x", x, (tokens, "hidden"))
    check("routing.offsets", routing.offsets, ("local experts + 1",), (torch.int32,), x)
    if routing.align % GEMM_ALIGN:
        raise ValueError(f"`routing` has an align of {routing.align}: route with a multiple of {GEMM_ALIGN}")
    experts = routing.offsets.shape[0] - 1
    hidden = x.shape[1]
    _check_layout(form, gate_up, down, hidden)
    dtypes = (x.dtype,) if precision is None else FLOATS
    for name, stack in (("down", down), ("gate_up", gate_up)):
        if (
            isinstance(stack, Tensor)
            and stack.dtype not in dtypes
            and stack.dtype in FLOATS
            and stack.device == x.device
        ):
            refuse_mixed_types(f"`{name}` has dtype {stack.dtype} and `x` {x.dtype}", stack, x)
    check("down", down, _stack_shape(form, experts, hidden, "inner"), dtypes, x)
    inner = down.shape[1 if form.transposed else 2]
    check("gate_up", gate_up, _stack_shape(form, experts, 2 * inner, hidden), dtypes, x)
    if hidden == 0 or inner == 0:
        raise ValueError(f"`down` has shape {list(down.shape)}, and no size in it may be zero")
    if gate_up_bias is not None:
        check("gate_up_bias", gate_up_bias, (experts, 2 * inner), beside=x)
        gate_up_bias = gate_up_bias.to(x.dtype)
    if down_bias is not None:
        check("down_bias", down_bias, (experts, hidden), beside=x)

    # Every grouped GEMM needs rows that are multiples of 16 bytes. In every form, a gate of zero gives zero.
    more_hidden = -hidden % 8
    more_inner = -inner % 8
    if more_hidden or more_inner:
        x = pad(x, (0, more_hidden))
        gate_up = _pad_stack(form, gate_up, 0, more_hidden)
        gate_up = _pad_halves(form, gate_up, 2 if form.transposed else 1, more_inner)
        down = _pad_stack(form, down, more_hidden, more_inner)
        if gate_up_bias is not None:
            gate_up_bias = _pad_halves(form, gate_up_bias, 1, more_inner)
    weights = routing.weights.to(wide(x.dtype))
    keep = int((1 - recompute) * WHOLE)
    out = (fp8_layer if precision else layer)(x, weights, gate_up, down, gate_up_bias, routing, form, keep)
    if more_hidden:
        out = out[:, :hidden].contiguous()
    if down_bias is not None:
        out = _add_down_bias(out, down_bias.to(out.dtype), weights, routing)
    return out


def check_precision(precision: Precision) -> None:
    if precision is not None and precision != "fp8":
        raise ValueError(f"`precision` is {precision!r}, and must be 'fp8', or None for the inputs' own type")


def _check_layout(form: ExpertForm, gate_up: Tensor, down: Tensor, hidden: int) -> None:
    """Raises if the weights fit the layout that ``form`` does not have. No weights fit both."""
    if not (isinstance(gate_up, Tensor) and isinstance(down, Tensor) and gate_up.dim() == down.dim() == 3):
        return
    outputs, inputs = (1, 2) if form.transposed else (2, 1)  # in that other layout
    inner = down.shape[inputs]
    if 0 < hidden == down.shape[outputs] == gate_up.shape[inputs] and gate_up.shape[outputs] == 2 * inner:
        layout = "[outputs, inputs]" if form.transposed else "[inputs, outputs]"
        raise ValueError(
            f"`down` has shape {list(down.shape)} and `gate_up` {list(gate_up.shape)}, so each matrix is {layout}, "
            f"but `form.transposed` is {form.transposed}: pass form=ExpertForm(transposed={not form.transposed})"
        )


def _stack_shape(form: ExpertForm, experts: int | str, outputs: int | str, inputs: int | str) -> tuple[int | str, ...]:
    return (experts, inputs, outputs) if form.transposed else (experts, outputs, inputs)


def _pad_stack(form: ExpertForm, stack: Tensor, outputs: int, inputs: int) -> Tensor:
    if not outputs and not inputs:
        return stack
    return pad(stack, (0, outputs, 0, inputs) if form.transposed else (0, inputs, 0, outputs))


def _pad_halves(form: ExpertForm, tensor: Tensor, dim: int, more: int) -> Tensor:
    """Pads the gates and the ups by ``more`` zeros each, along ``dim``."""
    if not more:
        return tensor
    later = (0, 0) * (tensor.dim() - 1 - dim)
    if form.interleaved:
        return pad(tensor, (*later, 0, 2 * more))
    return pad(torch.unflatten(tensor, dim, (2, -1)), (*later, 0, more)).flatten(dim, dim + 1)


def _add_down_bias(out: Tensor, bias: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """One product with the weights as [tokens, local experts], which has zeros for those that a token did not choose.

    Zero times NaN is NaN. So what is not finite in a bias is left out, and makes its own slots' weights NaN instead.
    """
    finite = bias.isfinite()
    factors = pad(weights.new_ones(bias.shape[0]).where(finite.all(1), torch.nan), (1, 0))
    columns = torch.bucketize(routing.index_map.contiguous(), routing.offsets, right=True)  # 0 for a slot with no row
    by_expert = weights.new_zeros(weights.shape[0], routing.offsets.shape[0])
    by_expert = by_expert.scatter_add(1, columns, weights * factors[columns])[:, 1:]
    return torch.addmm(out, by_expert.to(out.dtype), bias.where(finite, 0))
