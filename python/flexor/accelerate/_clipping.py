"""Clips gradients by their norm over the whole model, wherever its parts are."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from .. import world
from ..checkpoint.boxes import local

#: In a pipeline, each parameter has this attribute: the fraction of the stages that hold it.
FRACTION_OF_STAGES = "_flexor_fraction_of_stages"


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """PyTorch's function of this name, for any strategy. Call it on all ranks, and each gets the same total norm."""
    if not (norm_type := float(norm_type)) > 0:
        raise ValueError(f"`norm_type` is {norm_type}, and must be above 0")
    kinds: dict[tuple[float, torch.device], list[Tensor]] = defaultdict(list)
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    # One pipeline stage may have none of the parameters while other stages have some.
    is_divided = not parameters or any(isinstance(it, DTensor) or hasattr(it, FRACTION_OF_STAGES) for it in parameters)
    for parameter in parameters:
        if parameter.grad is not None and (gradient := local(parameter.grad)).numel():
            kinds[_copies(parameter) if is_divided else 1, gradient.device].append(gradient)

    total = _total_norm(kinds, norm_type, is_divided)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {total.item()}, so they cannot be clipped")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for (_, device), gradients in kinds.items():
        torch._foreach_mul_(gradients, factor.to(device))
    return total


def _total_norm(kinds: dict[tuple[float, torch.device], list[Tensor]], order: float, is_divided: bool) -> Tensor:
    """If every rank has all gradients, nothing is summed over ranks, so the norm is bitwise equal at any size."""
    device = world.init().device if dist.is_initialized() else next((it for _, it in kinds), torch.device("cpu"))
    total = torch.zeros((), device=device)
    for (copies, _), gradients in kinds.items():
        norm = torch.nn.utils.get_total_norm(gradients, order).to(total)
        total = total.maximum(norm) if order == math.inf else total + norm**order / copies
    if dist.is_initialized() and dist.get_world_size() > 1:
        if is_divided and order != math.inf:
            dist.all_reduce(total)
        else:
            total = _max_over_ranks(total)  # Different kinds of device may round differently, but must clip equally.
    return total if order == math.inf else total ** (1 / order)


def _max_over_ranks(value: Tensor) -> Tensor:
    """The maximum over the ranks, or NaN if any rank has one. A backend's MAX may drop a NaN."""
    pair = torch.stack([value.nan_to_num(0, math.inf), value.isnan().to(value)])
    dist.all_reduce(pair, dist.ReduceOp.MAX)
    return pair[0].masked_fill(pair[1] > 0, math.nan)


def _copies(parameter: Tensor) -> float:
    """How many ranks hold the same elements of the parameter as this rank."""
    copies: float = (dist.get_world_size() if dist.is_initialized() else 1) * getattr(parameter, FRACTION_OF_STAGES, 1)
    if isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        copies /= math.prod(mesh.size(axis) for axis, it in enumerate(parameter.placements) if not it.is_replicate())
    return copies
