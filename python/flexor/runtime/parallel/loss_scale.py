"""Loss scaling for fp16, on which all ranks agree however the model is divided."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.boxes import local
from .. import collectives

#: GradScaler's defaults.
_INITIAL = 2.0**16
_STEPS_TO_GROW = 2000


class LossScale:
    """Halves after a step that overflows, and doubles after 2000 that do not. Unless enabled, it does nothing.

    A GradScaler decides by the gradients that it sees, and the stages of a pipeline see different ones.
    """

    def __init__(self, device: torch.device, is_enabled: bool = True) -> None:
        self._device = device
        self._is_enabled = is_enabled
        self.factor = _INITIAL if is_enabled else 1.0
        #: Whether this, or a GradScaler in its place, is known to scale the loss.
        self.is_in_use = False
        self._good_steps = 0

    def scale(self, loss: Tensor) -> Tensor:
        self.is_in_use = True
        return loss * self.factor if self._is_enabled else loss

    @torch.no_grad()
    def unscale_(self, parameters: Iterable[Tensor]) -> bool:
        """Call it on all ranks after a step's last backward pass. It returns whether the gradients are finite.

        If any is not, all become None, so that the optimizer's step changes nothing.
        """
        if not self._is_enabled:
            return True
        parameters = list(parameters)
        if gradients := _gradients_of(parameters):
            torch._foreach_mul_(gradients, 1 / self.factor)
        if not drop_unless_finite(parameters, self._device):
            self.factor = self.factor / 2
            self._good_steps = 0
            return False
        self._good_steps = (self._good_steps + 1) % _STEPS_TO_GROW
        if not self._good_steps:
            self.factor *= 2
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"factor": self.factor, "good_steps": self._good_steps} if self._is_enabled else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The state of a run in another precision is empty, and changes nothing."""
        if state and self._is_enabled:
            self.factor = state["factor"]
            self._good_steps = state["good_steps"]


@torch.no_grad()
def drop_unless_finite(parameters: Sequence[Tensor], device: torch.device, is_loss_finite: bool = True) -> bool:
    """Return whether the loss and all ranks' gradients are finite. If not, the gradients become None."""
    # The sum keeps any infinity or NaN.
    norms = torch.nn.utils.get_total_norm(_gradients_of(parameters)).to(device, torch.float32)
    collectives.add_up([norms])
    if is_loss_finite and norms.isfinite():
        return True
    for each in parameters:
        each.grad = None
    return False


def _gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [it for each in parameters if each.grad is not None and (it := local(each.grad)).numel()]
