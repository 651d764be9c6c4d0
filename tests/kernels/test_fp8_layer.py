"""The layer with `precision="fp8"`."""

import contextlib
import copy
import itertools

import pytest
import torch
from flexor import kernels
from flexor.kernels._fp8_products import from_panels, to_panels

from . import reference
from .conftest import Target
from .test_forms import FORMS, form_inputs, run, with_gradients
from .test_pytorch import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*slower than 16 bits")


def rounded(matrix, height, width):
    """To E4M3 and back, a block at a time."""
    out = torch.empty_like(matrix)
    for row, column in itertools.product(range(0, len(matrix), height), range(0, matrix.shape[1], width)):
        place = slice(row, row + height), slice(column, column + width)
        scale = matrix[place].abs().max().clamp(min=1e-30) / 448
        out[place] = (matrix[place] / scale).to(torch.float8_e4m3fn).double() * scale
    return out


class Product(torch.autograd.Function):
    """``rows @ matrix`` as in DeepSeek-V3's report, but that the matrix's gradient takes ``rows`` in square blocks."""

    @staticmethod
    def forward(ctx, rows, matrix):
        ctx.save_for_backward(rows, matrix)
        return rounded(rows, 1, 128) @ rounded(matrix, 128, 128)

    @staticmethod
    def backward(ctx, grad):
        rows, matrix = ctx.saved_tensors
        return rounded(grad, 1, 128) @ rounded(matrix, 128, 128).T, rounded(rows, 128, 128).T @ rounded(grad, 128, 1)


def exact_layer(form, experts, x, router_logits, gate_up, down, gate_up_bias=None, down_bias=None):
    weights = reference.chosen_weights(router_logits, experts)
    out = torch.zeros_like(x)
    for e, matrices in enumerate(zip(gate_up, down, strict=True)):
        first, second = matrices if form.transposed else (matrix.T for matrix in matrices)
        token, k = (experts == e).nonzero(as_tuple=True)
        preactivation = Product.apply(x[token], first) + (0 if gate_up_bias is None else gate_up_bias[e])
        result = Product.apply(reference.gated(preactivation, **form._asdict()) * weights[token, k, None], second)
        out = out.index_add(0, token, result + (0 if down_bias is None else down_bias[e] * weights[token, k, None]))
    return out


def distances(actual, expected):
    return [((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in zip(actual, expected, strict=True)]


@pytest.mark.parametrize("name", ["down bias", "transposed", "geglu"])
def test_all_six_products_are_block_scaled(target, name):
    """Every dimension has a whole block and a short one."""
    inputs = form_inputs(target, name, 200, 136, 144, 3, torch.float32)
    grad = torch.randn_like(inputs["x"])
    actual = with_gradients(run(name, inputs, precision="fp8"), inputs, grad)
    for op in ("moe", "moe_backward"):
        assert kernels.last_path(op).name == "torch"
        assert kernels.last_path(op).reason.endswith("so PyTorch simulates the FP8 products")

    experts = kernels.route(inputs["router_logits"], 2).experts.cpu()
    doubles = {key: tensor.detach().cpu().double().requires_grad_() for key, tensor in inputs.items()}
    exact = with_gradients(exact_layer(FORMS[name][0], experts, **doubles), doubles, grad.cpu().double())
    # A value that lies between two of E4M3's may go to either, in float32 and in float64.
    assert max(distances([tensor.cpu() for tensor in actual], exact)) < 2e-3
    unrounded = distances(actual, with_gradients(run(name, inputs), inputs, grad))
    assert all(0.02 < distance < 0.1 for distance in unrounded[:5])


@pytest.mark.parametrize("name", ["gpt-oss", "clamped"])
def test_a_limit_takes_some_gradients_further_from_the_unrounded_ones(target, name):
    """Rounding carries values across the limit, beyond which they have no gradient."""
    inputs = form_inputs(target, name, 200, 136, 144, 3, torch.float32)
    grad = torch.randn_like(inputs["x"])
    results = (with_gradients(run(name, inputs, precision=precision), inputs, grad) for precision in ("fp8", None))
    for key, distance in zip(["out", *inputs], distances(*results), strict=True):
        assert distance < (0.2 if key in ("x", "gate_up", "gate_up_bias") else 0.1), key


def check_against_the_simulation(name: str, inputs: dict[str, torch.Tensor], top_k: int) -> None:
    """The kernels' sums differ in their last bits, which sends a few values to the next of E4M3's."""
    grad = torch.randn_like(inputs["x"])
    actual = with_gradients(run(name, inputs, top_k, precision="fp8"), inputs, grad)
    assert [kernels.last_path(op).name for op in ("moe", "moe_backward")] == ["hopper"] * 2
    with kernels.limit_path("cuda"):
        expected = with_gradients(run(name, inputs, top_k, precision="fp8"), inputs, grad)
    for key, ours, theirs in zip(["out", *inputs], actual, expected, strict=True):
        assert ours.dtype == theirs.dtype
        limit = 0.04 if FORMS[name][0].limit else 0.015  # a value may also cross the limit
        assert (ours - theirs).float().norm() <= limit * theirs.float().norm(), key


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [(257, 136, 144, 5, 3), (33, 50, 21, 30, 2), (900, 384, 256, 3, 2), (300, 256, 128, 9, 4)], ids=str
)
@pytest.mark.parametrize("name", FORMS)
def test_the_kernels_follow_the_simulation(
    hopper: Target, name: str, shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    check_against_the_simulation(name, form_inputs(hopper, name, *shape[:4], dtype), shape[4])


@pytest.mark.large
@pytest.mark.parametrize("model", ["qwen", "mixtral"])
def test_the_kernels_follow_the_simulation_at_model_shapes(hopper: Target, model: str) -> None:
    *sizes, top_k = reference.MODEL_SHAPES[model]
    check_against_the_simulation("down bias", form_inputs(hopper, "down bias", *sizes), top_k)


@pytest.mark.parametrize("name", ["gpt-oss", "down bias"])
def test_frozen_inputs_and_recomputing_change_no_bit(target: Target, name: str) -> None:
    inputs = form_inputs(target, name, 200, 24, 128, 3)
    out, *expected = with_gradients(run(name, inputs, precision="fp8"), inputs)
    assert_same(with_gradients(run(name, inputs, precision="fp8", recompute=0.5), inputs), [out, *expected])
    for (live, tensor), wanted in zip(inputs.items(), expected, strict=True):
        frozen = {key: each if key == live else each.detach() for key, each in inputs.items()}
        assert torch.equal(torch.autograd.grad(run(name, frozen, precision="fp8"), tensor, out.detach())[0], wanted)


@pytest.mark.parametrize("tokens", [0, 1, 200])
def test_gathering_tokens_in_the_products_changes_no_bit(
    hopper: Target, tokens: int, monkeypatch: pytest.MonkeyPatch
) -> None:
    inputs = form_inputs(hopper, "down bias", tokens, 256, 128, 9)
    gathered = [
        with_gradients(run("down bias", inputs, 4, precision="fp8", recompute=share), inputs) for share in (0, 0.5, 1)
    ]
    monkeypatch.setattr(kernels._fp8_products, "_GATHERED_TOP_K", 5)
    expected = with_gradients(run("down bias", inputs, 4, precision="fp8"), inputs)
    for actual in gathered:
        assert_same(actual, expected)


def test_a_nan_token_spoils_only_its_own_result_and_experts(target: Target) -> None:
    inputs = form_inputs(target, "clamped", 200, 64, 128, 6)
    inputs["x"].data[0] = torch.nan
    out, *_, grad_down = with_gradients(run("clamped", inputs, precision="fp8"), inputs, torch.ones_like(inputs["x"]))
    assert out.isnan().any(1).nonzero().tolist() == [[0]]
    spoiled = grad_down.isnan().flatten(1).any(1).nonzero().flatten().tolist()
    assert spoiled == sorted(kernels.route(inputs["router_logits"], 2).experts[0].tolist())


@pytest.mark.parametrize("name", ["geglu", "geglu by tanh", "transposed"])
def test_an_infinite_gradient_is_not_saturated(target: Target, name: str) -> None:
    """A loss scaler must see the overflow, although E4M3 has no infinity."""
    inputs = form_inputs(target, name, 200, 64, 128, 6, torch.float16)
    grad = torch.randn_like(inputs["x"])
    grad[0, 5] = torch.inf
    _, grad_x, _, *weights = with_gradients(run(name, inputs, precision="fp8"), inputs, grad)
    assert (~grad_x.isfinite()).any(1).nonzero().tolist() == [[0]]
    chosen = sorted(kernels.route(inputs["router_logits"], 2).experts[0].tolist())
    for gradient in weights:
        assert (~gradient.isfinite()).flatten(1).any(1).nonzero().flatten().tolist() == chosen


def test_an_outlying_channel_leaves_its_neighbours_their_gradients(target: Target) -> None:
    """They share its scale in the weights' gradient. Its own weights are zero, so that only the scale differs."""
    inputs = form_inputs(target, "down bias", 200, 128, 64, 3)
    inputs["x"].data[:, 0] *= 4096
    inputs["gate_up"].data[..., 0] = 0
    grad = torch.randn_like(inputs["x"])
    ours, plain = (with_gradients(run("down bias", inputs, precision=each), inputs, grad)[3] for each in ("fp8", None))
    assert ((ours - plain).float().norm(dim=1) < 0.12 * plain.float().norm(dim=1)).all()


def test_rows_are_rounded_as_quantize_does():
    x = torch.randn(5, 256) * torch.logspace(-30, 30, 5)[:, None]
    assert_same(from_panels(to_panels(x, 1), slice(None)), kernels.dequantize(kernels.quantize(x), torch.float32))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("master", [torch.bfloat16, torch.float32])
def test_master_weights_keep_their_type_and_precision(target, master, autocast):
    inputs = form_inputs(target, "geglu", 100, 72, 40, 3, master)
    grad = target.randn(100, 72)
    expected = with_gradients(run("geglu", inputs), inputs, grad.to(master))
    with torch.autocast(target.device, torch.bfloat16, enabled=autocast):
        out = run("geglu", inputs if autocast else {**inputs, "x": inputs["x"].bfloat16()}, precision="fp8")
    actual = with_gradients(out, inputs, grad)
    assert [tensor.dtype for tensor in actual] == [torch.bfloat16, *[master] * 4]
    assert max(distances(actual, expected)) < 0.1
    for gradient in actual[3:]:
        assert torch.equal(gradient, gradient.bfloat16()) == (master == torch.bfloat16)


@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_zeros_and_idle_experts_give_zeros(target, tokens):
    inputs = form_inputs(target, "geglu", tokens, 50, 21, 7)
    inputs["x"].data.zero_()
    assert not any(tensor.any() for tensor in with_gradients(run("geglu", inputs, precision="fp8"), inputs))


def test_compiling_and_recomputing_change_nothing(target):
    torch.compiler.reset()
    inputs = form_inputs(target, "geglu", 100, 24, 16, 4)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    outs = run("geglu", inputs, precision="fp8"), compiled("geglu", inputs, precision="fp8", recompute=True)
    assert_same(*(with_gradients(out, inputs) for out in outs))


def test_the_module_learns_as_in_16_bits_and_a_gpu_is_told_if_it_is_slower(target):
    layer = kernels.MoE(32, 32, 4, 2, precision="fp8", device=target.device)
    plain = copy.deepcopy(layer)
    plain.precision = None
    x = target.randn(256, 32, dtype=torch.float32)

    def errors(layer):
        optimizer = torch.optim.Adam(layer.parameters(), 0.003)
        for _ in range(30):
            with torch.autocast(target.device, torch.bfloat16):
                error = (layer(x)[0] - x.flip(1)).square().mean()
            optimizer.zero_grad()
            error.backward()
            optimizer.step()
            yield error.item()

    with pytest.warns(match="slower than 16 bits") if target.path == "cuda" else contextlib.nullcontext():
        ours = list(errors(layer))
    theirs = list(errors(plain))
    assert ours[-1] < 0.7 * ours[0]
    assert ours != theirs
    assert ours == pytest.approx(theirs, rel=0.02)
