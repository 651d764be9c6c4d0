"""Finds the strategy of this round, and adopts a strategy for the job."""

import json
import math
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch.distributed as dist

from ..runtime import agent
from . import _command
from ._command import Answer, Named
from ._types import Document, Pool, Strategy, StrategyError

#: How long a worker waits to be started again at a size that its strategy fits.
_RESIZE_WAIT_S = 120

_adopted: Document | None = None


def current(named: Named | None = None, checkpoint: str | os.PathLike[str] | None = None) -> Strategy | None:
    """The job's strategy, else the `named` file or dict, else that of the latest checkpoint. Call it on all ranks.

    It also adopts the strategy that it returns. `checkpoint` defaults to the job's `spec.checkpoint.path`.
    """
    given = agent.round_layout().get("strategy")
    if given and given["source"] == "job":
        strategy = _command.parse(json.loads(Path(os.environ["FLEXOR_STRATEGY_FILE"]).read_text()))
        if named is not None and _size()[0] == 0:
            _warn_if_overruled(named, strategy)
        return strategy
    if named is not None:
        return adopt(named)
    if given and (given["source"] == "script" or checkpoint is None):
        return adopt(given["document"])
    if path := checkpoint or os.environ.get("FLEXOR_CHECKPOINT_PATH"):
        stored = _from_rank_0(lambda: _command.resolve_stored(os.path.expanduser(path), *_size()[1:]))
        if "fitsNone" in stored:
            warnings.warn(f"the latest checkpoint's strategy is not taken, because {stored['error']}", stacklevel=2)
        elif stored:
            return _adopt(stored)
    return None


def fit(named: Named) -> Strategy:
    """Fit a file or a dict to this round, without adopting it."""
    return _fitted(_command.resolve(named, *_size()[1:]))


def adopt(named: Named) -> Strategy:
    """Make it this job's strategy: later rounds take sizes that it fits, and checkpoints store it.

    Call it on all ranks. If the strategy does not fit this round but fits another of the job's sizes, the call does not
    return, and the job restarts at that size. Only a worker's first strategy decides sizes. Any later one, as for a
    second model, must fit the round as it is.
    """
    return _adopt(_from_rank_0(lambda: _command.resolve(named, *_size()[1:])))


def in_force() -> Document | None:
    """The document of the strategy in use, which checkpoints store."""
    return _adopted or (agent.round_layout().get("strategy") or {}).get("document")


def pools() -> tuple[Pool, ...]:
    """The pools of this round, in rank order."""
    found = []
    first_rank = 0
    for shape in agent.round_layout().get("shapes", [{"pool": "worker", "ranks": _size()[1]}]):
        found.append(Pool(shape["pool"], first_rank, shape["ranks"]))
        first_rank += shape["ranks"]
    return tuple(found)


def write(document: Document, path: str | os.PathLike[str]) -> None:
    """Write a strategy file atomically: JSON if its name ends in .json, else YAML."""
    text = _command.as_yaml(document)
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    staged = target.with_name(f".{target.name}.{os.getpid()}")
    staged.write_text(json.dumps(document, indent=2) + "\n" if target.suffix == ".json" else text, encoding="utf-8")
    staged.replace(target)


def _adopt(answer: Answer) -> Strategy:
    global _adopted
    if _adopted is None and "fitsAnother" in answer:
        agent.announce_strategy(answer["fitsAnother"])
        time.sleep(_RESIZE_WAIT_S)
    strategy = _fitted(answer)
    if _adopted is None:
        agent.announce_strategy(strategy.document)
    _adopted = strategy.document
    return strategy


def _fitted(answer: Answer) -> Strategy:
    if "error" in answer:
        raise StrategyError(answer["error"])
    return _command.parse(answer["fitted"])


def _warn_if_overruled(named: Named, strategy: Strategy) -> None:
    if _command.resolve(named, *_size()[1:]).get("fitted", {}).get("document") != strategy.document:
        warnings.warn("the strategy that the script names has no effect: the job has its own", stacklevel=4)


def _from_rank_0(ask: Callable[[], Answer]) -> Answer:
    """Run `ask` on rank 0, and broadcast the answer. Pods may have different files, and storage may change."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return ask()
    answers = [ask() if dist.get_rank() == 0 else {}]
    dist.broadcast_object_list(answers, src=0)
    return answers[0]


def _size() -> tuple[int, int, int]:
    """This rank, the number of ranks, and the number of ranks in a pod."""
    rank = int(os.environ.get("RANK", 0))
    size = int(os.environ.get("WORLD_SIZE", 1))
    if dist.is_initialized():
        rank = dist.get_rank()
        size = dist.get_world_size()
    return rank, size, math.gcd(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
