"""What a Trainer knows beside its model, optimizer and scheduler, as plain values that fit any number of ranks."""

import collections
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from transformers import Trainer
from transformers.trainer_callback import ExportableState

#: The fields of TrainerState that training changes. The others follow from the arguments and the rank.
_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)

Record = dict[str, Any]


def take(trainer: Trainer, unlogged_loss: float, unlogged_flos: float) -> Record:
    """The Trainer adds up loss and operations on each rank between logs. The arguments are those of all ranks."""
    state = {name: getattr(trainer.state, name) for name in _FIELDS}
    state["total_flos"] += unlogged_flos
    return {
        "state": state,
        "callbacks": {name: callback.state() for name, callback in _exportable(trainer)},
        "loss": {
            "logged": trainer._total_loss_scalar,
            "logged_at": trainer._globalstep_last_logged,
            "unlogged": unlogged_loss,
        },
    }


def restore(trainer: Trainer, record: Record) -> None:
    vars(trainer.state).update(record["state"])
    if (best := trainer.state.best_model_checkpoint) and not os.path.isdir(best):
        # The Trainer may have removed it for a better one after the snapshot, and will then find that one again.
        warnings.warn(f"The best checkpoint so far, {best}, is gone. Do all pods share `output_dir`?", stacklevel=1)
        trainer.state.best_model_checkpoint = None
    for name, callback in _exportable(trainer):
        if name in record["callbacks"]:
            # In place, since the script may hold the callback too.
            vars(callback).update(vars(type(callback).from_state(record["callbacks"][name])))


def restore_loss(trainer: Trainer, record: Record) -> None:
    """This comes later than `restore`, because the Trainer clears these just before it begins."""
    loss = record["loss"]
    trainer._total_loss_scalar = loss["logged"]
    trainer._globalstep_last_logged = loss["logged_at"]
    trainer._tr_loss.fill_(loss["unlogged"])


def named_callbacks(trainer: Trainer, is_wanted: Callable[[object], bool]) -> Iterator[tuple[str, Any]]:
    """Each is named by its class and its number among the wanted ones of that class."""
    seen: collections.Counter[str] = collections.Counter()
    for callback in filter(is_wanted, trainer.callback_handler.callbacks):
        seen[kind := type(callback).__name__] += 1
        yield f"{kind} {seen[kind]}", callback


def _exportable(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    return named_callbacks(trainer, lambda callback: isinstance(callback, ExportableState))
