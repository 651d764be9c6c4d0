"""Data parallelism: DDP and ZeRO for a model that is not otherwise divided, and FSDP2 in all other cases."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..runtime.parallel.fsdp import reshard_after_evaluation
from ..runtime.parallel.trainable import Trainable
from ..strategy import Strategy, StrategyError
from ._grid import Grid
from ._precision import DTYPES

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]


class Sharder:
    """Applies the strategy's `sharding`.

    DDP and ZeRO cannot handle DTensors, so for a divided model FSDP2 does their work too. With "none", each of its
    shards is then a whole copy. With "none" and "zero1", it gathers once and reduces once in each step.
    """

    def __init__(self, strategy: Strategy, grid: Grid) -> None:
        self._grid = grid
        self._is_full = strategy.sharding in ("fsdp", "hsdp")
        # Under tensor parallelism FSDP2 makes every parameter a DTensor. Foreach optimizers cannot take a mix of
        # DTensors and plain tensors.
        self.uses_fsdp = self._is_full or (grid.divides_model and grid.mesh.data * grid.mesh.tensor > 1)
        self.reduces_once = self.uses_fsdp and not self._is_full and grid.mesh.data > 1
        #: The type in which parameters are gathered, if it is not their own.
        self.dtype = DTYPES[strategy.precision] if self._is_full and strategy.precision != "fp32" else None
        self._policy = MixedPrecisionPolicy(self.dtype, torch.float32) if self.dtype else None

    def shard(self, unit: nn.Module) -> None:
        """Make an FSDP2 unit of the parameters that are in no unit yet. Shard the whole model last."""
        # A layer that holds its experts directly is already a unit.
        if not self.uses_fsdp or isinstance(unit, FSDPModule):
            return
        for module in unit.modules():
            # Running statistics stay in fp32, and the weights beside them must match.
            is_norm = isinstance(module, _NormBase) and module.affine and module.track_running_stats
            if self._policy and is_norm and module is not unit and not isinstance(module, FSDPModule):
                self._fully_shard(module, self._grid.fsdp, None)
        self._fully_shard(unit, self._grid.fsdp, None if isinstance(unit, _NormBase) else self._policy)

    def shard_experts(self, experts: nn.Module) -> None:
        self._fully_shard(experts, self._grid.fsdp_of_experts, self._policy)

    def finish(self, model: nn.Module, find_unused_parameters: bool) -> nn.Module:
        """Move the rest of the model to the device, and return the module to call."""
        if not self.uses_fsdp:
            model.to(self._grid.device)
            if self._grid.mesh.data == 1:
                return model
            model = _Replicated(model, find_unused_parameters=find_unused_parameters, gradient_as_bucket_view=True)
            model.register_forward_pre_hook(_FollowTrainable(model), prepend=True)
            return model
        self.shard(model)
        units = [each for each in model.modules() if isinstance(each, FSDPModule)]
        reshard_after_evaluation(units)
        model.register_forward_pre_hook(_FollowTrainable(model), prepend=True)
        for scalar in _scalars(model):
            scalar.data = scalar.data.to(self._grid.device)
            if scalar.is_floating_point():
                is_trained = scalar.requires_grad
                average = functools.partial(_average_gradient, self._grid.data_group)
                scalar.requires_grad_()  # A frozen parameter accepts no hook, but may be unfrozen later.
                scalar.register_post_accumulate_grad_hook(average)  # type: ignore[no-untyped-call]
                scalar.requires_grad_(is_trained)
        return model

    def _fully_shard(self, unit: nn.Module, mesh: DeviceMesh, policy: MixedPrecisionPolicy | None) -> None:
        fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=False if self.reduces_once else None,
            mp_policy=policy or MixedPrecisionPolicy(),
            ignored_params=_scalars(unit),
        )


def shard_optimizer(optimizer: Optimizer) -> Optimizer:
    """Wrap the user's optimizer in ZeRO. It keeps its class, groups and settings, but only this rank's parameters."""
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It takes a while to import.

    def narrow(groups: list[dict[str, Any]], **_: object) -> Optimizer:
        optimizer.param_groups = groups
        for parameter in set(optimizer.state).difference(*(group["params"] for group in groups)):
            del optimizer.state[parameter]
        return optimizer

    groups = [{key: it for key, it in group.items() if key != "param_names"} for group in optimizer.param_groups]
    return ZeroRedundancyOptimizer(groups, narrow, **optimizer.defaults)  # type: ignore[arg-type]


class _Replicated(DistributedDataParallel):
    """DDP that exposes the model's attributes, such as `config`, as every other strategy does.

    A script could then call a submodule or another method directly, and DDP would not reduce that pass. So a backward
    pass is refused until the wrapper itself has been called with gradients enabled.
    """

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__(module, **options)
        trained: list[Any] = [each for each in module.parameters() if each.requires_grad]
        hooks = [each.register_post_accumulate_grad_hook(_refuse_bypass) for each in trained]

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def remove_hooks(*_: object) -> None:
            while hooks and torch.is_grad_enabled():
                hooks.pop().remove()

        hooks.append(self.register_forward_pre_hook(remove_hooks))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)


def _refuse_bypass(_: Tensor) -> None:
    raise StrategyError(
        "this loss came from no call of the module that `auto_accelerate` returned, so each rank would train alone: "
        "call `model(...)`, and not a part or another method of it"
    )


class _FollowTrainable:
    """A forward pre-hook that lets a script freeze and unfreeze parameters, also in a loop of its own."""

    def __init__(self, model: nn.Module) -> None:
        self._trainable = Trainable(model)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *_: object) -> None:
        if torch.is_grad_enabled():
            self._trainable.follow()


def _scalars(module: nn.Module) -> set[nn.Parameter]:
    """FSDP2 cannot shard these."""
    return {each for each in module.parameters() if each.ndim == 0}


def _average_gradient(group: dist.ProcessGroup, parameter: Tensor) -> None:
    """Average a scalar's gradient. What earlier passes accumulated is equal on all ranks, so it is unaffected."""
    if parameter.grad is not None:
        dist.all_reduce(parameter.grad.div_(group.size()), group=group)
