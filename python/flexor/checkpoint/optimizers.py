"""Rebuilds an optimizer's parameter groups, and loads its saved state."""

import contextlib
from typing import Any
from urllib.parse import unquote

import torch
from torch.optim import Optimizer

from .state import PARAMETER_KEYS, children, local_optimizer, without_stray_state

#: Each group's parameters, with their names in the snapshot.
Groups = list[list[tuple[str, torch.Tensor]]]


def can_regroup(optimizer: Optimizer) -> bool:
    return local_optimizer(optimizer) is optimizer or (
        hasattr(optimizer, "_partition_parameters") and not vars(optimizer).get("_overlap_with_ddp")
    )


def local_parameters(optimizer: Optimizer, groups: Groups) -> list[tuple[str, torch.Tensor]]:
    """The parameters that this rank will keep state for after `regroup`, in order. It changes nothing."""
    named = [each for group in groups for each in group]
    if local_optimizer(optimizer) is optimizer:
        return named
    planner: Any = object.__new__(type(optimizer))
    planned = [{"params": [parameter for _, parameter in group]} for group in groups]
    vars(planner).update(vars(optimizer), param_groups=planned, _partition_parameters_cache=[])
    names = {id(parameter): name for name, parameter in named}
    return [(names[id(it)], it) for group in planner._partition_parameters()[planner.rank] for it in group["params"]]


def regroup(optimizer: Optimizer, groups: Groups, settings: list[dict[str, Any]]) -> None:
    labels = {
        id(parameter): label
        for group in optimizer.param_groups
        for label, parameter in zip(group.get("param_names", ()), group["params"], strict=False)
    }
    is_sharded = local_optimizer(optimizer) is not optimizer
    del optimizer.param_groups[len(groups) :]
    for index, group in enumerate(groups):
        layout: dict[str, Any] = {"params": [parameter for _, parameter in group]}
        if labels:
            layout["param_names"] = [labels.get(id(it), unquote(name.rpartition("/")[2])) for name, it in group]
        if index < len(optimizer.param_groups):
            for name, content in layout.items():
                optimizer.param_groups[index][name][:] = content
        elif is_sharded:
            optimizer.param_groups.append({**settings[index], **layout})
        else:
            optimizer.add_param_group({**settings[index], **layout})
    if is_sharded:
        _partition_again(optimizer)


def load(optimizer: Optimizer, settings: dict[str, Any], states: dict[int, Any]) -> None:
    """The keys of `states` are positions among this rank's parameters."""
    inner = local_optimizer(optimizer)
    with without_stray_state(inner):
        layouts = [
            {it: group[it] for it in PARAMETER_KEYS if it in group} for group in inner.state_dict()["param_groups"]
        ]
    groups = [{**group, **layout} for group, layout in zip(settings["param_groups"], layouts, strict=True)]
    # If a parameter's dtype has changed, cast its state too. Newer PyTorch warns unless that is requested explicitly.
    preserving = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)
    with preserving(False):
        inner.load_state_dict({**settings, "state": settings.get("state", {}) | states, "param_groups": groups})
    if inner is not optimizer:
        for ours, saved in zip(optimizer.param_groups, settings["param_groups"], strict=True):
            ours.update(saved)


def keep_state(optimizer: Optimizer, parameter: torch.Tensor, saved: Any) -> None:
    """Restore the state of a parameter that is in no group now, but may be added again."""
    inner = local_optimizer(optimizer)
    counts_on_device = any(it.get("fused") or it.get("capturable") for it in (inner.defaults, *inner.param_groups))
    if counts_on_device and isinstance(saved, dict) and isinstance(saved.get("step"), torch.Tensor):
        saved["step"] = saved["step"].to(parameter.device)  # As `load_state_dict` does for the others.
    inner.state[parameter] = saved


def undo_casts(optimizer: Optimizer, parameter: torch.Tensor, saved: Any) -> None:
    """Restore the saved dtypes of a parameter's state.

    `load_state_dict` casts state to the parameter's dtype, which would round the fp32 master copy of a bf16 parameter.
    """
    state = local_optimizer(optimizer).state[parameter]
    for name, tensor in children(saved):
        loaded = state[name]
        if isinstance(tensor, torch.Tensor) and isinstance(loaded, torch.Tensor) and loaded.dtype != tensor.dtype:
            state[name] = tensor.to(loaded.device)


def _partition_again(zero: Any) -> None:
    """Partition the parameters among the ranks again, as ZeroRedundancyOptimizer's constructor does.

    Its `add_param_group` cannot change or remove a group.
    """
    zero._clear_cache()
    zero._all_params = [parameter for group in zero.param_groups for parameter in group["params"]]
    zero._is_trainable_mask = zero._get_is_trainable_mask()
    zero.optim.param_groups = list(zero._partition_parameters()[zero.rank])
    zero._build_param_buckets()
