"""Attention's public calls, and the choice of their backend."""

import math
from typing import Literal, overload

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _paths
from ._arguments import autocast, check, check_count, wide
from ._attention_loop import LENGTHS_TO_BOUNDS, packed_sdpa
from ._attention_lse import add_sinks, log_sum_exp
from ._attention_op import HEAD_SIZES, can_decode, our_attention, our_attention_and_lse, our_decoding
from ._attention_torch import flash_packed, flash_unpadded, in_a_sequence, masked_sdpa, rising, sdpa
from ._paths import HALVES, Path, PathName

_UNPADDING_PAYS = 512  # rows; below this, moving the tokens costs about what skipping the padding saves
# Without padding, our kernels beat cuDNN's on long sequences whose keys, over all heads, fill the card a few times.
_DENSE_ROWS = 2048
_DENSE_KEYS = 65536
# Without padding, our decoding kernel wins only if the call is host-bound: it launches faster, but runs slower.
_BRIEF_ROWS = 4096
_BRIEF_KEYS = 65536
_LEAST_ROWS = 256  # shorter sequences take just as long
_FOLDING_PAYS = 1 << 20  # keys, over the batch and query heads; smaller calls are host-bound
_LEAST_SCALE = 1e-30
_SMALL = "our kernel gains nothing on a small batch without padding"
_SHORTCUT = Path("torch", f"{_SMALL}; scaled_dot_product_attention ran")
_BACKWARD = Path("torch", "the forward pass ran there")


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    padding_mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    *,
    query_padding_mask: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    padding_mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    *,
    query_padding_mask: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    padding_mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    *,
    query_padding_mask: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """``softmax(scale * q k^T + bias) v``, with ``scale`` one over the root of the head size unless given.

    ``q`` and the result are [batch, queries, heads, dim]. ``k`` and ``v`` are [batch, keys, key heads, dim], and each
    key head serves a run of query heads. ``v``, and so the result, may have another head size. ``causal`` lets query i
    see the keys up to i, and ``window`` then only the last that many of those, padding included. ``bias`` broadcasts to
    [batch, heads, queries, keys]. ``sinks`` [heads] adds one score to each softmax, whose value is zero.

    ``padding_mask`` [batch, keys] is True on real tokens, and may have holes. With as many queries as keys it marks
    the queries too, unless ``query_padding_mask`` [batch, queries] does. What padding holds has no effect. A query
    that is padding, or sees no key, gives zeros.

    ``return_lse`` also returns the logarithm of each softmax's denominator, [batch, heads, queries], in float32 or
    wider, with its gradient. It includes the sink, and is minus infinity for padding and for an empty sum.
    """
    basic = window is None and sinks is None and return_lse is False
    plain = _is_plain(q, k, v, causal, padding_mask, dropout, scale)
    if plain and basic and query_padding_mask is bias is None:
        out = _shortcut(q, k, v, causal, padding_mask, scale)
        if out is not None:
            return out

    q = autocast(q)
    k = autocast(k)
    v = autocast(v)
    if plain:
        scale = scale or 1 / math.sqrt(q.shape[3])
    else:
        check("q", q, ("batch", "queries", "heads", "dim"))
        check("k", k, (q.shape[0], "keys", "key heads", q.shape[3]), (q.dtype,), q)
        scale = _check_rest(q, k, v, causal, dropout, scale)
    sinks = _check_softmax(q, causal, window, sinks, return_lse)
    batch, queries, heads, _ = q.shape
    keys = k.shape[1]
    if padding_mask is not None and not plain:
        check("padding_mask", padding_mask, (batch, keys), (torch.bool,), q)
    if query_padding_mask is not None:
        check("query_padding_mask", query_padding_mask, (batch, queries), (torch.bool,), q)
    elif queries == keys:
        query_padding_mask = padding_mask
    if bias is not None:
        bias = _check_bias(bias, (batch, heads, queries, keys), q)

    padded = padding_mask is not None or query_padding_mask is not None
    # Closing the holes keeps the causal order only if queries and keys have the same ones.
    # With a single query, the flash kernel may regroup the heads and ignore the queries' bounds.
    can_unpad = padded and bias is None and queries > 1 and (not causal or query_padding_mask is padding_mask)
    if window is not None:  # which counts the holes
        can_unpad = not padded and bias is None and queries > 1 and queries == keys
    unpad = can_unpad and keys >= _UNPADDING_PAYS
    # No padded batch is too small for our kernel: PyTorch's need a copy of the keys with their padding cleared.
    too_small = _too_small(q, k, v, causal) if basic and not padded else None
    method = _choose("attention", q, k, v, bias, dropout, scale, too_small, unpad)
    masks = query_padding_mask, padding_mask
    if method == "ours":
        if basic:
            return _ours(q, k, v, *masks, causal, scale)
        return (our_attention_and_lse if return_lse else our_attention)(q, k, v, *masks, causal, scale, window, sinks)

    if method == "flash":
        out = flash_unpadded(q, k, v, *masks, causal, window, dropout, scale)
    else:
        out = masked_sdpa(q, k, v, *masks, bias, causal, window, dropout, scale)
    _watch_backward(out)
    if sinks is None and not return_lse:
        return out
    lse = _watch_backward(log_sum_exp(q, k, bias, *masks, causal, window, scale))
    if sinks is not None:
        out, lse = add_sinks(out, lse, sinks, query_padding_mask)
    return (out, lse) if return_lse else out


@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
    *,
    key_cu_seqlens: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[False] = False,
) -> Tensor: ...
@overload
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
    *,
    key_cu_seqlens: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
    *,
    key_cu_seqlens: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """:func:`attention` within each of the sequences that are packed into tensors of [tokens, heads, dim].

    Sequence i has the rows from ``cu_seqlens[i]`` to ``cu_seqlens[i + 1]``, and rows in no sequence give zeros. For
    cross attention, ``key_cu_seqlens`` bounds the keys. A bound that falls, or passes the last row, is clamped. The
    log-sum-exp is [heads, tokens].

    Lengths in place of bounds are refused only where the host reads them, as on a CPU. The fused GPU kernels read them
    on the device, and take them for bounds.
    """
    q = autocast(q)
    k = autocast(k)
    v = autocast(v)
    check("q", q, ("tokens", "heads", "dim"))
    check("k", k, (q.shape[0] if key_cu_seqlens is None else "keys", "key heads", q.shape[2]), (q.dtype,), q)
    scale = _check_rest(q, k, v, causal, dropout, scale)
    sinks = _check_softmax(q, causal, window, sinks, return_lse)
    check("cu_seqlens", cu_seqlens, ("sequences + 1",), (torch.int32, torch.int64), q)
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"`cu_seqlens` must have one entry more than there are sequences. {LENGTHS_TO_BOUNDS}")
    bounds = key_bounds = _narrow(cu_seqlens, q.shape[0])
    if key_cu_seqlens is not None:
        check("key_cu_seqlens", key_cu_seqlens, tuple(bounds.shape), (torch.int32, torch.int64), q)
        key_bounds = _narrow(key_cu_seqlens, k.shape[0])

    # The flash kernel aligns a causal mask with a sequence's last key, and we with its first.
    # With a single query, it may regroup the heads and ignore the queries' bounds.
    can_flash = q.shape[0] > 1 and (not causal or key_cu_seqlens is None)
    method = _choose("packed_attention", q, k, v, None, dropout, scale, None, can_flash)
    if method == "ours":
        arguments = q[None], k[None], v[None], bounds, key_bounds, causal, scale, window, sinks
        if not return_lse:
            return our_attention(*arguments).squeeze(0)
        out, lse = our_attention_and_lse(*arguments)
        return out.squeeze(0), lse.squeeze(0)

    attend = flash_packed if method == "flash" else packed_sdpa
    out = _watch_backward(attend(q, k, v, bounds, key_bounds, causal, window, dropout, scale))
    if sinks is None and not return_lse:
        return out
    out = out[None]
    lse = _watch_backward(log_sum_exp(q[None], k[None], None, bounds, key_bounds, causal, window, scale))
    if sinks is not None:
        out, lse = add_sinks(out, lse, sinks, in_a_sequence(rising(bounds, q.shape[0]), q.shape[0])[None])
    return (out.squeeze(0), lse.squeeze(0)) if return_lse else out.squeeze(0)


def _is_plain(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, dropout: float, scale: float | None
) -> bool:
    """Whether the checks would pass an eager call, and our kernels take its types, head size and settings.

    The host bounds a small call, so this reads each property once. False is always safe: it leads to the full checks.
    """
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0 or not (type(q) is type(k) is type(v) is Tensor):
        return False
    shape = q.shape
    key_shape = k.shape
    dtype = q.dtype
    device = q.device
    if len(shape) != 4 or len(key_shape) != 4:
        return False
    batch, queries, heads, dim = shape
    key_batch, keys, key_heads, key_dim = key_shape
    return (
        (_paths.capability_of(device) or (0, 0)) >= (8, 0)
        and _paths.limit() != "torch"
        and dtype in HALVES
        and dtype is k.dtype is v.dtype
        and device == k.device == v.device
        and (dim, dim) in HEAD_SIZES
        and (key_batch, key_dim) == (batch, dim)
        and v.shape == key_shape
        and batch * queries * keys * heads * key_heads > 0
        and heads % key_heads == 0
        and type(causal) is bool
        and type(dropout) is float
        and dropout == 0
        and (scale is None or (type(scale) is float and _LEAST_SCALE <= scale < math.inf))
        and (
            mask is None
            or (type(mask) is Tensor and (mask.dtype, mask.shape, mask.device) == (torch.bool, (batch, keys), device))
        )
    )


def _shortcut(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float | None) -> Tensor | None:
    """Computes a plain call. Returns None if it has a mask and our kernels cannot take it."""
    _, queries, _, dim = q.shape
    scale = scale or 1 / math.sqrt(dim)
    if mask is None and _too_small(q, k, v, causal):
        _paths.record("attention", _SHORTCUT)
        return _watch_backward(sdpa(q, k, v, None, causal, 0.0, scale))  # which follows autocast itself
    if torch._C._is_any_autocast_enabled():
        q = autocast(q)
        k = autocast(k)
        v = autocast(v)
    if _settle("attention", q.device, q.dtype, None, False, _paths.limit()) != "ours":
        return _watch_backward(sdpa(q, k, v, None, causal, 0.0, scale)) if mask is None else None
    return _ours(q, k, v, mask if queries == k.shape[1] else None, mask, causal, scale)


def _watch_backward(out: Tensor) -> Tensor:
    """Returns a result of PyTorch's, whose backward pass then shows in ``last_path``."""
    if out.requires_grad:
        if torch.compiler.is_compiling():  # A graph cannot hold the hook.
            _record_backward()
        elif (node := out.grad_fn) is not None:
            node.register_prehook(_record_backward)
    return out


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _record_backward(*_: object) -> None:
    _paths.record("attention_backward", _BACKWARD)


def _check_rest(q: Tensor, k: Tensor, v: Tensor, causal: bool, dropout: float, scale: float | None) -> float:
    """Returns the scale, with its default filled in."""
    check("v", v, (*k.shape[:-1], "value dim"), (q.dtype,), q)
    if v.shape[-1] == 0:
        raise ValueError(f"`v` has shape {list(v.shape)}, and must have heads of some size")
    if q.shape[-1] == 0 or q.shape[-2] == 0:
        raise ValueError(f"`q` has shape {list(q.shape)}, and must have at least one head of some size")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"`k` has {k.shape[-2]} heads, and must have a divisor of the {q.shape[-2]} of `q`")
    if not isinstance(causal, bool):
        raise TypeError(f"`causal` is a {type(causal).__name__}, and must be a bool: pass a mask as `padding_mask`")
    if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
        raise ValueError(f"`dropout` is {dropout!r}, and must be a number from 0 to below 1")
    if scale is not None and not (isinstance(scale, int | float) and -math.inf < scale < math.inf):
        raise ValueError(f"`scale` is {scale!r}, and must be a finite number")
    return 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)


def _check_softmax(
    q: Tensor, causal: bool, window: int | None, sinks: Tensor | None, return_lse: bool
) -> Tensor | None:
    """Returns the sinks, in the type of the softmax's sums."""
    if window is not None:
        check_count("window", window, 1 << 30, ", or None")
        if not causal:
            raise ValueError(f"`window` is {window}, and counts back from each query's own key: pass causal=True")
    if not isinstance(return_lse, bool):
        raise TypeError(f"`return_lse` is a {type(return_lse).__name__}, and must be a bool")
    if sinks is None:
        return None
    check("sinks", sinks, (q.shape[-2],), beside=q)
    return sinks.to(wide(q.dtype))


def _check_bias(bias: Tensor, full: tuple[int, ...], q: Tensor) -> Tensor:
    """Returns the bias with four dimensions, in a type that holds both its values and those of ``q``."""
    check("bias", bias, tuple(getattr(bias, "shape", ())), beside=q)
    shape = (1,) * (4 - bias.dim()) + tuple(bias.shape)
    if len(shape) > 4 or any(size != 1 and size != wanted for size, wanted in zip(shape, full, strict=True)):
        raise ValueError(f"`bias` has shape {list(bias.shape)}, and must broadcast to {list(full)}")
    return bias.to(torch.promote_types(bias.dtype, q.dtype)).view(shape)


def _narrow(bounds: Tensor, rows: int) -> Tensor:
    return bounds if bounds.dtype == torch.int32 else bounds.clamp(0, rows).int()


def _ours(
    q: Tensor, k: Tensor, v: Tensor, real_queries: Tensor | None, real_keys: Tensor | None, causal: bool, scale: float
) -> Tensor:
    batch, queries, heads, _ = q.shape
    if queries > 1 or causal:
        return our_attention(q, k, v, real_queries, real_keys, causal, scale)
    if can_decode(q, k, v):
        return our_decoding(q, k, v, real_queries, real_keys, scale)
    if batch * heads * k.shape[1] < _FOLDING_PAYS:
        return our_attention(q, k, v, real_queries, real_keys, False, scale)
    # The heads that share keys go as the rows of one tile, so that the keys are read once.
    rows = torch.unflatten(q[:, 0], 1, (k.shape[2], -1)).transpose(1, 2)
    real_rows = None if real_queries is None else real_queries.expand(rows.shape[:2])
    return our_attention(rows, k, v, real_rows, real_keys, False, scale).transpose(1, 2).reshape(batch, 1, heads, -1)


def _too_small(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> str | None:
    """Returns the reason to leave an unpadded batch of this size to PyTorch, or None."""
    queries = q.shape[1]
    batch, keys, key_heads, _ = k.shape
    if queries >= _DENSE_ROWS and keys >= _DENSE_ROWS and batch * keys * key_heads >= _DENSE_KEYS:
        return None
    # PyTorch's kernels would be slow or nondeterministic.
    if _paths.must_repeat() and not (queries == 1 and can_decode(q, k, v)):
        return None
    brief = queries == 1 and keys <= _BRIEF_ROWS and batch * key_heads * max(keys, _LEAST_ROWS) <= _BRIEF_KEYS
    return None if brief and not causal and can_decode(q, k, v) else _SMALL


def _choose(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout: float,
    scale: float,
    too_small: str | None,
    unpad: bool,
) -> str:
    """Returns "ours", "flash" or "sdpa"."""
    dim = q.shape[-1]
    value_dim = v.shape[-1]
    obstacle = None
    if q.numel() == 0 or k.numel() == 0:
        obstacle = "the tensors are empty"
        unpad = False
    elif bias is not None or dropout > 0:
        obstacle = "our kernel has no bias and no dropout"
    elif not any(dim == keys and value_dim == values for keys, values in HEAD_SIZES):
        obstacle = "our kernel takes heads of 64, 128 or 256, or of 192 with values of 128"
    elif scale < _LEAST_SCALE:
        obstacle = "our kernel takes a positive scale"
    else:
        obstacle = too_small
    fits_flash = dim == value_dim and dim % 8 == 0 and dim <= 128
    can_flash = True if unpad and fits_flash and scale > 0 else False  # noqa: SIM210 (a SymBool)
    method: str = _settle(op, q.device, q.dtype, obstacle, can_flash, _paths.limit())
    return method


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _settle(
    op: str, device: torch.device, dtype: torch.dtype, obstacle: str | None, can_flash: bool, limit: PathName
) -> str:
    """``torch.compile`` runs this once, as it traces."""
    path = _paths.best_path(device, dtype, HALVES, obstacle, True, limit)
    if path.name == "hopper":
        _paths.record(op, path)
        return "ours"
    flash = can_flash and dtype in HALVES and (_paths.capability_of(device) or (0, 0)) >= (8, 0)
    how = "its flash kernel ran on the real tokens" if flash else "scaled_dot_product_attention ran"
    _paths.record(op, Path("torch", f"{path.reason}; {how}"))
    return "flash" if flash else "sdpa"
