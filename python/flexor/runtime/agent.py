"""What the package tells the pod's agent, and learns from it. With no agent, none of this has any effect."""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .worker_channel import ADDRESS_VARIABLE, AgentMessage, Connection, WorkerMessage, connect

#: The running loop's channel, if a loop is running under an agent.
loop_channel: "LoopChannel | None" = None


class LoopChannel:
    """A training loop's connection to the agent. From `begin` until `close`, a planned stop waits for `pause`."""

    def __init__(self) -> None:
        self._connection = _connect()
        self._first_step = 0
        self._is_pause_wanted = False

    def begin(self, first_step: int, total_steps: int, in_place: object = None) -> None:
        """`in_place` is an `InPlaceSupport` of `crates/rendezvous`, in JSON's types."""
        global loop_channel
        self._first_step = first_step
        if self._connection:
            loop_channel = self
        self.send("loop_begin", first_step=first_step, total_steps=total_steps, in_place=in_place)

    def send(self, kind: WorkerMessage, /, **fields: object) -> None:
        if self._connection:
            self._connection.send(kind, **fields)

    def wants_pause(self) -> bool:
        """Whether a planned stop is waiting. It does not block."""
        if self._connection and AgentMessage.PAUSE in self._connection.receive_pending():
            self._is_pause_wanted = True
        return self._is_pause_wanted

    def pause(self) -> None:
        """Wait between two steps, with the last one saved. This returns only if no stop comes."""
        if self._connection:
            self._connection.send("loop_paused")
            # Another rank may have started this pause, before this rank's agent asked for it.
            while self._connection.receive() is AgentMessage.PAUSE:
                pass
        self._is_pause_wanted = False

    def report_snapshot(self, step: int) -> None:
        self.send("loop_snapshot", steps=max(step - self._first_step, 0))

    def close(self) -> None:
        global loop_channel
        if self._connection:
            self._connection.shut_down()  # A data loader's forks have the socket too.
        self._connection = None
        if loop_channel is self:
            loop_channel = None


def begin_save(step: int | None) -> Callable[[bool], None]:
    """Report that a save begins, and return the function that reports whether it succeeded.

    `step` is None for a save that a running Loop would not resume from.
    """
    if channel := loop_channel:
        return lambda ok: channel.report_snapshot(step) if ok and step is not None else None
    # The shim's hooks see the step that follows a save, which is how the agent knows that the save is whole.
    if hooks := sys.modules.get("flexor_shim.hooks"):
        report_end: Callable[[bool], None] = hooks.begin_save(collective=True)
        return report_end
    return lambda ok: None


def suspend_step_reports() -> None:
    """The agent counts steps from the start of a round. Those until `restart_step_reports` belong to the last one."""
    if hooks := sys.modules.get("flexor_shim.hooks"):
        hooks.suspend_step_reports()


def restart_step_reports() -> None:
    if hooks := sys.modules.get("flexor_shim.hooks"):
        hooks.restart_step_reports()


@functools.cache
def round_layout() -> dict[str, Any]:
    """The round as a whole, as `RoundLayout` in `crates/rendezvous` describes it. It is empty with no agent."""
    path = os.environ.get("FLEXOR_ROUND_LAYOUT_FILE")
    return json.loads(Path(path).read_text()) if path else {}


def announce_strategy(document: object) -> None:
    """Have later rounds take only sizes that this strategy fits."""
    if connection := _connect():
        connection.send("strategy", document=document)
        connection.close()


def _connect() -> Connection | None:
    return connect(os.environ.get(ADDRESS_VARIABLE))
