"""Attention on PyTorch's backends, made to agree with our kernel on padding and on queries that see no key."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ._paths import HALVES


def masked_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    real_queries: Tensor | None,
    real_keys: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    window: int | None,
    dropout: float,
    scale: float,
) -> Tensor:
    visible = None
    if real_keys is not None:
        k = _keep(k, real_keys)
        v = _keep(v, real_keys)
        visible = real_keys[:, None, None, :]
    if causal and (visible is not None or bias is not None or window is not None):
        earlier = causal_mask(q.shape[1], k.shape[1], 0, window, q.device)[None, None]
        visible = earlier if visible is None else visible & earlier
        causal = False
    live = None
    if visible is not None and (real_keys is not None or window is not None):
        # Backends differ on a query that sees no key. Let it see all, and discard the result.
        live = visible.any(3, keepdim=True)
        visible = visible | ~live
        real_queries = live[:, 0, :, 0] if real_queries is None else real_queries & live[:, 0, :, 0]
    if bias is not None and real_queries is not None and bias.shape[2] > 1:
        live = real_queries[:, None, :, None]
    mask = visible if bias is None else _rounded(_masked_bias(bias, visible, live), q.dtype)
    return _keep(sdpa(_keep(q, real_queries), k, v, mask, causal, dropout, scale), real_queries)


def flash_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    key_bounds: Tensor,
    causal: bool,
    window: int | None,
    dropout: float,
    scale: float,
) -> Tensor:
    queries = q.shape[0]
    keys = k.shape[0]
    bounds = rising(bounds, queries)
    key_bounds = rising(key_bounds, keys)
    real_queries = in_a_sequence(bounds, queries)
    real_keys = in_a_sequence(key_bounds, keys)
    inputs = _keep(q, real_queries), _keep(k, real_keys), _keep(v, real_keys)
    return _keep(_flash(*inputs, bounds, key_bounds, queries, keys, causal, window, dropout, scale), real_queries)


def flash_unpadded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    real_queries: Tensor | None,
    real_keys: Tensor | None,
    causal: bool,
    window: int | None,
    dropout: float,
    scale: float,
) -> Tensor:
    """Moves the real tokens to the front, which keeps every shape, so that the host need not read their count."""
    queries = _Packing(q, real_queries)
    keys = _Packing(k, real_keys)
    inputs = queries.pack(q), keys.pack(k), keys.pack(v)
    out = _flash(*inputs, queries.bounds, keys.bounds, q.shape[1], k.shape[1], causal, window, dropout, scale)
    return _keep(_Reorder.apply(out, queries.places, queries.order).view(q.shape), real_queries)  # type: ignore[no-untyped-call]


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, dropout: float, scale: float) -> Tensor:
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(*q.shape[:3], v.shape[3]) + sum(x[:0].sum() for x in (q, k, v))
    group = q.shape[2] // k.shape[2]
    if group > 1 and (mask is not None or q.dtype not in HALVES or q.shape[3] != v.shape[3]):
        # The backend for these takes no grouped heads.
        k = k.repeat_interleave(group, 2)
        v = v.repeat_interleave(group, 2)
        group = 1
    if scale <= 0:  # fused backends scale after they mask, which would invert the mask
        q = q * scale
        scale = 1.0
    if mask is not None:
        if mask.shape[3] != k.shape[1]:  # the backend for masks broadcasts every dimension but this one
            mask = mask.expand(-1, -1, -1, k.shape[1]).contiguous()
        if mask.requires_grad and not (q.requires_grad or k.requires_grad or v.requires_grad):
            # That backend would not keep the softmax's sums, and its backward pass would read a null pointer.
            q = q + mask[:0].sum()
        mask = _loadable(mask)
    q = _loadable(q).transpose(1, 2)
    k = _loadable(k).transpose(1, 2)
    v = _loadable(v).transpose(1, 2)
    grouped = True if group > 1 else False  # noqa: SIM210 (a SymBool)
    return scaled_dot_product_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped).transpose(1, 2)


def causal_mask(queries: int, keys: int, lead: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees, if the first query is ``lead`` rows after the first key."""
    earlier = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(lead)
    return earlier if window is None else earlier.triu(lead + 1 - window)


def in_a_sequence(bounds: Tensor, rows: int) -> Tensor:
    row = torch.arange(rows, dtype=bounds.dtype, device=bounds.device)
    return (row >= bounds[0]) & (row < bounds[-1])


def rising(bounds: Tensor, rows: int) -> Tensor:
    return bounds.clamp(0, rows).cummax(0).values


class _Packing:
    def __init__(self, x: Tensor, real: Tensor | None) -> None:
        self.real = x.new_ones(x.shape[:2], dtype=torch.bool) if real is None else real
        self.bounds = pad(self.real.sum(1).cumsum(0), (1, 0)).int()
        self.order = (~self.real).flatten().byte().argsort(stable=True)
        self.places = self.order.scatter(0, self.order, torch.arange(self.order.shape[0], device=x.device))

    def pack(self, x: Tensor) -> Tensor:
        # The kernel leaves the gradient of the padding unwritten, and `_keep` discards it.
        out: Tensor = _Reorder.apply(_keep(x, self.real).flatten(0, 1), self.order, self.places)  # type: ignore[no-untyped-call]
        return out


class _Reorder(torch.autograd.Function):
    """``x[order]`` for a permutation, whose gradient is a gather too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


def _masked_bias(bias: Tensor, visible: Tensor | None, live: Tensor | None) -> Tensor:
    """Queries that are not ``live`` get zeros, since a NaN in a discarded row would still reach the keys' gradient."""
    if live is None:
        return bias if visible is None else bias.where(visible, -torch.inf)
    if visible is None:
        return bias.where(live, 0)
    return bias.where(visible & live, bias.new_zeros(live.shape).masked_fill(live, -torch.inf))


def _rounded(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """A masked bias in a narrower type, each row shifted to peak at zero, which the softmax does not notice.

    So only what has no weight anyway can overflow, and only downwards.
    """
    if bias.dtype == dtype or bias.numel() == 0:
        return bias.to(dtype)
    return (bias - bias.detach().amax(3, keepdim=True).nan_to_num(0, 0, 0)).to(dtype)


def _loadable(x: Tensor) -> Tensor:
    """``x``, or a copy of a view whose rows start off 16-byte boundaries, on which the fused backends would fault."""
    if torch.compiler.is_compiling():  # Inductor chooses the layouts itself
        return x
    steps = x.storage_offset(), *(() if x.is_contiguous() or x.shape[3] * x.itemsize % 16 else x.stride()[:3])
    return x.clone(memory_format=torch.contiguous_format) if math.gcd(*steps) * x.itemsize % 16 else x


def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    key_bounds: Tensor,
    longest: int,
    longest_keys: int,
    causal: bool,
    window: int | None,
    dropout: float,
    scale: float,
) -> Tensor:
    """The kernel behind ``varlen_attn``, which does not pass dropout on."""
    q = q.contiguous()
    k = k.contiguous()
    v = v.contiguous()
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    out: Tensor = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, key_bounds, longest, longest_keys, dropout, causal, False, scale=scale, **sides
    )[0]
    return out


def _keep(x: Tensor, real: Tensor | None) -> Tensor:
    """Zeros in place of the tokens that are not real, whatever they or their gradients hold."""
    return x if real is None else x.where(real[..., None, None], 0)
