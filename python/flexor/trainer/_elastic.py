"""`make_elastic`, and the Trainer's methods that it overrides. The Trainer's loop and a subclass's loss stay."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator
from typing import Any, Literal, TypeVar

import torch
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer_utils import get_last_checkpoint

from ..runtime.cadence import Cadence
from ..runtime.data import MicroBatch, length_of, seed_micro_batch, seed_update
from ..runtime.parallel.trainable import Trainable
from ..runtime.runs import fingerprint
from ..runtime.runs.placement import choose_path
from ..runtime.runs.run import Run
from ..runtime.runs.timestamps import without_timestamps
from ..runtime.session import Session
from ..runtime.signals import Signal, poll
from . import _record, _support
from ._batches import Batches, emptied, plan_for
from ._item_count import WatchedCount, is_overridden, probing
from ._progress import CONVENTIONS, Progress

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

#: The arguments that say where a run ends, or which samples make a step. A checkpoint is checked against the latter.
_NOT_SETTINGS = {
    "max_steps",
    "num_train_epochs",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "data_seed",
}


def make_elastic(
    trainer: AnyTrainer,
    *,
    global_batch: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    snapshot_every: int | Literal["auto"] = "auto",
) -> AnyTrainer:
    """Make `trainer.train()` resume by itself, take snapshots, and keep its global batch at any number of workers.

    Call it on every rank, before `train`. It changes `trainer` in place, and returns it.

    Args:
        global_batch: The samples in a step, over all ranks. Default: what the Trainer's arguments give at the job's
            full size when training begins.
        checkpoint: A folder or an S3 address. Default: the job's `checkpoint.path`, else `_flexor` in `output_dir`.
            A script's later Trainers take a folder below that.
        snapshot_every: A number of steps, or "auto" for as often as adds 2% to the training time.
    """
    if isinstance(trainer, Elastic):
        raise ValueError("this Trainer is elastic already: call `make_elastic` once")
    _support.check(trainer)
    # These check the arguments now, and not only in `train`.
    Cadence(snapshot_every)
    if global_batch is None:
        length_of(trainer.train_dataset)
    else:
        plan_for(trainer, global_batch)

    kind = type(trainer)
    vars(trainer)["_flexor_settings"] = _Settings(global_batch, checkpoint, snapshot_every)
    vars(trainer)["_flexor_has_loss_flag"] = is_overridden(trainer)
    trainer.__class__ = type(kind.__name__, (Elastic, kind), {"__module__": kind.__module__})
    return trainer


@dataclasses.dataclass(frozen=True)
class _Settings:
    global_batch: int | None
    checkpoint: str | os.PathLike[str] | None
    snapshot_every: int | Literal["auto"]


@dataclasses.dataclass
class _Training:
    """What `Elastic` keeps during one call of `train`."""

    progress: Progress
    batches: Batches
    #: The script's `resume_from_checkpoint`.
    folder: str | None
    #: The step's micro-batches that are still to come.
    pending: list[MicroBatch] = dataclasses.field(default_factory=list)
    is_padding: bool = False
    prepared: Any = None
    trainable: Trainable | None = None


class Elastic(Trainer):
    """The overrides are in the order in which `train` reaches them."""

    _flexor_settings: _Settings
    _flexor: _Training
    #: Whether the script has set `model_accepts_loss_kwargs`.
    _flexor_has_loss_flag: bool

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "model_accepts_loss_kwargs":
            vars(self)["_flexor_has_loss_flag"] = True
        super().__setattr__(name, value)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **more: Any) -> Any:  # type: ignore[override]
        if trial is not None:
            raise ValueError("each trial would resume the last one: search with a Trainer that is not elastic")
        args = self.args
        settings = self._flexor_settings
        handler = self.callback_handler
        if resume_from_checkpoint is True:
            exists = args.output_dir and os.path.isdir(args.output_dir)
            resume_from_checkpoint = exists and get_last_checkpoint(args.output_dir)  # type: ignore[no-untyped-call]

        # An exception may be on one rank alone, so the clean-up is all local.
        with contextlib.ExitStack() as cleanup:
            run = _run_of(self, settings)
            cleanup.enter_context(run.training())
            session = Session(run, CONVENTIONS, settings.snapshot_every)
            cleanup.callback(session.close)
            session.open()
            progress = Progress(self, session, settings.global_batch)
            self._flexor = _Training(progress, Batches(self, progress.shares), resume_from_checkpoint or None)
            cleanup.callback(delattr, self, "_flexor")
            cleanup.enter_context(_replaced(args, gradient_accumulation_steps=progress.shares.per_step))
            cleanup.callback(setattr, args, "eval_on_start", args.eval_on_start)
            handler.callbacks.insert(0, corrections := _Corrections(self, progress))
            cleanup.callback(handler.pop_callback, corrections)
            output = super().train(**more)
            session.hand_back(progress.is_stopped, self.train_dataset, args.seed, args.device)
            return output

    def get_train_dataloader(self) -> Any:
        return self._flexor.batches if hasattr(self, "_flexor") else super().get_train_dataloader()

    def get_total_train_batch_size(self, args: Any) -> int:
        if hasattr(self, "_flexor"):
            return self._flexor.progress.shares.plan.global_batch
        return super().get_total_train_batch_size(args)

    def _init_training_state(self, max_steps: int, *rest: Any) -> tuple[int, int]:
        """The Trainer asks where to begin before it makes the optimizer, but one load must decide both."""
        super()._init_training_state(max_steps, *rest)
        training = self._flexor
        progress = self._flexor.progress
        training.prepared = super()._prepare_for_training(max_steps, training.batches, None)  # type: ignore[no-untyped-call]
        progress.resume()
        if progress.record is not None:
            self.args.eval_on_start = False
        if training.folder and progress.record is None:
            raise ValueError(
                f"Flexor cannot resume from the Trainer's own {training.folder}, whose samples came in another order: "
                "leave `resume_from_checkpoint` out, and to start from those weights load them with `from_pretrained`"
            )
        if training.folder and self.is_world_process_zero():
            step = self.state.global_step
            warnings.warn(f"`resume_from_checkpoint` has no effect: Flexor resumes from step {step}.", stacklevel=1)
        return self.state.num_train_epochs if progress.is_over else progress.shares.epoch, 0

    def _prepare_for_training(self, *_: Any) -> Any:
        return self._flexor.prepared

    def _run_epoch(self, **given: Any) -> None:  # type: ignore[override]
        """To the Trainer, what is left of an epoch is a whole one. `_Corrections` keeps `state.epoch` right."""
        shares = self._flexor.progress.shares
        steps = shares.rest_of_epoch()
        given.update(num_update_steps_per_epoch=len(steps), steps_in_epoch=len(steps) * shares.per_step)
        super()._run_epoch(**given)  # type: ignore[no-untyped-call]
        if not self.control.should_training_stop:
            shares.position = steps.stop

    def get_batch_samples(self, *given: Any, **more: Any) -> Any:
        training = self._flexor
        shares = self._flexor.progress.shares
        training.progress.before_step()
        training.pending = list(shares.of(shares.position))
        count = self._get_num_items_in_batch

        def count_without_padding(batches: list[Any], device: torch.device) -> Any:
            pairs = zip(batches, training.pending, strict=True)
            return count([emptied(batch) if micro_batch.is_padding else batch for batch, micro_batch in pairs], device)

        with (
            _replaced(self.args, average_tokens_across_devices=True),
            _replaced(self, _get_num_items_in_batch=count_without_padding),
        ):
            return super().get_batch_samples(*given, **more)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        training = self._flexor
        micro_batch = self._flexor.pending.pop(0)
        training.is_padding = micro_batch.is_padding
        if training.trainable is None:
            training.trainable = Trainable(model)
        training.trainable.follow()
        backward = self.accelerator.backward
        uses: list[str] = []
        weights: list[float] = []
        has_loss_flag = self._flexor_has_loss_flag and self.compute_loss_func is None
        if has_loss_flag:
            training.progress.uses_count = self.model_accepts_loss_kwargs
        is_probe = training.progress.uses_count is None and isinstance(num_items_in_batch, torch.Tensor)
        if is_probe:
            num_items_in_batch = WatchedCount.of(num_items_in_batch, uses)

        def weighted_backward(loss: torch.Tensor, **options: Any) -> None:
            if is_probe:
                training.progress.uses_count = bool(uses)
            weights.append(self._weight_of(micro_batch, num_items_in_batch))
            backward(loss * weights[-1], **options)

        seed_micro_batch(self.args.seed, micro_batch, self.args.device)
        # The weight has the factor for the number of ranks, which a subclass's `compute_loss` may not apply.
        with (
            _replaced(self.args, average_tokens_across_devices=False),
            _replaced(self.accelerator, backward=weighted_backward),
            probing(model) if is_probe else contextlib.nullcontext(),
        ):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if not weights:
            raise RuntimeError("Flexor cannot weight this `training_step`: have it call `self.accelerator.backward`")
        loss = loss * weights[-1]
        if not training.pending:
            seed_update(self.args.seed, micro_batch.step, self.args.device)
        training.progress.add_loss(loss)
        return loss

    def floating_point_ops(self, inputs: Any) -> int:
        return 0 if hasattr(self, "_flexor") and self._flexor.is_padding else super().floating_point_ops(inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        counted = emptied(inputs) if self._flexor.is_padding else inputs
        super()._track_num_input_tokens(counted)  # type: ignore[no-untyped-call]

    def _maybe_log_save_evaluate(self, *given: Any, **more: Any) -> None:
        """The Trainer looks at these flags next, and a callback may have set them on one rank alone."""
        super()._maybe_log_save_evaluate(*given, **more)
        control = self.control
        signals = poll(
            Signal.STOP.when(control.should_training_stop) | Signal.END_EPOCH.when(control.should_epoch_stop)
        )
        control.should_training_stop = Signal.STOP in signals
        control.should_epoch_stop = Signal.END_EPOCH in signals

    def _finalize_training(self, *given: Any) -> Any:
        # Save before `load_best_model_at_end` loads weights that no longer match the optimizer's state.
        self._flexor.progress.finish()
        return super()._finalize_training(*given)  # type: ignore[no-untyped-call]

    def _weight_of(self, micro_batch: MicroBatch, num_items_in_batch: Any) -> float:
        """What turns the Trainer's loss into this micro-batch's part of the step's, once the ranks are averaged."""
        if micro_batch.is_padding:
            return 0.0
        size = int(self.args.world_size)
        shares = self._flexor.progress.shares
        has_own_loss = self.compute_loss_func is not None
        is_offered_count = num_items_in_batch is not None and (self.model_accepts_loss_kwargs or has_own_loss)
        if is_offered_count and self._flexor.progress.uses_count is not False:
            return size  # The loss is a sum over the whole step's count of labels.
        # It is a mean over the micro-batch, which the Trainer divides by their number unless it expects a sum.
        fraction = len(micro_batch.samples) / len(shares.plan.positions(micro_batch.step))
        return size * fraction * (1 if has_own_loss or is_offered_count else shares.per_step)


class _Corrections(TrainerCallback):
    """Sets what the Trainer writes in the middle of its own methods, before any other callback sees it."""

    def __init__(self, trainer: Trainer, progress: Progress) -> None:
        self._trainer = trainer
        self._progress = progress

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if self._progress.record is not None:
            _record.restore_loss(self._trainer, self._progress.record)

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        shares = self._progress.shares
        shares.position += 1
        state.epoch = shares.position / shares.plan.steps_per_epoch


def _run_of(trainer: Trainer, settings: _Settings) -> Run:
    args = trainer.args
    folder = os.path.abspath(args.output_dir or ".")
    plan = length_of(trainer.train_dataset), settings.global_batch, args.data_seed
    arguments = args.to_dict()  # type: ignore[no-untyped-call]
    others = {name: value for name, value in arguments.items() if name not in _NOT_SETTINGS}
    limit = args.max_steps if args.max_steps > 0 else args.num_train_epochs
    label = fingerprint.label(trainer.train_dataset, without_timestamps(folder), args.seed, device=args.device)
    assert trainer.model is not None
    run = Run(trainer.model, trainer, plan, repr(others), limit, label, args.learning_rate)
    # The Trainer leaves names that begin with an underscore out of what it pushes to the Hub.
    fallback = os.path.join(folder, "_flexor")
    choose_path(run, settings.checkpoint, fallback, trainer.train_dataset)
    return run


@contextlib.contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    originals = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(originals)
