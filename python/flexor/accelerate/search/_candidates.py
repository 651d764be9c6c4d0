"""The candidate strategies to try, and the strategy document that lists the best of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import nn

from ...strategy import Document, Mesh, Strategy, StrategyError
from .. import _experts, _tensor
from .._architecture import Architecture

Sharding = Literal["none", "zero1", "fsdp", "hsdp"]


@dataclass(frozen=True)
class Candidate:
    """A strategy at any size: the data dimension takes the ranks that are left."""

    sharding: Sharding = "none"
    tensor: int = 1
    expert: int = 1
    recomputes: bool = False

    def mesh(self, ranks: int) -> Mesh:
        return Mesh(data=ranks // self.tensor, tensor=self.tensor, expert=self.expert)

    def strategy(self, ranks: int) -> Strategy:
        return Strategy(self.mesh(ranks), self.sharding, activation_checkpointing=self.recomputes)

    def covers(self, other: "Candidate") -> bool:
        """Whether it fits every round that `other` does."""
        return other.tensor % self.tensor == 0 and (other.tensor * other.expert) % (self.tensor * self.expert) == 0

    def to_document(self) -> Document:
        mesh = {"data": "auto", "tensor": self.tensor, "pipeline": 1, "expert": self.expert}
        return {"mesh": mesh, "sharding": self.sharding, "activationCheckpointing": self.recomputes}


def candidates(model: nn.Module, architecture: Architecture, ranks: int, per_pod: int) -> Iterator[Candidate]:
    """The candidates that the model and the round allow, least communication first, all without recomputation."""
    yield Candidate()
    if ranks > 1:
        yield Candidate("zero1")
        if 1 < per_pod < ranks:
            yield Candidate("hsdp")
        yield Candidate("fsdp")
    by_expert = [Candidate(expert=it) for it in _divisors(ranks) if _can_split(model, architecture, Mesh(expert=it))]
    by_tensor = [Candidate(tensor=it) for it in _divisors(per_pod) if _can_split(model, architecture, Mesh(tensor=it))]
    for candidate in [*by_expert[-1:], *by_tensor]:
        yield candidate
        if ranks > candidate.tensor:
            yield Candidate("fsdp", candidate.tensor, candidate.expert)


def document(ranking: Sequence[Candidate]) -> Document:
    """The strategy document for the best candidate.

    A later candidate becomes an alternative if it fits some round that no earlier one fits.
    """
    kept: list[Candidate] = []
    for candidate in ranking:
        if not any(earlier.covers(candidate) for earlier in kept):
            kept.append(candidate)
    first, *alternatives = (candidate.to_document() for candidate in kept)
    return {"version": 1, **first, **({"alternatives": alternatives} if alternatives else {})}


def _can_split(model: nn.Module, architecture: Architecture, mesh: Mesh) -> bool:
    try:
        _tensor.plan(model, architecture, mesh.tensor)
        _experts.plan(model, architecture, mesh)
    except StrategyError:
        return False
    return True


def _divisors(number: int) -> list[int]:
    """The divisors above 1."""
    return [it for it in range(2, number + 1) if number % it == 0]
