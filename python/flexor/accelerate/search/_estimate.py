"""Estimates a rank's memory under a candidate, without activations. Only dry runs measure those."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import _tensor
from .._architecture import Architecture, find, layers_of, self_contained
from ._candidates import Candidate
from ._model_copy import ModelCopy

#: Bytes of optimizer state per byte of trained parameters, if that cannot be measured. This is Adam's ratio.
DEFAULT_STATE_RATIO = 2.0


@dataclass(frozen=True)
class Estimator:
    model: nn.Module
    architecture: Architecture
    #: Bytes of optimizer state per byte of trained parameters.
    state: float
    per_pod: int

    def bytes(self, candidate: Candidate, ranks: int) -> int:
        """Weights, gradients, the optimizer's state, buffers, and what FSDP2 gathers at a time."""
        data = ranks // candidate.tensor
        experts = self._experts()
        split = {
            it for module in _tensor.plan(self.model, self.architecture, candidate.tensor) for it in module.parameters()
        }
        shards = {"none": 1, "hsdp": min(self.per_pod, data)}.get(candidate.sharding, data)
        is_full = candidate.sharding in ("fsdp", "hsdp")

        total = float(sum(each.nbytes for each in self.model.buffers()))
        gathered: dict[Tensor, float] = {}
        for each in self.model.parameters():
            among = candidate.expert if each in experts else 1
            part = each.nbytes / (candidate.tensor * among if each in split or each in experts else 1)
            shard = part / max(shards / among, 1)
            gathered[each] = part * (1 + each.requires_grad)
            total += (shard if is_full else part) * (1 + each.requires_grad) + shard * self.state * each.requires_grad
        return round(total + (self._gathered_at_once(gathered) if is_full else 0))

    def _experts(self) -> set[Tensor]:
        return {it for module in find(self.model, self.architecture.experts).values() for it in module.parameters()}

    def _gathered_at_once(self, sizes: dict[Tensor, float]) -> float:
        """FSDP2's peak: the parameters outside the layers, which stay gathered, plus the largest layer."""
        layers = layers_of(self.model, self.architecture)
        units = [sum(sizes[it] for it in layers[name].parameters()) for name in self_contained(self.model, layers)]
        return sum(sizes.values()) - sum(units) + max(units, default=0)


def optimizer_state(make_copy: Callable[[], ModelCopy]) -> float:
    """Bytes of optimizer state per byte of trained parameters, measured with one step on the meta device."""
    try:
        model_copy = make_copy()
        parameters = list(model_copy.model.to("meta").parameters())
        trained = [each for each in parameters if each.requires_grad]
        optimizer = model_copy.make_optimizer(parameters)
        for parameter in trained:
            parameter.grad = torch.empty_like(parameter)
        optimizer.step()
    except Exception:  # Fused steps need a real device, and some optimizers read values back.
        return DEFAULT_STATE_RATIO
    return _bytes(value for state in optimizer.state.values() for value in state.values()) / _bytes(trained)


def _bytes(values: Iterable[object]) -> int:
    return sum(each.nbytes for each in values if isinstance(each, Tensor))
