"""The MoE ops in PyTorch: as people write them for eager mode, and in the forms that torch.compile does best on.

``row_slots`` and ``index_map`` are int64 here and have no padding. On float64 inputs these are also the references.
"""

import torch
from torch.nn.functional import silu


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def route(logits, top_k):
    weights, experts = wide(logits).softmax(1).topk(top_k)
    ordered, row_slots = experts.flatten().sort(stable=True)
    index_map = torch.empty_like(row_slots).scatter_(0, row_slots, torch.arange(len(row_slots), device=logits.device))
    ends = torch.searchsorted(ordered, torch.arange(logits.shape[1], device=logits.device), right=True, out_int32=True)
    return weights / weights.sum(1, keepdim=True), index_map.view(-1, top_k), row_slots, ends


def permute(x, index_map, row_slots):
    return x[row_slots // index_map.shape[1]]


def permute_by_scatter(x, index_map, row_slots):
    out = x.new_empty(len(row_slots), x.shape[1])
    out[index_map] = x[:, None]
    return out


def swiglu(x):
    gate, up = x.chunk(2, 1)
    return silu(gate) * up


def swiglu_backward(grad, x):
    gate, up = x.chunk(2, 1)
    return torch.cat([torch.ops.aten.silu_backward(grad * up, gate), grad * silu(gate)], 1)


def finalize(x, index_map, weights=None):
    rows = x[index_map]
    return (rows if weights is None else rows * weights[..., None].to(x.dtype)).sum(1)


def finalize_unrolled(x, index_map, weights=None):
    parts = (
        wide(x[index_map[:, k]]) * (1 if weights is None else weights[:, k, None]) for k in range(index_map.shape[1])
    )
    return sum(parts).to(x.dtype)


def finalize_backward(grad, x, index_map, row_slots, weights):
    upstream = grad[row_slots // index_map.shape[1]]
    return (upstream * weights.flatten()[row_slots, None]).to(x.dtype), (wide(upstream) * x).sum(1)[index_map]


def quantize(x):
    return _quantize_blocks(wide(x).unflatten(1, (-1, 128)))


def dequantize(data, scales):
    return (data.to(scales.dtype).unflatten(1, (-1, 128)) * scales.T[..., None]).flatten(1)


def permute_fp8(data, scales, index_map, row_slots, permute=permute):
    moved = permute(data.view(torch.int32), index_map, row_slots).view(data.dtype)
    return moved, scales[:, row_slots // index_map.shape[1]]


def swiglu_fp8(data, scales):
    return quantize(swiglu(dequantize(data, scales)))


def finalize_fp8(data, scales, index_map, weights):
    return quantize(finalize(dequantize(data, scales), index_map, weights))


def swiglu_fp8_by_blocks(data, scales):
    """Keeping the blocks as a dimension spares the compiler a division for each element."""
    gate, up = (data.float().unflatten(1, (2, -1, 128)) * scales.T.unflatten(1, (2, -1))[..., None]).unbind(1)
    return _quantize_blocks(silu(gate) * up)


def finalize_fp8_by_blocks(data, scales, index_map, weights):
    blocks = data.unflatten(1, (-1, 128))
    factors = scales.T[index_map] * weights[..., None]
    parts = (blocks[index_map[:, k]].float() * factors[:, k, :, None] for k in range(index_map.shape[1]))
    return _quantize_blocks(sum(parts))


def layer(x, logits, gate_up, down, top_k):
    weights, index_map, row_slots, ends = route(logits, top_k)
    return finalize(_experts(permute(x, index_map, row_slots), gate_up, down, ends), index_map, weights)


def layer_with_own_backward(x, logits, gate_up, down, top_k):
    """Autograd would undo each gather by atomic additions. These gather both ways."""
    weights, index_map, row_slots, ends = route(logits, top_k)
    rows = _experts(_Permute.apply(x, index_map, row_slots), gate_up, down, ends)
    return _Finalize.apply(rows, index_map, row_slots, weights)


def layer_by_loop(x, logits, gate_up, down, top_k):
    weights, index_map, row_slots, ends = route(logits, top_k)
    groups = permute(x, index_map, row_slots).tensor_split(ends[:-1].tolist())
    rows = [swiglu(group @ first.T) @ second.T for group, first, second in zip(groups, gate_up, down, strict=True)]
    return finalize(torch.cat(rows), index_map, weights)


def _quantize_blocks(blocks):
    scales = (blocks.abs().amax(2, keepdim=True) / 448).clamp(min=2.0**-126)
    return (blocks * scales.reciprocal()).to(torch.float8_e4m3fn).flatten(1), scales[..., 0].T


def _experts(rows, gate_up, down, ends):
    return torch._grouped_mm(swiglu(torch._grouped_mm(rows, gate_up.mT, ends)), down.mT, ends)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index_map, row_slots):
        ctx.save_for_backward(index_map)
        return permute(x, index_map, row_slots)

    @staticmethod
    def backward(ctx, grad):
        return finalize_unrolled(grad, *ctx.saved_tensors), None, None


class _Finalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, index_map, row_slots, weights):
        ctx.save_for_backward(x, index_map, row_slots, weights)
        return finalize_unrolled(x, index_map, weights)

    @staticmethod
    def backward(ctx, grad):
        grad_x, grad_weights = finalize_backward(grad, *ctx.saved_tensors)
        return grad_x, None, None, grad_weights
