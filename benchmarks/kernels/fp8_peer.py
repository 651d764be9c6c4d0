"""Our FP8 layer with DeepGEMM's six products in place of ours, for timing.

Everything that DeepGEMM needs beyond its products is free here. The first step copies each operand into its layout,
and later steps multiply those copies, while our quantising kernels still run. So the inputs must not change. Clearing
and casting its float32 weight gradients, and reading the experts' loads on the host, also happen only in that step.
"""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from unittest import mock

import torch
from flexor import kernels
from flexor.kernels import _fp8_layer
from flexor.kernels._fp8_products import HopperFp8, SimulatedFp8
from flexor.kernels._library import Panels
from torch import Tensor

BLOCK = 128  # of the scales, and DeepGEMM pads each expert's rows to it

Product = Callable[[], Tensor]


def layer(x: Tensor, router_logits: Tensor, gate_up: Tensor, down: Tensor, top_k: int) -> Tensor:
    routing = kernels.route(router_logits, top_k, align=BLOCK)
    return kernels.apply_experts(x, routing, gate_up, down, precision="fp8")


def their_products() -> Callable[[], AbstractContextManager[object]]:
    """Makes contexts for both passes of ``layer``. The six products are told apart by their operands' shapes."""
    products: dict[tuple[torch.Size, torch.Size], Product] = {}

    def run(prepare: Callable[..., Product], ours: HopperFp8, a: Panels, b: Panels, dtype: torch.dtype) -> Tensor:
        key = a.data.shape, b.data.shape
        if key not in products:
            products[key] = prepare(ours, a, b, dtype)
        return products[key]()

    class Theirs(HopperFp8):
        forward = SimulatedFp8.forward  # our kernels before and after `project`, and not within it
        quantize_tokens = SimulatedFp8.quantize_tokens  # its products take a sorted buffer

        def project(self, rows: Panels, weights: Panels, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
            return run(_projection, self, rows, weights, dtype)

        def weight_gradient(self, left: Panels, right: Panels, dtype: torch.dtype, *, right_in_blocks: bool) -> Tensor:
            return run(_weight_gradient, self, left, right, dtype)

    return partial(mock.patch.object, _fp8_layer, "HopperFp8", Theirs)


def _projection(ours: HopperFp8, rows: Panels, weights: Panels, dtype: torch.dtype) -> Product:
    multiply = importlib.import_module("deep_gemm").m_grouped_fp8_fp4_gemm_nt_contiguous
    row_experts = torch.repeat_interleave(ours.plain.offsets.diff()).int()
    used = len(row_experts)
    left = _side_by_side(rows.data[:, :used]), rows.scales[:, :used].contiguous().T
    data, scales = (tensor.unflatten(0, (-1, len(rows.data))) for tensor in weights)
    right = _side_by_side(data), scales[..., ::BLOCK].mT.contiguous()
    shape = rows.data.shape[1], weights.data.shape[1]

    def product() -> Tensor:
        out = left[0].new_empty(shape, dtype=dtype)
        multiply(left, right, out[:used], row_experts)
        return out

    return product


def _weight_gradient(ours: HopperFp8, left: Panels, right: Panels, dtype: torch.dtype) -> Product:
    places = ours.places()
    operands = [
        (
            torch.cat([_side_by_side(panels.data[own]).flatten() for own in places]),
            torch.cat([panels.scales[own] for own in places]).T,
        )
        for panels in (left, right)
    ]
    loads = ours.plain.offsets.diff()
    sums = left.scales.new_zeros(len(loads), left.data.shape[1], right.data.shape[1])
    multiply = importlib.import_module("deep_gemm").k_grouped_fp8_gemm_nt_contiguous
    add = partial(multiply, *operands, sums, loads.tolist(), loads, sums)
    add()
    first = sums.to(dtype, copy=True)

    def product() -> Tensor:
        add()
        return first

    return product


def _side_by_side(panels: Tensor) -> Tensor:
    return panels.transpose(-3, -2).flatten(-2).contiguous()
