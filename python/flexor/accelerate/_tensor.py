"""Tensor parallelism. Parameters become DTensors, and between modules activations are plain tensors."""

import functools
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from ..runtime.collectives import take_from_rank_0
from ..strategy import StrategyError
from ._architecture import ATTRIBUTE, Architecture, find, matches
from ._forward import parameters_as, wrap_forward_within_layer

_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "columns": ColwiseParallel,
    "rows": RowwiseParallel,
    "columns_gathered": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rows_scattered": lambda: RowwiseParallel(input_layouts=Replicate()),
}
#: The style of a Linear whose output is several tensors concatenated, such as queries, keys and values.
_PACKED = re.compile(r"columns:([1-9]\d*)")


def plan(model: nn.Module, architecture: Architecture, ranks: int) -> dict[nn.Module, str]:
    """The style of each module to split among `ranks` ranks. If the model cannot be split, raise the reason."""
    if ranks == 1:
        return {}
    if not architecture.tensor:
        raise StrategyError(
            f"mesh.tensor is {ranks}, and nothing says how to split a {type(model).__name__}: "
            f"give it a `{ATTRIBUTE}` with `tensor`, or set mesh.tensor to 1"
        )
    heads = {"attention heads": architecture.heads, "key-value heads": architecture.key_value_heads}
    counts = {what: count for what, count in heads.items() if count}
    if uneven := [f"{count} {what}" for what, count in counts.items() if count % ranks]:
        sizes = [str(it) for it in range(1, min(counts.values()) + 1) if not any(n % it for n in counts.values())]
        raise StrategyError(
            f"mesh.tensor is {ranks}, which does not divide the model's {' or its '.join(uneven)}: "
            f"use one of {', '.join(sizes)}"
        )
    for name, _ in model.named_parameters():
        if any(matches(name, pattern) for pattern in architecture.tensor):
            raise StrategyError(f"`{name}` is to be split, and Flexor splits only modules: set mesh.tensor to 1")
    styles = {name: style for pattern, style in architecture.tensor.items() for name in find(model, [pattern])}
    for name, style in styles.items():
        _check_module(name, model.get_submodule(name), style, ranks)
    _check_ties(model, styles)
    return {model.get_submodule(name): style for name, style in styles.items()}


def split(styles: Mapping[nn.Module, str], mesh: DeviceMesh) -> None:
    """All ranks of the mesh have the same weights, so each just keeps its part."""
    replaced: dict[Tensor, nn.Parameter] = {}
    for module, style in styles.items():
        before = dict(module.named_parameters(recurse=False))
        if style == "per_head":
            wrap_forward_within_layer(module, functools.partial(_with_summed_gradients, module, mesh))
        elif packed := _PACKED.fullmatch(style):
            parallelize_module(module, mesh, _STYLES["columns_gathered"](), src_data_rank=None)
            module.register_forward_hook(functools.partial(_take_own_columns, int(packed[1]), mesh))
        else:
            parallelize_module(module, mesh, _STYLES[style](), src_data_rank=None)
        for name, old in before.items():
            new = module.get_parameter(name).requires_grad_(old.requires_grad)
            setattr(module, name, replaced.setdefault(old, new))  # type: ignore[arg-type]


def share_random_state(mesh: DeviceMesh, device: torch.device) -> None:
    """Give all ranks the first rank's random state. They all compute the unsplit modules, and need the same dropout."""
    if device.type != "cpu":
        accelerator = torch.get_device_module(device)
        accelerator.set_rng_state(_from_first_rank(accelerator.get_rng_state(), mesh, device))
    torch.set_rng_state(_from_first_rank(torch.get_rng_state(), mesh, device))


def share_gradients(model: nn.Module, optimizer: Optimizer, mesh: DeviceMesh) -> None:
    """Before each optimizer step, give unsplit parameters the first rank's gradients.

    GPU kernels are not deterministic, so the copies would otherwise drift apart.
    """
    whole = [each for each in model.parameters() if not _is_split(each)]

    def share(*_: object) -> None:
        gradients = (each.grad for each in whole if each.grad is not None)
        local = (each.to_local() if isinstance(each, DTensor) else each for each in gradients)
        take_from_rank_0((each for each in local if each.numel()), mesh.get_group())

    optimizer.register_step_pre_hook(share)


def check_first_pass(model: nn.Module, mesh: DeviceMesh, device: torch.device) -> None:
    """At the first training pass, share the random state again and check that all ranks got the same inputs.

    A script may seed each rank differently after `auto_accelerate`, or give each rank different data.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def check(_: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.is_grad_enabled():
            return
        hook.remove()
        share_random_state(mesh, device)
        tensors = [each for each in tree_leaves((args, kwargs)) if type(each) is Tensor and not each.is_meta]
        mine = zlib.crc32(repr([(each.shape, each.flatten()[:4096].tolist()) for each in tensors]).encode())
        bounds = torch.tensor([mine, -mine], device=device)
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group=mesh.get_group())
        if bounds.sum():
            raise StrategyError(
                "the ranks of a tensor group got different inputs, and each has only a part of the model: "
                "divide the samples by `flexor.accelerate.data_rank(model)`, and seed those ranks alike"
            )

    hook = model.register_forward_pre_hook(check, with_kwargs=True)


def all_reduce_in_backward(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return `tensor` unchanged, and sum its gradient over the ranks.

    It is for a tensor that is equal on all ranks, and that each rank uses differently.
    """
    return DTensor.from_local(tensor, mesh, [Replicate()]).to_local(grad_placements=[Partial()])


def all_reduce_in_forward(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Sum `tensor` over the ranks. All ranks must use the result in the same way."""
    return DTensor.from_local(tensor, mesh, [Partial()]).full_tensor()


def _is_split(parameter: Tensor) -> bool:
    """Whether the ranks of a tensor group hold different parts of it."""
    if not isinstance(parameter, DTensor):
        return False
    axes = zip(parameter.device_mesh.mesh_dim_names or (), parameter.placements, strict=True)
    return any(name in ("tensor", "experts") and not placement.is_replicate() for name, placement in axes)


def _from_first_rank(state: Tensor, mesh: DeviceMesh, device: torch.device) -> Tensor:
    dist.broadcast(staged := state.to(device), group=mesh.get_group(), group_src=0)
    return staged.cpu()


def _with_summed_gradients(module: nn.Module, mesh: DeviceMesh, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with parameters_as(module, functools.partial(all_reduce_in_backward, mesh=mesh)):
        return forward(*args, **kwargs)


def _take_own_columns(parts: int, mesh: DeviceMesh, _: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    """Take this rank's columns from each of the `parts` of a packed output.

    The weight is sharded as one matrix, so that it loads into any layout. Only the output is split part by part.
    """
    by_rank = torch.unflatten(all_reduce_in_backward(output, mesh), -1, (parts, mesh.size(), -1))
    return by_rank.select(-2, mesh.get_local_rank()).flatten(-2)


def _check_module(name: str, module: nn.Module, style: str, ranks: int) -> None:
    if style == "per_head":
        return
    packed = _PACKED.fullmatch(style)
    if not packed and style not in _STYLES:
        raise StrategyError(
            f"`{name}` is to be split as {style!r}, which Flexor cannot do: give the model a `{ATTRIBUTE}` whose "
            f"`tensor` uses {', '.join(_STYLES)}, columns:N and per_head, or set mesh.tensor to 1"
        )
    if not isinstance(module, nn.Linear) and not (isinstance(module, nn.Embedding) and style == "columns_gathered"):
        raise StrategyError(
            f"`{name}` is a {type(module).__name__}, which cannot be split as {style!r}: "
            "that takes an nn.Linear or, for 'columns_gathered', an nn.Embedding"
        )
    features = module.weight.shape[_axis(module, style)]
    parts = int(packed[1]) if packed else 1
    if features % (parts * ranks) and style != "columns_gathered":
        each = f"{parts} parts of the " if packed else ""
        side = "input" if style.startswith("rows") else "output"
        raise StrategyError(
            f"mesh.tensor is {ranks}, which does not divide the {each}{features} {side} features of `{name}`"
        )


def _check_ties(model: nn.Module, styles: Mapping[str, str]) -> None:
    axes: dict[Tensor, dict[int | None, str]] = defaultdict(dict)
    for name, module in model.named_modules():
        axis = None if styles.get(name, "per_head") == "per_head" else _axis(module, styles[name])
        for parameter in module.parameters(recurse=False):
            axes[parameter][axis] = name
    if clash := next((names for names in axes.values() if len(names) > 1), None):
        one, other, *_ = clash.values()
        raise StrategyError(
            f"`{one}` and `{other}` share a weight, and would split it differently: leave both out of `tensor`, or "
            "give an embedding 'columns_gathered' and its head 'rows_scattered'"
        )


def _axis(module: nn.Module, style: str) -> int:
    """The dimension of the weight that is split."""
    return int(style.startswith("rows") or isinstance(module, nn.Embedding))
