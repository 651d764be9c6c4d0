"""A whole training step of a few layers of each kind of model, with transformers' own kernels and with ours.

Weights are in bf16, each layer is compiled, and the step includes a fused AdamW. Without our kernels, the experts are
"grouped_mm". All contenders share one model, and take turns.
"""

import argparse
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from flexor import kernels
from timing import describe_machine, sustained_seconds

LENGTH = 8192
BATCH = 2
VOCABULARY = 16384  # It shrinks with the layers, or the head would take most of a step.


class Family(NamedTuple):
    #: What differs from the configuration's defaults.
    sizes: dict[str, Any]
    #: transformers' attention implementations to compare with.
    peers: tuple[str, ...]
    has_experts: bool = True


FAMILIES = {
    # The widths of Qwen3-30B-A3B, GPT-OSS-20B, Gemma 3 12B and DeepSeek-V3, which has 32 of its 256 experts here.
    "qwen3_moe": Family({"num_hidden_layers": 2, "head_dim": 128, "norm_topk_prob": True}, ("sdpa",)),
    "gpt_oss": Family({"num_hidden_layers": 2, "num_local_experts": 32}, ("flex_attention",)),
    "gemma3_text": Family(
        {
            "num_hidden_layers": 6,
            "hidden_size": 3840,
            "intermediate_size": 15360,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "sliding_window": 1024,
        },
        ("sdpa", "flex_attention"),
        has_experts=False,
    ),
    "deepseek_v3": Family({"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 32}, ("sdpa",)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=["qwen3_moe", "deepseek_v3"])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU of 80 GB")
    print(f"{describe_machine()}, transformers {transformers.__version__}; {BATCH} x {LENGTH} tokens a step")
    for name in options.families:
        torch.compiler.reset()
        measure(name, *build(name))


def build(name: str) -> tuple[Any, torch.Tensor]:
    """The model and a batch."""
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 32  # each contender and kind of layer has a graph
    kernels.register_with_transformers()
    common = {"vocab_size": VOCABULARY, "pad_token_id": 0, "use_cache": False}
    config = transformers.AutoConfig.for_model(name, **FAMILIES[name].sizes, **common)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(1, VOCABULARY, (BATCH, LENGTH))
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    return model, tokens


def contenders(name: str) -> dict[str, tuple[str, str]]:
    """The implementations of attention and of the experts."""
    family = FAMILIES[name]
    ours = {"our kernels": ("flexor", "flexor")}
    if family.has_experts:
        ours["our kernels, FP8 experts"] = "flexor", "flexor_fp8"
    return {peer: (peer, "grouped_mm") for peer in family.peers} | ours


def both_passes(model: Any, tokens: torch.Tensor, attention: str, experts: str) -> torch.Tensor:
    model.config._attn_implementation = attention
    model.config._experts_implementation = experts
    model.zero_grad()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss.detach()


def measure(name: str, model: Any, tokens: torch.Tensor) -> None:
    # With a rate of zero the optimizer does all its work, and the router's load stays the same.
    optimizer = torch.optim.AdamW(model.parameters(), 0.0, fused=True)

    def step(*implementations: str) -> torch.Tensor:
        loss = both_passes(model, tokens, *implementations)
        optimizer.step()
        return loss

    steps = {label: partial(step, *implementations) for label, implementations in contenders(name).items()}
    losses = {label: run().item() for label, run in steps.items()}
    seconds = sustained_seconds(steps, rounds=3)
    best = min(seconds[peer] for peer in FAMILIES[name].peers)
    print(f"\n{name:26}{'loss':>9}{'ms':>8}{'speed-up':>10}   attention's path: {kernels.last_path('attention').name}")
    for label in steps:
        print(f"{label:26}{losses[label]:9.4f}{seconds[label] * 1e3:8.1f}{best / seconds[label]:9.2f}x", flush=True)


if __name__ == "__main__":
    main()
