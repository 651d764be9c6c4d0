import itertools

import pytest
import torch
from flexor import kernels

from . import reference
from .reference import MODEL_SHAPES, assert_matches

TILES = {"linear": (1, 1), "r128c4": (128, 4), "r8c4": (8, 4), "r8c16": (8, 16)}


def assert_quantizes(actual, exact):
    """The scales are the blocks' own, and each element is within half a step of E4M3."""
    scales = exact.unflatten(1, (exact.shape[1] // 128, 128)).abs().amax(2).T / 448
    torch.testing.assert_close(actual.scales.double(), scales.clamp(min=2.0**-126), rtol=1e-5, atol=0)
    scaled = exact / actual.scales.T.repeat_interleave(128, 1)
    half_step = scaled.abs().clamp_(min=2.0**-6).log2_().floor_().sub_(4).exp2_()
    assert (scaled.sub_(actual.data.double()).abs_() <= half_step.mul_(1.01).add_(2e-4)).all()


def check_all(target, tokens, hidden, inner, experts, top_k, dtype=torch.bfloat16, local=None):
    routing = kernels.route(target.randn(tokens, experts), top_k, local_experts=local)
    rows = len(routing.row_slots)

    def varied(rows, width):
        return target.randn(rows, width, dtype=dtype) * target.randn(rows, 1, dtype=dtype).exp()

    x = varied(tokens, hidden)
    quantized = kernels.quantize(x)
    assert_quantizes(quantized, x.double())
    exact = reference.dequantize(quantized)
    assert_matches(kernels.dequantize(quantized, dtype), exact)
    assert torch.equal(reference.dequantize(kernels.permute_fp8(quantized, routing)), reference.permute(exact, routing))

    quantized = kernels.quantize(varied(rows, 2 * inner))
    for gate_first in (True, False):
        exact = reference.swiglu(reference.dequantize(quantized), gate_first)
        assert_quantizes(kernels.swiglu_fp8(quantized, gate_first=gate_first), exact)

    quantized = kernels.quantize(varied(rows, hidden))
    for weights in (routing.weights, None):
        exact = reference.finalize(reference.dequantize(quantized), routing, weights)
        assert_quantizes(kernels.finalize_fp8(quantized, routing, weighted=weights is not None), exact)
    target.assert_ran("quantize", "dequantize", "permute_fp8", "swiglu_fp8", "finalize_fp8")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(101, 640, 384, 6, 3), (1, 128, 128, 1, 1), (0, 128, 128, 4, 2)], ids=str)
def test_awkward_shapes_match_float64(target, shape, dtype):
    check_all(target, *shape, dtype)


@pytest.mark.parametrize("model", MODEL_SHAPES)
@pytest.mark.large
def test_model_shapes_match_float64(hopper, model):
    check_all(hopper, *MODEL_SHAPES[model])


def test_slots_of_other_ranks_are_skipped(target):
    check_all(target, 200, 256, 128, 16, 3, local=range(4, 8))


def test_blocks_of_zeros_stay_zeros(target):
    routing = kernels.route(target.randn(5, 4), 2)
    quantized = kernels.quantize(target.randn(5, 256, scale=0))
    out = kernels.finalize_fp8(kernels.swiglu_fp8(kernels.permute_fp8(quantized, routing)), routing)
    assert not kernels.dequantize(quantized).any()
    assert not kernels.dequantize(out).any()


def test_conversions_agree_with_pytorch_on_every_value(target):
    codes = torch.arange(256, dtype=torch.uint8, device=target.device).view(torch.float8_e4m3fn).view(1, 256)
    out = kernels.dequantize(kernels.Quantized(codes, torch.ones(2, 1, device=target.device)))
    torch.testing.assert_close(out, codes.bfloat16(), rtol=0, atol=0, equal_nan=True)

    values = torch.arange(-(2**15), 2**15, device=target.device).short().view(torch.float16)
    x = values.masked_fill(values.abs() > 448, 0).view(-1, 64)
    x = torch.cat([x, torch.full_like(x, 448)], 1)  # which makes each scale 1
    expected = x.to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(kernels.quantize(x).data.float(), expected, rtol=0, atol=0, equal_nan=True)


def stored(matrix, layout):
    """Places each scale by the layout's formula."""
    rows, columns = matrix.shape
    height, width = TILES[layout]
    down = -(-rows // height)
    across = -(-columns // width)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    place = (r % 32) * 4 + (r % 128) // 32 if layout == "r128c4" else r % height
    out = matrix.new_zeros(down * across * height * width)
    out[((r // height * across + c // width) * height + place) * width + c % width] = matrix
    return out


@pytest.mark.parametrize("shape", [(256, 32), (131, 7), (1, 1), (0, 4)], ids=str)
def test_scales_convert_between_every_pair_of_layouts(target, shape):
    matrix = torch.randint(1, 256, shape, dtype=torch.uint8)
    for source, goal in itertools.product(TILES, TILES):
        out = kernels.convert_scales(stored(matrix, source).to(target.device), *shape, source, goal)
        assert torch.equal(out.cpu(), stored(matrix, goal)), (source, goal)
    target.assert_ran("convert_scales")
