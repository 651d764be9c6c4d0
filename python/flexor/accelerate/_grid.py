"""Arranges the ranks in device meshes."""

import functools
import itertools
import math
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..runtime.parallel.description import Spread
from ..strategy import Mesh
from ..world import inherit_timeouts


class Grid:
    """The data dimension has two factors: parameters are sharded along `shard`, and copied along `replicate`.

    Making one is collective, and so is the first use of each of its meshes.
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
        return _host_group(dist.group.WORLD, self.mesh.pipeline)

    @property
    def tensor(self) -> DeviceMesh:
        return self._dense["tensor"]

    @property
    def experts(self) -> DeviceMesh:
        """The ranks among which a layer's experts are dealt: the expert dimension by the tensor dimension."""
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
        return _device_mesh(dist.group.WORLD, self.device.type, pipeline=self.mesh.pipeline, **stage)


def data_rank(model: nn.Module) -> tuple[int, int]:
    """This rank's place along the data dimension, and that dimension's size: what to give a sampler of your own."""
    division = Spread.of(model).division
    group = division.data_group if division else None
    return dist.get_rank(group), dist.get_world_size(group)


def gather(mine: Any) -> list[Any]:
    """What each rank gives."""
    everyones = [mine] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    return everyones


@functools.cache
def _device_mesh(_world: dist.ProcessGroup, device_type: str, **sizes: int) -> DeviceMesh:
    """Process groups are never freed, so a process makes those of each shape once."""
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        inherit_timeouts(group)
    return mesh


@functools.cache
def _host_group(world: dist.ProcessGroup, stages: int) -> dist.ProcessGroup:
    width = world.size() // stages
    pipelines = [list(range(first, world.size(), width)) for first in range(width)]
    groups: list[dist.ProcessGroup] = [dist.new_group(ranks, backend="gloo") for ranks in pipelines]
    ours = groups[world.rank() % width]
    inherit_timeouts(ours)
    return ours


def _for_fsdp(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]


def _replicas_in_a_pod(mesh: Mesh) -> int:
    """The largest part of the data dimension that nowhere reaches from one pod into another."""
    pods = gather(os.environ.get("GROUP_RANK"))[:: mesh.tensor]
    return math.gcd(mesh.data, *(len(list(run)) for _, run in itertools.groupby(pods)))
