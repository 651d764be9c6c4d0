"""Our attention kernels as a PyTorch op. ``ops/attention.rs`` in the crate describes the arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage
from torch.autograd import forward_ad

from ._library import aligned, launch
from ._paths import Path, record

_TILE, _SLAB = 128, 16  # as in the crate
_BACKWARD = Path("hopper", "the forward pass ran there")


def our_attention(
    q: Tensor, k: Tensor, v: Tensor, query_extent: Tensor | None, key_extent: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """The op takes longer to dispatch than a small batch takes to compute, so a plain eager call goes around it."""
    out: Tensor
    if _needs_the_op(q, k, v, query_extent, key_extent):
        out = _forward_op(q, k, v, query_extent, key_extent, causal, scale)[0]
    elif _needs_a_gradient(q, k, v):
        out = _apply_eager(q, k, v, (query_extent, key_extent, causal, scale))
    else:
        out = _forward(q, k, v, query_extent, key_extent, causal, scale)[0]
    return out


def our_decoding(
    q: Tensor, k: Tensor, v: Tensor, real_queries: Tensor | None, real_keys: Tensor | None, scale: float
) -> Tensor:
    """One query a sequence, with no gradient."""
    decode: Callable[..., Tensor] = _decode_op if _needs_the_op(q, k, v, real_queries, real_keys) else _decode
    return decode(q, k, v, real_queries, real_keys, scale)


def can_decode(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Decoding has no backward pass, and an exported or traced graph may later be asked for one."""
    return not (_needs_a_gradient(q, k, v) or _is_recorded())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_recorded() -> bool:
    """Dynamo must run this: where it reads ``is_exporting``, it takes that for true under ``torch.compile`` too."""
    return torch.compiler.is_exporting() or torch._C._get_tracing_state() is not None


def _needs_a_gradient(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Under ``vmap``, a tensor does not tell."""
    return torch.is_grad_enabled() and (
        q.requires_grad or k.requires_grad or v.requires_grad or torch._C._are_functorch_transforms_active()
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
    q: Tensor, k: Tensor, v: Tensor, query_extent: Tensor | None, key_extent: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    outputs = _outputs(q)
    inputs = _readable(q), _readable(k), _readable(v), _extent(query_extent), _extent(key_extent)
    launch("attention", *inputs, causal, float(scale), _plan(q, k, _packed(key_extent)), *outputs)
    return outputs


def _decode(
    q: Tensor, k: Tensor, v: Tensor, real_queries: Tensor | None, real_keys: Tensor | None, scale: float
) -> Tensor:
    out = _like(q)
    inputs = _readable(q), _readable(k), _readable(v), _extent(real_queries), _extent(real_keys)
    launch("attention_decode", *inputs, float(scale), out)
    return out


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    query_extent: Tensor | None,
    key_extent: Tensor | None,
    causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    record("attention_backward", _BACKWARD)
    (batch, rows, heads, dim), packed = q.shape, _packed(key_extent)
    grads = _gradients(grad, q, k, v)
    tensors = _readable(grad), _readable(q), _readable(k), _readable(v), aligned(out), log_sums.contiguous()
    slabs, tiles = _pieces(batch, rows, packed, _SLAB), _pieces(batch, rows, packed, _TILE)
    width = 2 * _TILE  # as in `attention_scratch_shape`
    scratch = log_sums.new_empty(heads * (slabs * _SLAB * dim // width + tiles), width)
    extents = _extent(query_extent), _extent(key_extent)
    launch("attention_backward", *tensors, *extents, causal, float(scale), _plan(q, k, packed), scratch, *grads)
    return grads


def _readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if the kernels cannot follow its strides."""
    batch, row, head, last = tensor.stride()
    if last == 1 and tensor.data_ptr() % 16 == 0 and batch * row * head > 0 and (batch | row | head) % 8 == 0:
        return tensor
    return aligned(tensor)


def _extent(extent: Tensor | None) -> Tensor | None:
    return None if extent is None else extent.contiguous()


def _packed(extent: Tensor | None) -> int | None:
    """The number of sequences, if the extent packs them."""
    return extent.shape[0] - 1 if extent is not None and extent.dtype is torch.int32 else None


def _pieces(batch: int, rows: int, packed: int | None, size: int) -> int:
    """The tiles or slabs that the rows are cut into."""
    return batch * -(rows // -size) if packed is None else rows // size + packed + 2


def _plan(q: Tensor, k: Tensor, packed: int | None) -> Tensor:
    batch, queries, _, _ = q.shape
    tiles = _pieces(batch, queries, packed, _TILE) + _pieces(batch, k.shape[1], packed, _TILE)
    return q.new_empty(4 + 20 * tiles, dtype=torch.int32)


def _like(tensor: Tensor, *_: object) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _dim = q.shape
    return _like(q), q.new_empty(batch, heads, rows, dtype=torch.float32)


def _gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return _like(q), _like(k), _like(v)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None = None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    saved = ctx.saved_tensors
    # With gradients on, it is the op that refuses a second derivative.
    backward = _backward_op if torch.is_grad_enabled() or _needs_the_op(grad, saved[0]) else _backward
    return *backward(grad, *saved, *ctx.settings), None, None, None, None


class _Eager(torch.autograd.Function):
    """Autograd spends time on each input and output, so it sees only those that have gradients."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, rest: tuple[Any, ...]) -> Tensor:
        out, log_sums = _forward(q, k, v, *rest)
        ctx.save_for_backward(q, k, v, out, log_sums, *rest[:2])
        ctx.settings = rest[2:]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, grad)[:4]


# `Function.apply` is this, after looking for the transforms that `_needs_the_op` has ruled out.
_apply_eager: Callable[..., Tensor] = super(torch.autograd.Function, _Eager).apply
_forward_op = torch.library.custom_op("flexor::attention", _forward, mutates_args=())
_backward_op = torch.library.custom_op("flexor::attention_backward", _backward, mutates_args=())
_decode_op = torch.library.custom_op("flexor::attention_decode", _decode, mutates_args=())
_forward_op.register_fake(_outputs)
_backward_op.register_fake(_gradients)
_decode_op.register_fake(_like)
_forward_op.register_autograd(_differentiate, setup_context=_save)
