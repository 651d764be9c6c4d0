"""Experts for the transformers library. The model's router has already chosen them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ._arguments import FLOATS, autocast
from ._experts import Precision, apply_experts
from ._form import Activation, ExpertForm, activate
from ._routing import sort_slots


class _Gate(NamedTuple):
    """What an ``_apply_gate`` computes. ``alpha`` and ``limit`` name the module's attributes that hold them."""

    uses_act_fn: bool = False
    alpha: str | None = None
    limit: str | None = None
    up_offset: float = 0.0
    interleaved: bool = False


#: The keys are the modules that define the functions.
_GATES = {
    "transformers.integrations.moe": _Gate(uses_act_fn=True),
    "transformers.models.deepseek_v4.modeling_deepseek_v4": _Gate(uses_act_fn=True, limit="limit"),
    "transformers.models.glm5_next.modeling_glm5_next": _Gate(limit="swiglu_limit"),
    "transformers.models.gpt_oss.modeling_gpt_oss": _Gate(
        alpha="alpha", limit="limit", up_offset=1.0, interleaved=True
    ),
    "transformers.models.hy_v4.modeling_hy_v4": _Gate(limit="swiglu_limit"),
    "transformers.models.minimax_m3_vl.modeling_minimax_m3_vl": _Gate(
        alpha="swiglu_alpha", limit="swiglu_limit", up_offset=1.0
    ),
}
_ACTIVATION_MODULES = ("torch.nn.modules.activation", "transformers.activations")
_TRIED = "_flexor_tried_forward"


def run_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, precision: Precision = None
) -> Tensor:
    """The forward pass of an experts module. An index past its experts, or below zero, is another rank's."""
    reason = obstacle_in_experts(module)
    if reason is None and _has_untried_activation(module):
        reason = obstacle_in_gating(module)
    if reason:
        raise ValueError(
            f'`experts_implementation` is "flexor", which cannot compute {type(module).__name__}, because {reason}:'
            ' use "grouped_mm"'
        )
    # Not `get_parameter`: parallel layers put plain tensors in the parameters' place.
    gate_up = module.gate_up_proj
    out = apply_experts(
        hidden_states.to(autocast(gate_up.new_empty(0)).dtype),
        sort_slots(top_k_weights, top_k_index, int(gate_up.shape[0])),
        gate_up,
        module.down_proj,
        form=form_of(module),
        gate_up_bias=module.gate_up_proj_bias if module.has_bias else None,
        down_bias=module.down_proj_bias if module.has_bias else None,
        precision=precision,
    )
    return out.to(hidden_states.dtype)


def run_experts_in_fp8(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return run_experts(module, hidden_states, top_k_index, top_k_weights, "fp8")


def is_experts(module: nn.Module) -> bool:
    """Whether its class has transformers' ``use_experts_implementation``, which leaves these marks."""
    return all(hasattr(module, mark) for mark in ("config", "has_gate", "has_bias", "is_transposed", "is_concatenated"))


def obstacle_in_experts(module: Any) -> str | None:
    """Returns the reason why :func:`apply_experts` cannot replace this experts module, or None."""
    if getattr(getattr(module, "down_proj", None), "dtype", None) not in FLOATS:
        return "its weights are quantised"
    if not module.has_gate:
        return "it has no gate"
    function = type(module)._apply_gate
    gate = _GATES.get(function.__module__)
    is_patched = "_apply_gate" in vars(module) or hasattr(function, "__wrapped__")  # `wraps` copies `__module__`
    if gate is None or is_patched or gate.interleaved == module.is_concatenated:
        return "it has a gating function of its own"
    if gate.uses_act_fn and _activation(getattr(module, "act_fn", None)) is None:
        return f"its activation is {type(getattr(module, 'act_fn', None)).__name__}, not SiLU or GELU"
    return None


def form_of(module: Any) -> ExpertForm:
    """Returns the form of an experts module that has no obstacle."""
    gate = _GATES[type(module)._apply_gate.__module__]
    limit = getattr(module, gate.limit) if gate.limit else None
    return ExpertForm(
        activation=(_activation(module.act_fn) if gate.uses_act_fn else None) or "silu",
        alpha=getattr(module, gate.alpha) if gate.alpha else 1.0,
        limit=None if limit == math.inf else limit,
        up_offset=gate.up_offset,
        interleaved=gate.interleaved,
        transposed=module.is_transposed,
    )


@torch.compiler.disable(reason="a replaced activation is tried on the CPU once: call flexor.kernels.swap_in first")  # type: ignore[no-untyped-call, untyped-decorator]
def obstacle_in_gating(module: Any) -> str | None:
    """Tests the gating function, and returns what is wrong or None. A replaced activation is tested only once."""
    with _disable_current_modes():  # Selective checkpointing would expect the same ops when it computes again.
        if not gates_as_described(module):
            return f"its gating function does not compute {form_of(module)}"
    if (forward := _replaced_activation(module)) is not None:
        vars(module.act_fn)[_TRIED] = forward
    return None


def gates_as_described(module: Any) -> bool:
    """Tries the module's gating function, which a patch or another release of transformers may have changed."""
    form = form_of(module)
    steps = torch.arange(256, dtype=torch.float64, device="cpu").view(16, 16)
    preactivation = steps.sin() * 1.5 ** (steps % 17)  # of both signs, and from small to far past any limit
    return torch.allclose(_gate_on_cpu(module, preactivation), activate(form, preactivation), rtol=1e-6, atol=1e-9)


def _has_untried_activation(module: Any) -> bool:
    forward = _replaced_activation(module)
    return forward is not None and vars(module.act_fn).get(_TRIED) is not forward


def _replaced_activation(module: Any) -> object | None:
    """The activation's ``forward``, unless it is PyTorch's or transformers' own."""
    function = getattr(module, "act_fn", None)
    if not isinstance(function, nn.Module):
        return None
    if "forward" in vars(function):
        return function.forward
    forward = type(function).forward
    is_own = getattr(forward, "__module__", None) in _ACTIVATION_MODULES and not hasattr(forward, "__wrapped__")
    return None if is_own else forward


def _gate_on_cpu(module: Any, preactivation: Tensor) -> Any:
    """transformers' ``use_kernels=True`` gives the activation a ``forward`` that takes only CUDA tensors.

    Its class's own ``forward`` then stands in. Each try gets a copy, since an activation may work in place.
    """
    try:
        return module._apply_gate(preactivation.clone())
    except (RuntimeError, ValueError):  # the second is Triton's
        if "forward" not in getattr(getattr(module, "act_fn", None), "__dict__", ()):
            raise
    kernel = vars(module.act_fn).pop("forward")
    try:
        return module._apply_gate(preactivation.clone())
    finally:
        module.act_fn.forward = kernel


def _activation(function: object) -> Activation | None:
    from transformers.activations import GELUActivation, GELUTanh, NewGELUActivation, SiLUActivation

    if isinstance(function, (nn.SiLU, SiLUActivation)) or function is torch.nn.functional.silu:
        return "silu"
    if isinstance(function, (GELUTanh, NewGELUActivation)):
        return "gelu_tanh"
    return "gelu" if isinstance(function, GELUActivation) else None
