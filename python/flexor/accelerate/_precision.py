"""Mixed precision. Parameters, gradients and the optimizer's state keep their own type."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ..runtime.parallel.description import Parallelism
from ..runtime.parallel.loss_scale import LossScale
from . import _transformers
from ._forward import parameters_as, wrap_forward, wrap_forward_within_layer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def loss_scale(model: nn.Module) -> LossScale:
    """The loss scale of a model from `auto_accelerate`, for a loop of your own. It has an effect only under fp16."""
    return Parallelism.of(model).loss_scale or LossScale(torch.device("cpu"), is_enabled=False)


def loss_scale_for(precision: str, optimizer: Optimizer, device: torch.device) -> LossScale | None:
    if precision != "fp16":
        return None
    scale = LossScale(device)

    def check_is_in_use(*_: object) -> None:
        if not scale.is_in_use:
            scale.is_in_use = True
            warnings.warn(
                "The strategy's precision is fp16, in which small gradients vanish unless the loss is scaled. "
                "Use flexor.Loop or flexor.accelerate.loss_scale(model), if you have no GradScaler.",
                stacklevel=3,
            )

    optimizer.register_step_pre_hook(check_is_in_use)
    return scale


def apply_autocast(model: nn.Module, precision: str, device: torch.device) -> None:
    """Run the model under autocast. It returns fp32, since the script computes its loss outside."""
    if precision != "fp32":
        wrap_forward(model, functools.partial(_autocast, device.type, DTYPES[precision]))


def cast_experts(model: nn.Module, precision: str) -> None:
    """Cast the expert weights that autocast ignores. Call it before the experts are split, so that it casts shards."""
    if precision != "fp32":
        for module in _transformers.ignoring_autocast(model):
            wrap_forward_within_layer(module, functools.partial(_with_weights_in, DTYPES[precision], module))


def _with_weights_in(dtype: torch.dtype, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with parameters_as(module, lambda each: each.to(dtype)):
        return forward(*args, **kwargs)


def _autocast(device_type: str, dtype: torch.dtype, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, dtype):
        output = forward(*args, **kwargs)
    return tree_map_only(Tensor, lambda each: each.float() if each.dtype == dtype else each, output)
