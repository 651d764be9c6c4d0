"""What an expert computes between its two products, and how its weights are laid out."""

import math
import struct
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

Activation = Literal["silu", "gelu", "gelu_tanh"]

_ACTIVATIONS = get_args(Activation)  # in the order of the C ABI
_ENCODED = struct.Struct("ifffii")


class ExpertForm(NamedTuple):
    """An expert's activation is ``f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)``.

    The default is SwiGLU. Every field is a constant of the layer, and its kernels are compiled for it.
    """

    activation: Activation = "silu"
    """``f``: ``g * sigmoid(alpha * g)``, GELU, or GELU's approximation by tanh."""
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0
    interleaved: bool = False
    """Gates and ups alternate in ``gate_up`` and its bias. Otherwise all gates come first."""
    transposed: bool = False
    """Each matrix is [inputs, outputs]. Otherwise it is [outputs, inputs], as in ``nn.Linear``."""


SWIGLU = ExpertForm()


def check_form(form: ExpertForm) -> None:
    if not isinstance(form, ExpertForm):
        raise TypeError(f"`form` is a {type(form).__name__}, and must be an ExpertForm")
    if form.activation not in _ACTIVATIONS:
        raise ValueError(f"`form.activation` is {form.activation!r}, and must be one of {_ACTIVATIONS}")
    for name, number in (("alpha", form.alpha), ("up_offset", form.up_offset)):
        if not _is_finite(number):
            raise ValueError(f"`form.{name}` is {number!r}, and must be a finite number")
    if form.alpha != 1 and form.activation != "silu":
        raise ValueError(f"`form.alpha` is {form.alpha}, which only 'silu' takes: leave it at 1")
    if form.limit is not None and not (_is_finite(form.limit) and form.limit > 0):
        raise ValueError(f"`form.limit` is {form.limit!r}, and must be a finite number above 0, or None")
    for name, flag in (("interleaved", form.interleaved), ("transposed", form.transposed)):
        if not isinstance(flag, bool):
            raise TypeError(f"`form.{name}` is a {type(flag).__name__}, and must be a bool")


def to_numbers(form: ExpertForm) -> list[float]:
    """Packs the form into one argument, since an op's host time grows with the square of their count."""
    fields = _ACTIVATIONS.index(form.activation), form.alpha, form.limit or 0, *form[3:]
    return [float(field) for field in fields]


def from_numbers(numbers: list[float]) -> ExpertForm:
    activation, alpha, limit, up_offset, interleaved, transposed = numbers
    return ExpertForm(
        _ACTIVATIONS[int(activation)], alpha, limit or None, up_offset, bool(interleaved), bool(transposed)
    )


def encode(form: ExpertForm) -> bytes:
    """Packs the form as a ``FlexorExpertForm``."""
    limit = math.inf if form.limit is None else form.limit
    activation = _ACTIVATIONS.index(form.activation)
    return _ENCODED.pack(activation, form.alpha, limit, form.up_offset, form.interleaved, form.transposed)


def activate(form: ExpertForm, preactivation: Tensor) -> Tensor:
    """Maps [rows, 2 * inner] to [rows, inner], in the same type."""
    gate, up = _clamped(form, *_halves(form, preactivation))
    return _gate_function(form, gate) * up


def differentiate(form: ExpertForm, preactivation: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The activation, and the preactivation's gradient. As in ``torch.clamp``, a value at the limit has one."""
    raw_gate, raw_up = _halves(form, preactivation)
    gate, up = _clamped(form, raw_gate, raw_up)
    gated = _gate_function(form, gate)
    if form.activation == "silu":
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate if form.alpha == 1 else gate * form.alpha)
    else:
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate=_approximation(form))
    grad_up = grad * gated
    if form.limit is not None:
        grad_gate = grad_gate.where(raw_gate <= form.limit, 0)
        grad_up = grad_up.where(raw_up.abs() <= form.limit, 0)
    return gated * up, torch.stack([grad_gate, grad_up], 2 if form.interleaved else 1).flatten(1)


def _is_finite(number: object) -> bool:
    return isinstance(number, int | float) and not isinstance(number, bool) and -math.inf < number < math.inf


def _halves(form: ExpertForm, preactivation: Tensor) -> tuple[Tensor, Tensor]:
    if form.interleaved:
        return preactivation[:, 0::2], preactivation[:, 1::2]
    inner = preactivation.shape[1] // 2
    return preactivation[:, :inner], preactivation[:, inner:]


def _clamped(form: ExpertForm, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    if form.limit is not None:
        gate = gate.clamp(max=form.limit)
        up = up.clamp(-form.limit, form.limit)
    return gate, up + form.up_offset if form.up_offset else up


def _gate_function(form: ExpertForm, gate: Tensor) -> Tensor:
    if form.activation != "silu":
        return gelu(gate, approximate=_approximation(form))
    return silu(gate) if form.alpha == 1 else gate * torch.sigmoid(gate * form.alpha)


def _approximation(form: ExpertForm) -> str:
    return "tanh" if form.activation == "gelu_tanh" else "none"
