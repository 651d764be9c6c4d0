"""A copy of one rank's state that goes straight to another rank, in the form of a snapshot with one part.

So a worker that joins a running job takes the same path as one that resumes.
"""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

from . import plan, restoring
from .contents import Contents, Found, Targets
from .history import History
from .part import read_summaries
from .ranks import Ranks
from .reading import fill_from_part
from .state import Flat
from .writing import chunks, memory_of

#: Smaller tensors are joined, since each piece is a message of its own.
_MIN_PIECE_BYTES = 4 << 20


@torch.no_grad()
def pieces_of(state: Mapping[str, Any], history: History) -> list[torch.Tensor]:
    """The part's bytes. Large pieces are views of the state's own tensors. It is not collective."""
    flat = Flat(state, 0)
    own = plan.Plan(flat, Ranks.alone(), history)
    header, values = own.frame(flat)
    dense = [chunk.resolve_conj().contiguous() for source in own.sources(flat) for chunk in chunks(source)]
    pieces = []
    waiting = [_as_tensor(header.bytes)]
    size = 0
    for data in (chunk.view(-1).view(torch.uint8) for chunk in dense):
        if size >= _MIN_PIECE_BYTES or len(data) >= _MIN_PIECE_BYTES:
            pieces.append(_joined(waiting))
            waiting = []
            size = 0
        waiting.append(data)
        size += len(data)
    return [*pieces, _joined(waiting), _as_tensor(values)]


@torch.no_grad()
def expected_size(state: Mapping[str, Any]) -> int:
    """A little more than the size that the part of a state like this one has after some steps."""
    flat = Flat(state, 0)
    ranks = Ranks.alone()
    return plan.expected_size(flat, plan.Plan(flat, ranks, History()), ranks) + _MIN_PIECE_BYTES


class LiveCopy:
    """The state at `step`, from the bytes of `pieces_of`. It loads as a Checkpointer does, and is not collective."""

    def __init__(self, step: int, part: torch.Tensor) -> None:
        self.history = History()
        self._part = part
        summaries = read_summaries(0, lambda start, size: memory_of(part)[start : start + size].tobytes())
        self._found = Found(step, Contents(summaries))

    @torch.no_grad()
    def load(self, state: MutableMapping[str, Any], *, step: int | None = None) -> int:
        flat = Flat(state, 0)
        self.history.changes.before_load(flat)
        restoring.restore(state, flat, self._found, self.history, Ranks.alone(), self._fill)
        self.history.loaded_values.after_load(flat, self._found.contents)
        return self._found.step

    def peek(self, *, step: int | None = None) -> Found:
        return self._found

    @torch.no_grad()
    def read(self, choose: Callable[[Found], Targets], *, step: int | None = None) -> Found:
        self._fill(choose(self._found), self._found.contents)
        return self._found

    def _fill(self, targets: Targets, contents: Contents) -> None:
        fill_from_part(self._part, targets, contents)


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
