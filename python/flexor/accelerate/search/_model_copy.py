"""A copy of the user's model to try strategies on, which takes no memory until a strategy has sharded it."""

import copy
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...strategy import StrategyError
from .._sharding import MakeOptimizer
from .._weights import InitWeights


class ModelCopy:
    """Its parameters are on the meta device, and `init_weights` gives them the original's values."""

    def __init__(self, original: nn.Module, make_optimizer: MakeOptimizer, init_weights: InitWeights | None) -> None:
        self._original = original
        self._make_optimizer = make_optimizer
        is_materialized = not any(each.is_meta for each in itertools.chain(original.parameters(), original.buffers()))
        blanks = {
            id(each): _blank(each) for each in original.parameters() if is_materialized and type(each) is nn.Parameter
        }
        self.init_weights = self._copy_weights if blanks else init_weights
        try:
            self.model = copy.deepcopy(original, blanks)
        except TypeError as error:
            raise StrategyError(
                f"dry runs need a copy of the model, and `copy.deepcopy` says: {error}. Name a strategy, or leave "
                "`loss_of` and `sample_batch` out"
            ) from error
        self._sources = dict(zip(self.model.modules(), original.modules(), strict=True))

    def make_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        """The user's function may refer to the original model's parameters, for example to group them by name."""
        optimizer = self._make_optimizer(parameters)
        names: dict[Tensor, str] = {each: name for name, each in self._original.named_parameters()}
        if not isinstance(optimizer, Optimizer) or names.keys().isdisjoint(_parameters_of(optimizer)):
            return optimizer
        groups = [
            {**group, "params": [self.model.get_parameter(names[it]) if it in names else it for it in group["params"]]}
            for group in optimizer.param_groups
        ]
        return type(optimizer)(groups)  # type: ignore[call-arg]

    def _copy_weights(self, module: nn.Module) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            parameter.copy_(self._sources[module].get_parameter(name))


def _blank(parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])
