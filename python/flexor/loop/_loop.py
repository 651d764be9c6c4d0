"""`flexor.Loop`: it yields the steps to the script, and drives a session between them."""

import contextlib
import dataclasses
import functools
import inspect
import os
import warnings
import weakref
from collections.abc import Generator, Iterator
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..checkpoint import default_path
from ..runtime import collectives, resizable_group
from ..runtime.data import Collate, MicroBatchDataset, Plan, Samples, check_integer, length_of, seed_step
from ..runtime.membership import GroupAbortedError
from ..runtime.runs import fingerprint, job
from ..runtime.runs.placement import choose_path
from ..runtime.runs.run import MEMORY, Run, history
from ..runtime.session import Session, Vote
from ..runtime.signals import Signal, poll
from . import _early_exit, _exact, _guards, _in_place
from ._gradients import Gradients
from ._in_place import InPlace
from ._layout import Layout
from ._loader import BatchLoader
from ._state import CONVENTIONS, LoopState, settings_of
from ._step import Step, StepContext
from ._timer import MicroBatchTimer
from ._totals import StepResult
from ._unsaved import OptimizerGuard

#: How long a rank that breaks out before a step's end waits for the others to do the same.
_BREAK_TIMEOUT = timedelta(seconds=60)


class Loop:
    """Trains on a fixed global batch at any number of ranks. Make it on all of them, with the same arguments.

    Making it loads the latest checkpoint into `model`, `optimizer`, `scaler` and `state`.

    Args:
        model: What `auto_accelerate` returned, or a module on its device: plain, or under DDP, `fully_shard` or
            `torch.compile`.
        dataset: Anything with `__len__` and `__getitem__`.
        global_batch: The samples in a step, over all ranks.
        micro_batch: The samples in a forward pass.
        steps: Where to end, counted from the start of training. Give this or `epochs`.
        seed: Decides the order of the samples, and all random numbers inside the loop.
        checkpoint: A folder or an S3 address. The default is the job's `spec.checkpoint.path`, and for a script's later
            loops a folder below it.
        snapshot_every: A number of steps, or "auto" for as often as adds 2% to the training time.
        drop_last: Leave out an epoch's remainder, which otherwise makes a shorter step.
        workers: Processes that load this rank's batches ahead of time.
        state: More to save and resume, such as a scheduler. Plain values are replaced in this very dict.
        scaler: Scales the loss in `step.backward`. The script calls its `step` and `update`.
        exact: Make the weights the same to the bit at any number of ranks. Not for FSDP2.
        balance: Give faster ranks more micro-batches, where the model lets ranks run unequally many.
        on_divergence: With "skip", a step whose loss or gradients are not finite changes no parameter.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        dataset: Samples,
        *,
        global_batch: int,
        micro_batch: int,
        steps: int | None = None,
        epochs: int | None = None,
        seed: int = 0,
        checkpoint: str | os.PathLike[str] | None = None,
        snapshot_every: int | Literal["auto"] = "auto",
        shuffle: bool = True,
        drop_last: bool = False,
        collate_fn: Collate | None = None,
        workers: int = 0,
        state: dict[str, Any] | None = None,
        scaler: GradScaler | None = None,
        exact: bool = False,
        balance: bool = True,
        on_divergence: Literal["fail", "skip"] = "fail",
    ) -> None:
        self._plan = Plan(length_of(dataset), global_batch, micro_batch, seed, bool(shuffle), bool(drop_last))
        #: The number of finished steps at which the loop ends.
        self.steps = _total_steps(self._plan, steps, epochs)
        self._dataset = dataset
        self._micro_batches = MicroBatchDataset(dataset, collate_fn, seed)
        self._workers = check_integer("workers", workers, minimum=0)
        if on_divergence not in ("fail", "skip"):
            raise ValueError(f'`on_divergence` is {on_divergence!r}, and must be "fail" or "skip"')
        self._skips = on_divergence == "skip"
        self._layout = Layout(model)
        self._layout.check(optimizer)
        if exact:
            _exact.check(self._layout)
        else:
            self._layout.warn_of_running_statistics()
        self._layout.choose_scaler(scaler)
        self._optimizer = optimizer
        self._scaler = scaler
        self._exact = exact
        self._balances = bool(balance) and not self._layout.is_lockstep
        self._in_place: InPlace | None = None
        self._has_begun = False
        self._is_stopping = False
        #: Whether the optimizer has stepped in the current step.
        self._has_updated = False
        self._step: Step | None = None
        self._optimizers: OptimizerGuard | None = None
        self._has_new_optimizer = False
        self._has_left_snapshot_out = False

        _check_ranks_agree({**dataclasses.asdict(self._plan), "steps": self.steps}, self._layout.device)
        run = self._describe_run()
        self._session = Session(run, CONVENTIONS, snapshot_every)
        extras = {} if state is None else state
        self._state = LoopState(self._session, self._layout, optimizer, scaler, extras, self._plan)
        choose_path(run, checkpoint, MEMORY if job.has_agent() else None, dataset)
        if not (checkpoint or default_path()) and collectives.rank() == 0:
            _warn_of_no_storage(has_memory=run.path is not None)
        self._is_first_loop = history == [run]
        world = resizable_group.default()
        is_joining = resizable_group.is_joining()
        if world and is_joining:
            self._in_place = InPlace(world, self._session, self._layout, self._state, self.steps)
            self._in_place.join()
        else:
            self._session.open()
        if not self._state.resume(keeps_micro_batch=exact or is_joining):
            self._layout.align_parameters()
            self._layout.align_buffers()

    @property
    def finished_steps(self) -> int:
        """Including those before a restart."""
        return self._session.finished_steps

    @property
    def steps_per_epoch(self) -> int:
        return self._plan.steps_per_epoch

    def stop(self) -> None:
        """Make the current step the last, on all ranks. One rank's call is enough."""
        if self._in_place and self._step and self._step._current:
            self._step._asks_to_stop = True  # It may rest on a collective that has failed, so a retry takes it back.
        else:
            self._is_stopping = True

    def __iter__(self) -> Iterator[Step]:
        steps = self._iterate()
        _early_exit.check_at_exit(weakref.ref(steps), self._session.run)
        return steps

    def _describe_run(self) -> Run:
        optimizer = self._optimizer
        plan = dataclasses.replace(self._plan, micro_batch=1)  # A run stays the same with another micro-batch.
        settings = type(optimizer).__name__, repr(settings_of(optimizer))
        label = fingerprint.label(self._dataset, plan, _numbers_of(optimizer), device=self._layout.device)
        return Run(self._layout.model, optimizer, plan, settings, self.steps, label, _rate_of(optimizer))

    def _iterate(self) -> Generator[Step, None, None]:
        if self._has_begun:
            raise RuntimeError("a Loop runs once: for several passes over the data, give it `epochs`")
        self._has_begun = True
        session = self._session
        # An exception may be on one rank alone, so the clean-up is all local.
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(session.run.training())
            cleanup.callback(self._state.release)
            self._state.begin()
            self._begin_session()
            context = self._set_up_steps(cleanup)
            optimizers = self._guard_optimizers(cleanup)
            self._is_stopping = session.is_stopped(self._is_stopping)
            while not self._is_over():
                if self._in_place:
                    self._in_place.between_steps()
                optimizers.step = self.finished_steps
                step = self._begin_step(context)
                try:
                    yield step
                except GeneratorExit:
                    if (frame := inspect.currentframe()) and _early_exit.is_deliberate(frame.f_back):
                        self._break_out(step)
                    raise
                result = step._result_for("the loop went on")
                self._end_step(result)
                if not (self._is_over() or (self._in_place and self._in_place.has_recovered)):
                    with self._tolerating_faults():
                        self._between_steps(result.vote)
                    context.loader.rebalance(result, self.finished_steps)
            self._finish()

    def _begin_session(self) -> None:
        is_resizable = resizable_group.script.is_resizable
        obstacle = _in_place.obstacle(self._layout, self._state) if is_resizable else None
        if (world := resizable_group.default()) and not obstacle and not self._in_place:
            self._in_place = InPlace(world, self._session, self._layout, self._state, self.steps)
        channel = self._in_place.channel if self._in_place else None
        self._session.begin(self.steps, self._layout.model, self._optimizer, self._state.current, channel, obstacle)
        if self._in_place:
            self._in_place.begin(_in_place.joiner_obstacle(self._is_first_loop))

    def _set_up_steps(self, cleanup: contextlib.ExitStack) -> StepContext:
        layout = self._layout
        cleanup.enter_context(self._optimizer.register_step_pre_hook(self._before_update))
        cleanup.enter_context(self._optimizer.register_step_post_hook(self._record_update))
        guard = _guards.CollectiveGuard()
        if (layout.size > 1 or self._in_place) and not (layout.is_lockstep or layout.partition):
            cleanup.enter_context(guard.watching())
        if layout.pipeline:
            cleanup.enter_context(_guards.no_clipping_by_stage())
        if self._exact and layout.device.type == "cpu":
            cleanup.enter_context(_exact.one_thread())
        elif self._exact:
            cleanup.enter_context(_exact.repeatable_kernels())
        if self._scaler:
            # Its first use sets it up, and a rank may have no batch.
            self._scaler.scale(torch.zeros((), device=layout.device))
        per_round = cleanup.enter_context(contextlib.ExitStack())
        context = StepContext(
            plan=self._plan,
            layout=layout,
            scaler=self._scaler,
            guard=guard,
            vote=self._session.vote,
            skips=self._skips,
            in_place=self._in_place,
            **self._parts_for_round(per_round),
        )
        if self._in_place:
            self._in_place.on_new_round = lambda: vars(context).update(self._parts_for_round(per_round))
            cleanup.callback(setattr, self._in_place, "on_new_round", lambda: None)
        return context

    def _parts_for_round(self, per_round: contextlib.ExitStack) -> dict[str, Any]:
        """The fields of a StepContext that depend on the ranks. It closes those that it made before."""
        layout = self._layout
        per_round.close()
        self._has_left_snapshot_out = False  # Ranks that a fault caught at different points could differ in it.
        loader = BatchLoader(self._plan, layout, self._micro_batches, self._workers, self.steps)
        return {
            "loader": per_round.enter_context(contextlib.closing(loader)),
            "gradients": per_round.enter_context(contextlib.closing(Gradients(layout, self._exact))),
            "timer": MicroBatchTimer(layout, is_on=self._balances and layout.size > 1),
        }

    def _guard_optimizers(self, cleanup: contextlib.ExitStack) -> OptimizerGuard:
        size = max(self._layout.size, 2) if self._in_place else self._layout.size  # A single rank may get company.
        guard = OptimizerGuard(self._layout.parameters, self._state.current, size)
        if self._session.can_save:
            cleanup.enter_context(register_optimizer_step_post_hook(guard))
            cleanup.enter_context(_guards.preceded(Optimizer, "__init__", guard.record_new))
        self._optimizers = guard
        return guard

    def _begin_step(self, context: StepContext) -> Step:
        self._step = Step(context, self.finished_steps, self._state.count_per_sample)
        self._has_updated = False
        seed_step(self._plan.seed, self.finished_steps, self._layout.device)
        return self._step

    def _end_step(self, result: StepResult) -> None:
        self._layout.check_groups(self._optimizer)
        modes = self._state.modes
        may_have_skipped = self._scaler is not None and self._scaler.is_enabled()
        has_new_optimizer = self._optimizers and self._optimizers.review_step(self._has_updated or may_have_skipped)
        changes = Signal.MODES.when(modes.has_changed()) | Signal.NEW_OPTIMIZER.when(has_new_optimizer)
        stop = Signal.STOP.when(self._is_stopping or (self._step and self._step._asks_to_stop))
        exchange = functools.partial(poll, Signal.FINISHED | stop | changes)
        signals = self._in_place.end_step(exchange) if self._in_place else exchange()
        self._has_new_optimizer = Signal.NEW_OPTIMIZER in signals
        self._check_ranks_end_alike(signals)
        self._is_stopping = Signal.STOP in signals
        modes.end_step(Signal.MODES in signals)
        with self._tolerating_faults():
            self._layout.align_buffers()
        index = self.finished_steps
        self._session.commit(index + 1, result.loss, self._layout.parameters)
        self._state.end_step(index, result.count)

    def _between_steps(self, vote: Vote) -> None:
        if not vote.needs_snapshot:
            return
        # The next step may refuse a new optimizer, and a restart from a snapshot taken now would get past that check.
        # Two snapshots in a row are never left out, since a script may make an optimizer for each step.
        self._has_left_snapshot_out = self._has_new_optimizer and not self._has_left_snapshot_out
        if not self._has_left_snapshot_out:
            self._session.between_steps(vote, self._state.capture)

    def _break_out(self, step: Step) -> None:
        """After the optimizer's step, `break` acts as `stop`. Before it, the step does not count."""
        self.stop()
        if self._has_updated:
            self._end_step(step._result_for("the loop was left"))
            self._finish()
            return
        try:
            signals = poll(Signal.LEFT, _BREAK_TIMEOUT)
        except RuntimeError:
            signals = Signal.LEFT | Signal.FINISHED
        self._check_ranks_end_alike(signals)
        self._layout.align_buffers()
        self._finish()

    def _finish(self) -> None:
        is_stopped = self.finished_steps < self.steps
        self._session.finish(self._state.capture, self._layout.parameters, is_stopped)
        self._session.hand_back(is_stopped, self._dataset, self._plan.seed, self._layout.device)

    def _check_ranks_end_alike(self, signals: Signal) -> None:
        if Signal.LEFT in signals and Signal.FINISHED in signals:
            raise RuntimeError(
                f"only some ranks left the loop in step {self.finished_steps}, before the optimizer's step: "
                "call `loop.stop()`, which ends it on all"
            )

    def _before_update(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._step:
            self._step._result_for("`optimizer.step` was called")
            self._session.before_update()

    def _record_update(self, *_: object) -> None:
        self._has_updated = True

    def _tolerating_faults(self) -> contextlib.AbstractContextManager[None]:
        """Surround work that a recovery in place makes up for, or can do without."""
        return contextlib.suppress(*([GroupAbortedError] if self._in_place else []))

    def _is_over(self) -> bool:
        return self._is_stopping or self.finished_steps >= self.steps


def _warn_of_no_storage(has_memory: bool) -> None:
    outcome = (
        "but the pods' memory, so its state outlives a fault or a resize and not the job"
        if has_memory
        else "so a fault or a resize will start training again from step 0"
    )
    warnings.warn(
        f"Loop has nowhere to save{' ' if has_memory else ', '}{outcome}. "
        "Pass `checkpoint`, or set spec.checkpoint.path in the job.",
        stacklevel=3,
    )


def _numbers_of(optimizer: Optimizer) -> list[tuple[str, float]]:
    """The optimizer's settings that no strategy or device changes, without the learning rates."""
    settings = optimizer.param_groups[0].items()
    return sorted((name, value) for name, value in settings if isinstance(value, float) and not name.endswith("lr"))


def _rate_of(optimizer: Optimizer) -> float:
    group = optimizer.param_groups[0]
    return float(group.get("initial_lr", group.get("lr")) or 0)


def _total_steps(plan: Plan, steps: int | None, epochs: int | None) -> int:
    if (steps is None) == (epochs is None):
        raise TypeError("Loop needs to know when to end: give it either `steps` or `epochs`")
    if epochs is None:
        return check_integer("steps", steps, minimum=1)
    return check_integer("epochs", epochs, minimum=1) * plan.steps_per_epoch


def _check_ranks_agree(arguments: dict[str, int], device: torch.device) -> None:
    if not dist.is_initialized() and (size := os.environ.get("WORLD_SIZE", "1")) != "1":
        raise RuntimeError(f"each of the {size} workers would train alone: call `flexor.init()` before making a Loop")
    if collectives.is_alone():
        return
    table = torch.zeros(len(arguments), collectives.size(), dtype=torch.int64, device=device)
    table[:, collectives.rank()] = table.new_tensor(list(arguments.values()))
    collectives.add_up([table])
    for name, values in zip(arguments, table.tolist(), strict=True):
        if other := next((rank for rank, value in enumerate(values) if value != values[0]), None):
            raise ValueError(
                f"{name} is {values[0]} on rank 0 and {values[other]} on rank {other}: "
                "give Loop the same arguments and the whole data set on every rank"
            )
