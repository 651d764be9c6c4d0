"""`swap_in` on the families of models whose layers are not Llama's or Mixtral's."""

import copy
import functools
import importlib
import types

import pytest
import torch
import transformers
from flexor import kernels
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.integrations.moe import use_experts_implementation

from .conftest import Target
from .reference import assert_matches, doubles
from .test_layer import ROUNDINGS
from .test_swap import ALTERNATING, BOTH, LATENT, assert_same, build

STEPS = 20
SMALL = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 16, "pad_token_id": 0}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
# Each has the head size of the real model.
FAMILIES = {
    "gpt_oss": {"head_dim": 64, **ALTERNATING},
    "gemma3_text": {"head_dim": 256, **ALTERNATING},
    "gemma4_text": {
        "head_dim": 256,
        "enable_moe_block": True,
        "num_experts": 4,
        "hidden_size_per_layer_input": 0,
        **ALTERNATING,
    },
    "deepseek_v3": {
        "num_key_value_heads": 2,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        **LATENT,
    },
    "qwen3_5_moe_text": {
        "head_dim": 256,
        "num_experts": 4,
        "shared_expert_intermediate_size": 16,
        "layer_types": ["linear_attention", "full_attention"],
        **LINEAR,
    },
}
#: The layers whose attention is taken, and those whose experts are.
TAKEN = {
    "gpt_oss": ([0, 1], [0, 1]),
    "gemma3_text": ([0, 1], []),
    "gemma4_text": ([0, 1], [0, 1]),
    "deepseek_v3": ([0, 1], [1]),
    "qwen3_5_moe_text": ([1], [0, 1]),
}
EXPERTS = [
    ("gpt_oss", "GptOssExperts", "silu"),
    ("deepseek_v3", "DeepseekV3Experts", "silu"),
    ("deepseek_v4", "DeepseekV4Experts", "silu"),
    ("glm5_next", "Glm5NextTextExperts", "silu"),
    ("hy_v4", "HYV4Experts", "silu"),
    ("minimax_m3_vl", "MiniMaxM3VLExperts", "silu"),
    ("qwen3_5_moe", "Qwen3_5MoeExperts", "silu"),
    ("gemma4", "Gemma4TextExperts", "gelu_pytorch_tanh"),
    ("mixtral", "MixtralExperts", "gelu"),
    ("mixtral", "MixtralExperts", "gelu_new"),
]


def small_model(family, top_k=2):
    chosen = {"top_k_experts" if family == "gemma4_text" else "num_experts_per_tok": top_k}
    model = build(family, {"experts_implementation": "eager"}, **SMALL | FAMILIES[family] | chosen)
    if family == "gemma4_text":  # Its scores are not scaled. From norms of 1, even "eager" and "sdpa" soon part.
        for layer in model.model.layers:
            torch.nn.init.constant_(layer.self_attn.q_norm.weight, layer.self_attn.head_dim**-0.5)
    return model


def experts_of(family, kind, activation="silu"):
    counts = dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4)
    sizes = {"hidden_size": 40, "intermediate_size": 24, "moe_intermediate_size": 24}
    gates = {"hidden_act": activation, "hidden_activation": activation, "swiglu_limit": 3.0, "swiglu_alpha": 1.5}
    config = types.SimpleNamespace(**counts, **sizes, **gates, _experts_implementation="eager")
    experts = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), kind)(config)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.8)  # which takes a tenth of the preactivations past GPT-OSS's limit
    return experts


def swap(experts):
    kernels.register_with_transformers()
    experts.config._experts_implementation = "flexor"


def loss_curve(model, batches, autocast):
    """The embedding and the head are frozen, or they could learn the data without the layers under test."""
    model.get_input_embeddings().requires_grad_(False)
    model.lm_head.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    mask = (torch.arange(32) < torch.tensor([32, 25])[:, None]).to(batches.device)
    losses = []
    for tokens in batches:
        with torch.autocast(batches.device.type, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=tokens, attention_mask=mask.long(), labels=tokens.where(mask, -100)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("family", "kind", "activation"), EXPERTS)
def test_results_and_gradients_are_those_of_transformers_own_experts(target, family, kind, activation):
    experts = experts_of(family, kind, activation).to(target.device, torch.float64)
    x, weights = (target.randn(90, width, dtype=torch.float64).requires_grad_() for width in (40, 2))
    chosen = torch.rand(90, 4, device=target.device).topk(2).indices

    def results():
        out = experts(x, chosen, weights)
        return [out, *torch.autograd.grad(out, [x, weights, *experts.parameters()], x)]

    expected = results()
    swap(experts)
    torch.testing.assert_close(results(), expected, rtol=1e-9, atol=1e-9)
    assert kernels.last_path("moe_backward").name == "torch"
    assert kernels._transformers_experts.gates_as_described(experts)


@pytest.mark.parametrize(("family", "kind", "activation"), EXPERTS)
def test_each_familys_experts_match_float64_in_16_bits(target: Target, family: str, kind: str, activation: str) -> None:
    """Only 16 bits reach our kernels. The last expert gets no token.

    Preactivations are multiples of 1/4 and so exact. Rounding would carry some across a limit.
    """
    theirs = experts_of(family, kind, activation).to(target.device, torch.float64)
    for parameter in theirs.parameters():
        parameter.data.mul_(4).round_().div_(4)
    ours = copy.deepcopy(theirs).bfloat16()
    swap(ours)
    inputs = target.randn(90, 40).round().requires_grad_(), target.randn(90, 2).requires_grad_()
    chosen = torch.rand(90, 3, device=target.device).topk(2).indices
    grad = target.randn(90, 40)

    def results(experts: torch.nn.Module, x: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        out = experts(x, chosen, weights)
        return [out, *torch.autograd.grad(out, [x, weights, *experts.parameters()], grad.to(out.dtype))]

    actual = results(ours, *inputs)
    for found, exact in zip(actual, results(theirs, *doubles(*inputs)), strict=True):
        assert_matches(found, exact, ROUNDINGS)
    assert not any(gradient[3].any() for gradient in actual[3:])
    target.assert_ran("moe", "moe_backward", best="hopper")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_small_model_trains_to_the_same_loss_with_and_without_the_swap(target, family, any_size):
    """A GPU trains in bf16. Every token then takes every expert, since rounding would tip a router's close choices."""
    halves = target.device == "cuda"
    theirs = small_model(family, 4 if halves else 2).to(target.device)
    ours = copy.deepcopy(theirs)
    has_experts = family != "gemma3_text"
    swapped = kernels.swap_in(ours, BOTH if has_experts else ["attention"])
    assert tuple([int(name.split(".")[2]) for name in names] for names in swapped) == TAKEN[family]

    batches = (3 + (torch.randint(8, (STEPS, 2, 1)) + torch.arange(32)) % 8).to(target.device)
    expected = loss_curve(theirs, batches, halves)
    assert not kernels._paths._last
    losses = loss_curve(ours, batches, halves)
    assert losses[-1] < 0.9 * losses[0]
    assert losses == pytest.approx(expected, rel=2e-2 if halves else 1e-4)
    if has_experts:
        target.assert_ran("moe", "moe_backward", best="hopper")
    if family != "gemma4_text":  # whose last layer has heads of 512
        assert kernels.last_path("attention").name == ("hopper" if target.path == "hopper" else "torch")


@pytest.mark.filterwarnings("ignore:.*slower than 16 bits")
def test_a_small_model_trains_to_nearly_the_same_loss_in_fp8(target: Target) -> None:
    theirs = small_model("gpt_oss", 4).to(target.device)
    ours = torch.nn.ModuleList([copy.deepcopy(theirs), kernels.MoE(8, 8, 2, 1)])
    assert len(kernels.swap_in(ours, ["moe_fp8"]).experts) == 2
    assert ours[1].precision == "fp8"
    batches = (3 + (torch.randint(8, (STEPS, 2, 1)) + torch.arange(32)) % 8).to(target.device)
    expected, losses = (loss_curve(model, batches, target.device == "cuda") for model in (theirs, ours[0]))
    assert losses == pytest.approx(expected, rel=2e-2)
    path = kernels.last_path("moe_backward")
    assert path.name == "hopper" if target.path == "hopper" else "simulates the FP8" in path.reason


def test_gpt_oss_experts_compile_to_one_graph(target):
    torch.compiler.reset()
    experts = experts_of("gpt_oss", "GptOssExperts").to(target.device)
    inputs = target.randn(9, 40).float(), torch.rand(9, 4).topk(2).indices.to(target.device), target.randn(9, 2).float()

    def results(function):
        out = function(*inputs)
        return dict(enumerate([out, *torch.autograd.grad(out.square().sum(), list(experts.parameters()))]))

    expected = results(experts)
    swap(experts)
    assert_same(results(torch.compile(experts, fullgraph=True, backend="aot_eager")), expected, 1e-5)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3_text"])
def test_layers_compiled_one_by_one_share_a_graph_for_each_kind(family: str) -> None:
    torch.compiler.reset()
    depth = {"num_hidden_layers": 4, "layer_types": ALTERNATING["layer_types"] * 2, "output_router_logits": False}
    model = build(family, **SMALL | FAMILIES[family] | depth)
    kernels.swap_in(model, BOTH if family == "gpt_oss" else ["attention"])
    backend = CompileCounterWithBackend("aot_eager")
    for layer in model.model.layers:
        layer.compile(backend=backend, fullgraph=True, dynamic=False)
    for tokens in torch.randint(3, 50, (2, 2, 32)):
        model(input_ids=tokens, labels=tokens).loss.backward()
    assert backend.frame_count == 2


def test_a_changed_gating_function_is_refused():
    model = small_model("gpt_oss")
    experts = model.model.layers[1].mlp.experts
    original = type(experts)._apply_gate

    def of_another_release(self, rows):
        return original(self, rows).clamp(max=50)

    of_another_release.__module__ = original.__module__
    experts.__class__ = type("Newer", (type(experts),), {"_apply_gate": of_another_release})
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts .* its gating function does not compute"):
        kernels.swap_in(model, BOTH)
    experts.__class__ = type("Own", (type(experts),), {"_apply_gate": lambda self, rows: rows[:, ::2]})
    with pytest.raises(ValueError, match="it has a gating function of its own"):
        kernels.swap_in(model, BOTH)
    assert "flexor" not in (model.config._attn_implementation, model.config._experts_implementation)


@pytest.mark.parametrize("place", ["class", "instance"])
def test_a_patched_gating_function_is_refused_in_the_forward_pass(place, monkeypatch):
    """With `experts_implementation="flexor"`, or after `swap_in`, nothing tries it."""
    experts = experts_of("mixtral", "MixtralExperts")
    swap(experts)
    owner = type(experts) if place == "class" else experts
    original = owner._apply_gate
    monkeypatch.setattr(owner, "_apply_gate", functools.wraps(original)(lambda *given: 2 * original(*given)))
    with pytest.raises(ValueError, match="it has a gating function of its own"):
        experts(torch.randn(3, 40), torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("place", ["subclass", "class", "instance"])
def test_a_changed_activation_is_refused_in_the_forward_pass(
    place: str, compiled: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    torch.compiler.reset()
    experts = experts_of("mixtral", "MixtralExperts")
    swap(experts)
    run = torch.compile(experts, backend="eager") if compiled else experts
    kind = type(experts.act_fn)
    doubled = functools.wraps(kind.forward)(lambda _, rows: 2 * torch.nn.functional.silu(rows))
    if place == "subclass":
        experts.act_fn = type("Doubled", (kind,), {"forward": doubled})()
    elif place == "class":
        monkeypatch.setattr(kind, "forward", doubled)
    else:
        experts.act_fn.forward = types.MethodType(doubled, experts.act_fn)
    with pytest.raises(ValueError, match=r'its gating function does not compute .*: use "grouped_mm"'):
        run(torch.randn(3, 40), torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1))


@pytest.mark.parametrize("error", [NotImplementedError, ValueError])  # of a CUDA op, and of Triton
def test_a_replaced_activation_is_tried_once_and_then_compiles_to_one_graph(error: type[Exception]) -> None:
    tries = []

    def hub_kernel(_: torch.nn.Module, rows: torch.Tensor) -> torch.Tensor:
        tries.append(rows.device)
        raise error("this is no CUDA tensor")

    torch.compiler.reset()
    experts = build("mixtral", **SMALL).model.layers[0].mlp.experts
    inputs = torch.randn(3, 32), torch.zeros(3, 1, dtype=torch.long), torch.ones(3, 1)
    expected = experts(*inputs)
    experts.act_fn.forward = types.MethodType(hub_kernel, experts.act_fn)
    kernels.swap_in(experts, ["moe"])
    for run in (experts, torch.compile(experts, fullgraph=True, backend="eager")):
        assert_same({"out": run(*inputs)}, {"out": expected}, 1e-5)
    assert len(tries) == 1


def test_custom_experts_are_not_taken_from_a_forward_pass_of_their_own() -> None:
    """It may do more than the class declares. With "grouped_mm" it is already out of use."""
    plain = build("mixtral", {"experts_implementation": "eager"}, **SMALL).model.layers[0].mlp.experts

    @use_experts_implementation
    class Scaled(type(plain)):
        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return 2 * super().forward(*inputs)

    experts = Scaled(plain.config)
    with pytest.raises(ValueError, match=r'Scaled, because .* `forward` of its own.*experts_implementation="flexor"'):
        kernels.swap_in(experts, ["moe"])
    assert experts.config._experts_implementation == "eager"
    experts.config._experts_implementation = "grouped_mm"
    assert kernels.swap_in(experts, ["moe"]).experts == [""]


def test_an_activation_that_works_in_place_or_only_on_a_gpu_is_taken():
    def hub_kernel(rows):
        raise NotImplementedError("Could not run 'silu' with arguments from the 'CPU' backend")

    model = build("mixtral", **SMALL)
    first, second = (layer.mlp.experts for layer in model.model.layers)
    first.act_fn = torch.nn.SiLU(inplace=True)
    second.act_fn.forward = torch.relu
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts .* its gating function does not compute"):
        kernels.swap_in(model, ["moe"])
    second.act_fn.forward = hub_kernel
    assert len(kernels.swap_in(model, ["moe"]).experts) == 2
    assert second.act_fn.forward is hub_kernel


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_a_swapped_model_is_saved_as_a_plain_one_and_generates_the_same(family, tmp_path):
    """The prompts are padded on the left, and the cache outgrows GPT-OSS's window."""
    ours = small_model(family).eval()
    ours.config.output_router_logits = False  # transformers' auxiliary loss fails with a cache
    kernels.swap_in(ours, BOTH)
    ours.save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "flexor" not in (theirs.config._attn_implementation, theirs.config._experts_implementation)

    mask = (torch.arange(18) >= torch.tensor([0, 7])[:, None]).long()
    prompts = {"input_ids": torch.randint(3, 50, mask.shape) * mask, "attention_mask": mask}
    options = {"max_new_tokens": 5, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    for cache in ("dynamic", "static"):
        outs = (
            model.generate(**prompts, **options, use_cache=True, cache_implementation=cache) for model in (ours, theirs)
        )
        torch.testing.assert_close(*(out.logits for out in outs))
