"""A whole training step of a few layers of each kind of model, with transformers' own kernels and with ours.

Weights are in bf16, each layer is compiled, and the step includes a fused AdamW. Without our kernels, the experts are
"grouped_mm". All contenders share one model, and take turns. Progress goes to stderr: each contender's first step,
and every 15 s where each thread is. A stack that stays in `measure`, `synchronize` or `launch` is waiting for the
device. Other stacks in Inductor or Triton are compiling.
"""

import argparse
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from flexor import kernels
from timing import describe_machine, sustained_seconds
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import BlockMask
from transformers.masking_utils import flex_attention_mask

LENGTH = 8192
BATCH = 2
VOCABULARY = 16384  # It shrinks with the layers, or the head would take most of a step.
REPORT_SECONDS = 15.0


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
    sys.stdout.flush()
    for name in options.families:
        torch.compiler.reset()
        with progress(f"{name}: building"):
            model, tokens = build(name)
        measure(name, model, tokens)
        del model, tokens


def build(name: str) -> tuple[Any, torch.Tensor]:
    """The model and a batch."""
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 32  # each contender and kind of layer has a graph
    kernels.register_with_transformers()
    reuse_block_masks()
    common = {"vocab_size": VOCABULARY, "pad_token_id": 0, "use_cache": False}
    config = transformers.AutoConfig.for_model(name, **FAMILIES[name].sizes, **common)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(1, VOCABULARY, (BATCH, LENGTH))
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    return model, tokens


def reuse_block_masks() -> None:
    """Builds FlexAttention's mask once for each window, since every step has the same.

    transformers would build it at each step, by compiled sorting kernels that are larger than all of the layers' own.
    """
    masks: dict[int | None, BlockMask] = {}

    def block_mask(*, local_size: int | None = None, **rest: Any) -> BlockMask:
        if local_size not in masks:
            with torch.compiler.set_stance("force_eager"):
                masks[local_size] = flex_attention_mask(**rest)
        return masks[local_size]

    transformers.AttentionMaskInterface.register("flex_attention", block_mask)


def contenders(name: str) -> dict[str, tuple[str, str]]:
    """The implementations of attention and of the experts. Ours come first, so that a slow peer cannot hide them."""
    family = FAMILIES[name]
    ours = {"our kernels": ("flexor", "flexor")}
    if family.has_experts:
        ours["our kernels, FP8 experts"] = "flexor", "flexor_fp8"
    return ours | {peer: (peer, "grouped_mm") for peer in family.peers}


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
    losses = {}
    for label, run in steps.items():
        with progress(f"{name}, {label}: first step"):
            losses[label] = run().item()
    with progress(f"{name}: timing"):
        seconds = sustained_seconds(steps, rounds=3)
    best = min(seconds[peer] for peer in FAMILIES[name].peers)
    print(f"\n{name:26}{'loss':>9}{'ms':>8}{'speed-up':>10}   attention's path: {kernels.last_path('attention').name}")
    for label in steps:
        print(f"{label:26}{losses[label]:9.4f}{seconds[label] * 1e3:8.1f}{best / seconds[label]:9.2f}x", flush=True)


@contextlib.contextmanager
def progress(phase: str) -> Iterator[None]:
    """Reports the phase's start and end and, while it lasts, where each thread is: in a compiler, or on the device."""
    start = time.monotonic()
    graphs = counters["stats"]["unique_graphs"]
    ended = threading.Event()

    def report(text: str) -> None:
        print(f"{phase}, {time.monotonic() - start:.0f} s: {text}", file=sys.stderr, flush=True)

    def watch() -> None:
        while not ended.wait(REPORT_SECONDS):
            for thread, frame in sys._current_frames().items():
                if thread != threading.get_ident():
                    calls = reversed(traceback.extract_stack(frame, limit=6))
                    report(" < ".join(f"{Path(call.filename).name}:{call.lineno} {call.name}" for call in calls))

    report("started")
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
        torch.cuda.synchronize()
    finally:
        ended.set()
    report(f"done, with {counters['stats']['unique_graphs'] - graphs} new graphs")


if __name__ == "__main__":
    main()
