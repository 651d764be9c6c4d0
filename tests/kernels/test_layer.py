import pytest
import torch
from flexor import kernels

from . import reference
from .reference import MODEL_SHAPES, assert_matches

ROUNDINGS = 3  # the preactivation, the activation, each expert's result and their sum are rounded, independently


def layer_inputs(target, tokens, hidden, inner, experts, dtype=torch.bfloat16):
    def weights(rows, columns):
        return torch.empty(experts, rows, columns, dtype=dtype, device=target.device).normal_(std=columns**-0.5)

    x = target.randn(tokens, hidden, dtype=dtype)
    logits = target.randn(tokens, experts, dtype=dtype)
    return [tensor.requires_grad_() for tensor in (x, logits, weights(2 * inner, hidden), weights(hidden, inner))]


def check_layer(target, inputs, top_k, **options):
    """Compares an expert at a time, since DeepSeek's weights do not fit on a card in float64."""
    x, logits, gate_up, down = inputs
    out = kernels.moe(*inputs, top_k, **options)
    grad = torch.randn_like(out)
    out.backward(grad)
    target.assert_ran("moe", "moe_backward", best="hopper")

    experts = kernels.route(logits, top_k).experts
    exact_x, exact_logits = reference.doubles(x, logits)
    exact = torch.zeros_like(exact_x)
    for e in range(len(down)):
        matrices = reference.doubles(gate_up[e], down[e])
        share = reference.expert(exact_x, reference.chosen_weights(exact_logits, experts), experts == e, *matrices)
        share.backward(grad.double())
        exact += share.detach()
        assert_matches(gate_up.grad[e], matrices[0].grad, ROUNDINGS)
        assert_matches(down.grad[e], matrices[1].grad, ROUNDINGS)
    assert_matches(out, exact, ROUNDINGS)
    assert_matches(x.grad, exact_x.grad, ROUNDINGS)
    assert_matches(logits.grad, exact_logits.grad, ROUNDINGS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape",
    [(300, 256, 128, 4, 2), (257, 328, 264, 5, 3), (33, 50, 21, 7, 2), (16, 8, 8, 60, 3), (0, 64, 64, 4, 2)],
    ids=str,
)
def test_awkward_shapes_match_float64(target, shape, dtype):
    check_layer(target, layer_inputs(target, *shape[:4], dtype), shape[4])


@pytest.mark.parametrize("shape", [(70_000, 72, 136, 3, 2), (5000, 1096, 1160, 3, 2), (3000, 584, 328, 70, 6)], ids=str)
def test_many_ragged_tiles_match_float64(gpu, shape):
    check_layer(gpu, layer_inputs(gpu, *shape[:4]), shape[4])


@pytest.mark.parametrize("model", MODEL_SHAPES)
@pytest.mark.large
def test_model_shapes_match_float64(gpu, model):
    *sizes, top_k = MODEL_SHAPES[model]
    check_layer(gpu, layer_inputs(gpu, *sizes), top_k)


def test_all_tokens_on_the_same_experts(target):
    inputs = layer_inputs(target, 700, 64, 32, 6)
    with torch.no_grad():
        inputs[1][:, [1, 4]] += 12
    check_layer(target, inputs, 2)
    assert [bool(grad.any()) for grad in inputs[3].grad] == [False, True, False, False, True, False]


def test_ranks_with_some_experts_each_add_up_to_the_layer(target):
    x, logits, gate_up, down = inputs = layer_inputs(target, 150, 64, 32, 8)
    out = 0
    for local in (range(3), range(3, 8)):
        routing = kernels.route(logits, 3, local_experts=local, align=128)
        out += kernels.apply_experts(x, routing, gate_up[local.start : local.stop], down[local.start : local.stop])
    exact_x, exact_logits, *matrices = doubles = reference.doubles(*inputs)
    exact = reference.layer(
        exact_x, reference.chosen_weights(exact_logits, routing.experts), routing.experts, *matrices
    )
    grad = torch.randn_like(out)
    pairs = zip(torch.autograd.grad(out, inputs, grad), torch.autograd.grad(exact, doubles, grad.double()), strict=True)
    for actual, wanted in [(out, exact), *pairs]:
        assert_matches(actual, wanted, ROUNDINGS)


def test_results_repeat_to_the_bit_and_frozen_inputs_change_nothing(target):
    inputs = layer_inputs(target, 500, 128, 64, 8)
    grad = torch.randn_like(inputs[0])
    expected = torch.autograd.grad(kernels.moe(*inputs, 2), inputs, grad)
    for live, wanted in zip(inputs, expected, strict=True):
        out = kernels.moe(*(tensor if tensor is live else tensor.detach() for tensor in inputs), 2)
        assert torch.equal(torch.autograd.grad(out, live, grad)[0], wanted)


def test_a_nan_token_spoils_only_its_own_experts(target):
    x, logits, gate_up, down = layer_inputs(target, 200, 64, 32, 6)
    x.data[0] = torch.nan
    out = kernels.moe(x, logits, gate_up, down, 2)
    out.backward(torch.ones_like(out))
    assert out[1:].isfinite().all()
    spoiled = down.grad.isnan().flatten(1).any(1).nonzero().flatten().tolist()
    assert spoiled == sorted(kernels.route(logits, 2).experts[0].tolist())


@pytest.mark.parametrize("shape", [(500, 128, 64, 8), (33, 50, 21, 7), (0, 64, 64, 4)], ids=str)
def test_recomputing_changes_no_bit(target, shape):
    inputs = layer_inputs(target, *shape)
    grad = torch.randn_like(inputs[0])
    results = [torch.autograd.grad(kernels.moe(*inputs, 2, recompute=flag), inputs, grad) for flag in (False, True)]
    target.assert_ran("moe_backward", best="hopper")
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
@pytest.mark.parametrize("shape", [(900, 328, 264, 3, 2), (33, 50, 21, 7, 2), (0, 64, 64, 4, 2)], ids=str)
def test_recomputing_some_rows_matches_float64(target, shape, share):
    check_layer(target, layer_inputs(target, *shape[:4]), shape[4], recompute=share)


@pytest.mark.parametrize(("recompute", "preactivations"), [(False, 1), (0.25, 0.75), (True, 0)])
def test_at_most_the_preactivation_is_kept_besides_the_inputs(target, recompute, preactivations):
    inputs = layer_inputs(target, 4096, 256, 64, 4)
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        kernels.moe(*inputs, 2, recompute=recompute)
    extra = sum(tensor.nbytes for tensor in kept.values()) - sum(tensor.nbytes for tensor in inputs)
    assert preactivations <= extra / (4096 * 2 * 128 * 2) < preactivations + 0.1


def test_float64_gradients_match_finite_differences():
    shapes = [(5, 3), (5, 4), (4, 4, 3), (4, 3, 2)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *inputs: kernels.moe(*inputs, 2), inputs)


def test_the_balance_loss_is_one_for_even_scores_and_grows_with_skew(target):
    layer = kernels.MoE(16, 8, 4, 1, device=target.device)
    x = target.randn(2, 50, 16, dtype=torch.float32).abs()
    layer.router.weight.data.zero_()
    assert layer(x)[1].item() == pytest.approx(1)
    layer.router.weight.data[0] = 10
    assert layer(x)[1].item() == pytest.approx(4)
    assert layer(x[:0])[1] == 0


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "groups": 2, "top_groups": 1, "selection_bias": True}])
def test_the_module_learns(target, options):
    layer = kernels.MoE(32, 32, 4, 2, device=target.device, **options)
    optimizer = torch.optim.Adam(layer.parameters(), 0.02)
    x = target.randn(4, 32, 32, dtype=torch.float32)
    errors = []
    for _ in range(40):
        with torch.autocast(target.device, torch.bfloat16):
            out, balance = layer(x)
        errors.append((out - x.flip(2)).square().mean())
        optimizer.zero_grad()
        (errors[-1] + 0.01 * balance).backward()
        optimizer.step()
    target.assert_ran("moe", best="hopper")
    assert out.dtype == torch.bfloat16
    assert layer.router.weight.grad.any()
    assert errors[-1] < errors[0] / 4


def test_the_selection_bias_keeps_its_precision_when_the_module_is_cast():
    layer = kernels.MoE(8, 8, 4, 2, selection_bias=True, device="meta").half().to_empty(device="cpu")
    bias = torch.tensor([3.001, 3.002, 3.003, 3.004])
    layer.selection_bias.copy_(bias)
    layer.bfloat16()
    assert layer.down.dtype == torch.bfloat16
    assert torch.equal(layer.state_dict()["selection_bias"], bias)
