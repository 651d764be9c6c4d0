"""Adds to FSDP2 what a training loop needs: unused parameters, evaluation, and accumulation with no reduction."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import RemovableHandle


class UnusedParameters:
    """Gives zeros to the parameters of a unit that a backward pass leaves out, and remembers which those are.

    FSDP2 reduces whichever of a unit's gradients exist, end to end in one buffer. If those differ between ranks, it
    crashes or, where the sizes happen to agree, adds up the gradients of different parameters.
    """

    def __init__(self, units: list[nn.Module]) -> None:
        self._filled: set[Tensor] = set()
        self._reached: set[Tensor] = set()
        self._hooks: dict[nn.Module, RemovableHandle] = {}
        for unit in units:
            watch = functools.partial(self._watch, dict(unit.named_parameters()))
            self._hooks[unit] = unit.register_forward_pre_hook(watch)

    def take_unused(self) -> set[Tensor]:
        """The sharded parameters that got only such zeros from this rank since the last call."""
        unused = self._filled - self._reached
        self._filled = set()
        self._reached = set()
        return unused

    def close(self) -> None:
        for hook in self._hooks.values():
            hook.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _watch(self, sharded: dict[str, Tensor], unit: nn.Module, _inputs: object) -> None:
        # Gradients go to the gathered parameters, which the unit shows only while it runs. They are never replaced.
        if not torch.is_grad_enabled():
            return
        self._hooks.pop(unit).remove()
        pairs = [
            (sharded[name], gathered)
            for name, gathered in unit.named_parameters()
            if gathered.requires_grad and gathered is not sharded.get(name, gathered)
        ]
        if pairs:
            fill = functools.partial(self._fill, pairs)
            self._hooks[unit] = register_multi_grad_hook([gathered for _, gathered in pairs], fill)

    def _fill(self, pairs: Sequence[tuple[Tensor, Tensor]], gradients: Sequence[Tensor | None]) -> None:
        for (sharded, gathered), gradient in zip(pairs, gradients, strict=True):
            if gradient is not None:
                self._reached.add(sharded)
            elif gathered.grad is None:
                gathered.grad = torch.zeros_like(gathered)
                self._filled.add(sharded)


def reshard_after_evaluation(units: Sequence[Any]) -> list[RemovableHandle]:
    """FSDP2 leaves some units gathered until a backward pass, and shows copies in place of their parameters.

    Clipping, freezing and a new group of the optimizer would all take the copies. The first unit must be the outermost.
    """
    hooks = []
    remaining = list(units)
    while remaining:
        within = set(remaining[0].modules())
        hook = functools.partial(_reshard_unless_training, [each for each in remaining if each in within])
        hooks.append(remaining[0].register_forward_hook(hook))
        remaining = [each for each in remaining if each not in within]
    return hooks


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _reshard_unless_training(units: Sequence[Any], *_: object) -> None:
    if not torch.is_grad_enabled():
        for unit in units:
            unit.reshard()


@contextlib.contextmanager
def unreduced_in(units: Sequence[Any]) -> Iterator[None]:
    """FSDP2's `no_sync`. The parameters also stay gathered for the next micro-batch."""

    def set_all(is_last: bool) -> None:
        for unit in units:
            unit.set_requires_gradient_sync(is_last, recurse=False)
            unit.set_reshard_after_backward(is_last, recurse=False)

    set_all(False)
    try:
        yield
    finally:
        set_all(True)
