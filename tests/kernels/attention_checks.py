"""Inputs for attention, and its check against float64. The yardstick is PyTorch's flash backend on the real tokens."""

import itertools
from unittest import mock

import pytest
import torch
from flexor import kernels
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from . import reference
from .conftest import use_target


def exact_sequence(q, k, v, visible, bias, scale):
    scores = (q @ k.mT * scale + bias).masked_fill(~visible, -torch.inf)
    return scores.softmax(2) @ v


def flash_sequence(q, k, v, visible, bias, scale):
    """Where flash takes no such mask, PyTorch's next backend stands in."""
    triangle = visible.shape[0] == visible.shape[1] and torch.equal(visible, torch.ones_like(visible).tril())
    plain = not torch.is_tensor(bias) and (triangle or bool(visible.all()))
    mask = None if plain else (q.new_zeros(visible.shape) + bias).masked_fill(~visible, -torch.inf)
    with sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION] + ([] if plain else [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    ):
        return scaled_dot_product_attention(q[None], k[None], v[None], mask, 0, plain and triangle, scale=scale)[0]


def by_sequence(attend, sequences, causal, scale, q, k, v, bias=None):
    """``sequences`` lists a batch index, then for queries and for keys the real rows and the first one's origin."""
    out = torch.zeros_like(q) + 0 * (q[:0].sum() + k[:0].sum() + v[:0].sum())
    group = q.shape[2] // k.shape[2]
    for b, (rows, origin), (keys, key_origin) in sequences:
        visible = (rows[:, None] - origin >= keys - key_origin) | (not causal)
        rows = rows[visible.any(1)]
        visible = visible[visible.any(1)]
        if len(rows):
            heads_first = [x.transpose(0, 1) for x in (q[b, rows], k[b, keys], v[b, keys])]
            heads_first[1:] = [x.repeat_interleave(group, 0) for x in heads_first[1:]]
            own = 0 if bias is None else bias.expand(len(q), -1, -1, -1)[b][:, rows][:, :, keys]
            out[b, rows] = attend(*heads_first, visible, own, scale or q.shape[3] ** -0.5).transpose(0, 1)
    return out


def check(call, sequences, inputs, causal, scale=None, backward=True):
    """Everything that is not a real token holds NaN, in the inputs and in the result's gradient."""
    grad = torch.randn_like(inputs[0])
    real = [torch.zeros_like(x[..., :1, :1], dtype=torch.bool) for x in inputs[:2]]
    for b, (rows, _), (keys, _) in sequences:
        real[0][b, rows] = real[1][b, keys] = True
    for x, mask in zip([grad, *inputs], [real[0], real[0], real[1], real[1]], strict=False):
        x.masked_fill_(~mask, torch.nan)

    def run(function, inputs):
        inputs = [x.detach().requires_grad_(backward) for x in inputs]
        out = function(*inputs)
        return out.detach(), *(torch.autograd.grad(out, inputs, grad.to(out.dtype)) if backward else ())

    exact = run(lambda *x: by_sequence(exact_sequence, sequences, causal, scale, *x), reference.doubles(*inputs))
    flash = run(lambda *x: by_sequence(flash_sequence, sequences, causal, scale, *x), inputs)
    for results in in_both_orders(lambda: run(call, inputs)):
        for name, ours, peer, wanted in zip(["out", "dq", "dk", "dv", "dbias"], results, flash, exact, strict=False):
            floor = 1e-5 * wanted.numel() ** 0.5  # fp32's own noise, for results that flash gets exactly
            assert (ours - wanted).norm() <= 2 * (peer - wanted).norm() + floor, name
            assert not ours[(wanted == 0).all(-1) & (peer == 0).all(-1)].abs().gt(1e-4).any(), name


def in_both_orders(run):
    """Its results and, if our backward kernel ran, also those with the additions in any order.

    Tests run in PyTorch's deterministic mode, which fixes that order.
    """
    kernels._paths._last.pop("attention_backward", None)
    yield run()
    backward = kernels._paths._last.get("attention_backward")
    if backward is not None and backward.name == "hopper":
        with mock.patch.multiple(kernels._attention_op, must_repeat=lambda: False, _ORDER_PAYS=0):
            results = run()
        yield results


def check_padded(inputs, causal, real_keys=None, real_queries=None, scale=None, backward=True):
    q, k = inputs[:2]
    masks = real_keys if real_queries is None and q.shape[1] == k.shape[1] else real_queries, real_keys

    def real(b, x, mask):
        return torch.arange(x.shape[1], device=x.device) if mask is None else mask[b].nonzero().flatten(), 0

    def call(q, k, v, bias=None):
        return kernels.attention(q, k, v, causal, real_keys, bias, scale=scale, query_padding_mask=real_queries)

    sequences = [(b, real(b, q, masks[0]), real(b, k, masks[1])) for b in range(len(q))]
    check(call, sequences, inputs, causal, scale, backward)


def several_tiles(target):
    """Also long enough for unpadding. The CPU has neither, and is slow in 16 bits."""
    return 113 if target.device == "cpu" else 533


def make_qkv(target, batch, queries, keys, heads=2, key_heads=2, dim=64, dtype=torch.bfloat16):
    shapes = [(queries, heads), (keys, key_heads), (keys, key_heads)]
    return [target.randn(batch, *shape, dim, dtype=dtype) for shape in shapes]


def make_mask(target, kind, rows):
    """Four sequences, of which the last has no real token."""
    if kind == "none":
        return None
    place = torch.arange(rows, device=target.device)
    right = place < torch.tensor([rows, (rows + 1) // 2, 1, 0], device=target.device)[:, None]
    if kind == "holes":
        right = right & (torch.rand(4, rows, device=target.device) < 0.7)
        right[0, 100:400] = False
    return right.flip(1) if kind == "left" else right


def spans(target, bounds):
    return [(torch.arange(a, b, device=target.device), a) for a, b in itertools.pairwise(bounds)]


def assert_ours_ran(target, op="attention"):
    assert kernels.last_path(op).name == ("hopper" if target.path == "hopper" else "torch"), kernels.last_path(op)


def both_passes(function, q, k, v, mask):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = function(*inputs, mask)
    return out, *torch.autograd.grad(out, inputs, v.to(out.dtype))


def assert_alike(actual, expected):
    """The order of the additions to the queries' gradient varies."""
    for a, b in zip(actual, expected, strict=True):
        assert (a - b).float().norm() <= 4e-3 * b.float().norm()


@pytest.fixture(params=["cpu", "torch", "hopper"])
def target(request, monkeypatch, any_size):
    yield from use_target(request.param, monkeypatch)
