"""Reads the architecture of a transformers model, and adapts such a model to a strategy."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

#: Flexor's names for the styles in a `base_model_tp_plan`. Any other style keeps its name, and is refused later.
_STYLES = {
    "colwise": "columns",
    "rowwise": "rows",
    "colwise_gather_output": "columns_gathered",
    "rowwise_split_input": "rows_scattered",
    "replicated_with_grad_allreduce": "per_head",
}


def describe(model: Any) -> dict[str, Any]:
    """The `Architecture` fields of a model that is built like Llama. It is empty for any other model."""
    base = decoder_of(model)
    if base is None:
        return {}
    prefix = "" if base is model else f"{model.base_model_prefix}."
    outputs = [] if base is model else [name for name, child in model.named_children() if child is not base]
    experts = [name for name, module in model.named_modules() if _holds_experts(module)]
    tensor = {
        prefix + pattern: _STYLES.get(style, style)
        for pattern, style in (base.config.base_model_tp_plan or {}).items()
        if pattern != "embed_tokens" and not (experts and "experts" in pattern.split("."))
    }
    splits_heads = any(style == "columns" and "attn" in pattern for pattern, style in tensor.items())
    if tensor and type(base.embed_tokens) is nn.Embedding:
        tensor[f"{prefix}embed_tokens"] = "columns_gathered"
        if isinstance(head := getattr(model, "lm_head", None), nn.Linear):
            # An embedding's columns are the rows of a Linear that has the same weight.
            tensor["lm_head"] = "rows_scattered" if head.weight is base.embed_tokens.weight else "columns_gathered"
    return {
        "layers": f"{prefix}layers",
        "first": [f"{prefix}embed_tokens"],
        "last": [f"{prefix}norm", *outputs],
        "tensor": tensor,
        "heads": base.config.num_attention_heads if splits_heads else None,
        "key_value_heads": getattr(base.config, "num_key_value_heads", None) if splits_heads else None,
        "experts": experts,
    }


def decoder_of(model: Any) -> Any:
    """The module with the embedding and the layers, if `model` is one of transformers' and is built like Llama."""
    if not _is_pretrained(model):
        return None
    children = dict(model.base_model.named_children())
    is_like_llama = {"embed_tokens", "norm"} <= children.keys() and isinstance(children.get("layers"), nn.ModuleList)
    return model.base_model if is_like_llama else None


def initializers(model: nn.Module) -> dict[nn.Module, Callable[[nn.Module], object]]:
    """For each module inside a transformers model, the `_init_weights` of the innermost such model."""
    owners: list[Any] = [module for module in model.modules() if _is_pretrained(module)]
    return {module: owner._init_weights for owner in owners for module in owner.modules()}


def train_without_cache(model: nn.Module) -> None:
    """Turn off the key-value cache while training.

    A recomputed layer would add to the cache twice, and each layer would be compiled separately for its cache index.
    """
    for module in model.modules():
        if _is_pretrained(module) and module.base_model is module and hasattr(module.config, "use_cache"):
            module.register_forward_pre_hook(_without_cache, with_kwargs=True)


def ignoring_autocast(model: nn.Module) -> list[nn.Module]:
    """The experts that use `grouped_mm`, which ignores autocast and computes in the dtype of their parameters."""
    experts: list[Any] = [module for module in model.modules() if _holds_experts(module)]
    return [each for each in experts if getattr(each.config, "_experts_implementation", None) == "grouped_mm"]


def _without_cache(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {**kwargs, "use_cache": False} if torch.is_grad_enabled() else kwargs


def _is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def _holds_experts(module: nn.Module) -> bool:
    """The library's `use_experts_implementation` adds these attributes."""
    return all(hasattr(module, name) for name in ("_apply_gate", "num_experts", "config"))
