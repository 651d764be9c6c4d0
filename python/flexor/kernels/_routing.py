"""Choosing experts, and sorting slots by expert."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ._arguments import check, check_count, refuse_second_derivative, wide
from ._library import launch
from ._paths import HALVES, choose

Score = Literal["softmax", "sigmoid"]

# As in the crate.
_MAX_EXPERTS = 1024
_MAX_TOP_K = 32
_MAX_GROUPS = 32
_SORT_CHUNKS = 128
_SMALLEST_TOTAL = 1e-20


class Routing(NamedTuple):
    """Where each token goes. Slot ``token * top_k + k`` is a token's k-th choice.

    A sorted buffer has a row for each slot of a local expert, ordered by expert and then by slot. Its size depends
    on shapes alone, so that the host never waits for the device. The rows left over are padding.
    """

    weights: Tensor
    """float32 [tokens, top_k]. Gradients flow through it."""
    experts: Tensor
    """int32 [tokens, top_k], best first."""
    index_map: Tensor
    """int32 [tokens, top_k]: each slot's row, or -1 where its expert is not local."""
    row_slots: Tensor
    """int32 [rows]: each row's slot, or -1 for padding."""
    offsets: Tensor
    """int32 [local experts + 1]: local expert e has the rows from ``offsets[e]`` to ``offsets[e + 1]``."""
    counts: Tensor
    """int32 [experts]: the slots of every expert, local or not."""
    align: int
    """Every offset is a multiple of this."""


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: Score = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    local_experts: range | None = None,
    align: int = 64,
) -> Routing:
    """Sends each token of ``logits`` [tokens, experts] to its ``top_k`` experts. Ties go to the lower expert.

    The weights are the chosen scores, over their sum if ``renormalize``, times ``scale``. ``bias`` [experts] is added
    to the scores for the choice only. With ``groups``, only the ``top_groups`` groups whose two best experts sum
    highest are eligible, as in DeepSeek-V3. The last two arguments are those of :func:`sort_slots`.
    """
    check("logits", logits, ("tokens", "experts"))
    experts = logits.shape[1]
    if experts == 0:
        raise ValueError("`logits` has no columns, and must have one for each expert")
    top_groups = check_rule(experts, top_k, score, scale, groups, top_groups)
    if bias is not None:
        check("bias", bias, (experts,), beside=logits)
        bias = bias.detach().to(wide(logits.dtype))
    weights, chosen = _select(logits, bias, top_k, score == "sigmoid", renormalize, scale, groups, top_groups)
    return sort_slots(weights, chosen, experts, local_experts=local_experts, align=align)


def sort_slots(
    weights: Tensor, experts: Tensor, num_experts: int, *, local_experts: range | None = None, align: int = 64
) -> Routing:
    """The routing for choices made elsewhere: ``weights`` and ``experts``, both [tokens, top_k].

    Only ``local_experts`` get rows, padded to a multiple of ``align`` each. An expert out of range, such as -1, marks
    a slot that is dropped.
    """
    check("weights", weights, ("tokens", "top_k"))
    check("experts", experts, tuple(weights.shape), (torch.int32, torch.int64), beside=weights)
    if weights.shape[1] == 0:
        raise ValueError("`weights` has no columns, and must have one for each choice")
    check_count("num_experts", num_experts, 1 << 20)
    check_count("align", align, 1024)
    first = 0
    stop = num_experts
    if local_experts is not None:
        if not isinstance(local_experts, range):
            raise TypeError(f"`local_experts` is a {type(local_experts).__name__}, and must be a range")
        first = local_experts.start
        stop = local_experts.stop
        if local_experts.step != 1 or not 0 <= first < stop <= num_experts:
            raise ValueError(f"`local_experts` is {local_experts}, and must be a run within range({num_experts})")
    if experts.dtype == torch.int64:
        experts = experts.clamp(-1, num_experts).int()
    index_map, row_slots, offsets, counts = _sort(experts, num_experts, first, stop - first, align)
    return Routing(weights.to(wide(weights.dtype)), experts, index_map, row_slots, offsets, counts, align)


def check_rule(experts: int, top_k: int, score: Score, scale: float, groups: int, top_groups: int | None) -> int:
    """Checks a router's settings, and returns ``top_groups`` with its default filled in."""
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"`score` is {score!r}, and must be 'softmax' or 'sigmoid'")
    if not (isinstance(scale, int | float) and -math.inf < scale < math.inf):
        raise ValueError(f"`scale` is {scale!r}, and must be a finite number")
    check_count("groups", groups, experts, ", the number of experts")
    if experts % groups:
        raise ValueError(f"`groups` is {groups}, and must divide the {experts} experts")
    if top_groups is None and groups > 1:
        raise ValueError("`top_groups` is missing: say how many of the `groups` a token may use")
    top_groups = 1 if top_groups is None else top_groups
    check_count("top_groups", top_groups, groups, ", the number of groups")
    check_count("top_k", top_k, experts // groups * top_groups, ", the number of eligible experts")
    return top_groups


def check_routing(routing: Routing, beside: Tensor) -> tuple[int, int]:
    """Checks the maps of a routing, and returns its numbers of tokens and rows."""
    if not isinstance(routing, Routing):
        raise TypeError(f"`routing` is a {type(routing).__name__}, and must be what `route` returns")
    check("routing.index_map", routing.index_map, ("tokens", "top_k"), (torch.int32,), beside)
    check("routing.row_slots", routing.row_slots, ("rows",), (torch.int32,), beside)
    check("routing.weights", routing.weights, tuple(routing.index_map.shape), beside=beside)
    return routing.index_map.shape[0], routing.row_slots.shape[0]


def size_obstacle(top_k: int, experts: int = 1, groups: int = 1) -> str | None:
    """Returns the reason why the kernels cannot take these sizes, or None."""
    if top_k <= _MAX_TOP_K and experts <= _MAX_EXPERTS and groups <= _MAX_GROUPS:
        return None
    return f"the kernels take up to {_MAX_EXPERTS} experts, {_MAX_GROUPS} groups and a top_k of {_MAX_TOP_K}"


def scores_of(logits: Tensor, sigmoid: bool) -> Tensor:
    logits = logits.to(wide(logits.dtype))
    return logits.sigmoid() if sigmoid else logits.softmax(1)


@torch.library.custom_op("flexor::select_experts", mutates_args=())
def _select(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> tuple[Tensor, Tensor]:
    logits = logits.contiguous()
    if (
        choose("route", logits, (*HALVES, torch.float32), obstacle=size_obstacle(top_k, logits.shape[1], groups))
        != "torch"
    ):
        weights, chosen = _select_outputs(logits, bias, top_k)
        bias = None if bias is None else bias.contiguous()
        launch("select_experts", logits, bias, sigmoid, renormalize, float(scale), groups, top_groups, weights, chosen)
        return weights, chosen

    scores = scores_of(logits, sigmoid)
    keys = scores + bias if bias is not None else scores if groups > 1 else logits
    if groups > 1:
        grouped = torch.unflatten(keys, 1, (groups, -1))
        merit = grouped.topk(min(2, grouped.shape[2])).values.sum(2)
        kept = _best(merit, top_groups).sort().values
        eligible = (kept[..., None] * grouped.shape[2] + torch.arange(grouped.shape[2], device=keys.device)).flatten(1)
        chosen = eligible.gather(1, _best(keys.gather(1, eligible), top_k))
    else:
        chosen = _best(keys, top_k)
    weights = scores.gather(1, chosen)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + _SMALLEST_TOTAL)
    return weights * scale, chosen.int().contiguous()


def _best(keys: Tensor, count: int) -> Tensor:
    """Like ``topk``, but ties go to the lower index."""
    return keys.argsort(dim=1, descending=True, stable=True)[:, :count]


def _select_outputs(logits: Tensor, bias: Tensor | None, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=wide(logits.dtype)), logits.new_empty(shape, dtype=torch.int32)


@torch.library.custom_op("flexor::select_experts_backward", mutates_args=())
def _select_backward(
    grad: Tensor, logits: Tensor, chosen: Tensor, sigmoid: bool, renormalize: bool, scale: float
) -> Tensor:
    grad = grad.contiguous()
    logits = logits.contiguous()
    chosen = chosen.contiguous()
    obstacle = size_obstacle(chosen.shape[1], logits.shape[1])
    if choose("route_backward", logits, (*HALVES, torch.float32), obstacle=obstacle) != "torch":
        out = torch.empty_like(logits)
        launch("select_experts_backward", grad, logits, chosen, sigmoid, renormalize, float(scale), out)
        return out

    scores = scores_of(logits, sigmoid)
    picked = scores.gather(1, chosen.long())
    grad = grad * scale
    if renormalize:
        total = picked.sum(1, keepdim=True) + _SMALLEST_TOTAL
        grad = (grad - (grad * picked).sum(1, keepdim=True) / total) / total
    spread = torch.zeros_like(scores).scatter_(1, chosen.long(), grad)
    if sigmoid:
        spread *= 1 - scores
    elif not renormalize:
        spread -= (grad * picked).sum(1, keepdim=True)
    return (spread * scores).to(logits.dtype)


def _save_selection(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.rule = inputs[3:6]


def _differentiate_selection(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _select_backward(grad, *ctx.saved_tensors, *ctx.rule), *[None] * 7


_select.register_fake(_select_outputs)
_select_backward.register_fake(lambda grad, logits, *_: logits.new_empty(logits.shape))
_select.register_autograd(_differentiate_selection, setup_context=_save_selection)
refuse_second_derivative("route", _select_backward)


@torch.library.custom_op("flexor::sort_slots", mutates_args=())
def _sort(chosen: Tensor, experts: int, first: int, local: int, align: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    index_map, row_slots, offsets, counts = outputs = _sort_outputs(chosen, experts, first, local, align)
    if choose("sort_slots", chosen, (torch.int32,), obstacle=size_obstacle(chosen.shape[1], experts)) != "torch":
        launch("sort_slots", chosen.contiguous(), first, align, chosen.new_empty(_SORT_CHUNKS, experts), *outputs)
        return outputs

    # Dropped slots go to an extra expert, and slots without a row to an extra row.
    flat = chosen.flatten().long()
    flat = flat.where((flat >= 0) & (flat < experts), experts)
    tally = flat.new_zeros(experts + 1).scatter_add_(0, flat, torch.ones_like(flat))
    counts.copy_(tally[:-1])
    offsets[:1] = 0
    offsets[1:] = ((tally[first : first + local] + align - 1) // align * align).cumsum(0)

    ordered, slots = flat.sort(stable=True)
    rank = torch.arange(len(flat), device=flat.device) - (tally.cumsum(0) - tally)[ordered]
    is_local = (ordered >= first) & (ordered < first + local)
    rows = torch.where(is_local, offsets[(ordered - first).clamp(0, local)] + rank, -1)
    index_map.view(-1)[slots] = rows.int()
    spare = row_slots.new_full((len(row_slots) + 1,), -1)
    spare[rows] = slots.int()
    row_slots.copy_(spare[:-1])
    return outputs


def _sort_outputs(
    chosen: Tensor, experts: int, first: int, local: int, align: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    slots = chosen.numel()
    rows = (slots + torch.sym_min(local, slots) * (align - 1)) // align * align  # type: ignore[no-untyped-call]
    new = chosen.new_empty
    return new(chosen.shape), new(rows), new(local + 1), new(experts)


_sort.register_fake(_sort_outputs)
