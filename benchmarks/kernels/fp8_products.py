"""The FP8 layer's six products alone, beside DeepGEMM's if that is installed, on random operands and the same loads.

DeepGEMM pads each expert's rows to 128, and adds weight gradients to a float32 tensor, whose clearing is not timed.
In those it takes a scale for each column of both operands, where one of ours is in blocks of 128 columns.
"""

import argparse
import importlib
import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from flexor import kernels
from flexor.kernels._fp8_products import HopperFp8
from flexor.kernels._layer import products_on
from moe import SHAPES, randn
from timing import describe_machine, sustained_seconds
from torch import Tensor

Product = Callable[[], object]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layer", nargs="+", choices=SHAPES, default=["qwen", "mixtral"], help="shapes for the layer")
    options = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("this benchmark needs a Hopper GPU")
    print(describe_machine())
    for shape in options.layer:
        measure(shape)


def measure(shape: str) -> None:
    tokens, hidden, inner, _, top_k = SHAPES[shape]
    routing = make_routing(shape)
    makers = {"flexor": our_product} | ({"DeepGEMM": their_product} if importlib.util.find_spec("deep_gemm") else {})
    totals = dict.fromkeys(makers, 0.0)
    print(f"\n{shape + ', ms (TFLOP/s)':28}", *(f"{name:>16}" for name in makers), sep="")
    for label, (of_weights, first, second) in products(hidden, inner).items():
        contenders = {name: make(routing, of_weights, first, second) for name, make in makers.items()}
        seconds = sustained_seconds(contenders, window=0.05, rounds=3)
        flops = 2 * tokens * top_k * first * second
        print(f"{label:28}", *(f"{each * 1e3:9.3f} ({flops / each / 1e12:4.0f})" for each in seconds.values()), sep="")
        totals = {name: totals[name] + seconds[name] for name in makers}
    print(f"{'all six':28}", *(f"{each * 1e3:9.3f}{'':7}" for each in totals.values()), sep="")


def make_routing(shape: str) -> kernels.Routing:
    tokens, _, _, experts, top_k = SHAPES[shape]
    torch.manual_seed(0)
    return kernels.route(torch.randn(tokens, experts, device="cuda"), top_k)


def products(hidden: int, inner: int) -> dict[str, tuple[bool, int, int]]:
    """Whether each is a weight's gradient, and its two widths."""
    return {
        "gate and up": (False, hidden, 2 * inner),
        "down": (False, inner, hidden),
        "the activation's gradient": (False, hidden, inner),
        "the tokens' gradient": (False, 2 * inner, hidden),
        "gate_up's gradient": (True, 2 * inner, hidden),
        "down's gradient": (True, hidden, inner),
    }


def our_product(routing: kernels.Routing, of_weights: bool, first: int, second: int) -> Product:
    maps = routing.index_map, routing.row_slots, routing.offsets
    ours = HopperFp8(products_on("hopper", routing.weights, *maps, kernels.ExpertForm()))
    quantize = partial(ours.quantize, tokens=True, by_rows=True, by_columns=True)
    left = quantize(randn(len(routing.weights), first))
    if of_weights:
        right = quantize(randn(len(routing.weights), second), in_blocks=True)
        return partial(ours.weight_gradient, left.by_columns, right.by_columns, torch.bfloat16, right_in_blocks=True)
    weights = ours.quantize_weights(randn(len(routing.counts), second, first), by_rows=True, by_columns=False)
    return partial(ours.project, left.by_rows, weights.by_rows, None, torch.bfloat16)


def their_product(routing: kernels.Routing, of_weights: bool, first: int, second: int) -> Product:
    deep_gemm = importlib.import_module("deep_gemm")
    counts = (routing.counts + 127) // 128 * 128
    experts = len(counts)
    rows = int(counts.sum())

    def data(*shape: int) -> Tensor:
        return randn(*shape, std=128).clamp_(-448, 448).to(torch.float8_e4m3fn)

    def scales(*shape: int) -> Tensor:
        return torch.rand(shape, device="cuda") / 128

    if of_weights:
        left, right = ((data(rows * width), scales(rows // 128, width).T) for width in (first, second))
        sums = torch.zeros(experts, first, second, device="cuda")
        return partial(deep_gemm.k_grouped_fp8_gemm_nt_contiguous, left, right, sums, counts.tolist(), counts, sums)
    left = data(rows, first), scales(first // 128, rows).T
    right = data(experts, second, first), scales(experts, second // 128, first // 128)
    row_experts = torch.repeat_interleave(counts).int()
    return partial(deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous, left, right, randn(rows, second), row_experts)


if __name__ == "__main__":
    main()
