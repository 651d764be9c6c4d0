"""Experts other than plain SwiGLU."""

import pytest
import torch
from flexor import kernels
from flexor.kernels import ExpertForm

from . import reference
from .conftest import Target
from .reference import assert_matches
from .test_layer import ROUNDINGS
from .test_pytorch import Calls, assert_same, opcheck_calls

BIASES = ("gate_up_bias", "down_bias")
# The limits are low, so that many values are clamped.
FORMS = {
    "gpt-oss": (ExpertForm(alpha=1.702, limit=1.0, up_offset=1.0, interleaved=True, transposed=True), BIASES),
    "clamped": (ExpertForm(limit=0.75), ()),
    "geglu": (ExpertForm("gelu", interleaved=True), ()),
    "geglu by tanh": (ExpertForm("gelu_tanh"), ()),
    "transposed": (ExpertForm(transposed=True), ("gate_up_bias",)),
    "gate and up bias": (ExpertForm(), ("gate_up_bias",)),
    "down bias": (ExpertForm(), ("down_bias",)),
}


def form_inputs(target, name, tokens, hidden, inner, experts, dtype=torch.bfloat16):
    """Under a limit, preactivations are multiples of 1/16 and so exact. Rounding would carry some across the limit."""
    form, biases = FORMS[name]

    def draw(*shape, scale=1.0, step=None):
        values = torch.randn(shape, device=target.device) * scale
        values = (values / step).round() * step if step and form.limit else values
        return (values.mT.contiguous() if form.transposed and len(shape) == 3 else values).to(dtype).requires_grad_()

    inputs = {
        "x": draw(tokens, hidden, step=1),
        "router_logits": draw(tokens, experts),
        "gate_up": draw(experts, 2 * inner, hidden, scale=hidden**-0.5, step=1 / 16),
        "down": draw(experts, hidden, inner, scale=inner**-0.5),
        "gate_up_bias": draw(experts, 2 * inner, scale=0.5, step=1 / 16),
        "down_bias": draw(experts, hidden, scale=0.5),
    }
    return {key: tensor for key, tensor in inputs.items() if key in biases or key not in BIASES}


def run(name, inputs, top_k=2, **options):
    return kernels.moe(**inputs, top_k=top_k, form=FORMS[name][0], **options)


def with_gradients(out, inputs, grad=None):
    return [out, *torch.autograd.grad(out, list(inputs.values()), out.detach() if grad is None else grad)]


def check_against_float64(name, inputs, out, top_k=2):
    experts = kernels.route(inputs["router_logits"], top_k).experts
    doubles = dict(zip(inputs, reference.doubles(*inputs.values()), strict=True))
    tensors = dict(doubles)
    weights = reference.chosen_weights(tensors.pop("router_logits"), experts)
    exact = reference.general_layer(**tensors, weights=weights, experts=experts, **FORMS[name][0]._asdict())
    grad = torch.randn_like(out)
    pairs = zip(with_gradients(out, inputs, grad), with_gradients(exact, doubles, grad.double()), strict=True)
    for actual, wanted in pairs:
        assert actual.dtype == out.dtype
        assert_matches(actual, wanted, ROUNDINGS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "shape", [(257, 72, 40, 5, 3), (33, 50, 21, 7, 2), (16, 8, 8, 30, 3), (0, 64, 64, 4, 2)], ids=str
)
@pytest.mark.parametrize("name", FORMS)
def test_results_and_gradients_match_float64(target, name, shape, dtype):
    *sizes, top_k = shape
    inputs = form_inputs(target, name, *sizes, dtype)
    check_against_float64(name, inputs, run(name, inputs, top_k), top_k)
    if dtype != torch.float32:
        target.assert_ran("moe", "moe_backward", best="hopper")


@pytest.mark.parametrize(("hidden", "inner"), [(2880, 16), (16, 2880)])
def test_a_width_of_2880_matches_float64(target, hidden, inner):
    inputs = form_inputs(target, "gpt-oss", 40, hidden, inner, 3)
    check_against_float64("gpt-oss", inputs, run("gpt-oss", inputs))
    target.assert_ran("moe", "moe_backward", best="hopper")


@pytest.mark.parametrize("name", ["gpt-oss", "geglu", "transposed"])
def test_many_ragged_tiles_match_float64(gpu: Target, name: str) -> None:
    inputs = form_inputs(gpu, name, 3000, 584, 840, 5)
    check_against_float64(name, inputs, run(name, inputs))
    gpu.assert_ran("moe", "moe_backward", best="hopper")


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "shape"), [("gpt-oss", (8192, 2880, 2880, 32, 4)), ("geglu by tanh", (8192, 2816, 704, 128, 8))], ids=str
)
def test_model_shapes_match_float64(gpu, name, shape):
    *sizes, top_k = shape
    inputs = form_inputs(gpu, name, *sizes)
    check_against_float64(name, inputs, run(name, inputs, top_k), top_k)
    gpu.assert_ran("moe", "moe_backward", best="hopper")


def test_ranks_with_some_experts_each_add_up_to_the_layer(target):
    """Each adds the bias of its own experts only."""
    inputs = form_inputs(target, "gpt-oss", 150, 64, 32, 8)
    out = 0
    for local in (range(3), range(3, 8)):
        routing = kernels.route(inputs["router_logits"], 3, local_experts=local, align=128)
        own = {key: inputs[key][local.start : local.stop] for key in ("gate_up", "down", *BIASES)}
        out += kernels.apply_experts(inputs["x"], routing, **own, form=FORMS["gpt-oss"][0])
    check_against_float64("gpt-oss", inputs, out, 3)


def test_a_dropped_slot_counts_for_nothing_whatever_its_weight(target):
    inputs = form_inputs(target, "gpt-oss", 50, 16, 8, 4)
    routing = kernels.route(inputs.pop("router_logits"), 2)
    dropped = torch.rand(50, 2, device=target.device) < 0.5
    results = []
    for fill in (0, torch.nan):
        weights = routing.weights.detach().where(~dropped, fill).requires_grad_()
        partial = kernels.sort_slots(weights, routing.experts.where(~dropped, -1), 4)
        out = kernels.apply_experts(routing=partial, **inputs, form=FORMS["gpt-oss"][0])
        results.append(with_gradients(out, {**inputs, "weights": weights}))
    assert_same(*results)
    assert not results[0][-1][dropped].any()


def test_a_nan_token_spoils_only_its_own_result(target):
    inputs = form_inputs(target, "gpt-oss", 200, 64, 32, 6)
    inputs["x"].data[0] = torch.nan
    assert run("gpt-oss", inputs).isnan().any(1).nonzero().tolist() == [[0]]


@pytest.mark.filterwarnings("ignore:.*slower than 16 bits")
@pytest.mark.parametrize("precision", [None, "fp8"])
@pytest.mark.parametrize("fill", [torch.nan, torch.inf])
@pytest.mark.parametrize("unused", [0, 3])
def test_what_an_unused_expert_holds_has_no_effect(
    target: Target, unused: int, fill: float, precision: str | None
) -> None:
    inputs = form_inputs(target, "gpt-oss", 50, 16, 8, 4)
    inputs["router_logits"].data[:, unused] = -100
    expected = with_gradients(run("gpt-oss", inputs, precision=precision), inputs)
    for key in ("gate_up", "down", *BIASES):
        inputs[key].data[unused] = fill
    assert_same(with_gradients(run("gpt-oss", inputs, precision=precision), inputs), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("fill", [torch.nan, -torch.inf, 1e6])  # the last is infinite in fp16
def test_a_bad_down_bias_spoils_only_its_own_experts_tokens(target: Target, fill: float, compiled: bool) -> None:
    torch.compiler.reset()
    layer = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    inputs = form_inputs(target, "down bias", 50, 16, 8, 4, torch.float16)
    inputs["down_bias"] = inputs["down_bias"].detach().float().requires_grad_()
    others = (kernels.route(inputs["router_logits"], 2).experts != 1).all(1)
    grad = target.randn(50, 16, dtype=torch.float16)
    expected = with_gradients(layer("down bias", inputs), inputs, grad)
    inputs["down_bias"].data[1, 5] = fill
    actual = with_gradients(layer("down bias", inputs), inputs, grad)
    assert torch.equal(actual[0].isfinite().all(1), others)
    for found, wanted in zip(actual[:3], expected[:3], strict=True):  # the result, and of `x` and the logits
        assert torch.equal(found[others], wanted[others])
    assert torch.equal(actual[-1][[0, 2, 3]], expected[-1][[0, 2, 3]])


def test_gradients_repeat_to_the_bit_and_frozen_inputs_change_nothing(target):
    inputs = form_inputs(target, "gpt-oss", 300, 64, 32, 4)
    torch.use_deterministic_algorithms(False)
    out, *expected = with_gradients(run("gpt-oss", inputs), inputs)
    for live, wanted in zip(inputs.values(), expected, strict=True):
        frozen = {key: tensor if tensor is live else tensor.detach() for key, tensor in inputs.items()}
        assert torch.equal(torch.autograd.grad(run("gpt-oss", frozen), live, out.detach())[0], wanted)


@pytest.mark.parametrize("recompute", [0.01, 0.5, True])
@pytest.mark.parametrize("shape", [(400, 72, 40, 3), (0, 64, 64, 4)], ids=str)
def test_recomputing_matches_float64(target, shape, recompute):
    inputs = form_inputs(target, "gpt-oss", *shape)
    check_against_float64("gpt-oss", inputs, run("gpt-oss", inputs, recompute=recompute))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("recompute", "preactivations"), [(False, 1), (0.25, 0.75), (True, 0)])
def test_little_but_the_preactivation_is_kept_besides_the_inputs(target, recompute, preactivations, compiled):
    torch.compiler.reset()
    inputs = form_inputs(target, "gpt-oss", 4096, 16, 128, 4)
    layer = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        layer("gpt-oss", inputs, recompute=recompute)
    for tensor in inputs.values():
        kept.pop(tensor.data_ptr(), None)
    extra = sum(tensor.untyped_storage().nbytes() for tensor in kept.values())
    assert preactivations <= extra / (4096 * 2 * 256 * 2) < preactivations + 0.15


@pytest.mark.parametrize("name", ["geglu", "down bias"])
def test_a_second_derivative_is_refused_also_with_frozen_experts(target, name):
    """As in a gradient penalty, which would otherwise count as a constant."""
    inputs = {key: tensor.detach() for key, tensor in form_inputs(target, name, 20, 16, 8, 4).items()}
    x = inputs["x"].requires_grad_()
    (gradient,) = torch.autograd.grad(run(name, inputs).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="has no second derivative"):
        (gradient.square().sum() + x.sum()).backward()


@pytest.mark.parametrize("moving", ["x", "router_logits", "gate_up", "down"])
@pytest.mark.parametrize("name", ["geglu", "down bias"])
def test_a_forward_mode_derivative_is_refused(name: str, moving: str) -> None:
    """PyTorch takes a custom op's tangent for zero."""
    inputs = {key: tensor.detach() for key, tensor in form_inputs(Target("cpu", "torch"), name, 20, 16, 8, 4).items()}
    with pytest.raises(NotImplementedError, match=r"has a forward-mode tangent.*: use reverse mode"):
        torch.func.jvp(lambda tensor: run(name, inputs | {moving: tensor}), (inputs[moving],), (inputs[moving],))


@pytest.mark.filterwarnings("ignore:.*slower than 16 bits")
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_the_ops_pass_opcheck(target, precision):
    inputs = form_inputs(target, "gpt-oss", 20, 24, 16, 4)
    with Calls() as calls:
        with_gradients(run("gpt-oss", inputs, precision=precision), inputs)
    calls.arguments = {op: values for op, values in calls.arguments.items() if "::experts" in op.name()}
    assert len(calls.arguments) == 2
    opcheck_calls(calls, {"experts", "experts_fp8"})


def test_one_compiled_graph_serves_any_number_of_tokens(target):
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="inductor" if target.path == "hopper" else "aot_eager")
    for tokens in (20, 33, 47):  # the second size makes it dynamic
        inputs = form_inputs(target, "gpt-oss", tokens, 64, 16, 4)
        with torch.compiler.set_stance("fail_on_recompile" if tokens == 47 else "default"):
            out = compiled("gpt-oss", inputs, recompute=0.4)
        check_against_float64("gpt-oss", inputs, out)


def test_one_compiled_function_serves_forms_that_differ_in_their_numbers(target: Target) -> None:
    """From the second on, torch.compile takes them for variables."""
    torch.compiler.reset()
    inputs = form_inputs(target, "clamped", 20, 16, 8, 4)
    compiled = torch.compile(kernels.moe, fullgraph=True, backend="aot_eager")
    for limit in (0.5, 0.75, 1.0):
        form = ExpertForm(alpha=2 * limit, limit=limit)
        assert_same(*(with_gradients(layer(**inputs, top_k=2, form=form), inputs) for layer in (compiled, kernels.moe)))


@pytest.mark.graph
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_a_cuda_graph_follows_new_routes(hopper, precision):
    """Capture also fails on any wait for the device."""
    torch.use_deterministic_algorithms(False)  # which gives PyTorch's scatter other kernels
    inputs, fresh = (form_inputs(hopper, "gpt-oss", 300, 256, 64, 4) for _ in range(2))
    expected = with_gradients(run("gpt-oss", fresh, precision=precision), fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = with_gradients(run("gpt-oss", inputs, precision=precision), inputs)
    for key, tensor in inputs.items():
        tensor.data.copy_(fresh[key])
    graph.replay()
    assert_same(results, expected)


def test_the_module_is_the_function_of_its_parameters_under_autocast(target):
    form = FORMS["gpt-oss"][0]
    layer = kernels.MoE(24, 16, 4, 2, form=form, expert_bias=True, device=target.device)
    own = dict(layer.named_parameters(recurse=False))
    shapes = {"gate_up": (4, 24, 32), "down": (4, 16, 24), "gate_up_bias": (4, 32), "down_bias": (4, 24)}
    assert {key: tensor.shape for key, tensor in own.items()} == shapes
    for key, inputs in zip(own, (24, 16, 24, 16), strict=True):
        assert 0.8 < own[key].abs().max() * inputs**0.5 <= 1
    x = target.randn(30, 24, dtype=torch.float32)
    with torch.autocast(target.device, torch.bfloat16):
        outs = layer(x)[0], kernels.moe(x, layer.router(x), **own, top_k=2, form=form)
    assert outs[0].dtype == torch.bfloat16
    assert_same(*(with_gradients(out, own) for out in outs))


def test_a_plain_module_stores_no_biases():
    assert list(kernels.MoE(8, 8, 4, 2).state_dict()) == ["gate_up", "down", "router.weight"]
