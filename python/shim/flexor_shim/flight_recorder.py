"""Reads PyTorch's flight recorders: gloo's, and NCCL's. All that it reads is private to PyTorch."""

from __future__ import annotations

import itertools
import json
import math
import re
import sys
from typing import Any, NamedTuple

from . import cuda

GLOO = "_dump_fr_trace_json"
NCCL = "_dump_nccl_trace_json"

_MAX_WAITS = 8
#: How many of a group's latest operations are reported with a wait.
_HISTORY = 4
#: The collectives to which every rank must bring as many elements.
_SAME_SIZE_COLLECTIVES = ("all_reduce", "broadcast")
_COUNTS = re.compile(rb'"(\d+)":\{"last_completed_collective":"(-?\d+)","last_enqueued_collective":"(-?\d+)"')

Entry = dict[str, Any]
#: As `PendingCollective` in `crates/rendezvous`.
PendingCollective = dict[str, Any]


class Counts(NamedTuple):
    """The numbers of a group's last collectives. NCCL's watchdog updates `completed` only every 100 ms."""

    completed: int
    begun: int


def counts(recorder: str) -> dict[bytes, Counts]:
    """For each group. This is cheap, and touches no device."""
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), recorder, None)
    found = _COUNTS.findall(dump(includeCollectives=False)) if dump else []
    return {group: Counts(int(completed), int(begun)) for group, completed, begun in found}


class FlightRecorder:
    """Finds what a worker waits for."""

    def __init__(self) -> None:
        self._counts: dict[bytes, Counts] = {}
        self._stack = ""

    def sample(self, stack: str) -> tuple[int, list[PendingCollective]]:
        """A number that changes when a collective begins, and the oldest unfinished operations in each group."""
        groups = list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_map)
        sizes = {group.group_name: group.size() for group in groups}
        on_host = _entries(GLOO)
        waits = _waits(on_host, sizes, "")
        if self._is_stuck(stack):
            cuda.allow_event_queries()
            # A group's two backends number their collectives apart.
            waits += _waits(_without_captured(_with_batches_marked(_entries(NCCL))), sizes, " (nccl)")
        begun = on_host[-1]["record_id"] + 1 if on_host else 0
        begun += sum(max(each.begun, 0) for each in self._counts.values())
        return begun, (waits or _unrecorded(stack))[:_MAX_WAITS]

    def _is_stuck(self, stack: str) -> bool:
        """Whether the worker is stuck since the last sample, and so is not capturing a graph.

        NCCL's entries are read only then. That queries their events, and a query of a captured one ends the capture.
        """
        now = counts(NCCL)
        is_pending = any(each.completed != each.begun for each in now.values())
        is_still = now == self._counts and (is_pending or stack == self._stack)
        self._counts = now
        self._stack = stack
        return is_still and bool(now)


def _entries(recorder: str) -> list[Entry]:
    dump = getattr(sys.modules["torch._C._distributed_c10d"], recorder, None)
    entries: list[Entry] = json.loads(dump()).get("entries", []) if dump else []
    return entries


def _with_batches_marked(entries: list[Entry]) -> list[Entry]:
    """PyTorch records a batch of sends and receives as a collective, right after its members."""
    previous: dict[int, Entry] = {}
    for entry in entries:
        if entry["profiling_name"] == "nccl:coalesced":
            entry["is_p2p"] = previous.get(entry["pg_id"], entry)["is_p2p"]
        previous[entry["pg_id"]] = entry
    return entries


def _without_captured(entries: list[Entry]) -> list[Entry]:
    """NCCL finishes a group's collectives in order. One that was overtaken went into a graph, and never ran."""
    last_retired = {it["pg_id"]: it["record_id"] for it in entries if it["retired"] and not it["is_p2p"]}
    return [
        it for it in entries if it["retired"] or it["is_p2p"] or it["record_id"] > last_retired.get(it["pg_id"], -1)
    ]


def _waits(entries: list[Entry], sizes: dict[str, int], suffix: str) -> list[PendingCollective]:
    # The members of a batch share a number, and never finish. The batch's own entry comes last, and replaces them.
    sequences: dict[tuple[str, bool], dict[int, Entry]] = {}
    for entry in entries:
        if (group := entry["process_group"][0]) in sizes:
            number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
            sequences.setdefault((group, entry["is_p2p"]), {})[number] = entry
    waits = []
    for (group, is_p2p), known in sorted(sequences.items()):
        if unfinished := [number for number, it in known.items() if not it["retired"] and it["state"] != "completed"]:
            number = min(unfinished)
            recent = itertools.takewhile(known.__contains__, range(number, number - _HISTORY, -1))
            operations = [_operation(known[each]) for each in recent]
            wait = {"group": group[:64] + suffix, "members": sizes[group], "number": number, "operations": operations}
            waits.append({**wait, "is_p2p": is_p2p})
    return waits


def _unrecorded(stack: str) -> list[PendingCollective]:
    """Gloo records no sends and receives, so only the stack shows them."""
    call = re.search(r"torch/distributed/distributed_c10d\.py:\d+ in (send|recv)$", stack)
    return [{"group": "?", "members": 2, "number": 0, "operations": [call[1]], "is_p2p": True}] if call else []


def _operation(entry: Entry) -> str:
    name: str = entry["profiling_name"].rpartition(":")[2][:64]
    return f"{name} of {sum(map(math.prod, entry['input_sizes']))} elements" if name in _SAME_SIZE_COLLECTIVES else name
