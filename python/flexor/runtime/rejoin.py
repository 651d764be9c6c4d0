"""Recovery in place: how ranks that have lost their process group agree on where they are, and go on together.

A fault can leave the ranks on both sides of any collective. But each step has two that no rank passes before all have
come to them: the commit after the batches, and the exchange of signals at the step's end. So a rank that is behind
always has what it needs to follow the others:

- Behind the commit, it holds the step's final gradients, and applies them.
- Behind the step's end, it is told the signals.

So the ranks first compare their positions. Those that are behind go on alone, as far as the furthest. There all settle:
they undo any half-done batches, and compare checksums of their state. The other end is `agent/src/parking.rs`.
"""

import enum
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
import torch.distributed as dist

from . import agent, resizable_group
from .group import signal_group
from .membership import GroupAbortedError, Membership, Presence
from .resizable_group import ResizableGroup
from .signals import Signal, gather
from .worker_channel import AgentMessage


class Stage(enum.IntEnum):
    BETWEEN_STEPS = enum.auto()
    BATCHES = enum.auto()
    #: The script has had the step's gradients, and has come back for the next step.
    STEP_END = enum.auto()


class Position(NamedTuple):
    finished_steps: int
    stage: Stage


class Member(NamedTuple):
    """What a rank tells the others in a new round."""

    #: None for a joiner.
    position: Position | None = None
    #: Whether it holds the final gradients of the batches that it is in.
    is_prepared: bool = False
    #: The outcome of the last step's end that it has passed.
    signals: Signal = Signal(0)
    #: The ranks in the last round in which it has settled.
    earlier_size: int = 0
    #: The stamp of the last snapshot that it knows to be whole, or 0.
    whole_snapshot: int = 0


class Parcel(NamedTuple):
    """What a joiner is sent."""

    description: Any
    #: Contiguous bytes on the CPU. They arrive joined into one tensor.
    pieces: list[torch.Tensor]


class CannotRecoverError(Exception):
    """The message completes "It is a restart, because"."""


class Participant(Protocol):
    """The training loop's part in a recovery."""

    def leave_round(self) -> int:
        """Let go of all that belongs to the round, and return `Member.whole_snapshot`."""

    def parcel(self) -> Parcel:
        """The state, for a joiner."""

    def settle(self, position: Position, members: Sequence[Member]) -> Mapping[str, bytes]:
        """Make ready to go on, and return checksums that must agree. It is collective."""


class RejoinChannel(agent.LoopChannel):
    """A thread reads the agent's messages, since an order to abort comes while the script waits in a collective."""

    def __init__(self, membership: Membership) -> None:
        super().__init__()
        self._latest = membership
        self._rounds: queue.SimpleQueue[Membership | None] = queue.SimpleQueue()
        self._may_proceed = threading.Event()
        threading.Thread(target=self._listen, name="flexor-rejoin", daemon=True).start()

    def wants_pause(self) -> bool:
        return self._is_pause_wanted

    def pause(self) -> None:
        self._may_proceed.clear()
        self._is_pause_wanted = False
        self.send("loop_paused")
        if not self._latest.is_aborted:
            self._may_proceed.wait()
        self._is_pause_wanted = False

    def next_round(self) -> Membership:
        """Wait for an order to join. If none comes in time, the agent stops this process."""
        if (membership := self._rounds.get()) is None:
            raise GroupAbortedError("the agent has gone")
        return membership

    def _listen(self) -> None:
        connection = self._connection
        while connection and (message := connection.receive_with_fields(waits=True)):
            match message:
                case AgentMessage.PAUSE, _:
                    self._is_pause_wanted = True
                case AgentMessage.PROCEED, _:
                    self._may_proceed.set()
                case AgentMessage.ABORT, _:
                    self._latest.abort()
                    self._may_proceed.set()
                case AgentMessage.JOIN, fields:
                    self._is_pause_wanted = False
                    self._latest = Membership(fields["env"])
                    self._rounds.put(self._latest)
        self._rounds.put(None)
        self._may_proceed.set()


class Rejoiner:
    """`announce` tells the agent that the loop goes on, given the number of steps that the optimizer has taken."""

    def __init__(self, world: ResizableGroup, participant: Participant, announce: Callable[[int], None]) -> None:
        self.channel = RejoinChannel(world.membership)
        #: The outcome of the last step's end that this rank has passed, or has been told.
        self.signals = Signal(0)
        self._world = world
        self._participant = participant
        self._announce = announce
        self._settled_size = world.size()
        self._members: list[Member] = []
        #: Where the ranks are to settle, until they have.
        self._target: Position | None = None

    @property
    def is_needed(self) -> bool:
        return self._world.membership.is_aborted or self._target is not None

    def recover(self, position: Position, is_prepared: bool = False) -> bool:
        """Return whether the others are past `position`. If so, go on, and call this again at the next one."""
        while True:
            try:
                if self._world.membership.is_aborted:
                    self._park(position, is_prepared)
                assert self._target is not None
                if position < self._target:
                    self._world.membership.presence = Presence.CATCHING_UP
                    return True
                self._settle(position)
                return False
            except GroupAbortedError:
                self._world.membership.abort()

    def join(self, expected_bytes: int) -> Parcel:
        """For a joiner: wait for a round, and get the state. Call `recover` before the first step, to settle."""
        # The first touch of new memory takes longer than the transfer, so do it while nobody waits.
        room = torch.zeros(expected_bytes, dtype=torch.uint8, device="cpu")
        self.channel.send("joiner_ready")
        try:
            self._meet(Member())
            parcel = self._receive_parcel(self._source_for(self._world.rank()), room)
        except GroupAbortedError:
            self._wait_to_be_stopped("parked", between_steps=None, error=self._world.membership.error)
        self._world.membership.presence = Presence.JOINING
        return parcel

    def _park(self, position: Position, is_prepared: bool) -> None:
        membership = self._world.membership
        membership.close()
        agent.suspend_step_reports()
        whole_snapshot = self._participant.leave_round()
        between_steps = position.finished_steps if position.stage is Stage.BETWEEN_STEPS else None
        self.channel.send("parked", between_steps=between_steps, error=membership.error and membership.error[-2000:])
        self._meet(Member(position, is_prepared, self.signals, self._settled_size, whole_snapshot))
        ranks = range(len(self._members))
        joiners = [rank for rank in ranks if self._members[rank].position is None]
        if served := [rank for rank in joiners if self._source_for(rank) == self._world.rank()]:
            self._send_parcel(self._participant.parcel(), served)

    def _meet(self, own: Member) -> None:
        resizable_group.switch(self._world, self.channel.next_round())
        self._members = gather(own)
        if disagreement := _disagreement(self._members):
            self._restart(disagreement)
        furthest = max((it for it in self._members if it.position), key=lambda it: it.position or ())
        self._target = furthest.position
        self.signals = furthest.signals

    def _settle(self, position: Position) -> None:
        self._world.membership.presence = Presence.CONNECTED
        outcome: Mapping[str, bytes] | str
        try:
            outcome = self._participant.settle(position, self._members)
        except CannotRecoverError as error:
            outcome = str(error)
        outcomes = gather(outcome)
        if why := next((it for it in outcomes if isinstance(it, str)), None) or _mismatch(outcomes):
            self._restart(why)
        self._target = None
        self._settled_size = self._world.size()
        agent.restart_step_reports()
        self._announce(position.finished_steps + (position.stage is Stage.STEP_END))

    def _source_for(self, joiner: int) -> int:
        holders = [rank for rank, member in enumerate(self._members) if member.position]
        return holders[joiner % len(holders)]

    def _send_parcel(self, parcel: Parcel, joiners: list[int]) -> None:
        group = signal_group()
        pieces = [piece for piece in parcel.pieces if len(piece)]
        for joiner in joiners:
            dist.send_object_list([parcel.description, [len(piece) for piece in pieces]], joiner, group)
            for piece in pieces:
                group.send([piece], joiner, 0).wait()

    def _receive_parcel(self, source: int, room: torch.Tensor) -> Parcel:
        group = signal_group()
        box: list[Any] = [None, None]
        dist.recv_object_list(box, source, group)
        description, sizes = box
        whole = room[: sum(sizes)] if sum(sizes) <= len(room) else room.new_empty(sum(sizes))
        for piece in whole.split_with_sizes(sizes):
            group.recv([piece], source, 0).wait()
        return Parcel(description, [whole])

    def _restart(self, why: str) -> NoReturn:
        self._wait_to_be_stopped("needs_restart", why=why[:1000])

    def _wait_to_be_stopped(self, message: Any, **fields: object) -> NoReturn:
        self.channel.send(message, **fields)
        while True:
            self.channel.next_round()


def _disagreement(members: Sequence[Member]) -> str | None:
    """Why these ranks cannot come to one position. The commit rule leaves no such case, so this only checks it."""
    holders = [member for member in members if member.position]
    positions = sorted(member.position for member in holders if member.position)
    if not positions:
        return "no rank has the state"
    first = positions[0]
    last = positions[-1]
    if len(holders) < len(members) and (first != last or last.stage is not Stage.BETWEEN_STEPS):
        return "a new rank came in during a step"
    if first.stage is Stage.BETWEEN_STEPS:
        limit = Position(first.finished_steps, Stage.BATCHES)
    elif first.stage is Stage.STEP_END:
        limit = Position(first.finished_steps + 1, Stage.BATCHES)
    elif all(member.is_prepared for member in holders if member.position == first):
        limit = Position(first.finished_steps, Stage.STEP_END)
    else:
        limit = first
    return f"one rank is in step {first.finished_steps}, and another too far ahead" if last > limit else None


def _mismatch(checksums: Sequence[Any]) -> str | None:
    keys = {key for theirs in checksums for key in theirs}
    differing = sorted(key for key in keys if any(theirs.get(key) != checksums[0].get(key) for theirs in checksums))
    return f"the ranks differ in {', '.join(differing)}: keep that the same on all of them" if differing else None
