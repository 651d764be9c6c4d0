"""Keeps a search from changing anything in the user's process."""

import contextlib
import importlib
import random
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from ...strategy import StrategyError


@contextlib.contextmanager
def isolated(device: torch.device) -> Iterator[None]:
    """Restore the global random generators afterwards, and hide optimizer steps from the agent, which counts them."""
    optimizers = importlib.import_module("torch.optim.optimizer")
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        for hooks in (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks):
            undo.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


@contextlib.contextmanager
def protected(model: nn.Module) -> Iterator[None]:
    """Refuse calls of the user's original model, and discard any gradients that reach it in another way."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.enter_context(module.register_forward_pre_hook(_refuse, prepend=True))
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        yield


def _refuse(*_: Any) -> NoReturn:
    raise StrategyError("`loss_of` called the script's own model: have it call its first argument, which is a copy")
