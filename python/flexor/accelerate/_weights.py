"""Gives a model initial weights that depend on neither the rank nor the strategy."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..runtime.seeding import derive
from ..strategy import StrategyError
from . import _transformers
from ._grid import gather

InitWeights = Callable[[nn.Module], object]


@torch.no_grad()
def take_from_rank_0(model: nn.Module, device: torch.device) -> None:
    """Broadcast rank 0's tensors. They go through `device` one at a time, since the whole model may not fit there."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if not tensor.is_meta and tensor.numel() and dist.get_world_size() > 1:
            staged = tensor.detach().to(device).contiguous()
            dist.broadcast(staged.view(-1).view(torch.uint8), src=0)
            tensor.copy_(staged)


class Materializer:
    """Materialises the tensors that are on the meta device, a layer at a time. The constructor is collective.

    Each module is initialised unsharded, on the CPU, with a seed derived from its name and rank 0's `manual_seed`.
    """

    def __init__(self, model: nn.Module, init_weights: InitWeights | None) -> None:
        #: Where each missing tensor belongs. A tied one has several places.
        self._places: dict[Tensor, list[tuple[nn.Module, str]]] = defaultdict(list)
        for module in model.modules():
            for name, tensor in _own_tensors(module):
                if tensor.is_meta:
                    self._places[tensor].append((module, name))
        if init_weights and not self._places:
            raise StrategyError(
                '`init_weights` is for a model on the meta device: build it under `with torch.device("meta")`, '
                "or leave `init_weights` out"
            )
        self._names = {module: name for name, module in model.named_modules()}
        self._initializers = (
            dict.fromkeys(self._names, init_weights) if init_weights else _transformers.initializers(model)
        )
        self._seed = gather(torch.initial_seed())[0]

    @torch.no_grad()
    def fill(self, root: nn.Module, excluded: Collection[nn.Module] = ()) -> None:
        """Initialise the meta tensors in `root`, except in the `excluded` modules. Children come before parents."""
        made: dict[tuple[nn.Module, str], Tensor] = {}
        touched: set[nn.Module] = set()
        for module in dict.fromkeys(_children_first(root, excluded)):
            # A tied tensor is missing only from the first module that has it.
            missing = {name: each for name, each in _own_tensors(module) if each.is_meta}
            if missing or not touched.isdisjoint(module.children()):
                made |= {(module, name): self._allocate(each) for name, each in missing.items()}
                touched.add(module)
                self._initialize(module)
        for (module, name), tensor in made.items():
            if getattr(module, name) is tensor and _is_unset(tensor):
                path = f"{self._names[module]}.{name}".lstrip(".")
                raise StrategyError(
                    f"`{path}` is on the meta device, and nothing initialises it: set it in a `reset_parameters` "
                    f"method of {type(module).__name__}, or in `init_weights`"
                )

    def _allocate(self, absent: Tensor) -> Tensor:
        tensor = _blank(absent)
        for module, name in self._places[absent]:
            setattr(module, name, tensor)
        return tensor

    def _initialize(self, module: nn.Module) -> None:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(derive(self._seed, "weights", self._names[module]))
            (self._initializers.get(module) or _reset)(module)


def _reset(module: nn.Module) -> None:
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()


def _blank(like: Tensor) -> Tensor:
    """A floating-point tensor starts as NaN, so that `_is_unset` can tell whether anything has initialised it."""
    blank = torch.full(like.shape, math.nan if like.is_floating_point() else 0, dtype=like.dtype, device="cpu")
    return nn.Parameter(blank, like.requires_grad) if isinstance(like, nn.Parameter) else blank


def _is_unset(tensor: Tensor) -> bool:
    return bool(tensor.isnan().any()) if tensor.is_floating_point() else tensor._version == 0 and not tensor.any()


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)


def _children_first(module: nn.Module, excluded: Collection[nn.Module]) -> Iterator[nn.Module]:
    if module not in excluded:
        for child in module.children():
            yield from _children_first(child, excluded)
        yield module
