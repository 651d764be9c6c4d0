"""Keeps DDP and FSDP2 up to date on which parameters train. On their own, they decide that once."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

_REDUCED = "_flexor_reduced"


class Trainable:
    """Call `follow` on all ranks, between a backward pass and the next forward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._wrappers = [each for each in model.modules() if isinstance(each, DistributedDataParallel | FSDPModule)]
        for unit in self._wrappers:
            if isinstance(unit, FSDPModule):
                unit.reshard()  # After a forward pass alone, it would show its gathered parameters.
            else:
                reduced_by(unit)  # This briefly takes as much memory as the gradients, so do it before a load.
        self._parameters = list(model.parameters())
        self._flags: list[bool] = []

    def follow(self) -> bool:
        """Update the wrappers, and return whether any `requires_grad` has changed since the last call."""
        flags = [each.requires_grad for each in self._parameters]
        if flags == self._flags:
            return False
        self._flags = flags
        for wrapper in self._wrappers:
            if isinstance(wrapper, DistributedDataParallel):
                _follow_in_ddp(wrapper)
            else:
                _follow_in_fsdp(wrapper)
        return True


def reduced_by(ddp: DistributedDataParallel) -> set[Tensor]:
    """The parameters that are in its buckets."""
    if _REDUCED not in vars(ddp):
        buckets = ddp.reducer._get_zeros_like_grad_buckets() if hasattr(ddp, "reducer") else []
        vars(ddp)[_REDUCED] = {each for bucket in buckets for each in bucket.parameters()}
    reduced: set[Tensor] = vars(ddp)[_REDUCED]
    return reduced


def rebuild_reducer(ddp: Any) -> None:
    """Give it a reducer that knows nothing of earlier steps. All ranks must do so at the same step."""
    wanted = _trainable_in(ddp)
    if not wanted:
        return
    group = ddp.process_group
    ddp._remove_autograd_hooks()
    ddp.__setstate__({})  # This is how a copy gets its reducer, in the default group.
    if group is not ddp.process_group:
        ddp._update_process_group(group)
    ddp._has_rebuilt_buckets = False
    ddp.require_forward_param_sync = True
    ddp._static_graph_delay_allreduce_enqueued = False
    hooks = ddp._comm_hooks
    ddp._comm_hooks = []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    vars(ddp)[_REDUCED] = wanted


def _follow_in_ddp(ddp: Any) -> None:
    """A reducer leaves out what was frozen when it was made, and waits for ever for what has been frozen since."""
    wanted = _trainable_in(ddp)
    if not wanted or wanted == reduced_by(ddp):
        return
    if ddp.mixed_precision is not None or ddp._delay_all_reduce_params or ddp._use_python_reducer:
        raise RuntimeError(
            "`requires_grad` has changed, which DDP cannot follow with `mixed_precision`, delayed all-reduces or the "
            "Python reducer: do without those, or keep the same parameters frozen throughout"
        )
    rebuild_reducer(ddp)


def _trainable_in(ddp: Any) -> set[Tensor]:
    named = ddp.module.named_parameters()
    return {each for name, each in named if each.requires_grad and name not in ddp.parameters_to_ignore}


def _follow_in_fsdp(unit: Any) -> None:
    """A unit that was entirely frozen in its first pass has not chosen a dtype to reduce its gradients in."""
    state = unit._get_fsdp_state()
    for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
        group._init_mp_dtypes()
