"""Ends a run whose loss is no longer a number, and lets one go on that has only met a bad batch."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from ..checkpoint.boxes import local
from . import collectives
from .signals import Signal, poll

#: A run has diverged after this many steps in a row whose loss is not finite, or after fewer if they are its last.
PATIENCE = 10
PATIENCE_AT_THE_END = 3


class Divergence:
    """All ranks call each method with the same step and `is_finite`, and so raise together."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        #: The latest steps in a row whose loss was not finite.
        self._steps: list[int] = []

    @property
    def is_suspected(self) -> bool:
        """Whether the latest step's loss was not finite."""
        return bool(self._steps)

    def observe(self, step: int, is_finite: bool, parameters: Iterable[Tensor]) -> None:
        """After the optimizer's step. The parameters are read only if the loss was not finite."""
        if is_finite:
            self._steps.clear()
            return
        self._steps.append(step)
        self._check(step, parameters, PATIENCE)
        if len(self._steps) == 1 and collectives.rank() == 0:
            warnings.warn(f"Step {step} has a loss that is not finite: nothing is saved until one is.", stacklevel=2)

    def check_result(self, last_step: int, parameters: Iterable[Tensor]) -> None:
        """Check the parameters after the last step, since no later loss will show what that did to them."""
        self._check(last_step, parameters, PATIENCE_AT_THE_END)

    def _check(self, step: int, parameters: Iterable[Tensor], patience: int) -> None:
        first = self._steps[0] if self._steps else step
        if len(self._steps) >= patience:
            symptom = f"the loss has not been finite for {len(self._steps)} steps"
        elif poll(Signal.NAN.when(_has_nan(parameters))):
            symptom = "its loss is not finite, and parameters are now NaN" if self._steps else "parameters are NaN"
        else:
            return
        raise FloatingPointError(f"training has diverged at step {first}: {symptom}. {self._advice}")


@torch.no_grad()
def _has_nan(parameters: Iterable[Tensor]) -> bool:
    """The infinity norm is NaN only if an element is, also beside infinities. It needs no copy of the tensor."""
    trained = [part for each in parameters if each.requires_grad and (part := local(each)).numel()]
    return any(torch.linalg.vector_norm(each, torch.inf).isnan() for each in trained)
