"""Expert parallelism: each rank keeps some of a layer's experts, and tokens are sent to their experts and back."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.functional import pad

from ..strategy import Mesh, StrategyError
from ._architecture import ATTRIBUTE, Architecture, find, is_our_moe
from ._forward import parameters_as, wrap_forward_within_layer
from ._grid import Grid
from ._tensor import all_reduce_in_backward, all_reduce_in_forward

#: Takes tokens [T, H], the experts that each chose [T, K] and their weights [T, K]. Returns the weighted sums [T, H].
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def plan(model: nn.Module, architecture: Architecture, mesh: Mesh) -> set[nn.Module]:
    """The modules whose experts are to be split up, or an error that says why they cannot be."""
    found = find(model, architecture.experts)
    ranks = mesh.expert * mesh.tensor
    if mesh.expert > 1 and not found:
        raise StrategyError(
            f"mesh.expert is {mesh.expert}, and no experts were found in {type(model).__name__}: "
            f"use flexor.kernels.MoE, name them under `experts` in its `{ATTRIBUTE}`, or set mesh.expert to 1"
        )
    if ranks == 1:
        return set()
    for name, module in found.items():
        name = name or type(module).__name__
        # Flexor's MoE layer has its router as a child module, which is not split.
        counts = {each.shape[:1] for each in module.parameters(recurse=False)}
        if len(counts) != 1 or (children_with_parameters(module) and not is_our_moe(module)):
            raise StrategyError(f"`{name}` must stack its experts along the first dimension of parameters of its own")
        if not (is_our_moe(module) or _has_experts_signature(module)):
            raise StrategyError(f"`{name}` must take three arguments: the tokens, their experts and their weights")
        if (count := _count(module)) % ranks:
            raise StrategyError(
                f"the {count} experts of `{name}` cannot be divided evenly among {ranks} ranks, which is mesh.expert "
                f"({mesh.expert}) times mesh.tensor ({mesh.tensor}): make that product a divisor of {count}"
            )
    return set(found.values())


def split(module: nn.Module, grid: Grid) -> None:
    held = _count(module) // grid.experts.size()
    for name, whole in list(module.named_parameters(recurse=False)):
        part = distribute_tensor(whole.detach(), grid.experts, [Shard(0)], src_data_rank=None)
        module.register_parameter(name, nn.Parameter(part, whole.requires_grad))
    if hasattr(module, "num_experts"):
        module.num_experts = held  # type: ignore[assignment]
    if is_our_moe(module):
        module.dispatcher = _Dispatcher(module, held, grid)  # type: ignore[assignment]
    else:
        wrap_forward_within_layer(module, _Dispatcher(module, held, grid))


def children_with_parameters(module: nn.Module) -> list[nn.Module]:
    return [child for child in module.children() if next(child.parameters(), None) is not None]


class _Dispatcher:
    """Sends tokens to their experts, and combines the results.

    All ranks of a tensor group have the same tokens. So each rank sends only the tokens whose expert is on a rank with
    the same index in its tensor group.
    """

    def __init__(self, module: nn.Module, held: int, grid: Grid) -> None:
        self._module = module
        self._held = held
        self._mesh = grid.mesh
        self._tensor = grid.tensor
        self._group = grid.experts.get_group()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, experts: Experts, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        if self._mesh.tensor > 1:
            tokens = all_reduce_in_backward(tokens, self._tensor)
            weights = all_reduce_in_backward(weights, self._tensor)
        chosen, order = choices.flatten().sort(stable=True)
        is_ours = chosen // self._held % self._mesh.tensor == self._tensor.get_local_rank()
        is_ours &= (chosen >= 0) & (chosen < self._held * self._group.size())  # Any other choice is a dropped slot.
        chosen = chosen[is_ours]
        order = order[is_ours]
        sources = order // choices.shape[1]

        results = self._run_experts(experts, tokens[sources], chosen) * weights.flatten()[order, None]
        output = results.new_zeros(len(tokens), results.shape[1]).index_add(0, sources, results).to(tokens.dtype)
        return all_reduce_in_forward(output, self._tensor) if self._mesh.tensor > 1 else output

    def _run_experts(self, experts: Experts, rows: Tensor, chosen: Tensor) -> Tensor:
        """Each row's output from its expert, on whichever rank that is. The rows are sorted by expert."""
        if self._mesh.expert == 1:
            return self._compute(experts, rows, chosen % self._held)
        leaving = chosen.bincount(minlength=self._group.size() * self._held)
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=self._group)
        sent, received = torch.stack([leaving, arriving]).view(2, -1, self._held).sum(2).tolist()
        wanted = torch.repeat_interleave(arriving, output_size=sum(received)) % self._held
        results = self._compute(experts, _exchange(rows, sent, received, self._group), wanted)
        return _exchange(results, received, sent, self._group)

    def _compute(self, experts: Experts, rows: Tensor, wanted: Tensor) -> Tensor:
        # Add a dummy row, so that a rank without tokens stays in the graph and joins the backward pass's collectives.
        rows = pad(rows, (0, 0, 0, 1))
        wanted = pad(wanted, (0, 1))
        with parameters_as(self._module, self._local):
            return experts(rows, wanted[:, None], rows.new_ones(len(rows), 1))[:-1]

    def _local(self, parameter: DTensor) -> Tensor:
        """The local shard, with a hook that averages its gradient.

        An expert's gradient is a sum over the ranks that sent it tokens, but all other gradients are means.
        """
        local = parameter.to_local()
        if local.requires_grad and self._mesh.expert > 1:
            local.register_hook(functools.partial(torch.div, other=self._mesh.expert))  # type: ignore[no-untyped-call]
        return local


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.backward_arguments = received, sent, group
        ctx.serves_other_ranks = True  # For a padding batch, Loop must not zero the gradients beyond this node.
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient, *ctx.backward_arguments), None, None, None


_exchange: Callable[..., Tensor] = _Exchange.apply


def _count(module: nn.Module) -> int:
    return len(next(module.parameters()))


def _has_experts_signature(module: nn.Module) -> bool:
    try:
        inspect.signature(module.forward).bind("tokens", "choices", "weights")
    except TypeError:
        return False
    return True
