"""Finds out whether a loss uses `num_items_in_batch`. The Trainer assumes so for any model with `**kwargs`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import unwrap_peft_model

#: What wrappers do to every argument of a model. None of it reads the number.
_MOVES = {"to", "cpu", "cuda", "detach", "clone", "contiguous"}
_METADATA_READS = {
    "__get__",
    "__repr__",
    "__format__",
    "is_floating_point",
    "is_complex",
    "size",
    "dim",
    "numel",
    "record_stream",
}


def is_overridden(trainer: Trainer) -> bool:
    """Whether `model_accepts_loss_kwargs` is other than what the Trainer made it."""
    model = unwrap_peft_model(trainer.accelerator.unwrap_model(trainer.model))  # type: ignore[no-untyped-call]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(model.forward).parameters.values())
    return bool(trainer.model_accepts_loss_kwargs != getattr(model, "accepts_loss_kwargs", takes_any))


@contextlib.contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Surround the micro-batch that is watched. Compiled code cannot take a WatchedCount."""
    modules = list(model.modules())
    is_compiled = any(hasattr(each, "_orig_mod") or each._compiled_call_impl for each in modules)
    # Uncompiled, FlexAttention builds the whole matrix of scores. It never sees the count.
    attentions = [getattr(getattr(each, "config", None), "_attn_implementation", None) for each in modules]
    if "flex_attention" in attentions and not is_compiled:
        yield
        return
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            f"{error}\nFlexor ran this micro-batch uncompiled, to see if the loss divides by `num_items_in_batch`. "
            "If it fits only when compiled, set `trainer.model_accepts_loss_kwargs` after `make_elastic`"
        ) from error


class WatchedCount(Tensor):
    """A count that notes in `uses` each operation that reads it."""

    uses: list[str]

    @staticmethod
    def of(count: Tensor, uses: list[str]) -> "WatchedCount":
        watched = count.as_subclass(WatchedCount)
        watched.uses = uses
        return watched

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        uses = next(each.uses for each in leaves if isinstance(each, WatchedCount))
        name = getattr(function, "__name__", "")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            if name in _MOVES and isinstance(args[0], WatchedCount):
                return WatchedCount.of(result, uses)
        if name not in _METADATA_READS:
            uses.append(name)
        return result
