"""A model gives the same results and gradients after ``swap_in`` as before."""

import copy

import pytest
import torch
import transformers
from flexor import kernels
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

BOTH = ["attention", "moe"]
SIZES = {"vocab_size": 50, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "use_cache": False}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.05}
ROUTER = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
FAMILIES = {
    "mixtral": {"num_local_experts": 4, **ROUTER},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, **ROUTER},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32, "norm_topk_prob": True, **ROUTER},
    "gpt_oss": {"num_local_experts": 4, **ROUTER},
}
ALTERNATING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
# Each has the head size of the real model.
ATTENTIONS = {
    "gpt_oss": {"head_dim": 64, "num_experts_per_tok": 4, **ALTERNATING},
    "gemma3_text": {"head_dim": 256, **ALTERNATING},
    "deepseek_v3": {"num_key_value_heads": 2, **LATENT},
    "qwen3_5_text": {"head_dim": 256, "layer_types": ["full_attention"] * 2},
    "qwen2_moe": {"num_experts_per_tok": 4, "use_sliding_window": True, **ALTERNATING},  # whose layers pass no window
}


def build(family, loading=None, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, **loading or {})


def twins(target, family="qwen3_moe", names=BOTH, *, halves=True, **changes):
    """In 16 bits every token takes every expert, since rounding would tip a router's close choices either way."""
    changes |= {"num_experts_per_tok": 4} if halves else {}
    theirs = build(family, {"experts_implementation": "eager"}, **changes).to(target.device)
    ours = copy.deepcopy(theirs)
    kernels.swap_in(ours, names)
    return ours, theirs


def batch(target):
    mask = (torch.arange(70) < torch.tensor([70, 41, 3])[:, None]).to(target.device)
    tokens = torch.randint(3, 50, mask.shape, device=target.device)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def results(model, inputs, autocast=None):
    with torch.autocast(inputs["input_ids"].device.type, autocast, enabled=autocast is not None):
        out = model(**inputs)
    out.loss.backward()
    real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
    found = {"loss": out.loss, "logits": out.logits[real]}
    found |= {"aux_loss": out.aux_loss} if "aux_loss" in out else {}
    return found | {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same(actual, expected, tolerance):
    assert list(actual) == list(expected)
    for name, value in expected.items():
        assert (actual[name].float() - value).norm() <= tolerance * value.float().norm(), name


def assert_kernels_ran(target):
    target.assert_ran("moe", "moe_backward", best="hopper")
    assert kernels.last_path("attention").name == ("hopper" if target.path == "hopper" else "torch")


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen2_moe", "qwen3_moe"])
def test_results_and_gradients_stay_the_same(target, family):
    names = ["attention"] if family == "llama" else BOTH
    inputs = batch(target)
    assert_same(*(results(model, inputs) for model in twins(target, family, names, halves=False)), 1e-4)
    assert [name for name in BOTH if name in kernels._paths._last] == names


@pytest.mark.parametrize("form", ["dense", "padded", "packed"])
@pytest.mark.parametrize("family", ATTENTIONS)
def test_windows_sinks_and_wide_heads_stay_the_same(target, family, form):
    ours, theirs = twins(target, family, ["attention"], halves=False, **ATTENTIONS[family])
    inputs = batch(target)
    if form != "padded":
        inputs = {"input_ids": inputs["input_ids"], "labels": inputs["input_ids"]}
    if form == "packed":
        inputs["position_ids"] = (torch.arange(70, device=target.device) % 45).expand(3, -1)
    halves = torch.float16 if target.path == "hopper" else None
    assert_same(results(ours, inputs, halves), results(theirs, inputs), 2e-2 if halves else 1e-4)
    # GPT-OSS does not look for sequences in its position ids.
    op = "packed_attention" if form == "packed" and family != "gpt_oss" else "attention"
    assert kernels.last_path(op).name == ("hopper" if target.path == "hopper" else "torch")


@pytest.mark.parametrize("family", ["gpt_oss", "gemma3_text"])
def test_no_layer_with_a_window_takes_a_mask_over_all_pairs(family, monkeypatch):
    monkeypatch.setattr(transformers.masking_utils, "sdpa_mask", None)
    model = build(family, **ATTENTIONS[family])
    kernels.swap_in(model, ["attention"])
    tokens = torch.randint(3, 50, (2, 30))
    for inputs in ({}, {"attention_mask": tokens > 9}, {"position_ids": torch.arange(30)[None] % 25}):
        assert model(tokens, **inputs).logits.isfinite().all()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_float32_parameters_train_under_autocast(target, checkpointed, any_size):
    ours, theirs = twins(target)
    if checkpointed:
        ours.gradient_checkpointing_enable()
    inputs = batch(target)
    assert_same(results(ours, inputs, torch.bfloat16), results(theirs, inputs), 5e-2)
    assert_kernels_ran(target)


def test_the_model_compiles_to_one_graph(target, any_size):
    # transformers breaks the graph itself when it collects the routers' logits.
    ours, theirs = twins(target, num_hidden_layers=1, output_router_logits=False)
    inputs = batch(target)
    torch.compiler.reset()
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_same(results(ours, inputs, torch.bfloat16), results(theirs, inputs), 5e-2)
    assert_kernels_ran(target)


@pytest.fixture
def mesh(target, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    backend = "gloo" if target.device == "cpu" else "nccl"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield DeviceMesh.from_group(torch.distributed.group.WORLD, target.device)
    torch.distributed.destroy_process_group()


def test_a_sharded_model_can_be_swapped(target, mesh, any_size):
    ours, theirs = twins(target, names=[])
    for module in (*ours.model.layers, ours):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    kernels.swap_in(ours, BOTH)
    inputs = batch(target)
    actual = {name: x.to_local() if hasattr(x, "to_local") else x for name, x in results(ours, inputs).items()}
    assert_same(actual, results(theirs, inputs), 5e-2)
    assert_kernels_ran(target)


@pytest.mark.parametrize("elsewhere", [-1, 4, 1 << 40])
@pytest.mark.parametrize("share", [0.5, 1.0])
def test_another_ranks_experts_count_for_nothing(target, elsewhere, share):
    ours, theirs = (model.model.layers[0].mlp.experts for model in twins(target, names=["moe"]))
    x = target.randn(90, 128).float()
    weights = target.randn(90, 2).float()
    chosen = torch.rand(90, 4, device=target.device).topk(2).indices
    away = torch.rand(90, 2, device=target.device) < share

    def run(experts, chosen, fill, halves):
        inputs = x.clone().requires_grad_(), weights.clone().requires_grad_()
        # The NaN is added, so that the gradient of a dropped slot's weight is the experts' own.
        scores = inputs[1].where(~away, 0) if fill is None else inputs[1] + torch.where(away, fill, 0)
        with torch.autocast(target.device, torch.bfloat16, enabled=halves):
            out = experts(inputs[0], chosen, scores)
        assert out.dtype == x.dtype
        return dict(enumerate([out, *torch.autograd.grad(out, [*inputs, *experts.parameters()], x)]))

    assert_same(run(ours, chosen.where(~away, elsewhere), torch.nan, True), run(theirs, chosen, None, False), 2e-2)
    target.assert_ran("moe", "moe_backward", best="hopper")


def test_the_layers_never_make_the_host_wait(hopper, any_size):
    torch.use_deterministic_algorithms(False)  # which gives the router's backward pass other kernels
    ours, _ = twins(hopper, output_router_logits=False)
    inputs = batch(hopper)
    inputs = {"inputs_embeds": hopper.randn(3, 70, 128).float(), "attention_mask": inputs["attention_mask"]}
    try:
        for mode in ("default", "error"):  # The first pass compiles the kernels.
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                out = ours.model(**inputs).last_hidden_state
            out.square().sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_kernels_ran(hopper)


def test_experts_can_be_chosen_when_the_model_is_made():
    kernels.register_with_transformers()
    tokens = torch.ones(1, 4, dtype=torch.long)
    loading = {"experts_implementation": "flexor"}
    build("mixtral", loading)(tokens)
    assert kernels.last_path("moe").name == "torch"
    with pytest.raises(ValueError, match='activation is ReLU, not SiLU or GELU: use "grouped_mm"'):
        build("mixtral", loading, hidden_act="relu")(tokens)


def test_a_model_on_the_meta_device_is_found_inside_another_module():
    with torch.device("meta"):
        model = build("mixtral")
    kernels.swap_in(torch.nn.Sequential(model), set(BOTH))
    assert (model.config._attn_implementation, model.config._experts_implementation) == ("flexor", "flexor")


def test_our_own_layer_needs_no_swap():
    assert kernels.swap_in(torch.nn.Sequential(kernels.MoE(8, 8, 2, 1)), ["moe"]) == ([], [])


@pytest.mark.parametrize(
    ("family", "changes", "names", "message"),
    [
        ("llama", {}, BOTH, "no layer of LlamaForCausalLM uses transformers' experts interface: leave it out"),
        ("bloom", {}, ["attention"], "no layer of BloomForCausalLM uses transformers' attention interface"),
        ("mixtral", {"hidden_act": "relu"}, BOTH, r"layers.0.mlp.experts \(MixtralExperts\), because its activation"),
        ("nemotron_h", {}, ["moe"], "it has no gate: leave it out"),
        ("deepseek_v4", {}, ["attention"], "attention sinks, and cannot use FlashAttention"),
        ("gemma2", {}, ["attention"], "soft-caps"),
        ("mixtral", {}, ["moe", "flash"], "has 'flash', and may have only"),
    ],
)
def test_a_refused_model_is_left_as_it_was(family, changes, names, message):
    with torch.device("meta"):
        model = build(family, **changes)
    with pytest.raises(ValueError, match=message):
        kernels.swap_in(model, names)
    assert "flexor" not in (model.config._attn_implementation, model.config._experts_implementation)


def test_a_plain_module_is_told_what_to_call():
    with pytest.raises(ValueError, match=r"call flexor\.kernels\.attention in the model"):
        kernels.swap_in(torch.nn.TransformerEncoderLayer(8, 2), ["attention"])
    with pytest.raises(TypeError, match="`kernels` is a str"):
        kernels.swap_in(torch.nn.Linear(1, 1), "moe")
