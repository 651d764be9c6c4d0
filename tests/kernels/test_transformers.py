"""Small models with random weights give what they give with transformers' own attention."""

from functools import partial

import pytest
import torch
import transformers
from flexor import kernels

from .conftest import Target

SIZES = {"vocab_size": 50, "hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
DECODER = {**SIZES, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.05}


def twins(target, kind, make_config):
    """On a GPU in float16, which our kernel takes."""
    kernels.register_with_transformers()
    dtype = torch.float32 if target.device == "cpu" else torch.float16
    ours, theirs = (
        kind.from_config(make_config(), attn_implementation=name, dtype=dtype) for name in ("flexor", "eager")
    )
    ours.load_state_dict(theirs.state_dict())
    return ours.to(target.device).eval(), theirs.to(target.device).eval()


def batch(target, side):
    mask = torch.arange(150) < torch.tensor([150, 90, 3])[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return torch.randint(3, 50, (3, 150), device=target.device), mask.long().to(target.device)


def assert_near(actual, expected):
    tolerance = 1e-4 if actual.dtype == torch.float32 else 1e-2
    assert (actual - expected).float().norm() <= tolerance * expected.float().norm()


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_llama_trains_on_padded_batches(target, side, any_size):
    models = twins(target, transformers.AutoModelForCausalLM, lambda: transformers.LlamaConfig(**DECODER))
    tokens, mask = batch(target, side)
    results = []
    for model in models:
        logits = model(tokens, attention_mask=mask).logits[mask.bool()]
        logits.float().logsumexp(1).sum().backward()
        results.append([logits, *(parameter.grad for parameter in model.parameters())])
    assert kernels.last_path("attention").name == ("hopper" if target.path == "hopper" else "torch")
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    "make_config",
    [
        lambda: transformers.LlamaConfig(**DECODER),
        lambda: transformers.MistralConfig(**DECODER, sliding_window=20),
        lambda: transformers.GptOssConfig(**DECODER, sliding_window=20, num_local_experts=2, num_experts_per_tok=2),
    ],
    ids=["llama", "sliding window", "sinks"],
)
def test_decoding_from_a_cache(target, make_config, padded):
    tokens, mask = batch(target, "left")
    results = []
    for model in twins(target, transformers.AutoModelForCausalLM, make_config):
        cache = None
        logits = []
        for start, end in [(0, 140), (140, 149), (149, 150)]:
            out = model(tokens[:2, start:end], attention_mask=mask[:2, :end] if padded else None, past_key_values=cache)
            cache = out.past_key_values
            logits.append(out.logits[:, -1])
        results.append(torch.stack(logits))
    assert_near(*results)


def test_a_window_generates_from_a_static_cache():
    """``generate`` then makes the masks, and the model takes them for its own input."""
    cpu = Target("cpu", "torch")
    tokens, mask = batch(cpu, "left")
    models = twins(
        cpu, transformers.AutoModelForCausalLM, lambda: transformers.MistralConfig(**DECODER, sliding_window=20)
    )
    options = {
        "max_new_tokens": 3,
        "cache_implementation": "static",
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    assert_near(*(torch.stack(model.generate(tokens, attention_mask=mask, **options).logits) for model in models))


def packed_batch(target):
    """Two rows of three and two sequences: the tokens, their position ids, and the sequences' bounds."""
    lengths = [70, 1, 79, 20, 130]
    positions = torch.cat([torch.arange(length) for length in lengths]).view(2, 150)
    bounds = torch.tensor([0, *lengths]).cumsum(0).int()
    return torch.randint(3, 50, (2, 150), device=target.device), positions.to(target.device), bounds.to(target.device)


@pytest.mark.parametrize("by", ["position_ids", "cu_seq_lens", "cu_seq_lens, compiled"])
def test_a_llama_trains_on_packed_batches(target, by):
    ours, theirs = twins(target, transformers.AutoModelForCausalLM, lambda: transformers.LlamaConfig(**DECODER))
    tokens, positions, bounds = packed_batch(target)
    # With a cache, transformers does not look for sequences in the position ids.
    given = {"use_cache": False} if by == "position_ids" else {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    if "compiled" in by:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    results = []
    for model, options in ((ours, given), (theirs, {"use_cache": False})):
        logits = model(tokens, position_ids=positions, **options).logits
        logits.float().logsumexp(2).sum().backward()
        results.append([logits, *(parameter.grad for parameter in model.parameters())])
    assert kernels.last_path("packed_attention").name == ("hopper" if target.path == "hopper" else "torch")
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected)


@pytest.mark.parametrize(
    "make_config",
    [
        lambda: transformers.Gemma3TextConfig(**DECODER, sliding_window=20, use_bidirectional_attention=True),
        lambda: transformers.DogeConfig(**DECODER),
    ],
    ids=["window both ways", "computes with the mask"],
)
def test_packed_batches_keep_a_mask_that_says_more(target, make_config):
    tokens, positions, _ = packed_batch(target)
    models = twins(target, transformers.AutoModel, make_config)
    assert_near(*(model(tokens, position_ids=positions, use_cache=False).last_hidden_state for model in models))
    assert "packed_attention" not in kernels._paths._last


def test_a_model_that_computes_with_the_mask_takes_padded_batches(target):
    models = twins(target, transformers.AutoModel, lambda: transformers.DogeConfig(**DECODER))
    tokens, mask = batch(target, "right")
    assert_near(*(model(tokens, attention_mask=mask).last_hidden_state[mask.bool()] for model in models))


def test_a_position_bias_applies_to_packed_batches():
    kernels.register_with_transformers()
    attend = transformers.AttentionInterface()["flexor"]
    module = torch.nn.Module()
    q = torch.randn(1, 2, 9, 8)
    bias = torch.randn(1, 2, 9, 9)
    out, _ = attend(module, q, q, q, None, position_bias=bias, cu_seq_lens_q=torch.tensor([0, 4, 9]))
    for part in (slice(0, 4), slice(4, 9)):
        alone, _ = attend(module, *[q[:, :, part]] * 3, None, position_bias=bias[:, :, part, part])
        assert_near(out[:, part], alone)


def test_an_encoder_attends_both_ways(target):
    models = twins(target, transformers.AutoModel, lambda: transformers.BertConfig(**SIZES, num_attention_heads=4))
    tokens, mask = batch(target, "right")
    assert_near(*(model(tokens, attention_mask=mask).last_hidden_state for model in models))


def test_what_is_not_supported_is_refused():
    kernels.register_with_transformers()
    config = transformers.Gemma2Config(**DECODER, head_dim=16)
    model = transformers.AutoModel.from_config(config, attn_implementation="flexor")
    with pytest.raises(ValueError, match="`softcap`"):
        model(torch.ones(1, 4, dtype=torch.long))


@pytest.mark.parametrize("name", ["indices", "block_indices"])
def test_sparse_attention_is_refused(name):
    kernels.register_with_transformers()
    q = torch.ones(1, 2, 4, 8)
    with pytest.raises(ValueError, match=f"`{name}`"):
        transformers.AttentionInterface()["flexor"](torch.nn.Module(), q, q, q, None, **{name: torch.zeros(1, 4, 2)})


@pytest.mark.parametrize("model_type", ["bloom", "codegen", "xglm"])
def test_a_model_that_would_ignore_the_causal_mask_is_refused(model_type):
    kernels.register_with_transformers()
    config = transformers.AutoConfig.for_model(model_type, **SIZES, num_attention_heads=4)
    model = transformers.AutoModel.from_config(config, attn_implementation="flexor")
    with pytest.raises(ValueError, match=f"{model_type} models cannot use"):
        model(torch.ones(1, 4, dtype=torch.long))


def test_values_may_be_narrower_than_keys(target):
    sizes = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 32}
    sizes |= DECODER | {"num_key_value_heads": 4}
    models = twins(target, transformers.AutoModel, lambda: transformers.DeepseekV3Config(**sizes))
    tokens, mask = batch(target, "right")
    assert_near(*(model(tokens, attention_mask=mask).last_hidden_state[mask.bool()] for model in models))


@pytest.mark.parametrize(("padded", "window"), [(False, None), (True, None), (True, 20)])
def test_a_decoder_compiles_to_one_graph(target, padded, window):
    kind = transformers.LlamaConfig if window is None else partial(transformers.MistralConfig, sliding_window=window)
    ours, theirs = twins(target, transformers.AutoModel, lambda: kind(**DECODER, use_cache=False))
    tokens, mask = batch(target, "right")
    torch.compiler.reset()
    models = torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs
    given = mask if padded else None
    assert_near(*(model(tokens, attention_mask=given).last_hidden_state[mask.bool()] for model in models))
