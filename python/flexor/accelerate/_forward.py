"""Changes what a module does in place, so that its parameters keep their names."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Replace the module's `forward` by `wrapper(forward, *args, **kwargs)`. Its hooks run outside the wrapper."""
    module.forward = functools.update_wrapper(functools.partial(wrapper, module.forward), module.forward)


def wrap_forward_within_layer(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Like `wrap_forward`, for a module inside a layer that may be compiled.

    It changes the module's class instead. If `forward` were set on the instance, torch.compile would compile each layer
    separately.
    """
    if inner := vars(module).get("_flexor_wrapper"):
        vars(module)["_flexor_wrapper"] = functools.partial(_nested, wrapper, inner)
        return
    vars(module)["_flexor_wrapper"] = wrapper
    kind: type = type(module)
    module.__class__ = _wrapper_subclass(kind)


def compile_forward(module: nn.Module) -> None:
    """Compile `forward` and keep it a bound method. Otherwise a deep copy would still call the original module."""
    if isinstance(forward := module.forward, MethodType):
        module.forward = MethodType(torch.compile(forward.__func__), forward.__self__)
    else:
        module.forward = torch.compile(forward)


@contextlib.contextmanager
def parameters_as(module: nn.Module, view: Callable[[Any], Tensor]) -> Iterator[None]:
    """Let the module compute with a differentiable `view` of each of its own parameters."""
    table: dict[str, Any] = module._parameters
    own = {name: each for name, each in table.items() if each is not None}
    table.update({name: view(each) for name, each in own.items()})
    try:
        yield
    finally:
        table.update(own)


def _nested(outer: Any, inner: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return outer(functools.partial(inner, forward), *args, **kwargs)


@functools.cache
def _wrapper_subclass(kind: Any) -> type[nn.Module]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._flexor_wrapper(functools.partial(kind.forward, self), *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward})
