"""How many layers each stage of a pipeline gets."""

import math
import statistics
import time
from collections.abc import Sequence

import torch
from torch import nn

from ..strategy import Strategy
from ._grid import Grid, gather
from ._precision import DTYPES

#: Each rank is timed in several windows, so that one stall, as for garbage collection, does not decide a round's split.
_WINDOWS = 3
_SECONDS = 0.1
#: The tokens in a timed pass. A CPU reaches its full speed with few, and would take long over many.
_TOKENS_ON_CPU = 64
_TOKENS = 4096


def layer_split(strategy: Strategy, layers: Sequence[nn.Module], grid: Grid) -> Sequence[int]:
    """The number of layers on each stage. It is collective.

    It is the strategy's `layerSplit` if there is one. Otherwise the split is even with one pool, and follows the
    devices' measured speed with several.
    """
    stages = grid.mesh.pipeline
    if strategy.layer_split:
        return strategy.layer_split
    if len(strategy.pools) < 2:
        return divide_layers(len(layers), [1.0] * stages)
    seconds = gather(time_layer(layers[-1], DTYPES[strategy.precision], grid.device))
    ranks = len(seconds) // stages
    return divide_layers(len(layers), [max(seconds[stage * ranks : (stage + 1) * ranks]) for stage in range(stages)])


def divide_layers(layers: int, costs: Sequence[float]) -> list[int]:
    """The split whose slowest stage is fastest, given what a layer costs on each. Every stage gets one at least."""
    split = [1] * len(costs)
    for _ in range(layers - len(costs)):
        # A tie goes to the earlier stage, since the last also has the head and the loss.
        split[min(range(len(costs)), key=lambda stage: (split[stage] + 1) * costs[stage])] += 1
    return split


def time_layer(layer: nn.Module, dtype: torch.dtype, device: torch.device) -> float:
    """Time the layer's matrix products. It uses only their shapes, so it needs no weights and no batch."""
    tokens = _TOKENS_ON_CPU if device.type == "cpu" else _TOKENS
    shapes = [each.shape[-2:] for each in layer.parameters() if each.ndim > 1] or [torch.Size([256, 256])]
    operands = [
        (torch.ones(tokens, columns, dtype=dtype, device=device), torch.ones(rows, columns, dtype=dtype, device=device))
        for rows, columns in shapes
    ]

    def run() -> float:
        for inputs, weight in operands:
            nn.functional.linear(inputs, weight)
        torch.get_device_module(device).synchronize()
        return time.perf_counter()

    def window() -> float:
        began = time.perf_counter()
        ended = -math.inf
        passes = 0
        while ended < began + _SECONDS:
            ended = run()
            passes += 1
        return (ended - began) / passes

    run()
    return statistics.median(window() for _ in range(_WINDOWS))
