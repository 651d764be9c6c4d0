"""Finds a running average of the weights (an EMA) that no checkpoint holds, so that a restart would reset it.

Each library has its own class for one, and many scripts have none. So it is known by what it does: it is a tensor
with a parameter's shape, which moves part of the way to that parameter.
"""

import contextlib
import dataclasses
import gc
import math
import types
import weakref
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..checkpoint.boxes import local

#: A search walks the whole heap, so all ranks search in the same steps. The first waits a few steps, so that it does
#: not slow a recovery.
_FIRST_SEARCH = 4
_SEARCH_EVERY = 1000
#: The steps for which tensors are watched after a search. Some averages move only in every tenth.
_WATCH = 32
#: An average that gets a new tensor at each update takes a search each time. This many may follow the first.
_MAX_REPEATED_SEARCHES = 4
#: Of the watched tensors that have been freed, this many are followed: those nearest to the weights.
_MAX_FOLLOWED = 4
#: How many elements are compared.
_SAMPLE = 256


@dataclasses.dataclass
class _Candidate:
    tensor: "weakref.ref[Tensor]"
    sample: Tensor | None = None
    #: How often it has moved as an average does.
    moves: int = 0


class AverageGuard:
    """Raises when it sees such an average. It runs no collective, since a script may keep one on a single rank."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, state: Callable[[], object], advice: str) -> None:
        self._model = model
        self._optimizer = optimizer
        self._state = state
        self._advice = advice
        self._steps = 0
        self._parameter = torch.empty(0)
        #: The parameter's samples since the last search.
        self._history: list[Tensor] = []
        self._candidates: list[_Candidate] = []
        self._repeated_searches = 0

    def observe(self) -> None:
        """Call it after each step."""
        self._steps += 1
        if self._steps % _SEARCH_EVERY == _FIRST_SEARCH:
            self._search()
        if not self._candidates:
            return
        if len(self._history) > _WATCH or (weights := _sample(local(self._parameter))) is None:
            self._candidates = []
            return
        self._history.append(weights)
        self._follow_replacements(weights)
        for candidate in self._candidates:
            before = candidate.sample
            candidate.sample = _sample(candidate.tensor())
            if before is not None and candidate.sample is not None:
                candidate.moves += _is_averaging(before, candidate.sample, self._history)
        if any(candidate.moves >= 2 for candidate in self._candidates):
            self._check_is_saved()

    def _search(self) -> None:
        optimized = [each for group in self._optimizer.param_groups for each in group["params"]]
        if not (trained := [each for each in optimized if each.requires_grad and local(each).numel() > 1]):
            return
        # A matrix is best: the weights of a norm are near 1, where rounding hides a small move.
        self._parameter = max(reversed(trained), key=lambda each: each.ndim > 1)
        self._candidates = [_Candidate(weakref.ref(each)) for each in self._tensors_of_its_shape()]
        self._history = []
        self._repeated_searches = 0

    def _follow_replacements(self, weights: Tensor) -> None:
        """If a candidate has been freed, the new tensor that is nearest to it may have replaced it."""
        gone = [(each, each.sample) for each in self._candidates if each.sample is not None and each.tensor() is None]
        if not gone or self._repeated_searches == _MAX_REPEATED_SEARCHES:
            return
        self._repeated_searches += 1
        watched = {id(each.tensor()) for each in self._candidates}
        new = [(each, _sample(each)) for each in self._tensors_of_its_shape() if id(each) not in watched]
        gone.sort(key=lambda it: _distance(it[1], weights))
        for candidate, before in gone[:_MAX_FOLLOWED] if new else ():
            nearest, _ = min(new, key=lambda it: _distance(it[1], before))
            candidate.tensor = weakref.ref(nearest)

    def _tensors_of_its_shape(self) -> list[Tensor]:
        """All tensors with the parameter's shape, but for the model's and the optimizer's."""
        optimized = [each for group in self._optimizer.param_groups for each in group["params"]]
        gradients = (each.grad for each in optimized if each.requires_grad)
        moments = (each for state in self._optimizer.state.values() for each in state.values())
        ours = [*self._model.parameters(), *optimized, *gradients, *moments]
        known = {id(each) for each in ours} | {id(getattr(each, "_local_tensor", None)) for each in ours}
        shape = local(self._parameter).shape
        kinds = (Tensor, nn.Parameter)
        others = [each for each in gc.get_objects() if type(each) in kinds and id(each) not in known]
        return [each for each in others if not each.is_nested and each.shape == shape and each.is_floating_point()]

    def _check_is_saved(self) -> None:
        """If one of the moving tensors is saved, all pass: a snapshot's copy of an average moves in the same way."""
        tensors = [candidate.tensor() for candidate in self._candidates if candidate.moves]
        self._candidates = []
        if {_address(each) for each in tensors}.isdisjoint(_addresses_in(self._state()) - {None}):
            raise RuntimeError(
                "the script keeps a running average of the weights that no checkpoint holds, "
                f"so a fault or a resize would begin it again: {self._advice}"
            )


def _is_averaging(before: Tensor, after: Tensor, history: list[Tensor]) -> bool:
    """The script may update it before the optimizer's step or after. A plain copy, however late, is no average."""
    if before.shape != history[-1].shape or after.shape != before.shape or torch.equal(before, after):
        return False
    if any(torch.equal(after, weights.to(after.dtype)) for weights in history):
        return False
    return any(_lies_between(before, after, weights) for weights in history[-2:])


def _lies_between(before: Tensor, after: Tensor, weights: Tensor) -> bool:
    """Whether all elements have moved the same small fraction of the way from `before` to `weights`.

    Rounding errors are allowed, as long as they are much smaller than the move.
    """
    move = after.double() - before.double()
    gap = weights.double() - before.double()
    share = (move @ gap) / (gap @ gap)
    errors = [torch.finfo(each.dtype).eps * each.double().norm() for each in (after, weights)]
    tolerance = min(2 * (errors[0] + share * errors[1]), move.norm() / 5)
    return bool(0 < share < 0.5 and (move - share * gap).norm() <= tolerance)


def _distance(sample: Tensor | None, other: Tensor) -> float:
    if sample is None or sample.shape != other.shape:
        return math.inf
    return float((sample.double() - other.double()).norm().nan_to_num(math.inf))


def _sample(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or _address(tensor) is None:
        return None
    corner = tensor.detach()
    while corner.ndim > 1 and corner.numel() > _SAMPLE * corner.shape[0]:
        corner = corner[0]
    return corner[:_SAMPLE].flatten()[:_SAMPLE].to("cpu", copy=True)


def _address(tensor: Tensor | None) -> int | None:
    """Its storage's address, unless that is freed or is memory that PyTorch does not own, which may be unmapped."""
    with contextlib.suppress(RuntimeError):  # A sparse tensor, for one, has no storage.
        if tensor is not None and not tensor.is_meta and (storage := tensor.untyped_storage()).resizable():
            return storage.data_ptr() if storage.nbytes() else None
    return None


def _addresses_in(root: object) -> set[int | None]:
    """The addresses of all tensors that `root` refers to. Classes and functions would lead to globals."""
    seen = set()
    addresses = set()
    pending = [root]
    while pending:
        item = pending.pop()
        if id(item) in seen or issubclass(type(item), type | types.ModuleType | types.FunctionType | types.FrameType):
            continue
        seen.add(id(item))
        if type(item) in (Tensor, nn.Parameter):
            addresses.add(_address(item))  # type: ignore[arg-type]
        else:
            pending += gc.get_referents(item)
    return addresses
