"""Applies a fitted strategy to a model."""

import functools
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint

from .. import world
from ..runtime.parallel.description import Parallelism, Partition
from ..strategy import Strategy, StrategyError
from . import _checks, _cut, _experts, _precision, _tensor, _transformers, _weights
from ._architecture import architecture_of, layers_of, self_contained
from ._clipping import FRACTION_OF_STAGES
from ._forward import compile_forward, wrap_forward
from ._grid import Grid
from ._pipeline import Pipeline
from ._sharding import MakeOptimizer, Sharder, shard_optimizer
from ._split import layer_split
from ._stage import Stage
from ._weights import InitWeights, Materializer


def apply(
    model: nn.Module,
    make_optimizer: MakeOptimizer,
    strategy: Strategy,
    *,
    init_weights: InitWeights | None = None,
    find_unused_parameters: bool = False,
) -> tuple[nn.Module, Optimizer]:
    """Change `model` in place, and return the module to call and its optimizer. Call it on all ranks."""
    device = world.init().device
    _checks.check_arguments(model, make_optimizer)
    mesh = _checks.checked_mesh(strategy)
    architecture = architecture_of(model)
    layers = layers_of(model, architecture)
    _checks.check_layers(model, strategy, len(layers))
    _cut.check(model, architecture, layers, strategy)
    styles = _tensor.plan(model, architecture, mesh.tensor)
    experts = _experts.plan(model, architecture, mesh)
    _swap_in_kernels(model, strategy)
    _precision.cast_experts(model, strategy.precision)

    grid = Grid(mesh, strategy.sharding, device)
    sharder = Sharder(strategy, grid)
    materializer = Materializer(model, init_weights)
    names = [name for name, _ in model.named_parameters()]
    units = [layers[name] for name in self_contained(model, layers)]
    _weights.take_from_rank_0(model, device)
    materializer.fill(model, excluded=units)
    stage = None
    if mesh.pipeline > 1:
        stage = Stage(model, architecture, layers, layer_split(strategy, units, grid), grid, sharder.dtype)
    held = set(model.modules())

    # Each layer is sharded before the next is materialised, so no rank ever holds the whole model.
    for unit in filter(held.__contains__, units):
        materializer.fill(unit)
        _divide(unit, styles, experts, grid, sharder)
        sharder.shard(unit)
    _divide(model, styles, experts, grid, sharder)
    _compile_and_checkpoint(
        model, [layer for layer in layers.values() if layer in held], strategy, is_cut=stage is not None
    )
    _precision.apply_autocast(model, strategy.precision, device)
    model = sharder.finish(model, find_unused_parameters)

    optimizer = _checks.checked_optimizer(make_optimizer(list(model.parameters())), model)
    _checks.check_lbfgs(
        optimizer, is_whole=dist.get_world_size() == 1 or (strategy.sharding == "none" and not grid.divides_model)
    )
    if strategy.sharding == "zero1" and mesh.data > 1 and not sharder.uses_fsdp:
        optimizer = shard_optimizer(optimizer)
    if mesh.tensor > 1:
        _tensor.share_gradients(model, optimizer, grid.tensor)
    partition = _join_parts(model, names, grid, stage, sharder.reduces_once) if grid.divides_model else None
    Parallelism(partition, _precision.loss_scale_for(strategy.precision, optimizer, device)).attach(model)
    return model, optimizer


def _swap_in_kernels(model: nn.Module, strategy: Strategy) -> None:
    if strategy.kernels:
        from ..kernels import swap_in

        try:
            swap_in(model, strategy.kernels)
        except ValueError as error:
            raise StrategyError(str(error)) from None


def _divide(
    unit: nn.Module, styles: dict[nn.Module, str], experts: set[nn.Module], grid: Grid, sharder: Sharder
) -> None:
    """Split the modules of `unit` that are in `styles` or `experts`, and remove them from both."""
    if own := {module: styles.pop(module) for module in unit.modules() if module in styles}:
        _tensor.split(own, grid.tensor)
    for module in filter(experts.__contains__, unit.modules()):
        experts.remove(module)
        _experts.split(module, grid)
        # A router's gradient is averaged over the whole data dimension, so it cannot be in the experts' unit.
        for child in _experts.children_with_parameters(module):
            sharder.shard(child)
        sharder.shard_experts(module)


def _compile_and_checkpoint(model: nn.Module, layers: Collection[nn.Module], strategy: Strategy, is_cut: bool) -> None:
    """Apply torch.compile and activation checkpointing.

    Layers are compiled one by one, so that they share compiled code and FSDP2's hooks stay outside it. Except in a
    pipeline, a layer without children, such as a single Linear, is not compiled by itself.
    """
    if strategy.compile or strategy.activation_checkpointing:
        _transformers.train_without_cache(model)
    if strategy.compile and strategy.activation_checkpointing:
        # Recomputation must use the same compiled code as the forward pass, even if another shape ran in between.
        getattr(torch._C._dynamo.eval_frame, "_set_lru_cache", lambda _: None)(False)
    if strategy.compile:
        for module in [layer for layer in layers if is_cut or list(layer.children())] or [model]:
            compile_forward(module)
    if strategy.activation_checkpointing:
        for layer in layers:
            wrap_forward(layer, functools.partial(checkpoint, use_reentrant=False))


def _join_parts(model: nn.Module, names: list[str], grid: Grid, stage: Stage | None, reduces_once: bool) -> Partition:
    """Make the ranks' parts work as one model. `names` are those of the whole model's parameters."""
    pipeline = None
    if stage:
        stage.add_hooks(model)
        pipeline = Pipeline(stage, model)
        for name, parameter in model.named_parameters():
            setattr(parameter, FRACTION_OF_STAGES, len(stage.shared.get(name, [stage.index])) / stage.count)
    if grid.mesh.tensor > 1:
        _tensor.share_random_state(grid.tensor, grid.device)
        _tensor.check_first_pass(model, grid.tensor, grid.device)
    indices = {name: index for index, name in enumerate(names)}
    return Partition(
        data_group=grid.data_group,
        reports_loss=grid.stage == grid.mesh.pipeline - 1 and grid.tensor.get_local_rank() == 0,
        indices={parameter: indices[name] for name, parameter in model.named_parameters()},
        parameter_count=len(names),
        reduces_once=reduces_once,
        pipeline=pipeline,
    )
