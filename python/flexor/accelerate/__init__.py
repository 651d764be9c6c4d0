"""Applies a strategy to a model, using PyTorch's DDP, FSDP2 and DTensor."""

from ..runtime.parallel.loss_scale import LossScale
from ._auto import auto_accelerate
from ._clipping import clip_grad_norm_
from ._grid import data_rank
from ._precision import loss_scale

__all__ = ["LossScale", "auto_accelerate", "clip_grad_norm_", "data_rank", "loss_scale"]
