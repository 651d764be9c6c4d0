"""Loop's part in recovery in place: what allows it, the commit of a step, and what is made anew for another round."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ..checkpoint import checksums, live
from ..checkpoint.state import Flat, is_per_rank, local_optimizer
from ..runtime import resizable_group
from ..runtime.membership import GroupAbortedError
from ..runtime.parallel.description import Parallelism
from ..runtime.parallel.trainable import rebuild_reducer
from ..runtime.rejoin import CannotRecoverError, Member, Parcel, Position, Rejoiner, Stage
from ..runtime.resizable_group import ResizableGroup, script
from ..runtime.runs.run import Phase, history
from ..runtime.session import Session
from ..runtime.signals import Signal, union
from ._layout import Layout
from ._savepoint import Savepoint
from ._state import LoopState

_HASH_BITS = 30
_OWN_GROUPS = "the script makes process groups or a Checkpointer of its own, which cannot follow a change of ranks"


class InPlace:
    """The Loop calls `between_steps`, `begin_batches`, `commit` and `end_step` in each step, on all ranks."""

    def __init__(self, world: ResizableGroup, session: Session, layout: Layout, state: LoopState, steps: int) -> None:
        #: Makes anew what the Loop has made for one number of ranks.
        self.on_new_round: Callable[[], None] = lambda: None
        #: Whether there has been a recovery since the ranks last voted, which voids the vote.
        self.has_recovered = False
        self._world = world
        self._session = session
        self._layout = layout
        self._state = state
        self._steps = steps
        self._savepoint = Savepoint()
        #: Whether some step has changed an entry of `state` on some ranks only.
        self._has_uneven_state = False
        self._support: object = "full"
        self._rejoiner = Rejoiner(world, self, self._announce)
        self.channel = self._rejoiner.channel

    def join(self) -> None:
        """For a joiner: wait for a round, and have the session resume from a peer's state."""
        expected_bytes = live.expected_size(self._state.current())
        self._session.open_parcel(self._rejoiner.join(expected_bytes), self._steps)

    def begin(self, joiner_obstacle: str | None) -> None:
        self._support = {"survivors_only": joiner_obstacle} if joiner_obstacle else "full"
        if not resizable_group.is_joining():
            self._announce(self._session.finished_steps)

    def between_steps(self) -> None:
        if self._rejoiner.is_needed:
            self._recover(Stage.BETWEEN_STEPS)

    def begin_batches(self) -> None:
        self._savepoint.take(self._layout.model, *self._state.script_entries())

    def check(self) -> None:
        """Raise if the batches that are under way are in vain."""
        if self._rejoiner.is_needed:
            raise GroupAbortedError(self._world.membership.error)

    def commit(self) -> None:
        """Call it with the step's final gradients. If it returns on any rank, all ranks have theirs."""
        self.check()
        changes = self._savepoint.changes % (1 << _HASH_BITS)
        # A bit is set in both halves only if the ranks differ in it.
        halves = changes << _HASH_BITS | ~changes % (1 << _HASH_BITS)
        halves, is_exposed = divmod(union(halves << 1 | script.has_collectives_outside_batches), 2)
        ones, zeros = divmod(halves, 1 << _HASH_BITS)
        self._session.expect_restarts(bool(is_exposed) or self._has_uneven_state)
        self._has_uneven_state |= bool(ones & zeros)
        self._savepoint.release()
        self.has_recovered = False

    def recover_batches(self, is_prepared: bool) -> bool:
        """Return whether the step is committed after all. If not, its batches are to be run again."""
        is_committed = self._recover(Stage.BATCHES, is_prepared)
        if is_committed:
            self._savepoint.release()
        return is_committed

    def end_step(self, exchange: Callable[[], Signal]) -> Signal:
        """The outcome of `exchange`, which is tried again in each new round unless a peer already has one."""
        while True:
            with contextlib.suppress(GroupAbortedError):
                self.check()
                self._rejoiner.signals = exchange()
                break
            if self._recover(Stage.STEP_END):
                break
        return self._rejoiner.signals

    def leave_round(self) -> int:
        return self._session.disconnect()

    def parcel(self) -> Parcel:
        return self._session.parcel(self._state.capture, self._steps)

    def settle(self, position: Position, members: Sequence[Member]) -> Mapping[str, bytes]:
        self._layout.follow_ranks()
        obstacle = self._roll_back(position)
        self._layout.align_buffers()
        if obstacle := obstacle or self._obstacle():
            raise CannotRecoverError(obstacle)
        self._savepoint.forget_changes()
        for ddp in self._layout.ddp:
            rebuild_reducer(ddp)
        self.on_new_round()
        holders = sum(member.position is not None for member in members)
        has_lost_a_rank = holders < max(member.earlier_size for member in members)
        self._session.reconnect(max(member.whole_snapshot for member in members), has_lost_a_rank)
        return _checksums(Flat(self._state.current(), self._layout.rank)) if len(members) > 1 else {}

    def _recover(self, stage: Stage, is_prepared: bool = False) -> bool:
        self.has_recovered = True
        return self._rejoiner.recover(Position(self._session.finished_steps, stage), is_prepared)

    def _roll_back(self, position: Position) -> str | None:
        """Return why that cannot be done, since this rank must still take part in the collectives that follow."""
        try:
            if position.stage is Stage.BATCHES:
                self._savepoint.roll_back()
        except CannotRecoverError as error:
            return str(error)
        return None

    def _obstacle(self) -> str | None:
        if script.has_own_groups:
            return _OWN_GROUPS
        if differing := self._session.differing_entries():
            return f"the ranks differ in {', '.join(differing[:5])}: keep that the same on all of them"
        if self._has_uneven_state:
            return "only some ranks have changed an entry of `state`: change it on all of them"
        return None

    def _announce(self, first_step: int) -> None:
        self.channel.begin(first_step, self._steps, self._support)


def obstacle(layout: Layout, state: LoopState) -> str | None:
    """Why a Loop in a resizable script can recover only by a restart."""
    flat = Flat(state.current(), layout.rank)
    hook_states = [it for ddp in layout.ddp for _, it in ddp._comm_hooks]
    if resizable_group.default() is None:
        return "recovery in place needs `flexor.init` to make the process group, and works only on CPUs"
    if layout.fsdp or layout.partition or any(local_optimizer(it) is not it for it in flat.optimizers.values()):
        return "the model or the optimizer is sharded, so a lost rank takes part of the state with it"
    if Parallelism.all_in(layout.model):
        return "`auto_accelerate` fits the model to each size anew"
    modules = (it for each in flat.objects.values() if isinstance(each, nn.Module) for it in each.modules())
    if any(isinstance(it, DistributedDataParallel) and it not in layout.ddp for it in modules):
        return "`state` has a DDP wrapper that is not in `model`: pass both in one nn.ModuleDict"
    if sum(run.phase in (Phase.MADE, Phase.TRAINING) for run in history) > 1:
        return "another Loop has been made and not run: make each just before its turn"
    if layout.is_lockstep:
        return "SyncBatchNorm and DDP's `static_graph` cannot follow a change of ranks"
    if any(not isinstance(it, dist.ProcessGroup | None) for it in hook_states):
        return "a communication hook of DDP's has state of its own"
    if any(ddp.mixed_precision or ddp._delay_all_reduce_params or ddp._use_python_reducer for ddp in layout.ddp):
        return "DDP's `mixed_precision`, delayed all-reduces and Python reducer cannot follow a change of ranks"
    if any(map(is_lazy, layout.parameters)):
        return "the model has lazy parameters: run it once before making the Loop"
    if any(map(is_per_rank, (*flat.tensors, *flat.values))):
        return "`state` has a `PerRank`, which a lost rank takes with it"
    return _OWN_GROUPS if script.has_own_groups else None


def joiner_obstacle(is_first_loop: bool) -> str | None:
    """Why a new rank cannot run the script up to this Loop by itself."""
    if not is_first_loop:
        return "a new rank can come in only during the script's first Loop"
    if script.sets_up_with_collectives:
        return "the script runs a collective other than a barrier before its Loop, which a new rank cannot run alone"
    return None


@torch.no_grad()
def _checksums(flat: Flat) -> dict[str, bytes]:
    """One for each entry of the state."""
    tensors: dict[str, list[torch.Tensor]] = {}
    values: dict[str, list[object]] = {}
    for key in sorted(flat.tensors):
        tensors.setdefault(key.partition("/")[0], []).append(flat.tensors[key].tensor)
    for key in sorted(flat.values):
        values.setdefault(key.partition("/")[0], []).append(flat.values[key])
    entries = tensors.keys() | values.keys()
    return {it: checksums.of_tensors(tensors.get(it, ())) + checksums.of_text(repr(values.get(it))) for it in entries}
