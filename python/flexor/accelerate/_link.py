"""Sends and receives between the stages of a pipeline."""

import json
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._grid import Grid

#: Enough for the random generators' states, and for the shapes of a few hundred tensors.
_HEADER_BYTES = 32 << 10


@dataclass
class Activations:
    """What a forward pass hands from one stage to the next."""

    #: The hidden state, and then any router logits so far.
    tensors: list[Tensor]
    #: The random generators' states, by device type. They make dropout the same as in the undivided model.
    random: dict[str, Tensor]

    @classmethod
    def pack(cls, tensors: list[Tensor], device: torch.device) -> "Activations":
        return cls(tensors, {kind: module.get_rng_state() for kind, module in _generators(device).items()})

    def restore_random(self, device: torch.device) -> None:
        for kind, module in _generators(device).items():
            if kind in self.random:
                module.set_rng_state(self.random[kind])


class Link:
    """Shapes may differ between micro-batches, so a header with the shapes goes ahead of the tensors, on the CPU.

    The constructor is collective.
    """

    def __init__(self, grid: Grid) -> None:
        self._stage = grid.stage
        self._device = grid.device
        self.group = grid.pipeline_group
        self._host_group = grid.pipeline_host_group
        self._headers: list[tuple[Any, Tensor]] = []
        # Gloo, which is used between devices of different vendors, can only send from the CPU.
        backends = dict(each.split(":") for each in dist.get_backend_config(self.group).split(","))
        self._transfer_device = (
            torch.device("cpu") if backends.get(self._device.type, "gloo") == "gloo" else self._device
        )
        # NCCL initialises a group at its first use, and all its ranks must take part in that.
        dist.all_reduce(torch.zeros(1, device=self._transfer_device), group=self.group)
        self._connect_neighbours()

    def send_header(self, activations: Activations) -> None:
        """Send the header, without waiting for the next stage."""
        shapes = [(each.shape, str(each.dtype).removeprefix("torch.")) for each in activations.tensors]
        text = json.dumps([shapes, {kind: bytes(state.tolist()).hex() for kind, state in activations.random.items()}])
        header = _as_tensor(bytearray(text.ljust(_HEADER_BYTES), "ascii"))
        self._headers.append((dist.isend(header, group=self._host_group, group_dst=self._stage + 1), header))

    def receive_header(self) -> Activations:
        """Wait for a header, and return empty activations of its shapes to receive into."""
        header = bytearray(_HEADER_BYTES)
        dist.recv(_as_tensor(header), group=self._host_group, group_src=self._stage - 1)
        shapes, random = json.loads(header)
        return Activations(
            [torch.empty(shape, dtype=getattr(torch, dtype), device=self._transfer_device) for shape, dtype in shapes],
            {kind: _as_tensor(bytearray.fromhex(state)) for kind, state in random.items()},
        )

    def flush(self) -> None:
        while self._headers:
            self._headers.pop()[0].wait()

    def buffer_like(self, like: Tensor) -> Tensor:
        """An empty tensor to receive into. It may be on the CPU instead of the model's device."""
        return torch.empty(like.shape, dtype=like.dtype, device=self._transfer_device)

    def sends(self, tensors: list[Tensor], stage: int) -> list[dist.P2POp]:
        staged = [each.detach().to(self._transfer_device).contiguous() for each in tensors]
        return [dist.P2POp(dist.isend, each, group=self.group, group_peer=stage) for each in staged]

    def receives(self, tensors: list[Tensor], stage: int) -> list[dist.P2POp]:
        return [dist.P2POp(dist.irecv, it, group=self.group, group_peer=stage) for it in tensors]

    def from_last(self, output: Any) -> Any:
        """The last stage's output, on every stage."""
        last = self.group.size() - 1
        box = [tree_map_only(Tensor, _plain_on_cpu, output) if self._stage == last else None]
        dist.broadcast_object_list(box, group=self._host_group, group_src=last)
        return output if self._stage == last else tree_map_only(Tensor, lambda it: it.to(self._device), box[0])

    def _connect_neighbours(self) -> None:
        """Exchange a dummy tensor with each neighbour, in both directions.

        NCCL connects two ranks in a direction when that is first used, and both must request the same directions. With
        one micro-batch they would not: a stage sends and receives in one batch, while the next stage only receives.
        """
        token = torch.zeros(1, device=self._transfer_device)
        operations = []
        for stage in (self._stage - 1, self._stage + 1):
            if 0 <= stage < self.group.size():
                operations += self.sends([token], stage) + self.receives([self.buffer_like(token)], stage)
        run_and_wait(operations)


def run_and_wait(operations: list[dist.P2POp]) -> None:
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()


def _as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _plain_on_cpu(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _generators(device: torch.device) -> dict[str, Any]:
    return {device.type: torch.get_device_module(device), "cpu": torch}
