"""Runs the search: lists the candidates, tries them, and returns the winner's strategy document."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import os
import sys
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ... import world
from ...runtime.data import LossOf, move
from ...strategy import Document, StrategyError
from .. import _checks
from .._architecture import architecture_of, layers_of
from .._grid import gather
from .._sharding import MakeOptimizer
from .._weights import InitWeights
from . import _memory
from ._candidates import Candidate, candidates, document
from ._dry_run import DryRun
from ._estimate import Estimator, optimizer_state
from ._isolation import isolated
from ._model_copy import ModelCopy
from ._table import Row, size, table
from ._trials import Outcome, Status, Trials

#: A candidate must be this much faster than a simpler one to be preferred. Short runs cannot tell less from noise.
MIN_SPEEDUP = 1.03
#: Without dry runs, the fraction of the memory that is reserved for activations.
ACTIVATIONS_FRACTION = 0.4


def choose(
    model: nn.Module,
    make_optimizer: MakeOptimizer,
    *,
    loss_of: LossOf | None = None,
    sample_batch: Any = None,
    init_weights: InitWeights | None = None,
    find_unused_parameters: bool = False,
) -> Document:
    """The fastest strategy that fits in memory. Call it on all ranks, which get the same one. `model` stays as it is.

    `sample_batch` is one micro-batch for `loss_of(model, batch)`. Without the two, the estimate of memory decides.
    """
    _checks.check_arguments(model, make_optimizer)
    _check_sample(loss_of, sample_batch)
    here = world.init()
    architecture = architecture_of(model)
    make_copy = functools.partial(ModelCopy, model, make_optimizer, init_weights)
    per_pod = math.gcd(here.size, *gather(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    to_try = list(candidates(model, architecture, here.size, per_pod))
    can_recompute = bool(layers_of(model, architecture))

    with isolated(here.device):
        estimator = Estimator(model, architecture, max(gather(optimizer_state(make_copy))), per_pod)
        states = {candidate: estimator.bytes(candidate, here.size) for candidate in to_try}
        budget = _memory.budget(here.device)
        if loss_of is None:
            room = min(gather(budget + _bytes_on(here.device, model)))
            samples = 0
            rows = _by_estimate(states, room, can_recompute)
        else:
            batch = _from_rank_0(move(copy.deepcopy(sample_batch), torch.device("cpu")))
            room = min(gather(budget))
            samples = _samples_in(batch) or 1
            dry_run = DryRun(model, make_copy, loss_of, batch, here.device, find_unused_parameters)
            with contextlib.closing(Trials(dry_run, budget, bool(architecture.experts))) as trials:
                rows = _by_dry_runs(states, room, can_recompute, trials)

    ranking = _ranked(rows)
    basis = "by dry runs" if loss_of else "by memory alone (pass `loss_of` and `sample_batch` to time them)"
    report = f"strategies for {size(room)} a rank, {basis}:\n"
    report += table(rows, here.size, samples, next(iter(ranking), None))
    if not ranking:
        raise StrategyError(f"no strategy works. These are the {report}\n{_advice(rows)}")
    if here.rank == 0:
        print(f"flexor: {report}{_min_ranks_warning(ranking[0], estimator, room, here.size)}", file=sys.stderr)
    return document(ranking)


def _by_dry_runs(states: Mapping[Candidate, int], room: int, can_recompute: bool, trials: Trials) -> list[Row]:
    rows = []
    for candidate, state in states.items():
        rows.append(Row(candidate, state, trials.run(candidate) if state <= room else Outcome(Status.TOO_LARGE)))
        # At a given micro-batch, recomputing can only be slower.
        if can_recompute and rows[-1].outcome.status is Status.OUT_OF_MEMORY:
            leaner = dataclasses.replace(candidate, recomputes=True)
            rows.append(Row(leaner, state, trials.run(leaner)))
    return rows


def _by_estimate(states: Mapping[Candidate, int], room: int, can_recompute: bool) -> list[Row]:
    """First the candidates that leave room for activations, then those that only just fit, with recomputation."""
    rows = []
    for candidate, state in states.items():
        is_tight = (1 - ACTIVATIONS_FRACTION) * room < state <= room
        status = Status.UNTRIED if state <= room else Status.TOO_LARGE
        rows.append(Row(dataclasses.replace(candidate, recomputes=is_tight and can_recompute), state, Outcome(status)))
    return sorted(rows, key=lambda row: max(row.state, (1 - ACTIVATIONS_FRACTION) * room))


def _ranked(rows: list[Row]) -> list[Candidate]:
    """The candidates that work, best first. If two are about as fast, the one listed first wins."""
    rates = {row.candidate: row.outcome.rate for row in rows if row.outcome.status in (Status.TIMED, Status.UNTRIED)}
    ranking = []
    while rates:
        ranking.append(
            next(candidate for candidate, rate in rates.items() if rate * MIN_SPEEDUP >= max(rates.values()))
        )
        del rates[ranking[-1]]
    return ranking


def _advice(rows: list[Row]) -> str:
    if failure := next((row.outcome for row in rows if row.outcome.status is Status.FAILED), None):
        return f"The first failure, on rank {failure.rank}:\n{failure.trace}"
    if all(row.outcome.status is Status.TOO_LARGE for row in rows):
        return "Use more ranks or more memory, or write a strategy with a pipeline."
    return "Use a smaller micro-batch or more ranks, or write a strategy with a lower precision or a pipeline."


def _min_ranks_warning(candidate: Candidate, estimator: Estimator, room: int, ranks: int) -> str:
    stride = candidate.tensor * candidate.expert
    minimum = next(it for it in range(stride, ranks + 1, stride) if estimator.bytes(candidate, it) <= room)
    return f"\nOn fewer than {minimum} ranks its state alone is too large: set minReplicas." if minimum > stride else ""


def _check_sample(loss_of: object, sample_batch: object) -> None:
    if (loss_of is None) != (sample_batch is None):
        given = "sample_batch" if loss_of is None else "loss_of"
        missing = "loss_of" if loss_of is None else "sample_batch"
        raise TypeError(f"`{given}` was given without `{missing}`: dry runs need both")
    if loss_of is not None and not callable(loss_of):
        raise TypeError(f"`loss_of` is a {type(loss_of).__name__}, and must be a function of the model and a batch")


def _bytes_on(device: torch.device, model: nn.Module) -> int:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return sum(each.nbytes for each in tensors if each.device.type == device.type)


def _from_rank_0(value: Any) -> Any:
    dist.broadcast_object_list(box := [value], src=0)
    return box[0]


def _samples_in(batch: Any) -> int:
    """The length of its first tensor, or 0 if it has none."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.ndim else 0
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(_samples_in, parts)), 0)
