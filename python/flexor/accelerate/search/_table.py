"""Shows what a search has found."""

from collections.abc import Sequence
from typing import NamedTuple

from ._candidates import Candidate
from ._trials import Outcome, Status

_HEADINGS = ("data", "tensor", "expert", "sharding", "recomputes", "state", "samples/s", "")
_LONGEST_ERROR = 160


class Row(NamedTuple):
    candidate: Candidate
    #: Its estimated memory on one rank, in bytes.
    state: int
    outcome: Outcome


def table(rows: Sequence[Row], ranks: int, samples: int, winner: Candidate | None) -> str:
    """`samples` is the number of samples in a micro-batch."""
    lines = [_HEADINGS, *(_cells(row, ranks, samples, row.candidate == winner) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(["", *map(str.rjust, line[:-1], widths), line[-1]]).rstrip() for line in lines)


def size(count: float) -> str:
    for unit in ("KiB", "MiB", "GiB"):
        if (count := count / 1024) < 1024 or unit == "GiB":
            break
    return f"{count:.1f} {unit}"


def _cells(row: Row, ranks: int, samples: int, has_won: bool) -> tuple[str, ...]:
    candidate = row.candidate
    outcome = row.outcome
    remarks = {
        Status.TOO_LARGE: "too large",
        Status.OUT_OF_MEMORY: f"out of memory on rank {outcome.rank}",
        Status.FAILED: f"failed on rank {outcome.rank}: {outcome.error[:_LONGEST_ERROR]}",
    }
    return (
        *map(str, (ranks // candidate.tensor, candidate.tensor, candidate.expert, candidate.sharding)),
        "yes" if candidate.recomputes else "no",
        size(row.state),
        f"{outcome.rate * samples:.1f}" if outcome.status is Status.TIMED else "-",
        "chosen" if has_won else remarks.get(outcome.status, ""),
    )
