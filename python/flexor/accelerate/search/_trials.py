"""Tries candidates one after another. All ranks get the same outcome for each, even if only one rank fails."""

import enum
import traceback
from dataclasses import dataclass

import torch.distributed as dist

from .._grid import gather
from . import _memory
from ._candidates import Candidate
from ._dry_run import DryRun
from ._sandbox import Sandbox


class Status(enum.Enum):
    TIMED = enum.auto()
    UNTRIED = enum.auto()
    TOO_LARGE = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    FAILED = enum.auto()


@dataclass(frozen=True)
class Outcome:
    status: Status
    #: Micro-batches a second, if it was timed.
    rate: float = 0.0
    #: The rank that failed first, and its error.
    rank: int = 0
    error: str = ""
    trace: str = ""


class Trials:
    """All methods are collective."""

    def __init__(self, dry_run: DryRun, budget: int, has_experts: bool) -> None:
        self._dry_run = dry_run
        self._budget = budget
        self._has_experts = has_experts
        self._sandbox: Sandbox | None = None

    def run(self, candidate: Candidate) -> Outcome:
        sandbox = self._sandbox or Sandbox()
        self._sandbox = sandbox
        own = self._attempt(candidate, sandbox)
        outcomes: list[Outcome] = gather(own)
        if any(each.status is not Status.TIMED for each in outcomes):
            own = outcomes[sandbox.first_failed_rank()]  # The others' errors follow from that one.
            self.close()
        _memory.release(self._dry_run.device)
        return own

    def close(self) -> None:
        if self._sandbox is not None:
            self._sandbox.close()
            self._sandbox = None

    def _attempt(self, candidate: Candidate, sandbox: Sandbox) -> Outcome:
        with sandbox.as_world():
            self._dry_run.make_groups(candidate, self._has_experts)
        gather(None)  # A barrier, so that no rank aborts a group that another is still joining.
        with sandbox.as_world():
            try:
                with sandbox.attempt(), _memory.capped(self._dry_run.device, self._budget):
                    return Outcome(Status.TIMED, self._dry_run.rate(candidate))
            except Exception as error:
                status = Status.OUT_OF_MEMORY if _memory.is_out_of_memory(error) else Status.FAILED
                summary = f"{type(error).__name__}: {error}".splitlines()[0]
                return Outcome(status, rank=dist.get_rank(), error=summary, trace=traceback.format_exc())
