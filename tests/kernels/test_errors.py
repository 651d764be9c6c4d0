"""Bad input raises an error that names the argument."""

import re

import pytest
import torch
from flexor import kernels
from flexor.kernels import ExpertForm, Quantized, attention, packed_attention, route

X = torch.ones(6, 16)
LOGITS = torch.ones(6, 4)
GATE_UP = torch.ones(4, 16, 16)
DOWN = torch.ones(4, 16, 8)
ROUTING = route(LOGITS, 2)
FP8 = kernels.quantize(torch.ones(6, 128))
Q = torch.ones(2, 5, 4, 8)
MASK = torch.ones(2, 5, dtype=torch.bool)
BOUNDS = torch.tensor([0, 5])
BYTES = torch.ones(12, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("logits", lambda: route(LOGITS.long(), 2)),
        ("logits", lambda: route(LOGITS[0], 2)),
        ("logits", lambda: route([[1.0]], 1)),
        ("logits", lambda: route(LOGITS[:, :0], 1)),
        ("top_k", lambda: route(LOGITS, 5)),
        ("top_k", lambda: route(LOGITS, 0)),
        ("top_k", lambda: route(LOGITS, 2.0)),
        ("top_k", lambda: route(LOGITS, 3, groups=2, top_groups=1)),
        ("score", lambda: route(LOGITS, 2, score="tanh")),
        ("scale", lambda: route(LOGITS, 2, scale=float("nan"))),
        ("groups", lambda: route(LOGITS, 1, groups=3, top_groups=1)),
        ("top_groups", lambda: route(LOGITS, 1, groups=2)),
        ("top_groups", lambda: route(LOGITS, 1, groups=2, top_groups=3)),
        ("bias", lambda: route(LOGITS, 2, bias=torch.ones(3))),
        ("bias", lambda: route(LOGITS, 2, bias=torch.ones(4, device="meta"))),
        ("local_experts", lambda: route(LOGITS, 2, local_experts=range(2, 5))),
        ("local_experts", lambda: route(LOGITS, 2, local_experts=range(0, 4, 2))),
        ("local_experts", lambda: route(LOGITS, 2, local_experts=(0, 2))),
        ("align", lambda: route(LOGITS, 2, align=0)),
        ("experts", lambda: kernels.sort_slots(LOGITS, LOGITS, 4)),
        ("x", lambda: kernels.permute(X[:5], ROUTING)),
        ("routing", lambda: kernels.permute(X, ROUTING.index_map)),
        ("routing.index_map", lambda: kernels.permute(X.to("meta"), ROUTING)),
        ("routing.index_map", lambda: kernels.permute(X, ROUTING._replace(index_map=ROUTING.index_map.long()))),
        ("x", lambda: kernels.swiglu(X[:, :15])),
        ("x", lambda: kernels.finalize(X, ROUTING)),
        ("routing.weights", lambda: kernels.finalize(X, ROUTING._replace(weights=LOGITS))),
        ("x", lambda: kernels.quantize(X)),
        ("x", lambda: kernels.dequantize(FP8.data)),
        ("dtype", lambda: kernels.dequantize(FP8, torch.int8)),
        ("x.scales", lambda: kernels.dequantize(Quantized(FP8.data, FP8.scales.T))),
        ("x.data", lambda: kernels.swiglu_fp8(FP8)),
        ("x.data", lambda: kernels.finalize_fp8(FP8, ROUTING)),
        ("target", lambda: kernels.convert_scales(BYTES, 3, 4, "linear", "r16c4")),
        ("source", lambda: kernels.convert_scales(BYTES, 3, 4, [8, 4], "linear")),
        ("scales", lambda: kernels.convert_scales(BYTES, 3, 4, "r8c4", "linear")),
        ("rows", lambda: kernels.convert_scales(BYTES, -3, 4, "linear", "r8c4")),
        ("router_logits", lambda: kernels.moe(X, LOGITS[:, :3], GATE_UP, DOWN, 2)),
        ("gate_up", lambda: kernels.moe(X, LOGITS, GATE_UP[:, :8], DOWN, 2)),
        ("gate_up", lambda: kernels.moe(X, LOGITS, GATE_UP.half(), DOWN, 2)),
        ("down", lambda: kernels.moe(X, LOGITS, GATE_UP, DOWN.mT, 2)),
        ("routing", lambda: kernels.apply_experts(X, route(LOGITS, 2, align=1), GATE_UP, DOWN)),
        ("recompute", lambda: kernels.moe(X, LOGITS, GATE_UP, DOWN, 2, recompute="yes")),
        ("recompute", lambda: kernels.moe(X, LOGITS, GATE_UP, DOWN, 2, recompute=float("nan"))),
        ("recompute", lambda: kernels.MoE(8, 8, 4, 2, recompute=14)),
        ("form", lambda: kernels.moe(X, LOGITS, GATE_UP, DOWN, 2, form="gelu")),
        ("form.activation", lambda: kernels.moe(X, LOGITS, GATE_UP, DOWN, 2, form=ExpertForm("relu"))),
        ("form.alpha", lambda: kernels.MoE(8, 8, 4, 2, form=ExpertForm("gelu", alpha=1.702))),
        ("form.alpha", lambda: kernels.MoE(8, 8, 4, 2, form=ExpertForm(alpha=float("nan")))),
        ("form.limit", lambda: kernels.MoE(8, 8, 4, 2, form=ExpertForm(limit=0))),
        ("form.limit", lambda: kernels.MoE(8, 8, 4, 2, form=ExpertForm(limit=True))),
        ("form.up_offset", lambda: kernels.MoE(8, 8, 4, 2, form=ExpertForm(up_offset=None))),
        ("form.transposed", lambda: kernels.MoE(8, 8, 4, 2, form=ExpertForm(transposed="no"))),
        ("down", lambda: kernels.moe(X, LOGITS, GATE_UP, DOWN, 2, form=ExpertForm(transposed=True))),
        ("gate_up_bias", lambda: kernels.moe(X, LOGITS, GATE_UP, DOWN, 2, gate_up_bias=torch.ones(16))),
        ("down_bias", lambda: kernels.moe(X, LOGITS, GATE_UP, DOWN, 2, down_bias=torch.ones(4, 8))),
        ("down_bias", lambda: kernels.moe(X, LOGITS, GATE_UP, DOWN, 2, down_bias=torch.ones(4, 16, device="meta"))),
        ("precision", lambda: kernels.moe(X, LOGITS, GATE_UP, DOWN, 2, precision="fp4")),
        ("precision", lambda: kernels.MoE(8, 8, 4, 2, precision=torch.float8_e4m3fn)),
        ("x", lambda: kernels.MoE(8, 8, 4, 2)(X)),
        ("x", lambda: kernels.MoE(16, 8, 4, 2)(X.half())),
        ("scale", lambda: kernels.MoE(8, 8, 4, 2, scale=None)),
        ("top_k", lambda: kernels.MoE(8, 8, 4, 5)),
        ("q", lambda: attention(Q[0], Q, Q)),
        ("k", lambda: attention(Q, Q.half(), Q)),
        ("k", lambda: attention(Q, Q[:, :, :3], Q[:, :, :3])),
        ("v", lambda: attention(Q, Q, Q[:, :4])),
        ("causal", lambda: attention(Q, Q, Q, MASK)),
        ("padding_mask", lambda: attention(Q, Q, Q, padding_mask=MASK.long())),
        ("padding_mask", lambda: attention(Q, Q, Q, padding_mask=MASK[:, None, None])),
        ("padding_mask", lambda: attention(Q, Q, Q, padding_mask=MASK.to("meta"))),
        ("query_padding_mask", lambda: attention(Q, Q, Q, query_padding_mask=MASK.T)),
        ("bias", lambda: attention(Q, Q, Q, bias=torch.ones(5, 4))),
        ("bias", lambda: attention(Q, Q, Q, bias=torch.ones(5, 5).bool())),
        ("dropout", lambda: attention(Q, Q, Q, dropout=1.0)),
        ("scale", lambda: attention(Q, Q, Q, scale=float("nan"))),
        ("v", lambda: attention(Q, Q, Q[..., :0])),
        ("window", lambda: attention(Q, Q, Q, window=2)),
        ("window", lambda: attention(Q, Q, Q, True, window=0)),
        ("window", lambda: packed_attention(Q[0], Q[0], Q[0], BOUNDS, True, window=(2, 0))),
        ("sinks", lambda: attention(Q, Q, Q, sinks=torch.ones(1))),
        ("sinks", lambda: packed_attention(Q[0], Q[0], Q[0], BOUNDS, sinks=Q[0, 0, :, 0].to("meta"))),
        ("return_lse", lambda: attention(Q, Q, Q, return_lse=1)),
        ("cu_seqlens", lambda: packed_attention(Q[0], Q[0], Q[0], BOUNDS.float())),
        ("cu_seqlens", lambda: packed_attention(Q[0], Q[0], Q[0], BOUNDS[:1])),
        ("key_cu_seqlens", lambda: packed_attention(Q[0], Q[0], Q[0], BOUNDS, key_cu_seqlens=BOUNDS[:1])),
        ("op", lambda: kernels.last_path("nothing")),
        ("name", lambda: kernels.limit_path("fast").__enter__()),
    ],
)
def test_the_error_names_the_argument(name, call):
    with pytest.raises((TypeError, ValueError), match=f"^`{re.escape(name)}` "):
        call()


@pytest.mark.parametrize(
    ("name", "tensor", "call"),
    [
        ("x", X, kernels.swiglu),
        ("x", X, lambda x: kernels.permute(x, ROUTING)),
        ("x", kernels.permute(X, ROUTING), lambda x: kernels.finalize(x, ROUTING)),
        ("q", Q[0], lambda q: packed_attention(q, Q[0], Q[0], BOUNDS)),
        ("k", Q, lambda k: attention(Q, k, Q, return_lse=True)),
    ],
)
def test_a_forward_mode_tangent_is_refused(name, tensor, call):
    with pytest.raises(NotImplementedError, match=f"`{name}` has a forward-mode tangent"):
        torch.func.jvp(call, (tensor,), (tensor,))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("lengths", [[6, 10], [10, 6], [4] * 4, [5, 3, 4]], ids=str)
@pytest.mark.parametrize("name", ["cu_seqlens", "key_cu_seqlens"])
def test_lengths_in_place_of_bounds_are_refused(name, lengths, dtype):
    """The last case leaves some rows as padding."""
    q = torch.ones(16, 2, 8)
    bounds = {"cu_seqlens": torch.arange(len(lengths)), name: torch.tensor(lengths, dtype=dtype)}
    with pytest.raises(ValueError, match=rf"^`{name}` .* lengths .*pad\(lengths.cumsum\(0\), \(1, 0\)\)"):
        packed_attention(q, q, q, **bounds)


def test_a_single_length_is_refused_with_the_same_cure():
    with pytest.raises(ValueError, match=r"^`cu_seqlens` .*lengths.cumsum"):
        packed_attention(Q[0], Q[0], Q[0], BOUNDS[1:])


def test_lengths_are_refused_in_a_compiled_graph_too():
    torch.compiler.reset()
    compiled = torch.compile(packed_attention, fullgraph=True, backend="aot_eager")
    compiled(Q[0], Q[0], Q[0], BOUNDS)
    with pytest.raises(ValueError, match=r"^`cu_seqlens` .* lengths "):
        compiled(Q[0], Q[0], Q[0], torch.tensor([2, 3]))


@pytest.mark.parametrize("bounds", [[0, 6, 10], [0, 6, 10, 0, 0], [6, 11], [6, 6, 10]], ids=str)
def test_bounds_that_leave_rows_out_are_not_taken_for_lengths(bounds):
    q = torch.ones(16, 2, 8)
    out = packed_attention(q, q, q, torch.tensor(bounds))
    assert out[:, 0, 0].nonzero().flatten().tolist() == list(range(bounds[0], max(bounds)))


@pytest.mark.parametrize(
    ("name", "tensor", "call"),
    [
        ("swiglu", X, kernels.swiglu),
        ("route", LOGITS, lambda logits: route(logits, 2).weights),
        ("finalize", kernels.permute(X, ROUTING), lambda x: kernels.finalize(x, ROUTING)),
        ("moe", X, lambda x: kernels.apply_experts(x, ROUTING, GATE_UP, DOWN)),
        ("moe", X, lambda x: kernels.apply_experts(x, ROUTING, GATE_UP, DOWN, precision="fp8")),
        ("packed_attention", Q[0], lambda q: packed_attention(q, Q[0], Q[0], BOUNDS)),
        ("attention", Q, lambda q: attention(q, Q, Q, return_lse=True)[1]),
    ],
)
def test_a_second_derivative_is_refused_with_a_cure(name, tensor, call):
    tensor = tensor.clone().requires_grad_()
    [grad] = torch.autograd.grad(call(tensor).square().sum(), tensor, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"^`{name}` has no second derivative.*create_graph.*plain PyTorch"):
        grad.sum().backward()


LAYERS = {
    "moe": lambda x, *weights, **options: kernels.moe(x, LOGITS, *weights, 2, **options),
    "apply_experts": lambda x, *weights, **options: kernels.apply_experts(x, ROUTING, *weights, **options),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("inner", [8, 16, 24], ids=["square gate_up", "square down", "neither"])
@pytest.mark.parametrize("transposed", [False, True])
def test_weights_in_the_other_layout_are_refused_with_the_form_that_takes_them(transposed, inner, layer):
    weights = [x.mT if transposed else x for x in (torch.ones(4, 2 * inner, 16), torch.ones(4, 16, inner))]
    with pytest.raises(ValueError, match=rf"form=ExpertForm\(transposed={transposed}\)"):
        LAYERS[layer](X, *weights, form=ExpertForm(transposed=not transposed))
    LAYERS[layer](X, *weights, form=ExpertForm(transposed=transposed))


@pytest.mark.parametrize("layer", LAYERS)
def test_weights_that_fit_neither_layout_get_no_such_advice(layer):
    with pytest.raises(ValueError, match=r"and must have \[\w+, [^]]+\]$"):
        LAYERS[layer](X, torch.ones(4, 16, 24), torch.ones(4, 8, 16))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_float32_weights_without_autocast_are_refused_with_both_cures(dtype, layer):
    cures = rf'autocast is off.*torch.autocast\("cpu", {dtype}\).*convert'
    with pytest.raises(TypeError, match=f"^`down` has dtype torch.float32 and `x` {dtype}.*{cures}"):
        LAYERS[layer](X.to(dtype), GATE_UP, DOWN)
    with torch.autocast("cpu", dtype):
        LAYERS[layer](X.to(dtype), GATE_UP, DOWN)


def test_a_float32_module_without_autocast_is_refused_with_both_cures():
    with pytest.raises(TypeError, match=r'autocast is off.*torch.autocast\("cpu", torch.bfloat16\).*convert'):
        kernels.MoE(16, 8, 4, 2)(X.bfloat16())


@pytest.mark.parametrize("layer", [kernels.MoE(16, 8, 4, 2), lambda x: LAYERS["moe"](x, GATE_UP, DOWN)])
def test_autocast_is_not_advised_for_float64_which_it_leaves_alone(layer):
    with pytest.raises(TypeError, match="convert") as error:
        layer(X.double())
    assert "autocast" not in str(error.value)
