"""Making a model that is already built use our kernels."""

import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from ._forwards import declared_code, reaches, skips_child
from ._module import MoE
from ._transformers import register_with_transformers, takes_padding_mask
from ._transformers_experts import is_experts, obstacle_in_experts, obstacle_in_gating

#: The words that appear in code that looks its implementation up in transformers' interface of that name.
_DISPATCH = {
    "attention": ("ALL_ATTENTION_FUNCTIONS", "_attn_implementation"),
    "experts": ("get_interface", "_experts_implementation"),
}


class Swapped(NamedTuple):
    """The layers that :func:`swap_in` took, by their names in the model.

    Who computes a call also depends on its device, types and sizes, which ``last_path`` tells afterwards.
    """

    attention: list[str]
    """They call :func:`attention` or :func:`packed_attention` where their mask allows."""
    experts: list[str]
    """They call :func:`apply_experts`."""


def swap_in(model: nn.Module, kernels: Collection[str]) -> Swapped:
    """Makes the transformers layers in ``model`` use our ``"attention"``, our ``"moe"`` experts, or both.

    ``"moe_fp8"`` is ``"moe"`` with ``precision="fp8"``, which it also sets in each :class:`MoE`.

    Only the model's configuration changes, so its parameters, routers and auxiliary loss stay, and other models that
    share the configuration object change with it. If a kernel cannot compute a layer, or finds none to compute, this
    raises ValueError and changes nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` is a {type(model).__name__}, and must be a torch.nn.Module")
    if isinstance(kernels, str) or not isinstance(kernels, Collection):
        raise TypeError(f'`kernels` is a {type(kernels).__name__}, and must be a collection, such as ["attention"]')
    for name in kernels:
        if name not in ("attention", "moe", "moe_fp8"):
            raise ValueError(f'`kernels` has {name!r}, and may have only "attention", "moe" and "moe_fp8"')
    fp8 = "moe_fp8" in kernels
    attention = _attention_layers(model) if "attention" in kernels else {}
    experts = _experts_layers(model, "moe_fp8" if fp8 else "moe") if fp8 or "moe" in kernels else {}
    if attention or experts:
        register_with_transformers()
    # The model's own setters judge by the source file of its class, and do nothing for a subclass from elsewhere.
    # The key "" leaves nested configurations as they are.
    for layer in attention.values():
        layer.config._attn_implementation = {"": "flexor"}
    for layer in experts.values():
        layer.config._experts_implementation = {"": "flexor_fp8" if fp8 else "flexor"}
    for module in model.modules():
        if fp8 and isinstance(module, MoE):
            module.precision = "fp8"
    return Swapped(list(attention), list(experts))


def _attention_layers(model: nn.Module) -> dict[str, Any]:
    layers = {name: module for name, module in model.named_modules() if _is_attention(module)}
    if not layers:
        raise ValueError(
            f'`kernels` has "attention", but no layer of {type(model).__name__} uses transformers\' attention'
            " interface: leave it out, and call flexor.kernels.attention in the model where batches are padded or long"
        )
    for name, layer in layers.items():
        if reason := _bypass(model, name, "attention"):
            raise _refusal("attention", name, layer, reason)
        if getattr(layer, "attn_logit_softcapping", None) is not None:
            raise _refusal("attention", name, layer, "it soft-caps its scores")
        if _has_sinks(layer) and not (_passes_sinks(layer) and takes_padding_mask(type(layer.config).__module__)):
            raise _refusal("attention", name, layer, "it has attention sinks, and cannot use FlashAttention")
    configs = [layer.config for layer in layers.values()]
    if any(map(_has_sinks, layers.values())):  # which are why such a model cannot use SDPA
        return layers
    for name, module in model.named_modules():
        if not getattr(module, "_supports_sdpa", True) and any(module.config is config for config in configs):
            raise _refusal("attention", name, module, "it does not support scaled_dot_product_attention")
    return layers


def _experts_layers(model: nn.Module, kernel: str) -> dict[str, Any]:
    layers = {name: module for name, module in model.named_modules() if is_experts(module)}
    if not layers and not any(isinstance(module, MoE) for module in model.modules()):
        raise ValueError(
            f'`kernels` has "{kernel}", but no layer of {type(model).__name__} uses transformers\' experts interface:'
            " leave it out, or build the model's experts from flexor.kernels.MoE"
        )
    for name, layer in layers.items():
        if reason := obstacle_in_experts(layer) or obstacle_in_gating(layer) or _bypass(model, name, "experts"):
            raise _refusal(kernel, name, layer, reason)
        if _runs_custom_forward(layer):
            raise _refusal(
                kernel,
                name,
                layer,
                "it is custom code that runs a `forward` of its own, which may do more than its class declares",
                'leave it out or, if "grouped_mm" gives the same results, make the model with'
                ' experts_implementation="flexor"',
            )
    return layers


def _bypass(model: nn.Module, name: str, interface: str) -> str | None:
    """Returns the reason why the named layer would ignore the configured implementation, or None."""
    if not reaches(model.get_submodule(name), *_DISPATCH[interface]):
        return f"its `forward` never calls transformers' {interface} interface for the configured implementation"
    parent_name, _, child = name.rpartition(".")
    parent = model.get_submodule(parent_name)
    if child and skips_child(parent, child):
        return f"the `forward` of its parent, {type(parent).__name__}, never calls it"
    return None


def _runs_custom_forward(experts: Any) -> bool:
    """``use_experts_implementation`` wraps a class's ``forward``, and calls it only if no implementation is chosen."""
    if experts.config._experts_implementation not in (None, "eager"):
        return False
    forwards = (vars(kind).get("forward") for kind in type(experts).__mro__)
    wrappers = (each for each in forwards if inspect.isfunction(each) and "get_interface" in each.__code__.co_names)
    return any(not wrapper.__module__.startswith("transformers.") for wrapper in wrappers)


def _is_attention(module: nn.Module) -> bool:
    """Such layers share no base class, but each looks its implementation up in the same table."""
    forwards = declared_code(module) if hasattr(module, "config") else []
    return any("ALL_ATTENTION_FUNCTIONS" in code.co_names for code in forwards)


def _has_sinks(layer: nn.Module) -> bool:
    return getattr(layer, "sinks", None) is not None


def _passes_sinks(layer: nn.Module) -> bool:
    """Whether the layer passes its sinks on. If not, only its own eager attention reads them."""
    return reaches(layer, "s_aux")


def _refusal(kernel: str, name: str, module: nn.Module, reason: str, cure: str = "leave it out") -> ValueError:
    where = f"{name} ({type(module).__name__})" if name else type(module).__name__
    return ValueError(f'`kernels` has "{kernel}", which cannot compute {where}, because {reason}: {cure}')
