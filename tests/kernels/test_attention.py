"""Attention's results and gradients, for each mask, shape and setting."""

import itertools

import pytest
import torch
from flexor import kernels
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import ProfilerActivity

from . import attention_checks, reference
from .attention_checks import (
    assert_alike,
    assert_ours_ran,
    both_passes,
    check,
    check_padded,
    exact_sequence,
    make_mask,
    make_qkv,
    several_tiles,
    spans,
)
from .test_pytorch import Calls, opcheck_calls

target = attention_checks.target


@pytest.fixture
def strict_sdpa(monkeypatch):
    """Refuses, on any device, what PyTorch's fused CUDA backends accept and then fail on."""

    def checked(q, k, v, mask, *rest, **options):
        for x in (q, k, v):
            assert all(step * x.itemsize % 16 == 0 for step in (x.storage_offset(), *x.stride()[:3]))
        if mask is not None:
            assert mask.storage_offset() * mask.itemsize % 16 == 0
            assert mask.shape[3] == k.shape[2]
            assert not mask.requires_grad or any(x.requires_grad for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, mask, *rest, **options)

    monkeypatch.setattr(kernels._attention_torch, "scaled_dot_product_attention", checked)


@pytest.mark.parametrize(("dim", "dtype"), list(itertools.product([64, 128], [torch.bfloat16, torch.float16])))
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", ["none", "right", "left", "holes"])
def test_self_attention(target, kind, causal, dim, dtype):
    rows = several_tiles(target)
    check_padded(make_qkv(target, 4, rows, rows, dim=dim, dtype=dtype), causal, make_mask(target, kind, rows))
    assert_ours_ran(target)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(70, 520), (300, 129), (1, 200), (200, 200)])
@pytest.mark.parametrize(("query_kind", "key_kind"), [("none", "none"), ("none", "left"), ("holes", "right")])
def test_cross_attention(target, query_kind, key_kind, queries, keys, causal):
    masks = make_mask(target, key_kind, keys), make_mask(target, query_kind, queries)
    check_padded(make_qkv(target, 4, queries, keys, dim=128), causal, *masks)
    assert_ours_ran(target)


@pytest.mark.parametrize(("heads", "key_heads"), [(6, 2), (130, 1)])
@pytest.mark.parametrize("query_kind", ["none", "right"])
def test_one_query_with_grouped_heads(target, query_kind, heads, key_heads):
    masks = make_mask(target, "left", 300).flip(0), make_mask(target, query_kind, 1)
    check_padded(make_qkv(target, 4, 1, 300, heads, key_heads), False, *masks)
    assert_ours_ran(target)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("rows", [1, 2, 63, 64, 65, 127, 128, 129, 256])
def test_lengths_around_a_tile(target, rows, dim):
    check_padded(make_qkv(target, 3, rows, rows, dim=dim), True)


@pytest.mark.parametrize(("heads", "key_heads"), [(6, 1), (10, 5), (7, 7)])
@pytest.mark.parametrize(("kind", "dim"), [("none", 64), ("right", 128)])
def test_grouped_heads_and_a_scale(target, kind, dim, heads, key_heads):
    rows = several_tiles(target)
    check_padded(make_qkv(target, 4, rows, rows, heads, key_heads, dim), True, make_mask(target, kind, rows), scale=0.3)


@pytest.mark.parametrize(("kind", "causal"), [("none", False), ("right", True), ("holes", True), ("left", False)])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.large
def test_long_sequences(hopper, kind, causal, dim):
    check_padded(make_qkv(hopper, 4, 4100, 4100, 10, 5, dim), causal, make_mask(hopper, kind, 4100))
    assert_ours_ran(hopper)


def test_scores_that_climb_steeply(target):
    """The running maximum then moves at every tile, in one direction or the other."""
    q, k, v = make_qkv(target, 2, 600, 600, dtype=torch.float16)
    slope = torch.linspace(-6, 6, 600, device=target.device)
    q[..., 0] = 60
    k[..., 0] = torch.stack([slope, -slope])[..., None]
    check_padded([q, k, v], False)


@pytest.mark.parametrize(("dim", "dtype"), list(itertools.product([64, 128], [torch.bfloat16, torch.float16])))
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [1e3, 1e7, 1e12, 1e25])
def test_huge_scores_give_the_best_key_all_the_weight(hopper, scale, causal, dim, dtype):
    """Each key is a query's own, up to a shuffle that a causal mask would not allow. No other comes near it."""
    q, _, v = make_qkv(hopper, 2, 300, 300, dim=dim, dtype=dtype)
    q = torch.nn.functional.normalize(q.float(), dim=3).mul(8).to(dtype)
    order = torch.arange(300, device="cuda") if causal else torch.randperm(300, device="cuda")
    mask = torch.ones(2, 300, dtype=torch.bool, device="cuda")
    k = q[:, order.argsort()]
    grad = torch.randn_like(v)
    out = kernels.attention(q, k, v.requires_grad_(), causal, mask, scale=scale)
    assert_ours_ran(hopper)
    assert torch.equal(out, v[:, order])
    assert torch.equal(torch.autograd.grad(out, v, grad)[0][:, order], grad)
    assert torch.equal(kernels.attention(q[:, :1], k, v.detach(), scale=scale), out[:, :1])


@pytest.mark.parametrize("dim", [64, 128])
def test_large_scores_that_are_close_share_the_weight(hopper, dim):
    """The first columns add 3,000 to every score of one sequence, and take it from every score of the next."""
    q, k, v = make_qkv(hopper, 4, 300, 300, dim=dim)
    q[..., :4] = 60
    k[..., :4] = torch.tensor([100, -100, 0, 0], device="cuda")[:, None, None, None]
    check_padded([q, k, v], True, make_mask(hopper, "right", 300), scale=0.125)
    assert_ours_ran(hopper)


@pytest.mark.parametrize("dim", [64, 128])
def test_many_short_packed_sequences(hopper, dim):
    bounds = [0, *itertools.accumulate([1, 15, 16, 17, 0, 8, 33, 7, 64, 65, 2] * 3)]
    cu_seqlens = torch.tensor(bounds, device="cuda")

    def call(q, k, v):
        return kernels.packed_attention(q[0], k[0], v[0], cu_seqlens, True)[None]

    sequences = [(0, span, span) for span in spans(hopper, bounds)]
    check(call, sequences, make_qkv(hopper, 1, bounds[-1], bounds[-1], 4, 2, dim), True)
    assert_ours_ran(hopper, "packed_attention")


def test_the_plain_entry_points_work_and_take_scratch_in_whole_tiles_too(hopper, monkeypatch):
    def launch(op, *arguments):
        if op == "general_attention":
            op = "attention"
            arguments = [x for i, x in enumerate(arguments) if i not in (5, 7)]
        if op == "general_attention_backward":
            op = "attention_backward"
            arguments = [x for i, x in enumerate(arguments) if i not in (1, 9, 11, 15, 19)]
            arguments[11] = arguments[11].new_empty(2, 4 * 2, 128 * 66)
        kernels._library.launch(op, *arguments)

    monkeypatch.setattr(kernels._attention_op, "launch", launch)
    check_padded(make_qkv(hopper, 4, 200, 200), True, make_mask(hopper, "right", 200))
    assert_ours_ran(hopper)


@pytest.mark.large
def test_short_packed_sequences_take_little_scratch(hopper):
    q = hopper.randn(8192 * 8, 32, 128).requires_grad_()
    out = kernels.packed_attention(q, q, q, torch.arange(0, len(q) + 1, 8, device="cuda"))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.autograd.grad(out, q, out.detach())
    assert_ours_ran(hopper, "packed_attention")
    assert torch.cuda.max_memory_allocated() - before - 3 * q.nbytes < 3.3 * 2**30


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("cross", [False, True])
def test_packed_sequences(target, cross, dim, causal):
    bounds = [3, 4, 4, 260, 300, 429, 700]
    key_bounds = [0, 150, 160, 160, 161, 500, 520] if cross else bounds
    cu_seqlens = torch.tensor(bounds, device=target.device)
    options = {"key_cu_seqlens": torch.tensor(key_bounds, device=target.device).int()} if cross else {}

    def call(q, k, v):
        return kernels.packed_attention(q[0], k[0], v[0], cu_seqlens, causal, **options)[None]

    sequences = [(0, *pair) for pair in zip(spans(target, bounds), spans(target, key_bounds), strict=True)]
    check(call, sequences, make_qkv(target, 1, 850, 520 if cross else 850, 4, 2, dim), causal)
    assert_ours_ran(target, "packed_attention")


@pytest.mark.parametrize("bounds", [[0, 1, 1], [0, 0, 1], [0, 0, 0]], ids=str)
def test_one_packed_query_with_grouped_heads(target, bounds, monkeypatch):
    if target.device == "cpu":  # which has no such flash kernel, so choosing it would raise
        monkeypatch.setattr(kernels._paths, "capability_of", lambda device: (8, 0))
        monkeypatch.setattr(kernels._paths, "_limit", "torch")
    cu_seqlens, key_bounds = torch.tensor([bounds, [0, 30, 70]], device=target.device)

    def call(q, k, v):
        return kernels.packed_attention(q[0], k[0], v[0], cu_seqlens, key_cu_seqlens=key_bounds)[None]

    sequences = [(0, *pair) for pair in zip(spans(target, bounds), spans(target, [0, 30, 70]), strict=True)]
    check(call, sequences, make_qkv(target, 1, 1, 70, 4, 2), False)
    assert_ours_ran(target, "packed_attention")
    assert "flash" not in kernels.last_path("packed_attention").reason


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_nan_stays_in_its_packed_sequence(target, dtype):
    bounds = torch.tensor([0, 40, 90, 200], device=target.device)
    others = [*range(40), *range(90, 200)]
    clean = make_qkv(target, 1, 200, 200, dtype=dtype)
    results = []
    for filler in (1, torch.nan):
        inputs = [x[0].index_fill(0, bounds[1:2] + 5, filler) for x in clean]
        results.append([x[others] for x in both_passes(kernels.packed_attention, *inputs, bounds)])
    assert_alike(*results)


def test_packed_memory_is_linear_without_a_fused_kernel():
    tokens = 4096
    q = torch.randn(tokens, 1, 8)
    bounds = torch.arange(0, tokens + 1, 256)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profile:
        both_passes(kernels.packed_attention, q, q, q, bounds)
    assert q.nbytes <= max(event.self_cpu_memory_usage for event in profile.events()) < tokens**2 / 8


def test_packed_dropout_is_the_same_in_both_passes(target):
    """With the identity for values the result is the weights, which the values' gradient must then follow."""
    q, k, grad = (x[0] for x in make_qkv(target, 1, 128, 128, dtype=torch.float32))
    v = torch.eye(64, device=target.device).repeat(2, 1)[:, None].repeat(1, 2, 1).requires_grad_()
    bounds = torch.tensor([0, 64, 128], device=target.device)
    out, again = (kernels.packed_attention(q, k, v, bounds, dropout=0.25) for _ in range(2))
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert not torch.equal(out == 0, again == 0)
    assert not torch.equal(out[:64] == 0, out[64:] == 0)
    expected = torch.einsum("sqhk,sqhd->skhd", out.view(2, 64, 2, 64), grad.view(2, 64, 2, 64)).flatten(0, 1)
    assert_alike(torch.autograd.grad(out, v, grad), [expected])


def test_the_loop_over_sequences_is_a_proper_op(target):
    q, k, v = (x[0] for x in make_qkv(target, 1, 50, 50, 4, 2, dtype=torch.float32))
    bounds = torch.tensor([0, 20, 45], device=target.device)
    with Calls() as calls:
        out = kernels.packed_attention(q.requires_grad_(), k, v, bounds)
        out.sum().backward()
    assert len(calls.arguments) == 2
    opcheck_calls(calls, {"packed_sdpa"})
    with torch.inference_mode():
        assert torch.equal(kernels.packed_attention(q.clone(), k, v, bounds), out)
    assert kernels.packed_attention(*(x.to("meta") for x in (q, k, v, bounds))).shape == q.shape


def test_wild_bounds_are_clamped(target):
    q, k, v = (x[0] for x in make_qkv(target, 1, 300, 300))
    wild, tame = torch.tensor([[-5, 200, 100, 10**9, 7], [0, 200, 200, 300, 300]], device=target.device).int()
    assert torch.equal(kernels.packed_attention(q, k, v, wild), kernels.packed_attention(q, k, v, tame))


@pytest.mark.parametrize(("kind", "causal"), [("none", False), ("none", True), ("holes", True)])
@pytest.mark.parametrize("shape", [(4, 2, 96, 96), (1, 2, 96, 96)])
def test_a_bias_applies_and_gets_a_gradient(target, shape, kind, causal):
    check_padded([*make_qkv(target, 4, 96, 96), target.randn(*shape)], causal, make_mask(target, kind, 96))
    assert kernels.last_path("attention").name == "torch"


def test_a_bias_gets_a_gradient_when_nothing_else_does(target, strict_sdpa):
    inputs = make_qkv(target, 2, 96, 96)
    bias = target.randn(2, 2, 96, 96).requires_grad_()
    results = []
    for learned in (False, True):
        out = kernels.attention(*(x.detach().requires_grad_(learned) for x in inputs), bias=bias)
        results.append([out, *torch.autograd.grad(out, bias, inputs[2])])
    assert_alike(*results)


@pytest.mark.parametrize(
    "view", [lambda x: x[..., 1:97], lambda x: x[..., :1], lambda x: x[0, 0, 0, 0]], ids=["unaligned", "column", "0-D"]
)
def test_a_bias_may_be_a_view_or_the_same_for_all_keys(target, view, strict_sdpa):
    inputs = make_qkv(target, 2, 96, 96)
    bias = view(target.randn(2, 2, 96, 104))
    assert_alike(*([kernels.attention(*inputs, bias=x)] for x in (bias, bias.expand(2, 2, 96, 96).contiguous())))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("padded_keys", "bias_rows"), [(True, 96), (True, 1), (False, 96)])
def test_the_bias_of_padding_has_no_effect(target, padded_keys, bias_rows, causal):
    mask = make_mask(target, "left", 96)
    inputs = [x.requires_grad_() for x in make_qkv(target, 4, 96, 96)]
    real = (mask[:, None, None, :] | (not padded_keys)) & (mask[:, None, :, None] if bias_rows > 1 else True)
    bias = target.randn(4, 2, bias_rows, 96)
    results = []
    for filler in (0, torch.nan):
        filled = bias.where(real, filler).requires_grad_()
        out = kernels.attention(*inputs, causal, mask if padded_keys else None, filled, query_padding_mask=mask)
        results.append([out, *torch.autograd.grad(out.sum(), [*inputs, filled])])
    assert_alike(*results)


@pytest.mark.parametrize(("kind", "causal"), [("none", False), ("none", True), ("left", True), ("holes", False)])
@pytest.mark.parametrize("offset", [1e5, -1e5])
def test_a_bias_may_exceed_the_range_of_float16(target, offset, kind, causal):
    """The masked keys have the largest bias of all, and must not set the level for the others."""
    inputs = make_qkv(target, 4, 96, 96, dtype=torch.float16)
    mask = make_mask(target, kind, 96)
    small = target.randn(4, 2, 96, 96, dtype=torch.float32).mul(8).round() / 8
    hidden = torch.ones(96, 96, dtype=torch.bool, device=target.device).triu(1) & causal
    hidden = hidden if mask is None else hidden | ~mask[:, None, None, :]
    results = []
    for bias in ((small + offset).masked_fill(hidden, 1e9), small.half()):
        leaves = [x.detach().requires_grad_() for x in (*inputs, bias)]
        out = kernels.attention(*leaves[:3], causal, mask, leaves[3])
        results.append([out, *torch.autograd.grad(out, leaves, inputs[2])])
    assert_alike(*results)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("learned", [False, True])
def test_a_row_that_the_bias_hides_wholly_gives_zeros(target, learned, dtype):
    inputs = [x.requires_grad_() for x in make_qkv(target, 2, 64, 64)]
    bias = target.randn(64, 64, dtype=dtype)
    bias[5] = -torch.inf
    out = kernels.attention(*inputs, bias=bias.requires_grad_(learned))
    assert not out[:, 5].any()
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), inputs + [bias] * learned))


@pytest.mark.parametrize(("dim", "dtype"), [(40, torch.float16), (192, torch.bfloat16)])
def test_other_head_sizes_run_as_pytorch(target, dim, dtype):
    rows = several_tiles(target)
    check_padded(make_qkv(target, 4, rows, rows, 2, 1, dim, dtype), True, make_mask(target, "holes", rows))
    assert kernels.last_path("attention").name == "torch"


@pytest.mark.parametrize("scale", [0.0, -0.2, 0.2])
def test_float32_and_any_scale(target, scale):
    q, k, v = make_qkv(target, 2, 40, 40, dtype=torch.float32)
    visible = torch.ones(40, 40, dtype=torch.bool, device=target.device).tril()
    exact = exact_sequence(*(x.double().transpose(1, 2).flatten(0, 1) for x in (q, k, v)), visible, 0, scale)
    out = kernels.attention(q, k, v, True, scale=scale)
    reference.assert_matches(out.transpose(1, 2).flatten(0, 1), exact, roundings=4)


@pytest.mark.parametrize("kind", ["none", "right"])
def test_dropout_drops_weights_and_scales_up_the_rest(target, kind):
    """With 64 real keys and the identity for values, the result is the matrix of weights."""
    rows = 64 if kind == "none" else 512
    q, k, _ = make_qkv(target, 8, rows, rows)
    v = torch.eye(rows, 64, device=target.device, dtype=q.dtype)[None, :, None].expand_as(q)
    mask = None if kind == "none" else (torch.arange(rows, device=target.device) < 64).expand(8, -1)
    whole, dropped = (kernels.attention(q, k, v, padding_mask=mask, dropout=p)[:, :64] for p in (0.0, 0.25))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    torch.testing.assert_close(dropped, whole.where(dropped != 0, 0) / 0.75, rtol=0.03, atol=1e-4)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.stack([x, x, x], 2)[:, :, 1],
        lambda x: torch.cat([x, x], 3)[..., 1:65],
        lambda x: torch.cat([x, x[..., :1]], 3)[..., :64],
        lambda x: torch.cat([x, x], 3)[..., ::2],
    ],
    ids=["heads first", "fused qkv", "unaligned", "odd stride", "every other"],
)
@pytest.mark.parametrize("kind", ["none", "right"])
def test_views_work(target, view, kind, strict_sdpa):
    check_padded([view(x) for x in make_qkv(target, 4, 200, 200)], True, make_mask(target, kind, 200))


def test_expanded_and_empty_tensors_work(target):
    q, k, v = make_qkv(target, 2, 30, 30)
    k = k[:1].expand_as(q)
    v = v[:1].expand_as(q)
    torch.testing.assert_close(kernels.attention(q, k, v), kernels.attention(q, k.contiguous(), v.contiguous()))
    assert kernels.attention(q[:0], k[:0], v[:0]).shape == (0, 30, 2, 64)
    out = kernels.attention(q.requires_grad_(), k[:, :0], v[:, :0])
    assert not out.any()
    assert not torch.autograd.grad(out.sum(), q)[0].any()


@pytest.mark.large
def test_tensors_of_over_2_to_the_31_elements(hopper, any_size):
    x = torch.empty(2100, 256, 32, 128, dtype=torch.bfloat16, device="cuda").normal_()
    assert x.numel() > 2**31
    mask = (torch.arange(256, device="cuda") < 200).expand(2100, -1)
    results = []
    for part in (slice(None), slice(-1, None)):
        inputs = [x[part].detach().requires_grad_() for _ in range(3)]
        out = kernels.attention(*inputs, True, mask[part])
        results.append([y[-1].clone() for y in (out, *torch.autograd.grad(out, inputs, x[part]))])
    assert_ours_ran(hopper)
    torch.testing.assert_close(*results)


# queries, keys, the mask, and the reason for the path, in a batch of four
SIZES = [
    (100, 100, "none", "without padding"),
    (1, 600, "none", "without padding"),
    (10, 10, "right", "takes these arguments"),
    (1, 600, "left", "takes these arguments"),
]


@pytest.mark.parametrize(("queries", "keys", "kind", "reason"), SIZES)
def test_small_batches_go_to_pytorch_unless_they_are_padded(hopper, queries, keys, kind, reason):
    torch.use_deterministic_algorithms(False)
    check_padded(make_qkv(hopper, 4, queries, keys), False, make_mask(hopper, kind, keys))
    assert reason in kernels.last_path("attention").reason
