"""Trains a Qwen3-MoE under a strategy with bf16 and compilation, with our kernels and without, from the same weights.

It prints how far the loss curves are apart, and the time of a whole step, the optimizer's included.
Without our kernels, the experts are transformers' fastest: "grouped_mm". That also runs without compilation, which
rounds differently, to show how far rounding alone moves a curve.
"""

import argparse
import gc
import statistics
import time
from dataclasses import dataclass

import flexor
import torch
import transformers
from flexor import kernels
from torch import Tensor, nn
from torch._dynamo.utils import counters

STRATEGY = {"version": 1, "precision": "bf16", "compile": True}
# Four of Qwen3-30B-A3B's 48 layers. The vocabulary shrinks with them, or the head would take most of a step.
FULL = {"num_hidden_layers": 4, "vocab_size": 16384, "hidden_size": 2048, "moe_intermediate_size": 768}
FULL |= {"num_experts": 128, "num_experts_per_tok": 8, "num_attention_heads": 32, "num_key_value_heads": 4}
TINY = {"num_hidden_layers": 2, "vocab_size": 64, "hidden_size": 64, "moe_intermediate_size": 32}
TINY |= {"num_experts": 4, "num_experts_per_tok": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
CONTENDERS: dict[str, dict[str, object]] = {"grouped_mm": {}, "grouped_mm, not compiled": {"compile": False}}
CONTENDERS |= {"our kernels": {"kernels": ["attention", "moe"]}}
WARM_UP_STEPS = 5

Batch = dict[str, Tensor]


@dataclass
class Run:
    losses: list[float]
    step_seconds: float
    first_step_seconds: float
    peak_bytes: int
    #: All layers share one, unless something breaks it.
    graphs: int


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a model that a CPU can train, to try this script")
    parser.add_argument("--padded", action="store_true", help="sequences of 10%% to 100%% of the length")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rates", nargs="+", type=float, default=[3e-5, 3e-4], help="a table for each learning rate")
    options = parser.parse_args()
    if options.steps <= WARM_UP_STEPS:
        parser.error(f"--steps must be over {WARM_UP_STEPS}, since that many are not timed")
    device = flexor.init().device
    if device.type != "cuda" and not options.tiny:
        parser.error("this benchmark needs an NVIDIA GPU of 80 GB, or --tiny")

    sizes = TINY if options.tiny else FULL
    shape = (4, 32) if options.tiny else (4, 4096)
    batches = make_batches(options.steps, shape, sizes["vocab_size"], options.padded, device)
    machine = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{options.steps} steps of {shape[0]} x {shape[1]} {'padded' if options.padded else 'dense'} tokens; {sizes}")
    print("A distance is the largest relative difference from the first row's loss at any step.")
    for rate in options.rates:
        compare(sizes, batches, rate, device)
    for op in ("attention", "moe"):
        print("Our {} took the {} path: {}.".format(op, *kernels.last_path(op)))
    torch.distributed.destroy_process_group()


def compare(sizes: dict[str, int], batches: list[Batch], rate: float, device: torch.device) -> None:
    columns = "first loss", "last loss", "distance", "ms a step", "first, s", "peak GiB", "graphs"
    print(f"\n{f'learning rate {rate}':26}", *(f"{column:>11}" for column in columns), sep="")
    runs: list[Run] = []
    for name, changes in CONTENDERS.items():
        runs.append(run := train(make_model(sizes, device), changes, batches, rate))
        print(
            f"{name:26}{run.losses[0]:11.4f}{run.losses[-1]:11.4f}{distance(run, runs[0]):11.2%}"
            f"{run.step_seconds * 1e3:11.1f}{run.first_step_seconds:11.0f}{run.peak_bytes / 2**30:11.1f}"
            f"{run.graphs:11}",
            flush=True,
        )
    peer, _, ours = runs
    print(f"Speed-up: {peer.step_seconds / ours.step_seconds:.2f}x, at a distance of {distance(ours, peer):.2%}")


def make_model(sizes: dict[str, int], device: torch.device) -> nn.Module:
    """It first frees the last one, which compiled code and reference cycles keep alive."""
    torch.compiler.reset()
    counters.clear()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**sizes, head_dim=128, norm_topk_prob=True, use_cache=False)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")


def make_batches(
    steps: int, shape: tuple[int, int], vocabulary: int, padded: bool, device: torch.device
) -> list[Batch]:
    """Tokens with Zipf's frequencies, every second of which follows from the one before: there is much to learn."""
    generator = torch.Generator().manual_seed(0)
    rows, length = shape
    frequencies = 1 / torch.arange(1, vocabulary + 1)
    successors = torch.randperm(vocabulary, generator=generator)
    mask = torch.arange(length) < torch.linspace(length, length / 10 if padded else length, rows)[:, None]
    batches = []
    for _ in range(steps):
        drawn = torch.multinomial(frequencies, rows * length // 2, replacement=True, generator=generator)
        tokens = torch.stack([drawn, successors[drawn]], 1).view(shape)
        batch = {"input_ids": tokens, "labels": tokens.where(mask, -100)} | ({"attention_mask": mask} if padded else {})
        batches.append({name: tensor.to(device) for name, tensor in batch.items()})
    return batches


def train(model: nn.Module, changes: dict[str, object], batches: list[Batch], rate: float) -> Run:
    model, optimizer = flexor.auto_accelerate(
        model,
        lambda parameters: torch.optim.AdamW(parameters, rate, fused=True),
        load_strategy=STRATEGY | changes,
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=10)
    losses = []
    seconds = []
    for batch in batches:
        began = time.perf_counter()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())  # It waits for the optimizer too.
        seconds.append(time.perf_counter() - began)
    peak = torch.cuda.max_memory_allocated() if loss.is_cuda else 0
    return Run(losses, statistics.median(seconds[WARM_UP_STEPS:]), seconds[0], peak, counters["stats"]["unique_graphs"])


def distance(run: Run, other: Run) -> float:
    """NaN if either has diverged."""
    return (torch.tensor(run.losses) / torch.tensor(other.losses) - 1).abs().max().item()


if __name__ == "__main__":
    main()
