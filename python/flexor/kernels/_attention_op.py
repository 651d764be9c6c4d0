"""Our attention kernels as a PyTorch op. ``ops/attention.rs`` in the crate describes the arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage
from torch.autograd import forward_ad

from ._arguments import refuse_second_derivative
from ._library import aligned, launch
from ._paths import Path, must_repeat, record

#: The sizes of keys and of values that the kernels take.
HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
# As in the crate.
_TILE = 128
_SLAB = 16
_SPLIT = 256  # the head size whose backward pass needs no sums in memory
_ORDER_PAYS = 512  # keys; in such a window, clearing the sums takes longer than adding to them in order
_BACKWARD = Path("hopper", "the forward pass ran there")
_REPEATABLE_BACKWARD = Path("hopper", "the forward pass ran there; the gradients repeat to the bit")


def our_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_extent: Tensor | None,
    key_extent: Tensor | None,
    causal: bool,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """A plain eager call bypasses the op, which takes longer to dispatch than a small batch takes to compute."""
    rest = query_extent, key_extent, causal, scale, window or 0
    out: Tensor
    if _needs_the_op(q, k, v, query_extent, key_extent, sinks):
        out = _forward_op(q, k, v, *rest, sinks)[0]
    elif _needs_a_gradient(q, k, v, sinks):
        out = _apply_eager(q, k, v, sinks, rest)
    else:
        out = _forward(q, k, v, *rest, sinks)[0]
    return out


def our_attention_and_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_extent: Tensor | None,
    key_extent: Tensor | None,
    causal: bool,
    scale: float,
    window: int | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    needs_the_op = _needs_the_op(q, k, v, query_extent, key_extent, sinks) or _needs_a_gradient(q, k, v, sinks)
    forward: Callable[..., tuple[Tensor, Tensor]] = _forward_op if needs_the_op else _forward
    out, log_sums = forward(q, k, v, query_extent, key_extent, causal, scale, window or 0, sinks)
    return out, (log_sums * math.log(2)).masked_fill(log_sums == math.inf, -math.inf)


def our_decoding(
    q: Tensor, k: Tensor, v: Tensor, real_queries: Tensor | None, real_keys: Tensor | None, scale: float
) -> Tensor:
    """Attention for one query in each sequence, without gradients."""
    decode: Callable[..., Tensor] = _decode_op if _needs_the_op(q, k, v, real_queries, real_keys) else _decode
    return decode(q, k, v, real_queries, real_keys, scale)


def can_decode(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Decoding has no backward pass, and an exported or traced graph may later be asked for one."""
    return q.shape[3] <= 128 and not (_needs_a_gradient(q, k, v) or _is_recorded())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_recorded() -> bool:
    """Dynamo must run this, not trace it: it traces ``is_exporting`` as true under ``torch.compile`` too."""
    return torch.compiler.is_exporting() or torch._C._get_tracing_state() is not None


def _needs_a_gradient(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> bool:
    """Under ``vmap``, ``requires_grad`` does not show whether a tensor needs a gradient."""
    return torch.is_grad_enabled() and (
        q.requires_grad
        or k.requires_grad
        or v.requires_grad
        or (sinks is not None and sinks.requires_grad)
        or torch._C._are_functorch_transforms_active()
    )


def _needs_the_op(*tensors: Tensor | None) -> bool:
    """Whether something traces, transforms or wraps the call, or the tensors have no memory."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        return True
    for tensor in tensors:
        if tensor is not None and (type(tensor) is not Tensor or not tensor.is_cuda or not _has_storage(tensor)):
            return True
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_extent: Tensor | None,
    key_extent: Tensor | None,
    causal: bool,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    outputs = _outputs(q, k, v)
    inputs = _readable(q), _readable(k), _readable(v), _dense(query_extent), _dense(key_extent), _dense(sinks)
    launch("general_attention", *inputs, causal, window, float(scale), _plan(q, k, _packed(key_extent)), *outputs)
    return outputs


def _decode(
    q: Tensor, k: Tensor, v: Tensor, real_queries: Tensor | None, real_keys: Tensor | None, scale: float
) -> Tensor:
    out = _like(q)
    inputs = _readable(q), _readable(k), _readable(v), _dense(real_queries), _dense(real_keys)
    launch("attention_decode", *inputs, float(scale), out)
    return out


def _backward(
    grad: Tensor,
    grad_log_sums: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    query_extent: Tensor | None,
    key_extent: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float,
    window: int,
) -> list[Tensor]:
    """The gradients of ``q``, ``k`` and ``v``, and of ``sinks`` if there are any."""
    batch, rows, heads, dim = q.shape
    packed = _packed(key_extent)
    ordered = must_repeat() or dim == _SPLIT or 0 < window <= _ORDER_PAYS
    record("attention_backward", _REPEATABLE_BACKWARD if ordered else _BACKWARD)
    # As in `attention_turns_size` and `attention_scratch_shape`.
    sums = 0 if dim == _SPLIT else heads * _pieces(batch, rows, packed, _SLAB) * _SLAB * dim
    width = 2 * _TILE
    scratch = log_sums.new_empty(sums // width + heads * _pieces(batch, rows, packed, _TILE), width)
    turns = q.new_empty(sums // (_SLAB * (96 if dim == 192 else 64)), dtype=torch.int32) if ordered else None
    grads = [_like(q), _like(k), _like(v)]
    sink_shares = None if sinks is None else _like(log_sums)

    inputs = _readable(grad), _dense(grad_log_sums), _readable(q), _readable(k), _readable(v)
    saved = aligned(out), log_sums.contiguous(), _dense(query_extent), _dense(key_extent), _dense(sinks)
    room = _plan(q, k, packed), scratch, turns
    launch("general_attention_backward", *inputs, *saved, causal, window, float(scale), *room, *grads, sink_shares)
    return grads if sink_shares is None else [*grads, sink_shares.sum((0, 2))]


def _readable(tensor: Tensor) -> Tensor:
    """Returns the tensor, or a copy if the kernels do not support its strides."""
    batch, row, head, last = tensor.stride()
    if last == 1 and tensor.data_ptr() % 16 == 0 and batch * row * head > 0 and (batch | row | head) % 8 == 0:
        return tensor
    return aligned(tensor)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _packed(extent: Tensor | None) -> int | None:
    """Returns the number of packed sequences, or None if the extent is not packed."""
    return extent.shape[0] - 1 if extent is not None and extent.dtype is torch.int32 else None


def _pieces(batch: int, rows: int, packed: int | None, size: int) -> int:
    """Returns the number of tiles or slabs that the rows are cut into."""
    return batch * -(rows // -size) if packed is None else rows // size + packed + 2


def _plan(q: Tensor, k: Tensor, packed: int | None) -> Tensor:
    batch, queries, _, _ = q.shape
    tiles = _pieces(batch, queries, packed, _TILE) + _pieces(batch, k.shape[1], packed, _TILE)
    return q.new_empty(4 + 20 * tiles, dtype=torch.int32)


def _like(tensor: Tensor, *_: object) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _outputs(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _dim = q.shape
    return q.new_empty(batch, rows, heads, v.shape[3]), q.new_empty(batch, heads, rows, dtype=torch.float32)


def _gradients(*arguments: Any) -> list[Tensor]:
    return [_like(x) for x in (*arguments[2:5], arguments[9]) if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, query_extent, key_extent, *ctx.settings, sinks = inputs
    ctx.save_for_backward(q, k, v, *output, query_extent, key_extent, sinks)
    ctx.set_materialize_grads(False)


def _run_backward(ctx: Any, grad: Tensor | None, grad_log_sums: Tensor | None) -> list[Tensor | None]:
    """The gradients of ``q``, ``k``, ``v`` and ``sinks``."""
    if grad is None and grad_log_sums is None:
        return [None] * 4
    saved = ctx.saved_tensors
    grad = torch.zeros_like(saved[3]) if grad is None else grad
    # With gradients on, it is the op that refuses a second derivative.
    backward = _backward_op if torch.is_grad_enabled() or _needs_the_op(grad, grad_log_sums, saved[0]) else _backward
    return [*backward(grad, grad_log_sums, *saved, *ctx.settings), None][:4]


def _differentiate(ctx: Any, grad: Tensor | None, grad_log_sums: Tensor | None) -> tuple[Tensor | None, ...]:
    *grads, grad_sinks = _run_backward(ctx, grad, grad_log_sums)
    return *grads, *[None] * 5, grad_sinks


class _Eager(torch.autograd.Function):
    """Autograd spends time on each input and output, so it sees only those that have gradients."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, rest: tuple[Any, ...]) -> Tensor:
        query_extent, key_extent, causal, scale, window = rest
        out, log_sums = _forward(q, k, v, query_extent, key_extent, causal, scale, window, sinks)
        ctx.save_for_backward(q, k, v, out, log_sums, query_extent, key_extent, sinks)
        ctx.settings = causal, scale, window
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_run_backward(ctx, grad, None), None


# `Function.apply` is this, after looking for the transforms that `_needs_the_op` has ruled out.
_apply_eager: Callable[..., Tensor] = super(torch.autograd.Function, _Eager).apply
_forward_op = torch.library.custom_op("flexor::attention", _forward, mutates_args=())
_backward_op = torch.library.custom_op("flexor::attention_backward", _backward, mutates_args=())
_decode_op = torch.library.custom_op("flexor::attention_decode", _decode, mutates_args=())
_forward_op.register_fake(_outputs)
_backward_op.register_fake(_gradients)
_decode_op.register_fake(_like)
_forward_op.register_autograd(_differentiate, setup_context=_save)
refuse_second_derivative("attention", _backward_op)
