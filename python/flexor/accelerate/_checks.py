"""Checks that a strategy fits the round, the model and the optimizer."""

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from ..runtime.parallel.description import Parallelism
from ..strategy import Mesh, Strategy, StrategyError
from ._architecture import ATTRIBUTE

_MEGATRON = "That is for Megatron-style scripts, which read the strategy themselves: `auto_accelerate` needs"


def check_arguments(model: object, make_optimizer: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` is a {type(model).__name__}, and must be a torch.nn.Module")
    if not callable(make_optimizer):
        raise TypeError(
            f"`make_optimizer` is a {type(make_optimizer).__name__}, and must be a function of the parameters, "
            "such as `lambda parameters: torch.optim.AdamW(parameters, lr=3e-4)`"
        )
    wrappers = DistributedDataParallel, FSDPModule, FullyShardedDataParallel
    is_wrapped = any(isinstance(each, wrappers) for each in model.modules()) or Parallelism.all_in(model)
    if is_wrapped or any(isinstance(each, DTensor) for each in model.parameters()):
        raise StrategyError("`model` is already distributed: pass the plain module, and only once")
    if lazy := next((name for name, each in model.named_parameters() if is_lazy(each)), None):
        raise StrategyError(f"`{lazy}` has no shape yet: run a batch through the model first")
    if not any(each.requires_grad for each in model.parameters()):
        raise StrategyError("`model` has no parameter to train")


def checked_mesh(strategy: Strategy) -> Mesh:
    if (mesh := strategy.mesh) is None:
        raise StrategyError(f"the pools have unlike meshes. {_MEGATRON} one mesh for all pools")
    if mesh.context > 1:
        raise StrategyError(f"mesh.context is {mesh.context}. {_MEGATRON} it to be 1")
    if (ranks := mesh.data * mesh.tensor * mesh.pipeline) != dist.get_world_size():
        raise StrategyError(
            f"the mesh takes {ranks} ranks (data {mesh.data} x tensor {mesh.tensor} x pipeline {mesh.pipeline}), "
            f"and there are {dist.get_world_size()}"
        )
    if mesh.data % mesh.expert:
        raise StrategyError(f"mesh.expert is {mesh.expert}, which does not divide mesh.data, {mesh.data}")
    return mesh


def check_layers(model: nn.Module, strategy: Strategy, layers: int) -> None:
    kind = type(model).__name__
    advice = f"name the list of them under `layers` in its `{ATTRIBUTE}`"
    if strategy.activation_checkpointing and not layers:
        raise StrategyError(f"activationCheckpointing works a layer at a time, and none was found in {kind}: {advice}")
    if strategy.layers not in (None, layers):
        raise StrategyError(f"the strategy is for {strategy.layers} layers, and {kind} has {layers}")
    if (split := strategy.layer_split) and sum(split) != layers:
        raise StrategyError(
            f"layerSplit is {' + '.join(map(str, split))} = {sum(split)} layers, and {kind} has {layers}"
        )


def checked_optimizer(optimizer: object, model: nn.Module) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"`make_optimizer` returned a {type(optimizer).__name__}, and must return an Optimizer")
    if strays := {each for group in optimizer.param_groups for each in group["params"]} - set(model.parameters()):
        raise StrategyError(
            f"{len(strays)} of the optimizer's parameters are not the model's, which the strategy may have replaced: "
            "have `make_optimizer` use the parameters that it is given"
        )
    return optimizer


def check_lbfgs(optimizer: Optimizer, is_whole: bool) -> None:
    if isinstance(optimizer, LBFGS) and not is_whole:
        raise StrategyError(
            "LBFGS needs all gradients at once, and each rank would give it a part: "
            "use a mesh of `data` alone with `sharding: none`, or another optimizer"
        )
