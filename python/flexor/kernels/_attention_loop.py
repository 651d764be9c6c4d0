"""Packed attention's fallback: PyTorch's attention on one sequence at a time.

The host has to read the bounds, so the loop is an op, which ``torch.compile`` does not look into. It keeps only its
inputs, and the backward pass computes each sequence again.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ._arguments import refuse_second_derivative
from ._attention_torch import masked_sdpa

LENGTHS_TO_BOUNDS = "For lengths [6, 10], pass [0, 6, 16]: torch.nn.functional.pad(lengths.cumsum(0), (1, 0))"
# Not cuDNN, which builds a plan for every new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


def packed_sdpa(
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
    seed = torch.randint(1 << 62, (), device=q.device) if dropout > 0 else None
    out: Tensor = _forward(q, k, v, bounds, key_bounds, seed, causal, dropout, scale, window)
    return out


@torch.library.custom_op("flexor::packed_sdpa", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    key_bounds: Tensor,
    seed: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float,
    window: int | None = None,
) -> Tensor:
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    with _repeatable(q.device, seed):
        for rows, keys in spans(bounds, key_bounds, len(q), len(k)):
            out[rows] = _attend(q[rows], k[keys], v[keys], None, causal, window, dropout, scale)[0]
    return out


@torch.library.custom_op("flexor::packed_sdpa_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Tensor,
    key_bounds: Tensor,
    seed: Tensor | None,
    causal: bool,
    dropout: float,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    with _repeatable(q.device, seed):
        for rows, keys in spans(bounds, key_bounds, len(q), len(k)):
            inputs = q[rows], k[keys], v[keys], grad[rows]
            dq[rows], dk[keys], dv[keys] = _attend(*inputs, causal, window, dropout, scale)
    return dq, dk, dv


def spans(bounds: Tensor, key_bounds: Tensor, rows: int, keys: int) -> list[tuple[slice, slice]]:
    """The sequences that have both queries and keys. Raises ValueError if the bounds look like lengths."""
    given, key_given = torch.stack([bounds, key_bounds]).tolist()
    _refuse_lengths("cu_seqlens", given, rows)
    _refuse_lengths("key_cu_seqlens", key_given, keys)
    both = zip(_rising(given, rows), _rising(key_given, keys), strict=True)
    return [(slice(a, b), slice(c, d)) for (a, c), (b, d) in itertools.pairwise(both) if a < b and c < d]


def _refuse_lengths(name: str, bounds: list[int], rows: int) -> None:
    """Bounds that start at zero always pass: those of a batch with padding at its end can add up to its rows."""
    if bounds[0] <= 0:
        return
    if sum(bounds) == rows:
        sign = f"adds up to the {rows} tokens"
    elif bounds != sorted(bounds):
        sign = "is not in rising order"
    else:
        return
    raise ValueError(
        f"`{name}` starts at {bounds[0]} and {sign}, so it seems to hold lengths and not bounds. {LENGTHS_TO_BOUNDS}"
    )


def _rising(bounds: list[int], rows: int) -> Iterator[int]:
    """As :func:`rising`, on the host."""
    return itertools.accumulate((min(max(bound, 0), rows) for bound in bounds), max)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, grad: Tensor | None, causal: bool, window: int | None, dropout: float, scale: float
) -> tuple[Tensor, ...]:
    """Returns one sequence's result or, given ``grad``, its three gradients.

    Both passes ask for gradients, since that bears on PyTorch's choice of backend, and so on what dropout drops.
    """
    # An op runs below autograd, and its caller's hooks must not see what is saved here.
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
    ):
        q, k, v = (x.detach().clone(memory_format=torch.contiguous_format).requires_grad_() for x in (q, k, v))
        # The one backend that takes grouped heads would refuse some of these calls.
        keys, values = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        out = masked_sdpa(q[None], keys[None], values[None], None, None, None, causal, window, dropout, scale).squeeze(
            0
        )
        return (out.detach(),) if grad is None else torch.autograd.grad(out, (q, k, v), grad)


@contextlib.contextmanager
def _repeatable(device: torch.device, seed: Tensor | None) -> Iterator[None]:
    """Makes both passes use the same backends, types and random numbers."""
    with sdpa_kernel(_BACKENDS), torch.autocast(device.type, enabled=False):
        if seed is None:
            yield
            return
        state = torch.Generator(device).manual_seed(int(seed)).get_state()
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)
            yield


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.settings = inputs[6:]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 7


_forward.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:2], v.shape[2]))
_backward.register_fake(lambda grad, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
_forward.register_autograd(_differentiate, setup_context=_save)
refuse_second_derivative("packed_attention", _backward)
