"""Arranges the ranks in device meshes."""

import itertools
import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..runtime.group import device_mesh, pipeline_host_group
from ..runtime.parallel.description import Parallelism
from ..strategy import Mesh


class Grid:
    """The data dimension has two factors: parameters are sharded along `shard`, and copied along `replicate`.

    The constructor is collective, and so is the first use of each mesh.
    """

    def __init__(self, mesh: Mesh, sharding: str, device: torch.device) -> None:
        self.mesh = mesh
        self.device = device
        self.stage = dist.get_rank() // (mesh.data * mesh.tensor)
        #: Whether a rank runs only part of the model for its samples.
        self.divides_model = max(mesh.tensor, mesh.pipeline, mesh.expert) > 1
        self._shards = 1 if sharding == "none" else _replicas_in_a_pod(mesh) if sharding == "hsdp" else mesh.data

    @property
    def data_group(self) -> dist.ProcessGroup:
        """The ranks that hold the same part of the model, and get different samples."""
        return self._divided(data=self.mesh.data, tensor=self.mesh.tensor).get_group("data")

    @property
    def pipeline_group(self) -> dist.ProcessGroup:
        return self._dense.get_group("pipeline")

    @property
    def pipeline_host_group(self) -> dist.ProcessGroup:
        """The same ranks, for messages that must not queue behind the device's work."""
        return pipeline_host_group(self.mesh.pipeline)

    @property
    def tensor(self) -> DeviceMesh:
        return self._dense["tensor"]

    @property
    def experts(self) -> DeviceMesh:
        """The ranks among which a layer's experts are split: the expert dimension by the tensor dimension."""
        return self._sparse["experts"]

    @property
    def fsdp(self) -> DeviceMesh:
        return _for_fsdp(self._dense)

    @property
    def fsdp_of_experts(self) -> DeviceMesh:
        return _for_fsdp(self._sparse)

    @property
    def _dense(self) -> DeviceMesh:
        return self._divided(replicate=self.mesh.data // self._shards, shard=self._shards, tensor=self.mesh.tensor)

    @property
    def _sparse(self) -> DeviceMesh:
        data = self.mesh.data
        expert = self.mesh.expert
        shards = self._shards // math.gcd(self._shards, expert)
        return self._divided(replicate=data // expert // shards, shard=shards, experts=expert * self.mesh.tensor)

    def _divided(self, **stage: int) -> DeviceMesh:
        return device_mesh(self.device.type, pipeline=self.mesh.pipeline, **stage)


def data_rank(model: nn.Module) -> tuple[int, int]:
    """This rank's index along the data dimension, and that dimension's size: what to give a sampler of your own."""
    partition = Parallelism.of(model).partition
    group = partition.data_group if partition else None
    return dist.get_rank(group), dist.get_world_size(group)


def gather(mine: Any) -> list[Any]:
    """Each rank's value, in rank order."""
    gathered = [mine] * dist.get_world_size()
    dist.all_gather_object(gathered, mine)
    return gathered


def _for_fsdp(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]


def _replicas_in_a_pod(mesh: Mesh) -> int:
    """The largest group size along the data dimension for which no group spans two pods."""
    pods = gather(os.environ.get("GROUP_RANK"))[:: mesh.tensor]
    return math.gcd(mesh.data, *(len(list(run)) for _, run in itertools.groupby(pods)))
