"""The log-sum-exp of attention's scores, and sinks, for PyTorch's backends, which give neither a gradient.

The scores are computed a few queries at a time, and again for the backward pass, so memory stays linear in the length.
The loop is an op, which ``torch.compile`` does not look into.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import refuse_second_derivative, wide
from ._attention_loop import spans
from ._attention_torch import causal_mask

_CHUNK_SCORES = 1 << 26


def log_sum_exp(
    q: Tensor,
    k: Tensor,
    bias: Tensor | None,
    query_extent: Tensor | None,
    key_extent: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
) -> Tensor:
    """Returns [batch, heads, queries]. An extent is a padding mask or, for both, the bounds of packed sequences."""
    lse: Tensor = _forward(q, k, bias, query_extent, key_extent, causal, window, scale)
    return lse


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor, real_queries: Tensor | None) -> tuple[Tensor, Tensor]:
    """Corrects a result and its log-sum-exp for one more score in each head, whose value is zero."""
    sinks = sinks[:, None]
    sees_no_key = lse == -torch.inf
    # Where a query sees no key, the gradients may hold anything, and must not get through.
    margin = (lse - sinks).masked_fill(sees_no_key, 0)
    out = (out * margin.sigmoid().transpose(1, 2)[..., None]).to(out.dtype)
    lse = torch.where(sees_no_key, sinks, lse.masked_fill(sees_no_key, 0).logaddexp(sinks))
    return out, lse if real_queries is None else lse.where(real_queries[:, None], -torch.inf)


class _Chunk(NamedTuple):
    rows: slice
    keys: slice
    q: Tensor  # [batch, key heads, group * rows, dim], times the scale
    k: Tensor  # [batch, key heads, keys, dim]
    scores: Tensor  # [batch, heads, rows, keys]


@torch.library.custom_op("flexor::log_sum_exp", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _forward(
    q: Tensor,
    k: Tensor,
    bias: Tensor | None,
    query_extent: Tensor | None,
    key_extent: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
) -> Tensor:
    lse = _output(q).fill_(-torch.inf)
    with torch.autocast(q.device.type, enabled=False):
        for chunk in _chunks(q, k, bias, query_extent, key_extent, causal, window, scale):
            lse[:, :, chunk.rows] = chunk.scores.logsumexp(3)
    return lse


@torch.library.custom_op("flexor::log_sum_exp_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _backward(
    grad: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    bias: Tensor | None,
    query_extent: Tensor | None,
    key_extent: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
    learns_bias: bool,
) -> list[Tensor]:
    inputs = _learned(q, k, bias, learns_bias)
    grads = [lse.new_zeros(x.shape) for x in inputs]
    sees_no_key = lse == -torch.inf
    grad = grad.masked_fill(sees_no_key, 0)[..., None]
    lse = lse.masked_fill(sees_no_key, 0)[..., None]
    with torch.autocast(q.device.type, enabled=False):
        for rows, keys, queries, their_keys, scores in _chunks(
            q, k, bias, query_extent, key_extent, causal, window, scale
        ):
            grad_scores = scores.sub_(lse[:, :, rows]).exp_().mul_(grad[:, :, rows])
            grouped = grad_scores.view(*queries.shape[:3], -1)
            grads[0][:, rows] = (grouped @ their_keys).view(*scores.shape[:3], -1).transpose(1, 2) * scale
            grads[1][:, keys] += (grouped.mT @ queries).transpose(1, 2)
            if learns_bias:
                part = _part(grads[2], rows, keys)
                part += grad_scores.sum_to_size(part.shape)
    return [sums.to(x.dtype) for sums, x in zip(grads, inputs, strict=True)]


def _chunks(
    q: Tensor,
    k: Tensor,
    bias: Tensor | None,
    query_extent: Tensor | None,
    key_extent: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float,
) -> Iterator[_Chunk]:
    """Yields chunks of one sequence's queries, each with the keys that it can see. Hidden scores are minus infinity."""
    batch, queries, heads, dim = q.shape
    sequences = [(slice(0, queries), slice(0, k.shape[1]))] if q.numel() and k.numel() else []
    if query_extent is not None and key_extent is not None and key_extent.dtype != torch.bool:
        sequences = spans(query_extent, key_extent, queries, k.shape[1])
        query_extent = key_extent = None

    for own_rows, own_keys in sequences:
        length = max(_CHUNK_SCORES // (batch * heads * (own_keys.stop - own_keys.start)), 1)
        for start in range(own_rows.start, own_rows.stop, length):
            rows = slice(start, min(start + length, own_rows.stop))
            level = own_keys.start + start - own_rows.start  # the key at the first query's position
            first = own_keys.start if window is None else max(own_keys.start, level + 1 - window)
            keys = slice(first, min(own_keys.stop, level + rows.stop - start) if causal else own_keys.stop)
            if keys.start >= keys.stop:
                continue
            grouped = (_real_rows(q, query_extent, rows) * scale).reshape(batch, k.shape[2], -1, dim)
            their_keys = _real_rows(k, key_extent, keys)
            scores = (grouped @ their_keys.mT).view(batch, heads, rows.stop - start, -1)
            if bias is not None:
                scores += _part(bias, rows, keys)
            if causal:
                visible = causal_mask(scores.shape[2], scores.shape[3], level - first, window, q.device)
                scores.masked_fill_(~visible, -torch.inf)
            if query_extent is not None:
                scores.masked_fill_(~query_extent[:, None, rows, None], -torch.inf)
            if key_extent is not None:
                scores.masked_fill_(~key_extent[:, None, None, keys], -torch.inf)
            yield _Chunk(rows, keys, grouped, their_keys, scores)


def _real_rows(x: Tensor, real: Tensor | None, rows: slice) -> Tensor:
    """Returns these rows in a wide type, heads first, with zeros for padding."""
    part = x[:, rows].to(wide(x.dtype))
    return (part if real is None else part.where(real[:, rows, None, None], 0)).transpose(1, 2)


def _part(bias: Tensor, rows: slice, keys: slice) -> Tensor:
    return bias[:, :, rows if bias.shape[2] > 1 else slice(None), keys if bias.shape[3] > 1 else slice(None)]


def _learned(q: Tensor, k: Tensor, bias: Tensor | None, learns_bias: bool) -> list[Tensor]:
    return [q, k, bias] if bias is not None and learns_bias else [q, k]


def _output(q: Tensor, *_: object) -> Tensor:
    batch, queries, heads, _dim = q.shape
    return q.new_empty(batch, heads, queries, dtype=wide(q.dtype))


def _gradients(grad: Tensor, lse: Tensor, q: Tensor, k: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _learned(q, k, bias, rest[-1])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs[:5])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grads = _backward(grad, *ctx.saved_tensors, *ctx.settings, ctx.needs_input_grad[2])
    return *grads, *[None] * (8 - len(grads))


_forward.register_fake(_output)
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
refuse_second_derivative("attention", _backward)
