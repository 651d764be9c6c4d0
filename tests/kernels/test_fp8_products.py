"""Each FP8 kernel of the layer, against the simulation or against float64 on the same rounded operands."""

import pytest
import torch
from flexor import kernels
from flexor.kernels import ExpertForm
from flexor.kernels._fp8_products import HopperFp8, SimulatedFp8, TokenRows, from_panels
from flexor.kernels._layer import products_on
from flexor.kernels._library import Panels
from torch import Tensor

from .conftest import Target
from .reference import assert_matches
from .test_forms import FORMS

HALVES = [torch.bfloat16, torch.float16]
# tokens, experts, and two widths. Some have idle experts, and the last has more tiles than run at once.
SHAPES = [(1, 1, 8, 8), (20, 40, 136, 72), (333, 3, 256, 384), (4000, 7, 1160, 1096)]
MANY_IDLE = (150, 300, 264, 264)  # each block takes idle and busy experts' tiles in turn
# The activation is fused where the last width is a multiple of 128. The last three have more jobs than run at once.
FORWARD_SHAPES = [*SHAPES[:3], (150, 300, 264, 128), (4000, 20, 1160, 640), (4000, 20, 1096, 584)]
# tokens, local experts, top_k, and two widths. Tiles have one step, fewer than there are stages, or more.
GATHERED_SHAPES = [(1, 3, 4, 128, 8), (333, 5, 6, 384, 72), (150, 300, 4, 128, 128), (2000, 20, 4, 1152, 640)]


def both(tokens: int, experts: int, form: ExpertForm = ExpertForm()) -> tuple[HopperFp8, SimulatedFp8]:  # noqa: B008
    """The simulation has the 16-bit kernels between its products, so that it rounds the same values."""
    routing = kernels.route(torch.randn(tokens, experts, device="cuda"), min(2, experts))
    plain = products_on("hopper", routing.weights, routing.index_map, routing.row_slots, routing.offsets, form)
    return HopperFp8(plain), SimulatedFp8(plain)


def uneven(target: Target, *shape: int, dtype: torch.dtype) -> Tensor:
    """Rows and columns differ in size, so that a scale from the wrong place shows."""
    values = target.randn(*shape, dtype=torch.float32)
    return (values * 4 ** torch.rand_like(values[..., :1]) * 4 ** torch.rand_like(values[..., :1, :]) / 16).to(dtype)


def assert_same_panels(actual: Panels, expected: Panels, *where: slice) -> None:
    assert torch.equal(actual.scales[where], expected.scales[where])
    assert torch.equal(actual.data[where].float(), expected.data[where].float())


def assert_same_rows(products: SimulatedFp8, actual: Panels, expected: Panels) -> None:
    assert_same_panels(actual, expected, slice(None), slice(int(products.plain.offsets[-1])))


def assert_same_columns(products: SimulatedFp8, actual: Panels, expected: Panels) -> None:
    for places in products.places():
        assert_same_panels(actual, expected, places)


def assert_is_product(actual: Tensor, exact: Tensor) -> None:
    """Within a panel, the tensor cores keep about as many bits of a sum as fp16 has."""
    assert_matches(actual.half() if actual.dtype == torch.float32 else actual, exact)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_weights_are_quantised_to_the_bit(hopper: Target, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    stack = uneven(hopper, *shape[1:], dtype=dtype)
    stack[1:2, :128, :128] = 0
    ours, theirs = (each.quantize_weights(stack, by_rows=True, by_columns=True) for each in both(*shape[:2]))
    for actual, expected in zip(ours, theirs, strict=True):
        assert_same_panels(actual, expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("tokens", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rows_are_quantised_to_the_bit(
    hopper: Target, shape: tuple[int, ...], tokens: bool, dtype: torch.dtype
) -> None:
    ours, theirs = both(*shape[:2])
    x = uneven(hopper, shape[0] if tokens else len(ours.plain.row_slots), shape[2], dtype=dtype)
    for in_blocks in (False, True):
        options = {"tokens": tokens, "by_rows": True, "by_columns": True, "in_blocks": in_blocks}
        actual, expected = (each.quantize(x, **options) for each in (ours, theirs))
        assert_same_rows(ours, actual.by_rows, expected.by_rows)
        assert_same_columns(ours, actual.by_columns, expected.by_columns)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["gpt-oss", "clamped", "geglu by tanh", "down bias"])
@pytest.mark.parametrize("shape", SHAPES[1:3], ids=str)
def test_the_activation_and_its_gradients_are_quantised_to_the_bit(
    hopper: Target, shape: tuple[int, ...], name: str, dtype: torch.dtype
) -> None:
    ours, theirs = both(*shape[:2], FORMS[name][0])
    rows = len(ours.plain.row_slots)
    inner = shape[3]
    preactivation, grad = (uneven(hopper, rows, width, dtype=dtype) for width in (2 * inner, inner))
    assert_same_rows(ours, ours.activate(preactivation), theirs.activate(preactivation))
    actual, expected = (each.differentiate(grad, preactivation, has_bias=False) for each in (ours, theirs))
    assert_same_rows(ours, actual.preactivation.by_rows, expected.preactivation.by_rows)
    assert_same_columns(ours, actual.preactivation.by_columns, expected.preactivation.by_columns)
    assert_same_columns(ours, actual.activation, expected.activation)
    real = ours.plain.row_slots >= 0
    assert_matches(actual.shares[real].sum(1), expected.shares[real].double().sum(1))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_projections_match_float64(hopper: Target, shape: tuple[int, ...], has_bias: bool, dtype: torch.dtype) -> None:
    tokens, experts, k, n = shape
    ours, _ = both(tokens, experts)
    rows = ours.quantize(uneven(hopper, tokens, k, dtype=dtype), tokens=True, by_rows=True, by_columns=False).by_rows
    weights = ours.quantize_weights(uneven(hopper, experts, n, k, dtype=dtype), by_rows=True, by_columns=False).by_rows
    bias = hopper.randn(experts, n, dtype=dtype, scale=has_bias)
    out = ours.project(rows, weights, bias if has_bias else None, dtype)
    count = len(rows.data)
    for e, span in enumerate(ours.plain.spans()):
        matrix = from_panels(weights, slice(e * count, (e + 1) * count)).double()
        assert_is_product(out[span], from_panels(rows, slice(count))[span].double() @ matrix.T + bias[e])


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "master"),
    [
        ("down bias", torch.bfloat16, torch.bfloat16),
        ("clamped", torch.float16, torch.float16),
        ("transposed", torch.bfloat16, torch.bfloat16),
        ("gpt-oss", torch.bfloat16, torch.bfloat16),
        ("geglu", torch.bfloat16, torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", FORWARD_SHAPES, ids=str)
def test_the_fused_forward_product_has_the_bits_of_its_parts(
    hopper: Target, shape: tuple[int, ...], name: str, dtype: torch.dtype, master: torch.dtype, keep: bool
) -> None:
    tokens, experts, k, inner = shape
    form = FORMS[name][0]
    ours, _ = both(tokens, experts, form)
    rows = ours.quantize(uneven(hopper, tokens, k, dtype=dtype), tokens=True, by_rows=True, by_columns=False).by_rows
    stack = uneven(hopper, experts, *((k, 2 * inner) if form.transposed else (2 * inner, k)), dtype=master)
    bias = hopper.randn(experts, 2 * inner, dtype=dtype) if keep else None
    used = int(ours.plain.offsets[-1])
    for activate in (False, True):
        actual = ours.forward(rows, stack, bias, dtype, keep=keep, activate=activate)
        expected = SimulatedFp8.forward(ours, rows, stack, bias, dtype, keep=keep, activate=activate)
        assert torch.equal(actual.out[:used], expected.out[:used])
        assert_same_panels(actual.weights, expected.weights)
    assert_same_rows(ours, actual.activation, expected.activation)


@pytest.mark.parametrize(
    ("name", "dtype", "master"),
    [
        ("down bias", torch.bfloat16, torch.bfloat16),
        ("gpt-oss", torch.float16, torch.float16),
        ("geglu", torch.bfloat16, torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", GATHERED_SHAPES, ids=str)
def test_a_product_that_gathers_its_tokens_has_the_bits_of_one_on_the_sorted_buffer(
    hopper: Target, shape: tuple[int, ...], name: str, dtype: torch.dtype, master: torch.dtype
) -> None:
    """The first expert and the last are another rank's, so some slots have no row."""
    tokens, experts, top_k, k, inner = shape
    form = FORMS[name][0]
    logits = torch.randn(tokens, experts + 2, device="cuda")
    routing = kernels.route(logits, top_k, local_experts=range(1, experts + 1))
    ours = HopperFp8(
        products_on("hopper", routing.weights, routing.index_map, routing.row_slots, routing.offsets, form)
    )
    x = uneven(hopper, tokens, k, dtype=dtype)
    gathered = ours.quantize_tokens(x, by_columns=False).by_rows
    assert isinstance(gathered, TokenRows)
    stored = ours.quantize(x, tokens=True, by_rows=True, by_columns=False).by_rows
    stack = uneven(hopper, experts, *((k, 2 * inner) if form.transposed else (2 * inner, k)), dtype=master)
    used = int(routing.offsets[-1])

    actual, expected = (ours.forward(rows, stack, None, dtype, keep=True, activate=True) for rows in (gathered, stored))
    assert torch.equal(actual.out[:used], expected.out[:used])
    assert_same_rows(ours, actual.activation, expected.activation)
    weights = ours.weights_for(stack, forward=True, backward=False)[0]
    assert torch.equal(ours.project(gathered, weights, None, dtype)[:used], expected.out[:used])


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("right_in_blocks", [False, True])
@pytest.mark.parametrize("shape", [*SHAPES, MANY_IDLE], ids=str)
def test_weight_gradients_match_float64(
    hopper: Target, shape: tuple[int, ...], right_in_blocks: bool, dtype: torch.dtype
) -> None:
    ours, _ = both(*shape[:2])

    def columns(width: int, in_blocks: bool) -> Panels:
        x = uneven(hopper, shape[0], width, dtype=torch.bfloat16)
        return ours.quantize(x, tokens=True, by_rows=False, by_columns=True, in_blocks=in_blocks).by_columns

    left = columns(shape[2], not right_in_blocks)
    right = columns(shape[3], right_in_blocks)
    out = ours.weight_gradient(left, right, dtype, right_in_blocks=right_in_blocks)
    for matrix, places in zip(out, ours.places(), strict=True):
        assert_is_product(matrix, from_panels(left, places).double() @ from_panels(right, places).double().T)
