"""Attention for the transformers library."""

import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._attention import attention, packed_attention
from ._attention_op import HEAD_SIZES
from ._attention_torch import causal_mask
from ._paths import capability_of
from ._transformers_experts import run_experts, run_experts_in_fp8


def register_with_transformers() -> None:
    """Makes ``attn_implementation="flexor"`` and ``experts_implementation="flexor"`` available to transformers 5.

    ``experts_implementation="flexor_fp8"`` is the same with ``precision="fp8"``.

    Causal, sliding-window and bidirectional attention, padded or not, go to :func:`attention`, and packed causal
    batches to :func:`packed_attention`. Any other mask, such as that of a cache of earlier tokens, goes to
    transformers' own ``"sdpa"`` or, with sinks, becomes a bias.
    """
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ExpertsInterface

    AttentionInterface.register("flexor", _attend)
    AttentionMaskInterface.register("flexor", _make_mask)
    ExpertsInterface.register("flexor", run_experts)
    ExpertsInterface.register("flexor_fp8", run_experts_in_fp8)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def takes_padding_mask(config_module: str) -> bool:
    """Custom code seldom says whether it can use FlashAttention, so it is trusted to just pass the mask on."""
    return not config_module.startswith("transformers.models.") or _passes_masks_on(config_module)


def _make_mask(*, q_length: int, kv_length: int, attention_mask: Tensor | None = None, **rest: Any) -> Tensor | None:
    """Returns the smallest full mask: the padding mask (2-D), packed sequences' bounds (1-D), or all pairs (4-D).

    Under a sliding window, the first two become 3-D: see :func:`_with_window`.
    """
    # torch.compile cannot trace an import from the lazy top module.
    from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

    config = rest.get("config")
    if config is not None and _has_own_attention(type(config).__module__):
        raise ValueError(
            f'`attn_implementation` is "flexor", which {config.model_type} models cannot use, because they compute'
            ' attention themselves: use "eager"'
        )
    if attention_mask is not None and _has_window(attention_mask):  # which `generate` made ahead of the model
        return attention_mask
    rule = rest.get("mask_function", causal_mask_function)
    causal = rule is causal_mask_function and rest.get("allow_is_causal_skip", True)
    bidirectional = rule is bidirectional_mask_function and rest.get("allow_is_bidirectional_skip")
    from_start = all(isinstance(rest.get(name, 0), int) and not rest.get(name) for name in ("q_offset", "kv_offset"))
    whole = attention_mask is None or attention_mask.shape[1] == kv_length
    plain = from_start and whole and (bidirectional or (causal and q_length == kv_length))
    if plain and (attention_mask is None or takes_padding_mask(type(config).__module__)):
        return attention_mask
    window = _window(config, rest.get("local_size"))
    if from_start and whole and q_length == kv_length and _passes_masks_on(type(config).__module__):
        # transformers allows the skip only where it has added nothing to the rule.
        if window is not None and rest.get("allow_is_causal_skip"):
            nothing = torch.empty(0, 0, dtype=torch.bool, device=rest.get("device"))
            return _with_window(nothing if attention_mask is None else attention_mask, window)
        bounds = None if attention_mask is not None or torch.compiler.is_compiling() else _packed_bounds(rule, window)
        if bounds is not None:
            return bounds if window is None else _with_window(bounds[None], window)
    pairs: Tensor | None = sdpa_mask(q_length=q_length, kv_length=kv_length, attention_mask=attention_mask, **rest)
    return pairs


def _window(config: Any, local_size: int | None) -> int | None:
    """``local_size``, if it is that of a sliding window. Chunked attention gives one too."""
    chunked = getattr(config, "attention_chunk_size", None) is not None
    return local_size if not chunked and local_size == getattr(config, "sliding_window", None) else None


def _with_window(mask: Tensor, window: int) -> Tensor:
    """A view whose last size is the window. The mask has to carry it, since not every layer passes on its own."""
    return mask[:, :, None].expand(-1, -1, window)


def _has_window(mask: Tensor) -> bool:
    return mask.dim() == 3 and (mask.stride(2) == 0 or mask.shape[2] == 1 or mask.numel() == 0)


def _split_window(mask: Tensor | None) -> tuple[Tensor | None, int | None]:
    if mask is None or not _has_window(mask):
        return mask, None
    if mask.numel() == 0:
        return None, mask.shape[2]
    return mask[:, :, 0] if mask.dtype == torch.bool else mask[0, :, 0], mask.shape[2]


def _packed_bounds(rule: Callable[..., Any], window: int | None) -> Tensor | None:
    """The bounds over the flattened batch, if ``rule`` is just the causal one, in that window, within sequences.

    The sequences come from the position ids. Their number depends on the data, so the host waits here, as it did when
    transformers looked for them.
    """
    from transformers.masking_utils import (
        and_masks,
        causal_mask_function,
        packed_sequence_mask_function,
        sliding_window_overlay,
    )
    from transformers.utils.import_utils import is_tracing

    def captured(function: Callable[..., Any], like: Callable[..., Any], name: str) -> Any:
        same = getattr(function, "__code__", None) is like.__code__
        return inspect.getclosurevars(function).nonlocals.get(name) if same else None

    def halves(function: Callable[..., Any]) -> tuple[Any, Any]:
        parts = captured(function, and_masks(), "mask_functions")
        return parts if parts is not None and len(parts) == 2 else (None, None)

    within, apart = halves(rule)
    if window is not None:
        overlay, within = halves(within)
        if captured(overlay, sliding_window_overlay(window), "sliding_window") != window:
            return None
    if within is not causal_mask_function:
        return None
    sequences = captured(apart, packed_sequence_mask_function(torch.empty(0)), "packed_sequence_mask")
    if sequences is None or is_tracing(sequences):
        return None
    starts = pad(sequences.diff() != 0, (1, 0), value=True).flatten()
    return pad(starts, (0, 1), value=True).nonzero().flatten().int()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _passes_masks_on(config_module: str) -> bool:
    """Some models compute with the mask themselves. Those that can use FlashAttention, which has none, do not."""
    module = _modeling(config_module)
    classes = [] if module is None else _classes(module)
    flags = [kind._supports_flash_attn for kind in classes if hasattr(kind, "_supports_flash_attn")]
    return bool(flags) and all(flags)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_own_attention(config_module: str) -> bool:
    """Older models accept any implementation's name and its mask, but never call it. They would see later tokens."""
    module = _modeling(config_module)
    if module is None or not config_module.startswith("transformers.models."):
        return False
    attends = any("Attention" in kind.__name__ for kind in _classes(module))
    return attends and "ALL_ATTENTION_FUNCTIONS" not in vars(module)


def _modeling(config_module: str) -> ModuleType | None:
    return sys.modules.get(config_module.replace("configuration_", "modeling_"))


def _classes(module: ModuleType) -> list[type]:
    return [kind for kind in vars(module).values() if isinstance(kind, type) and kind.__module__ == module.__name__]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **rest: Any,
) -> tuple[Tensor, None]:
    sinks = rest.get("s_aux")
    if sinks is not None and not takes_padding_mask(type(getattr(module, "config", None)).__module__):
        raise ValueError('`s_aux` is set by a model that computes with its mask: use attn_implementation="eager"')
    for name in ("softcap", "indices", "block_indices", "output_attentions"):
        if rest.get(name) is not None and rest[name] is not False:
            raise ValueError(f'`{name}` is set, which "flexor" attention lacks: use attn_implementation="eager"')
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    bias = rest.get("position_bias")
    bounds = None
    attention_mask, window = _split_window(attention_mask)
    if window is not None:  # which only a causal mask has
        causal = True
    if attention_mask is not None and attention_mask.dim() == 1:
        bounds = attention_mask
        attention_mask = None
    elif attention_mask is None and causal and query.shape[2] == key.shape[2]:
        # Models hand their arguments to vision towers and cross attention too, whose tokens these do not bound.
        bounds = rest.get("cu_seq_lens_q")
    if bounds is not None:
        bounds = bounds.to(query.device)
        if bias is not None:
            attention_mask = _packed_pairs(bounds, query.shape[0], query.shape[2], window)
    if attention_mask is not None and attention_mask.dim() == 4:
        if sinks is not None:
            return _attend_pairs(query, key, value, attention_mask, bias, dropout, scaling, sinks), None
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, is_causal, **rest)

    q = query.transpose(1, 2)
    k = key.transpose(1, 2)
    v = value.transpose(1, 2)
    # Without a causal mask this may be cross attention, where the keys' padding is not the queries'.
    real_queries = None if causal or attention_mask is None else attention_mask.new_ones(q.shape[:2])
    if q.shape[1] == 1:  # the newest token, which sees every key
        causal = False
        window = None
    # Latent attention has narrower values than keys. Columns of zeros change nothing, and open more kernels to it.
    dim = q.shape[3]
    value_dim = v.shape[3]
    if value_dim < dim and not ((dim, value_dim) in HEAD_SIZES and _is_hopper(q.device)):
        v = pad(v, (0, dim - value_dim))
    if bounds is None:
        out = attention(
            q,
            k,
            v,
            causal,
            attention_mask,
            bias,
            dropout,
            scaling,
            query_padding_mask=real_queries,
            window=window,
            sinks=sinks,
        )
    else:
        rows = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out = packed_attention(*rows, bounds, True, dropout, scaling, window=window, sinks=sinks).view(*q.shape[:3], -1)
    return (out[..., :value_dim] if value_dim < out.shape[3] else out).contiguous(), None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_hopper(device: torch.device) -> bool:
    return capability_of(device) == (9, 0)


def _attend_pairs(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pairs: Tensor,
    bias: Tensor | None,
    dropout: float,
    scale: float | None,
    sinks: Tensor,
) -> Tensor:
    """With a mask over all pairs, and sinks, which transformers' ``"sdpa"`` would ignore."""
    if pairs.dtype == torch.bool:
        pairs = query.new_zeros(pairs.shape).masked_fill(~pairs, -torch.inf)
    q = query.transpose(1, 2)
    k = key.transpose(1, 2)
    v = value.transpose(1, 2)
    bias = pairs if bias is None else pairs + bias
    return attention(q, k, v, bias=bias, dropout=dropout, scale=scale, sinks=sinks).contiguous()


def _packed_pairs(bounds: Tensor, batch: int, length: int, window: int | None) -> Tensor:
    """The causal mask [batch, 1, length, length] within each sequence."""
    rows = torch.arange(batch * length, dtype=bounds.dtype, device=bounds.device)
    sequences = torch.searchsorted(bounds, rows, right=True).view(batch, 1, length)
    return (sequences[..., None] == sequences[:, :, None]) & causal_mask(length, length, 0, window, bounds.device)
