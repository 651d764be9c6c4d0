"""permute, swiglu and finalize."""

import pytest
import torch
from flexor import kernels

from . import reference
from .conftest import Target
from .reference import MODEL_SHAPES, assert_matches


def check_against_float64(op, exact_op, *inputs):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    exact_inputs = reference.doubles(*inputs)
    out = op(*inputs)
    exact = exact_op(*exact_inputs)
    assert_matches(out, exact)
    grad = torch.randn_like(out)
    out.backward(grad)
    if exact.requires_grad:
        exact.backward(grad.double())
    for tensor, double in zip(inputs, exact_inputs, strict=True):
        assert_matches(tensor.grad, torch.zeros_like(double) if double.grad is None else double.grad)


def check_all(target, tokens, hidden, inner, experts, top_k, dtype, local=None, view=lambda tensor: tensor):
    routing = kernels.route(target.randn(tokens, experts), top_k, local_experts=local)
    rows = len(routing.row_slots)

    x = view(target.randn(tokens, hidden, dtype=dtype))
    check_against_float64(lambda x: kernels.permute(x, routing), lambda x: reference.permute(x, routing), x)

    x = view(target.randn(rows, 2 * inner, dtype=dtype, scale=3))
    check_against_float64(kernels.swiglu, reference.swiglu, x)
    check_against_float64(lambda x: kernels.swiglu(x, gate_first=False), lambda x: reference.swiglu(x, False), x)

    x = view(target.randn(rows, hidden, dtype=dtype).masked_fill_(routing.row_slots[:, None] < 0, torch.nan))
    check_against_float64(
        lambda x: kernels.finalize(x, routing, weighted=False), lambda x: reference.finalize(x, routing), x
    )
    check_against_float64(
        lambda x, weights: kernels.finalize(x, routing._replace(weights=weights)),
        lambda x, weights: reference.finalize(x, routing, weights),
        x,
        view(routing.weights),
    )
    target.assert_ran("permute", "swiglu", "swiglu_backward", "finalize", "finalize_backward")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape",
    [(100, 520, 264, 6, 2), (37, 131, 67, 5, 3), (1, 1, 1, 1, 1), (0, 64, 64, 4, 2), (65_537, 8, 8, 4, 2)],
    ids=str,
)
def test_awkward_shapes_match_float64(target, shape, dtype):
    check_all(target, *shape, dtype)


@pytest.mark.parametrize("hidden", [2056, 4099])
def test_padding_wider_than_one_warps_share_is_cleared(target: Target, hidden: int) -> None:
    check_all(target, 9, hidden, 8, 3, 2, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model", MODEL_SHAPES)
@pytest.mark.large
def test_model_shapes_match_float64(hopper, model, dtype):
    check_all(hopper, *MODEL_SHAPES[model], dtype)


def test_slots_of_other_ranks_are_skipped(target):
    check_all(target, 200, 64, 32, 16, 3, torch.bfloat16, local=range(4, 8))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T.contiguous().T,
        lambda x: torch.cat([x, x], 1)[:, : x.shape[1]],
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    ],
    ids=["transposed", "sliced", "unaligned"],
)
def test_views_work(target, view):
    check_all(target, 50, 64, 32, 4, 2, torch.bfloat16, view=view)


def test_a_row_out_of_range_counts_as_none(target):
    routing = kernels.route(target.randn(30, 4), 2)
    wild = routing._replace(index_map=torch.full_like(routing.index_map, 10**9))
    assert not kernels.finalize(target.randn(len(routing.row_slots), 64), wild).any()


def test_the_weight_of_a_slot_without_a_row_gets_no_gradient():
    """Even from a token whose gradient has overflowed, as in the kernel."""
    weights = torch.ones(1, 2, requires_grad=True)
    routing = kernels.sort_slots(weights, torch.tensor([[0, -1]]), 4)
    out = kernels.finalize(torch.ones(len(routing.row_slots), 8), routing)
    out.backward(torch.full_like(out, torch.inf))
    assert weights.grad.tolist() == [[torch.inf, 0]]


def test_extreme_gates_give_finite_results(target):
    x = torch.tensor([[-6e4, -100, 100, 6e4, 1, 1, 1, 1]], device=target.device).half().requires_grad_()
    out = kernels.swiglu(x)
    out.sum().backward()
    assert out.tolist() == [[0, 0, 100, 6e4]]
    assert x.grad.tolist() == [[0, 0, 1, 1, 0, 0, 100, 6e4]]


@pytest.mark.large
def test_offsets_past_32_bits(hopper):
    """80,000 tokens at DeepSeek's shape make a sorted buffer of 4.6e9 elements."""
    routing = kernels.route(hopper.randn(80_000, 256), 8)
    x = hopper.randn(80_000, 7168).requires_grad_()
    rows = kernels.permute(x, routing)
    assert rows.numel() > 2**32
    last = slice(int(routing.offsets[-2]), int(routing.offsets[-2]) + 1000)
    assert torch.equal(rows[last], x[routing.row_slots[last] // 8])

    out = kernels.finalize(rows, routing)
    assert_matches(out, x.double())
    assert_matches(torch.autograd.grad(out, x, out)[0], x.double(), roundings=2)

    activation = kernels.swiglu(rows)
    (grad,) = torch.autograd.grad(activation, rows, activation)
    (exact,) = reference.doubles(rows[last])
    assert_matches(activation[last], reference.swiglu(exact))
    assert_matches(grad[last], torch.autograd.grad(reference.swiglu(exact), exact, activation[last].double())[0])

    quantized = kernels.quantize(x)
    permuted = kernels.permute_fp8(quantized, routing)
    assert torch.equal(kernels.dequantize(permuted)[last], kernels.dequantize(quantized)[routing.row_slots[last] // 8])
    assert torch.equal(kernels.quantize(rows).data[last].float(), permuted.data[last].float())
    assert torch.equal(kernels.finalize_fp8(permuted, routing).data.float(), quantized.data.float())
    few = kernels.swiglu_fp8(kernels.Quantized(permuted.data[last], permuted.scales[:, last]))
    assert torch.equal(kernels.swiglu_fp8(permuted).data[last].float(), few.data.float())
