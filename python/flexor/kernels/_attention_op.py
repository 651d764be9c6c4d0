"""Our attention kernels as a PyTorch op. ``ops/attention.rs`` in the crate describes the arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _has_storage
from torch.autograd import forward_ad

from ._library import aligned, launch
from ._paths import Path, record

_TILE = 128  # as in the crate


def our_attention(
    q: Tensor, k: Tensor, v: Tensor, query_extent: Tensor | None, key_extent: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """The op takes longer to dispatch than a small batch takes to compute, so a plain eager call goes around it."""
    forward: Callable[..., tuple[Tensor, Tensor]] = _forward
    if _needs_the_op(q, k, v, query_extent, key_extent):
        forward = _forward_op
    elif (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled():
        forward = _Eager.apply
    return forward(q, k, v, query_extent, key_extent, causal, scale)[0]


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
    extents = _extent(query_extent), _extent(key_extent)
    launch("attention", *map(_readable, (q, k, v)), *extents, causal, float(scale), _plan(q, k, key_extent), *outputs)
    return outputs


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
    record("attention_backward", Path("hopper", "the forward pass ran there"))
    grads = _gradients(grad, q, k, v)
    tensors = *map(_readable, (grad, q, k, v)), aligned(out), log_sums.contiguous()
    scratch = log_sums.new_empty(q.shape[2], _tiles(q, key_extent), _TILE * (q.shape[3] + 2))
    extents = _extent(query_extent), _extent(key_extent)
    launch("attention_backward", *tensors, *extents, causal, float(scale), _plan(q, k, key_extent), scratch, *grads)
    return grads


def _readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if bulk copies cannot follow its strides."""
    batch, row, head, last = tensor.stride()
    if last == 1 and tensor.data_ptr() % 16 == 0 and batch * row * head > 0 and (batch | row | head) % 8 == 0:
        return tensor
    return aligned(tensor)


def _extent(extent: Tensor | None) -> Tensor | None:
    if extent is None:
        return None
    return extent.contiguous().view(torch.uint8) if extent.dtype == torch.bool else extent.contiguous()


def _tiles(tensor: Tensor, extent: Tensor | None) -> int:
    batch, rows, _, _ = tensor.shape
    if extent is not None and extent.dtype == torch.int32:
        return rows // _TILE + len(extent) + 1
    return batch * ((rows + _TILE - 1) // _TILE)


def _plan(q: Tensor, k: Tensor, extent: Tensor | None) -> Tensor:
    return q.new_empty(4 + 20 * (_tiles(q, extent) + _tiles(k, extent)), dtype=torch.int32)


def _outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _dim = q.shape
    return q.new_empty(q.shape), q.new_empty(batch, heads, rows, dtype=torch.float32)


def _gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:5])
    ctx.settings = inputs[5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 7
    saved = ctx.saved_tensors
    # With gradients on, it is the op that refuses a second derivative.
    backward = _backward_op if torch.is_grad_enabled() or _needs_the_op(grad, saved[0]) else _backward
    return *backward(grad, *saved, *ctx.settings), None, None, None, None


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        _save(ctx, inputs, outputs := _forward(*inputs))
        return outputs

    backward = staticmethod(_differentiate)


_forward_op = torch.library.custom_op("flexor::attention", _forward, mutates_args=())
_backward_op = torch.library.custom_op("flexor::attention_backward", _backward, mutates_args=())
_forward_op.register_fake(_outputs)
_backward_op.register_fake(_gradients)
_forward_op.register_autograd(_differentiate, setup_context=_save)
