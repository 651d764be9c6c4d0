"""One stage of a pipeline, as a model that receives activations and sends its own on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from ..strategy import StrategyError
from ._architecture import Architecture
from ._cut import OuterModules, StandIn, shape_only
from ._forward import wrap_forward
from ._grid import Grid
from ._link import Activations, Link, run_and_wait
from ._routers import Routers

T = TypeVar("T")


class Stage:
    """The constructor cuts the model in place. Call `add_hooks` after the model has been sharded."""

    def __init__(
        self,
        model: nn.Module,
        architecture: Architecture,
        layers: Mapping[str, nn.Module],
        split: Sequence[int],
        grid: Grid,
        dtype: torch.dtype | None,
    ) -> None:
        self.index = grid.stage
        self.count = grid.mesh.pipeline
        self.device = grid.device
        self.is_first = self.index == 0
        self.is_last = self.index == self.count - 1
        self.link = Link(grid)
        self._arrived: Activations | None = None
        self._outgoing: Activations | None = None
        self._is_scheduled = False
        #: The received hidden state, the copy that the model got, and that copy's version. They are kept until the
        #: stage's first layer is called.
        self._first_input: tuple[Tensor, Tensor, int] | None = None

        buffers = {module: dict(module._buffers) for module in model.modules()}
        outer = OuterModules(model, architecture, self.count)
        #: The stages that hold each parameter that this one shares.
        self.shared = {name: stages for name, stages in outer.shared.items() if self.index in stages}
        for name, stages in outer.stages_of.items():
            if self.index not in stages:
                model.set_submodule(name, shape_only(model.get_submodule(name), dtype, self.device))
        start = sum(split[: self.index])
        stop = sum(split[: self.index + 1])
        forwards = {start - 1: self._emit_received, stop: self._end_stage}
        for position, (name, layer) in enumerate(layers.items()):
            if not start <= position < stop:
                model.set_submodule(name, StandIn(layer, forwards.get(position, _skip)))
        # A module that layers share, such as a rotary embedding, was moved to the meta device with the other stages'
        # layers. Restore its buffers.
        for module in model.modules():
            module._buffers.update(buffers.get(module, {}))
        self._first_layer = list(layers.values())[start]
        self._routers = Routers(model)

    def add_hooks(self, model: nn.Module) -> None:
        """Make the model's forward pass begin and end at this stage's boundaries.

        FSDP2's hooks need `forward` to return normally. So `_EndOfStage` is caught inside the hooks, and raised again
        after them.
        """
        wrap_forward(model, self._run_to_end_of_stage)
        model.register_forward_pre_hook(self._before, prepend=True)
        model.register_forward_hook(self._after)
        self._first_layer.register_forward_pre_hook(self._check_is_unchanged, prepend=True)

    def run(self, script: Callable[[], T], arrived: Activations | None) -> T | Activations:
        """Run `script`, which calls the model. Only the last stage finishes it. The others return their activations."""
        self._arrived = arrived
        self._is_scheduled = True
        try:
            result = script()
        except _EndOfStage as end:
            return end.activations
        finally:
            is_unused = self._arrived is not None
            self._arrived = None
            self._is_scheduled = False
        if is_unused or not self.is_last:
            raise StrategyError("in a pipeline, `loss_of` must call the model, and that must run all its layers")
        return result

    def _before(self, _: nn.Module, _inputs: object) -> None:
        if self._is_scheduled:
            if not self.is_first and self._arrived is None:
                raise StrategyError("`loss_of` called the model twice, and a pipeline runs it once for a micro-batch")
        elif torch.is_grad_enabled():
            raise StrategyError(
                "this model is one stage of a pipeline: train it with flexor.Loop and `step.run(loss_of)`, "
                "and call it yourself only under `torch.no_grad()`"
            )
        elif not self.is_first:
            self._arrived = self.link.receive_header()
            run_and_wait(self.link.receives(self._arrived.tensors, self.index - 1))

    def _emit_received(self, *_args: object, **_kwargs: object) -> Tensor:
        activations = self._arrived
        self._arrived = None
        if activations is None:
            raise StrategyError("a pipeline runs its layers once, in a call of the whole model")
        activations.restore_random(self.device)
        # These are copies, since a layer may change its input in place.
        hidden, *self._routers.logits = (each.to(self.device, copy=True) for each in activations.tensors)
        self._first_input = activations.tensors[0], hidden, _version(hidden)
        return hidden

    def _check_is_unchanged(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        """Refuse a model that changes the hidden state between layers. Both stages at a cut would run that code."""
        first_input = self._first_input
        self._first_input = None
        if first_input is None:
            return
        (arrived, hidden, version) = first_input
        given = next(iter(inputs), None)
        if not ((given is hidden and _version(hidden) == version) or _is_equal(given, arrived)):
            raise StrategyError(
                "the model changes the hidden state between two layers, which a pipeline would do twice where it is "
                "cut: move that into the layers, and have each return one tensor"
            )

    def _end_stage(self, hidden: object = None, /, *_args: object, **_kwargs: object) -> NoReturn:
        if not isinstance(hidden, Tensor):
            raise StrategyError("in a pipeline, each layer must take one tensor as its first argument, and return one")
        raise _EndOfStage(Activations.pack([hidden, *self._routers.take()], self.device))

    def _run_to_end_of_stage(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except _EndOfStage as end:
            self._outgoing = end.activations
            return end.activations.tensors

    def _after(self, _: nn.Module, _inputs: object, output: Any) -> Any:
        activations = self._outgoing
        self._outgoing = None
        if activations:
            activations.tensors = output  # The hooks may have replaced them.
        if self._is_scheduled:
            if activations:
                raise _EndOfStage(activations)
            return output
        if activations:
            self.link.send_header(activations)
            run_and_wait(self.link.sends(activations.tensors, self.index + 1))
            self.link.flush()
        return self.link.from_last(output)


class _EndOfStage(BaseException):
    """Ends a forward pass after the stage's last layer. The script's `except Exception` does not catch it."""

    def __init__(self, activations: Activations) -> None:
        self.activations = activations


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _is_equal(given: object, expected: Tensor) -> bool:
    if not isinstance(given, Tensor) or given.shape != expected.shape:
        return False
    return torch.allclose(given, expected.to(given), rtol=0, atol=0, equal_nan=True)


def _skip(hidden: object = None, /, *_args: object, **_kwargs: object) -> object:
    return hidden
