"""Error and speed of the MoE layer in FP8, beside ours in bf16 and, if that is installed, on DeepGEMM's products."""

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial

import fp8_peer
import torch
from flexor import kernels
from moe import SHAPES, bytes_kept, randn
from timing import describe_machine, relative_error, sustained_seconds
from torch import Tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", nargs="+", choices=SHAPES, default=["qwen", "mixtral"], help="shapes for the layer")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    torch.manual_seed(0)
    # Waking autograd's thread can take over 1 ms. A model pays that once a step, and not for each layer.
    torch.autograd.set_multithreading_enabled(False)
    print(describe_machine())
    for shape in options.layer:
        for master in (torch.bfloat16, torch.float32):
            measure(shape, master)


def measure(shape: str, master: torch.dtype) -> None:
    tokens, hidden, inner, experts, top_k = SHAPES[shape]
    x = randn(tokens, hidden)
    logits = torch.randn(tokens, experts, device="cuda")
    grad = randn(tokens, hidden)
    gate_up = randn(experts, 2 * inner, hidden, std=hidden**-0.5).to(master)
    down = randn(experts, hidden, inner, std=inner**-0.5).to(master)
    inputs = [tensor.requires_grad_() for tensor in (x, logits, gate_up, down)]

    def step(layer: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        out = layer(*inputs, top_k)
        return out.detach(), *torch.autograd.grad(out, inputs, grad)

    moe = torch.autocast("cuda", torch.bfloat16)(kernels.moe)
    layers = {
        "bf16": moe,
        "fp8": partial(moe, precision="fp8"),
        "fp8, recompute=True": partial(moe, precision="fp8", recompute=True),
    }
    steps = {name: partial(step, layer) for name, layer in layers.items()}
    kept = {name: f"{bytes_kept(inputs, top_k, layer) / 2**20:10.0f}" for name, layer in layers.items()}
    if importlib.util.find_spec("deep_gemm"):
        their_products = fp8_peer.their_products()

        def their_step() -> tuple[Tensor, ...]:
            with their_products():
                return step(torch.autocast("cuda", torch.bfloat16)(fp8_peer.layer))

        steps["fp8, DeepGEMM's products"] = their_step
    plain = step(moe)
    distances = {name: max(map(relative_error, run(), plain)) for name, run in steps.items()}
    del plain
    seconds = sustained_seconds(steps, window=0.25)

    print(f"\n{f'{shape}, {master} weights':34}{'from bf16':>10}{'ms':>8}{'speed-up':>10}{'MiB kept':>10}")
    for name in steps:
        print(
            f"{name:34}{distances[name]:10.1e}{seconds[name] * 1e3:8.2f}{seconds['bf16'] / seconds[name]:9.2f}x"
            f"{kept.get(name, '')}"
        )


if __name__ == "__main__":
    main()
